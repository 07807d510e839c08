//! Stages that work on images, and what they have in common.

mod boxes;
mod canvas;
mod chain;
mod following;
mod run;
mod shares;

use forebay_image::{Adjustment, DecodeOptions, Filter, Size, Step};
use forebay_plan::{
    DType, Draws, Result, Shape,
    stages::{Annotations, BoxFormat, Interpolation},
};

pub(crate) use self::{
    boxes::{Boxes, box_type},
    chain::Chain,
    following::check_following,
};
use crate::{
    args::probability,
    context::Live,
    literal,
    scope::{Scope, Type, distinct},
};

/// Filtering this many pixels takes tens of microseconds.
const HEAVY_PIXELS: usize = 96 * 96;

/// The work of one image stage.
pub(crate) struct ImageOp {
    pub image: String,
    pub masks: Vec<Mask>,
    pub boxes: Vec<String>,
    pub box_format: BoxFormat,
    pub action: Action,
    /// Whether a record takes tens of microseconds or more.
    pub heavy: bool,
}

/// A field that moves with an image, and whose values are never blended.
pub(crate) struct Mask {
    pub field: String,
    /// The value that padding gives it.
    pub fill: Vec<u8>,
    /// Whether it is `[frames, height, width]`.
    pub has_frames: bool,
}

pub(crate) enum Action {
    Decode(DecodeOptions),
    Geometry(Box<dyn Geometry>),
    /// With the probability that an image is changed.
    Paint(Box<dyn Paint>, f64),
}

/// A stage that changes the pixels of a grey or RGB image in place.
pub(crate) trait Paint: Send + Sync {
    /// Adds the adjustments for one image.
    fn draw(&self, size: Size, draws: &mut Draws, adjustments: &mut Vec<Adjustment>);
}

/// The same adjustment for every image.
impl Paint for Adjustment {
    fn draw(&self, _: Size, _: &mut Draws, adjustments: &mut Vec<Adjustment>) {
        adjustments.push(*self);
    }
}

/// A stage that moves pixels.
pub(crate) trait Geometry: Send + Sync {
    /// How it resizes, if it does.
    fn filter(&self) -> Option<Filter> {
        None
    }

    /// Whether it blends pixels, which takes uint8.
    fn blends(&self) -> bool {
        self.filter().is_some_and(|filter| filter != Filter::Nearest)
    }

    /// The size of the result, if it is known from the size before.
    fn size(&self, before: Option<Size>) -> Option<Size>;

    /// Adds the steps for one image.
    fn draw(&self, size: Size, draws: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String>;
}

impl ImageOp {
    /// The work on an image that has no masks or boxes.
    pub fn new(image: String, action: Action, heavy: bool) -> Self {
        let (masks, boxes) = (Vec::new(), Vec::new());
        Self { image, masks, boxes, box_format: BoxFormat::Xyxy, action, heavy }
    }

    /// The image, then its masks.
    pub fn pixel_fields(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.image).chain(self.masks.iter().map(|mask| &mask.field))
    }

    pub fn fields(&self) -> impl Iterator<Item = &String> {
        self.pixel_fields().chain(&self.boxes)
    }

    /// Drops the masks and boxes that nothing needs. Returns whether any work is left.
    pub fn prune(&mut self, live: &mut Live) -> bool {
        let needed = self.fields().any(|field| live.contains(field));
        if needed {
            live.insert(self.image.clone());
            self.masks.retain(|mask| live.contains(&mask.field));
            self.boxes.retain(|field| live.contains(field));
        }
        needed
    }

    /// Checks the masks and boxes that are to move with the image.
    pub fn annotated(mut self, scope: &mut Scope, moved: Annotations) -> Result<Self> {
        distinct([&self.image].into_iter().chain(moved.masks).chain(moved.boxes))?;
        for field in moved.masks {
            let mut mask = Mask { field: field.clone(), fill: Vec::new(), has_frames: false };
            if let Some(known) = movable_type(scope, field)? {
                let fill = literal::encode(&moved.mask_fill.into(), known.dtype);
                mask.fill = fill.map_err(|error| error.context("mask_fill"))?;
                mask.has_frames = following::is_frame_mask(scope, &self.image, field);
            }
            self.masks.push(mask);
        }
        for field in moved.boxes {
            if let Some(known) = box_type(scope, field)? {
                scope.set(field, Some(Type { dtype: boxes::moved_dtype(known.dtype), ..known }))?;
            }
        }
        Ok(Self { boxes: moved.boxes.to_vec(), box_format: moved.box_format, ..self })
    }
}

