//! The rules for where each ordering stage may stand, by which a plan's arrangement is built.
//!
//! A stage that was written later is moved forward where that means the same, as for a `filter` after
//! a `shuffle`.

use crate::{
    Error, Plan, Result, Sequence, Stage, ViewStage,
    arrangement::Arrangement,
    sources::Format,
    stages::{Bucket, PackSequences, RandomSplit, Role, SlidingWindow},
    view::check_fractions,
    weights::check_weights,
};

/// The most records in a sliding window, and positions in a run of `bucket`.
const MAX_RUN: u64 = 1 << 20;
/// The most tokens in a packed row.
const MAX_ROW: u64 = 1 << 24;

impl Plan {
    /// Takes in the next stage, which will have this `index`.
    pub(crate) fn arrange(&mut self, index: usize, stage: &Stage) -> Result<()> {
        check_arguments(stage)?;
        match stage {
            _ if stage.role() == Role::View => {
                self.prepare_for_view()?;
                if matches!(stage, Stage::SlidingWindow(_)) && !self.is_in_source_order() {
                    return Err(Error::pipeline(
                        "it needs the records in source order; move it before shuffle and repeat",
                    ));
                }
                self.arrangement.views.push(ViewStage::Stage(index));
            }
            Stage::Balance(_) => {
                self.prepare_for_view()?;
                self.arrangement.balance = Some(index);
            }
            Stage::Bucket(_) => {
                if self.arrangement.bucket.is_some() {
                    return Err(Error::pipeline("the pipeline has buckets already; remove one"));
                }
                self.check_not_batched()?;
                self.arrangement.bucket = Some((index, Sequence::default()));
            }
            Stage::Shuffle(_) if self.arrangement.bucket.is_some() => {
                return Err(Error::pipeline("it would undo the buckets; move it before bucket"));
            }
            Stage::Shuffle(shuffle) => {
                self.arrangement.sequence.add_shuffle(*shuffle)?;
                if self.source().format.combines_inputs() {
                    self.fix_subset();
                    self.check_inputs_can_be_shuffled()?;
                }
            }
            _ => match &mut self.arrangement.bucket {
                // Repeating first keeps the runs in step with the batches from one pass to the next.
                Some((_, after))
                    if !(matches!(stage, Stage::Repeat(_)) && *after == Sequence::default()) =>
                {
                    after.add(stage)?;
                }
                _ => self.arrangement.sequence.add(stage)?,
            },
        }
        Ok(())
    }

    /// Readies a pipeline to be the input of another.
    pub(crate) fn arrange_as_input(&mut self) -> Result<()> {
        if self.sequence().batching().is_some() {
            return Err(Error::pipeline(
                "it is batched, but inputs give records; batch the result",
            ));
        }
        if self.arrangement.bucket.is_some() {
            return Err(Error::pipeline("its buckets would be broken up; bucket the result"));
        }
        self.fix_subset();
        Ok(())
    }

    /// Makes a view of the `take` and `skip` before any shuffle, if they keep a fixed subset.
    fn fix_subset(&mut self) {
        let inputs_allow = self
            .inputs()
            .iter()
            .all(|input| input.plan.check_viewable().is_ok() && input.plan.is_in_source_order());
        if inputs_allow && !self.is_mixed() {
            self.arrangement.move_subset_into_views();
        }
    }

    /// Whether its records are drawn by weight.
    fn is_mixed(&self) -> bool {
        self.arrangement.balance.is_some() || matches!(self.source().format, Format::Mix(_))
    }

    fn prepare_for_view(&mut self) -> Result<()> {
        self.check_not_batched()?;
        self.fix_subset();
        self.check_viewable()
    }

    fn check_not_batched(&self) -> Result<()> {
        match self.sequence().batching() {
            Some(_) => Err(Error::pipeline("it works on records; move it before batch")),
            None => Ok(()),
        }
    }

    /// Fails unless every epoch has the same records, which a view can then narrow.
    fn check_viewable(&self) -> Result<()> {
        let Arrangement { balance, sequence, bucket, .. } = &self.arrangement;
        let problem = if matches!(self.source().format, Format::Mix(_)) {
            "after mix it would change the shares; add it to each input instead"
        } else if balance.is_some() {
            "after balance it would change the shares; move it before balance, and use only one"
        } else if bucket.is_some() {
            "it would break up the buckets; move it before bucket"
        } else if sequence.slices_passes() || !sequence.subset.is_whole() {
            "it needs the same records in every epoch, which a take or skip of shuffled or \
             repeated ones does not give; move it before that take or skip"
        } else {
            return self.inputs().iter().try_for_each(|input| input.plan.check_viewable());
        };
        Err(Error::pipeline(problem))
    }

    fn is_in_source_order(&self) -> bool {
        let sequence = &self.arrangement.sequence;
        !sequence.is_shuffled()
            && sequence.repeats.is_empty()
            && self.inputs().iter().all(|input| input.plan.is_in_source_order())
    }

    /// A shuffle of combined inputs shuffles each that has no shuffle of its own. That must not
    /// change which records a `take` or a `skip` keeps.
    fn check_inputs_can_be_shuffled(&self) -> Result<()> {
        if !self.is_mixed() && !self.arrangement.sequence.subset.is_whole() {
            return Err(Error::pipeline(
                "it cannot follow a take or skip of a concat whose inputs are shuffled, repeated or \
                 mixed; move it before that take or skip",
            ));
        }
        for input in self.inputs() {
            let mut sequence = input.plan.arrangement.sequence.clone();
            if !sequence.is_shuffled() {
                sequence
                    .add_shuffle(Default::default())
                    .and_then(|()| input.plan.check_inputs_can_be_shuffled())
                    .map_err(|error| error.context(&input.label))?;
            }
        }
        Ok(())
    }
}

fn check_arguments(stage: &Stage) -> Result<()> {
    let is_run = |size: &u64| (1..=MAX_RUN).contains(size);
    match stage {
        Stage::RandomSplit(RandomSplit { fractions, part, .. }) => {
            check_fractions(fractions, *part)
        }
        Stage::Balance(balance) => balance.weights.as_ref().map_or(Ok(()), check_weights),
        Stage::SlidingWindow(SlidingWindow { stride: 0, .. }) => {
            Err(Error::pipeline("stride must be at least 1"))
        }
        Stage::SlidingWindow(SlidingWindow { size, .. }) | Stage::Bucket(Bucket { size, .. })
            if !is_run(size) =>
        {
            Err(Error::pipeline(format!("size must be from 1 to {MAX_RUN}")))
        }
        Stage::PackSequences(PackSequences { length, .. }) if !(1..=MAX_ROW).contains(length) => {
            Err(Error::pipeline(format!("length must be from 1 to {MAX_ROW}")))
        }
        _ => Ok(()),
    }
}
