//! A server's end of its connections: who may call, health checks and reflection.

use std::{net::SocketAddr, os::fd::AsFd, sync::Arc, time::Duration};

use forebay_plan::{Error, ErrorOrigin, Result};
use futures::{StreamExt, channel::mpsc};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};
use tonic::{service::Routes, transport};
use tonic_health::ServingStatus;

use crate::{
    access::Credentials,
    gate::{Gate, Policy},
    transport::{broken, root_cause},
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

/// Who may call a server.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// The tokens that it accepts, its certificate and its authorities.
    pub credentials: Credentials,
    /// Whether callers need a certificate from those authorities.
    pub client_certs: bool,
    /// Whether to serve other machines even though anyone may call.
    pub insecure: bool,
}

/// A bound address that is safe to serve.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    access: Access,
    tls: Option<transport::Server>,
}

impl Server {
    /// Checks `access` against `address`, then binds.
    pub async fn bind(address: &str, access: Access) -> Result<Self> {
        let Access { credentials, client_certs, insecure } = &access;
        if *client_certs && !(credentials.has_certificate() && credentials.has_authorities()) {
            return Err(Error::access(
                "--tls-client-certs needs --tls-cert, --tls-key and --tls-ca",
            ));
        }
        let tls = credentials.server_tls(*client_certs);
        let tls = tls.map(|tls| builder().tls_config(tls.timeout(GREETING_TIMEOUT)));
        let tls = tls.transpose().map_err(|error| {
            let cause = root_cause(&error);
            Error::access(format!(
                "cannot use the TLS files ({cause}); check that the key is the certificate's"
            ))
            .caused_by(error)
        })?;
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
        Ok(Self { address: listener.local_addr().map_err(cannot)?, listener, access, tls })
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
    /// `ready`, and `refused` is called for each call that is turned away.
    pub async fn serve(
        self,
        name: &str,
        routes: Routes,
        mut ready: watch::Receiver<bool>,
        refused: fn(),
    ) -> Result<()> {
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
        let Access { credentials, client_certs, .. } = self.access;
        let policy = Arc::new(Policy { credentials, client_certs, refused });
        let gate = Gate { policy, inner: routes.prepare() };
        let start = |server: transport::Server| {
            let (sender, streams) = mpsc::unbounded::<TcpStream>();
            (sender, server.serve_with_incoming(gate.clone(), streams.map(std::io::Result::Ok)))
        };
        // A TLS server takes plain connections too, but only to tell them that they need TLS.
        let (plain, serve_plain) = start(builder());
        let (tls, serve_tls) = self.tls.map(start).unzip();
        let accept = async {
            loop {
                match self.listener.accept().await {
                    Ok((stream, _)) => {
                        drop(tokio::spawn(greet(stream, plain.clone(), tls.clone())))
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
            never = accept => never,
            result = serve_plain => result,
            Some(result) = futures::future::OptionFuture::from(serve_tls) => result,
        };
        result.map_err(|error| broken(&error).caused_by(error))
    }
}

fn cannot_reflect(error: tonic_reflection::server::Error) -> Error {
    Error::internal(format!("cannot serve gRPC reflection: {error}")).caused_by(error)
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
