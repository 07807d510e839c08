//! Where `pack_sequences` puts each document of a chunk.
//!
//! The documents are laid end to end, with padding here and there, and that stream is cut into rows.
//! The two modes differ only in the documents' order and in where the padding goes.
//!
//! Golden tests pin the result: it must never change.

use std::{collections::VecDeque, ops::Range};

use serde::{Deserialize, Serialize};

use crate::stages::PackMode;

/// Cells are packed together until they fill this many rows, so that their last row wastes little.
const MIN_GROUP_ROWS: u64 = 1024;
/// With `best_fit` they also hold this many documents, as the last few hundred fit together poorly.
const MIN_GROUP_DOCUMENTS: usize = 4096;
/// `best_fit` chooses among this many documents. More fill rows no better, and scatter the reads.
const LOOKAHEAD: usize = 128;
/// A row that lacks only this share of its tokens is full enough.
const SLACK_SHARE: u64 = 256;

/// The arguments of `pack_sequences` that decide where documents go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packer {
    /// The tokens in a row.
    pub length: u64,
    /// Where documents may be cut.
    pub mode: PackMode,
}

/// Where each document of one chunk lies.
#[derive(Debug)]
pub struct Packing {
    row_length: u64,
    /// In the order of the stream. Empty documents are left out.
    placed: Vec<Placed>,
    /// The tokens in the stream, with its padding.
    end: u64,
    /// The rows of each cell. Those of a group count for its first.
    pub cell_rows: Vec<u64>,
}

#[derive(Debug)]
struct Placed {
    document: u32,
    len: u32,
    start: u64,
}

/// The part of a document that lies in one row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The document's number in its chunk.
    pub document: u32,
    /// The tokens in the whole document.
    pub document_len: u32,
    /// Those of them that the row has.
    pub tokens: Range<u32>,
}

impl Packer {
    /// Packs a chunk's documents, which have these `lengths` and are divided into these `cells`.
    pub fn pack(self, lengths: &[u32], cells: impl Iterator<Item = Range<usize>>) -> Packing {
        let tokens_of = |range: Range<usize>| lengths[range].iter().map(|&len| u64::from(len));
        let placed = Vec::with_capacity(lengths.len());
        let mut packing =
            Packing { row_length: self.length, placed, end: 0, cell_rows: Vec::new() };
        let is_enough = |tokens: u64, documents: usize| {
            tokens >= MIN_GROUP_ROWS * self.length
                && (self.mode == PackMode::Concat || documents >= MIN_GROUP_DOCUMENTS)
        };
        let mut later_tokens: u64 = tokens_of(0..lengths.len()).sum();
        let (mut first_cell, mut first_document, mut group_tokens) = (0, 0, 0);
        for cell in cells {
            let tokens: u64 = tokens_of(cell.clone()).sum();
            group_tokens += tokens;
            later_tokens -= tokens;
            packing.cell_rows.push(0);
            let may_end = is_enough(group_tokens, cell.end - first_document)
                && is_enough(later_tokens, lengths.len() - cell.end);
            if !may_end && cell.end < lengths.len() {
                continue;
            }
            let documents = (first_document..cell.end).filter(|&number| lengths[number] > 0);
            let documents = documents.map(|number| (number as u32, lengths[number]));
            let start = packing.end;
            match self.mode {
                PackMode::Concat => documents.for_each(|(number, len)| packing.append(number, len)),
                PackMode::BestFit => packing.append_best_fit(documents),
            }
            packing.pad_row();
            packing.cell_rows[first_cell] = (packing.end - start) / self.length;
            (first_cell, first_document, group_tokens) = (packing.cell_rows.len(), cell.end, 0);
        }
        packing
    }
}

impl Packing {
    /// A row's segments, in order. They begin at its start, and any padding follows them.
    pub fn segments(&self, row: u64) -> impl Iterator<Item = Segment> {
        let (start, end) = (row * self.row_length, (row + 1) * self.row_length);
        let first = self.placed.partition_point(|own| own.start + u64::from(own.len) <= start);
        self.placed[first..].iter().take_while(move |own| own.start < end).map(move |own| Segment {
            document: own.document,
            document_len: own.len,
            tokens: start.saturating_sub(own.start) as u32
                ..(end - own.start).min(own.len.into()) as u32,
        })
    }

    /// The tokens of all the documents that each row has a part of, added up over the rows.
    pub fn touched_tokens(&self) -> u64 {
        let touched = |own: &Placed| {
            let last = own.start + u64::from(own.len) - 1;
            u64::from(own.len) * (last / self.row_length - own.start / self.row_length + 1)
        };
        self.placed.iter().map(touched).fold(0, u64::saturating_add)
    }

    /// The bytes of memory that it takes.
    pub fn held_bytes(&self) -> usize {
        self.placed.capacity() * size_of::<Placed>() + size_of_val(&self.cell_rows[..])
    }

    fn append(&mut self, document: u32, len: u32) {
        self.placed.push(Placed { document, len, start: self.end });
        self.end += u64::from(len);
    }

    fn pad_row(&mut self) {
        self.end = self.end.next_multiple_of(self.row_length);
    }

