//! One step of a view, worked out over the records that it narrows.

use std::{ops::Range, sync::Arc};

use super::{
    Bitmap, Choice, Chunks, Measured, NO_VALUE, Numbering, Packer, Packing, Step, Values,
    chunks::RecordSize,
};

/// What a token counts as in the size of a packed row, which decides the order.
const TOKEN_BYTES: u64 = 4;

/// A step's own records, and the way from their numbers to those of its *parent*, the step before.
#[derive(Debug)]
pub struct Layer {
    /// The records that it narrows.
    pub parent: Arc<Numbering>,
    /// The records that it keeps.
    pub own: Arc<Numbering>,
    /// For `sliding_window`: each of its records takes in this many of the parent's.
    pub width: Option<u64>,
    way: Way,
}

#[derive(Debug)]
enum Way {
    Formula {
        step: Arc<Step>,
        /// For a stride: the parent's number of each own shard's first record.
        shard_starts: Vec<u64>,
        /// For a split: the rank of its first record among all branches'.
        first_rank: u64,
    },
    Measured {
        measured: Arc<Measured>,
        chunks: Arc<Chunks>,
        keeps: Keeps,
        /// Each chunk of which it keeps any, after the own number of the first.
        firsts: Vec<(u64, u32)>,
    },
}

#[derive(Debug)]
enum Keeps {
    Marked,
    Hashes(Range<u16>),
    Class(String),
    Packed(Packer),
}

/// A chunk's [`Values`], in the form in which they are looked up.
#[derive(Debug)]
pub enum Chosen {
    /// The records that a step keeps.
    Kept(Bitmap),
    /// Each class's name and records, sorted by name.
    Classes(Vec<(String, Vec<u32>)>),
    /// Each record's length.
    Lengths(Vec<f32>),
    /// Where each document goes.
    Packed(Packing),
}

impl Chosen {
    /// For the `values` of one `chunk` of what is `followed`.
    pub fn new(values: Values, followed: Followed, chunk: usize) -> Self {
        let Followed { chunks, hashes, packer, .. } = followed;
        match values {
            Values::Kept(kept) => Self::Kept(kept),
            Values::Hashes(all) => Self::Kept(
                all.iter().map(|hash| hashes.is_some_and(|own| own.contains(hash))).collect(),
            ),
            Values::Classes(names, classes) => {
                let mut members: Vec<_> =
                    names.into_iter().map(|name| (name, Vec::new())).collect();
                for (record, class) in (0..).zip(classes).filter(|(_, class)| *class != NO_VALUE) {
                    members[usize::from(class)].1.push(record);
                }
                members.sort_unstable();
                Self::Classes(members)
            }
            Values::Lengths(lengths) => Self::Lengths(lengths),
            Values::Tokens(_, lengths) => {
                let packer = packer.expect("only packing measures tokens");
                Self::Packed(packer.pack(&lengths, chunks.cells_within(chunk).map(|(_, own)| own)))
            }
        }
    }

    /// The bytes of memory that it takes.
    pub fn held_bytes(&self) -> usize {
        match self {
            Self::Kept(kept) => kept.held_bytes(),
            Self::Classes(classes) => {
                let of_class =
                    |(name, members): &(String, Vec<u32>)| name.len() + 4 * members.capacity();
                size_of_val(&classes[..]) + classes.iter().map(of_class).sum::<usize>()
            }
            Self::Lengths(lengths) => size_of_val(&lengths[..]),
            Self::Packed(packing) => packing.held_bytes(),
        }
    }
}

/// The measurements that a [`Layer`] follows.
#[derive(Clone, Copy)]
pub struct Followed<'a> {
    /// Their name.
    pub measured: &'a Measured,
    /// How the records that they cover are cut.
    pub chunks: &'a Chunks,
    /// If they hold hashes: those that the layer keeps.
    pub hashes: Option<&'a Range<u16>>,
    /// If they hold documents' lengths: how the layer packs those.
    pub packer: Option<Packer>,
}

impl Layer {
    /// Works out a step over the parent's `chunks`.
    pub fn new(step: &Arc<Step>, chunks: Arc<Chunks>) -> Self {
        let parent = Arc::clone(chunks.records());
        let width = step.width.unwrap_or(1);
        let count = |numbers: Range<u64>| match &step.choice {
            Choice::Slice(kept) => {
                numbers.end.min(kept.end).saturating_sub(numbers.start.max(kept.start))
            }
            Choice::Split(split) => split.rank_at(numbers.end) - split.rank_at(numbers.start),
            Choice::Stride(stride) => {
                let (shard, first) = parent.origin(numbers.start);
                let starts =
                    (parent.manifest.shards[shard].summary.records + 1).saturating_sub(width);
                let before = |record: u64| record.min(starts).div_ceil(*stride);
                before(first + numbers.end - numbers.start) - before(first)
            }
            Choice::Measured { .. } | Choice::Packed(_) => {
                unreachable!("a measured step has its counts")
            }
        };
        if let Choice::Measured { measured, hashes, counts } = &step.choice {
            let keeps = hashes.clone().map_or(Keeps::Marked, Keeps::Hashes);
            return Self::measured(
                measured,
                chunks,
                keeps,
                counts.iter().copied().enumerate(),
                step.width,
            );
        }
        if let Choice::Packed(packed) = &step.choice {
            let counts = packed.counts.iter().copied().enumerate();
            return Self::measured(
                &packed.measured,
                chunks,
                Keeps::Packed(packed.packer),
                counts,
                None,
            );
        }
        let counts = (0..chunks.cell_count()).map(|cell| (cell, count(chunks.cell_numbers(cell))));
        let own = Numbering::new(chunks.manifest(counts, RecordSize::Records(width)).into());
        let (mut shard_starts, mut first_rank) = (Vec::new(), 0);
        match &step.choice {
            Choice::Split(split) => first_rank = split.rank_at(0),
            Choice::Stride(_) => {
                let shards = parent.blocks(0..parent.len()).filter(|shard| shard.len() >= width);
                shard_starts.extend(shards.map(|shard| parent.numbers(&shard).start));
            }
            _ => {}
        }
        let way = Way::Formula { step: Arc::clone(step), shard_starts, first_rank };
        Self { parent, own, width: step.width, way }
    }

