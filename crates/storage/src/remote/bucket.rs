//! Single requests to a bucket on S3, GCS or Azure.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use forebay_plan::{Error, File, Result, causes};
use futures::StreamExt;
use object_store::{
    GetOptions, ObjectMeta, ObjectStoreExt,
    list::{PaginatedListOptions, PaginatedListResult},
    path::Path,
};
use parking_lot::Mutex;

use super::{
    Append, Env, Fault, Location, Service,
    client::{Answer, Clients, observe},
    credentials::{self, Store},
};

pub(super) struct Bucket {
    service: Service,
    name: String,
    /// The scheme and the name.
    pub root: String,
    env: Env,
    clients: Arc<Clients>,
    connection: Mutex<Connection>,
}

/// How the bucket is reached now.
#[derive(Default)]
struct Connection {
    /// `None` until it is first needed, and after it has gone stale.
    store: Option<Arc<Store>>,
    /// The region, if the server has corrected ours.
    region: Option<String>,
}

impl Bucket {
    pub fn new(location: &Location, env: Env, clients: Arc<Clients>) -> Self {
        let (name, root) = (location.authority.to_owned(), location.root.to_owned());
        Self { service: location.service, name, root, env, clients, connection: Mutex::default() }
    }

    fn store(&self) -> Result<Arc<Store>> {
        let connection = &mut *self.connection.lock();
        if let Some(store) = &connection.store {
            return Ok(store.clone());
        }
        let region = connection.region.clone();
        let store = credentials::store(self.service, &self.name, region, &self.env, &self.clients)?;
        Ok(connection.store.insert(Arc::new(store)).clone())
    }

    pub fn file(&self, object: &ObjectMeta) -> File {
        File {
            url: format!("{}/{}", self.root, object.location),
            size: object.size,
            version: version(object),
        }
    }

    pub async fn head(&self, key: &str) -> Result<Option<File>, Fault> {
        let store = self.store()?;
        let object = or_none(self.call(&store, store.objects.head(&path(key)?)).await)?;
        Ok(object.map(|object| self.file(&object)))
    }

    /// One page of the keys that begin with `prefix`.
    pub async fn page(
        &self,
        prefix: &str,
        deep: bool,
        page_token: Option<String>,
    ) -> Result<PaginatedListResult, Fault> {
        let (store, delimiter) = (self.store()?, (!deep).then_some("/".into()));
        let options = PaginatedListOptions { delimiter, page_token, ..Default::default() };
        let prefix = Some(prefix).filter(|prefix| !prefix.is_empty());
        or_none(self.call(&store, store.objects.list_paginated(prefix, options)).await)?
            .ok_or_else(no_bucket)
    }

    pub async fn get(&self, key: &str, limit: u64) -> Result<Option<Bytes>, Fault> {
        let (store, path) = (self.store()?, path(key)?);
        let get = async {
            let object = store.objects.get(&path).await?;
            match crate::whole::check_size(object.meta.size, limit) {
                Ok(()) => object.bytes().await.map(Ok),
                Err(error) => Ok(Err(error)),
            }
        };
        Ok(or_none(self.call(&store, get).await)?.transpose()?)
    }

    pub async fn put(&self, key: &str, bytes: Bytes) -> Result<(), Fault> {
        let store = self.store()?;
        let put = or_none(self.call(&store, store.objects.put(&path(key)?, bytes.into())).await)?;
        put.map(drop).ok_or_else(no_bucket)
    }

    pub async fn read(
        &self,
        file: &File,
        range: Range<u64>,
        append: Append<'_>,
    ) -> Result<(), Fault> {
        let (store, path) = (self.store()?, path(&file.url[self.root.len() + 1..])?);
        let tagged = !file.version.starts_with('@');
        let options = GetOptions {
            if_match: tagged.then(|| format!("\"{}\"", file.version)),
            range: Some(range.into()),
            ..GetOptions::default()
        };
        let result = self.call(&store, store.objects.get_opts(&path, options)).await?;
        // Not every compatible store honours the condition.
        let comparable = tagged && result.meta.e_tag.is_some();
        if result.meta.size != file.size || (comparable && version(&result.meta) != file.version) {
            return Err(Fault::Gone);
        }
        let mut body = result.into_stream();
        while let Some(bytes) = body.next().await {
            append(&bytes.map_err(Fault::of_transport)?);
        }
        Ok(())
    }

    async fn call<T>(
        &self,
        store: &Arc<Store>,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Fault> {
        let (outcome, answer) = observe(call).await;
        outcome.map_err(|error| self.explain(store, error, answer))
    }

    /// Sorts a failed call by the answer that it got.
    fn explain(&self, store: &Arc<Store>, cause: object_store::Error, answer: Answer) -> Fault {
        let broke = causes(&cause).any(|cause| cause.is::<object_store::client::HttpError>());
        let status = match answer.status {
            Some(status) if !status.is_success() => status,
            _ if broke => return Fault::of_transport(cause),
            Some(_) => {
                return Error::unavailable(format!("unusable answer: {cause}"))
                    .caused_by(cause)
                    .into();
            }
            None => {
                return Error::access(format!("cannot make the request: {cause}"))
                    .caused_by(cause)
                    .into();
            }
        };
        let code = answer.code.as_deref().unwrap_or(status.as_str());
        let plain = |name: &String| name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        let moved = answer.region.filter(plain).filter(|name| store.region.as_ref() != Some(name));
        let denied = matches!(status.as_u16(), 401 | 403) || code.ends_with("Token");
        let error = if denied && self.env.is_set(credentials::ANONYMOUS) {
            Error::access(format!(
                "access was denied ({code}), and no credentials were sent; unset FOREBAY_ANONYMOUS"
            ))
        } else if let (true, Some(variables)) = (denied, store.anonymous) {
            Error::access(format!(
                "access was denied ({code}), and no credentials were sent; set {variables}, or \
                 FOREBAY_INSTANCE_CREDENTIALS=1 to use this machine's cloud identity"
            ))
        } else if denied {
            Error::access(format!(
                "access was denied ({code}); check the credentials and what they may do, or set \
                 FOREBAY_ANONYMOUS=1 for public data"
            ))
        } else if matches!(status.as_u16(), 300..=400) {
            Error::unavailable(format!("the store answered {code}; check the endpoint and region"))
        } else {
            return Fault::of_status(status, answer.retry_after);
        };
        // Building the store again also picks up credentials that have been renewed on disk.
        let mut connection = self.connection.lock();
        if connection.store.take_if(|current| Arc::ptr_eq(current, store)).is_some()
            && moved.is_some()
        {
            connection.region = moved;
        }
        Fault::Stale(error.caused_by(cause))
    }
}

/// An object's tag without its quotes, which some listings leave out, or else its time.
fn version(object: &ObjectMeta) -> String {
    match &object.e_tag {
        Some(tag) => tag.trim_matches('"').to_owned(),
        None => format!("@{}", object.last_modified.timestamp()),
    }
}

fn path(key: &str) -> Result<Path> {
    Path::parse(key).map_err(|error| {
        Error::pipeline("a key must not hold //, control characters or the parts . and ..")
            .caused_by(error)
    })
}

fn no_bucket() -> Fault {
    Error::pipeline("there is no such bucket; check its name and the endpoint").into()
}

fn or_none<T>(outcome: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match outcome {
        Err(Fault::Gone) => Ok(None),
        outcome => outcome.map(Some),
    }
}
