//! One page of a bucket's listing.
//!
//! object_store's own reading fails a whole page for one odd key, takes a folder's marker for a
//! file, and on Azure leaves out the blob whose name is the prefix. So the XML is read here.

use forebay_plan::{Error, Result};
use reqsign_core::time::Timestamp;
use serde::Deserialize;

pub(super) struct Page {
    /// Without the markers of folders.
    pub objects: Vec<Object>,
    /// Keys that end in a slash.
    pub folders: Vec<String>,
    /// Asks for the next page, if there is one.
    pub next: Option<String>,
}

pub(super) struct Object {
    pub key: String,
    pub size: u64,
    pub tag: Option<String>,
    pub modified: Timestamp,
}

/// The answer of S3 and GCS, which fills the first three fields, or that of Azure.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Listing {
    contents: Vec<Content>,
    common_prefixes: Vec<Folder>,
    next_continuation_token: Option<String>,
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Content {
    key: String,
    size: u64,
    #[serde(rename = "ETag")]
    tag: Option<String>,
    last_modified: String,
}

#[derive(Deserialize)]
struct Folder {
    #[serde(rename = "Prefix", alias = "Name")]
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Blobs {
    blob: Vec<Blob>,
    blob_prefix: Vec<Folder>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: String,
    properties: BlobProperties,
}

#[derive(Deserialize)]
struct BlobProperties {
    #[serde(rename = "Content-Length")]
    size: u64,
    #[serde(rename = "Etag")]
    tag: Option<String>,
    #[serde(rename = "Last-Modified")]
    last_modified: String,
    #[serde(rename = "ResourceType")]
    kind: Option<String>,
}

impl Page {
    /// What the answer `xml` holds of the keys that begin with `prefix`.
    pub fn parse(xml: &[u8], prefix: &str, is_azure: bool) -> Result<Self> {
        let listing: Listing = quick_xml::de::from_reader(xml).map_err(unusable)?;
        let mut objects = Vec::new();
        for Content { key, size, tag, last_modified } in listing.contents {
            let modified = last_modified.parse::<Timestamp>().map_err(unusable)?;
            objects.push(Object { key, size, tag, modified });
        }
        for Blob { name: key, properties } in listing.blobs.blob {
            let BlobProperties { size, tag, last_modified, kind } = properties;
            if kind.as_deref() != Some("directory") {
                let modified = Timestamp::parse_rfc2822(&last_modified).map_err(unusable)?;
                objects.push(Object { key, size, tag, modified });
            }
        }
        objects.retain(|object| object.key.starts_with(prefix) && !object.key.ends_with('/'));
        let folders = listing.common_prefixes.into_iter().chain(listing.blobs.blob_prefix);
        let folders = folders.map(|folder| folder.key).filter(|key| key.starts_with(prefix));
        let next = if is_azure { listing.next_marker } else { listing.next_continuation_token };
        Ok(Self { objects, folders: folders.collect(), next: next.filter(|next| !next.is_empty()) })
    }
}

fn unusable(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::unavailable(format!("the store's listing is unusable: {error}; check the endpoint"))
        .caused_by(error)
}
