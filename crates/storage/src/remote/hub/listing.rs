//! Listing a repository at one commit.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use forebay_plan::{Error, File, Result};
use futures::{StreamExt, future::BoxFuture, stream};
use parking_lot::Mutex;
use reqwest::{Response, Url};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::OnceCell;

use super::{Hub, refusal};
use crate::{
    Filter, glob,
    hub_address::Address,
    remote::{
        Endpoint, Fault,
        lookups::{gather, takes},
        tries::retry,
    },
    unavailable,
};

/// The commits and folders that have been looked up, so that no listing that shares this asks
/// again, or sees a later commit.
#[derive(Default)]
pub(crate) struct Snapshots {
    /// By the API's URL for the revision.
    commits: Memo<Url, String>,
    /// By the API's URL for the first page.
    folders: Memo<Url, Arc<Folder>>,
}

/// Outcomes that are each worked out once, however many ask for one at a time.
struct Memo<K, V>(Mutex<HashMap<K, Arc<OnceCell<Result<V>>>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    async fn get(&self, key: K, work: impl Future<Output = Result<V>>) -> Result<V> {
        let cell = self.0.lock().entry(key).or_default().clone();
        cell.get_or_init(|| work).await.clone()
    }
}

/// A folder's entries, by their paths within it.
type Folder = BTreeMap<String, Entry>;

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    /// From the root of the repository.
    path: String,
    #[serde(default)]
    size: u64,
    /// Git's hash of the content, or for a large file that of the pointer to it.
    #[serde(default)]
    oid: String,
}

impl Entry {
    fn is_folder(&self) -> bool {
        self.kind == "directory"
    }
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

/// Looks up one URL or pattern.
pub(in crate::remote) struct Lister<'a> {
    endpoint: &'a Endpoint,
    hub: &'a Hub,
    snapshots: &'a Snapshots,
    /// For errors to name.
    url: &'a str,
    address: Address<'a>,
}

impl<'a> Lister<'a> {
    pub fn new(
        endpoint: &'a Endpoint,
        hub: &'a Hub,
        snapshots: &'a Snapshots,
        url: &'a str,
    ) -> Result<Self> {
        Ok(Self { endpoint, hub, snapshots, url, address: Address::parse(url)? })
    }

    /// The files that the pattern, which has no braces, names.
    pub async fn files(&self, filter: &Filter) -> Result<Vec<File>> {
        let mut parts = self.address.path.clone();
        if self.url.ends_with('/') && !parts.iter().any(|part| glob::has_wildcard(part)) {
            parts.push("**");
        }
        self.visit(String::new(), &parts, filter).await
    }

    /// The names in the folder, each with whether it is a folder itself.
    pub async fn children(&self) -> Result<Vec<(String, bool)>> {
        let path: String = self.address.path.iter().map(|name| format!("{name}/")).collect();
        let folder = self.folder(&path, false).await?;
        Ok(folder.iter().map(|(name, entry)| (name.clone(), entry.is_folder())).collect())
    }

