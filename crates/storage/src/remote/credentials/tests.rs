//! Renewal, with hours that pass at once.

use std::sync::atomic::AtomicU32;

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

/// Gives numbered keys that last an hour.
#[derive(Default)]
struct Counting {
    calls: AtomicU32,
    is_down: AtomicBool,
}

#[async_trait]
impl Issuer for Arc<Counting> {
    async fn issue(&self) -> reqsign_core::Result<Key> {
        let number = self.calls.fetch_add(1, Relaxed) + 1;
        tokio::task::yield_now().await;
        if self.is_down.load(Relaxed) {
            return Err(reqsign_core::Error::unexpected("it is down"));
        }
        let expires = Some(Timestamp::now() + 60 * MINUTE);
        Ok(Key { secret: number.to_string(), expires, ..Key::default() })
    }

    fn remedy(&self) -> &str {
        "wait"
    }
}

fn renewer() -> (Arc<Counting>, Renewer) {
    let issuer = Arc::<Counting>::default();
    (issuer.clone(), Renewer::new(&Arc::default(), issuer))
}

/// Lets a renewal that is under way finish, and then makes it seem as if `time` had passed.
async fn pass(renewer: &Renewer, time: Duration) {
    let _turn = renewer.cache.turn.lock().await;
    let State { held, rests_until, .. } = &mut *renewer.cache.state.lock();
    let held = held.as_mut().unwrap();
    for instant in [&mut held.renew_at, &mut held.expires_at, rests_until.as_mut().unwrap()] {
        *instant -= time;
    }
}

#[tokio::test]
async fn requests_share_a_key_and_never_wait_for_the_next() {
    let (issuer, renewer) = renewer();
    futures::future::join_all((0..64).map(|_| renewer.key())).await;
    for (minutes, expected) in [(40, "1"), (6, "1"), (1, "2")] {
        pass(&renewer, minutes * MINUTE).await;
        assert_eq!(renewer.key().await.unwrap().secret, expected);
    }
    assert_eq!(issuer.calls.load(Relaxed), 2);
}

#[tokio::test]
async fn a_key_serves_until_it_expires_while_its_issuer_is_backed_away_from() {
    let (issuer, renewer) = renewer();
    renewer.key().await.unwrap();
    issuer.is_down.store(true, Relaxed);
    pass(&renewer, 46 * MINUTE).await;
    // As after a denial.
    renewer.renew().await;
    for _ in 0..600 {
        assert_eq!(renewer.key().await.unwrap().secret, "1");
        pass(&renewer, Duration::from_secs(1)).await;
    }
    assert!((50..150).contains(&issuer.calls.load(Relaxed)));

    pass(&renewer, 5 * MINUTE).await;
    let failure = renewer.key().await.err().unwrap();
    assert_eq!(failure.to_string(), "cannot get credentials: it is down; wait");
    issuer.is_down.store(false, Relaxed);
    pass(&renewer, MAX_PAUSE).await;
    assert!(renewer.key().await.is_ok());
}
