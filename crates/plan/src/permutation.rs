//! A random permutation that is computed rather than stored, in either direction.

use crate::draws::{derive, mix};

const ROUNDS: u64 = 8;
/// Narrower Feistel networks reach too few of the permutations.
const MIN_BITS: u32 = 8;

/// A permutation of `0..len`: a Feistel network, applied until it lands inside the range.
#[derive(Debug)]
pub(crate) struct Permutation {
    len: u64,
    low_bits: u32,
    high_bits: u32,
    /// `None` for the identity.
    keys: Option<[u64; ROUNDS as usize]>,
}

impl Permutation {
    pub fn new(len: u64, key: Option<u64>) -> Self {
        let bits = len.next_power_of_two().ilog2().max(MIN_BITS);
        let keys = key.map(|key| std::array::from_fn(|round| derive(key, round as u64)));
        Self { len, low_bits: bits / 2, high_bits: bits - bits / 2, keys }
    }

    pub fn forward(&self, value: u64) -> u64 {
        self.walk(value, 0..ROUNDS as usize)
    }

    pub fn backward(&self, value: u64) -> u64 {
        self.walk(value, (0..ROUNDS as usize).rev())
    }

    fn walk(&self, mut value: u64, rounds: impl Iterator<Item = usize> + Clone) -> u64 {
        let Some(keys) = &self.keys else { return value };
        let (low_mask, high_mask) = ((1 << self.low_bits) - 1, (1 << self.high_bits) - 1);
        loop {
            let (mut low, mut high) = (value & low_mask, value >> self.low_bits);
            for round in rounds.clone() {
                if round % 2 == 0 {
                    low ^= mix(keys[round] ^ high) & low_mask;
                } else {
                    high ^= mix(keys[round] ^ low) & high_mask;
                }
            }
            value = high << self.low_bits | low;
            if value < self.len {
                return value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backward_undoes_forward() {
        for len in [1, 2, 3, 255, 256, 257, 5000] {
            let permutation = Permutation::new(len, Some(len));
            for value in 0..len {
                let image = permutation.forward(value);
                assert!(image < len);
                assert_eq!(permutation.backward(image), value);
            }
        }
    }

    #[test]
    fn small_permutations_are_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for key in 0..4800 {
            let permutation = Permutation::new(4, Some(key));
            *counts.entry([0, 1, 2, 3].map(|value| permutation.forward(value))).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (140..260).contains(count)), "{counts:?}");
    }
}