    /// Each row begins with the earliest document that is left, so neighbouring rows read
    /// neighbouring documents.
    fn append_best_fit(&mut self, mut documents: impl Iterator<Item = (u32, u32)>) {
        let mut waiting = Waiting::default();
        loop {
            for (number, len) in documents.by_ref().take(LOOKAHEAD - waiting.by_size.len()) {
                waiting.add(Document {
                    size: (u64::from(len) - 1) % self.row_length + 1,
                    number,
                    len,
                });
            }
            if waiting.by_size.is_empty() {
                return;
            }
            let mut room = self.row_length;
            while let Some(document) = waiting.take_next(room, self.row_length) {
                self.append(document.number, document.len);
                room -= document.size;
            }
            self.pad_row();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Document {
    /// The room that it needs besides whole rows. Wherever a long document finds that much, it is
    /// cut into no more segments than it must be, and leaves the rest of the room in its last row.
    size: u64,
    number: u32,
    len: u32,
}

/// The documents that `best_fit` chooses among.
#[derive(Default)]
struct Waiting {
    in_order: VecDeque<Document>,
    by_size: Vec<Document>,
}

impl Waiting {
    fn add(&mut self, document: Document) {
        self.in_order.push_back(document);
        self.by_size.insert(self.by_size.partition_point(|own| *own < document), document);
    }

    /// The next document for a row that has this much `room` left, if any fits.
    fn take_next(&mut self, room: u64, row_length: u64) -> Option<Document> {
        let earliest = *self.in_order.front()?;
        let median = self.by_size[self.by_size.len() / 2].size;
        let chosen = if room == row_length || earliest.size + 2 * median <= room {
            earliest
        } else {
            self.best_fit(room, row_length / SLACK_SHARE)?
        };
        self.in_order.remove(self.in_order.partition_point(|own| own.number < chosen.number));
        self.by_size.remove(self.by_size.partition_point(|own| *own < chosen));
        Some(chosen)
    }

    /// The document that fills `room` to within `slack`, or else the larger of the best pair.
    fn best_fit(&self, room: u64, slack: u64) -> Option<Document> {
        let mut high = self.by_size.partition_point(|own| own.size <= room).checked_sub(1)?;
        let (mut best, mut best_size) = (high, self.by_size[high].size);
        if room - best_size <= slack {
            return Some(self.by_size[best]);
        }
        // Of pairs that are good enough, the last is the most even, which spares small documents.
        let mut low = 0;
        while low < high {
            let size = self.by_size[low].size + self.by_size[high].size;
            if size > room {
                high -= 1;
                continue;
            }
            if size > best_size || room - size <= slack {
                (best, best_size) = (high, size);
            }
            low += 1;
        }
        Some(self.by_size[best])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Draws, digest};

    const MODES: [PackMode; 2] = [PackMode::Concat, PackMode::BestFit];

    fn rows(lengths: &[u32], cell_len: usize, length: u64, mode: PackMode) -> Vec<Vec<Segment>> {
        let starts = (0..lengths.len()).step_by(cell_len);
        let cells = starts.map(|start| start..lengths.len().min(start + cell_len));
        let packing = Packer { length, mode }.pack(lengths, cells);
        let count: u64 = packing.cell_rows.iter().sum();
        assert_eq!(packing.segments(count).next(), None);
        (0..count).map(|row| packing.segments(row).collect()).collect()
    }

    /// Roughly log-normal, from integers alone so that it is the same on any machine.
    fn web_like(count: usize, median: u64) -> Vec<u32> {
        let mut draws = Draws::new(median);
        let mut length = |_| {
            let scale = (0..12).fold(median << 16, |len, _| match draws.below(2) {
                0 => len * 3 / 4,
                _ => len * 4 / 3,
            });
            ((scale * (75 + draws.below(58)) / 100) >> 16) as u32
        };
        (0..count).map(&mut length).collect()
    }

    #[test]
    fn every_token_comes_once_and_best_fit_makes_the_fewest_cuts() {
        for seed in 0..200 {
            let mut draws = Draws::new(seed);
            let (length, most) = (1 + draws.below(40), 1 + draws.below(100));
            let lengths: Vec<_> = (0..draws.below(900)).map(|_| draws.below(most) as u32).collect();
            for mode in MODES {
                let (mut given, mut segments) = (vec![0; lengths.len()], 0);
                for row in rows(&lengths, 1 + draws.below(300) as usize, length, mode) {
                    let tokens: usize = row.iter().map(|segment| segment.tokens.len()).sum();
                    assert!((1..=length as usize).contains(&tokens));
                    for Segment { document, tokens, .. } in row {
                        assert_eq!(tokens.start, given[document as usize]);
                        given[document as usize] = tokens.end;
                        segments += 1;
                    }
                }
                assert_eq!(given, lengths);
                let fewest: u64 = lengths.iter().map(|&len| u64::from(len).div_ceil(length)).sum();
                assert!(mode == PackMode::Concat || segments == fewest);
            }
        }
    }

    #[test]
    fn rows_of_web_like_documents_are_99_percent_full_however_small_the_cells() {
        for (median, length) in [(600, 512), (600, 1024), (600, 2048), (300, 4096), (600, 8192)] {
            let lengths = web_like(20_000, median);
            let tokens: u64 = lengths.iter().map(|&len| u64::from(len)).sum();
            for (mode, cell_len) in [(MODES[0], 50), (MODES[1], 20_000), (MODES[1], 50)] {
                let rows = rows(&lengths, cell_len, length, mode).len() as u64;
                let fill = tokens as f64 / (rows * length) as f64;
                assert!(fill >= 0.99, "{fill} of {length} in {mode:?}, with cells of {cell_len}");
            }
        }
    }

    #[test]
    fn golden_packing() {
        let pinned = |mode| {
            let rows = rows(&web_like(9000, 600), 700, 2048, mode);
            let spell = |own: &Segment| (own.document, own.tokens.start, own.tokens.end);
            digest(&rows.iter().map(|row| row.iter().map(spell).collect()).collect::<Vec<Vec<_>>>())
        };
        assert_eq!(
            MODES.map(pinned),
            ["9fd8b3e0a39831b571d02630a1068afa", "48c82be3724f03cc6562442129a70244"]
        );
    }
}
