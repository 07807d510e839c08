//! Recognises keys, and the usual encoding of a feature that is one number or one short string.
//!
//! Writers encode such a map entry as `0a L 0a K key 12 N+4 kind N+2 0a N value`, where the value
//! is N bytes and L is K + N + 8. A few comparisons of whole words verify all of it.

use std::ops::Range;

use super::{
    Feature,
    wire::{HIGH_BITS, Kind, join_sevens, word},
};

/// Bytes from the start of an entry: enough for any whose length takes one byte, and a word more.
pub(super) type Window = [u8; 160];

/// How to recognise the entries with one key.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    /// The entry's first 16 bytes, where `mask` has ones: all but L, up to the key's end.
    head: [u64; 2],
    mask: [u64; 2],
    /// The six bytes after the key, if N were 0.
    tail: u64,
    key_len: u8,
    value: Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Value {
    Int,
    Float,
    String,
    /// Several values, or any number of them.
    Other,
    Unwanted,
}

/// The bytes of a key that a pattern's head holds.
const HEAD_KEY: usize = 12;

impl Pattern {
    /// Matches nothing.
    pub const NEVER: Self =
        Self { head: [1, 1], mask: [0, 0], tail: 0, key_len: 0, value: Value::Other };

    pub fn new(feature: &Feature) -> Self {
        let key = feature.name.as_bytes();
        if key.len() >= 0x80 {
            return Self::NEVER;
        }
        let mut window = [0; size_of::<Window>()];
        window[..4].copy_from_slice(&[0x0a, 0, 0x0a, key.len() as u8]);
        window[4..4 + key.len()].copy_from_slice(key);
        let value = match feature.kind {
            Kind::Int if feature.is_one_number() => Value::Int,
            Kind::Float if feature.is_one_number() => Value::Float,
            Kind::Bytes if feature.is_one_string() => Value::String,
            _ => Value::Other,
        };
        let tail = u64::from_le_bytes([0x12, 4, (feature.kind as u8) << 3 | 2, 2, 0x0a, 0, 0, 0]);
        Self { tail, value, ..Self::unwanted(&window) }
    }

    /// Matches the keys that have the length and the first bytes of the one in the window.
    #[inline]
    pub fn unwanted(window: &Window) -> Self {
        let len = usize::from(window[3]).min(HEAD_KEY);
        let mask = u128::MAX >> (8 * (HEAD_KEY - len)) & !0x7f00;
        let mask = [mask as u64, (mask >> 64) as u64];
        let head = [word(window, 0) & mask[0], word(window, 8) & mask[1]];
        Self { head, mask, tail: 0, key_len: window[3], value: Value::Unwanted }
    }

    #[inline(always)]
    pub fn is_unwanted(&self) -> bool {
        self.value == Value::Unwanted
    }

    #[inline(always)]
    pub fn is_string(&self) -> bool {
        self.value == Value::String
    }

    /// Whether the window starts with a short entry that an unwanted pattern says to pass over.
    #[inline(always)]
    pub fn skips(&self, window: &Window) -> bool {
        self.starts(window) && is_plain(window)
    }

    #[inline(always)]
    fn starts(&self, window: &Window) -> bool {
        let differs = |half: usize| word(window, 8 * half) & self.mask[half] ^ self.head[half];
        differs(0) | differs(1) == 0
    }

    /// Whether the window starts with a short entry whose key is `key`, the pattern's own.
    #[inline(always)]
    pub fn matches<'a>(&self, window: &Window, key: impl FnOnce() -> &'a [u8]) -> bool {
        let len = usize::from(self.key_len & 0x7f);
        self.starts(window) && (len <= HEAD_KEY || window[4..4 + len] == *key())
    }

    /// The value of an entry that matches, if it is encoded the usual way: a number's bits, or a
    /// string's place for [`string_range`]. The window begins at the offset `at` of its buffer.
    #[inline(always)]
    pub fn value(&self, window: &Window, at: usize) -> Option<u64> {
        let key_len = usize::from(self.key_len & 0x7f);
        let len = u64::from(window[1]).wrapping_sub(key_len as u64 + 8);
        let tail = self.tail.wrapping_add(len.wrapping_mul(0x0100_0100_0100));
        if word(window, 4 + key_len) & 0xffff_ffff_ffff != tail {
            return None;
        }
        let value = word(window, 10 + key_len);
        match self.value {
            Value::Int => {
                let ends = !value & HIGH_BITS;
                if ends != 0 {
                    let found = u64::from(ends.trailing_zeros() / 8 + 1);
                    return (found == len).then_some(join_sevens(value & (ends ^ (ends - 1))));
                }
                let (ninth, tenth) = (window[18 + key_len], window[19 + key_len]);
                let top = match len {
                    9 if ninth < 0x80 => u64::from(ninth),
                    10 if ninth >= 0x80 && tenth < 0x80 => u64::from(ninth & 0x7f | tenth << 7),
                    _ => return None,
                };
                Some(join_sevens(value) | top << 56)
            }
            Value::Float => (len == 4).then_some(value & 0xffff_ffff),
            Value::String => (len < 0x80).then(|| ((at + 10 + key_len) as u64) << 8 | len),
            Value::Other | Value::Unwanted => None,
        }
    }
}

