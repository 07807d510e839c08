//! A server's end of its connections: who may call, health checks and reflection.

use std::{net::SocketAddr, os::fd::AsFd, sync::Arc, time::Duration};

use forebay_plan::{Error, ErrorOrigin, Result};
use futures::{FutureExt, StreamExt, channel::mpsc, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};
use tonic::{service::Routes, transport};
use tonic_health::ServingStatus;

use crate::{
    access::{Credentials, TlsFiles, with_tls},
    failures::broken,
    gate::Gate,
};
pub use crate::{
    gate::Auditor,
    policy::{Access, Principal, ReloadTimer},
};

/// The most calls that one connection may have open. Further ones wait their turn.
const MAX_STREAMS: u32 = 1024;
/// Servers use these to notice a peer whose machine has vanished.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a caller may take over its first byte, and then over a TLS handshake.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a TLS connection stays open at least, for its caller to read why it was refused.
const ALERT_GRACE: Duration = Duration::from_secs(1);
/// Accepting fails while the process is out of file descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// The first byte of a TLS connection. HTTP/2 starts with a `P`.
const TLS_HANDSHAKE: u8 = 0x16;
/// A TLS record with the fatal alert `protocol_version`.
const NO_TLS_ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 70];
const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// A bound address that is safe to serve.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    access: Access,
}

impl Server {
    /// Checks `access` against `address`, then binds.
    pub async fn bind(address: &str, access: Access) -> Result<Self> {
        let Access { credentials, client_certs, insecure, .. } = &access;
        if *client_certs && !(credentials.has_certificate() && credentials.has_authorities()) {
            return Err(Error::access(
                "--tls-client-certs needs --tls-cert, --tls-key and --tls-ca",
            ));
        }
        tls_builder(&credentials.tls(), *client_certs)?;
        let cannot = |error| {
            Error::unavailable(format!(
                "cannot listen on {address}: {error}; choose another --listen"
            ))
            .with_origin(ErrorOrigin::Network)
            .caused_by(error)
        };
        let addresses: Vec<_> = tokio::net::lookup_host(address).await.map_err(cannot)?.collect();
        let local = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
        if !(local || credentials.has_token() || *client_certs || *insecure) {
            return Err(Error::access(format!(
                "other machines can reach {address}, and anyone could read the data; set a token \
                 with --token-file or FOREBAY_TOKEN, or pass --insecure"
            )));
        }
        let listener = TcpListener::bind(&addresses[..]).await.map_err(cannot)?;
        Ok(Self { address: listener.local_addr().map_err(cannot)?, listener, access })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Who may call it.
    pub fn access(&self) -> &Access {
        &self.access
    }

    /// What it shows the servers that it calls itself.
    pub fn credentials(&self) -> &Credentials {
        &self.access.credentials
    }

    /// Serves `routes`, which hold the service called `name`, until dropped. gRPC health follows
    /// `ready`, and the files of the credentials are read again as they change.
    pub fn serve(
        self,
        name: &str,
        routes: Routes,
        mut ready: watch::Receiver<bool>,
        auditor: Auditor,
    ) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let (reporter, health) = tonic_health::server::health_reporter();
            let reflection = || {
                tonic_reflection::server::Builder::configure()
                    .register_encoded_file_descriptor_set(DESCRIPTORS)
                    .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                    .with_service_name(name)
                    .with_service_name("grpc.health.v1.Health")
            };
            let routes = routes
                .add_service(health)
                .add_service(reflection().build_v1().map_err(cannot_reflect)?)
                .add_service(reflection().build_v1alpha().map_err(cannot_reflect)?);
            let gate =
                Gate { access: Arc::new(self.access.clone()), auditor, inner: routes.prepare() };
            let start = |server: transport::Server| {
                let (sender, streams) = mpsc::unbounded::<TcpStream>();
                (sender, server.serve_with_incoming(gate.clone(), streams.map(std::io::Result::Ok)))
            };
            // A TLS server takes plain connections too, but only to tell them that they need TLS.
            let (plain, serve_plain) = start(builder());
            let tls = Mutex::new(None);
            let follow_credentials = async {
                let (mut timer, mut files) = (self.access.reload_timer(), TlsFiles::default());
                loop {
                    let latest = self.access.credentials.tls();
                    if latest != files
                        && let Ok(Some(server)) = tls_builder(&latest, self.access.client_certs)
                    {
                        let (sender, serving) = start(server);
                        tokio::spawn(serving);
                        // The server before keeps its connections, and finishes its handshakes.
                        let earlier = tls.lock().replace(sender);
                        tokio::spawn(tokio::time::sleep(GREETING_TIMEOUT).map(|()| drop(earlier)));
                    }
                    files = latest;
                    timer.tick().await;
                    let credentials = self.access.credentials.clone();
                    let _ = tokio::task::spawn_blocking(move || credentials.reload()).await;
                }
            };
            let accept = async {
                loop {
                    match self.listener.accept().await {
                        Ok((stream, _)) => {
                            drop(tokio::spawn(greet(stream, plain.clone(), tls.lock().clone())))
                        }
                        Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
                    }
                }
            };
            let report = async {
                loop {
                    let is_ready = *ready.borrow_and_update();
                    let status =
                        if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
                    reporter.set_service_status("", status).await;
                    reporter.set_service_status(name, status).await;
                    if ready.changed().await.is_err() {
                        return;
                    }
                }
            };
            let result = tokio::select! {
                biased;
                never = async { report.await; std::future::pending().await } => never,
                never = follow_credentials => never,
                never = accept => never,
                result = serve_plain => result,
            };
            result.map_err(|error| broken(&error).caused_by(error))
        })
    }
}

fn cannot_reflect(error: tonic_reflection::server::Error) -> Error {
    Error::internal(format!("cannot serve gRPC reflection: {error}")).caused_by(error)
}

fn tls_builder(files: &TlsFiles, client_certs: bool) -> Result<Option<transport::Server>> {
    let config = files.server_config(client_certs);
    config.map(|config| with_tls(builder(), config.timeout(GREETING_TIMEOUT))).transpose()
}

fn builder() -> transport::Server {
    transport::Server::builder()
        .max_concurrent_streams(MAX_STREAMS)
        .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(KEEPALIVE_TIMEOUT))
}

/// Hands a connection to the TLS server or the plain one, by its first byte. A caller that is wrong
/// about TLS thus gets an answer and not a reset, which it would take for an outage.
async fn greet(
    mut stream: TcpStream,
    plain: mpsc::UnboundedSender<TcpStream>,
    tls: Option<mpsc::UnboundedSender<TcpStream>>,
) {
    crate::socket::tune_accepted(&stream);
    let mut first = [0];
    let Ok(Ok(1)) = timeout(GREETING_TIMEOUT, stream.peek(&mut first)).await else { return };
    match (first == [TLS_HANDSHAKE], tls) {
        (false, _) => drop(plain.unbounded_send(stream)),
        (true, Some(tls)) => {
            // A refused handshake would close the socket, and its reset would overtake the alert.
            let _keeps_socket_open = stream.as_fd().try_clone_to_owned();
            drop(tls.unbounded_send(stream));
            tokio::time::sleep(ALERT_GRACE).await;
        }
        (true, None) => {
            let _ = stream.write_all(&NO_TLS_ALERT).await;
            // Closing with unread bytes would reset the connection, and lose the alert.
            let _ =
                timeout(GREETING_TIMEOUT, stream.take(1 << 16).read_to_end(&mut Vec::new())).await;
        }
    }
}
