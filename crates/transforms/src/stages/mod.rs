//! What each per-record stage does, one to a file. `forebay_plan::stages` declares them.

mod cast;
pub(crate) mod causal_lm;
mod center_crop;
mod channels_first;
mod coalesce;
mod color_jitter;
mod copy;
pub(crate) mod decode_image;
mod decode_raw;
mod fill_null;
mod gaussian_blur;
mod hash;
pub(crate) mod load_file;
pub(crate) mod lookup;
pub(crate) mod map;
pub(crate) mod measure;
mod mixup;
mod normalize;
pub(crate) mod pack_sequences;
mod parse_example;
mod rand_augment;
mod random_crop;
mod random_erasing;
mod random_flip;
mod random_grayscale;
mod random_resized_crop;
mod random_solarize;
mod rename;
mod resize;
mod sanitize_boxes;
mod select;
pub(crate) mod sliding_window;
mod source_field;
mod stack;
mod tokenize;
mod tokenize_chat;
mod with_index;

use std::sync::Arc;

use forebay_plan::{Plan, Result, Stage};

use crate::{image::check_following, op::Op, scope::Scope};

/// Checks the stage at `index` against the fields in scope, updates those, and gives the stage's work.
pub(crate) fn plan(plan: &Plan, index: usize, scope: &mut Scope) -> Result<Op> {
    let (stage, place) = (&plan.stages()[index], plan.place(index));
    let asset = plan.asset_of(stage);
    if let Some(moved) = stage.annotations() {
        check_following(&plan.stages()[..index], moved, scope)?;
    }
    match stage.clone() {
        Stage::Cast(stage) => cast::plan(stage, scope),
        Stage::CausalLm(stage) => causal_lm::plan(stage, scope),
        Stage::CenterCrop(stage) => center_crop::plan(stage, scope),
        Stage::ChannelsFirst(stage) => channels_first::plan(stage, scope),
        Stage::Coalesce(stage) => coalesce::plan(stage, scope),
        Stage::ColorJitter(stage) => color_jitter::plan(stage, scope),
        Stage::Copy(stage) => copy::plan(stage, scope),
        Stage::DecodeImage(stage) => decode_image::plan(stage, scope),
        Stage::DecodeRaw(stage) => decode_raw::plan(stage, scope),
        Stage::FillNull(stage) => fill_null::plan(stage, scope),
        Stage::GaussianBlur(stage) => gaussian_blur::plan(stage, scope),
        Stage::Hash(stage) => hash::plan(stage, scope),
        Stage::Lookup(stage) => lookup::plan(stage, asset, scope),
        Stage::Map(stage) => map::plan(stage.as_function()),
        Stage::Measure(stage) => measure::plan(&stage, scope),
        Stage::Mixup(stage) => mixup::plan(stage, plan.stage_key(index), scope),
        Stage::Normalize(stage) => normalize::plan(stage, scope),
        Stage::PackSequences(stage) => pack_sequences::plan(stage, scope),
        Stage::ParseExample(stage) => parse_example::plan(stage, scope),
        Stage::RandAugment(stage) => rand_augment::plan(stage, scope),
        Stage::RandomCrop(stage) => random_crop::plan(stage, scope),
        Stage::RandomErasing(stage) => random_erasing::plan(stage, scope),
        Stage::RandomFlip(stage) => random_flip::plan(stage, scope),
        Stage::RandomGrayscale(stage) => random_grayscale::plan(stage, scope),
        Stage::RandomResizedCrop(stage) => random_resized_crop::plan(stage, scope),
        Stage::RandomSolarize(stage) => random_solarize::plan(stage, scope),
        Stage::Rename(stage) => rename::plan(stage, scope),
        Stage::Resize(stage) => resize::plan(stage, scope),
        Stage::SanitizeBoxes(stage) => sanitize_boxes::plan(stage, &plan.stages()[..index], scope),
        Stage::Select(stage) => select::plan(stage, scope),
        Stage::Stack(stage) => stack::plan(stage, scope),
        Stage::Tokenize(stage) => tokenize::plan(stage, asset.map(Arc::as_ref), scope),
        Stage::TokenizeChat(stage) => tokenize_chat::plan(stage, asset.map(Arc::as_ref), scope),
        Stage::WithIndex(stage) => with_index::plan(stage, place.first_index, scope),
        Stage::SourceField(stage) => source_field::plan(stage, scope),
        Stage::Filter(_) | Stage::RandomSplit(_) | Stage::Balance(_) | Stage::Bucket(_) => {
            measure::check(stage, scope).map(|()| Op::Nothing)
        }
        Stage::Batch(batch) => {
            scope.pad.extend(batch.pad.0);
            scope.mask = batch.mask;
            Ok(Op::Nothing)
        }
        // The order and the engine carry these out.
        Stage::Shuffle(_)
        | Stage::Take(_)
        | Stage::Skip(_)
        | Stage::Repeat(_)
        | Stage::SlidingWindow(_)
        | Stage::Cache(_)
        | Stage::LoadFile(_)
        | Stage::WriteShards(_)
        | Stage::SkipErrors(_) => Ok(Op::Nothing),
    }
}
