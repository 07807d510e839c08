//! A method for each stage. `docs/reference/stages.md` lists their optional arguments.

use forebay_plan::{Args, DType, stages};
use toml::Value;

use crate::Pipeline;

/// An image size: one number, or `(height, width)`.
#[derive(Clone, Debug)]
pub struct Size(Value);

impl From<u32> for Size {
    fn from(size: u32) -> Self {
        Self(size.into())
    }
}

impl From<(u32, u32)> for Size {
    fn from((height, width): (u32, u32)) -> Self {
        Self(vec![height, width].into())
    }
}

/// How [`Pipeline::parse_example`] reads one feature.
#[derive(Clone, Debug)]
#[must_use]
pub struct Feature(Args);

impl Feature {
    /// A feature with this shape in every record. An empty shape is a single value.
    pub fn fixed_len(shape: &[u32], dtype: DType) -> Self {
        Self(table([("dtype", Value::from(dtype.name())), ("shape", shape.to_vec().into())]))
    }

    /// A feature of any length, which becomes a ragged field.
    pub fn var_len(dtype: DType) -> Self {
        Self(table([("dtype", Value::from(dtype.name())), ("ragged", true.into())]))
    }

    /// A feature list of a `SequenceExample`: a ragged field with an item of this shape for each step.
    pub fn feature_list(dtype: DType, shape: &[u32]) -> Self {
        let mut feature = Self::fixed_len(shape, dtype);
        feature.0.insert("sequence".into(), true.into());
        feature
    }

    /// The value for records that lack the feature.
    pub fn or(mut self, default: impl Into<Value>) -> Self {
        self.0.insert("default".into(), default.into());
        self
    }
}

fn table<'a>(entries: impl IntoIterator<Item = (&'a str, impl Into<Value>)>) -> Args {
    entries.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect()
}

fn count(n: u64) -> i64 {
    i64::try_from(n).unwrap_or(i64::MAX)
}

impl Pipeline {
    /// Puts the records in a new order each epoch. To mix 16 compressed shards or row groups at a
    /// time, follow it with `.with("interleave", 16)`.
    pub fn shuffle(self) -> Self {
        self.stage(stages::Shuffle::KIND)
    }

    /// Keeps the records that meet a SQL `condition`, or a Python predicate named as `module:function`.
    pub fn filter(self, condition: &str) -> Self {
        self.stage(stages::Filter::KIND).with("condition", condition)
    }

    /// Disjoint random parts of the records, the same under every loader seed and epoch. Give all
    /// of them the same optional arguments.
    pub fn random_split(self, fractions: &[f64]) -> Vec<Self> {
        let split = self.stage(stages::RandomSplit::KIND).with("fractions", fractions.to_vec());
        (0..fractions.len() as i64).map(|part| split.clone().with("part", part)).collect()
    }

    /// Gives each value of `field` an equal share of an epoch of the same length.
    pub fn balance(self, field: &str) -> Self {
        self.stage(stages::Balance::KIND).with("field", field)
    }

    /// Brings records together whose `field` is of similar length.
    pub fn bucket(self, field: &str) -> Self {
        self.stage(stages::Bucket::KIND).with("field", field)
    }

    /// Gives each field a first dimension of `size` consecutive records of one shard.
    pub fn sliding_window(self, size: u64) -> Self {
        self.stage(stages::SlidingWindow::KIND).with("size", count(size))
    }

    /// Replaces a `field` of text with `tokens`. `tokenizer` is a `tokenizer.json` or its folder.
    pub fn tokenize(self, field: &str, tokenizer: &str) -> Self {
        self.stage(stages::Tokenize::KIND).with("field", field).with("tokenizer", tokenizer)
    }

    /// Replaces a `field` of messages with `tokens` and `loss_mask`, by the tokenizer's chat template.
    pub fn tokenize_chat(self, field: &str, tokenizer: &str) -> Self {
        self.stage(stages::TokenizeChat::KIND).with("field", field).with("tokenizer", tokenizer)
    }

    /// Joins the documents in `field` into rows of `length`, with `segment_ids` and `positions`.
    pub fn pack_sequences(self, field: &str, length: u64) -> Self {
        self.stage(stages::PackSequences::KIND).with("field", field).with("length", count(length))
    }

    /// Replaces `tokens` with `input_ids`, `labels` and `position_ids`.
    pub fn causal_lm(self) -> Self {
        self.stage(stages::CausalLm::KIND)
    }

