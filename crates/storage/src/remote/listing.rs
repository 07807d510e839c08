//! Listing buckets and repositories, and finding files on web servers.

use std::sync::Arc;

use forebay_plan::{Error, File, Result};
use futures::{StreamExt, future::BoxFuture, stream};

use super::{
    Backend, Endpoint, Location,
    bucket::Bucket,
    hub::Lister,
    lookups::{gather, takes},
    page::Page,
    tries::retry,
};
use crate::{Allow, Filter, Storage, glob, hub_address::Address, url::is_hub};

/// The files that a URL pattern names, in any order. It runs on the IO runtime.
pub(crate) async fn list(
    storage: Storage,
    pattern: String,
    allow: Allow,
    filter: Filter,
) -> Result<Vec<File>> {
    let (storage, allow, filter) = (&storage, &allow, &filter);
    let one = |pattern: String| async move {
        let files = list_one(storage, &pattern, allow, filter).await?;
        if files.is_empty() { Err(filter.no_match(&pattern)) } else { Ok(files) }
    };
    gather(stream::iter(glob::expand(&pattern)?).map(one)).await
}

/// The names of the folders in a bucket's folder. It runs on the IO runtime.
pub(crate) async fn subfolders(storage: Storage, url: String) -> Result<Vec<String>> {
    let (endpoint, location) = (storage.0.remote.endpoint(&url)?, Location::parse(&url)?);
    if let Backend::Hub(hub) = &endpoint.backend {
        let children = Lister::new(&endpoint, hub, &storage.snapshots(), &url)?.children().await?;
        return Ok(children
            .into_iter()
            .filter_map(|(name, is_folder)| is_folder.then_some(name))
            .collect());
    }
    let Backend::Bucket(bucket) = &endpoint.backend else { return Ok(Vec::new()) };
    let mut names = Vec::new();
    let take = |page: &Page| {
        let folders = page.folders.iter().map(|folder| folder_name(folder));
        names.extend(folders.filter(|name| !name.is_empty()).map(str::to_owned));
        glob::check_count(names.len())
    };
    each_page(&endpoint, bucket, &url, location.key, false, take).await?;
    Ok(names)
}

pub(crate) async fn holds_own(storage: Storage, url: String) -> Result<bool> {
    let (endpoint, location) = (storage.0.remote.endpoint(&url)?, Location::parse(&url)?);
    if let Backend::Hub(hub) = &endpoint.backend {
        let children = Lister::new(&endpoint, hub, &storage.snapshots(), &url)?.children().await?;
        return Ok(children.iter().any(|(name, _)| name.ends_with(crate::OWN_SUFFIX)));
    }
    let Backend::Bucket(bucket) = &endpoint.backend else { return Ok(false) };
    let page = retry(&endpoint, &url, || bucket.page(location.key, false, None)).await?;
    let mut keys = page.objects.iter().map(|object| &object.key).chain(&page.folders);
    Ok(keys.any(|key| key.trim_end_matches('/').ends_with(crate::OWN_SUFFIX)))
}

/// The last part of a key that ends in a slash.
fn folder_name(key: &str) -> &str {
    key.rsplit('/').nth(1).unwrap_or_default()
}

/// Hands `take` every page of the keys that begin with `prefix`. Errors name `url`.
async fn each_page(
    endpoint: &Endpoint,
    bucket: &Bucket,
    url: &str,
    prefix: &str,
    deep: bool,
    mut take: impl FnMut(&Page) -> Result<()>,
) -> Result<()> {
    let mut token = None;
    loop {
        let page = retry(endpoint, url, || bucket.page(prefix, deep, token.clone())).await?;
        take(&page)?;
        match page.next {
            Some(next) if Some(&next) == token.as_ref() => {
                let message = "the store repeats a page of its listing";
                return Err(crate::unavailable(message).in_file(url));
            }
            Some(next) => token = Some(next),
            None => return Ok(()),
        }
    }
}

