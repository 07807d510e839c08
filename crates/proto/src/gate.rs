//! The layer that every call passes before it reaches a service.

use std::{
    future::{Ready, ready},
    net::IpAddr,
    sync::Arc,
    task::{Context, Poll},
};

use futures::future::Either;
use http::{HeaderMap, StatusCode, header, uri::Authority};
use tonic::{
    Status,
    body::Body,
    transport::server::{TcpConnectInfo, TlsConnectInfo},
};
use tower::Service;

use crate::{access::Credentials, server::Access};

/// Open, like `/healthz`, because Kubernetes' gRPC probes cannot send a token.
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";

/// What a server asks of its callers.
pub(crate) struct Policy {
    pub credentials: Credentials,
    pub client_certs: bool,
    /// Told of each refusal.
    pub refused: fn(),
}

impl Policy {
    fn refusal<B>(&self, request: &http::Request<B>) -> Option<&'static str> {
        if request.uri().path() == HEALTH_CHECK {
            return None;
        }
        let tls = request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>();
        if self.credentials.has_certificate() && tls.is_none() {
            return Some("the service needs TLS; pass tls_ca, or set FOREBAY_TLS_CA");
        }
        if self.client_certs && tls.and_then(TlsConnectInfo::peer_certs).is_none() {
            return Some(
                "the service needs a client certificate; set FOREBAY_TLS_CERT and FOREBAY_TLS_KEY",
            );
        }
        match request.headers().get(header::AUTHORIZATION) {
            _ if !self.credentials.has_token() => None,
            Some(header) if self.credentials.accepts(header) => None,
            Some(_) => Some("the token is wrong; use the one that the service was started with"),
            None => Some("the service needs a token; pass token, or set FOREBAY_TOKEN"),
        }
    }
}

impl Access {
    /// Why a plain HTTP request from `peer` may not see the status. That port must be no easier
    /// way in than the gRPC one.
    pub fn page_refusal(
        &self,
        peer: IpAddr,
        headers: &HeaderMap,
    ) -> Option<(StatusCode, &'static str)> {
        let forbid = |reason| Some((StatusCode::FORBIDDEN, reason));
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
            return match headers.get(header::AUTHORIZATION) {
                Some(header) if self.credentials.accepts(header) => None,
                Some(_) => Some((StatusCode::UNAUTHORIZED, "the token is wrong")),
                None => Some((StatusCode::UNAUTHORIZED, "the service needs its token")),
            };
        }
        if self.insecure || (is_local && host_is_localhost_or_ip(headers)) {
            return None;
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

/// Refuses a call before any of its body is read.
#[derive(Clone)]
pub(crate) struct Gate<S> {
    pub policy: Arc<Policy>,
    pub inner: S,
}

impl<S, B> Service<http::Request<B>> for Gate<S>
where
    S: Service<http::Request<B>, Response = http::Response<Body>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<Ready<Result<S::Response, S::Error>>, S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let Some(refusal) = self.policy.refusal(&request) else {
            return Either::Right(self.inner.call(request));
        };
        (self.policy.refused)();
        Either::Left(ready(Ok(Status::unauthenticated(refusal).into_http())))
    }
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
            let refusal = access.page_refusal(peer.parse().unwrap(), &headers.collect());
            refusal.map_or(200, |(code, _)| code.as_u16())
        };
        let open = Access::default();
        assert_eq!(code(&open, near, "localhost:9464", ""), 200);
        assert_eq!(code(&open, near, "[::1]:9464", ""), 200);
        assert_eq!(code(&open, near, "localhost.example:9464", ""), 403);
        assert_eq!(code(&open, far, "localhost:9464", ""), 403);
        assert_eq!(code(&Access { insecure: true, ..open }, far, "head", ""), 200);

        let sources = Sources { token: Some("right".to_owned().into()), ..Sources::default() };
        let token =
            Access { credentials: sources.load().unwrap(), insecure: true, client_certs: false };
        assert_eq!(code(&token, far, "head", "Bearer right"), 200);
        assert_eq!(code(&token, near, "localhost", "Bearer wrong"), 401);
        let certified = Access { client_certs: true, ..token };
        assert_eq!(code(&certified, near, "localhost", "Bearer right"), 403);
    }
}