    /// Keeps the first `n` records, or steps after `batch`.
    pub fn take(self, n: u64) -> Self {
        self.stage(stages::Take::KIND).with("n", count(n))
    }

    /// Leaves out the first `n` records, or steps after `batch`.
    pub fn skip(self, n: u64) -> Self {
        self.stage(stages::Skip::KIND).with("n", count(n))
    }

    /// Repeats `times` times, or without end, shuffled and augmented afresh each time.
    pub fn repeat(self, times: Option<u64>) -> Self {
        let pipeline = self.stage(stages::Repeat::KIND);
        match times {
            Some(times) => pipeline.with("count", count(times)),
            None => pipeline,
        }
    }

    /// Groups `size` records for each rank into a batch.
    pub fn batch(self, size: u32) -> Self {
        self.stage(stages::Batch::KIND).with("size", size)
    }

    /// Adds the field `index`: each record's number in source order.
    pub fn with_index(self) -> Self {
        self.stage(stages::WithIndex::KIND)
    }

    /// Keeps only these fields.
    pub fn select<'a>(self, fields: impl IntoIterator<Item = &'a str>) -> Self {
        self.stage(stages::Select::KIND).with("fields", fields.into_iter().collect::<Vec<_>>())
    }

    /// Renames fields, from each old name to its new one.
    pub fn rename<'a>(self, names: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        self.stage(stages::Rename::KIND).with("names", table(names))
    }

    /// Replaces numeric fields with one that holds them side by side.
    pub fn stack<'a>(self, fields: impl IntoIterator<Item = &'a str>, into: &str) -> Self {
        let fields: Vec<_> = fields.into_iter().collect();
        self.stage(stages::Stack::KIND).with("fields", fields).with("into", into)
    }

    /// Replaces fields with one that has, in each record, the first of them that is present.
    pub fn coalesce<'a>(self, fields: impl IntoIterator<Item = &'a str>, into: &str) -> Self {
        let fields: Vec<_> = fields.into_iter().collect();
        self.stage(stages::Coalesce::KIND).with("fields", fields).with("into", into)
    }

    /// Gives each named field's missing values the value beside it.
    pub fn fill_null<'a>(
        self,
        values: impl IntoIterator<Item = (&'a str, impl Into<Value>)>,
    ) -> Self {
        self.stage(stages::FillNull::KIND).with("values", table(values))
    }

    /// Replaces `record` with the features of a `tf.train.Example`. With none, they are inferred.
    pub fn parse_example<'a>(self, features: impl IntoIterator<Item = (&'a str, Feature)>) -> Self {
        let features = table(features.into_iter().map(|(name, feature)| (name, feature.0)));
        let pipeline = self.stage(stages::ParseExample::KIND);
        if features.is_empty() { pipeline } else { pipeline.with("features", features) }
    }

    /// Reads a bytes field as a tensor. One dimension may be -1.
    pub fn decode_raw(self, field: &str, dtype: DType, shape: &[i64]) -> Self {
        self.on(stages::DecodeRaw::KIND, field)
            .with("dtype", dtype.name())
            .with("shape", shape.to_vec())
    }

    /// Decodes an image to uint8, height by width by channels. For a mask or a depth map, follow it
    /// with `.with("mode", "unchanged")`. For large photos that are then resized, `.with("draft", true)`
    /// saves time and changes the pixels slightly.
    pub fn decode_image(self, field: &str) -> Self {
        self.on(stages::DecodeImage::KIND, field)
    }

    /// Resizes with antialiasing. One number is the length of the shorter side.
    pub fn resize(self, field: &str, size: impl Into<Size>) -> Self {
        self.on(stages::Resize::KIND, field).with("size", size.into().0)
    }

    /// Crops the middle.
    pub fn center_crop(self, field: &str, size: impl Into<Size>) -> Self {
        self.on(stages::CenterCrop::KIND, field).with("size", size.into().0)
    }

    /// Crops at a random position.
    pub fn random_crop(self, field: &str, size: impl Into<Size>) -> Self {
        self.on(stages::RandomCrop::KIND, field).with("size", size.into().0)
    }

    /// Crops a random area and aspect ratio, and resizes it.
    pub fn random_resized_crop(self, field: &str, size: impl Into<Size>) -> Self {
        self.on(stages::RandomResizedCrop::KIND, field).with("size", size.into().0)
    }

    /// Mirrors half of the images left to right.
    pub fn random_flip(self, field: &str) -> Self {
        self.on(stages::RandomFlip::KIND, field)
    }

    /// Changes the colours at random, by up to these amounts.
    pub fn color_jitter(
        self,
        field: &str,
        brightness: f64,
        contrast: f64,
        saturation: f64,
        hue: f64,
    ) -> Self {
        let jitter = self.on(stages::ColorJitter::KIND, field).with("brightness", brightness);
        jitter.with("contrast", contrast).with("saturation", saturation).with("hue", hue)
    }

    /// Applies two of RandAugment's operations, chosen at random.
    pub fn rand_augment(self, field: &str) -> Self {
        self.on(stages::RandAugment::KIND, field)
    }

    /// Overwrites a random rectangle in half of the images.
    pub fn random_erasing(self, field: &str) -> Self {
        self.on(stages::RandomErasing::KIND, field)
    }

    /// Turns a tenth of the images grey.
    pub fn random_grayscale(self, field: &str) -> Self {
        self.on(stages::RandomGrayscale::KIND, field)
    }

    /// Blurs with a Gaussian of random width. `kernel_size` is odd.
    pub fn gaussian_blur(self, field: &str, kernel_size: u32) -> Self {
        self.on(stages::GaussianBlur::KIND, field).with("kernel_size", kernel_size)
    }

    /// Inverts the bright values in half of the images.
    pub fn random_solarize(self, field: &str) -> Self {
        self.on(stages::RandomSolarize::KIND, field)
    }

    /// After `batch`, mixes each record with the one before. `label` becomes `classes` probabilities.
    pub fn mixup(self, field: &str, label: &str, classes: u32) -> Self {
        self.on(stages::Mixup::KIND, field).with("label", label).with("classes", classes)
    }

    /// Drops the boxes that are under a pixel wide or high.
    pub fn sanitize_boxes(self, field: &str) -> Self {
        self.on(stages::SanitizeBoxes::KIND, field)
    }

    /// Adds a field with the values of another, such as a second view of an image.
    pub fn copy(self, field: &str, into: &str) -> Self {
        self.on(stages::Copy::KIND, field).with("into", into)
    }

    /// Replaces each string or integer with its bucket, as TensorFlow's `to_hash_bucket_fast` does.
    pub fn hash(self, field: &str, buckets: u64) -> Self {
        self.on(stages::Hash::KIND, field).with("buckets", count(buckets))
    }

    /// Replaces each string or integer with its position in a list, or among a file's lines.
    pub fn lookup(self, field: &str, vocabulary: impl Into<Value>) -> Self {
        self.on(stages::Lookup::KIND, field).with("vocabulary", vocabulary)
    }

    /// Converts to another type of number.
    pub fn cast(self, field: &str, dtype: DType) -> Self {
        self.on(stages::Cast::KIND, field).with("dtype", dtype.name())
    }

    /// Scales uint8 to 0..1, then subtracts each channel's mean and divides by its deviation.
    pub fn normalize(self, field: &str, mean: &[f64], std: &[f64]) -> Self {
        self.on(stages::Normalize::KIND, field)
            .with("mean", mean.to_vec())
            .with("std", std.to_vec())
    }

    /// Moves the channels in front of the height and width.
    pub fn channels_first(self, field: &str) -> Self {
        self.on(stages::ChannelsFirst::KIND, field)
    }

    /// Replaces the path or URL in `field` with the bytes of that file.
    pub fn load_file(self, field: &str) -> Self {
        self.stage(stages::LoadFile::KIND).with("field", field)
    }

    /// Calls the Python function `"module:function"` on each record, or after `batch` on each batch.
    /// An embedded loader starts Python processes for it, from `FOREBAY_PYTHON` or `python3`.
    pub fn map(self, function: &str) -> Self {
        self.stage(stages::Map::KIND).with("fn", function)
    }

    /// Keeps the records as they are at this point: in memory, or in a folder or bucket.
    pub fn cache(self, path: Option<&str>) -> Self {
        let pipeline = self.stage(stages::Cache::KIND);
        match path {
            Some(path) => pipeline.with("path", path),
            None => pipeline,
        }
    }

    /// Leaves out bad records, and lists them in the loader's errors.
    pub fn skip_errors(self) -> Self {
        self.stage(stages::SkipErrors::KIND)
    }

    fn on(self, kind: &str, field: &str) -> Self {
        self.stage(kind).with("field", field)
    }
}
