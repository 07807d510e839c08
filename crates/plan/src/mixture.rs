//! Which input fills each position of a mixture, in closed form.
//!
//! Golden tests pin the result: it must never change.

use crate::{
    dealer::Dealer,
    runs::{cut_run, take_rows},
    sequence::ENDLESS,
};

/// The most times that an input halves its windows. Beyond this, a window is one block anyway.
pub(crate) const MAX_HALVINGS: u32 = 16;
/// Shares become whole numbers out of this many. All numbers up to 20 and 100,000 divide it, so
/// that usual weights stay exact.
const WHOLE: f64 = 232_792_560.0 * 10_000.0;

/// Inputs' weights, from each of some positions on.
#[derive(Debug)]
pub struct Mixture {
    stretches: Vec<Stretch>,
}

#[derive(Debug)]
struct Stretch {
    start: u64,
    /// The records that each input has given before it.
    given: Vec<u64>,
    /// Each input's share, from 0 to 1.
    shares: Vec<f64>,
    dealer: Dealer,
}

impl Stretch {
    fn new(start: u64, given: Vec<u64>, weights: &[u64]) -> Self {
        let sum = weights.iter().sum::<u64>() as f64;
        let shares = weights.iter().map(|&weight| weight as f64 / sum).collect();
        Self { start, given, shares, dealer: Dealer::new(weights) }
    }

    fn given_before(&self, position: u64) -> Vec<u64> {
        let mut given = self.given.clone();
        self.dealer.add_dealt(position - self.start, &mut given);
        given
    }
}

impl Mixture {
    /// In each run of as many positions as `counts` add up to, each input has exactly its count.
    pub(crate) fn of_counts(counts: &[u64]) -> Self {
        Self { stretches: vec![Stretch::new(0, vec![0; counts.len()], counts)] }
    }

    /// Takes each input's weight from each position on. The first position is 0.
    pub(crate) fn of_weights(schedule: impl IntoIterator<Item = (u64, Vec<f64>)>) -> Self {
        let mut stretches = Vec::<Stretch>::new();
        for (start, weights) in schedule {
            let sum: f64 = weights.iter().sum();
            let whole =
                |&weight: &f64| ((weight / sum * WHOLE).round() as u64).max((weight > 0.0).into());
            let weights: Vec<_> = weights.iter().map(whole).collect();
            let given =
                stretches.last().map_or(vec![0; weights.len()], |own| own.given_before(start));
            stretches.push(Stretch::new(start, given, &weights));
        }
        Self { stretches }
    }

    fn stretch_at(&self, position: u64) -> &Stretch {
        &self.stretches[self.stretches.partition_point(|own| own.start <= position) - 1]
    }

    /// The input that fills `position`, and how many records it has given before.
    #[inline]
    pub fn locate(&self, position: u64) -> (usize, u64) {
        let stretch = self.stretch_at(position);
        let (input, count) = stretch.dealer.locate(position - stretch.start);
        (input, stretch.given[input] + count)
    }

    /// As [`Self::locate`], for the positions from `first` on, one for each of `rows`. `visit` gets
    /// each run of an input's records: the input, its earlier records, and their rows.
    pub(crate) fn locate_run(
        &self,
        first: u64,
        rows: Vec<u32>,
        visit: &mut dyn FnMut(usize, u64, Vec<u32>),
    ) {
        cut_run(first, rows, |position, rows| {
            let index = self.stretches.partition_point(|own| own.start <= position) - 1;
            let (stretch, next) = (&self.stretches[index], self.stretches.get(index + 1));
            let rows = take_rows(rows, next.map_or(u64::MAX, |next| next.start - position));
            stretch.dealer.deal_run(position - stretch.start, rows, &mut |input, count, rows| {
                visit(input, stretch.given[input] + count, rows);
            });
        });
    }

    /// The records that each input has given before `position`.
    pub fn given_before(&self, position: u64) -> Vec<u64> {
        self.stretch_at(position).given_before(position)
    }

    /// Each input's share at `position`, from 0 to 1.
    pub fn shares_at(&self, position: u64) -> &[f64] {
        &self.stretch_at(position).shares
    }

    /// The greatest share that an input ever has.
    pub(crate) fn greatest_share(&self, input: usize) -> f64 {
        self.stretches.iter().map(|own| own.shares[input]).fold(0.0, f64::max)
    }

    /// How often an input halves its windows, so that they last about as long as the others'.
    pub(crate) fn halvings(&self, input: usize) -> u32 {
        // The cast saturates for an input that has no share.
        ((1.0 / self.greatest_share(input)) as u64).max(1).ilog2().min(MAX_HALVINGS)
    }

    /// The most positions in which no input is due more than its length, or `None` if there is no
    /// most. An input's length is `None` if it has no end.
    pub(crate) fn longest_without_repeats(&self, lens: &[Option<u64>]) -> Option<u64> {
        let mut longest = ENDLESS;
        for (input, len) in lens.iter().enumerate() {
            if let Some(len) = *len {
                longest = longest.min(self.runs_out_at(input, len));
            }
        }
        if longest == ENDLESS {
            return None;
        }
        // An input may be a record ahead of its share there.
        let repeats = |end: u64| {
            let given = self.given_before(end).into_iter();
            given.zip(lens).any(|(given, len)| len.is_some_and(|len| given > len))
        };
        let (mut low, mut high) = (0, longest + 1);
        while high - low > 1 {
            let middle = low.midpoint(high);
            if repeats(middle) { high = middle } else { low = middle }
        }
        Some(low)
    }

