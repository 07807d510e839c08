//! Who may call a server, and who a caller is.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority};
use tokio::sync::watch;

use crate::{
    access::{Credentials, token_digest},
    v1,
};

/// Files are read again this often, and sooner for a token that is not known.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const MIN_RELOAD_INTERVAL: Duration = Duration::from_millis(100);
/// How long such a token's call waits, in case the token is only new.
const NEW_TOKEN_WAIT: Duration = Duration::from_millis(300);

/// Who may call a server. Clones share the tokens and the teams, which change while it runs.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// The service's own tokens, its certificate and its authorities.
    pub credentials: Credentials,
    /// Whether callers need a certificate from those authorities.
    pub client_certs: bool,
    /// Whether to serve other machines even though anyone may call.
    pub insecure: bool,
    /// The teams, whose tokens it accepts too.
    pub teams: watch::Sender<Arc<[v1::Team]>>,
    unknown_tokens: watch::Sender<()>,
}

/// Who has made a call. The gate puts it among the request's extensions.
#[derive(Clone, Debug, Default)]
pub struct Principal {
    /// `None` for the service's own token, and where none is needed.
    pub team: Option<String>,
    /// That of the call's token, if one is needed.
    pub token_digest: String,
}

/// Paces the reading of files that say who may call.
pub struct ReloadTimer(watch::Receiver<()>);

impl ReloadTimer {
    /// Waits until they should be read again.
    pub async fn tick(&mut self) {
        tokio::time::sleep(MIN_RELOAD_INTERVAL).await;
        let _ = tokio::time::timeout(RELOAD_INTERVAL, self.0.changed()).await;
    }
}

impl Access {
    /// With no teams yet.
    pub fn new(credentials: Credentials, client_certs: bool, insecure: bool) -> Self {
        Self { credentials, client_certs, insecure, ..Self::default() }
    }

    /// A timer for whoever reads the tokens or the teams.
    pub fn reload_timer(&self) -> ReloadTimer {
        ReloadTimer(self.unknown_tokens.subscribe())
    }

    /// Whether a caller's token is not the first in its file, or is there no more.
    pub fn is_old(&self, caller: &Principal) -> bool {
        let Some(name) = &caller.team else {
            return caller.token_digest != self.credentials.token_digest();
        };
        let teams = self.teams.borrow();
        let team = teams.iter().find(|team| team.name == *name);
        team.and_then(|team| team.token_digests.first()) != Some(&caller.token_digest)
    }

    pub(crate) fn identify(&self, header: Option<&HeaderValue>) -> Option<Principal> {
        if !self.credentials.has_token() {
            return Some(Principal::default());
        }
        let token_digest = token_digest(header?);
        if self.credentials.accepts(header?) {
            return Some(Principal { team: None, token_digest });
        }
        let teams = self.teams.borrow();
        let team = teams.iter().find(|team| team.token_digests.contains(&token_digest))?;
        Some(Principal { team: Some(team.name.clone()), token_digest })
    }

    /// Gives a token that is not known the time to be read, or to come from the dispatcher.
    pub(crate) async fn wait_for_new_tokens(&self) {
        self.unknown_tokens.send_replace(());
        tokio::time::sleep(NEW_TOKEN_WAIT).await;
    }

    /// Who asks for the status in a plain HTTP request, or why they may not. That port must be no easier
    /// way in than the gRPC one.
    pub fn page_caller(
        &self,
        peer: IpAddr,
        headers: &HeaderMap,
    ) -> Result<Principal, (StatusCode, &'static str)> {
        let forbid = |reason| Err((StatusCode::FORBIDDEN, reason));
        let is_local = peer.to_canonical().is_loopback();
        if self.client_certs {
            return forbid(
                "the service needs a client certificate, which this page cannot show; use forebay status",
            );
        }
        if self.credentials.has_certificate() && !is_local {
            return forbid(
                "the service needs TLS, which this page lacks; forward its port to localhost",
            );
        }
        if self.credentials.has_token() {
            let header = headers.get(header::AUTHORIZATION);
            let reason = header.map_or("the service needs its token", |_| "the token is wrong");
            return self.identify(header).ok_or((StatusCode::UNAUTHORIZED, reason));
        }
        if self.insecure || (is_local && host_is_localhost_or_ip(headers)) {
            return Ok(Principal::default());
        }
        forbid(
            "with no token this page is only for localhost; open it there, or give the service a token",
        )
    }
}

/// A web site can point its own name at 127.0.0.1, and so read through a visitor's browser.
fn host_is_localhost_or_ip(headers: &HeaderMap) -> bool {
    let named =
        headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    named.is_some_and(|named| {
        let host = named.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::Sources;

    #[test]
    fn the_page_is_no_easier_way_in() {
        let (near, far) = ("::ffff:127.0.0.1", "192.0.2.1");
        let code = |access: &Access, peer: &str, host: &str, token: &str| {
            let headers = [(header::HOST, host), (header::AUTHORIZATION, token)];
            let headers = headers.into_iter().map(|(name, text)| (name, text.parse().unwrap()));
            let refusal = access.page_caller(peer.parse().unwrap(), &headers.collect());
            refusal.map_or_else(|(code, _)| code.as_u16(), |_| 200)
        };
        let open = Access::default();
        assert_eq!(code(&open, near, "localhost:9464", ""), 200);
        assert_eq!(code(&open, near, "[::1]:9464", ""), 200);
        assert_eq!(code(&open, near, "localhost.example:9464", ""), 403);
        assert_eq!(code(&open, far, "localhost:9464", ""), 403);
        assert_eq!(code(&Access { insecure: true, ..open }, far, "head", ""), 200);

        let sources = Sources { token: Some("right".to_owned().into()), ..Sources::default() };
        let token = Access::new(sources.load().unwrap(), false, true);
        assert_eq!(code(&token, far, "head", "Bearer right"), 200);
        assert_eq!(code(&token, near, "localhost", "Bearer wrong"), 401);
        let certified = Access { client_certs: true, ..token };
        assert_eq!(code(&certified, near, "localhost", "Bearer right"), 403);
    }
}
