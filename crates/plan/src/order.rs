//! Which record is at each position of an epoch.
//!
//! Each pass over the data permutes the shards into groups, permutes each group's blocks, cuts them
//! into windows and permutes the records of each window. Any position can be found directly.
//! Golden tests pin the result: it must never change.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::{
    Block, Draws, Manifest, RecordId, Sequence, ShuffleSizes, Span,
    draws::derive,
    group::{Group, Member},
    manifest::short_hex,
    sequence::ENDLESS_ROUND,
};

/// A reader holds the indexes of a whole group, so groups are bounded in shards and in bytes.
const GROUP_SHARDS: u64 = 1024;
const GROUP_BYTES: u64 = 256 << 30;
/// Fewer would mix poorly, however large they are.
const MIN_GROUP_SHARDS: u64 = 64;

/// Names a window within a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WindowId {
    epoch: u64,
    repeat: u64,
    group: usize,
    number: u64,
}

/// Consecutive positions that lie in one window.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The window.
    pub window: WindowId,
    /// The positions, as indices into [`Window::slots`].
    pub slots: Range<usize>,
}

/// Where a window holds a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The block's index in [`Window::blocks`].
    pub block: u32,
    /// The record's row in that block.
    pub row: u32,
}

/// Blocks whose records are shuffled together.
#[derive(Debug)]
pub struct Window {
    /// The blocks.
    pub blocks: Vec<Block>,
    /// The records, in their order.
    pub slots: Vec<Slot>,
    /// The id of each block's first record.
    firsts: Vec<RecordId>,
}

impl Window {
    /// The id of a slot's record.
    pub fn record(&self, slot: Slot) -> RecordId {
        let first = self.firsts[slot.block as usize];
        RecordId { number: first.number + u64::from(slot.row), ..first }
    }

    /// The number of records.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.slots.len() as u64
    }

    /// The bytes of memory that it takes.
    pub fn held_bytes(&self) -> usize {
        size_of_val(&self.blocks[..]) + size_of_val(&self.slots[..]) + size_of_val(&self.firsts[..])
    }
}

/// One pass's shards in their order.
struct Pass {
    members: Vec<u32>,
    /// Where each group begins in the pass, then the pass's length.
    group_starts: Vec<u64>,
}

/// The order of every epoch of one job.
pub struct Order {
    pub(crate) sequence: Sequence,
    pub(crate) seed: u64,
    sizes: ShuffleSizes,
    lens: Vec<Option<u64>>,
    /// The number of each shard's first record.
    shard_starts: Vec<u64>,
    members: Vec<Member>,
    groups: usize,
    passes: Recent<(u64, u64), Pass>,
    recent_groups: Recent<(u64, u64, usize), Group>,
}

impl Order {
    /// Plans the order in time and memory proportional to the shards.
    pub fn new(sequence: &Sequence, manifest: &Manifest, seed: u64) -> Self {
        let sizes = ShuffleSizes::new(manifest, sequence.shuffle);
        let kept = sequence.subset.len(Some(manifest.records())).unwrap_or(0);
        let subset = sequence.subset.skip..sequence.subset.skip + kept;
        let (mut shard_starts, mut members, mut first) = (Vec::new(), Vec::new(), 0);
        for (shard, summary) in manifest.shards.iter().map(|shard| &shard.summary).enumerate() {
            let within = |number: u64| number.saturating_sub(first).min(summary.records);
            let records = within(subset.start)..within(subset.end);
            if !records.is_empty() {
                let ends = imposed_ends(&summary.blocks, &records);
                members.push(Member { shard, records, ends });
            }
            shard_starts.push(first);
            first += summary.records;
        }
        let shards = members.len() as u64;
        let bytes: u64 = members.iter().map(|m| manifest.shards[m.shard].summary.bytes).sum();
        let for_bytes = bytes.div_ceil(GROUP_BYTES).min(shards / MIN_GROUP_SHARDS);
        let groups = shards.div_ceil(GROUP_SHARDS).max(for_bytes).min(kept / sizes.window).max(1);
        Self {
            sequence: sequence.clone(),
            seed,
            sizes,
            lens: sequence.lens(manifest.records()),
            shard_starts,
            members,
            groups: groups as usize,
            passes: Recent::new(4),
            recent_groups: Recent::new(16),
        }
    }

