//! The per-record stages, one to a file.

use forebay_plan::{Error, Result, Sequence, Stage};

use crate::{op::Op, scope::Scope};

/// Parses a stage's arguments, checks them against the fields in scope and updates those.
type Plan = fn(&Stage, &mut Scope) -> Result<Op>;

const STAGES: &[(&str, Plan)] = &[
    ("cache", cache::plan),
    ("cast", cast::plan),
    ("center_crop", center_crop::plan),
    ("channels_first", channels_first::plan),
    ("color_jitter", color_jitter::plan),
    ("decode_image", decode_image::plan),
    ("decode_raw", decode_raw::plan),
    ("fill_null", fill_null::plan),
    ("map", map::plan),
    ("normalize", normalize::plan),
    ("parse_example", parse_example::plan),
    ("rand_augment", rand_augment::plan),
    ("random_crop", random_crop::plan),
    ("random_erasing", random_erasing::plan),
    ("random_flip", random_flip::plan),
    ("random_resized_crop", random_resized_crop::plan),
    ("rename", rename::plan),
    ("resize", resize::plan),
    ("select", select::plan),
    ("skip_errors", skip_errors::plan),
    ("stack", stack::plan),
    ("with_index", with_index::plan),
];

/// The stages that draw random numbers, which `cache` may not follow.
pub(crate) const RANDOM: &[&str] = &[
    "color_jitter",
    "rand_augment",
    "random_crop",
    "random_erasing",
    "random_flip",
    "random_resized_crop",
];

pub(crate) mod cache;
mod cast;
mod center_crop;
mod channels_first;
mod color_jitter;
mod decode_image;
mod decode_raw;
mod fill_null;
pub(crate) mod map;
mod normalize;
mod parse_example;
mod rand_augment;
mod random_crop;
mod random_erasing;
mod random_flip;
mod random_resized_crop;
mod rename;
mod resize;
mod select;
mod skip_errors;
mod stack;
mod with_index;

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
];

pub(crate) fn find(kind: &str) -> Result<(&'static str, Plan)> {
    if let Some(stage) = STAGES.iter().find(|stage| stage.0 == kind) {
        return Ok(*stage);
    }
    if let Some((_, advice)) = FOREIGN.iter().find(|foreign| foreign.0 == kind) {
        return Err(Error::pipeline(*advice));
    }
    let kinds: Vec<_> = Sequence::KINDS.into_iter().chain(STAGES.iter().map(|s| s.0)).collect();
    let typed: String = kind.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness = |kind: &str| strsim::sorensen_dice(&typed, kind) + strsim::jaro(&typed, kind);
    let nearest = kinds.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    Err(Error::pipeline(match nearest.filter(|kind| likeness(kind) > 1.1) {
        Some(nearest) => format!("there is no such stage; did you mean {nearest}?"),
        None => format!("there is no such stage; the stages are {}", kinds.join(", ")),
    }))
}
