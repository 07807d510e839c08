//! Runs consecutive image stages a row at a time, so that geometry fuses with decoding and pixels
//! stay in the CPU's cache.

use std::sync::{Arc, OnceLock};

use forebay_columns::Column;
use forebay_image::{Content, DecodeOptions, Mode, content};

use super::{Action, ImageOp, canvas::files_of, shares::Shares};
use crate::context::StageRef;

/// Image stages that run together.
#[derive(Default)]
pub(crate) struct Chain {
    pub(super) tracks: Vec<Track>,
    /// Each field of boxes, with the first stage that moves it.
    pub(super) box_fields: Vec<(Arc<str>, StageRef)>,
    pub(super) links: Vec<Link>,
    pub(super) shares: Shares,
}

/// One image or mask of a chain.
pub(super) struct Track {
    pub field: Arc<str>,
    pub decode: Option<DecodeOptions>,
    /// The stage that answers for the faults of rendering, and for time that is no resize's.
    pub origin: StageRef,
    resized: bool,
    /// Whether every row comes out with the same shape.
    pub fixed: bool,
    /// Whether it is a mask of `[frames, height, width]`.
    pub has_frames: bool,
    /// Whether a stage takes it for a mask.
    is_mask: bool,
    /// Set at the first image whose values decoding destroys.
    warning: OnceLock<String>,
}

impl Track {
    /// Notes an image that is no photo, if its values do not survive the mode.
    pub fn check_values_survive(&self, input: &Column, row: usize) {
        let (Some(options), None) = (self.decode, self.warning.get()) else { return };
        let Some((files, rows)) = files_of(input, row) else { return };
        let loss = match content(files.get(rows.start)) {
            Content::Measurements => "16-bit, 32-bit or float values, which are cut to 8 bits",
            // A photo or a drawing with a palette is wanted for its colours.
            Content::Indices if self.is_mask || options.mode == Mode::Gray => {
                "the indices of a palette, which are replaced by colours"
            }
            Content::Indices | Content::Colours => return,
        };
        self.warning.get_or_init(|| {
            format!(
                "decode_image (stage {}): field {:?} has images that hold {loss}; to keep the \
                 values of a mask or a depth map, pass mode=\"unchanged\"",
                self.origin.number + 1,
                self.field
            )
        });
    }
}

/// One stage of a chain.
pub(super) struct Link {
    pub origin: StageRef,
    pub op: ImageOp,
    /// The indices of its image and then its masks among the tracks.
    pub tracks: Vec<usize>,
    /// The indices of its boxes among the chain's.
    pub boxes: Vec<usize>,
}

impl Chain {
    pub fn push(&mut self, origin: StageRef, op: ImageOp, fixed: bool) {
        let mut tracks = Vec::new();
        for field in op.pixel_fields() {
            let index = self.tracks.iter().take_while(|track| *track.field != **field).count();
            if index == self.tracks.len() {
                let field = field.as_str().into();
                self.tracks.push(Track {
                    field,
                    decode: None,
                    origin,
                    resized: false,
                    fixed,
                    has_frames: false,
                    is_mask: false,
                    warning: OnceLock::new(),
                });
            }
            let track = &mut self.tracks[index];
            track.fixed = fixed;
            track.is_mask |= *field != op.image;
            track.has_frames |= op.masks.iter().any(|mask| mask.field == *field && mask.has_frames);
            match &op.action {
                Action::Decode(options) => track.decode = Some(*options),
                Action::Geometry(geometry) if geometry.filter().is_some() => {
                    if track.decode.is_none() && !track.resized {
                        track.origin = origin;
                    }
                    track.resized = true;
                }
                _ => {}
            }
            tracks.push(index);
        }
        if matches!(&op.action, Action::Geometry(geometry) if geometry.filter().is_some()) {
            self.shares.push(origin.index);
        }
        let mut boxes = Vec::new();
        for field in &op.boxes {
            let index = self.box_fields.iter().take_while(|(name, _)| **name != **field).count();
            if index == self.box_fields.len() {
                self.box_fields.push((field.as_str().into(), origin));
            }
            boxes.push(index);
        }
        self.links.push(Link { origin, op, tracks, boxes });
    }

    /// Takes over the stages of a chain on other fields.
    pub fn append(&mut self, other: Self) {
        for mut link in other.links {
            for index in &mut link.tracks {
                *index += self.tracks.len();
            }
            for index in &mut link.boxes {
                *index += self.box_fields.len();
            }
            self.links.push(link);
        }
        self.tracks.extend(other.tracks);
        self.box_fields.extend(other.box_fields);
        self.shares.append(other.shares);
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        let boxes = self.box_fields.iter().map(|(field, _)| &**field);
        self.tracks.iter().map(|track| &*track.field).chain(boxes)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.tracks.iter().filter_map(|track| track.warning.get().cloned())
    }

    pub fn is_heavy(&self) -> bool {
        self.links.iter().any(|link| link.op.heavy)
    }

    pub fn describe(&self) -> String {
        let kinds: Vec<_> = self.links.iter().map(|link| link.origin.kind).collect();
        let fused = if kinds.len() > 1 { ", in one pass" } else { "" };
        format!("{}: {}{fused}", kinds.join(" + "), self.fields().collect::<Vec<_>>().join(", "))
    }
}
