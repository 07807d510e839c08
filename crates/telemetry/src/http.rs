//! The server behind `--http`. Its own paths ask for no token, so they must show no secret.

use std::{collections::VecDeque, convert::Infallible, net::SocketAddr, time::Duration};

use axum::{
    Extension,
    http::{StatusCode, header},
    routing::get,
};
use forebay_plan::{Error, ErrorOrigin, Result};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prometheus::{TEXT_FORMAT, TextEncoder};
use tokio::{net::TcpListener, sync::watch, task::JoinHandle};
use tower::Layer;

pub use axum::Router;

use crate::Telemetry;

/// Each connection serves one request within this time, so that idle ones cannot pile up.
const CONNECTION_LIFE: Duration = Duration::from_secs(10);
/// Past this the oldest is closed. A queue would let idle ones fail a liveness probe.
const MAX_CONNECTIONS: usize = 512;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// A bound address for metrics and health checks.
pub struct Http {
    listener: TcpListener,
    address: SocketAddr,
    registry: prometheus::Registry,
}

impl Http {
    /// Binds `address`.
    pub async fn bind(address: &str, telemetry: &Telemetry) -> Result<Self> {
        let cannot = |error| {
            Error::unavailable(format!(
                "cannot listen on {address}: {error}; choose another --http"
            ))
            .with_origin(ErrorOrigin::Network)
            .caused_by(error)
        };
        let listener = TcpListener::bind(address).await.map_err(cannot)?;
        let address = listener.local_addr().map_err(cannot)?;
        Ok(Self { listener, address, registry: telemetry.registry.clone() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    async fn serve(self, ready: watch::Receiver<bool>, pages: Router) -> Infallible {
        let registry = self.registry;
        let metrics = async move || {
            // Encoding a large fleet's metrics takes milliseconds, too long to block an IO thread.
            let encode = move || TextEncoder::new().encode_to_string(&registry.gather());
            let text = tokio::task::spawn_blocking(encode).await.ok().and_then(Result::ok);
            text.map(|text| ([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
                .ok_or(StatusCode::INTERNAL_SERVER_ERROR)
        };
        let readiness = async move || match *ready.borrow() {
            true => (StatusCode::OK, "ready\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        };
        let routes = pages
            .route("/metrics", get(metrics))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness));
        let mut open = VecDeque::<JoinHandle<()>>::new();
        loop {
            let Ok((stream, peer)) = self.listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let service = Extension(peer).layer(routes.clone());
            let connection = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
            open.retain(|task| !task.is_finished());
            if open.len() >= MAX_CONNECTIONS
                && let Some(oldest) = open.pop_front()
            {
                oldest.abort();
            }
            open.push_back(tokio::spawn(async move {
                let _ = tokio::time::timeout(CONNECTION_LIFE, connection).await;
            }));
        }
    }
}

/// Serves `/metrics`, `/healthz`, `/readyz` and `pages`, if there is an address, until dropped.
/// Each request has its peer's [`SocketAddr`] as an extension.
pub async fn serve(http: Option<Http>, ready: watch::Receiver<bool>, pages: Router) -> Infallible {
    match http {
        Some(http) => http.serve(ready, pages).await,
        None => std::future::pending().await,
    }
}
