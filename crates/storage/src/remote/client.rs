//! The HTTP clients behind every request.

use std::{
    cell::RefCell,
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use forebay_plan::{Error, Result};
use object_store::{
    ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    },
};
use reqwest::Client;

use super::fault::{header, retry_after};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest silence in an answer.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// The answer to an upload comes only after its last byte, which may arrive as slowly as this.
const MIN_UPLOAD_BYTES_PER_SECOND: u32 = 128 << 10;

/// Four clients, each built on first use: with and without the proxy of `HTTPS_PROXY`, which is not
/// for loopback, and with and without a read timeout, which long uploads cannot have.
#[derive(Debug, Default)]
pub(super) struct Clients([[OnceLock<Result<Client>>; 2]; 2]);

impl Clients {
    /// The client to reach `url` with. It follows no redirects.
    pub fn get(&self, url: &str) -> Result<Client> {
        self.pick(url, Some(READ_TIMEOUT))
    }

    /// The same for object_store.
    pub fn connector(self: &Arc<Self>, url: &str) -> Result<Connector> {
        Ok(Connector { client: self.get(url)?, clients: self.clone(), url: url.into() })
    }

    fn pick(&self, url: &str, read_timeout: Option<Duration>) -> Result<Client> {
        let direct = reqwest::Url::parse(url).is_ok_and(|url| {
            let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        });
        let slot = &self.0[usize::from(direct)][usize::from(read_timeout.is_some())];
        slot.get_or_init(|| build(direct, read_timeout)).clone()
    }
}

fn build(direct: bool, read_timeout: Option<Duration>) -> Result<Client> {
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

/// What object_store's errors do not tell about the latest answer.
#[derive(Default)]
pub(super) struct Answer {
    /// `None` if no answer came.
    pub status: Option<http::StatusCode>,
    pub retry_after: Option<Duration>,
    pub region: Option<String>,
    /// The code in the body of a refusal, such as `ExpiredToken`.
    pub code: Option<String>,
}

tokio::task_local! {
    static ANSWER: RefCell<Answer>;
}

/// Runs a call to object_store, and gives the last answer that it got as well.
pub(super) async fn observe<T>(call: impl Future<Output = T>) -> (T, Answer) {
    ANSWER.scope(RefCell::default(), async { (call.await, ANSWER.with(RefCell::take)) }).await
}

/// Gives object_store one of our clients.
#[derive(Clone, Debug)]
pub(super) struct Connector {
    client: Client,
    clients: Arc<Clients>,
    url: String,
}

impl Connector {
    /// Sends a request, and fills `answer` with as much as comes back.
    async fn send_and_note(
        &self,
        request: HttpRequest,
        answer: &mut Answer,
    ) -> Result<HttpResponse, HttpError> {
        let response = self.send(request).await?;
        answer.status = Some(response.status());
        answer.retry_after = retry_after(response.headers());
        answer.region = header(response.headers(), "x-amz-bucket-region").map(str::to_owned);
        if !response.status().is_client_error() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await?;
        answer.code = error_code(&body);
        Ok(HttpResponse::from_parts(head, body.into()))
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let bytes = request.body().content_length() as f64;
        let sending = Duration::from_secs_f64(bytes) / MIN_UPLOAD_BYTES_PER_SECOND;
        if sending < Duration::from_secs(1) {
            return self.client.call(request).await;
        }
        let client = self.clients.pick(&self.url, None);
        let client = client.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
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
        let _ = ANSWER.try_with(|slot| slot.replace(answer));
        outcome
    }
}

/// The `Code` element of an error document, which S3, GCS and Azure write alike.
fn error_code(body: &[u8]) -> Option<String> {
    let body = String::from_utf8_lossy(body);
    let (_, rest) = body.split_once("<Code>")?;
    let (code, _) = rest.split_once('<')?;
    Some(code.to_owned())
}
