//! What the state of a `mix` adds: how far each input has got.
//!
//! Under the same weights, the cursors follow from the position. They are saved so that a run can go
//! on under other weights, or with other inputs.

use serde::{Deserialize, Serialize};

use crate::{
    Cursor, Mixture, Plan, Result, Resumed, digest,
    error::misfit,
    pool_around,
    sampler::{Passes, trained_before},
    sequence::ENDLESS,
    sources::MixOptions,
    weights::list_quoted,
};

/// These keep an input within 100 bytes of JSON, even where that escapes all but ASCII.
const MAX_NAME_BYTES: usize = 40;
const DIGEST_CHARS: usize = 12;
/// The log mentions an input whose window stays this much smaller than its new share would have it.
const NOTABLE_HALVINGS: u32 = 3;
/// The log names this many changed weights.
const MAX_LOGGED: usize = 12;

/// What the state of a `mix` needs to know of its data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MixedInputs {
    /// The records in one pass over the mixture.
    pub length: u64,
    /// For each input, a name for its data and its order.
    pub digests: Vec<String>,
    /// If a `bucket` follows: the most positions in a pool.
    pub pool_len: Option<u64>,
}

/// Where a loader goes on from a state.
#[derive(Debug)]
pub struct Resumption {
    /// The position.
    pub cursor: Cursor,
    /// The steps from there that it has to leave out.
    pub received: Vec<u64>,
    /// For a `mix`: what its plan has to carry over.
    pub resumed: Option<Resumed>,
    /// How the mixture differs from the state's, a clause for each difference.
    pub changes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cursors {
    /// The records that the mixture has given since the start of training.
    trained: u64,
    length: u64,
    /// A digest of the weights, the inputs' names and the pools.
    weights: String,
    inputs: Vec<SavedInput>,
}

/// An input's short name, digest, cursor and halvings, and its share in millionths.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SavedInput(String, String, i64, u32, u32);

/// A `mix`, as far as it can be worked out without its data.
struct Mix<'a> {
    plan: &'a Plan,
    options: &'a MixOptions,
    inputs: &'a MixedInputs,
    names: Vec<&'a str>,
    mixture: Mixture,
}

impl<'a> Mix<'a> {
    fn new(plan: &'a Plan, inputs: &'a MixedInputs) -> Option<Self> {
        let names: Vec<_> = plan.inputs().iter().map(|input| input.name.as_str()).collect();
        let options = plan.mix().filter(|_| names.len() == inputs.digests.len())?;
        Some(Self { plan, options, inputs, mixture: options.mixture(&names), names })
    }

    fn weights_digest(&self) -> String {
        digest(&(&self.names, &self.options.weights, self.inputs.pool_len))[..DIGEST_CHARS]
            .to_owned()
    }

    /// The positions in one round of an epoch over a mixture of this `length`.
    fn round_len(&self, length: u64) -> Option<u64> {
        let arrangement = &self.plan.arrangement;
        let len = arrangement.sequence.round_len(length);
        arrangement
            .bucket
            .as_ref()
            .map_or(len, |(_, after)| after.round_len(len.unwrap_or(ENDLESS)))
    }

    /// The records that a mixture which was never resumed has given by `cursor`. Buckets take theirs
    /// from all over a pool, so there it gives the counts at the start and at the end of that.
    fn trained_at(&self, cursor: Cursor) -> (u64, u64) {
        let (length, arrangement) = (self.inputs.length, &self.plan.arrangement);
        if self.round_len(length) == Some(0) {
            return (0, 0);
        }
        // The position before is in the epoch even when the cursor is at its end.
        let step = u64::from(cursor.position > 0);
        let (mut epoch, mut position) = (cursor.epoch, (cursor.position - step).min(ENDLESS));
        if let Some((_, after)) = &arrangement.bucket {
            let len = arrangement.sequence.round_len(length).unwrap_or(ENDLESS);
            let within = Passes::new(after, len).locate(epoch, position);
            (epoch, position) = (within.pass, within.position);
        }
        let within = Passes::new(&arrangement.sequence, length).locate(epoch, position);
        let trained = trained_before(length, within.pass, within.position, 0);
        let pool = self.inputs.pool_len.filter(|_| step > 0);
        match pool.map(|pool_len| pool_around(position, within.run, pool_len)) {
            Some(pool) if position + 1 < pool.end => {
                (trained.saturating_sub(position - pool.start), trained + (pool.end - position))
            }
            _ => (trained + step, trained + step),
        }
    }
}

impl Cursors {
    pub fn at(plan: &Plan, inputs: &MixedInputs, cursor: Cursor) -> Option<Self> {
        let mix = Mix::new(plan, inputs)?;
        let resumed = &mix.options.resumed;
        let trained = mix.trained_at(cursor).1.wrapping_add_signed(resumed.trained) % ENDLESS;
        let (given, shares) = (mix.mixture.given_before(trained), mix.mixture.shares_at(trained));
        let mut saved = Vec::new();
        for (index, name) in mix.names.iter().enumerate() {
            saved.push(SavedInput(
                short_name(name),
                short_digest(&inputs.digests[index]),
                (given[index] as i64)
                    .saturating_add(resumed.cursors.get(*name).copied().unwrap_or(0)),
                resumed.halvings.get(*name).copied().unwrap_or(mix.mixture.halvings(index)),
                millionths(shares[index]),
            ));
        }
        Some(Self { trained, length: inputs.length, weights: mix.weights_digest(), inputs: saved })
    }

