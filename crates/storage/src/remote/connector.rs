//! Sends the requests of object_store and reqsign, and notes what their errors leave out.

use std::{
    cell::RefCell,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_plan::{Error, causes};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header::ACCEPT_ENCODING};
use object_store::{
    ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    },
};

use super::{
    client::{Clients, READ_TIMEOUT, is_loopback, is_metadata_address},
    env::INSTANCE,
    fault::{header, retry_after},
};

/// The answer to an upload comes only after its last byte, which may arrive as slowly as this.
const MIN_UPLOAD_BYTES_PER_SECOND: u32 = 128 << 10;
/// object_store reads this as a listing with nothing in it, for any kind of store.
const EMPTY_LISTING: &[u8] = b"<Listing><Blobs/></Listing>";

/// How the latest request went.
#[derive(Default)]
pub(super) struct Answer {
    /// Where it went to. Empty if none was made.
    pub host: String,
    /// `None` if no answer came.
    pub status: Option<StatusCode>,
    pub retry_after: Option<Duration>,
    pub region: Option<String>,
    /// The code in the body of a refusal, such as `ExpiredToken`.
    pub code: Option<String>,
    /// Why no whole answer came.
    pub broken: Option<String>,
    /// Whether it was held back, because it was for a metadata address.
    pub is_withheld: bool,
}

tokio::task_local! {
    static ANSWER: RefCell<Answer>;
}

/// Runs a call to a library, and gives the last answer that it got as well.
pub(super) async fn observe<T>(call: impl Future<Output = T>) -> (T, Answer) {
    ANSWER.scope(RefCell::default(), async { (call.await, ANSWER.with(RefCell::take)) }).await
}

/// Among a request's extensions, it takes the body of a listing in object_store's place.
#[derive(Clone, Default)]
pub(super) struct ListingBody(pub Arc<OnceLock<Bytes>>);

/// Whom a connector talks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Peer {
    Bucket,
    /// A bucket that decompresses gzip-encoded objects, and then serves no ranges, unless the
    /// request accepts gzip.
    TranscodingBucket,
    /// A source of credentials.
    Issuer {
        may_be_metadata: bool,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Connector {
    clients: Arc<Clients>,
    peer: Peer,
}

impl Connector {
    pub fn new(clients: &Arc<Clients>, peer: Peer) -> Self {
        Self { clients: clients.clone(), peer }
    }

    /// Sends a request, and fills `answer` with as much as comes back.
    async fn send_and_note(
        &self,
        mut request: HttpRequest,
        answer: &mut Answer,
    ) -> Result<HttpResponse, HttpError> {
        let unsent = |error: Error| HttpError::new(HttpErrorKind::Unknown, error);
        // As the client will read it, so that no other spelling of an address gets past.
        let url = reqwest::Url::parse(&request.uri().to_string()).ok();
        answer.host = url.as_ref().and_then(|url| url.host_str()).unwrap_or_default().to_owned();
        // A proxy would see the tokens, and would answer with its own machine's identity.
        let mut direct = is_loopback(&answer.host);
        if let Peer::Issuer { may_be_metadata } = self.peer
            && is_metadata_address(&answer.host)
        {
            if !may_be_metadata {
                answer.is_withheld = true;
                return Err(unsent(Error::access(format!("{INSTANCE} is not set"))));
            }
            direct = true;
        }
        let listing = request.extensions_mut().remove::<ListingBody>();
        if self.peer == Peer::TranscodingBucket
            && listing.is_none()
            && request.method() != Method::PUT
        {
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }

        let (mut head, body) = self.send(request, direct).await?.into_parts();
        answer.status = Some(head.status);
        answer.retry_after = retry_after(&head.headers);
        answer.region = header(&head.headers, "x-amz-bucket-region").map(str::to_owned);
        drop_unreadable(&mut head.headers);
        if head.status.is_client_error() {
            let body = body.bytes().await?;
            answer.code = error_code(&body);
            return Ok(HttpResponse::from_parts(head, body.into()));
        }
        if let Some(listing) = listing.filter(|_| head.status.is_success()) {
            let _ = listing.0.set(body.bytes().await?);
            return Ok(HttpResponse::from_parts(head, Bytes::from_static(EMPTY_LISTING).into()));
        }
        Ok(HttpResponse::from_parts(head, body))
    }

    async fn send(&self, request: HttpRequest, direct: bool) -> Result<HttpResponse, HttpError> {
        let bytes = request.body().content_length() as f64;
        let sending = Duration::from_secs_f64(bytes) / MIN_UPLOAD_BYTES_PER_SECOND;
        let is_short = sending < Duration::from_secs(1);
        let client = self.clients.pick(direct, is_short.then_some(READ_TIMEOUT));
        let client = client.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        if is_short && !matches!(self.peer, Peer::Issuer { .. }) {
            return client.call(request).await;
        }
        let exchange = async {
            let (head, body) = client.call(request).await?.into_parts();
            Ok(HttpResponse::from_parts(head, body.bytes().await?.into()))
        };
        let answer = tokio::time::timeout(READ_TIMEOUT + sending, exchange).await;
        answer.map_err(|error| HttpError::new(HttpErrorKind::Timeout, error))?
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Connector {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let mut answer = Answer::default();
        let outcome = self.send_and_note(request, &mut answer).await;
        if let Err(error) = &outcome {
            // The outer messages repeat the URL, which may be signed.
            answer.broken = causes(error).last().map(|cause| cause.to_string().to_lowercase());
        }
        let _ = ANSWER.try_with(|slot| slot.replace(answer));
        outcome
    }
}

/// object_store fails on a header that is not ASCII, such as a file name in `Content-Disposition`.
fn drop_unreadable(headers: &mut HeaderMap) {
    let unreadable = headers.iter().filter(|(_, value)| value.to_str().is_err());
    for name in unreadable.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// The code in an error document: XML as the stores write it, or JSON as OAuth does. Nothing else
/// of a refusal is shown, since it may repeat a token.
fn error_code(body: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(body);
    let code = match text.split_once("<Code>") {
        Some((_, rest)) => rest.split_once('<')?.0.to_owned(),
        None => {
            serde_json::from_str::<serde_json::Value>(&text).ok()?["error"].as_str()?.to_owned()
        }
    };
    let is_name = code.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c));
    (is_name && code.len() <= 64).then_some(code)
}
