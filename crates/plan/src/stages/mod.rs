//! Every stage's name, arguments, defaults and properties.
//!
//! This is the only code that knows a stage by its name. Other code matches on [`Stage`], or asks
//! for a property of its [`Declaration`]. The `transforms` crate holds what the stages do.

mod annotations;
mod augment;
mod cache;
mod decode;
mod fields;
mod files;
mod geometry;
mod ids;
mod map;
mod numbers;
mod order;
mod shards;
mod text;
mod values;
mod views;

pub use self::{
    annotations::{Annotations, BoxFormat, SanitizeBoxes},
    augment::{
        ColorJitter, GaussianBlur, Mixup, RandAugment, RandomErasing, RandomGrayscale,
        RandomSolarize,
    },
    cache::{Cache, Version},
    decode::{DecodeImage, DecodeRaw, Feature, Features, ImageMode, ParseExample},
    fields::{Coalesce, Copy, FillNull, Rename, Select, SkipErrors, SourceField, Stack, WithIndex},
    files::LoadFile,
    geometry::{CenterCrop, Interpolation, RandomCrop, RandomFlip, RandomResizedCrop, Resize},
    ids::{Hash, Lookup, Vocabulary},
    map::{Function, Map},
    numbers::{Cast, ChannelsFirst, Normalize},
    order::{Balance, Batch, Bucket, Repeat, Shuffle, Skip, Take},
    shards::WriteShards,
    text::{CausalLm, PackMode, PackSequences, Token, Tokenize, TokenizeChat},
    values::{FieldValues, ImageSize, List, OneOrMany, Padding, Sides},
    views::{Filter, RandomSplit, SlidingWindow},
};
use crate::{Args, Arguments, Error, Result, Signature, StageCall};

/// What a stage does to the stream of records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It chooses which records come and in what order, and changes none of them.
    Choose,
    /// It makes the records that are ordered out of the stored ones, the same in every epoch.
    View,
    /// It groups records into batches, or multiplies them.
    Regroup,
    /// It turns each record into one other record.
    Transform,
    /// It changes no record, and tells the engine how to treat them.
    Setting,
}

/// A stage's properties. The defaults describe a cheap, repeatable change of each record.
pub trait Declaration {
    /// What it does to the stream of records.
    fn role(&self) -> Role {
        Role::Transform
    }

    /// Whether it draws random numbers for each record, which `cache` and `pack` would freeze.
    fn is_random(&self) -> bool {
        false
    }

    /// Whether its result costs enough, and is small enough, that a `cache` after it pays.
    fn is_worth_caching(&self) -> bool {
        false
    }

    /// The image whose pixels it moves, with its masks and boxes.
    fn annotations(&self) -> Option<Annotations<'_>> {
        None
    }

    /// The longest side that it resizes images to.
    fn resized_side(&self) -> Option<usize> {
        None
    }

    /// The folder that it reads and writes, with the name of the argument that gives it.
    fn folder(&self) -> Option<(&'static str, &str)> {
        None
    }

    /// The path of the [`Asset`](crate::Asset) that it needs, with the name of the argument that
    /// gives it.
    fn asset(&self) -> Option<(&'static str, &str)> {
        None
    }

    /// If it reads the files that records name: where relative paths begin, with the name of the
    /// argument that gives that.
    fn root(&self) -> Option<(&'static str, &str)> {
        None
    }

    /// Why its results may differ from an earlier run's, though the plan and the source do not. They
    /// are then kept between runs only under a [version](Self::version).
    fn unseen_changes(&self) -> Option<&'static str> {
        None
    }

    /// Whether it makes each of its records out of several. The stages before it then run as those
    /// are read.
    fn joins_records(&self) -> bool {
        false
    }

    /// The Python function that it calls.
    fn function(&self) -> Option<Function<'_>> {
        None
    }

    /// Whether the records have to be measured for it before the first batch.
    fn is_measured(&self) -> bool {
        false
    }

    /// The user's name for the code of the functions up to it.
    fn version(&self) -> Option<&Version> {
        None
    }
}

