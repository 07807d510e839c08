//! A set of small numbers, at a bit for each.

use std::ops::Range;

/// Words between two entries of the index.
const WORDS_IN_GROUP: usize = 8;

/// Some of the numbers below a length. It finds the n-th of them without counting from the start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bitmap {
    words: Vec<u64>,
    len: u64,
    /// How many members come before each group of words, and then how many there are in all.
    before: Vec<u64>,
}

impl FromIterator<bool> for Bitmap {
    fn from_iter<I: IntoIterator<Item = bool>>(flags: I) -> Self {
        let (mut words, mut len) = (Vec::new(), 0);
        for is_member in flags {
            if len % 64 == 0 {
                words.push(0);
            }
            words[len / 64] |= u64::from(is_member) << (len % 64);
            len += 1;
        }
        Self::of_words(words, len as u64)
    }
}

impl Bitmap {
    /// No bit from `len` on may be set.
    pub(super) fn of_words(words: Vec<u64>, len: u64) -> Self {
        let (mut before, mut count) = (vec![0], 0);
        for group in words.chunks(WORDS_IN_GROUP) {
            count += count_ones(group);
            before.push(count);
        }
        Self { words, len, before }
    }

    pub(super) fn words(&self) -> &[u64] {
        &self.words
    }

    /// The numbers that it could hold.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// How many members are below `number`, which is at most its length.
    pub fn count_below(&self, number: u64) -> u64 {
        let (word, bit) = ((number / 64) as usize, number % 64);
        let group = word / WORDS_IN_GROUP;
        let in_word = self.words.get(word).map_or(0, |word| (word & ((1 << bit) - 1)).count_ones());
        self.before[group]
            + count_ones(&self.words[group * WORDS_IN_GROUP..word])
            + u64::from(in_word)
    }

    /// Appends the members of these `ranks` to `out`, each plus `offset`.
    pub(super) fn append_members(&self, ranks: Range<u64>, offset: u64, out: &mut Vec<u64>) {
        let group = self.before.partition_point(|&before| before <= ranks.start) - 1;
        let mut rank = self.before[group];
        for (index, &word) in self.words.iter().enumerate().skip(group * WORDS_IN_GROUP) {
            if rank >= ranks.end {
                break;
            }
            rank = append_bits(word, rank, &ranks, offset + index as u64 * 64, out);
        }
    }

    /// The bytes of memory that it takes.
    pub fn held_bytes(&self) -> usize {
        size_of_val(&self.words[..]) + size_of_val(&self.before[..])
    }
}

fn count_ones(words: &[u64]) -> u64 {
    words.iter().map(|word| u64::from(word.count_ones())).sum()
}

/// Gives the set bits of `word` ranks from `first_rank` on, and appends those within `ranks`, each
/// plus `offset`. Returns the rank after the last bit's.
pub(super) fn append_bits(
    mut word: u64,
    first_rank: u64,
    ranks: &Range<u64>,
    offset: u64,
    out: &mut Vec<u64>,
) -> u64 {
    let end_rank = first_rank + u64::from(word.count_ones());
    if end_rank > ranks.start {
        for rank in first_rank..end_rank.min(ranks.end) {
            if rank >= ranks.start {
                out.push(offset.wrapping_add(word.trailing_zeros().into()));
            }
            word &= word - 1;
        }
    }
    end_rank
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Draws;

    #[test]
    fn it_agrees_with_a_list_of_its_members() {
        for (len, p) in [(1, 1.0), (64, 1.0), (512, 0.5), (513, 0.0), (3000, 0.002), (3000, 0.7)] {
            let mut draws = Draws::new(len);
            let flags: Vec<_> = (0..len).map(|_| draws.chance(p)).collect();
            let members: Vec<_> = (0..len).filter(|&number| flags[number as usize]).collect();
            let bitmap = Bitmap::from_iter(flags);
            for number in 0..=len {
                let below = members.partition_point(|&member| member < number);
                assert_eq!(bitmap.count_below(number), below as u64);
                let (end, mut found) = ((below + 70).min(members.len()), Vec::new());
                bitmap.append_members(below as u64..end as u64, 0, &mut found);
                assert_eq!(found, members[below..end]);
            }
        }
    }
}
