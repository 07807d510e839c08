//! The HTTP clients behind every request.

use std::{cell::RefCell, net::IpAddr, sync::OnceLock, time::Duration};

use async_trait::async_trait;
use forebay_plan::{Error, Result};
use object_store::{
    ClientOptions,
    client::{HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService},
};
use reqwest::Client;

use super::fault::{header, retry_after};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest silence in an answer.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// One client that honours `HTTPS_PROXY` and its kin, and one for this host that does not.
#[derive(Default)]
pub(super) struct Clients([OnceLock<Result<Client>>; 2]);

impl Clients {
    /// The client to reach `url` with. It follows no redirects.
    pub fn get(&self, url: &str) -> Result<Client> {
        let direct = reqwest::Url::parse(url).is_ok_and(|url| {
            let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        });
        self.0[usize::from(direct)].get_or_init(|| build(direct)).clone()
    }
}

fn build(direct: bool) -> Result<Client> {
    // It fails only if the program has installed a provider already.
    #[allow(deprecated, reason = "ring is the provider that needs only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = || {
        // HTTP/2 would put every request on one connection, which stores limit in speed.
        let builder = Client::builder()
            .http1_only()
            .user_agent(concat!("forebay/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .pool_idle_timeout(Duration::from_secs(15));
        if direct { builder.no_proxy() } else { builder }
    };
    // A host with no root certificates can still use plain HTTP.
    (builder().build().or_else(|_| builder().tls_certs_only([]).build()))
        .map_err(|error| Error::internal(format!("cannot make an HTTP client: {error}")))
}

/// What object_store's errors do not tell about the latest answer.
#[derive(Default)]
pub(super) struct Answer {
    /// `None` if no answer came.
    pub status: Option<http::StatusCode>,
    pub retry_after: Option<Duration>,
    pub region: Option<String>,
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
pub(super) struct Connector(pub Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Connector {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let outcome = self.0.call(request).await;
        let answer = outcome.as_ref().map(|response| Answer {
            status: Some(response.status()),
            retry_after: retry_after(response.headers()),
            region: header(response.headers(), "x-amz-bucket-region").map(str::to_owned),
        });
        let _ = ANSWER.try_with(|slot| slot.replace(answer.unwrap_or_default()));
        outcome
    }
}
