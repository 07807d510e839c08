//! Single requests to the Hugging Face Hub, and to the CDN that it redirects to.
//!
//! A file's URL keeps the revision as its user spelled it. Its version holds the id of its content
//! and the commit that it was listed at, which is the one that every read asks for.

mod listing;
mod refusal;
mod token;

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use forebay_plan::{Error, File, Result};
use reqwest::{Response, StatusCode, Url};

pub(super) use self::listing::Lister;
pub(crate) use self::listing::Snapshots;
use self::token::Token;
use super::{
    Append, Env, Fault,
    client::Clients,
    fault::{header, retry_after},
    rate_limit::RateLimit,
    redirects::Redirects,
    web::{self, MAX_REDIRECTS},
};
use crate::{
    hub_address::{Address, MODELS},
    stats::Counters,
};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

pub(super) struct Hub {
    /// `HF_ENDPOINT`. Only its scheme, host and port get the token.
    base: Url,
    token: Token,
    clients: Arc<Clients>,
    counters: Arc<Counters>,
    /// The hub counts listings and downloads apart.
    api_limit: RateLimit,
    download_limit: RateLimit,
    signed_urls: Redirects,
}

/// Where a request to the hub ended.
enum Reply {
    /// The hub itself answered, perhaps with a refusal.
    Answer(Response),
    /// The hub redirected to another host.
    Elsewhere(Url),
}