/// Checks a geometric stage on an image, its masks and its boxes.
pub(crate) fn plan_geometry(
    scope: &mut Scope,
    moved: Annotations,
    geometry: impl Geometry + 'static,
) -> Result<ImageOp> {
    let name = moved.image;
    if let Some(known) = movable_type(scope, name)? {
        if geometry.blends() && known.dtype != DType::U8 {
            return Err(known.refuse(name, "but resizing takes uint8; cast or normalize after it"));
        }
        if let Some(size) = known_size(&known, false).filter(|size| size.pixels() > 0) {
            let trial = geometry.draw(size, &mut Draws::new(0), &mut Vec::new());
            trial.map_err(|why| known.refuse(name, &format!("and {why}")))?;
        }
    }
    let action = Action::Geometry(Box::new(geometry));
    let mut op = ImageOp::new(name.to_owned(), action, false).annotated(scope, moved)?;
    let Action::Geometry(geometry) = &op.action else { unreachable!("it was just made") };
    let masks = op.masks.iter().map(|mask| (mask.field.as_str(), mask.has_frames));
    for (name, has_frames) in std::iter::once((name, false)).chain(masks) {
        let Some(mut known) = scope.get(name)? else { continue };
        let before = known_size(&known, has_frames);
        let after = geometry.size(before);
        op.heavy |= geometry.filter().is_some() && (is_large(before) || is_large(after));
        if let Shape::Array(dims) = &mut known.shape {
            let height = height_axis(dims.len(), has_frames);
            (dims[height], dims[height + 1]) = after.map(|size| (size.height, size.width)).unzip();
        }
        scope.set(name, Some(known))?;
    }
    Ok(op)
}

/// Checks a stage that adjusts the pixels of each image with probability `p`.
pub(crate) fn plan_paint(
    scope: &Scope,
    field: &str,
    p: f64,
    paint: impl Paint + 'static,
) -> Result<ImageOp> {
    let action = Action::Paint(Box::new(paint), probability(p)?);
    let known = image_type(scope, field)?;
    if let Some(known) = &known {
        if known.planar || known.dtype != DType::U8 {
            let need = "but this stage takes uint8 with channels last; move it before cast, \
                        normalize and channels_first";
            return Err(known.refuse(field, need));
        }
        if !matches!(channels(known), None | Some(1 | 3)) {
            return Err(known.refuse(field, "but this stage takes 1 or 3 channels"));
        }
    }
    let heavy = is_large(known.and_then(|known| known_size(&known, false)));
    Ok(ImageOp::new(field.to_owned(), action, heavy))
}

pub(crate) fn filter(interpolation: Interpolation) -> Filter {
    match interpolation {
        Interpolation::Bilinear => Filter::Bilinear,
        Interpolation::Bicubic => Filter::Bicubic,
        Interpolation::Lanczos => Filter::Lanczos,
        Interpolation::Nearest => Filter::Nearest,
    }
}

fn is_large(size: Option<Size>) -> bool {
    size.is_none_or(|size| size.pixels() >= HEAVY_PIXELS)
}

/// The type of a field that must hold images or clips.
pub(crate) fn image_type(scope: &Scope, name: &str) -> Result<Option<Type>> {
    let Some(known) = scope.numbers(name)? else { return Ok(None) };
    match &known.shape {
        Shape::Array(dims) if matches!(dims.len(), 2..=4) => Ok(Some(known)),
        Shape::Unknown => Ok(Some(known)),
        _ => Err(known.refuse(
            name,
            "but an image is [height, width] or [height, width, channels], and a clip is [frames, \
             height, width, channels]",
        )),
    }
}

/// [`image_type`], for a stage that moves pixels.
fn movable_type(scope: &Scope, name: &str) -> Result<Option<Type>> {
    match image_type(scope, name)? {
        Some(known) if known.planar => {
            Err(known.refuse(name, "with channels first; move channels_first after this"))
        }
        known => Ok(known),
    }
}

/// Where the height is, among `rank` dimensions that end in any channels.
fn height_axis(rank: usize, has_frames: bool) -> usize {
    usize::from(rank == 4 || has_frames)
}

fn known_size(known: &Type, has_frames: bool) -> Option<Size> {
    let Shape::Array(dims) = &known.shape else { return None };
    let height = height_axis(dims.len(), has_frames);
    Some(Size { height: dims[height]?, width: dims[height + 1]? })
}

fn channels(known: &Type) -> Option<usize> {
    let Shape::Array(dims) = &known.shape else { return None };
    *dims.get(2..)?.last()?
}

/// Rounds as Python does, and so as torchvision does.
pub(crate) fn round(value: f64) -> usize {
    value.round_ties_even() as usize
}
