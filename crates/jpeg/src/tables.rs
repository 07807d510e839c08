//! The look-up tables for walking and for reading. Most photos bring their own Huffman codes, so
//! the tables must also be quick to build.

use crate::entries::{Entry, Pair, Stride, Values};
use crate::header::{Header, Scan};
use crate::huffman::{Code, Symbol};
use crate::kernels::Kernels;
use crate::states::{BlockTables, ENTRIES, LONG, States, Table};
use crate::{Declined, require};

/// Where each table lies among the entries for one pair of DC and AC codes.
const SEVERAL: usize = 0;
const DC: usize = 4096;
const SINGLE: usize = DC + 1024;
const LONG_DC: usize = SINGLE + 1024;
const LONG_AC: usize = LONG_DC + (0x10000 >> LONG_DC_ONES);
const PLAIN_DC: usize = LONG_AC + (0x10000 >> LONG_AC_ONES);
const SET: usize = PLAIN_DC + (1 << SHORT_BITS);

/// Every first-level table finds the codes up to this long.
const SHORT_BITS: u8 = 9;

/// Longer codes are the highest, so they start with this many ones, which a first step takes.
const LONG_DC_ONES: u8 = 5;
const LONG_AC_ONES: u8 = 3;

/// The states and all their tables.
#[derive(bytemuck::Zeroable)]
pub struct Machine<E> {
    pub states: States,
    pub entries: [E; ENTRIES],
    /// What follows a first symbol: the table for `n` bits starts at `1 << n`.
    rests: [E; 4096],
}

impl<E: Entry> Machine<E> {
    fn tables(set: usize) -> BlockTables {
        let table = |start: usize, bits| Table { start: set * SET + start, bits };
        BlockTables {
            dc: table(DC, E::DC_BITS),
            several: table(SEVERAL, E::AC_BITS),
            single: table(SINGLE, SHORT_BITS),
            single_from: 64 - usize::from(E::REACH),
            long_dc: table(LONG_DC, 16 - LONG_DC_ONES),
            long_ac: table(LONG_AC, 16 - LONG_AC_ONES),
        }
    }

    #[inline(always)]
    fn build(&mut self, set: usize, dc: &Code, ac: &Code) -> Result<(), Declined> {
        let nothing = E::single(Symbol::special(0, 0));
        for bits in 1..E::AC_BITS {
            let (narrower, table) = self.rests[..2 << bits].split_at_mut(1 << bits);
            fill(table, ac, E::CHAINS.then_some(narrower), nothing);
        }
        let entries = &mut self.entries[set * SET..][..SET];
        let rests = Some(&self.rests[..]);
        for (start, bits, code, ones, rests) in [
            (SEVERAL, E::AC_BITS, ac, LONG_AC_ONES, rests),
            (DC, E::DC_BITS, dc, LONG_DC_ONES, rests),
            (SINGLE, SHORT_BITS, ac, LONG_AC_ONES, None),
            (PLAIN_DC, SHORT_BITS, dc, LONG_DC_ONES, None),
        ] {
            let table = &mut entries[start..][..1 << bits];
            fill(table, code, rests, E::single(Symbol::special(ones, LONG)));
            let used = space(code.symbols()).div_ceil(1 << (16 - bits));
            table[used..].fill(E::single(code.unknown));
        }
        fill_long(&mut entries[LONG_DC..LONG_AC], dc, LONG_DC_ONES)?;
        fill_long(&mut entries[LONG_AC..PLAIN_DC], ac, LONG_AC_ONES)
    }
}

/// How many 16-bit numbers start with the code of one of `symbols`.
#[inline(always)]
fn space(symbols: &[Symbol]) -> usize {
    symbols.iter().map(|symbol| 0x10000 >> symbol.code_length).sum()
}

/// Gives each entry the symbol that its index starts with, joined to what follows if there are
/// `rests`. Where the index is too short for a code, the entry is `none`.
#[inline(always)]
fn fill<E: Entry>(mut table: &mut [E], code: &Code, rests: Option<&[E]>, none: E) {
    let size = table.len();
    for &symbol in code.symbols() {
        if size >> symbol.code_length == 0 {
            break;
        }
        let entries;
        (entries, table) = table.split_at_mut(size >> symbol.code_length);
        let left = size >> symbol.length();
        match rests {
            Some(rests) if left > 1 && E::leads(symbol) => {
                for (raw, entries) in (0..).zip(entries.chunks_exact_mut(left)) {
                    for (entry, &rest) in entries.iter_mut().zip(&rests[left..]) {
                        *entry = E::join(symbol, raw, rest);
                    }
                }
            }
            _ => entries.fill(E::single(symbol)),
        }
    }
    table.fill(none);
}

