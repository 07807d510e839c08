//! Stages that work on images, and what they have in common.

mod canvas;
mod chain;
mod shares;

use forebay_image::{Adjustment, DecodeOptions, Size, Step};
use forebay_plan::{DType, Draws, Result, Shape};

pub(crate) use self::chain::Chain;
use crate::{
    op::{Live, Op},
    scope::{Scope, Type, distinct},
};

/// Filtering this many pixels takes tens of microseconds.
const HEAVY_PIXELS: usize = 96 * 96;

/// The work of one image stage.
pub(crate) struct ImageOp {
    /// The image, then its masks.
    pub fields: Vec<String>,
    pub action: Action,
    /// Whether a record takes tens of microseconds or more.
    pub heavy: bool,
}

pub(crate) enum Action {
    Decode(DecodeOptions),
    Geometry(Box<dyn Geometry>),
    Paint(Box<dyn Paint>),
}

/// A stage that changes the pixels of a grey or RGB image in place.
pub(crate) trait Paint: Send + Sync {
    /// Adds the adjustments for one image.
    fn draw(&self, size: Size, draws: &mut Draws, adjustments: &mut Vec<Adjustment>);
}

/// A stage that moves pixels.
pub(crate) trait Geometry: Send + Sync {
    /// Whether it blends pixels, which takes uint8.
    fn resizes(&self) -> bool {
        false
    }

    /// The size of the result, if it is known from the size before.
    fn size(&self, before: Option<Size>) -> Option<Size>;

    /// Adds the steps for one image.
    fn draw(&self, size: Size, draws: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String>;
}

impl ImageOp {
    /// Drops the masks that nothing needs. Returns whether any work is left.
    pub fn prune(&mut self, live: &mut Live) -> bool {
        let needed = self.fields.iter().any(|field| live.contains(field));
        if needed {
            live.insert(self.fields[0].clone());
            self.fields.retain(|field| live.contains(field));
        }
        needed
    }
}

/// Checks a geometric stage on an image and its masks.
pub(crate) fn plan_geometry(
    scope: &mut Scope,
    field: String,
    masks: Vec<String>,
    geometry: impl Geometry + 'static,
) -> Result<Op> {
    let fields = [vec![field], masks].concat();
    distinct(&fields)?;
    let mut heavy = false;
    for (index, name) in fields.iter().enumerate() {
        let Some(mut known) = image_type(scope, name)? else { continue };
        if known.planar {
            return Err(known.refuse(name, "with channels first; move channels_first after this"));
        }
        if index == 0 && geometry.resizes() && known.dtype != DType::U8 {
            return Err(known.refuse(name, "but resizing takes uint8; cast or normalize after it"));
        }
        let before = known_size(&known);
        let after = geometry.size(before);
        heavy |= geometry.resizes() && (is_large(before) || is_large(after));
        if let (0, Some(size)) = (index, before.filter(|size| size.pixels() > 0)) {
            let trial = geometry.draw(size, &mut Draws::new(0), &mut Vec::new());
            trial.map_err(|why| known.refuse(name, &format!("and {why}")))?;
        }
        if let Shape::Array(dims) = &mut known.shape {
            (dims[0], dims[1]) = after.map(|size| (size.height, size.width)).unzip();
        }
        scope.set(name, Some(known))?;
    }
    Ok(Op::Image(ImageOp { fields, action: Action::Geometry(Box::new(geometry)), heavy }))
}

/// Checks a stage that adjusts pixels.
pub(crate) fn plan_paint(scope: &Scope, field: String, paint: impl Paint + 'static) -> Result<Op> {
    let known = image_type(scope, &field)?;
    if let Some(known) = &known {
        let channels = match &known.shape {
            Shape::Array(dims) => dims.get(2).copied().flatten(),
            _ => None,
        };
        if known.planar || known.dtype != DType::U8 {
            let need = "but this stage takes uint8 with channels last; move it before cast, \
                        normalize and channels_first";
            return Err(known.refuse(&field, need));
        }
        if !matches!(channels, None | Some(1 | 3)) {
            return Err(known.refuse(&field, "but this stage takes 1 or 3 channels"));
        }
    }
    let heavy = is_large(known.as_ref().and_then(known_size));
    Ok(Op::Image(ImageOp { fields: vec![field], action: Action::Paint(Box::new(paint)), heavy }))
}

fn is_large(size: Option<Size>) -> bool {
    size.is_none_or(|size| size.pixels() >= HEAVY_PIXELS)
}

/// The type of a field that must hold images.
pub(crate) fn image_type(scope: &Scope, name: &str) -> Result<Option<Type>> {
    let Some(known) = scope.numbers(name)? else { return Ok(None) };
    match &known.shape {
        Shape::Array(dims) if matches!(dims.len(), 2 | 3) => Ok(Some(known)),
        Shape::Unknown => Ok(Some(known)),
        _ => {
            Err(known.refuse(name, "but an image is [height, width] or [height, width, channels]"))
        }
    }
}

fn known_size(known: &Type) -> Option<Size> {
    let Shape::Array(dims) = &known.shape else { return None };
    Some(Size { height: dims[0]?, width: dims[1]? })
}

/// Rounds as Python does, and so as torchvision does.
pub(crate) fn round(value: f64) -> usize {
    value.round_ties_even() as usize
}
