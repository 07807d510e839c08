//! The wire contract generated from `proto/`, and the transport that carries it.

pub mod access;
pub mod batch;
mod convert;
mod download;
mod failures;
pub mod fetch;
pub mod framing;
mod gate;
mod policy;
pub mod server;
mod socket;
pub mod transport;

use forebay_plan::{Error, Result};

pub use convert::{from_status, is_misrouted, to_status};

/// The generated messages and services.
#[allow(missing_docs, clippy::all)]
pub mod v1 {
    tonic::include_proto!("forebay.v1");
}

/// The protocol that this release speaks. It changes only when old peers would misunderstand.
pub const PROTOCOL_VERSION: u32 = 1;
pub use download::{download, wait_for_answer};

/// The longest name of a training run.
pub const MAX_RUN_NAME_BYTES: usize = 128;
/// The `listing_round` of a reader that goes back to the files of a saved state.
pub const RESUMING_ROUND: u64 = u64::MAX;

/// The most bytes in one chunk of a batch, an index or a job's definition.
pub const CHUNK_BYTES: usize = 1 << 20;

/// Refuses a `peer`, such as "worker", that speaks another protocol.
pub fn check_version(peer: &str, version: u32) -> Result<()> {
    if version == PROTOCOL_VERSION {
        return Ok(());
    }
    Err(Error::pipeline(format!(
        "the {peer} speaks protocol version {version}, but this server (Forebay {}) speaks \
         {PROTOCOL_VERSION}; upgrade the older of the two",
        env!("CARGO_PKG_VERSION")
    )))
}

/// Cuts `bytes` into chunks that fit a message.
pub fn chunks(mut bytes: bytes::Bytes) -> impl Iterator<Item = bytes::Bytes> {
    std::iter::from_fn(move || {
        if bytes.is_empty() { None } else { Some(bytes.split_to(bytes.len().min(CHUNK_BYTES))) }
    })
}