    /// The sizes of blocks and windows.
    pub fn sizes(&self) -> ShuffleSizes {
        self.sizes
    }

    /// Names the two things that a shuffle depends on besides its sizes, the seed and the shards'
    /// record counts: how many groups there are, and the blocks that files impose.
    pub(crate) fn blocks_digest(&self) -> String {
        let mut hash = Sha256::new_with_prefix((self.groups as u64).to_le_bytes());
        for member in &self.members {
            hash.update((member.ends.len() as u64).to_le_bytes());
            for end in &member.ends {
                hash.update(end.to_le_bytes());
            }
        }
        short_hex(hash)
    }

    /// Whether an epoch has no positions.
    pub fn is_empty(&self) -> bool {
        self.lens.last() == Some(&Some(0))
    }

    /// The shard that holds a record, and the record's number in it.
    pub fn origin(&self, record: RecordId) -> (usize, u64) {
        let shard = self.shard_starts.partition_point(|&start| start <= record.number) - 1;
        (shard, record.number - self.shard_starts[shard])
    }

    /// Blocks that hold exactly these records, in this order. Neighbours share a block.
    pub fn blocks_of(&self, records: &[RecordId]) -> Vec<Block> {
        let mut blocks: Vec<Block> = Vec::new();
        for &record in records {
            let (shard, number) = self.origin(record);
            match blocks.last_mut() {
                Some(last) if last.shard == shard && last.records.end == number => {
                    last.records.end += 1;
                }
                _ => blocks.push(Block { shard, records: number..number + 1 }),
            }
        }
        blocks
    }

    /// A span's positions, window by window. The order must not be empty.
    pub fn pieces(&self, span: Span) -> Vec<Piece> {
        let (mut pieces, mut position) = (Vec::new(), span.start);
        while position < span.end {
            let (window, slot, run) = self.seek(span.epoch, position);
            let len = run.end.min(span.end) - position;
            pieces.push(Piece { window, slots: slot..slot + len as usize });
            position += len;
        }
        pieces
    }

    /// The positions around `position` that lie in its window. The order must not be empty.
    pub fn window_around(&self, epoch: u64, position: u64) -> Range<u64> {
        self.seek(epoch, position).2
    }

    /// A window's blocks and the order of their records.
    pub fn window(&self, id: WindowId) -> Window {
        let blocks = self.group(id.epoch, id.repeat, id.group).blocks(id.number);
        let mut slots = Vec::with_capacity(blocks.iter().map(Block::len).sum::<u64>() as usize);
        for (index, block) in (0..).zip(&blocks) {
            slots.extend((0..block.len() as u32).map(|row| Slot { block: index, row }));
        }
        if let Some(key) = self.key(&[2, id.epoch, id.repeat, id.group as u64, id.number]) {
            Draws::new(key).shuffle(&mut slots);
        }
        let first = |block: &Block| RecordId {
            repeat: id.repeat,
            ..RecordId::new(self.shard_starts[block.shard] + block.records.start)
        };
        Window { firsts: blocks.iter().map(first).collect(), blocks, slots }
    }

    /// The records of a span, in order. This builds each window anew, so it is not for hot paths.
    pub fn records(&self, span: Span) -> Vec<RecordId> {
        let records = |piece: Piece| {
            let window = self.window(piece.window);
            window.slots[piece.slots].iter().map(|&slot| window.record(slot)).collect::<Vec<_>>()
        };
        self.pieces(span).into_iter().flat_map(records).collect()
    }

