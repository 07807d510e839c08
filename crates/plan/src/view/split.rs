//! `random_split`: exact sizes in closed form, from the number of records alone.
//!
//! Each run of 64 records gives every part its share, to within rounding, and a shuffle of the run
//! decides which. Golden tests pin the result: it must never change.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{HASHES, bitmap::append_bits};
use crate::{Draws, Error, Result, draws::derive};

const RUN: u64 = 64;
const MAX_PARTS: usize = 1000;
/// How far from 1 the sum of fractions may be, as in Python's `math.isclose`.
const TOLERANCE: f64 = 1e-9;

pub(crate) fn check_fractions(fractions: &[f64], part: usize) -> Result<()> {
    let problem = if !(1..=MAX_PARTS).contains(&fractions.len()) {
        format!("give from 1 to {MAX_PARTS} fractions")
    } else if fractions.iter().any(|fraction| !fraction.is_finite() || *fraction < 0.0) {
        "fractions must be finite, and not negative".to_owned()
    } else if !are_fractions(fractions) && fractions.iter().any(|count| count.fract() != 0.0) {
        format!("the fractions add up to {}, but must add up to 1", fractions.iter().sum::<f64>())
    } else if part >= fractions.len() {
        format!("there is no part {part} among {}; parts count from 0", fractions.len())
    } else {
        return Ok(());
    };
    Err(Error::pipeline(problem))
}

fn are_fractions(fractions: &[f64]) -> bool {
    (fractions.iter().sum::<f64>() - 1.0).abs() <= TOLERANCE
}

/// The parts' sizes, as PyTorch has them: rounded down, with the rest dealt out from the first on.
pub fn split_sizes(fractions: &[f64], records: u64) -> Result<Vec<u64>> {
    if !are_fractions(fractions) {
        let sum: f64 = fractions.iter().sum();
        if sum != records as f64 {
            return Err(Error::pipeline(format!(
                "the sizes add up to {sum}, but there are {records} records; give fractions that \
                 add up to 1"
            )));
        }
        return Ok(fractions.iter().map(|&count| count as u64).collect());
    }
    let (mut sizes, mut left) = (Vec::new(), records);
    for fraction in fractions {
        sizes.push(((records as f64 * fraction) as u64).min(left));
        left -= sizes[sizes.len() - 1];
    }
    for index in (0..sizes.len()).cycle().take(left as usize) {
        sizes[index] += 1;
    }
    Ok(sizes)
}

/// The hashes of each part of a split by value. `counts` has the records of each hash. The parts come
/// as close to their `sizes` as whole values allow, and none is empty while there are values for it.
pub fn split_hashes(counts: &[u64], sizes: &[u64]) -> Vec<Range<u16>> {
    let used: Vec<_> = (0..HASHES).filter(|&hash| counts[usize::from(hash)] > 0).collect();
    let (mut ranges, mut next, mut dealt, mut due) = (Vec::<Range<u16>>::new(), 0, 0, 0);
    for (part, &size) in sizes.iter().enumerate() {
        due += size;
        let later_parts = sizes[part + 1..].iter().filter(|&&size| size > 0).count();
        let first = next;
        while size > 0 && next < used.len() {
            let count = counts[usize::from(used[next])];
            let comes_closer = 2 * dealt + count <= 2 * due && used.len() - next > later_parts;
            if next > first && later_parts > 0 && !comes_closer {
                break;
            }
            dealt += count;
            next += 1;
        }
        let start = ranges.last().map_or(0, |before| before.end);
        ranges.push(start..used.get(next).copied().unwrap_or(HASHES));
    }
    ranges
}

/// One part of a split, as one branch has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Split {
    /// The sizes of the parts up to this one, which is the last.
    pub sizes: Vec<u64>,
    /// The records that are split.
    pub records: u64,
    /// Those of them that come before this branch's.
    pub offset: u64,
    /// The split's own seed.
    pub seed: u64,
}

impl Split {
    /// How many of the first `count` records, which end a run, the earlier parts have, and this one.
    fn dealt(&self, count: u64) -> (u64, u64) {
        let (mut left, mut total, mut own) = (count, self.records, 0);
        for (part, &size) in self.sizes.iter().enumerate() {
            let phase = Draws::new(derive(derive(self.seed, 0), part as u64)).below(total);
            let sum = u128::from(left) * u128::from(size) + u128::from(phase);
            own = sum.checked_div(total.into()).unwrap_or(0) as u64;
            left -= own;
            total -= size;
        }
        (count - left - own, own)
    }

    /// How many of this part's records come before a run, and a bit for each that is in the run.
    fn run(&self, run: u64) -> (u64, u64) {
        let (start, end) = ((run * RUN).min(self.records), ((run + 1) * RUN).min(self.records));
        let ((earlier_before, before), (earlier_after, after)) =
            (self.dealt(start), self.dealt(end));
        let first = (earlier_after - earlier_before) as usize;
        let mut slots: [u8; RUN as usize] = std::array::from_fn(|slot| slot as u8);
        let (mut draws, mut bits) = (Draws::new(derive(derive(self.seed, 1), run)), 0);
        for index in 0..first + (after - before) as usize {
            slots.swap(index, index + draws.below(end - start - index as u64) as usize);
            if index >= first {
                bits |= 1 << slots[index];
            }
        }
        (before, bits)
    }