    /// Where an input's share of the positions comes to `len`.
    fn runs_out_at(&self, input: usize, len: u64) -> u64 {
        /// Makes up for shares that were rounded up.
        const SLACK: f64 = 1.0 + 1e-9;
        let ends = self.stretches.iter().skip(1).map(|own| own.start).chain([ENDLESS]);
        let mut left = len as f64;
        for (stretch, end) in self.stretches.iter().zip(ends) {
            let (share, positions) = (stretch.shares[input], (end - stretch.start) as f64);
            if share > 0.0 && left < share * positions {
                return (stretch.start + (left / share * SLACK) as u64).min(ENDLESS);
            }
            left -= share * positions;
        }
        ENDLESS
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Draws;

    fn fixed(weights: &[f64]) -> Mixture {
        Mixture::of_weights([(0, weights.to_vec())])
    }

    /// How far any run of positions is from any input's share, at most.
    fn worst_error(weights: &[f64], positions: u64) -> f64 {
        let (mixture, sum) = (fixed(weights), weights.iter().sum::<f64>());
        let mut bounds = vec![(0.0_f64, 0.0_f64); weights.len()];
        for position in 0..positions {
            for (input, given) in mixture.given_before(position).into_iter().enumerate() {
                let ahead = given as f64 - position as f64 * weights[input] / sum;
                bounds[input] = (bounds[input].0.min(ahead), bounds[input].1.max(ahead));
            }
        }
        bounds.iter().map(|(least, most)| most - least).fold(0.0, f64::max)
    }

    #[test]
    fn each_input_gives_its_records_in_turn_under_any_schedule() {
        for seed in 0..100 {
            let mut draws = Draws::new(seed);
            let inputs = 1 + draws.below(9) as usize;
            let mut entry = |start| {
                let mut weights: Vec<_> = (0..inputs).map(|_| draws.below(4) as f64).collect();
                weights[draws.below(inputs as u64) as usize] += draws.uniform(0.01, 1.0);
                (start, weights)
            };
            let mixture = Mixture::of_weights([entry(0), entry(37), entry(38), entry(150)]);
            let mut given = vec![0; inputs];
            for position in 0..300 {
                assert_eq!(mixture.given_before(position), given);
                let (input, count) = mixture.locate(position);
                assert!(count == given[input] && mixture.shares_at(position)[input] > 0.0);
                given[input] += 1;
            }
        }
    }

    #[test]
    fn every_run_of_positions_has_nearly_its_shares() {
        for seed in 0..200 {
            let mut draws = Draws::new(seed);
            let inputs = 2 + seed as usize % 12;
            let weights: Vec<_> = (0..inputs).map(|_| draws.log_uniform(0.01, 1.0)).collect();
            let bound = if inputs == 2 { 1.0 } else { 3.0 };
            assert!(worst_error(&weights, 1000) < bound, "{weights:?}");
        }
    }

    #[test]
    fn weights_in_tenths_keep_every_run_within_one_record() {
        for a in 1..9 {
            for b in 1..10 - a {
                let weights = [a, b, 10 - a - b].map(|tenths| f64::from(tenths) / 10.0);
                assert!(worst_error(&weights, 100) < 1.0 + 1e-9, "{weights:?}");
            }
        }
        assert!(worst_error(&[0.4, 0.3, 0.2, 0.1], 100) < 1.0 + 1e-9);
    }

    #[test]
    fn counts_are_exact_far_into_training() {
        let counts = [9_999_999_967, 3, 12_345_678_901];
        let (mixture, sum) = (Mixture::of_counts(&counts), counts.iter().sum::<u64>());
        assert_eq!(mixture.given_before(1000 * sum), counts.map(|count| 1000 * count));
        assert_eq!(fixed(&[0.7, 0.3]).given_before(10_u64.pow(15))[1], 3 * 10_u64.pow(14));
    }

    #[test]
    fn the_default_length_repeats_no_input() {
        let longest =
            |weights: &[f64], lens: &[Option<u64>]| fixed(weights).longest_without_repeats(lens);
        assert_eq!(longest(&[0.5, 0.5], &[Some(100), Some(1000)]), Some(200));
        assert_eq!(longest(&[1.0, 22.0], &[Some(10), None]), Some(230));
        assert_eq!(longest(&[0.7, 0.3, 0.0], &[Some(700), Some(900), Some(0)]), Some(1000));
        assert_eq!(longest(&[1.0, 1.0], &[None, None]), None);
        let schedule = Mixture::of_weights([(0, vec![1.0, 0.0]), (50, vec![1.0, 3.0])]);
        assert_eq!(schedule.longest_without_repeats(&[Some(100), Some(600)]), Some(250));
    }
}
