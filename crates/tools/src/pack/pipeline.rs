//! What of a pipeline is packed.

use forebay_compile::JobPlan;
use forebay_plan::{
    Error, Pipeline, Plan, Result, Schema, Shape, Stage,
    stages::{self, Role},
};

use crate::source::stage;

/// The pipeline that yields the first epoch's records, unbatched and without the outermost
/// `repeat`. An input's `repeat` stays, as it decides that input's share of the epoch.
pub(super) fn once_through(given: Pipeline, shuffle: bool) -> Result<Pipeline> {
    let mut pipeline = Pipeline { source: given.source.clone(), stages: Vec::new() };
    let plan = Plan::new(given)?;
    check_stages(&plan)?;
    let mut is_regrouped = false;
    for (index, stage) in plan.stages().iter().enumerate() {
        let refuse = |problem| Err(plan.stage_error(index, Error::pipeline(problem)));
        if is_regrouped && matches!(stage, Stage::Take(_) | Stage::Skip(_)) {
            return refuse(
                "pack leaves out batch and repeat, which changes its meaning; move it before them",
            );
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
    // Any other pipeline is shuffled afterwards: the stage would change which records a mix draws.
    if shuffle && plan.is_plain() && !plan.sequence().is_shuffled() {
        pipeline.stages.push(stage(stages::Shuffle::KIND, [("block_size", 1.into())]));
    }
    Ok(pipeline)
}

/// Refuses the stages, its own and its inputs', whose results cannot be packed.
fn check_stages(plan: &Plan) -> Result<()> {
    for input in plan.inputs() {
        check_stages(&input.plan).map_err(|error| error.context(&input.label))?;
    }
    if plan.source().dataset().is_some() {
        return Err(Error::pipeline(
            "from_dataset: pack needs to know the fields before it reads; pack the data set's files",
        ));
    }
    for (index, stage) in plan.stages().iter().enumerate() {
        let problem = if matches!(stage, Stage::Map(_)) {
            "pack needs to know the fields before it reads; remove it, and map when reading"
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

/// The fields that fit the records of every branch. Compiling has checked that the branches differ
/// only in the fields' order, and in which dimensions they know.
pub(super) fn common_schema(plan: &JobPlan) -> Result<Schema> {
    let mut schema = plan.program.schema().clone();
    for branch in &plan.branches[1..] {
        for field in &mut schema.fields {
            match (&mut field.shape, &branch.program.schema().field(&field.name)?.shape) {
                (Shape::Array(dims), Shape::Array(others)) => {
                    for (dim, other) in dims.iter_mut().zip(others) {
                        if dim != other {
                            *dim = None;
                        }
                    }
                }
                (shape, Shape::Unknown) => *shape = Shape::Unknown,
                _ => {}
            }
        }
    }
    Ok(schema)
}