    fn count_below_in_all(&self, number: u64) -> u64 {
        let (before, bits) = self.run(number / RUN);
        before + u64::from((bits & ((1 << (number % RUN)) - 1)).count_ones())
    }

    /// How many of the part's records come before the branch's record `number`, in all branches.
    pub(super) fn rank_at(&self, number: u64) -> u64 {
        self.count_below_in_all(self.offset + number)
    }

    /// Appends the branch's numbers of the part's records with these ranks, which are not none.
    pub(super) fn append_members(&self, ranks: Range<u64>, out: &mut Vec<u64>) {
        let mut rank = ranks.start;
        while rank < ranks.end {
            let run = self.run_of(rank);
            let (before, bits) = self.run(run);
            rank = append_bits(bits, before, &ranks, (run * RUN).wrapping_sub(self.offset), out);
        }
    }

    /// The run that holds the part's record of this rank.
    fn run_of(&self, rank: u64) -> u64 {
        // Each part's rounding moves a count by less than one from its share.
        let (slack, size) = (self.sizes.len() as u64, self.sizes[self.sizes.len() - 1]);
        let run_at = |rank: u64| {
            (u128::from(rank.min(size)) * u128::from(self.records) / u128::from(size)) as u64 / RUN
        };
        let (mut low, mut high) =
            (run_at(rank.saturating_sub(slack)), run_at(rank + 1 + slack) + 1);
        while high - low > 1 {
            let middle = low.midpoint(high);
            let (_, before) = self.dealt((middle * RUN).min(self.records));
            if before <= rank { low = middle } else { high = middle }
        }
        low
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(sizes: &[u64], seed: u64) -> Vec<Vec<u64>> {
        let records = sizes.iter().sum();
        let members = |part: usize| {
            let split = Split { sizes: sizes[..=part].to_vec(), records, offset: 0, seed };
            let mut members = Vec::new();
            split.append_members(0..sizes[part], &mut members);
            for (rank, &member) in members.iter().enumerate() {
                assert_eq!(split.rank_at(member), rank as u64);
                let mut alone = Vec::new();
                split.append_members(rank as u64..rank as u64 + 1, &mut alone);
                assert_eq!(alone, [member]);
            }
            members
        };
        (0..sizes.len()).map(members).collect()
    }

    #[test]
    fn the_parts_have_their_sizes_and_cover_the_records() {
        for seed in 0..200 {
            let mut draws = Draws::new(seed);
            let count = 1 + draws.below(6);
            let mut size = |_| [0, 1, draws.below(20), draws.below(600)][draws.below(4) as usize];
            let sizes: Vec<_> = (0..count).map(&mut size).collect();
            let parts = parts(&sizes, seed);
            assert!(parts.iter().map(|part| part.len() as u64).eq(sizes.iter().copied()));
            let mut all = parts.concat();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..sizes.iter().sum()), "{sizes:?}");
        }
    }

    #[test]
    fn every_record_is_equally_likely_to_be_in_a_part() {
        let mut hits = [0; 150];
        for seed in 0..2000 {
            for &member in &parts(&[0, 135, 15], seed)[2] {
                hits[member as usize] += 1;
            }
        }
        assert!(hits.iter().all(|hits| (150..250).contains(hits)), "{hits:?}");
    }

    #[test]
    fn golden_split() {
        assert_eq!(
            parts(&[190, 6, 4], 7)[1..],
            [vec![18, 68, 124, 153, 190, 199], vec![2, 27, 82, 171]]
        );
    }

    #[test]
    fn sizes_are_pytorch_s() {
        assert_eq!(split_sizes(&[0.3, 0.3, 0.4], 31).unwrap(), [10, 9, 12]);
        assert_eq!(split_sizes(&[0.29, 0.71], 100).unwrap(), [29, 71]);
        assert_eq!(split_sizes(&[7.0, 3.0], 10).unwrap(), [7, 3]);
        assert!(split_sizes(&[8.0, 2.0], 11).unwrap_err().message().contains("11 records"));
    }

    #[test]
    fn whole_values_come_close_to_the_sizes_and_leave_no_part_empty() {
        let sizes_of = |groups: &[u64], sizes: &[u64]| {
            let mut counts = vec![0; HASHES.into()];
            for (index, &count) in groups.iter().enumerate() {
                counts[100 * index + 5] = count;
            }
            let sum = |own: Range<u16>| own.map(|hash| counts[usize::from(hash)]).sum();
            split_hashes(&counts, sizes).into_iter().map(sum).collect::<Vec<u64>>()
        };
        assert_eq!(sizes_of(&[10; 10], &[77, 0, 23]), [80, 0, 20]);
        assert_eq!(sizes_of(&[30, 30, 40], &[98, 1, 1]), [30, 30, 40]);
        assert_eq!(sizes_of(&[100], &[80, 20, 0]), [100, 0, 0]);
    }
}
