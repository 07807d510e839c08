//! Kinds of argument that several stages share.

use forebay_image::Size;
use forebay_plan::{Error, Result};
use serde::Deserialize;

/// The longest side that an argument may ask for.
pub(crate) const MAX_SIDE: usize = 1 << 16;

/// One value, or a list of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a number or a list of numbers")]
pub(crate) enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::Many(values) => values,
        }
    }
}

/// A `size`: one int, or height and width.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) enum Sides {
    One(usize),
    Both(Size),
}

impl TryFrom<toml::Value> for Sides {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let problem =
            format!("expected an int or (height, width), from 1 to {MAX_SIDE}, not {value}");
        let sides: OneOrMany<usize> = value.try_into().map_err(|_| &problem)?;
        let parsed = match *sides.as_slice() {
            [side] => Self::One(side),
            [height, width] => Self::Both(Size { height, width }),
            _ => return Err(problem),
        };
        if !sides.as_slice().iter().all(|side| (1..=MAX_SIDE).contains(side)) {
            return Err(problem);
        }
        parsed.or_square().checked().map(|_| parsed).map_err(|error| error.to_string())
    }
}

impl Sides {
    /// The size, where one int means a square.
    pub fn or_square(self) -> Size {
        match self {
            Self::One(side) => Size { height: side, width: side },
            Self::Both(size) => size,
        }
    }
}

pub(crate) fn ensure(holds: bool, problem: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::pipeline(problem)) }
}

/// The argument `p`, which is one half by default.
pub(crate) fn probability(p: Option<f64>) -> Result<f64> {
    let p = p.unwrap_or(0.5);
    ensure((0.0..=1.0).contains(&p), "p must be from 0 to 1").map(|()| p)
}

/// A range to draw from, which must lie within `bounds`.
pub(crate) fn range(name: &str, values: &[f64], bounds: [f64; 2]) -> Result<[f64; 2]> {
    let [least, most] = bounds;
    match *values {
        [low, high] if least <= low && low <= high && high <= most => Ok([low, high]),
        _ => Err(Error::pipeline(format!(
            "{name} must be (low, high), with {least} <= low <= high <= {most}"
        ))),
    }
}

/// The bounds of a range of aspect ratios.
pub(crate) const RATIOS: [f64; 2] = [0.0001, 10_000.0];
