//! The stages that turn bytes into fields and arrays.

use serde::{Deserialize, Serialize};
use toml::Value;

use super::{Declaration, List};
use crate::{Args, Arguments, DType, Error, Result, arguments::arguments};

arguments! {
    /// Replaces the field `record` with the features of a `tf.train.Example`.
    pub struct ParseExample {
        /// What to read. With `None`, that is inferred when the job opens.
        features: Option<Features> = None,
    }
}

impl Declaration for ParseExample {}

/// Features by name, in the order of the fields that they become.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Args", into = "Args")]
pub struct Features(pub Vec<(String, Feature)>);

arguments! {
    /// How `parse_example` reads one feature.
    pub struct Feature {
        /// The type of its values.
        dtype: String,
        /// Its shape in every record, or in every step of a sequence. `None` is a single value, unless it is ragged.
        shape: Option<Vec<usize>> = None,
        /// The value for records that lack it.
        default: Option<Value> = None,
        /// Whether it is a list of any length.
        ragged: bool = false,
        /// Whether it is one of the feature lists of a `SequenceExample`.
        sequence: bool = false,
    }
}

impl Feature {
    fn from_value(value: &Value) -> Result<Self> {
        let Value::Table(args) = value else {
            return Err(Error::pipeline("expected a table such as { dtype = \"int64\" }"));
        };
        let mut feature = Self::parse(args)?;
        if !feature.ragged {
            feature.shape.take_if(|shape| shape.is_empty());
        }
        Ok(feature)
    }
}

impl TryFrom<Args> for Features {
    type Error = Error;

    fn try_from(args: Args) -> Result<Self> {
        let mut features = Vec::new();
        for (name, value) in args {
            let feature = Feature::from_value(&value)
                .map_err(|error| error.context(format_args!("feature {name:?}")))?;
            features.push((name, feature));
        }
        Ok(Self(features))
    }
}

impl From<Features> for Args {
    fn from(Features(features): Features) -> Self {
        features.into_iter().map(|(name, feature)| (name, feature.normalized().into())).collect()
    }
}

arguments! {
    /// Reads bytes as a little-endian array.
    pub struct DecodeRaw {
        /// The bytes field.
        field: String,
        /// The type of the array's values.
        dtype: DType,
        /// Its dimensions, of which one may be -1.
        shape: List<i64>,
    }
}

impl Declaration for DecodeRaw {}

arguments! {
    /// Turns the bytes of an image file into pixels.
    pub struct DecodeImage {
        /// The bytes field.
        field: String,
        /// The channels to make.
        mode: ImageMode = ImageMode::Rgb,
        /// Whether to turn the image as its EXIF data says.
        apply_exif_orientation: bool = false,
        /// Whether a large JPEG may be decoded at reduced scale when a resize follows.
        draft: bool = false,
    }
}

impl Declaration for DecodeImage {}

/// The channels of a decoded image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[allow(missing_docs)]
pub enum ImageMode {
    Rgb,
    Gray,
    Rgba,
    /// The file's own channels and type of number, and the indices of a palette.
    Unchanged,
}

impl TryFrom<String> for ImageMode {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.as_str() {
            "rgb" => Ok(Self::Rgb),
            "gray" => Ok(Self::Gray),
            "rgba" => Ok(Self::Rgba),
            "unchanged" => Ok(Self::Unchanged),
            _ => Err(format!("unknown mode {name:?}; use rgb, gray, rgba or unchanged")),
        }
    }
}