    /// A position's window, its slot there, and the run of positions around it in that window.
    fn seek(&self, epoch: u64, position: u64) -> (WindowId, usize, Range<u64>) {
        let mut run = 0..u64::MAX;
        // Narrows the run to a stretch of `len` positions, in which `position` is the `offset`-th.
        let mut narrow = |offset: u64, len: u64| {
            run.start = run.start.max(position.saturating_sub(offset));
            run.end = run.end.min(position + (len - offset));
        };
        let (round_len, inner_lens) = self.lens.split_last().expect("lens has the pass's length");
        let round_len = round_len.unwrap_or(ENDLESS_ROUND);
        let (mut repeat, mut offset) = (position / round_len, position % round_len);
        narrow(offset, round_len);
        for (stage, len) in self.sequence.repeats.iter().zip(inner_lens).rev() {
            offset = offset.wrapping_add(stage.slice.skip);
            if let Some(len) = *len {
                repeat = if repeat == 0 { offset / len } else { derive(repeat, offset / len) };
                offset %= len;
                narrow(offset, len);
            }
        }
        offset += self.sequence.pass.skip;
        let pass = self.pass(epoch, repeat);
        let group = pass.group_starts.partition_point(|&start| start <= offset) - 1;
        offset -= pass.group_starts[group];
        let (number, window) = self.group(epoch, repeat, group).window_at(offset);
        narrow(offset - window.start, window.end - window.start);
        (WindowId { epoch, repeat, group, number }, (offset - window.start) as usize, run)
    }

    fn pass(&self, epoch: u64, repeat: u64) -> Arc<Pass> {
        self.passes.get((epoch, repeat), || {
            let mut members: Vec<u32> = (0..self.members.len() as u32).collect();
            if let Some(key) = self.key(&[0, epoch, repeat]) {
                Draws::new(key).shuffle(&mut members);
            }
            let mut group_starts = vec![0];
            for group in 0..self.groups {
                let lens =
                    members[self.share(group)].iter().map(|&m| self.members[m as usize].len());
                group_starts.push(group_starts[group] + lens.sum::<u64>());
            }
            Pass { members, group_starts }
        })
    }

    fn group(&self, epoch: u64, repeat: u64, group: usize) -> Arc<Group> {
        self.recent_groups.get((epoch, repeat, group), || {
            let pass = self.pass(epoch, repeat);
            let members = pass.members[self.share(group)].iter();
            let members = members.map(|&member| self.members[member as usize].clone());
            Group::new(members, self.sizes, self.key(&[1, epoch, repeat, group as u64]))
        })
    }

    /// A group's range of a pass's members.
    fn share(&self, group: usize) -> Range<usize> {
        let bound = |group| group * self.members.len() / self.groups;
        bound(group)..bound(group + 1)
    }

    /// The key of one permutation, or `None` if the pipeline does not shuffle.
    fn key(&self, parts: &[u64]) -> Option<u64> {
        self.sequence.shuffle.map(|_| parts.iter().copied().fold(self.seed, derive))
    }
}

/// Where the blocks of these lengths end, as far as they overlap `records`.
fn imposed_ends(lens: &[u64], records: &Range<u64>) -> Box<[u64]> {
    let (mut ends, mut end) = (Vec::new(), 0);
    for &len in lens {
        if len > 0 && end < records.end && end + len > records.start {
            ends.push((end + len).min(records.end));
        }
        end += len;
    }
    ends.into()
}

/// The last few results of a pure function.
struct Recent<K, V> {
    capacity: usize,
    entries: Mutex<VecDeque<(K, Arc<V>)>>,
}

impl<K: PartialEq, V> Recent<K, V> {
    fn new(capacity: usize) -> Self {
        Self { capacity, entries: Mutex::default() }
    }

    fn get(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut entries = self.entries.lock();
        let found = entries.iter().position(|(known, _)| *known == key);
        let entry = found.and_then(|index| entries.remove(index));
        let (key, value) = entry.unwrap_or_else(|| (key, Arc::new(make())));
        entries.truncate(self.capacity - 1);
        entries.push_front((key, Arc::clone(&value)));
        value
    }
}
