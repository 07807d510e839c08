//! A caller's end of its connections.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use forebay_plan::{Error, ErrorKind, Result};
use futures::{
    TryFutureExt,
    future::{BoxFuture, MapOk},
};
use http::{HeaderMap, HeaderValue, header};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use tokio::net::TcpStream;
use tonic::{
    Status,
    body::Body,
    transport::{Endpoint, channel::ResponseFuture},
};
use tower::{Service, ServiceExt};

use crate::{
    access::Credentials,
    failures::{broken, root_cause},
    socket::{MAX_FRAME, Watermark, YieldingStream},
};

/// Credits bound what is in flight, so HTTP/2's own windows only have to stay out of the way.
const RECEIVE_WINDOW: u32 = 32 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection that adds the caller's token and trace context to every call.
#[derive(Clone)]
pub struct Channel {
    inner: tonic::transport::Channel,
    credentials: Credentials,
    headers: HeaderMap,
    pub(crate) watermark: Arc<OnceLock<Watermark>>,
}

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = tonic::transport::Error;
    type Future = MapOk<ResponseFuture, fn(Self::Response) -> Self::Response>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        request.headers_mut().extend(self.headers.clone());
        if let Some(token) = self.credentials.authorization() {
            request.headers_mut().insert(header::AUTHORIZATION, token);
        }
        self.inner.call(request).map_ok(replace_error_page)
    }
}

/// A proxy's own page, whatever its status, only means that the server is out of reach for now.
fn replace_error_page(response: http::Response<Body>) -> http::Response<Body> {
    let kind = response.headers().get(header::CONTENT_TYPE);
    let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    if is_grpc && response.status().is_success() {
        return response;
    }
    let status = response.status();
    Status::unavailable(format!(
        "a proxy or a web server answered in its place, with HTTP {status}"
    ))
    .into_http()
}

/// Checks an address such as `host:5050`.
pub fn endpoint(address: &str) -> Result<Endpoint> {
    endpoint_for("http", address)
}

fn endpoint_for(scheme: &str, address: &str) -> Result<Endpoint> {
    if address.contains('@') {
        return Err(Error::pipeline("an address holds no password; write it as host:port"));
    }
    let authority = address.trim().trim_start_matches("http://").trim_start_matches("grpc://");
    let endpoint = Endpoint::from_shared(format!("{scheme}://{authority}")).ok();
    let endpoint = endpoint.filter(|to| to.uri().port().is_some() && to.uri().path() == "/");
    let endpoint = endpoint.ok_or_else(|| {
        Error::pipeline(format!("{address:?} is not an address; write it as host:port"))
    })?;
    Ok(endpoint
        .connect_timeout(CONNECT_TIMEOUT)
        .max_frame_size(MAX_FRAME)
        .initial_stream_window_size(RECEIVE_WINDOW)
        .initial_connection_window_size(RECEIVE_WINDOW))
}

/// A new connection. Callers that lose it make another, so that a half-open one is never reused.
pub async fn connect(address: &str, credentials: &Credentials) -> Result<Channel> {
    connect_as(address, &host(address)?, credentials).await
}

/// A new connection to a worker. Its certificate may be for its own name or for its dispatcher's,
/// since workers' addresses are seldom known when a certificate is issued.
pub async fn connect_worker(
    address: &str,
    dispatcher: &str,
    credentials: &Credentials,
) -> Result<Channel> {
    let mut names = [host(address)?, host(dispatcher)?];
    if names[0].parse::<IpAddr>().is_ok() {
        names.reverse();
    }
    match connect_as(address, &names[0], credentials).await {
        Err(error) if error.kind() == ErrorKind::Access && names[0] != names[1] => {
            connect_as(address, &names[1], credentials)
                .await
                .map_err(|second| if second.kind() == ErrorKind::Access { error } else { second })
        }
        result => result,
    }
}

/// An address's host, with no brackets around an IPv6 one.
pub fn host(address: &str) -> Result<String> {
    Ok(endpoint(address)?.uri().host().unwrap_or_default().trim_matches(['[', ']']).into())
}

fn connect_as<'a>(
    address: &'a str,
    name: &'a str,
    credentials: &'a Credentials,
) -> BoxFuture<'a, Result<Channel>> {
    Box::pin(async move {
        credentials.reload();
        let endpoint = match credentials.tls().client_config() {
            None => endpoint(address)?,
            Some(tls) => endpoint_for("https", address)?
                .tls_config(tls.domain_name(name).timeout(CONNECT_TIMEOUT))
                .map_err(|error| {
                    Error::access(format!(
                        "cannot use the TLS files for {name}: {}",
                        root_cause(&error)
                    ))
                    .caused_by(error)
                })?,
        };
        let (mut tcp, watermark) = (HttpConnector::new(), Arc::new(OnceLock::new()));
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let slot = Arc::downgrade(&watermark);
        let tcp = tcp.map_response(move |stream: TokioIo<TcpStream>| {
            if let (Some(slot), Ok(watermark)) = (slot.upgrade(), Watermark::new(stream.inner())) {
                let _ = slot.set(watermark);
            }
            TokioIo::new(YieldingStream::new(stream.into_inner()))
        });
        let inner = endpoint.connect_with_connector(tcp).await.map_err(|error| {
            match broken(&error).caused_by(error) {
                error if error.kind() == ErrorKind::Access => error.context(address),
                error => error,
            }
        })?;
        let mut headers = HeaderMap::new();
        // OpenTelemetry's way for a launcher to hand its trace to a process.
        let parent = std::env::var("TRACEPARENT").ok().filter(|parent| parent.len() < 256);
        if let Some(parent) = parent.and_then(|parent| HeaderValue::try_from(parent).ok()) {
            headers.insert("traceparent", parent);
        }
        Ok(Channel { inner, credentials: credentials.clone(), headers, watermark })
    })
}
