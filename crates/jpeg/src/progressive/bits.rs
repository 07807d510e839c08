//! Reading bits and Huffman symbols one at a time.

use crate::Declined;
use crate::huffman::Definition;

/// The bits that may be taken after a [`Bits::refill`].
pub const REFILLED: u32 = 56;

/// Codes up to this long are found in one look-up.
const SHORT_BITS: u8 = 10;

pub struct Bits<'a> {
    bytes: &'a [u8],
    /// The first byte that is not counted in `count`.
    next: usize,
    /// The coming bits, at the top.
    word: u64,
    count: u32,
}

impl<'a> Bits<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8], start: usize) -> Self {
        Self { bytes, next: start, word: 0, count: 0 }
    }

    /// The bits of `bytes` before the next one.
    #[inline(always)]
    pub fn position(&self) -> usize {
        8 * self.next - self.count as usize
    }

    /// Past the end it reads zeros, and the position tells.
    #[inline(always)]
    pub fn refill(&mut self) {
        if let Some(bytes) = self.bytes.get(self.next..self.next + 8) {
            self.word |= u64::from_be_bytes(bytes.try_into().expect("8 bytes")) >> self.count;
        }
        self.next += (63 - self.count as usize) / 8;
        self.count |= REFILLED;
    }

    #[inline(always)]
    pub fn take(&mut self, count: u32) -> u64 {
        // Two shifts, since one of 64 is not defined.
        let taken = self.word >> 1 >> (63 - count);
        self.word <<= count;
        self.count -= count;
        taken
    }
}

/// A Huffman code and the two halves of the byte that it stands for.
#[derive(Clone, Copy, Default)]
#[repr(align(4))]
pub struct Symbol {
    /// Zero if there is no such code.
    length: u8,
    pub run: u8,
    pub size: u8,
}

/// The symbols of one table, by the bits that they start with.
pub struct Lookup {
    short: [Symbol; 1 << SHORT_BITS],
    /// Each longer symbol, after the lowest 16 bits that start with it. In ascending order.
    long: [(u16, Symbol); 256],
    long_count: usize,
}

impl Lookup {
    /// A symbol is declined when it is met, unless its run and size are `allowed`.
    pub fn new(definition: Definition, allowed: impl Fn(u8, u8) -> bool) -> Self {
        let none = Symbol::default();
        let mut lookup = Self { short: [none; _], long: [(0, none); _], long_count: 0 };
        let mut start = 0;
        for (length, byte) in definition.codes() {
            let (symbol, span) =
                (Symbol { length, run: byte >> 4, size: byte & 15 }, 0x10000 >> length);
            match allowed(symbol.run, symbol.size) {
                true if length <= SHORT_BITS => {
                    let spare = 16 - SHORT_BITS;
                    lookup.short[start >> spare..][..span >> spare].fill(symbol);
                }
                true => {
                    lookup.long[lookup.long_count] = (start as u16, symbol);
                    lookup.long_count += 1;
                }
                false => {}
            }
            start += span;
        }
        lookup
    }

    /// Takes the next code, of at most 16 bits.
    #[inline(always)]
    pub fn take(&self, bits: &mut Bits) -> Result<Symbol, Declined> {
        let mut symbol = self.short[(bits.word >> (64 - SHORT_BITS)) as usize];
        if symbol.length == 0 {
            symbol = self.find_long((bits.word >> 48) as u16).ok_or(Declined)?;
        }
        bits.take(symbol.length.into());
        Ok(symbol)
    }

    #[cold]
    fn find_long(&self, bits: u16) -> Option<Symbol> {
        let long = &self.long[..self.long_count];
        let &(start, symbol) = long[..long.partition_point(|&(start, _)| start <= bits)].last()?;
        ((bits - start) >> (16 - symbol.length) == 0).then_some(symbol)
    }
}