    /// The layer that keeps one class of `balance`.
    pub fn of_class(
        measured: &Arc<Measured>,
        chunks: Arc<Chunks>,
        (name, counts): &(String, Vec<(u32, u64)>),
    ) -> Self {
        let counts = counts.iter().map(|&(cell, count)| (cell as usize, count));
        Self::measured(measured, chunks, Keeps::Class(name.clone()), counts, None)
    }

    fn measured(
        measured: &Arc<Measured>,
        chunks: Arc<Chunks>,
        keeps: Keeps,
        counts: impl Iterator<Item = (usize, u64)> + Clone,
        width: Option<u64>,
    ) -> Self {
        let (mut firsts, mut first) = (Vec::new(), 0);
        for (cell, count) in counts.clone().filter(|(_, count)| *count > 0) {
            let chunk = chunks.chunk_of_cell(cell) as u32;
            if firsts.last().is_none_or(|&(_, last)| last != chunk) {
                firsts.push((first, chunk));
            }
            first += count;
        }
        let size = match keeps {
            Keeps::Packed(packer) => RecordSize::Bytes(packer.length * TOKEN_BYTES),
            _ => RecordSize::Records(width.unwrap_or(1)),
        };
        let own = Numbering::new(chunks.manifest(counts, size).into());
        let parent = Arc::clone(chunks.records());
        Self {
            parent,
            own,
            width,
            way: Way::Measured { measured: Arc::clone(measured), chunks, keeps, firsts },
        }
    }

    /// The measurements that it follows, if any.
    pub fn measurements(&self) -> Option<Followed<'_>> {
        let Way::Measured { measured, chunks, keeps, .. } = &self.way else { return None };
        let hashes = if let Keeps::Hashes(hashes) = keeps { Some(hashes) } else { None };
        let packer = if let Keeps::Packed(packer) = keeps { Some(*packer) } else { None };
        Some(Followed { measured, chunks, hashes, packer })
    }

    /// The chunk whose measurement tells which record has this number, unless a formula does.
    pub fn chunk_of(&self, number: u64) -> Option<usize> {
        Some(self.place_in_chunk(number)?.0)
    }

    /// That chunk, and how many of the layer's records it has before this one.
    pub fn place_in_chunk(&self, number: u64) -> Option<(usize, u64)> {
        let Way::Measured { firsts, .. } = &self.way else { return None };
        let (first, chunk) = firsts[firsts.partition_point(|&(first, _)| first <= number) - 1];
        Some((chunk as usize, number - first))
    }

    /// Appends the parent's numbers of as many of the records with these `numbers` as one step can:
    /// at least one. `chosen` is the measurement of the first one's [chunk](Self::chunk_of). Packed
    /// rows have no such numbers.
    pub fn append_parents(&self, numbers: Range<u64>, chosen: Option<&Chosen>, out: &mut Vec<u64>) {
        match &self.way {
            Way::Formula { step, shard_starts, first_rank } => match &step.choice {
                Choice::Slice(kept) => out.extend(numbers.map(|number| kept.start + number)),
                Choice::Split(split) => {
                    split.append_members(first_rank + numbers.start..first_rank + numbers.end, out);
                }
                Choice::Stride(stride) => {
                    for block in self.own.blocks(numbers) {
                        out.extend(
                            block.records.map(|window| shard_starts[block.shard] + window * stride),
                        );
                    }
                }
                Choice::Measured { .. } | Choice::Packed(_) => {
                    unreachable!("a measured step has no formula")
                }
            },
            Way::Measured { chunks, keeps, firsts, .. } => {
                let index = firsts.partition_point(|&(first, _)| first <= numbers.start) - 1;
                let (first, chunk) = firsts[index];
                let end =
                    firsts.get(index + 1).map_or(numbers.end, |&(next, _)| next.min(numbers.end));
                let (ranks, offset) =
                    (numbers.start - first..end - first, chunks.numbers(chunk as usize).start);
                match (chosen, keeps) {
                    (Some(Chosen::Kept(kept)), _) => kept.append_members(ranks, offset, out),
                    (Some(Chosen::Classes(classes)), Keeps::Class(name)) => {
                        let members = &classes[classes.partition_point(|(own, _)| own < name)].1;
                        let members = &members[ranks.start as usize..ranks.end as usize];
                        out.extend(members.iter().map(|&member| offset + u64::from(member)));
                    }
                    _ => unreachable!("a measurement's checksum vouches for its kind"),
                }
            }
        }
    }
}
