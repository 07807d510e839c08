//! Connections, with the same tuned settings at both ends.

use std::{future::Future, time::Duration};

use forebay_plan::{Error, Result};
use tokio::net::TcpListener;
use tonic::{
    service::Routes,
    transport::{Endpoint, Server, server::TcpIncoming},
};

pub use tonic::transport::Channel;

/// Credits bound what is in flight, so HTTP/2's own windows only have to stay out of the way.
const RECEIVE_WINDOW: u32 = 32 << 20;
/// Room for a whole chunk in one frame. With the default of 16 KiB, framing doubles the CPU cost.
const MAX_FRAME: u32 = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Servers use these to notice a peer whose machine has vanished.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);

/// Checks an address such as `host:5050`.
pub fn endpoint(address: &str) -> Result<Endpoint> {
    let authority = address.trim().trim_start_matches("http://").trim_start_matches("grpc://");
    let endpoint = Endpoint::from_shared(format!("http://{authority}")).ok();
    let endpoint = endpoint.filter(|to| to.uri().port().is_some() && to.uri().path() == "/");
    let endpoint = endpoint.ok_or_else(|| {
        Error::pipeline(format!("{address:?} is not an address; write it as host:port"))
    })?;
    Ok(endpoint
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_nodelay(true)
        .max_frame_size(MAX_FRAME)
        .initial_stream_window_size(RECEIVE_WINDOW)
        .initial_connection_window_size(RECEIVE_WINDOW))
}

/// A new connection. Callers that lose it make another, so that a half-open one is never reused.
pub async fn connect(address: &str) -> Result<Channel> {
    endpoint(address)?.connect().await.map_err(|error| broken(&error))
}

/// Binds a server's address.
pub async fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| {
        Error::unavailable(format!("cannot listen on {address}: {error}; choose another --listen"))
    })
}

/// Serves `routes` until `stop` resolves and the open calls have ended.
pub async fn serve(
    listener: TcpListener,
    routes: Routes,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(KEEPALIVE_TIMEOUT))
        .add_routes(routes)
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), stop)
        .await
        .map_err(|error| broken(&error))
}

/// Describes a failed connection by its root cause, as the outer layers say only "transport error".
pub(crate) fn broken(mut error: &(dyn std::error::Error + 'static)) -> Error {
    while let Some(source) = error.source() {
        error = source;
    }
    Error::unavailable(error.to_string().to_lowercase())
}
