//! How well an order mixes the blocks that files impose. These are estimates, for advice only.

use crate::{ShuffleSizes, bundles::effective_blocks, group::Member};

/// The imposed blocks that an order covers, and how many of them it mixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mixing {
    /// The number of imposed blocks.
    pub blocks: u64,
    /// How many the order mixes at a time, about. Small blocks among large ones count for little.
    pub at_a_time: u64,
    /// The most that any `interleave` would mix at a time, counted in the same way.
    pub at_most: u64,
}

impl Mixing {
    /// `None` if no member has imposed blocks.
    pub(crate) fn new(
        members: &[Member],
        sizes: ShuffleSizes,
        interleave: Option<u64>,
    ) -> Option<Self> {
        let blocks: u64 = members.iter().map(|member| member.ends.len() as u64).sum();
        if blocks == 0 {
            return None;
        }
        let at_most = effective_blocks(members).min(blocks);
        let at_a_time = interleave.unwrap_or_else(|| whole_blocks_in_window(members, sizes));
        Some(Self { blocks, at_a_time: at_a_time.clamp(1, at_most), at_most })
    }
}

/// The length of a window over the length of the block that a random record is in.
fn whole_blocks_in_window(members: &[Member], sizes: ShuffleSizes) -> u64 {
    let (mut records, mut sum_of_squares) = (0, 0.0);
    for member in members {
        records += member.len();
        if member.has_imposed_blocks() {
            for block in member.whole_blocks() {
                sum_of_squares += (block.len() as f64).powi(2);
            }
        } else {
            sum_of_squares += member.len() as f64 * member.len().min(sizes.block) as f64;
        }
    }
    let window = records as f64 / records.div_ceil(sizes.window) as f64;
    let block = sum_of_squares / records as f64;
    (window / block).round() as u64
}
