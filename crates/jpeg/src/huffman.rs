//! Huffman codes as a file defines them.

use crate::states::{BAD_AC, BAD_DC, END};
use crate::{Declined, require};

/// The code lengths and symbols of one table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Definition<'a> {
    /// How many codes there are of each length from 1 to 16.
    pub counts: &'a [u8],
    pub symbols: &'a [u8],
}

impl<'a> Definition<'a> {
    /// Declines unless the codes fit and leave the all-ones code free, as the standard asks.
    pub fn new(counts: &'a [u8], symbols: &'a [u8]) -> Result<Self, Declined> {
        let space = counts.iter().fold(0, |space, &count| 2 * space + u32::from(count));
        require(space < 1 << 16 && symbols.len() <= 256)?;
        Ok(Self { counts, symbols })
    }

    /// The length and the symbol of each code, from the lowest code up.
    pub fn codes(self) -> impl Iterator<Item = (u8, u8)> {
        let lengths = (1..)
            .zip(self.counts)
            .flat_map(|(length, &count)| std::iter::repeat_n(length, count.into()));
        lengths.zip(self.symbols.iter().copied())
    }
}

/// A code and the magnitude bits after it.
#[derive(Clone, Copy)]
pub struct Symbol {
    pub code_length: u8,
    /// The number of magnitude bits.
    pub size: u8,
    /// Zigzag positions covered, or one of the special advances in [`crate::states`].
    pub advance: u8,
}

impl Symbol {
    pub const fn special(code_length: u8, advance: u8) -> Self {
        Self { code_length, size: 0, advance }
    }

    pub const fn length(self) -> u8 {
        self.code_length + self.size
    }
}

/// The symbols of one table in order of code, which is also in order of code length.
pub struct Code {
    symbols: [Symbol; 256],
    count: usize,
    /// Stands for bits that start no code. It takes one of them, so a lane always moves on.
    pub unknown: Symbol,
}

impl Code {
    pub fn new(ac: bool, definition: Definition) -> Self {
        let unknown = Symbol::special(1, if ac { BAD_AC } else { BAD_DC });
        let mut code = Self { symbols: [unknown; 256], count: definition.symbols.len(), unknown };
        for (symbol, (code_length, byte)) in code.symbols.iter_mut().zip(definition.codes()) {
            let (advance, size) = match (ac, byte >> 4, byte & 15) {
                (false, 0, size @ 0..=11) => (1, size),
                (true, 0, 0) => (END, 0),
                (true, 15, 0) => (16, 0),
                (true, run, size @ 1..=10) => (run + 1, size),
                // No 8-bit image needs the others, so they are errors where they are used.
                _ => (unknown.advance, 0),
            };
            *symbol = Symbol { code_length, size, advance };
        }
        code
    }

    pub fn symbols(&self) -> &[Symbol] {
        &self.symbols[..self.count]
    }
}

/// The coefficient that `size` magnitude bits stand for.
pub const fn extend(raw: i16, size: u8) -> i16 {
    let mask = (1 << size) - 1;
    if raw <= mask / 2 { raw - mask } else { raw }
}
