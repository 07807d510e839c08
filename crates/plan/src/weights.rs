//! The weights of a `mix`, and what a resumed one carries over.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Error, Mixture, Result, sequence::ENDLESS, sources::MixOptions};

/// The most weights in a schedule: its entries times the inputs.
const MAX_WEIGHTS: usize = 1 << 20;
/// Beyond this, a window is one block anyway.
pub(crate) const MAX_HALVINGS: u32 = 16;

type ByName = BTreeMap<String, f64>;

/// Each input's weight, from each position of training on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Spelling", into = "Spelling")]
pub struct Weights(pub Vec<(u64, ByName)>);

#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "weights must be numbers by input name, or a list of (position, weights)"
)]
enum Spelling {
    Fixed(ByName),
    Schedule(Vec<(u64, ByName)>),
}

impl From<Spelling> for Weights {
    fn from(spelling: Spelling) -> Self {
        match spelling {
            Spelling::Fixed(weights) => Self(vec![(0, weights)]),
            Spelling::Schedule(schedule) => Self(schedule),
        }
    }
}

impl From<Weights> for Spelling {
    fn from(Weights(mut schedule): Weights) -> Self {
        match schedule[..] {
            [(0, _)] => Self::Fixed(schedule.remove(0).1),
            _ => Self::Schedule(schedule),
        }
    }
}

/// How a mixture that goes on from another's state differs from one that began by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Resumed {
    /// How much further training is than the epoch and the position say.
    pub trained: i64,
    /// How much further each input is than the weights say.
    pub cursors: BTreeMap<String, i64>,
    /// How often each input halves its windows, if its weight says otherwise. An input that has
    /// begun has to keep its windows, as they decide its order.
    pub halvings: BTreeMap<String, u32>,
}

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

pub(crate) fn check_weights(weights: &ByName) -> Result<()> {
    let is_valid = |weight: f64| weight.is_finite() && weight >= 0.0;
    if let Some((name, weight)) = weights.iter().find(|(_, weight)| !is_valid(**weight)) {
        return Err(Error::pipeline(format!(
            "the weight of {name:?} is {weight}, but must be a finite number that is not negative"
        )));
    }
    let sum: f64 = weights.values().sum();
    if sum == 0.0 || sum.is_infinite() {
        return Err(Error::pipeline("the weights must have a finite sum above 0"));
    }
    Ok(())
}

/// Names in quotes, without the end of a long list.
pub(crate) fn list_quoted(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<_> =
        names.iter().take(SHOWN).map(|name| format!("{:?}", name.as_ref())).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
