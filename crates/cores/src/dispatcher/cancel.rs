//! The readers that wait for a job to open, and ending a run wherever it is.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use forebay_plan::{Error, ErrorKind, Result};
use forebay_proto::v1;

use super::{ConnectionId, DispatcherCore, runs::FailedRun};

/// A shorter start of a job's id could be a slip.
const MIN_ID_BYTES: usize = 8;
const MAX_REASON_BYTES: usize = 500;

pub(super) struct WaitingReader {
    status: v1::OpeningStatus,
    cancellation: Option<Error>,
}

impl DispatcherCore {
    /// A reader still waits for its job, as `status` describes. An error ends its call.
    pub fn handle_waiting(
        &mut self,
        connection: ConnectionId,
        status: v1::OpeningStatus,
    ) -> Result<()> {
        let earlier =
            self.waiting_readers.insert(connection, WaitingReader { status, cancellation: None });
        earlier.and_then(|reader| reader.cancellation).map_or(Ok(()), Err)
    }

    /// It waits no more. An error ends its call.
    pub fn handle_waited(&mut self, connection: ConnectionId) -> Result<()> {
        self.waiting_readers
            .remove(&connection)
            .and_then(|reader| reader.cancellation)
            .map_or(Ok(()), Err)
    }

    /// The waiting readers, with those of one run and source as one.
    pub(super) fn opening_statuses(&self) -> Vec<v1::OpeningStatus> {
        let mut by_run = BTreeMap::new();
        for WaitingReader { status, .. } in self.waiting_readers.values() {
            let key = (&status.team, &status.run, &status.source);
            by_run.entry(key).or_insert_with(|| status.clone()).readers += 1;
        }
        by_run.into_values().collect()
    }

    /// Ends a run, and returns how many readers it had. With a `team`, no other team's runs exist.
    pub fn handle_cancel(&mut self, now: Instant, request: &v1::CancelRequest) -> Result<u32> {
        let v1::CancelRequest { run, reason, team } = request;
        let is_named = |name: &str| !name.is_empty() && name == run;
        let is_job = |id: String| run.len() >= MIN_ID_BYTES && id.starts_with(run);
        let mut teams = BTreeSet::new();
        for (id, active) in &self.jobs {
            if is_job(id.to_string())
                || active.readers.values().any(|reader| is_named(&reader.run.name))
            {
                teams.insert(active.job.team());
            }
        }
        let waiting = self.waiting_readers.values().map(|reader| &reader.status);
        teams.extend(waiting.filter(|status| is_named(&status.run)).map(|status| &*status.team));
        let team = only_team(teams, team.as_deref(), run)?;

        let reason = match &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)] {
            "" => "no reason was given",
            reason => reason,
        };
        let error = Error::new(ErrorKind::Cancelled, format!("the run was cancelled: {reason}"));
        let mut readers = 0;
        for (id, active) in self.jobs.iter_mut().filter(|(_, active)| active.job.team() == team) {
            let is_whole_job = is_job(id.to_string());
            for reader in
                active.readers.values().filter(|own| is_whole_job || is_named(&own.run.name))
            {
                active
                    .failed_runs
                    .insert(reader.run.clone(), FailedRun { error: error.clone(), last_read: now });
                readers += 1;
            }
        }
        for reader in self.waiting_readers.values_mut() {
            if reader.status.team == team && is_named(&reader.status.run) {
                reader.cancellation = Some(error.clone());
                readers += 1;
            }
        }
        tracing::info!(run, team, reason, "run cancelled");
        self.history.record_team_error(&team, "run cancelled", &format!("{run}: {reason}"));
        Ok(readers)
    }
}

fn only_team(mut teams: BTreeSet<&str>, wanted: Option<&str>, run: &str) -> Result<String> {
    teams.retain(|team| wanted.is_none_or(|wanted| wanted == *team));
    match Vec::from_iter(teams)[..] {
        [] => Err(Error::pipeline(format!(
            "there is no run {run:?}; `forebay status` lists the runs and the jobs"
        ))),
        [team] => Ok(team.to_owned()),
        ref teams => Err(Error::pipeline(format!(
            "the teams {teams:?} each have a run {run:?}; pass --team"
        ))),
    }
}
