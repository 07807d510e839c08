//! Single requests to a bucket on S3, GCS or Azure.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use forebay_plan::{Error, File, Result, causes};
use futures::StreamExt;
use http::StatusCode;
use object_store::{
    GetOptions, ObjectMeta, ObjectStoreExt, list::PaginatedListOptions, path::Path,
};
use parking_lot::Mutex;

use super::{
    Append, Env, Fault, Location, Service,
    client::Clients,
    connector::{Answer, ListingBody, observe},
    credentials::{KeyCache, NoKey},
    env::{ANONYMOUS, INSTANCE},
    page::{Object, Page},
    stores::{self, Corrections, Setup, Store},
};

const ODD_KEY: &str = "a key must not hold //, control characters or the parts . and ..";

pub(super) struct Bucket {
    service: Service,
    name: String,
    /// The scheme and the name.
    root: String,
    env: Env,
    clients: Arc<Clients>,
    /// It outlasts the stores, so that building a new one loses no key that still works.
    keys: Arc<KeyCache>,
    connection: Mutex<Connection>,
}

/// How the bucket is reached now.
#[derive(Default)]
struct Connection {
    /// `None` until it is first needed, and after it has gone stale.
    store: Option<Arc<Store>>,
    corrections: Corrections,
}

impl Bucket {
    pub fn new(location: &Location, env: Env, clients: Arc<Clients>) -> Self {
        let (name, root) = (location.authority.to_owned(), location.root.to_owned());
        let (keys, connection) = Default::default();
        Self { service: location.service, name, root, env, clients, keys, connection }
    }

    fn store(&self) -> Result<Arc<Store>, Fault> {
        let connection = &mut *self.connection.lock();
        if let Some(store) = &connection.store {
            return Ok(store.clone());
        }
        let Self { name, env, clients, keys, .. } = self;
        let setup =
            Setup { bucket: name, env, clients, keys, corrections: &connection.corrections };
        match stores::build(self.service, &setup) {
            Ok(store) => Ok(connection.store.insert(Arc::new(store)).clone()),
            // Settings that have worked may be in the middle of being rewritten.
            Err(error) if keys.has_had_key() => Err(Fault::Failing(error.message().into())),
            Err(error) => Err(error.into()),
        }
    }

    /// Fails for a key that cannot be asked for.
    pub fn listed_file(&self, object: &Object) -> Result<File> {
        let url = format!("{}/{}", self.root, object.key);
        if !Path::parse(&object.key).is_ok_and(|path| path.as_ref() == object.key) {
            let message = format!("{ODD_KEY}; rename it, or use a pattern that leaves it out");
            return Err(Error::pipeline(message).in_file(url));
        }
        let version = version(object.tag.as_deref(), object.modified.as_second());
        Ok(File { url, size: object.size, version })
    }

    pub async fn head(&self, key: &str) -> Result<Option<File>, Fault> {
        let (store, path) = (self.store()?, path(key)?);
        let object = match observe(store.objects.head(&path)).await {
            (Ok(object), _) => Ok(object),
            // The reason, such as an expired token, is in the body, which only a GET has.
            (Err(_), Answer { status: Some(StatusCode::BAD_REQUEST), .. }) => {
                self.call(&store, store.objects.get(&path)).await.map(|object| object.meta)
            }
            (Err(cause), answer) => Err(self.explain(&store, cause, answer).await),
        };
        Ok(or_none(object)?.map(|object| File {
            url: format!("{}/{}", self.root, object.location),
            size: object.size,
            version: version_of(&object),
        }))
    }

