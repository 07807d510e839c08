//! Making a bucket's client from the environment.
//!
//! Given no credentials, object_store asks the cloud's metadata address for some. So every store
//! is built here, each setting is passed by name, and a store without credentials gets dummies.

mod azure;
mod gcs;
mod s3;

use std::sync::Arc;

use forebay_plan::{Error, Result};
use object_store::{ObjectStore, RetryConfig, list::PaginatedListStore};
use reqwest::Url;

use super::{
    Env, Service,
    client::Clients,
    credentials::{KeyCache, Renewer},
};

pub(super) trait Objects: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> Objects for T {}

/// A bucket's client.
pub(super) struct Store {
    pub objects: Box<dyn Objects>,
    /// How to give credentials, if it has none.
    pub anonymous: Option<&'static str>,
    /// `None` if it has no credentials, or object_store holds them itself.
    pub renewer: Option<Renewer>,
    /// Whether a listing's prefix has to end in a slash.
    pub lists_only_folders: bool,
}

/// What the server itself has said about how to reach a bucket on S3.
#[derive(Default)]
pub(super) struct Corrections {
    pub region: Option<String>,
    pub needs_virtual_host: bool,
}

/// What a store is made from.
pub(super) struct Setup<'a> {
    /// The part of a URL between the scheme and the key.
    pub bucket: &'a str,
    pub env: &'a Env,
    pub clients: &'a Arc<Clients>,
    pub keys: &'a Arc<KeyCache>,
    pub corrections: &'a Corrections,
}

/// Builds a store without sending anything.
pub(super) fn build(service: Service, setup: &Setup) -> Result<Store> {
    match service {
        Service::S3 => s3::build(setup),
        Service::Gcs => gcs::build(setup),
        Service::Azure => azure::build(setup),
        Service::Web | Service::Hub => Err(Error::internal("this server is not a bucket")),
    }
}

impl Store {
    fn new(built: object_store::Result<impl Objects>) -> Result<Self> {
        let objects = Box::new(built.map_err(unusable)?);
        Ok(Self { objects, anonymous: None, renewer: None, lists_only_folders: false })
    }
}

fn unusable(error: object_store::Error) -> Error {
    Error::access(format!("the store's settings are unusable: {error}")).caused_by(error)
}

/// Retries happen above object_store, where they also steer the concurrency.
fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

fn parse_endpoint(endpoint: &str) -> Result<Url> {
    match Url::parse(endpoint) {
        Ok(url) if url.scheme().starts_with("http") && endpoint.parse::<http::Uri>().is_ok() => {
            Ok(url)
        }
        _ => Err(Error::pipeline(format!(
            "the endpoint {endpoint:?} must be an http:// or https:// URL"
        ))),
    }
}

/// Refuses a value that cannot go in a header, on which object_store would panic.
pub(super) fn printable(name: &str, value: String) -> Result<String> {
    let value = value.trim();
    if value.bytes().all(|c| c.is_ascii_graphic()) {
        return Ok(value.to_owned());
    }
    Err(Error::access(format!("{name} holds spaces or odd characters; copy it again")))
}
