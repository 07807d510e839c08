//! Look-up tables for Huffman codes. Most photos bring their own codes, so the tables must also be
//! quick to build.

use crate::header::Header;
use crate::kernels::Kernels;
use crate::{Declined, require};

/// Bits looked at to find one symbol, a [`Pair`] and a [`Stride`].
const SYMBOL_BITS: usize = 9;
const PAIR_BITS: usize = 10;
const STRIDE_BITS: usize = 12;

/// How far the end-of-block symbol advances the zigzag position: further than any run of
/// coefficients can.
pub const END: u8 = 128;
/// The advance of an entry that leaves the work to [`Symbols::next`].
const SLOW: u8 = 255;

/// A code as a file defines it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Definition<'a> {
    /// How many codes there are of each length from 1 to 16.
    counts: &'a [u8],
    symbols: &'a [u8],
}

impl<'a> Definition<'a> {
    /// Declines unless the codes fit and leave the all-ones code free, as the standard asks.
    pub fn new(counts: &'a [u8], symbols: &'a [u8]) -> Result<Self, Declined> {
        let space = counts.iter().fold(0, |space, &count| 2 * space + u32::from(count));
        require(space < 1 << 16 && symbols.len() <= 256)?;
        Ok(Self { counts, symbols })
    }
}

/// A code and the magnitude bits after it.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub struct Symbol {
    /// Bits in all. Zero if the symbol is not allowed.
    pub length: u8,
    /// Zigzag positions covered, or [`END`].
    pub advance: u8,
    /// A one for each magnitude bit.
    pub mask: u16,
}

impl Symbol {
    fn new(ac: bool, code_length: usize, byte: u8) -> Self {
        let (advance, size) = match (ac, byte >> 4, byte & 15) {
            (false, 0, size @ 0..=11) => (1, size),
            (true, 0, 0) => (END, 0),
            (true, 15, 0) => (16, 0),
            (true, run, size @ 1..=10) => (run + 1, size),
            _ => return Self::default(),
        };
        Self { length: code_length as u8 + size, advance, mask: (1 << size) - 1 }
    }
}

/// Finds one symbol at a time.
pub struct Symbols {
    short: [Symbol; 1 << SYMBOL_BITS],
    /// Each symbol in order of code, with the length of its code.
    all: Vec<(usize, Symbol)>,
    /// For each length, the first 16 bits past its codes and the number of symbols that long or
    /// shorter.
    limits: [(usize, usize); 17],
    /// The definition these were built from.
    source: Vec<u8>,
}

impl Symbols {
    fn new() -> Self {
        Self {
            short: [Symbol::default(); _],
            all: Vec::with_capacity(256),
            limits: [(0, 0); _],
            source: Vec::with_capacity(16 + 256),
        }
    }

    /// Returns false if there was nothing to do.
    #[inline(always)]
    fn build(&mut self, ac: bool, Definition { counts, symbols }: Definition) -> bool {
        if self.source.split_at_checked(16) == Some((counts, symbols)) {
            return false;
        }
        self.source.clear();
        self.source.extend(counts);
        self.source.extend(symbols);
        self.all.clear();
        for (length, &count) in (1..).zip(counts) {
            let ((limit, shorter), count) = (self.limits[length - 1], usize::from(count));
            self.all.extend(
                symbols[shorter..][..count]
                    .iter()
                    .map(|&byte| (length, Symbol::new(ac, length, byte))),
            );
            self.limits[length] = (limit + (count << (16 - length)), shorter + count);
        }
        spread(&self.all, &mut self.short, Symbol::default(), |symbol, entries| {
            entries.fill(symbol)
        });
        true
    }

    /// The symbol at the top of `window`.
    #[inline(always)]
    pub fn next(&self, window: u64) -> Result<Symbol, Declined> {
        let symbol = self.short[(window >> (64 - SYMBOL_BITS)) as usize];
        if symbol.length > 0 { Ok(symbol) } else { self.long((window >> 48) as usize) }
    }

    #[cold]
    fn long(&self, code: usize) -> Result<Symbol, Declined> {
        let length = self.limits.iter().filter(|&&(limit, _)| limit <= code).count();
        require(length <= 16)?;
        let (start, shorter) = self.limits[length - 1];
        let (_, symbol) = self.all[shorter + ((code - start) >> (16 - length))];
        require(symbol.length > 0).map(|()| symbol)
    }
}

/// Gives `write` each allowed symbol with the entries of `table` whose index starts with its code.
/// Sets the other entries to `none`.
#[inline(always)]
fn spread<T: Copy>(
    all: &[(usize, Symbol)],
    mut table: &mut [T],
    none: T,
    mut write: impl FnMut(Symbol, &mut [T]),
) {
    let size = table.len();
    for &(code_length, symbol) in all {
        if size >> code_length == 0 {
            break;
        }
        let entries;
        (entries, table) = table.split_at_mut(size >> code_length);
        if symbol.length > 0 { write(symbol, entries) } else { entries.fill(none) }
    }
    table.fill(none);
}

/// As many symbols as one look-up can pass over, their values ignored.
#[derive(Clone, Copy, Default)]
#[repr(C, align(2))]
pub struct Stride {
    pub length: u8,
    pub advance: u8,
}

