//! Types of argument that can be spelled in several ways. Each is stored in one of them.

use serde::{Deserialize, Serialize};
use toml::Value;

use crate::Args;

/// The longest side of an image that an argument may ask for.
const MAX_SIDE: usize = 1 << 16;

/// One number or a list of numbers, where the two mean different things.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number or a list of numbers")]
pub enum OneOrMany<T> {
    /// A number alone.
    One(T),
    /// A list.
    Many(Vec<T>),
}

/// A list of numbers. One number stands for a list of one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "OneOrMany<T>")]
pub struct List<T>(pub Vec<T>);

impl<T> From<OneOrMany<T>> for List<T> {
    fn from(values: OneOrMany<T>) -> Self {
        match values {
            OneOrMany::One(value) => Self(vec![value]),
            OneOrMany::Many(values) => Self(values),
        }
    }
}

/// A height and a width. One number stands for a square.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Sides")]
pub struct ImageSize(pub usize, pub usize);

/// The `size` of `resize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, try_from = "Value")]
pub enum Sides {
    /// The length of the shorter side.
    Shorter(usize),
    /// The height and the width.
    Both(ImageSize),
}

impl TryFrom<Value> for Sides {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let problem =
            format!("expected an int or (height, width), from 1 to {MAX_SIDE}, not {value}");
        let List::<usize>(sides) = value.try_into().map_err(|_| &problem)?;
        match sides[..] {
            [side @ 1..=MAX_SIDE] => Ok(Self::Shorter(side)),
            [height @ 1..=MAX_SIDE, width @ 1..=MAX_SIDE] => {
                Ok(Self::Both(ImageSize(height, width)))
            }
            _ => Err(problem),
        }
    }
}

impl From<Sides> for ImageSize {
    fn from(sides: Sides) -> Self {
        match sides {
            Sides::Shorter(side) => Self(side, side),
            Sides::Both(size) => size,
        }
    }
}

impl ImageSize {
    /// The greater of the height and the width.
    pub fn longer_side(self) -> usize {
        self.0.max(self.1)
    }
}

/// The pixels to add at the left, top, right and bottom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "List<usize>")]
pub struct Padding(pub [usize; 4]);

impl TryFrom<List<usize>> for Padding {
    type Error = String;

    fn try_from(List(sides): List<usize>) -> Result<Self, String> {
        let are_within_limit = sides.iter().all(|&side| side <= MAX_SIDE);
        match sides[..] {
            [all] if are_within_limit => Ok(Self([all; 4])),
            [across, down] if are_within_limit => Ok(Self([across, down, across, down])),
            [left, top, right, bottom] if are_within_limit => Ok(Self([left, top, right, bottom])),
            _ => Err(format!(
                "padding must be one int, (left and right, top and bottom) or (left, top, right, \
                 bottom), each up to {MAX_SIDE}"
            )),
        }
    }
}

/// A value for each of some fields. Their order means nothing, so they are hashed sorted.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct FieldValues(pub Args);

impl Serialize for FieldValues {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_map(std::collections::BTreeMap::from_iter(&self.0))
    }
}
