//! Keys that expire, and their renewal.
//!
//! An [`Issuer`] gets a key, mostly through reqsign. A bucket's [`KeyCache`] holds the latest one.
//! A [`Renewer`] joins the two: it asks for the next key well ahead, in the background, and goes on
//! with the old one while that fails. The issuer's requests run in a task of their own, so their
//! answers are never taken for the bucket's.

pub(super) mod aws;
pub(super) mod aws_profile;
mod context;
mod crypto;
pub(super) mod google;
mod no_key;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use object_store::CredentialProvider;
use parking_lot::Mutex;
use reqsign_core::time::Timestamp;

pub(super) use self::{context::issuer_connector, no_key::NoKey};
use super::{connector::observe, tries::jittered};

/// A key is renewed this long before it expires, or halfway through a shorter life.
const RENEWAL_LEAD: Duration = Duration::from_secs(15 * 60);
/// The least time between two keys, however often the store denies them.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// A key that arrives expired is still tried for this long, since our clock may be wrong.
const MIN_LIFE: Duration = Duration::from_secs(2);
const MAX_LIFE: Duration = Duration::from_secs(365 * 86_400);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(10);
const ISSUE_TIMEOUT: Duration = Duration::from_secs(60);

/// An access key of S3, or with only a `secret`, a bearer token.
#[derive(Default)]
pub(super) struct Key {
    pub id: String,
    pub secret: String,
    pub session_token: Option<String>,
    pub expires: Option<Timestamp>,
}

/// A source of keys.
#[async_trait]
pub(super) trait Issuer: Send + Sync {
    async fn issue(&self) -> reqsign_core::Result<Key>;

    /// What to do when it fails.
    fn remedy(&self) -> &str;

    /// Whether it may ever give another key than it did.
    fn can_change(&self) -> bool {
        true
    }
}

/// A bucket's latest key.
#[derive(Default)]
pub(super) struct KeyCache {
    state: Mutex<State>,
    /// Held by the one renewal that is under way.
    turn: Arc<tokio::sync::Mutex<()>>,
    was_accepted: AtomicBool,
}

#[derive(Default)]
struct State {
    held: Option<Held>,
    /// Why the latest renewal failed, if it did.
    failure: Option<NoKey>,
    /// The pause that followed that failure.
    pause: Duration,
    rests_until: Option<Instant>,
}

struct Held {
    key: Arc<Key>,
    renew_at: Instant,
    expires_at: Instant,
}

impl KeyCache {
    pub fn has_had_key(&self) -> bool {
        self.state.lock().held.is_some()
    }

    /// Notes that the bucket has granted a request.
    pub fn note_accepted(&self) {
        self.was_accepted.store(true, Relaxed);
    }

    pub fn was_accepted(&self) -> bool {
        self.was_accepted.load(Relaxed)
    }
}

impl State {
    fn is_resting(&self) -> bool {
        self.rests_until.is_some_and(|until| Instant::now() < until)
    }

    fn unexpired(&self) -> Option<&Held> {
        self.held.as_ref().filter(|held| Instant::now() < held.expires_at)
    }

    fn note_key(&mut self, key: Key) {
        let now = Instant::now();
        let life = key.expires.map_or(MAX_LIFE, |expires| {
            let seconds = expires.as_second() - Timestamp::now().as_second();
            Duration::from_secs(seconds.try_into().unwrap_or(0)).clamp(MIN_LIFE, MAX_LIFE)
        });
        let expires_at = now + life;
        let renew_at = expires_at - RENEWAL_LEAD.min(life / 2);
        let held = Some(Held { key: Arc::new(key), renew_at, expires_at });
        *self = Self { held, rests_until: Some(now + MIN_INTERVAL), ..Self::default() };
    }

    fn note_failure(&mut self, failure: NoKey) {
        if self.failure.is_none() && self.unexpired().is_some() {
            tracing::warn!("{failure}. The key that is in use has not expired yet");
        }
        self.failure = Some(failure);
        self.pause = (2 * self.pause).clamp(FIRST_PAUSE, MAX_PAUSE);
        self.rests_until = Some(Instant::now() + jittered(self.pause));
    }
}

