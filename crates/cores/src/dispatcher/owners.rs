//! Which worker owns which window or imposed block of one job.
//!
//! A unit gets its owner when a worker first asks, and keeps it while that worker serves, so a worker
//! that joins makes nobody unpack anything again. Any worker can read any unit, so forgetting an
//! owner or disagreeing about one costs only time.

use std::collections::{BTreeMap, VecDeque};

use forebay_plan::{Error, JobId, Result, Unit};
use forebay_proto::v1;

use super::{DispatcherCore, request::MAX_LOCATE};

const MAX_UNITS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct OwnerTable {
    /// Each unit's owner, and then the stand-ins for workers that avoid those before.
    owners: BTreeMap<Unit, Vec<u64>>,
    oldest_first: VecDeque<Unit>,
    /// The worker that was last given a unit in turn.
    last_in_turn: u64,
}

impl OwnerTable {
    fn owners_of(&mut self, unit: Unit) -> &mut Vec<u64> {
        if !self.owners.contains_key(&unit) {
            if self.oldest_first.len() >= MAX_UNITS
                && let Some(oldest) = self.oldest_first.pop_front()
            {
                self.owners.remove(&oldest);
            }
            self.oldest_first.push_back(unit);
        }
        self.owners.entry(unit).or_default()
    }
}

impl DispatcherCore {
    /// A worker asks who should read a unit.
    pub fn handle_find_owner(
        &mut self,
        request: &v1::FindOwnerRequest,
    ) -> Result<v1::FindOwnerResponse> {
        let unit = Unit::try_from(request.unit.unwrap_or_default())?;
        if request.avoid.len() > MAX_LOCATE {
            return Err(Error::pipeline(format!("a worker may avoid {MAX_LOCATE} others")));
        }
        let Some(active) = self.jobs.get_mut(&JobId::from(request.job_id.as_str())) else {
            return Err(Error::unavailable("the dispatcher has no such job"));
        };
        let (fleet, job) = (&self.fleet, &active.job);
        let set_aside = active.leases.describe_fleet(1, 1).set_aside;
        let is_usable = |id: &u64| {
            let is_able = |worker: &v1::Register| worker.serves_peers && job.code.is_met_by(worker);
            fleet.is_serving(*id)
                && fleet.registration(*id).is_some_and(is_able)
                && !request.avoid.contains(id)
        };
        let known = active.owners.owners_of(unit);
        known.retain(|&id| fleet.is_serving(id));
        let mut owner = known.iter().copied().find(is_usable);
        if owner.is_none() {
            let is_usable = |id: &u64| is_usable(id) && !set_aside.contains(id);
            // Records need not travel if a window's batches are made where it is read.
            if let Unit::Window(_, span) = unit
                && job.plan.has_positions_of_input()
            {
                active.leases.update_for_fleet(fleet, job);
                owner = active.leases.maker_of(span, fleet).filter(is_usable);
            }
            if owner.is_none() {
                let last = active.owners.last_in_turn;
                let later = fleet.workers.range(last..).filter(|(id, _)| **id != last);
                owner = later.chain(&fleet.workers).map(|(&id, _)| id).find(is_usable);
                active.owners.last_in_turn = owner.unwrap_or(last);
            }
            active.owners.owners_of(unit).extend(owner);
        }
        Ok(match owner.and_then(|id| fleet.registration(id)) {
            Some(worker) => v1::FindOwnerResponse {
                worker_id: worker.worker_id,
                address: worker.address.clone(),
            },
            None => v1::FindOwnerResponse::default(),
        })
    }
}