    /// What `parts` match in the folder at `path`, which is empty or ends in a slash.
    fn visit<'b>(
        &'b self,
        path: String,
        parts: &'b [&str],
        filter: &'b Filter,
    ) -> BoxFuture<'b, Result<Vec<File>>> {
        Box::pin(async move {
            let (part, rest) = parts.split_first().unwrap_or((&"**", &[]));
            let (is_deep, is_plain) = (*part == "**", !glob::has_wildcard(part));
            if is_plain && !rest.is_empty() {
                return self.visit(format!("{path}{}/", glob::unescape(part)), rest, filter).await;
            }
            let (commit, folder) = (self.commit().await?, self.folder(&path, is_deep).await?);
            // A plain name is looked up in its folder, which all the names of a range then share.
            let candidates: Vec<_> = if is_plain {
                folder.get_key_value(&glob::unescape(part)).into_iter().collect()
            } else {
                folder.iter().collect()
            };
            let (mut files, mut folders) = (Vec::new(), Vec::new());
            for (name, entry) in candidates {
                if entry.is_folder() {
                    if !is_deep && glob::accepts(part, name) {
                        folders.push(format!("{path}{name}/"));
                    }
                } else if takes(filter, parts, &name.split('/').collect::<Vec<_>>(), entry.size) {
                    let url = format!("{}/{}", self.address.root, entry.path);
                    files.push(File::at_commit(url, entry.size, &entry.oid, &commit));
                }
            }
            let inside = |folder: String| self.visit(folder, rest, filter);
            files.extend(gather(stream::iter(folders).map(inside)).await?);
            Ok(files)
        })
    }

    /// The commit that the revision names.
    async fn commit(&self) -> Result<String> {
        let revision = &self.address.revision;
        if is_commit(revision) {
            return Ok(revision.clone());
        }
        let mut url = self.api_url(&["revision", revision]);
        // Otherwise the answer names every file in the repository.
        url.set_query(Some("expand=sha"));
        let request = || async {
            let response = self.hub.fetch(url.clone(), &self.hub.api_limit).await?;
            self.hub.check(&response, &self.address)?;
            let Revision { sha } = parse(response).await?;
            if is_commit(&sha) { Ok(sha) } else { Err(not_a_hub().into()) }
        };
        self.snapshots.commits.get(url.clone(), retry(self.endpoint, self.url, request)).await
    }

    /// The entries in a folder, at any depth if `is_deep`. A missing folder has none.
    async fn folder(&self, path: &str, is_deep: bool) -> Result<Arc<Folder>> {
        let commit = self.commit().await?;
        let mut parts = vec!["tree", &commit];
        if !path.is_empty() {
            parts.push(path.trim_end_matches('/'));
        }
        let mut url = self.api_url(&parts);
        url.set_query(is_deep.then_some("recursive=true"));
        self.snapshots.folders.get(url.clone(), self.read_pages(url, path)).await
    }

    async fn read_pages(&self, first: Url, path: &str) -> Result<Arc<Folder>> {
        let (mut folder, mut seen, mut next) = (Folder::new(), HashSet::new(), Some(first));
        while let Some(url) = next {
            if !self.hub.is_own(&url) {
                let message = "the listing continues on another host; set HF_ENDPOINT to the hub \
                               itself, or to a mirror that links to its own pages";
                return Err(Error::access(message).in_file(self.url));
            }
            let is_first = seen.is_empty();
            if !seen.insert(url.clone()) {
                return Err(unavailable("the hub repeats a page of its listing").in_file(self.url));
            }
            let entries;
            (entries, next) = retry(self.endpoint, self.url, || self.page(&url, is_first)).await?;
            for entry in entries {
                if let Some(name) = entry.path.strip_prefix(path) {
                    folder.insert(name.to_owned(), entry);
                }
            }
            glob::check_count(folder.len())?;
        }
        Ok(Arc::new(folder))
    }

    /// One page's entries, and the URL of the next page.
    async fn page(&self, url: &Url, is_first: bool) -> Result<(Vec<Entry>, Option<Url>), Fault> {
        let response = self.hub.fetch(url.clone(), &self.hub.api_limit).await?;
        if refusal::is_missing_entry(&response) {
            // To take a lost page for the last one would leave files out.
            let lost = Fault::Failing("a page of the listing is missing".into());
            return if is_first { Ok((Vec::new(), None)) } else { Err(lost) };
        }
        self.hub.check(&response, &self.address)?;
        let next = next_page(&response)?;
        Ok((parse(response).await?, next))
    }

    fn api_url(&self, parts: &[&str]) -> Url {
        let Address { kind, owner, name, .. } = self.address;
        self.hub.url(["api", kind, owner, name].iter().chain(parts).copied())
    }
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|c| c.is_ascii_hexdigit())
}

/// The target of `Link: <URL>; rel="next"`.
fn next_page(response: &Response) -> Result<Option<Url>> {
    for links in response.headers().get_all("link") {
        let links = String::from_utf8_lossy(links.as_bytes());
        for (target, parameters) in links.split('<').filter_map(|link| link.split_once('>')) {
            let is_next = |parameter: &str| parameter.replace(['"', ' '], "") == "rel=next";
            if parameters.split([';', ',']).any(is_next) {
                return response.url().join(target).map(Some).map_err(|_| not_a_hub());
            }
        }
    }
    Ok(None)
}

async fn parse<T: DeserializeOwned>(response: Response) -> Result<T, Fault> {
    let body = response.bytes().await.map_err(Fault::of_reqwest)?;
    Ok(serde_json::from_slice(&body).map_err(|error| not_a_hub().caused_by(error))?)
}

fn not_a_hub() -> Error {
    Error::pipeline("the answer is not that of a Hugging Face Hub; check HF_ENDPOINT")
}
