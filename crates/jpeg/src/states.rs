//! The grammar of a scan as a state machine, so that decoding it needs no branches.
//!
//! A state is `256 × block + position + advance`: a block of the MCU, the zigzag position before
//! the last step, and what that step's table entry advanced by. The low byte then means:
//!
//! | value | meaning |
//! | --- | --- |
//! | 0 to 63 | the block goes on at this position |
//! | 64 | the block is full |
//! | 65 to 127 | an error: a bad code, or a run past the end of the block |
//! | 128 to 191 | the end-of-block symbol |
//! | 192 to 255 | a long code starts here, at position `value - 192` |
#![allow(unsafe_code)]

use std::ops::Range;

use crate::block::{Block, SLOTS};

/// Advances that lead to the special states from any position.
pub const BAD_AC: u8 = 64;
pub const BAD_DC: u8 = 65;
pub const END: u8 = 128;
pub const LONG: u8 = 192;

/// The largest MCU has six blocks. Any advance from any position of the last stays below this.
const STATES: usize = 7 * 256;

/// The entries of all tables together.
pub const ENTRIES: usize = 1 << 16;

/// A lane's tally holds its position in bits below `ERRORS`, then counts errors, then blocks.
pub const ERRORS: u32 = 32;
pub const BLOCKS: u32 = 54;

/// Where a table's entries start, and how many bits of the stream choose one.
#[derive(Clone, Copy)]
pub struct Table {
    pub start: usize,
    pub bits: u8,
}

/// The tables of one block.
#[derive(Clone, Copy)]
pub struct BlockTables {
    pub dc: Table,
    pub long_dc: Table,
    /// Entries of several symbols, which cannot know that a block ends after position 63.
    pub several: Table,
    /// Entries of one symbol, used from position `single_from` on.
    pub single: Table,
    pub single_from: usize,
    pub long_ac: Table,
}

/// Always below [`STATES`].
#[derive(Clone, Copy)]
pub struct ScanState(usize);

impl ScanState {
    /// The start of a block of the MCU.
    pub fn start_of(block: usize) -> Self {
        assert!(block < 6);
        Self(256 * block)
    }
}

/// What each state does. Once built, every value is in range for what it indexes.
#[derive(bytemuck::Zeroable)]
pub struct States {
    /// What a step from the state adds to a tally, and how many bytes of blocks it skips.
    counts: [u64; STATES],
    skips: [usize; STATES],
    /// The state that the next entry's advance is added to.
    bases: [u32; STATES],
    /// The table for the next step, and the shift that leaves its bits.
    starts: [u32; STATES],
    shifts: [u8; STATES],
    /// Where the coefficient that led here goes. If there was none, the slot of the DC coefficient.
    slots: [u8; STATES],
    built: bool,
}

impl States {
    /// Sets up the states for an MCU of `blocks` blocks.
    pub fn build(&mut self, blocks: usize, tables: impl Fn(usize) -> BlockTables) {
        assert!(blocks <= 6);
        self.point(0..STATES, tables(0).dc);
        self.built = true;
        for block in 0..blocks {
            let (first, next) = (256 * block, (block + 1) % blocks);
            let own = tables(block);
            for (values, table) in [
                (0..1, own.dc),
                (1..own.single_from, own.several),
                (own.single_from..64, own.single),
                (64..192, tables(next).dc),
                (192..193, own.long_dc),
                (193..256, own.long_ac),
            ] {
                self.point(first + values.start..first + values.end, table);
            }
            for value in 0..256 {
                let (state, ended) = (first + value, (64..192).contains(&value));
                // A lane that started at a guess meets errors, and must carry on.
                let failed = (65..128).contains(&value);
                self.counts[state] = u64::from(ended) << BLOCKS | u64::from(failed) << ERRORS;
                self.skips[state] = usize::from(ended) * size_of::<Block>();
                self.bases[state] = if ended { 256 * next } else { first + value % 64 } as u32;
            }
            self.slots[first + 1..][..64].copy_from_slice(&SLOTS);
        }
    }

    pub fn are_built(&self) -> bool {
        self.built
    }

    fn point(&mut self, states: Range<usize>, table: Table) {
        assert!((1..16).contains(&table.bits) && table.start <= ENTRIES - (1 << table.bits));
        self.starts[states.clone()].fill(table.start as u32);
        self.shifts[states].fill(64 - table.bits);
    }

    /// The entry for a step from `state`, with the coming bits at the top of `window`.
    ///
    /// # Safety
    ///
    /// The states must be built.
    #[inline(always)]
    pub unsafe fn entry<'a, E>(
        &self,
        state: ScanState,
        window: u64,
        entries: &'a [E; ENTRIES],
    ) -> &'a E {
        let index = (window >> of(&self.shifts, state)) as u32 + of(&self.starts, state);
        // SAFETY: `point` has checked that each state's table lies within the entries.
        unsafe { entries.get_unchecked(index as usize) }
    }

    #[inline(always)]
    pub fn after(&self, state: ScanState, advance: u8) -> ScanState {
        ScanState((of(&self.bases, state) + u32::from(advance)) as usize)
    }

    #[inline(always)]
    pub fn count(&self, state: ScanState) -> u64 {
        of(&self.counts, state)
    }

    #[inline(always)]
    pub fn skip(&self, state: ScanState) -> usize {
        of(&self.skips, state)
    }

    #[inline(always)]
    pub fn slot(&self, state: ScanState) -> usize {
        of(&self.slots, state).into()
    }
}

#[inline(always)]
fn of<T: Copy>(values: &[T; STATES], state: ScanState) -> T {
    // SAFETY: a state is the start of one of six blocks, or a base within them plus a `u8`.
    unsafe { *values.get_unchecked(state.0) }
}
