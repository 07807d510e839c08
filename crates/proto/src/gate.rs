//! The layer that every call passes before it reaches a service.

use std::{
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, future::BoxFuture};
use http::{header, request::Parts};
use tonic::{
    Status,
    body::Body,
    transport::server::{TcpConnectInfo, TlsConnectInfo},
};
use tower::Service;

use crate::policy::{Access, Principal};

/// Open, like `/healthz`, because Kubernetes' gRPC probes cannot send a token.
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
/// What a team's token may call, besides health and reflection. Each looks at the team itself.
const TEAM_METHODS: [&str; 6] = [
    "/forebay.v1.DispatcherService/Read",
    "/forebay.v1.DispatcherService/GetJob",
    "/forebay.v1.DispatcherService/GetIndex",
    "/forebay.v1.DispatcherService/GetStatus",
    "/forebay.v1.DispatcherService/Cancel",
    "/forebay.v1.WorkerService/Fetch",
];

/// Hears of calls, for the logs and the metrics.
#[derive(Clone, Copy)]
pub struct Auditor {
    /// Gets the caller's address and the reason.
    pub refused: fn(Option<SocketAddr>, &str),
    /// For a call that is let in with a token that is being replaced.
    pub old_token: fn(),
}

/// Refuses a call before any of its body is read.
#[derive(Clone)]
pub(crate) struct Gate<S> {
    pub access: Arc<Access>,
    pub auditor: Auditor,
    pub inner: S,
}

async fn admit(access: &Access, request: &Parts) -> Result<Principal, Status> {
    let refuse = |reason| Err(Status::unauthenticated(reason));
    let tls = request.extensions.get::<TlsConnectInfo<TcpConnectInfo>>();
    if access.credentials.has_certificate() && tls.is_none() {
        return refuse("the service needs TLS; pass tls_ca, or set FOREBAY_TLS_CA");
    }
    if access.client_certs && tls.and_then(TlsConnectInfo::peer_certs).is_none() {
        return refuse(
            "the service needs a client certificate; set FOREBAY_TLS_CERT and FOREBAY_TLS_KEY",
        );
    }
    let token = request.headers.get(header::AUTHORIZATION);
    if token.is_some() && access.identify(token).is_none() {
        access.wait_for_new_tokens().await;
    }
    let path = request.uri.path();
    match access.identify(token) {
        None if token.is_none() => {
            refuse("the service needs a token; pass token, or set FOREBAY_TOKEN")
        }
        None => refuse("the token is wrong; use the one that the service was started with"),
        Some(Principal { team: Some(_), .. })
            if !(TEAM_METHODS.contains(&path) || path.starts_with("/grpc.")) =>
        {
            Err(Status::permission_denied(
                "a team's token is only for trainers; give workers the service's own",
            ))
        }
        Some(principal) => Ok(principal),
    }
}

fn peer_address(request: &Parts) -> Option<SocketAddr> {
    let tls = request.extensions.get::<TlsConnectInfo<TcpConnectInfo>>();
    tls.map(TlsConnectInfo::get_ref).or(request.extensions.get())?.remote_addr()
}

impl<S> Service<http::Request<Body>> for Gate<S>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let Self { access, auditor, inner } = self.clone();
        let (mut head, body) = request.into_parts();
        async move {
            if head.uri.path() != HEALTH_CHECK {
                match admit(&access, &head).await {
                    Ok(principal) => {
                        if access.is_old(&principal) {
                            (auditor.old_token)();
                        }
                        head.extensions.insert(principal);
                    }
                    Err(refusal) => {
                        (auditor.refused)(peer_address(&head), refusal.message());
                        return Ok(refusal.into_http());
                    }
                }
            }
            tower::ServiceExt::oneshot(inner, http::Request::from_parts(head, body)).await
        }
        .boxed()
    }
}
