//! How the 64 coefficients of a block lie in memory.

/// Coefficients or quantizer steps, each at its [`slot`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Block(pub [i16; 64]);

impl Block {
    pub const ZERO: Self = Self([0; 64]);

    pub fn set_dc(&mut self, dc: i32) {
        // A value this clamps is far too large for the inverse DCT, which declines it.
        self.0[0] = dc.clamp(-0x7fff, 0x7fff) as i16;
    }
}

/// Where the coefficient at `row` and `column` lies.
///
/// The inverse DCT multiplies and adds frequencies in the pairs (0, 4), (2, 6), (1, 3) and (5, 7).
/// Storing paired rows side by side, and the columns in that order, spares it every transposition.
pub const fn slot(row: usize, column: usize) -> usize {
    const RANK: [usize; 8] = [0, 4, 2, 5, 1, 6, 3, 7];
    RANK[row] / 2 * 16 + RANK[column] * 2 + RANK[row] % 2
}

/// The slot of each position of the zigzag order.
pub const SLOTS: [u8; 64] = {
    let mut slots = [0; 64];
    let (mut position, mut row, mut column) = (0, 0, 0);
    while position < 64 {
        slots[position] = slot(row, column) as u8;
        position += 1;
        (row, column) = match ((row + column) % 2 == 0, row, column) {
            (true, _, 7) | (false, 0..7, 0) => (row + 1, column),
            (true, 0, _) | (false, 7, _) => (row, column + 1),
            (true, ..) => (row - 1, column + 1),
            (false, ..) => (row + 1, column - 1),
        };
    }
    slots
};
