//! The inner loops of entropy decoding.
//!
//! Each step waits for the table look-up before it, which leaves most of a CPU idle. So several
//! lanes, each at its own position in the stream, take their steps in turn.
//!
//! The loops index without checks, which would make them about a quarter slower. No index depends
//! for its safety on the stream or on the Huffman codes: see the states, and the assertions before
//! each loop. Builds with debug assertions, such as the tests and the fuzz target, do check them.
#![allow(unsafe_code)]

use std::array::from_fn;

use crate::block::Block;
use crate::kernels::Kernels;
use crate::states::{BLOCKS, ERRORS, ScanState};
use crate::tables::Machines;

/// Steps that each lane takes in a call of [`walk`], and at most in one of [`read`]. A step ends
/// at most one block.
pub const WALK_STEPS: usize = 48;
pub const MAX_READ_STEPS: usize = 128;

/// Bytes that must follow a lane's position, supposing that each step took 256 bits.
pub const LOOKAHEAD: usize = 32 * MAX_READ_STEPS + 8;

/// Blocks that a tally can count.
pub const CAPACITY: usize = 1 << (64 - BLOCKS);

/// A position in bits, a count of errors and a count of blocks, in one register.
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct Tally(u64);

impl Tally {
    pub fn position(self) -> usize {
        self.0 as u32 as usize
    }

    pub fn errors(self) -> u16 {
        (self.0 >> ERRORS) as u16
    }

    pub fn blocks(self) -> usize {
        (self.0 >> BLOCKS) as usize
    }
}

/// A lane that finds where blocks end.
#[derive(Clone, Copy)]
pub struct Lane {
    pub tally: Tally,
    state: ScanState,
}

impl Lane {
    /// A lane at the start of an MCU.
    pub fn new(position: usize) -> Self {
        Self { tally: Tally(position as u64), state: ScanState::start_of(0) }
    }

    /// The same lane with its count of blocks back at zero.
    pub fn recounted(self) -> Self {
        Self { tally: Tally(self.tally.0 % (1 << BLOCKS)), ..self }
    }
}

/// A lane's tally at the end of each block it has walked.
pub type Ends = [Tally; CAPACITY];

/// At least 57 bits from `position` on, at the top of a word.
///
/// # Safety
///
/// Eight bytes must follow `position`.
#[inline(always)]
unsafe fn window(bytes: &[u8], position: usize) -> u64 {
    // SAFETY: the caller's promise.
    let word = unsafe { bytes.get_unchecked(position / 8..position / 8 + 8) };
    u64::from_be_bytes(word.try_into().expect("8 bytes")) << (position % 8)
}

/// Moves each lane on by [`WALK_STEPS`], noting where its blocks end.
#[inline(always)]
pub fn walk<const N: usize>(
    kernels: impl Kernels,
    machines: &Machines,
    bytes: &[u8],
    out: &mut [Lane; N],
    ends: &mut [Ends; N],
) {
    assert!(machines.walk.states.are_built());
    assert!(out.iter().all(|lane| lane.tally.position() / 8 + LOOKAHEAD <= bytes.len()));
    kernels.run(
        #[inline(always)]
        move || {
            let mut lanes = *out;
            for _ in 0..WALK_STEPS / 3 {
                // SAFETY: each lane started `LOOKAHEAD` bytes or more before the end.
                let mut bits: [_; N] =
                    from_fn(|lane| unsafe { window(bytes, lanes[lane].tally.position()) });
                // Two steps take at most 45 bits, which leaves 12 for the third to look at.
                for _ in 0..3 {
                    for ((Lane { tally, state }, bits), ends) in
                        lanes.iter_mut().zip(&mut bits).zip(&mut *ends)
                    {
                        // SAFETY: the states are built.
                        let entry = unsafe {
                            machines.walk.states.entry(*state, *bits, &machines.walk.entries)
                        };
                        let block = tally.blocks();
                        tally.0 = tally.0.wrapping_add(machines.walk.states.count(*state));
                        ends[block] = *tally;
                        *state = machines.walk.states.after(*state, entry.advance);
                        tally.0 = tally.0.wrapping_add(entry.length.into());
                        *bits <<= entry.length;
                    }
                }
            }
            *out = lanes;
        },
    );
}

/// A lane that decodes coefficients.
#[derive(Clone, Copy)]
pub struct Reader {
    pub position: usize,
    /// The block that its last step wrote to, counted from the first given to [`read`].
    pub block: usize,
    pub state: ScanState,
}

/// Moves each lane on by `steps`, an even number, writing the AC coefficients that it passes.
/// Leaves junk in the DC coefficients. Two lanes that pass over a block write the same values.
#[inline(always)]
pub fn read<const N: usize>(
    kernels: impl Kernels,
    machines: &Machines,
    bytes: &[u8],
    out: &mut [Reader; N],
    steps: usize,
    blocks: &mut [Block],
) {
    assert!(machines.read.states.are_built() && steps <= MAX_READ_STEPS);
    assert!(
        out.iter().all(|lane| lane.position / 8 + LOOKAHEAD <= bytes.len()
            && lane.block + steps < blocks.len())
    );
    kernels.run(
        #[inline(always)]
        move || {
            let (states, first) = (&machines.read.states, blocks.as_mut_ptr());
            let mut lanes =
                out.map(|lane| (lane.position, first.wrapping_add(lane.block), lane.state));
            for _ in 0..steps / 2 {
                // SAFETY: each lane started `LOOKAHEAD` bytes or more before the end.
                let mut bits: [_; N] = from_fn(|lane| unsafe { window(bytes, lanes[lane].0) });
                for _ in 0..2 {
                    for ((position, block, state), bits) in lanes.iter_mut().zip(&mut bits) {
                        // SAFETY: the states are built.
                        let entry = unsafe { states.entry(*state, *bits, &machines.read.entries) };
                        *block = block.wrapping_byte_add(states.skip(*state));
                        let between = states.after(*state, entry.first_advance);
                        *state = states.after(*state, entry.advance);
                        *position += usize::from(entry.length);
                        *bits = bits.rotate_left(entry.length.into());
                        debug_assert!(*block < first.wrapping_add(blocks.len()));
                        // SAFETY: a step skips one block or none, and `steps` more follow the
                        // lane's first. Every slot is below 64.
                        unsafe {
                            let coefficients = &mut (**block).0;
                            *coefficients.get_unchecked_mut(states.slot(*state)) =
                                machines.values.second(entry, *bits);
                            *coefficients.get_unchecked_mut(states.slot(between)) =
                                entry.first_value;
                        }
                    }
                }
            }
            *out = lanes.map(|(position, block, state)| Reader {
                position,
                block: (block.addr() - first.addr()) / size_of::<Block>(),
                state,
            });
        },
    );
}
