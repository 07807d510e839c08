//! The address that a worker gives out to trainers.

use std::net::{IpAddr, SocketAddr};

use forebay_plan::{Error, ErrorOrigin, Result};
use forebay_proto::transport;
use tokio::net::{UdpSocket, lookup_host};

/// Where trainers reach a worker that listens on `local`, if that is plain without asking the
/// network. A `chosen` host with no port takes the listening one.
pub(crate) fn fixed(chosen: Option<&str>, local: SocketAddr) -> Result<Option<String>> {
    let Some(chosen) = chosen.map(str::trim).filter(|chosen| !chosen.is_empty()) else {
        return Ok((!local.ip().is_unspecified()).then(|| local.to_string()));
    };
    let address = match chosen.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, local.port()).to_string(),
        Err(_) if chosen.contains(':') => chosen.into(),
        Err(_) => format!("{chosen}:{}", local.port()),
    };
    let host = transport::host(&address).map_err(|error| error.context("--advertise"))?;
    if host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified()) {
        return Err(Error::pipeline(format!(
            "--advertise {chosen} names no machine; leave it out, and the worker finds its address"
        )));
    }
    Ok(Some(address))
}

/// The address that this machine has on its route to the dispatcher, with the listening port.
pub(crate) async fn derived(dispatcher: &str, local: SocketAddr) -> Result<String> {
    let port = transport::endpoint(dispatcher)?.uri().port_u16().unwrap_or_default();
    let peers = lookup_host((transport::host(dispatcher)?, port)).await;
    let peers = peers.map_err(|error| {
        let message = error.to_string().to_lowercase();
        Error::unavailable(message).with_origin(ErrorOrigin::Network).caused_by(error)
    })?;
    for peer in peers {
        // Connecting a UDP socket sends nothing. A socket on `[::]` takes both families.
        if let Ok(socket) = UdpSocket::bind((local.ip(), 0)).await
            && socket.connect(peer).await.is_ok()
            && let Ok(own) = socket.local_addr()
        {
            return Ok(SocketAddr::new(own.ip().to_canonical(), local.port()).to_string());
        }
    }
    Err(Error::unavailable(format!(
        "{} has no route to it; set --listen or --advertise",
        local.ip()
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_with_no_port_takes_the_listening_one() {
        let address = |chosen| fixed(Some(chosen), "0.0.0.0:7".parse().unwrap());
        for (chosen, expected) in [
            ("10.0.0.5", "10.0.0.5:7"),
            ("fd00::5", "[fd00::5]:7"),
            ("[fd00::5]", "[fd00::5]:7"),
            ("[fd00::5]:9", "[fd00::5]:9"),
            ("node.example", "node.example:7"),
            ("node:9", "node:9"),
        ] {
            assert_eq!(address(chosen).unwrap().unwrap(), expected);
        }
        assert_eq!(address(""), Ok(None));
        assert!(["0.0.0.0", "[::]:9", "node:port", "a b"].map(address).iter().all(Result::is_err));
    }

    #[tokio::test]
    async fn a_wildcard_becomes_the_address_on_the_route() {
        let address = derived("127.0.0.1:5050", "0.0.0.0:7".parse().unwrap()).await;
        assert_eq!(address.unwrap(), "127.0.0.1:7");
    }
}