/// Up to two coefficients: one that lies wholly in the bits looked at, then one whose magnitude may
/// reach past them. One that is absent reads as a zero at a position not yet written.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(8))]
pub struct Pair {
    pub length: u8,
    pub advance: u8,
    /// Distances from the present zigzag position.
    pub first_offset: u8,
    pub second_offset: u8,
    pub first_value: i16,
    pub second_mask: u16,
}

impl Pair {
    fn second(Symbol { length, advance, mask }: Symbol) -> Self {
        Self {
            length,
            advance,
            second_offset: (advance - 1) % 16 * u8::from(advance != END),
            second_mask: mask,
            ..Self::default()
        }
    }
}

/// The tables for one component's AC coefficients.
///
/// An entry cannot know that a block ends after position 63, so its user must check that it does
/// not run past.
pub struct Ac {
    pub symbols: Symbols,
    /// The table for `n` bits starts at `1 << n`. The narrower ones serve to build the widest.
    strides: [Stride; 2 << STRIDE_BITS],
    /// Likewise, but the narrower tables hold second coefficients only.
    pairs: [Pair; 2 << PAIR_BITS],
}

impl Ac {
    #[inline(always)]
    pub fn stride(&self, window: u64) -> &Stride {
        &self.strides[(1 << STRIDE_BITS) + (window >> (64 - STRIDE_BITS)) as usize]
    }

    #[inline(always)]
    pub fn pair(&self, window: u64) -> &Pair {
        &self.pairs[(1 << PAIR_BITS) + (window >> (64 - PAIR_BITS)) as usize]
    }

    #[inline(always)]
    fn build_strides(&mut self) {
        for bits in 1..=STRIDE_BITS {
            let (narrower, table) = self.strides[..2 << bits].split_at_mut(1 << bits);
            let none = Stride { length: 0, advance: if bits == STRIDE_BITS { SLOW } else { 0 } };
            spread(
                &self.symbols.all,
                table,
                none,
                #[inline(always)]
                |Symbol { length, advance, .. }, entries| {
                    let size = (1 << bits) >> length;
                    if advance == END || size <= 1 {
                        return entries.fill(Stride { length, advance });
                    }
                    for entries in entries.chunks_exact_mut(size) {
                        for (entry, rest) in entries.iter_mut().zip(&narrower[size..]) {
                            let fits = rest.advance % END + advance < 64;
                            let advance = if fits { rest.advance + advance } else { SLOW };
                            *entry = Stride { length: rest.length + length, advance };
                        }
                    }
                },
            );
        }
    }

    #[inline(always)]
    fn build_pairs(&mut self) {
        let (narrower, table) = self.pairs.split_at_mut(1 << PAIR_BITS);
        for bits in 1..PAIR_BITS {
            spread(
                &self.symbols.all,
                &mut narrower[1 << bits..2 << bits],
                Pair::default(),
                #[inline(always)]
                |symbol, entries| {
                    entries.fill(Pair::second(symbol));
                },
            );
        }
        spread(
            &self.symbols.all,
            table,
            Pair { advance: SLOW, ..Pair::default() },
            #[inline(always)]
            |symbol, entries| {
                let Symbol { length, advance, mask } = symbol;
                let size = (1 << PAIR_BITS) >> length;
                if advance == END || size <= 1 {
                    return entries.fill(Pair::second(symbol));
                }
                for (raw, entries) in (0..).zip(entries.chunks_exact_mut(size)) {
                    let first_value = if raw <= mask as i16 / 2 { raw - mask as i16 } else { raw };
                    let (first_offset, second_offset) = (advance - 1, advance);
                    let first = Pair {
                        length,
                        advance,
                        first_offset,
                        second_offset,
                        first_value,
                        second_mask: 0,
                    };
                    // No field overflows, so one addition adds them all.
                    for (entry, &second) in entries.iter_mut().zip(&narrower[size..]) {
                        *entry = bytemuck::cast(
                            bytemuck::cast::<_, u64>(first) + bytemuck::cast::<_, u64>(second),
                        );
                    }
                }
            },
        );
    }
}

/// The tables of each component, kept for as long as files define the same codes.
#[derive(Default)]
pub struct Tables {
    built: Vec<(Symbols, Ac)>,
    /// For each component, which of `built` it uses.
    chosen: [usize; 3],
}

impl Tables {
    pub fn load(&mut self, kernels: impl Kernels, header: &Header) {
        let components = header.components();
        for (index, component) in components.iter().enumerate() {
            let same = components[..index]
                .iter()
                .position(|other| (other.dc, other.ac) == (component.dc, component.ac));
            self.chosen[index] = same.unwrap_or(index);
            if same.is_some() {
                continue;
            }
            while self.built.len() <= index {
                let ac = Ac {
                    symbols: Symbols::new(),
                    strides: [Stride::default(); _],
                    pairs: [Pair::default(); _],
                };
                self.built.push((Symbols::new(), ac));
            }
            let (dc, ac) = &mut self.built[index];
            kernels.run(
                #[inline(always)]
                || {
                    dc.build(false, component.dc);
                    if ac.symbols.build(true, component.ac) {
                        ac.build_strides();
                        ac.build_pairs();
                    }
                },
            );
        }
    }

    /// The DC and AC tables of a component.
    pub fn of(&self, component: usize) -> &(Symbols, Ac) {
        &self.built[self.chosen[component]]
    }
}
