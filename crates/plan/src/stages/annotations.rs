//! The masks and boxes that move with an image's pixels.

use serde::{Deserialize, Serialize};

use super::Declaration;
use crate::arguments::arguments;

/// What a box's four numbers mean. They count pixels from the image's top left corner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BoxFormat {
    /// Left, top, right and bottom.
    Xyxy,
    /// Left, top, width and height.
    Xywh,
    /// The centre's x and y, width and height.
    Cxcywh,
}

impl BoxFormat {
    /// The left, top, right and bottom of a box in this format.
    pub fn to_edges(self, [x, y, a, b]: [f64; 4]) -> [f64; 4] {
        match self {
            Self::Xyxy => [x, y, a, b],
            Self::Xywh => [x, y, x + a, y + b],
            Self::Cxcywh => [x - a / 2.0, y - b / 2.0, x + a / 2.0, y + b / 2.0],
        }
    }

    /// The box with these edges, in this format.
    pub fn box_of(self, [left, top, right, bottom]: [f64; 4]) -> [f64; 4] {
        let (width, height) = (right - left, bottom - top);
        match self {
            Self::Xyxy => [left, top, right, bottom],
            Self::Xywh => [left, top, width, height],
            Self::Cxcywh => [(left + right) / 2.0, (top + bottom) / 2.0, width, height],
        }
    }
}

/// The fields that a stage moves together.
#[derive(Clone, Copy, Debug)]
pub struct Annotations<'a> {
    /// The image.
    pub image: &'a str,
    /// Its masks.
    pub masks: &'a [String],
    /// Its boxes.
    pub boxes: &'a [String],
    /// How those are written.
    pub box_format: BoxFormat,
    /// What a mask gets where the image is padded.
    pub mask_fill: f64,
}

/// [`arguments!`] for a stage that moves pixels. It adds `field` before the stage's own arguments,
/// and those for masks and boxes after them.
macro_rules! moving_stage {
    ($(#[$doc:meta])* pub struct $name:ident { $($own:tt)* }) => {
        arguments! {
            $(#[$doc])*
            pub struct $name {
                /// The image.
                field: String,
                $($own)*
                /// The image's masks.
                masks: Vec<String> = Vec::new(),
                /// The image's boxes.
                boxes: Vec<String> = Vec::new(),
                /// How the boxes are written.
                box_format: $crate::stages::BoxFormat = $crate::stages::BoxFormat::Xyxy,
                /// What a mask gets where the image is padded.
                mask_fill: f64 = 0.0,
            }
        }

        impl $name {
            /// The fields that it moves.
            pub fn moved(&self) -> $crate::stages::Annotations<'_> {
                let Self { field: image, masks, boxes, box_format, mask_fill, .. } = self;
                let (box_format, mask_fill) = (*box_format, *mask_fill);
                $crate::stages::Annotations { image, masks, boxes, box_format, mask_fill }
            }
        }
    };
}

pub(super) use moving_stage;

arguments! {
    /// Drops the boxes that are too small, such as those that a crop has left outside.
    pub struct SanitizeBoxes {
        /// The boxes.
        field: String,
        /// Fields with an entry for each box, which is dropped with it.
        labels: Vec<String> = Vec::new(),
        /// The least width and height to keep.
        min_size: f64 = 1.0,
        /// How the boxes are written. With `None`, as the last stage that moved them says.
        box_format: Option<BoxFormat> = None,
    }
}

impl Declaration for SanitizeBoxes {}
