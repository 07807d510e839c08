//! The key orders seen so far.
//!
//! Protobuf maps are written in hash order, which differs from one writing process to the next. So
//! a shuffled batch holds many orders, and they are told apart by their first keys.

use super::{
    keys::{Pattern, hash, short_key},
    wire::Reader,
};

const WAYS: usize = 1024;
/// The most entries remembered, which is about 3 MiB.
const MAX_GUESSES: usize = 1 << 16;

/// What an entry is expected to be.
#[derive(Clone, Copy)]
pub(super) struct Guess {
    pub pattern: Pattern,
    /// The feature's index, if the key is wanted.
    pub slot: u32,
}

impl Guess {
    pub const NONE: Self = Self { pattern: Pattern::NEVER, slot: 0 };
}

pub(super) struct Orders {
    ways: Vec<Vec<Guess>>,
    guesses: usize,
}

impl Default for Orders {
    fn default() -> Self {
        Self { ways: vec![Vec::new(); WAYS], guesses: 0 }
    }
}

impl Orders {
    /// Where the order of these entries is kept.
    #[inline]
    pub fn way(entries: Reader) -> usize {
        let (mut at, mut way) = (entries.at, 0usize);
        for _ in 0..2 {
            if at < entries.end
                && let Some(window) = entries.buffer[at..].first_chunk()
                && let Some(key) = short_key(window)
            {
                way = way.wrapping_mul(31).wrapping_add(hash(key));
                at += 2 + usize::from(window[1]);
            }
        }
        way % WAYS
    }

    /// The guesses for the entries from `index` on.
    #[inline]
    pub fn from(&self, way: usize, index: usize) -> &[Guess] {
        self.ways[way].get(index..).unwrap_or_default()
    }

    #[inline]
    pub fn learn(&mut self, way: usize, index: usize, guess: Guess) {
        let order = &mut self.ways[way];
        if index < order.len() {
            order[index] = guess;
        } else if self.guesses == MAX_GUESSES {
            // The shards being read have moved on, or their orders never repeat.
            *self = Self::default();
        } else if index == order.len() {
            order.push(guess);
            self.guesses += 1;
        }
    }
}
