//! The weights of a `mix`, and what a resumed one carries over.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub(crate) type ByName = BTreeMap<String, f64>;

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
