//! Which record is at each position of an epoch.
//!
//! Each pass over the data permutes the shards into groups, permutes each group's blocks, cuts them
//! into windows and permutes the records of each window. With `interleave`, each group's imposed
//! blocks are first dealt into bundles, and each bundle is cut into small blocks and windows of its
//! own. Any position can be found directly. Golden tests pin the result: it must never change.

use std::{ops::Range, sync::Arc};

use sha2::{Digest, Sha256};

use crate::{
    Block, Bundle, Draws, Manifest, Mixing, Piece, RecordId, Sequence, ShuffleSizes, Span, Window,
    WindowId,
    bundles::{Bundles, bundle_count},
    draws::derive,
    group::{Member, Windows},
    manifest::short_hex,
    recent::Recent,
    sequence::ENDLESS_ROUND,
    window::{BundleId, GroupId},
};

/// A reader holds the indexes of a whole group, so groups are bounded in shards and in bytes.
const GROUP_SHARDS: u64 = 1024;
const GROUP_BYTES: u64 = 256 << 30;
/// Fewer would mix poorly, however large they are.
const MIN_GROUP_SHARDS: u64 = 64;

/// One pass's shards in their order.
struct Pass {
    members: Vec<u32>,
    /// Where each group begins in the pass, then the pass's length.
    group_starts: Vec<u64>,
}

/// Where a position lies.
struct Location {
    window: WindowId,
    slot: usize,
    /// The positions around it that lie in its window.
    window_run: Range<u64>,
    /// Those that lie in its bundle, or in its window if the order is not interleaved.
    bundle_run: Range<u64>,
}

/// The order of every epoch of one job.
pub struct Order {
    pub(crate) sequence: Sequence,
    pub(crate) seed: u64,
    /// The input that it orders, which its records' ids name.
    input: u32,
    sizes: ShuffleSizes,
    /// `None` also where no file imposes blocks, since the argument then changes nothing.
    interleave: Option<u64>,
    lens: Vec<Option<u64>>,
    /// The number of each shard's first record.
    shard_starts: Vec<u64>,
    members: Vec<Member>,
    groups: usize,
    passes: Recent<(u64, u64), Pass>,
    recent_bundles: Recent<GroupId, Bundles>,
    recent_windows: Recent<BundleId, Windows>,
}

impl Order {
    /// Plans the order in time and memory proportional to the shards.
    pub fn new(sequence: &Sequence, manifest: &Manifest, seed: u64) -> Self {
        let sizes = ShuffleSizes::new(manifest, sequence);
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
        let mut groups =
            shards.div_ceil(GROUP_SHARDS).max(for_bytes).min(kept / sizes.window).max(1);
        let interleave = sequence.shuffle.and_then(|shuffle| shuffle.interleave);
        let interleave = interleave.filter(|_| manifest.has_imposed_blocks());
        if let Some(interleave) = interleave {
            // A group has to be large enough for one bundle.
            groups = groups.min(bundle_count(&members, interleave));
        }
        Self {
            sequence: sequence.clone(),
            seed,
            input: 0,
            sizes,
            interleave,
            lens: sequence.lens(manifest.records()),
            shard_starts,
            members,
            groups: groups as usize,
            passes: Recent::new(4),
            recent_bundles: Recent::new(16),
            recent_windows: Recent::new(16),
        }
    }

    /// The same order, as that of the job's input with this number.
    pub fn of_input(self, input: u32) -> Self {
        Self { input, ..self }
    }

    /// The stages that it follows.
    pub fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// The sizes of blocks and windows.
    pub fn sizes(&self) -> ShuffleSizes {
        self.sizes
    }

    /// Whether windows hold small parts of imposed blocks.
    pub fn is_interleaved(&self) -> bool {
        self.interleave.is_some()
    }

    /// The imposed blocks in a bundle, about, if the order is interleaved.
    pub fn interleave(&self) -> Option<u64> {
        self.interleave
    }

    /// How well it mixes imposed blocks if it shuffles, or `None` if it covers none.
    pub fn mixing(&self) -> Option<Mixing> {
        Mixing::new(&self.members, self.sizes, self.interleave)
    }

    /// Whether all shards are shuffled together.
    pub fn is_one_group(&self) -> bool {
        self.groups == 1
    }

    /// Whether every pass is a single window, so that each epoch's window has the same blocks.
    pub fn is_one_window(&self) -> bool {
        let group = GroupId { epoch: 0, repeat: 0, number: 0 };
        self.is_one_group()
            && self.bundles(group).is_none_or(|bundles| bundles.count() == 1)
            && self.windows(BundleId { group, number: 0 }).count() <= 1
    }