/// Fills the table for what follows the leading `ones` of long codes. Declines if one starts
/// otherwise, which takes a code far from any that an encoder would choose.
#[inline(always)]
fn fill_long<E: Entry>(table: &mut [E], code: &Code, ones: u8) -> Result<(), Declined> {
    let short = code.symbols().partition_point(|symbol| symbol.code_length <= SHORT_BITS);
    let (short, long) = code.symbols().split_at(short);
    if long.is_empty() {
        return Ok(());
    }
    let needed = 0x10000 - space(short);
    require(needed <= table.len())?;
    let start = table.len() - needed;
    let mut table = &mut table[start..];
    for &symbol in long {
        let entries;
        (entries, table) = table.split_at_mut(0x10000 >> symbol.code_length);
        entries.fill(E::single(Symbol { code_length: symbol.code_length - ones, ..symbol }));
    }
    table.fill(E::single(code.unknown));
    Ok(())
}

/// In one allocation, so that the inner loops reach everything from one register.
#[derive(bytemuck::Zeroable)]
pub struct Machines {
    pub walk: Machine<Stride>,
    pub read: Machine<Pair>,
    pub values: Values,
}

/// The machines, kept for as long as files define the same codes.
pub struct Tables {
    pub machines: Box<Machines>,
    /// For each block of an MCU, which set of tables it uses.
    sets: Vec<usize>,
    /// The definitions that each set was built from.
    sources: [Vec<u8>; 3],
}

impl Default for Tables {
    fn default() -> Self {
        let mut machines = bytemuck::zeroed_box::<Machines>();
        machines.values.build();
        Self { machines, sets: Vec::new(), sources: Default::default() }
    }
}

impl Tables {
    pub fn load(
        &mut self,
        kernels: impl Kernels,
        header: &Header,
        scan: &Scan,
    ) -> Result<(), Declined> {
        let set_of = |component: usize| {
            let codes = |index: usize| (scan.dc[index], scan.ac[index]);
            (0..component).find(|&other| codes(other) == codes(component)).unwrap_or(component)
        };
        for set in 0..header.components {
            let (dc, ac) = scan.dc[set].zip(scan.ac[set]).ok_or(Declined)?;
            let source = [dc.counts, dc.symbols, ac.counts, ac.symbols];
            // The counts give the length of what follows them, so a matching start is a match.
            let matched = source
                .iter()
                .try_fold(&self.sources[set][..], |rest, part| rest.strip_prefix(*part));
            if set_of(set) != set || matched.is_some() {
                continue;
            }
            self.sources[set].clear();
            let (dc, ac) = (Code::new(false, dc), Code::new(true, ac));
            kernels.run(
                #[inline(always)]
                || {
                    self.machines.walk.build(set, &dc, &ac)?;
                    self.machines.read.build(set, &dc, &ac)
                },
            )?;
            for part in &source {
                self.sources[set].extend(*part);
            }
        }

        let sets = (0..header.mcu_blocks()).map(|block| set_of(header.component_of(block)));
        if !sets.clone().eq(self.sets.iter().copied()) {
            self.sets.clear();
            self.sets.extend(sets);
            let (sets, Machines { walk, read, .. }) = (&self.sets, &mut *self.machines);
            walk.states.build(sets.len(), |block| Machine::<Stride>::tables(sets[block]));
            read.states.build(sets.len(), |block| Machine::<Pair>::tables(sets[block]));
        }
        Ok(())
    }

    /// After how many blocks the codes repeat.
    pub fn period(&self) -> usize {
        if self.sets.iter().all(|&set| set == 0) { 1 } else { self.sets.len() }
    }

    /// Where the DC codes of each block of an MCU are, for [`Self::dc_difference`].
    pub fn dc_codes(&self, block: usize) -> u16 {
        (self.sets[block] * SET + PLAIN_DC) as u16
    }

    /// The DC difference of the block that starts at the top of `window`.
    #[inline(always)]
    pub fn dc_difference(&self, codes: u16, mut window: u64) -> i16 {
        let entry =
            |start: u16, index: u64| &self.machines.read.entries[usize::from(start + index as u16)];
        let mut pair = entry(codes, window >> (64 - SHORT_BITS));
        if pair.advance == LONG {
            std::hint::cold_path();
            window <<= LONG_DC_ONES;
            pair = entry(codes - (PLAIN_DC - LONG_DC) as u16, window >> (48 + LONG_DC_ONES));
        }
        self.machines.values.second(pair, window.rotate_left(pair.length.into()))
    }
}