    /// One page of the keys that begin with `prefix`.
    pub async fn page(
        &self,
        prefix: &str,
        deep: bool,
        page_token: Option<String>,
    ) -> Result<Page, Fault> {
        let (store, delimiter) = (self.store()?, (!deep).then_some("/".into()));
        let mut options = PaginatedListOptions { delimiter, page_token, ..Default::default() };
        let body = ListingBody::default();
        options.extensions.insert(body.clone());
        let folder = &prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let asked = if store.lists_only_folders { folder } else { prefix };
        let asked = Some(asked).filter(|asked| !asked.is_empty());
        or_none(self.call(&store, store.objects.list_paginated(asked, options)).await)?
            .ok_or_else(no_bucket)?;
        let xml = body.0.get().ok_or_else(|| Error::internal("the listing has no body"))?;
        Ok(Page::parse(xml, prefix, self.service == Service::Azure)?)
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
        let result = match self.call(&store, store.objects.get_opts(&path, options)).await {
            // Other requests may be denied as a matter of course, but this file has been listed.
            Err(Fault::Stale(error)) => return Err(Fault::Lapsed(error)),
            outcome => outcome?,
        };
        // Not every compatible store honours the condition.
        let comparable = tagged && result.meta.e_tag.is_some();
        if result.meta.size != file.size || (comparable && version_of(&result.meta) != file.version)
        {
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
        let (cause, answer) = match observe(call).await {
            (Ok(value), _) => {
                self.keys.note_accepted();
                return Ok(value);
            }
            (Err(cause), answer) => (cause, answer),
        };
        Err(self.explain(store, cause, answer).await)
    }

    /// Sorts a failed call by the answer that it got, and sees to it that the next may do better.
    async fn explain(
        &self,
        store: &Arc<Store>,
        cause: object_store::Error,
        answer: Answer,
    ) -> Fault {
        if let Some(no_key) = causes(&cause).find_map(|cause| cause.downcast_ref::<NoKey>()) {
            self.discard(store, None);
            return no_key.to_fault(self.keys.has_had_key());
        }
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
        if code == "RequestTimeout" {
            return Fault::Failing(format!("the store answered {code}"));
        }
        let has_expired = code.ends_with("Token") || code == "TokenRefreshRequired";
        let is_denied = has_expired || matches!(status.as_u16(), 401 | 403);
        if !is_denied && !matches!(status.as_u16(), 300..=400) {
            return Fault::of_status(status, answer.retry_after);
        }
        self.discard(store, Some(&answer));
        if !is_denied {
            let message = format!("the store answered {code}; check the endpoint and region");
            return Fault::Stale(Error::unavailable(message).caused_by(cause));
        }
        if let Some(renewer) = self.store().ok().and_then(|store| store.renewer.clone()) {
            renewer.renew().await;
        }
        let message = format!("access was denied ({code}){}", self.remedy(store, has_expired));
        let is_renewable = store.renewer.as_ref().is_some_and(|renewer| renewer.can_change());
        if (has_expired || status == StatusCode::UNAUTHORIZED)
            && is_renewable
            && self.keys.was_accepted()
        {
            return Fault::Failing(message);
        }
        let error = Error::access(message).caused_by(cause);
        if has_expired { Fault::Lapsed(error) } else { Fault::Stale(error) }
    }

    /// Completes "access was denied".
    fn remedy(&self, store: &Store, has_expired: bool) -> String {
        if self.env.is_set(ANONYMOUS) {
            format!(", and no credentials were sent; unset {ANONYMOUS}")
        } else if let Some(variables) = store.anonymous {
            format!(
                ", and no credentials were sent; set {variables}, or {INSTANCE}=1 to use this \
                 machine's cloud identity"
            )
        } else if has_expired {
            "; renew the credentials, and since those in variables cannot change during a job, \
             prefer a profile or a file"
                .into()
        } else {
            format!(
                "; check the credentials and what they may do, or set {ANONYMOUS}=1 for public data"
            )
        }
    }

    /// Has the next request build a store anew, from the files as they are then and with what
    /// `answer` teaches.
    fn discard(&self, store: &Arc<Store>, answer: Option<&Answer>) {
        let Connection { store: current, corrections } = &mut *self.connection.lock();
        current.take_if(|current| Arc::ptr_eq(current, store));
        let Some(answer) = answer else { return };
        let is_plain =
            |name: &&String| name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        if let Some(region) = answer.region.as_ref().filter(is_plain) {
            corrections.region = Some(region.clone());
        }
        corrections.needs_virtual_host |=
            answer.code.as_deref() == Some("PathStyleRequestNotAllowed");
    }
}

/// An object's tag without its quotes, which some listings leave out, or else its time.
fn version(tag: Option<&str>, modified_seconds: i64) -> String {
    match tag {
        Some(tag) => tag.trim_matches('"').to_owned(),
        None => format!("@{modified_seconds}"),
    }
}

fn version_of(object: &ObjectMeta) -> String {
    version(object.e_tag.as_deref(), object.last_modified.timestamp())
}

fn path(key: &str) -> Result<Path> {
    Path::parse(key).map_err(|error| Error::pipeline(ODD_KEY).caused_by(error))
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
