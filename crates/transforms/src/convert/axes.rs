//! Where the channels of an image or a clip are.

/// Where the channels are in an array that has them in front of the height and width.
pub(crate) fn planar_axis(rank: usize) -> usize {
    rank.saturating_sub(3)
}

/// HWC becomes CHW, also in each frame of a clip, and HW gains a channel.
pub(crate) fn transpose_shape<T: From<usize>>(shape: &mut Vec<T>) -> Option<()> {
    match shape.len() {
        2 => shape.insert(0, 1.into()),
        rank @ (3 | 4) => shape[planar_axis(rank)..].rotate_right(1),
        _ => return None,
    }
    Some(())
}
