//! The layer that every call passes before it reaches a service.

use std::{
    future::{Ready, ready},
    sync::Arc,
    task::{Context, Poll},
};

use futures::future::Either;
use tonic::{
    Status,
    body::Body,
    transport::server::{TcpConnectInfo, TlsConnectInfo},
};
use tower::Service;

use crate::access::Credentials;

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
        match request.headers().get(http::header::AUTHORIZATION) {
            _ if !self.credentials.has_token() => None,
            Some(header) if self.credentials.accepts(header) => None,
            Some(_) => Some("the token is wrong; use the one that the service was started with"),
            None => Some("the service needs a token; pass token, or set FOREBAY_TOKEN"),
        }
    }
}

/// Refuses a call before any of its body is read.
#[derive(Clone)]
pub(crate) struct Gate<S>(pub Arc<Policy>, pub S);

impl<S, B> Service<http::Request<B>> for Gate<S>
where
    S: Service<http::Request<B>, Response = http::Response<Body>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<Ready<Result<S::Response, S::Error>>, S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.1.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let Some(refusal) = self.0.refusal(&request) else {
            return Either::Right(self.1.call(request));
        };
        (self.0.refused)();
        Either::Left(ready(Ok(Status::unauthenticated(refusal).into_http())))
    }
}