macro_rules! stages {
    ($($kind:literal => $name:ident,)*) => {
        /// A stage, with its arguments parsed. It dereferences to its [`Declaration`].
        #[derive(Clone, Debug, PartialEq)]
        pub enum Stage {$(
            #[doc = concat!("`", $kind, "`.")]
            $name($name),
        )*
            /// What `mix(source=)` adds to each of its inputs. Users cannot name it.
            SourceField(SourceField),
            /// Replaces each record with the one value that is measured of it for another stage.
            Measure(Box<Stage>),
            /// What `forebay pack --service` adds.
            WriteShards(WriteShards),
        }

        $(impl $name {
            /// The stage's name.
            pub const KIND: &str = $kind;
        })*

        impl Stage {
            const KINDS: &[&str] = &[$($kind),*];

            /// The name and the arguments of every stage.
            pub fn signatures() -> Vec<Signature> {
                vec![$(Signature { kind: $kind, arguments: $name::declared() }),*]
            }

            pub(crate) fn parse(call: &StageCall) -> Result<Self> {
                match call.kind.as_str() {
                    $($kind => $name::parse(&call.args).map(Self::$name),)*
                    WriteShards::KIND if call.args.contains_key("settings") => {
                        WriteShards::parse(&call.args).map(Self::WriteShards)
                    }
                    other => Err(unknown_stage(other)),
                }
            }

            /// Its name, for messages, metrics and the keys of its draws.
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $kind,)*
                    Self::SourceField(_) => "mix",
                    Self::WriteShards(_) => WriteShards::KIND,
                    Self::Measure(stage) => stage.kind(),
                }
            }

            fn normalized_args(&self) -> Args {
                match self {
                    $(Self::$name(stage) => stage.normalized(),)*
                    Self::SourceField(stage) => stage.normalized(),
                    Self::WriteShards(stage) => stage.normalized(),
                    Self::Measure(stage) => stage.normalized().args,
                }
            }
        }

        impl std::ops::Deref for Stage {
            type Target = dyn Declaration;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$name(stage) => stage,)*
                    Self::SourceField(stage) => stage,
                    Self::WriteShards(stage) => stage,
                    Self::Measure(stage) => &***stage,
                }
            }
        }
    };
}

stages! {
    "shuffle" => Shuffle,
    "take" => Take,
    "skip" => Skip,
    "repeat" => Repeat,
    "batch" => Batch,
    "balance" => Balance,
    "bucket" => Bucket,
    "filter" => Filter,
    "random_split" => RandomSplit,
    "sliding_window" => SlidingWindow,
    "pack_sequences" => PackSequences,
    "cache" => Cache,
    "cast" => Cast,
    "causal_lm" => CausalLm,
    "center_crop" => CenterCrop,
    "channels_first" => ChannelsFirst,
    "coalesce" => Coalesce,
    "color_jitter" => ColorJitter,
    "copy" => Copy,
    "decode_image" => DecodeImage,
    "decode_raw" => DecodeRaw,
    "fill_null" => FillNull,
    "gaussian_blur" => GaussianBlur,
    "hash" => Hash,
    "load_file" => LoadFile,
    "lookup" => Lookup,
    "map" => Map,
    "mixup" => Mixup,
    "normalize" => Normalize,
    "parse_example" => ParseExample,
    "rand_augment" => RandAugment,
    "random_crop" => RandomCrop,
    "random_erasing" => RandomErasing,
    "random_flip" => RandomFlip,
    "random_grayscale" => RandomGrayscale,
    "random_resized_crop" => RandomResizedCrop,
    "random_solarize" => RandomSolarize,
    "rename" => Rename,
    "resize" => Resize,
    "sanitize_boxes" => SanitizeBoxes,
    "select" => Select,
    "skip_errors" => SkipErrors,
    "stack" => Stack,
    "tokenize" => Tokenize,
    "tokenize_chat" => TokenizeChat,
    "with_index" => WithIndex,
}

