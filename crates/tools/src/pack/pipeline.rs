//! What of a pipeline is packed.

use forebay_plan::{
    Error, Pipeline, Plan, Result, Stage,
    stages::{self, ImageMode, Role},
};

use crate::source::stage;

/// The pipeline that yields the first epoch's records, unbatched and without the outermost
/// `repeat`. An input's `repeat` stays, as it decides that input's share of the epoch.
pub(super) fn once_through(given: Pipeline, shuffle: bool, on_service: bool) -> Result<Pipeline> {
    let mut pipeline = Pipeline { source: given.source.clone(), stages: Vec::new() };
    let plan = Plan::new(given)?;
    check_stages(&plan, on_service)?;
    let mut is_regrouped = false;
    for (index, stage) in plan.stages().iter().enumerate() {
        let refuse = |problem| Err(plan.stage_error(index, Error::pipeline(problem)));
        if is_regrouped && matches!(stage, Stage::Take(_) | Stage::Skip(_)) {
            return refuse(
                "pack leaves out batch and repeat, which changes its meaning; move it before them",
            );
        }
        if plan.batch_index().is_some_and(|batch| batch < index) && matches!(stage, Stage::Map(_)) {
            return refuse("it gets batches, and pack writes records; move it before batch");
        }
        if shuffle && matches!(stage, Stage::Bucket(_)) {
            return refuse("--shuffle would undo the buckets; remove one of the two");
        }
        if stage.role() == Role::Regroup {
            is_regrouped = true;
        } else {
            pipeline.stages.push(plan.pipeline().stages[index].clone());
        }
    }
    // Where it can, the command shuffles any other pipeline afterwards, as the stage changes which
    // records a mix draws.
    if shuffle && (plan.is_plain() || on_service) && !plan.sequence().is_shuffled() {
        pipeline.stages.push(stage(stages::Shuffle::KIND, [("block_size", 1.into())]));
    }
    Ok(pipeline)
}

/// Refuses the stages, its own and its inputs', whose results cannot be packed.
fn check_stages(plan: &Plan, on_service: bool) -> Result<()> {
    for input in plan.inputs() {
        check_stages(&input.plan, on_service).map_err(|error| error.context(&input.label))?;
    }
    if plan.source().dataset().is_some() && !on_service {
        return Err(Error::pipeline(
            "from_dataset: only workers pack what Python makes; pass --service, as to `forebay serve`",
        ));
    }
    for (index, stage) in plan.stages().iter().enumerate() {
        let problem = if matches!(stage, Stage::Map(_)) && !on_service {
            "only workers pack what Python makes; pass --service, or map when reading"
        } else if matches!(stage, Stage::DecodeImage(own) if own.mode == ImageMode::Unchanged) {
            "only the files tell its dtype; pack those as they are, and decode when reading"
        } else if stage.is_random() {
            "packing would freeze its random draws; remove it, and augment when reading"
        } else {
            continue;
        };
        return Err(plan.stage_error(index, Error::pipeline(problem)));
    }
    Ok(())
}

/// Whether it has a `mix` or a `balance`, whose epochs differ in their records.
pub(super) fn draws_by_weight(plan: &Plan) -> bool {
    plan.mix().is_some()
        || plan.stages().iter().any(|stage| matches!(stage, Stage::Balance(_)))
        || plan.inputs().iter().any(|input| draws_by_weight(&input.plan))
}