/// Keeps a cache filled from an issuer.
#[derive(Clone)]
pub(super) struct Renewer {
    cache: Arc<KeyCache>,
    issuer: Arc<dyn Issuer>,
}

impl Renewer {
    pub fn new(cache: &Arc<KeyCache>, issuer: impl Issuer + 'static) -> Self {
        Self { cache: cache.clone(), issuer: Arc::new(issuer) }
    }

    pub fn can_change(&self) -> bool {
        self.issuer.can_change()
    }

    /// Gives object_store the keys, as `convert` makes them.
    pub fn provider<T: fmt::Debug + Send + Sync + 'static>(
        &self,
        convert: fn(&Key) -> T,
    ) -> Arc<dyn CredentialProvider<Credential = T>> {
        Arc::new(Provider { renewer: self.clone(), convert })
    }

    /// A key that has not expired. It waits only if it has none.
    async fn key(&self) -> Result<Arc<Key>, NoKey> {
        if let Some(key) = self.key_in_hand() {
            return Ok(key);
        }
        self.renew().await;
        let state = self.cache.state.lock();
        match state.unexpired() {
            Some(held) => Ok(held.key.clone()),
            None => Err(state.failure.clone().unwrap_or_else(NoKey::unanswered)),
        }
    }

    /// Also starts a renewal, if that is due.
    fn key_in_hand(&self) -> Option<Arc<Key>> {
        let state = self.cache.state.lock();
        let held = state.unexpired()?;
        let (key, is_due) =
            (held.key.clone(), Instant::now() >= held.renew_at && !state.is_resting());
        drop(state);
        if is_due && let Ok(turn) = self.cache.turn.clone().try_lock_owned() {
            tokio::spawn(self.clone().ask_issuer(turn));
        }
        Some(key)
    }

    /// Waits for a new key, unless the issuer has only just been asked.
    pub async fn renew(&self) {
        let turn = self.cache.turn.clone().lock_owned().await;
        if !self.cache.state.lock().is_resting() {
            // As a task, it also goes on if the request that needed it is dropped.
            let _ = tokio::spawn(self.clone().ask_issuer(turn)).await;
        }
    }

    async fn ask_issuer(self, _turn: tokio::sync::OwnedMutexGuard<()>) {
        let outcome = match tokio::time::timeout(ISSUE_TIMEOUT, observe(self.issuer.issue())).await
        {
            Ok((Ok(key), _)) if key.fits_in_headers() => Ok(key),
            Ok((Ok(_), _)) => Err(NoKey::unusable(self.issuer.remedy())),
            Ok((Err(error), answer)) => Err(NoKey::new(&error, &answer, self.issuer.remedy())),
            Err(_) => Err(NoKey::unanswered()),
        };
        let mut state = self.cache.state.lock();
        match outcome {
            Ok(key) => state.note_key(key),
            Err(failure) => state.note_failure(failure),
        }
    }
}

impl Key {
    /// object_store panics on a key that does not.
    fn fits_in_headers(&self) -> bool {
        let parts = [&self.id, &self.secret].into_iter().chain(&self.session_token);
        !self.secret.is_empty() && parts.flat_map(|part| part.bytes()).all(|c| c.is_ascii_graphic())
    }
}

struct Provider<T> {
    renewer: Renewer,
    convert: fn(&Key) -> T,
}

impl<T> fmt::Debug for Provider<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Provider")
    }
}

#[async_trait]
impl<T: fmt::Debug + Send + Sync> CredentialProvider for Provider<T> {
    type Credential = T;

    async fn get_credential(&self) -> object_store::Result<Arc<T>> {
        match self.renewer.key().await {
            Ok(key) => Ok(Arc::new((self.convert)(&key))),
            Err(no_key) => {
                Err(object_store::Error::Generic { store: "credentials", source: no_key.into() })
            }
        }
    }
}

#[cfg(test)]
mod tests;