impl Stage {
    /// The stage as a call, in the one spelling that all equal stages share.
    pub fn normalized(&self) -> StageCall {
        let args = match self {
            // `rng` only passes on what Python has seen of the function. It changes no result.
            Self::Map(map) => Map { takes_rng: false, ..map.clone() }.normalized(),
            Self::Filter(own) => Filter { takes_rng: false, ..own.clone() }.normalized(),
            _ => self.normalized_args(),
        };
        StageCall { kind: self.kind().to_owned(), args }
    }

    /// Whether it only decides which records come together.
    pub fn is_ordering(&self) -> bool {
        matches!(self.role(), Role::Choose | Role::View | Role::Regroup)
    }

    /// The field whose values `field` has after this stage: another one, if it renames or copies.
    pub fn earlier_name<'a>(&'a self, field: &'a str) -> &'a str {
        match self {
            Self::Rename(rename) => rename.old_name(field),
            Self::Copy(copy) if copy.into == field => &copy.field,
            _ => field,
        }
    }

    /// Whether timings list it. Few of the ordering stages touch records.
    pub fn takes_time(&self) -> bool {
        !self.is_ordering() || matches!(self, Self::Batch(_) | Self::PackSequences(_))
    }
}

/// Names that people bring from other loaders, and what to do instead.
const FOREIGN: &[(&str, &str)] = &[
    ("prefetch", "prefetching is automatic; remove this stage, or pass prefetch= to the loader"),
    ("interleave", "interleaving is automatic, and shuffle mixes the files; remove this stage"),
    ("shard", "sharding is automatic; remove this stage, and give the loader its rank"),
    ("distribute", "distribution is automatic; remove this stage, and pass service= to the loader"),
    ("with_options", "tuning is automatic; remove this stage"),
    ("padded_batch", "use batch(size, pad={field: value})"),
    ("ignore_errors", "use skip_errors"),
    ("enumerate", "use with_index"),
    (
        "flat_map",
        "give all files to the source; sliding_window makes windows, and filter drops records",
    ),
    (
        "unbatch",
        "remove the earlier batch, as stages work on records; from_arrays gives a record a row",
    ),
    ("zip", "keep a record's fields in one source; concat and mix combine the records of several"),
    ("concatenate", "use concat"),
    ("sample_from_datasets", "use mix, with a weight for each input"),
    ("choose_from_datasets", "use mix, with a weight for each input or a schedule of weights"),
    ("rejection_resample", "use balance"),
    ("bucket_by_sequence_length", "use shuffle, then bucket, then batch with pad"),
    ("window", "use sliding_window"),
];

/// From this sum of two similarities, each from 0 to 1, a name counts as a misspelling.
const MIN_LIKENESS: f64 = 1.1;

fn unknown_stage(kind: &str) -> Error {
    if let Some((_, advice)) = FOREIGN.iter().find(|(foreign, _)| *foreign == kind) {
        return Error::pipeline(*advice);
    }
    let typed: String = kind.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness = |kind: &str| strsim::sorensen_dice(&typed, kind) + strsim::jaro(&typed, kind);
    let nearest = Stage::KINDS.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    Error::pipeline(match nearest {
        Some(nearest) if likeness(nearest) > MIN_LIKENESS => {
            format!("there is no such stage; did you mean {nearest}?")
        }
        _ => format!("there is no such stage; the stages are {}", Stage::KINDS.join(", ")),
    })
}

/// The last stage among `stages` that moves the boxes which end up in `field`, as that stage's
/// fields. Their `image` has the name that it ends up with.
pub fn last_box_move<'a>(stages: &'a [Stage], mut field: &'a str) -> Option<Annotations<'a>> {
    for (index, stage) in stages.iter().enumerate().rev() {
        field = stage.earlier_name(field);
        let Some(mut moved) = stage.annotations() else { continue };
        if moved.boxes.iter().any(|name| name == field) {
            for later in &stages[index..] {
                if let Stage::Rename(rename) = later {
                    moved.image = rename.names.get(moved.image).map_or(moved.image, String::as_str);
                }
            }
            return Some(moved);
        }
    }
    None
}