    /// Names what a shuffle depends on besides its sizes, the seed and the shards' record counts:
    /// how many groups there are, the blocks that files impose, and how many are interleaved.
    pub(crate) fn blocks_digest(&self) -> String {
        let mut hash = Sha256::new_with_prefix((self.groups as u64).to_le_bytes());
        for member in &self.members {
            hash.update((member.ends.len() as u64).to_le_bytes());
            for end in &member.ends {
                hash.update(end.to_le_bytes());
            }
        }
        if let Some(interleave) = self.interleave {
            hash.update(interleave.to_le_bytes());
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

    /// The number of a block's first record.
    pub fn first_number(&self, block: &Block) -> u64 {
        self.shard_starts[block.shard] + block.records.start
    }

    /// The positions in an epoch, or `None` if it repeats its batches or has no end.
    pub fn epoch_len(&self) -> Option<u64> {
        self.lens.last().copied().flatten().filter(|_| self.sequence.rounds.is_none())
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
            let Location { window, slot, window_run, .. } = self.seek(span.epoch, position);
            let len = window_run.end.min(span.end) - position;
            pieces.push(Piece { window, slots: slot..slot + len as usize, positions: window_run });
            position += len;
        }
        pieces
    }

    /// The positions around `position` that lie in its window. The order must not be empty.
    pub fn window_around(&self, epoch: u64, position: u64) -> Range<u64> {
        self.seek(epoch, position).window_run
    }

    /// The piece that is just this position. The order must not be empty.
    pub fn piece_at(&self, epoch: u64, position: u64) -> Piece {
        let Location { window, slot, window_run, .. } = self.seek(epoch, position);
        Piece { window, slots: slot..slot + 1, positions: window_run }
    }

    /// The bundle at `position`, with the positions around that one which lie in it. If the order
    /// is not interleaved, the window stands in for the bundle. The order must not be empty.
    pub fn bundle_around(&self, epoch: u64, position: u64) -> Bundle {
        let Location { window, bundle_run, .. } = self.seek(epoch, position);
        let mut blocks = match self.bundles(window.bundle.group) {
            Some(bundles) => bundles.blocks(window.bundle.number).to_vec(),
            None => self.window_blocks(window),
        };
        blocks.retain(|block| self.imposes_blocks(block.shard));
        blocks.sort_unstable_by_key(|block| (block.shard, block.records.start));
        Bundle { positions: bundle_run, blocks }
    }

    /// A window's blocks, without the cost of ordering their records.
    pub fn window_blocks(&self, id: WindowId) -> Vec<Block> {
        self.windows(id.bundle).blocks(id.number)
    }

    /// A window's blocks and the order of their records.
    pub fn window(&self, id: WindowId) -> Window {
        let blocks = self.window_blocks(id);
        let first = |block: &Block| RecordId {
            input: self.input,
            repeat: id.bundle.group.repeat,
            ..RecordId::new(self.first_number(block))
        };
        let firsts = blocks.iter().map(first).collect();
        Window::new(blocks, firsts, self.bundle_key(2, id.bundle).map(|key| derive(key, id.number)))
    }

    /// The records of a span, in order. This builds each window anew, so it is not for hot paths.
    pub fn records(&self, span: Span) -> Vec<RecordId> {
        let records = |piece: Piece| {
            let window = self.window(piece.window);
            window
                .slots(piece.slots)
                .into_iter()
                .map(|slot| window.record(slot))
                .collect::<Vec<_>>()
        };
        self.pieces(span).into_iter().flat_map(records).collect()
    }

    fn seek(&self, epoch: u64, position: u64) -> Location {
        let mut run = 0..u64::MAX;
        // Narrows the run to a stretch of `len` positions, in which `position` is the `offset`-th.
        let mut narrow = |offset: u64, len: u64| {
            run.start = run.start.max(position.saturating_sub(offset));
            run.end = run.end.min(position + (len - offset));
            run.clone()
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
        let number = pass.group_starts.partition_point(|&start| start <= offset) - 1;
        offset -= pass.group_starts[number];
        let mut bundle = BundleId { group: GroupId { epoch, repeat, number }, number: 0 };
        let mut bundle_run = None;
        if let Some(bundles) = self.bundles(bundle.group) {
            let (number, positions) = bundles.bundle_at(offset);
            bundle.number = number;
            offset -= positions.start;
            bundle_run = Some(narrow(offset, positions.end - positions.start));
        }
        let (number, positions) = self.windows(bundle).window_at(offset);
        offset -= positions.start;
        let window_run = narrow(offset, positions.end - positions.start);
        Location {
            window: WindowId { bundle, number },
            slot: offset as usize,
            bundle_run: bundle_run.unwrap_or(window_run.clone()),
            window_run,
        }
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

    fn members_of(&self, group: GroupId) -> Vec<Member> {
        let pass = self.pass(group.epoch, group.repeat);
        let members = pass.members[self.share(group.number)].iter();
        members.map(|&member| self.members[member as usize].clone()).collect()
    }

    /// A group's bundles, or `None` if the order is not interleaved.
    fn bundles(&self, group: GroupId) -> Option<Arc<Bundles>> {
        let interleave = self.interleave?;
        let key = self.key(&[3, group.epoch, group.repeat, group.number as u64])?;
        let deal = || Bundles::deal(&self.members_of(group), interleave, key);
        Some(self.recent_bundles.get(group, deal))
    }

    fn windows(&self, bundle: BundleId) -> Arc<Windows> {
        self.recent_windows.get(bundle, || {
            let members = match self.bundles(bundle.group) {
                Some(bundles) => bundles.blocks(bundle.number).iter().map(Member::plain).collect(),
                None => self.members_of(bundle.group),
            };
            Windows::new(members, self.sizes, self.bundle_key(1, bundle))
        })
    }

    /// The key that permutes a bundle's blocks (`level` 1) or its windows' records (`level` 2).
    fn bundle_key(&self, level: u64, bundle: BundleId) -> Option<u64> {
        let GroupId { epoch, repeat, number } = bundle.group;
        let key = self.key(&[level, epoch, repeat, number as u64])?;
        Some(if self.is_interleaved() { derive(key, bundle.number as u64) } else { key })
    }

    /// Whether a shard, which must have records in the order, imposes its blocks.
    fn imposes_blocks(&self, shard: usize) -> bool {
        let index = self.members.partition_point(|member| member.shard < shard);
        self.members[index].has_imposed_blocks()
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
