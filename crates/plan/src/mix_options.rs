//! Checks the arguments of a `mix` against its inputs, and makes its mixture of them.

use std::collections::BTreeSet;

use crate::{
    Error, Mixture, Result,
    sequence::ENDLESS,
    sources::MixOptions,
    weights::{ByName, check_weights, list_quoted},
};

/// The most weights in a schedule: its entries times the inputs.
const MAX_WEIGHTS: usize = 1 << 20;

impl MixOptions {
    pub(crate) fn check(&self, names: &[&str]) -> Result<()> {
        let schedule = &self.weights.0;
        let mut known = BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !known.insert(**name)) {
            return Err(Error::pipeline(format!("two inputs are named {name:?}")));
        }
        if schedule.len().saturating_mul(names.len()) > MAX_WEIGHTS {
            return Err(Error::pipeline(format!(
                "the schedule's entries times the inputs are over the limit of {MAX_WEIGHTS}"
            )));
        }
        let positions: Vec<_> = schedule.iter().map(|(position, _)| *position).collect();
        if positions.first() != Some(&0)
            || !positions.is_sorted_by(|a, b| a < b)
            || positions.iter().any(|&position| position >= ENDLESS)
        {
            return Err(Error::pipeline("a schedule's positions must begin at 0, and rise"));
        }
        let mut unweighted = known.clone();
        for (_, weights) in schedule {
            check_weights(weights)?;
            for name in weights.keys() {
                if !known.contains(name.as_str()) {
                    return Err(Error::pipeline(format!(
                        "there is a weight for {name:?}, but the inputs are {}",
                        list_quoted(names)
                    )));
                }
                unweighted.remove(name.as_str());
            }
        }
        if let Some(name) = unweighted.first() {
            return Err(Error::pipeline(format!(
                "input {name:?} has no weight; give it one, or 0"
            )));
        }
        if self.length.is_some_and(|length| !(1..ENDLESS).contains(&length)) {
            return Err(Error::pipeline("length must be at least 1, and under 2^62"));
        }
        Ok(())
    }

    /// The mixture of inputs with these names.
    pub(crate) fn mixture(&self, names: &[&str]) -> Mixture {
        let in_order = |weights: &ByName| -> Vec<f64> {
            names.iter().map(|name| weights.get(*name).copied().unwrap_or(0.0)).collect()
        };
        Mixture::of_weights(self.weights.0.iter().map(|(start, own)| (*start, in_order(own))))
    }
}
