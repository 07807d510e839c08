//! What the dispatcher keeps about who calls it: their tokens, and what a team may fetch.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak},
};

use forebay_cores::dispatcher::{ConnectionId, PlannedJob};
use forebay_plan::{JobId, Result};
use forebay_proto::server::{Access, Principal};
use parking_lot::Mutex;

use crate::run_blocking;

/// The readers and workers that have a call open, each with its latest token.
#[derive(Default)]
pub(crate) struct Clients(Mutex<BTreeMap<ConnectionId, Principal>>);

/// Takes a client off the list when it is dropped.
pub(crate) struct Client<'a>(&'a Clients, ConnectionId);

impl Clients {
    pub fn add(&self, connection: ConnectionId, principal: Principal) -> Client<'_> {
        self.0.lock().insert(connection, principal);
        Client(self, connection)
    }

    /// How many have an old token, by team. The service's own token has no name.
    pub fn with_old_tokens(&self, access: &Access) -> BTreeMap<String, u32> {
        let mut counts: BTreeMap<_, _> =
            access.teams.borrow().iter().map(|team| (team.name.clone(), 0)).collect();
        counts.insert(String::new(), 0);
        let mut by_token = BTreeMap::<_, u32>::new();
        for Principal { team, token_digest } in self.0.lock().values() {
            *by_token.entry((team.clone(), token_digest.clone())).or_default() += 1;
        }
        for ((team, token_digest), clients) in by_token {
            let principal = Principal { team, token_digest };
            if access.credentials.has_token() && access.is_old(&principal) {
                *counts.entry(principal.team.unwrap_or_default()).or_default() += clients;
            }
        }
        counts
    }
}

impl Client<'_> {
    /// Takes the client's word for the token that it has now. That grants nothing.
    pub fn note_token(&self, mut digest: String) {
        digest.truncate(digest.floor_char_boundary(64));
        if !digest.is_empty() {
            self.0.0.lock().entry(self.1).and_modify(|client| client.token_digest = digest);
        }
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

type Keys = Arc<HashSet<String>>;

/// The keys of the jobs whose trainers make batches themselves, and so ask for indexes.
#[derive(Default)]
pub(crate) struct IndexKeys(Mutex<HashMap<JobId, (Weak<PlannedJob>, Keys)>>);

impl IndexKeys {
    pub async fn of(&self, job: Arc<PlannedJob>) -> Result<Keys> {
        if let Some((_, keys)) = self.0.lock().get(&job.id) {
            return Ok(Arc::clone(keys));
        }
        let (id, weak) = (job.id.clone(), Arc::downgrade(&job));
        let keys = Arc::new(run_blocking(move || Ok(forebay_open::stored_keys(&job.plan))).await?);
        let mut by_job = self.0.lock();
        by_job.retain(|_, (job, _)| job.strong_count() > 0);
        by_job.insert(id, (weak, Arc::clone(&keys)));
        Ok(keys)
    }
}