impl Hub {
    pub fn new(env: Env, clients: Arc<Clients>, counters: Arc<Counters>) -> Result<Self> {
        let endpoint = env.get("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let base = Url::parse(&endpoint).ok().filter(is_http).ok_or_else(|| {
            Error::pipeline(format!("HF_ENDPOINT must be a URL such as {DEFAULT_ENDPOINT}"))
        })?;
        let remedy = "the limit is higher with HF_TOKEN, and larger files need fewer requests";
        let rate_limit = || RateLimit::new("the Hugging Face Hub", remedy);
        Ok(Self {
            base,
            token: Token::new(env),
            clients,
            counters,
            api_limit: rate_limit(),
            download_limit: rate_limit(),
            signed_urls: Redirects::default(),
        })
    }

    /// Completes "waiting for ...", if the rate limit is holding requests back.
    pub fn waiting_for(&self) -> Option<String> {
        self.download_limit.waiting_for().or_else(|| self.api_limit.waiting_for())
    }

    /// A whole file, at whichever commit its revision names now.
    pub async fn get(&self, url: &str, limit: u64) -> Result<Option<Bytes>, Fault> {
        let address = Address::parse(url)?;
        let url = self.download_url(&address, &address.revision);
        let response = self.fetch(url, &self.download_limit).await?;
        if refusal::is_missing_entry(&response) {
            return Ok(None);
        }
        self.check(&response, &address)?;
        web::whole_body(response, limit).await.map(Some)
    }

    pub async fn read(
        &self,
        file: &File,
        range: Range<u64>,
        append: Append<'_>,
    ) -> Result<(), Fault> {
        let response = self.request_range(file, &range).await?;
        let (start, size) = match response.status() {
            StatusCode::OK => (0, response.content_length().unwrap_or(file.size)),
            _ => web::span(&response)?,
        };
        if size != file.size {
            return Err(Fault::Gone);
        }
        web::copy_body(response, start, range, append).await
    }

    /// A successful answer to a request for `range`. The hub is asked where the file is only if
    /// that is not known.
    async fn request_range(&self, file: &File, range: &Range<u64>) -> Result<Response, Fault> {
        let address = Address::parse(&file.url)?;
        let slot = self.signed_urls.slot(file);
        // Other reads of the file wait here while the first one resolves it.
        let mut known = slot.lock().await;
        let (url, reply) = match known.clone() {
            Some(url) => (url, None),
            None => {
                let commit = file.commit().ok_or(Fault::Gone)?;
                let url = self.download_url(&address, commit);
                let reply = self.ask_hub(url, Some(range), &self.download_limit).await?;
                let url = match &reply {
                    Reply::Elsewhere(url) => url.clone(),
                    Reply::Answer(response) => {
                        self.check_download(response, &address)?;
                        response.url().clone()
                    }
                };
                (known.insert(url).clone(), Some(reply))
            }
        };
        drop(known);

        let reply = match reply {
            Some(reply) => reply,
            None => self.ask_hub(url.clone(), Some(range), &self.download_limit).await?,
        };
        let response = self.follow(reply, Some(range)).await?;
        let status = response.status();
        // Waiting for a refusal needs no clock that agrees with the CDN's, and suits any signature.
        if matches!(status.as_u16(), 400 | 401 | 403 | 404 | 410) {
            slot.lock().await.take_if(|known| *known == url);
            return Err(Fault::Stale(Error::access(format!(
                "the hub's download server answered {}, even to a new link; check that no proxy \
                 blocks {}",
                status.as_u16(),
                response.url().host_str().unwrap_or_default()
            ))));
        }
        self.check(&response, &address)?;
        Ok(response)
    }

    /// As [`Hub::check`], for a file that has been listed, and so did exist.
    fn check_download(&self, response: &Response, address: &Address) -> Result<(), Fault> {
        if refusal::is_missing_entry(response) || refusal::is_missing_revision(response) {
            return Err(Fault::Gone);
        }
        self.check(response, address)
    }

    /// Turns an unsuccessful answer into its fault.
    fn check(&self, response: &Response, address: &Address) -> Result<(), Fault> {
        if response.status().is_success() {
            return Ok(());
        }
        let has_token = self.token.header()?.is_some();
        match refusal::explain(response, address, has_token) {
            Some(error) if self.token.reload() => Err(Fault::Stale(error)),
            Some(error) => Err(error.into()),
            None => Err(Fault::of_status(response.status(), retry_after(response.headers()))),
        }
    }

    /// The answer to `url` after every redirect.
    async fn fetch(&self, url: Url, limit: &RateLimit) -> Result<Response, Fault> {
        self.follow(self.ask_hub(url, None, limit).await?, None).await
    }

    /// Follows `url` for as long as it stays on the hub. This alone sends the token.
    async fn ask_hub(
        &self,
        mut url: Url,
        range: Option<&Range<u64>>,
        limit: &RateLimit,
    ) -> Result<Reply, Fault> {
        if self.is_own(&url) {
            limit.check()?;
        }
        for _ in 0..=MAX_REDIRECTS {
            if !self.is_own(&url) {
                return Ok(Reply::Elsewhere(url));
            }
            let mut request = web::request(&self.clients, &url, range)?;
            if let Some(token) = self.token.header()? {
                request = request.header("authorization", token);
            }
            let response = request.send().await.map_err(Fault::of_reqwest)?;
            let is_paused = limit.note(response.status(), response.headers());
            if is_paused && response.status() == StatusCode::TOO_MANY_REQUESTS {
                self.counters.throttles.fetch_add(1, Relaxed);
                limit.check()?;
            }
            match redirect(&response)? {
                Some(next) => url = next,
                None => return Ok(Reply::Answer(response)),
            }
            // Finishing the answer keeps the connection.
            let _ = response.bytes().await;
        }
        Err(web::too_many_redirects())
    }

    /// Follows a reply to its answer, with no token.
    async fn follow(&self, reply: Reply, range: Option<&Range<u64>>) -> Result<Response, Fault> {
        let mut url = match reply {
            Reply::Answer(response) => return Ok(response),
            Reply::Elsewhere(url) => url,
        };
        for _ in 0..=MAX_REDIRECTS {
            let request = web::request(&self.clients, &url, range)?;
            let response = request.send().await.map_err(Fault::of_reqwest)?;
            match redirect(&response)? {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(web::too_many_redirects())
    }

    fn is_own(&self, url: &Url) -> bool {
        url.origin() == self.base.origin()
    }

    /// The URL of a path on the hub. Each part is percent-encoded, slashes included.
    fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(parts);
        url
    }

    fn download_url(&self, address: &Address, revision: &str) -> Url {
        let kind = Some(address.kind).filter(|kind| *kind != MODELS);
        let repository = [address.owner, address.name, "resolve", revision];
        self.url(kind.into_iter().chain(repository).chain(address.path.iter().copied()))
    }
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Where an answer redirects to, if it does. Errors leave the URL out, since it may be signed.
fn redirect(response: &Response) -> Result<Option<Url>> {
    let location = header(response.headers(), "location");
    let Some(location) = location.filter(|_| response.status().is_redirection()) else {
        return Ok(None);
    };
    let from = response.url();
    match from.join(location) {
        Ok(to) if to.scheme() == "https" || to.scheme() == from.scheme() => Ok(Some(to)),
        _ => Err(Error::unavailable(
            "the hub redirects to a URL that is invalid or not HTTPS; check HF_ENDPOINT",
        )),
    }
}
