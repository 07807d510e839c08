//! The HTTP clients behind every request.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use forebay_plan::{Error, Result};
use parking_lot::Mutex;
use reqwest::{Certificate, Client};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest silence in an answer.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Four clients, each built on first use: with and without the proxy of `HTTPS_PROXY`, and with and
/// without a read timeout, which long uploads cannot have. They follow no redirects.
#[derive(Debug, Default)]
pub(super) struct Clients {
    built: [[OnceLock<Result<Client>>; 2]; 2],
    /// Trusted besides the system's.
    authorities: Vec<Certificate>,
    by_bundle: Mutex<HashMap<String, Arc<Self>>>,
}

impl Clients {
    /// The client to reach `host` with.
    pub fn get(&self, host: &str) -> Result<Client> {
        self.pick(is_loopback(host), Some(READ_TIMEOUT))
    }

    /// A `direct` client uses no proxy.
    pub fn pick(&self, direct: bool, read_timeout: Option<Duration>) -> Result<Client> {
        let slot = &self.built[usize::from(direct)][usize::from(read_timeout.is_some())];
        slot.get_or_init(|| self.build(direct, read_timeout)).clone()
    }

    /// Clients that also trust the authorities in the PEM file `bundle`. `None` if it holds none.
    pub fn trusting(&self, bundle: &str) -> Option<Arc<Self>> {
        let mut by_bundle = self.by_bundle.lock();
        if let Some(clients) = by_bundle.get(bundle) {
            return Some(clients.clone());
        }
        let authorities = Certificate::from_pem_bundle(&std::fs::read(bundle).ok()?).ok()?;
        if authorities.is_empty() {
            return None;
        }
        let clients = Arc::new(Self { authorities, ..Self::default() });
        by_bundle.insert(bundle.to_owned(), clients.clone());
        Some(clients)
    }

    fn build(&self, direct: bool, read_timeout: Option<Duration>) -> Result<Client> {
        // It fails only if the program has installed a provider already.
        #[allow(deprecated, reason = "ring is the provider that needs only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = || {
            // HTTP/2 would put every request on one connection, which stores limit in speed.
            let mut builder = Client::builder()
                .http1_only()
                .user_agent(concat!("forebay/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .tls_certs_merge(self.authorities.clone())
                .pool_idle_timeout(Duration::from_secs(15));
            if let Some(timeout) = read_timeout {
                builder = builder.read_timeout(timeout);
            }
            if direct { builder.no_proxy() } else { builder }
        };
        // A host with no root certificates can still use plain HTTP.
        (builder().build().or_else(|_| builder().tls_certs_only([]).build())).map_err(|error| {
            Error::internal(format!("cannot make an HTTP client: {error}")).caused_by(error)
        })
    }
}

/// The address that a URL's host spells out, if it is no name.
pub(super) fn ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

pub(super) fn is_loopback(host: &str) -> bool {
    host == "localhost" || ip_address(host).is_some_and(|ip| ip.is_loopback())
}

/// Whether this is where a cloud gives a machine or a container its identity.
pub(super) fn is_metadata_address(host: &str) -> bool {
    match ip_address(host).map(|ip| ip.to_canonical()) {
        Some(IpAddr::V4(ip)) => ip.is_link_local(),
        Some(IpAddr::V6(ip)) => matches!(ip.segments(), [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..]),
        None => matches!(
            host.trim_end_matches('.'),
            "metadata" | "metadata.google.internal" | "metadata.goog" | "instance-data"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_addresses_are_known_by_their_spelling() {
        for host in
            ["169.254.169.254", "169.254.170.23", "[fd00:ec2::23]", "metadata.google.internal"]
        {
            assert!(is_metadata_address(host), "{host}");
        }
        for host in ["127.0.0.1", "10.0.0.1", "[::1]", "metadata.example.com"] {
            assert!(!is_metadata_address(host), "{host}");
        }
    }
}
