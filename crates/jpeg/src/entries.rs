//! What one table look-up tells a lane.

use bytemuck::{Pod, Zeroable, cast};

use crate::huffman::{Symbol, extend};
use crate::states::END;

pub trait Entry: Pod {
    /// The bits looked at for AC symbols, and for a DC symbol with what follows it.
    const AC_BITS: u8;
    const DC_BITS: u8;
    /// The most positions that an entry covers before its last symbol.
    const REACH: u8;
    /// Whether an entry holds more than two symbols.
    const CHAINS: bool;

    fn single(symbol: Symbol) -> Self;

    /// Whether `first` may be followed by more in the same entry.
    fn leads(first: Symbol) -> bool {
        first.advance <= Self::REACH
    }

    /// `first`, with the magnitude bits `raw`, followed by `rest`.
    fn join(first: Symbol, raw: i16, rest: Self) -> Self;
}

/// As many symbols as one look-up can pass over, their values ignored.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(2))]
pub struct Stride {
    pub length: u8,
    pub advance: u8,
}

impl Entry for Stride {
    const AC_BITS: u8 = 12;
    const DC_BITS: u8 = 10;
    const REACH: u8 = 10;
    const CHAINS: bool = true;

    #[inline(always)]
    fn single(symbol: Symbol) -> Self {
        Self { length: symbol.length(), advance: symbol.advance }
    }

    #[inline(always)]
    fn join(first: Symbol, _: i16, rest: Self) -> Self {
        let fits = rest.advance % END <= Self::REACH - first.advance;
        cast(cast::<_, u16>(Self::single(first)) + if fits { cast(rest) } else { 0_u16 })
    }
}

/// Up to two coefficients: one that lies wholly in the bits looked at, then one whose magnitude
/// may reach past them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Pair {
    pub length: u8,
    pub advance: u8,
    /// [`END`] if there is no first coefficient. With no second one, this equals `advance`.
    pub first_advance: u8,
    unused: u8,
    pub first_value: i16,
    /// A one for each magnitude bit of the second coefficient.
    pub mask: u16,
}

impl Entry for Pair {
    const AC_BITS: u8 = 10;
    const DC_BITS: u8 = 9;
    const REACH: u8 = 4;
    const CHAINS: bool = false;

    #[inline(always)]
    fn single(symbol: Symbol) -> Self {
        let (length, advance, mask) = (symbol.length(), symbol.advance, (1 << symbol.size) - 1);
        Self { length, advance, first_advance: END, unused: 0, first_value: 0, mask }
    }

    #[inline(always)]
    fn join(first: Symbol, raw: i16, rest: Self) -> Self {
        let (length, advance, first_value) =
            (first.length(), first.advance, extend(raw, first.size));
        let first =
            Self { length, advance, first_advance: advance, unused: 0, first_value, mask: 0 };
        let absent = Self { first_advance: END, ..Self::zeroed() };
        // No field overflows, so one addition adds them all.
        cast(cast::<_, u64>(rest) - cast::<_, u64>(absent) + cast::<_, u64>(first))
    }
}

/// The coefficient for each run of magnitude bits, at the sum of the bits and their mask, which
/// differs for every size. Only the start is ever touched: the rest spares a bounds check.
#[derive(Zeroable)]
pub struct Values([i16; 1 << 17]);

impl Values {
    pub fn build(&mut self) {
        for size in 0..=11 {
            for (raw, value) in (0..1 << size).zip(&mut self.0[(1 << size) - 1..]) {
                *value = extend(raw, size);
            }
        }
    }

    /// The second coefficient of `pair`, from a word whose low bits are the last that it covers.
    #[inline(always)]
    pub fn second(&self, pair: &Pair, word: u64) -> i16 {
        let mask = usize::from(pair.mask);
        self.0[(word as usize & mask) + mask]
    }
}
