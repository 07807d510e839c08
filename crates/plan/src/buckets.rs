//! How `bucket` reorders a pool of positions by their records' lengths.
//!
//! Golden tests pin the result: it must never change.

use crate::{Draws, Span, draws::derive};

/// The positions of `pool`, counted from its start, in their new order. `lengths` has one for each.
///
/// Runs begin at multiples of `size`, so they stay in step with batches. Each is sorted, and they
/// come in random order unless `seed` is `None`.
pub(crate) fn arrange(pool: Span, size: u64, lengths: &[f32], seed: Option<u64>) -> Vec<u32> {
    let mut sorted: Vec<u32> = (0..lengths.len() as u32).collect();
    sorted.sort_by(|&a, &b| lengths[a as usize].total_cmp(&lengths[b as usize]));
    // A run that two pools share gets the shortest records of both, which are alike.
    let head_len = (pool.start.next_multiple_of(size).min(pool.end) - pool.start) as usize;
    let (head, rest) = sorted.split_at(head_len);
    let (tail, whole) = rest.split_at(rest.len() % size as usize);
    let mut runs: Vec<_> = whole.chunks(size as usize).collect();
    if let Some(seed) = seed {
        Draws::new([4, pool.epoch, pool.start].into_iter().fold(seed, derive)).shuffle(&mut runs);
    }
    [head, &runs.concat(), tail].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_lie_on_the_grid_and_the_shortest_records_fill_the_ends() {
        let lengths = [9.0, 1.0, 8.0, 2.0, 7.0, 3.0, 6.0, 4.0, 5.0];
        let arranged = |seed| {
            let order = arrange(Span { epoch: 0, start: 5, end: 14 }, 3, &lengths, seed);
            order.iter().map(|&index| lengths[index as usize] as u8).collect::<Vec<_>>()
        };
        assert_eq!(arranged(None), [1, 4, 5, 6, 7, 8, 9, 2, 3]);
        assert!((0..20).any(|seed| arranged(Some(seed)) == [1, 7, 8, 9, 4, 5, 6, 2, 3]));
    }
}