/// Where a string that [`Pattern::value`] found lies in its buffer.
#[inline(always)]
pub(super) fn string_range(value: u64) -> Range<usize> {
    let start = (value >> 8) as usize;
    start..start + usize::from(value as u8)
}

/// The key of a short entry.
#[inline(always)]
pub(super) fn short_key(window: &Window) -> Option<&[u8]> {
    let &[0x0a, ..0x80, 0x0a, len @ ..0x80, ..] = window else { return None };
    Some(&window[4..4 + usize::from(len)])
}

/// Whether a short entry is its key, its `Feature` and nothing else.
#[inline(always)]
fn is_plain(window: &Window) -> bool {
    let key_len = usize::from(window[3] & 0x7f);
    window[4 + key_len] == 0x12
        && usize::from(window[1]) == key_len + 4 + usize::from(window[5 + key_len])
}

/// Finds a feature by its key: an open-addressed table that only the pipeline's names go into.
pub(super) struct Keys {
    table: Vec<u32>,
    /// The heads of the keys that do not fit in one, sorted.
    long_heads: Vec<[u64; 2]>,
}

impl Keys {
    const EMPTY: u32 = u32::MAX;

    pub fn new(features: &[Feature]) -> Self {
        let mut table = vec![Self::EMPTY; (features.len() * 8).next_power_of_two()];
        for (slot, feature) in features.iter().enumerate() {
            let mut index = hash(feature.name.as_bytes());
            while table[index & (table.len() - 1)] != Self::EMPTY {
                index += 1;
            }
            index &= table.len() - 1;
            table[index] = slot as u32;
        }
        let long = features.iter().filter(|feature| feature.name.len() > HEAD_KEY);
        let mut long_heads: Vec<_> = long.map(|feature| Pattern::new(feature).head).collect();
        long_heads.sort_unstable();
        Self { table, long_heads }
    }

    /// Whether the pattern of an unwanted key would match a feature's too.
    pub fn shadows(&self, unwanted: &Pattern) -> bool {
        self.long_heads.binary_search(&unwanted.head).is_ok()
    }

    /// The first feature that may have this key and that `is_it` confirms.
    #[inline(always)]
    pub fn find(&self, key: &[u8], is_it: impl Fn(usize) -> bool) -> Option<usize> {
        let indices = (hash(key)..).map(|index| self.table[index & (self.table.len() - 1)]);
        indices
            .take_while(|&slot| slot != Self::EMPTY)
            .map(|slot| slot as usize)
            .find(|&s| is_it(s))
    }
}

#[inline(always)]
pub(super) fn hash(key: &[u8]) -> usize {
    let mix =
        |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let len = key.len();
    let last = match (key.last_chunk::<8>(), key.first_chunk::<4>(), key.last_chunk::<4>()) {
        (Some(last), ..) => u64::from_le_bytes(*last),
        (_, Some(a), Some(b)) => {
            u64::from(u32::from_le_bytes(*a)) << 32 | u64::from(u32::from_le_bytes(*b))
        }
        _ if len == 0 => 0,
        _ => u64::from_le_bytes([key[0], key[len / 2], key[len - 1], len as u8, 0, 0, 0, 0]),
    };
    let words = key.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word));
    let hash = mix(words.fold(0, mix), last);
    (mix(hash, hash >> 32) >> 36) as usize
}