    /// Completes `resumption`, which has the state's own position, for a loader of `plan`.
    pub fn resume(
        &self,
        plan: &Plan,
        inputs: &MixedInputs,
        mut resumption: Resumption,
    ) -> Result<Resumption> {
        let mix = Mix::new(plan, inputs).ok_or_else(|| misfit("it is that of a mix"))?;
        let is_changed = self.weights != mix.weights_digest() || self.length != inputs.length;
        if is_changed && !resumption.received.is_empty() {
            return Err(misfit("it has batches out of order, so its mixture cannot change"));
        }
        if is_changed && plan.sequence().rounds.is_none() {
            // An epoch that was over stays over, and so does one that is now too short.
            let position = &mut resumption.cursor.position;
            if let Some(len) = mix.round_len(inputs.length) {
                let was_over =
                    mix.round_len(self.length).is_some_and(|old| *position >= old.max(1));
                *position = if was_over { len } else { len.min(*position) };
            }
        }
        let (pool_start, pool_end) = mix.trained_at(resumption.cursor);
        // A changed pool has to begin after all that the old one may have given.
        let natural = if is_changed { pool_start } else { pool_end };
        let trained = self.trained % ENDLESS;
        let mut resumed =
            Resumed { trained: trained as i64 - natural as i64, ..Resumed::default() };

        let (given, shares) = (mix.mixture.given_before(trained), mix.mixture.shares_at(trained));
        let mut dropped: std::collections::BTreeMap<_, _> =
            self.inputs.iter().map(|saved| (&saved.0, saved)).collect();
        let (mut added, mut reweighted) = (Vec::new(), Vec::new());
        for (index, &name) in mix.names.iter().enumerate() {
            let mut cursor = 0;
            match dropped.remove(&short_name(name)) {
                None => added.push(name),
                Some(SavedInput(_, digest, ..))
                    if *digest != short_digest(&inputs.digests[index]) =>
                {
                    return Err(misfit(format_args!(
                        "input {name:?} has other data, another order or another tokenizer than it had; \
                         restore that, or give the input a new name to begin it afresh"
                    )));
                }
                Some(&SavedInput(_, _, saved_cursor, halvings, share)) => {
                    cursor = saved_cursor;
                    if halvings != mix.mixture.halvings(index) && (cursor != 0 || !is_changed) {
                        resumed.halvings.insert(name.to_owned(), halvings);
                        let shortfall = halvings.saturating_sub(mix.mixture.halvings(index));
                        if shortfall >= NOTABLE_HALVINGS {
                            reweighted.push(format!(
                                "{name:?} keeps the shuffle window of its earlier share, 1/{} of the \
                                 usual, unless it begins afresh under a new name",
                                1_u64 << shortfall.min(63)
                            ));
                        }
                    }
                    if share != millionths(shares[index]) {
                        let [old, new] =
                            [share, millionths(shares[index])].map(|own| f64::from(own) / 1e4);
                        reweighted.push(format!("{name:?} goes from {old}% to {new}%"));
                    }
                }
            }
            if cursor != given[index] as i64 {
                resumed.cursors.insert(name.to_owned(), cursor.saturating_sub(given[index] as i64));
            }
        }
        if added.len() == mix.names.len() {
            let names: Vec<_> = dropped.into_keys().collect();
            return Err(misfit(format_args!(
                "none of its inputs, {}, is in this mix",
                list_quoted(&names)
            )));
        }
        if is_changed {
            let dropped: Vec<_> = dropped.into_keys().collect();
            let has_gap = pool_start != pool_end;
            resumption.changes =
                self.describe_changes(inputs.length, &added, &dropped, reweighted, has_gap);
        }
        Ok(Resumption { resumed: Some(resumed), ..resumption })
    }

    fn describe_changes(
        &self,
        length: u64,
        added: &[&str],
        dropped: &[&String],
        mut changes: Vec<String>,
        has_gap: bool,
    ) -> Vec<String> {
        if changes.len() > MAX_LOGGED {
            let more = changes.split_off(MAX_LOGGED).len();
            changes.push(format!("{more} more shares change"));
        }
        if !added.is_empty() {
            changes.push(format!("added {}", list_quoted(added)));
        }
        if !dropped.is_empty() {
            changes.push(format!("dropped {}", list_quoted(dropped)));
        }
        if length != self.length {
            let text =
                |len: u64| if len == ENDLESS { "endless".to_owned() } else { len.to_string() };
            changes.push(format!("its length goes from {} to {}", text(self.length), text(length)));
        }
        if changes.is_empty() {
            changes.push("its schedule or the order of its inputs is another".to_owned());
        }
        if has_gap {
            changes.push(
                "bucket is within a pool, so a pool's worth of records waits for the next pass"
                    .to_owned(),
            );
        }
        changes
    }
}

fn millionths(share: f64) -> u32 {
    (share * 1e6).round() as u32
}

fn short_digest(digest: &str) -> String {
    digest.chars().take(DIGEST_CHARS).collect()
}

/// The name, or if that is long as JSON, its start and a hash.
fn short_name(name: &str) -> String {
    let json_bytes = |c: char| {
        if matches!(c, ' '..='~') && c != '"' && c != '\\' { 1 } else { 6 * c.len_utf16() }
    };
    if name.chars().map(json_bytes).sum::<usize>() <= MAX_NAME_BYTES {
        return name.to_owned();
    }
    let mut bytes = DIGEST_CHARS + 1;
    let fits = |&c: &char| {
        bytes += json_bytes(c);
        bytes <= MAX_NAME_BYTES
    };
    format!(
        "{}~{}",
        name.chars().take_while(fits).collect::<String>(),
        short_digest(&digest(&name))
    )
}