async fn list_one(
    storage: &Storage,
    pattern: &str,
    allow: &Allow,
    filter: &Filter,
) -> Result<Vec<File>> {
    if is_hub(pattern) {
        // A mistake in the URL would otherwise be blamed on --allow.
        Address::parse(pattern)?;
    }
    let location = Location::parse(pattern)?;
    let parts: Vec<&str> = location.key.split('/').filter(|part| !part.is_empty()).collect();
    let plain = parts.iter().take_while(|part| !glob::has_wildcard(part)).count();
    let key = glob::unescape(&parts[..plain].join("/"));
    let start = format!("{}/{key}", location.root);
    let is_web = location.service == super::Service::Web;
    allow.check(if is_web { pattern } else { &start })?;

    let endpoint: Arc<Endpoint> = storage.0.remote.endpoint(pattern)?;
    let bucket = match &endpoint.backend {
        Backend::Bucket(bucket) => bucket,
        Backend::Hub(hub) => {
            let files =
                Lister::new(&endpoint, hub, &storage.snapshots(), pattern)?.files(filter).await?;
            for file in &files {
                allow.check(&file.url)?;
            }
            return Ok(files);
        }
        Backend::Web(_)
            if pattern
                .split('?')
                .next()
                .is_some_and(|path| path.ends_with('/') || path.contains('*')) =>
        {
            let message = "a web server cannot be listed; name its files, as in {000..127}";
            return Err(Error::pipeline(message).in_file(pattern));
        }
        Backend::Web(web) => {
            return Ok(Vec::from_iter(
                retry(&endpoint, pattern, || web.head(pattern, allow)).await?,
            ));
        }
    };
    let walk = Walk { endpoint: &endpoint, bucket, pattern, filter };
    let mut object = Ok(None);
    if plain == parts.len() && !key.is_empty() && !pattern.ends_with('/') {
        object = walk.head(&key).await;
    }
    let folder = if key.is_empty() { key } else { key + "/" };
    let files = match object {
        // An empty object may be a marker for the folder of the same name.
        Ok(Some(file)) if file.size == 0 => {
            let inside = walk.visit(folder, &[]).await.unwrap_or_default();
            if inside.is_empty() { vec![file] } else { inside }
        }
        Ok(Some(file)) => vec![file],
        // Credentials that cover only what is inside a folder are denied the folder's own name.
        Err(error) if error.kind() == forebay_plan::ErrorKind::Access => {
            let inside = walk.visit(folder, &[]).await?;
            if inside.is_empty() {
                return Err(error);
            }
            inside
        }
        Err(error) => return Err(error),
        Ok(None) => walk.visit(folder, &parts[plain..]).await?,
    };
    for file in &files {
        allow.check(&file.url)?;
    }
    Ok(files)
}

struct Walk<'a> {
    endpoint: &'a Endpoint,
    bucket: &'a Bucket,
    pattern: &'a str,
    filter: &'a Filter,
}

impl Walk<'_> {
    async fn head(&self, key: &str) -> Result<Option<File>> {
        retry(self.endpoint, self.pattern, || self.bucket.head(key)).await
    }

    /// What `parts` match in `folder`, which is empty or ends in a slash.
    fn visit<'a>(&'a self, folder: String, parts: &'a [&str]) -> BoxFuture<'a, Result<Vec<File>>> {
        Box::pin(async move {
            let deep = parts.first().is_none_or(|part| *part == "**");
            let stem = if deep { "" } else { parts[0].split(['*', '?', '[']).next().unwrap_or("") };
            let prefix = format!("{folder}{stem}");
            let (mut files, mut folders) = (Vec::new(), Vec::new());
            let take = |page: &Page| {
                for object in &page.objects {
                    let Some(inner) = object.key.strip_prefix(&folder) else { continue };
                    let names: Vec<_> = inner.split('/').collect();
                    if !takes(self.filter, parts, &names, object.size) {
                        continue;
                    }
                    let file = self.bucket.listed_file(object)?;
                    let nanos = object.modified.subsec_nanosecond().into();
                    self.filter.note_time(&file.url, object.modified.as_second(), nanos);
                    files.push(file);
                }
                for key in &page.folders {
                    if !deep && glob::accepts(parts[0], folder_name(key)) {
                        folders.push(key.clone());
                    }
                }
                glob::check_count(files.len() + folders.len())
            };
            each_page(self.endpoint, self.bucket, self.pattern, &prefix, deep, take).await?;
            let inside = |folder: String| self.visit(folder, &parts[1..]);
            files.extend(gather(stream::iter(folders).map(inside)).await?);
            Ok(files)
        })
    }
}
