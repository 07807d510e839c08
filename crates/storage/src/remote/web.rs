//! Single requests to a web server.
//!
//! object_store's HTTP client drops the query of a signed URL and follows any redirect, so this
//! uses reqwest directly.
//!
//! A file's version is its tag or its date, and then one line for each allowed prefix that it was
//! redirected to when it was listed. That is how `--allow` still binds a worker's reads.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use forebay_plan::{Error, File, Result, shown_url, unsigned_url};
use reqwest::{RequestBuilder, Response, StatusCode, Url};

use super::{
    Append, Env, Fault,
    client::{Clients, is_metadata_address},
    fault::{header, retry_after},
    rate_limit::{RateLimit, time_to_renewal},
    redirects::Redirects,
};
use crate::{Allow, allow::covers, whole::check_size};

pub(super) const MAX_REDIRECTS: usize = 10;
/// The largest file to take from a server that sends all of it for every range.
const MAX_RANGELESS_BYTES: u64 = 16 << 20;
/// A shorter `Retry-After` speaks of a passing overload, and not of a quota.
const MIN_QUOTA_WAIT: Duration = Duration::from_secs(10);

/// Accepts or refuses the target of a redirect.
type Follow<'a> = &'a (dyn Fn(&str) -> Result<()> + Sync);

pub(super) struct Web {
    clients: Arc<Clients>,
    /// Whether files are told apart by their size alone.
    ignores_tags: bool,
    /// Whether this process lists the host with no `--allow`, as an embedded loader does.
    is_unrestricted: AtomicBool,
    redirects: Redirects,
    rate_limit: RateLimit,
}

impl Web {
    /// `root` is the scheme and the host.
    pub fn new(root: &str, env: &Env, clients: Arc<Clients>) -> Self {
        Self {
            clients,
            ignores_tags: env.is_set("FOREBAY_IGNORE_ETAGS"),
            is_unrestricted: AtomicBool::new(false),
            redirects: Redirects::default(),
            rate_limit: RateLimit::new(shown_url(root), "copy the data to a bucket or a disk"),
        }
    }

    /// Completes "waiting for ...", if the host's rate limit is holding requests back.
    pub fn waiting_for(&self) -> Option<String> {
        self.rate_limit.waiting_for()
    }

    /// Asks for one byte rather than for the headers, since a signed URL permits only GET.
    pub async fn head(&self, url: &str, allow: &Allow) -> Result<Option<File>, Fault> {
        self.is_unrestricted.store(allow.is_all(), Relaxed);
        let prefixes = parking_lot::Mutex::new(String::new());
        let follow = |to: &str| {
            prefixes.lock().extend(["\n", allow.prefix_of(to)?]);
            Ok(())
        };
        let response = self.send(url, Some(&(0..1)), &follow).await?;
        let size = match response.status() {
            StatusCode::NOT_FOUND | StatusCode::GONE => return Ok(None),
            StatusCode::RANGE_NOT_SATISFIABLE => 0,
            _ => span(&response)?.1,
        };
        if response.status() == StatusCode::OK && size > MAX_RANGELESS_BYTES {
            let message = "the server does not serve byte ranges; download the file first";
            return Err(Error::pipeline(message).into());
        }
        let tag = if self.ignores_tags { "" } else { validator(&response) };
        let version = format!("{tag}{}", prefixes.into_inner());
        finish(response).await;
        Ok(Some(File { url: url.to_owned(), size, version }))
    }

    pub async fn get(&self, url: &str, allow: &Allow, limit: u64) -> Result<Option<Bytes>, Fault> {
        let response = self.send(url, None, &|to| allow.prefix_of(to).map(drop)).await?;
        if matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::GONE) {
            return Ok(None);
        }
        succeeded(&response)?;
        whole_body(response, limit).await.map(Some)
    }

    pub async fn read(
        &self,
        file: &File,
        range: Range<u64>,
        append: Append<'_>,
    ) -> Result<(), Fault> {
        let (tag, prefixes) = file.version.split_once('\n').unwrap_or((&file.version, ""));
        let follow = |to: &str| {
            if self.is_unrestricted.load(Relaxed) || prefixes.lines().any(|own| covers(own, to)) {
                return Ok(());
            }
            Err(Error::access(
                "the server now redirects to a location that was not checked against --allow \
                 when the job began; start the job again",
            ))
        };
        let response = if prefixes.is_empty() {
            self.send(&file.url, Some(&range), &follow).await?
        } else {
            self.send_redirected(file, &range, &follow).await?
        };
        let (start, size) = span(&response)?;
        if size != file.size {
            return Err(Fault::Gone);
        }
        if !tag.is_empty() && validator(&response) != tag {
            let message = "the file was changed or removed after the job began; start the job \
                 again, with FOREBAY_IGNORE_ETAGS=1 if mirrors give the same bytes other tags";
            return Err(Error::data(message).into());
        }
        copy_body(response, start, range, append).await
    }

    /// Goes straight to where the file was last redirected to, for as long as it is served there.
    async fn send_redirected(
        &self,
        file: &File,
        range: &Range<u64>,
        follow: Follow<'_>,
    ) -> Result<Response, Fault> {
        let slot = self.redirects.slot(file);
        let known = slot.lock().await.clone();
        if let Some(target) = &known {
            match self.follow_redirects(target.clone(), Some(range), follow, None).await {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(busy) if matches!(busy.status().as_u16(), 429 | 503) => return Ok(busy),
                // Its signature has expired, or that mirror is down.
                _ => {}
            }
        }
        // Other reads of the file wait here while one of them asks where it is.
        let mut latest = slot.lock().await;
        if let Some(target) = latest.clone().filter(|target| Some(target) != known.as_ref()) {
            drop(latest);
            return self.follow_redirects(target, Some(range), follow, None).await;
        }
        *latest = None;
        let response = self.send(&file.url, Some(range), follow).await?;
        *latest = response.status().is_success().then(|| response.url().clone());
        Ok(response)
    }

    /// Asks this host, within its rate limit, and gives the answer after every redirect.
    async fn send(
        &self,
        url: &str,
        range: Option<&Range<u64>>,
        follow: Follow<'_>,
    ) -> Result<Response, Fault> {
        self.rate_limit.check()?;
        let parsed = Url::parse(url).map_err(invalid)?;
        let response = self.follow_redirects(parsed, range, follow, Some(&self.rate_limit)).await?;
        match response.status().as_u16() {
            429 => self.rate_limit.check()?,
            status @ (400 | 401 | 403) if unsigned_url(url) != url => {
                return Err(Error::access(format!(
                    "the server answered {status}; if the URL has expired, sign it again, and \
                     load the saved state into a new loader"
                ))
                .into());
            }
            _ => {}
        }
        Ok(response)
    }

    /// `rate_limit` hears of a quota that the first answer says is used up.
    async fn follow_redirects(
        &self,
        mut url: Url,
        range: Option<&Range<u64>>,
        follow: Follow<'_>,
        mut rate_limit: Option<&RateLimit>,
    ) -> Result<Response, Fault> {
        for _ in 0..=MAX_REDIRECTS {
            let request = request(&self.clients, &url, range)?;
            let response = request.send().await.map_err(Fault::of_reqwest)?;
            let headers = response.headers();
            let tells_of_quota =
                time_to_renewal(headers).is_some() || retry_after(headers) >= Some(MIN_QUOTA_WAIT);
            if let Some(limit) = rate_limit.take().filter(|_| tells_of_quota) {
                limit.note(response.status(), headers);
            }
            match header(headers, "location") {
                Some(to) if response.status().is_redirection() => {
                    url = url.join(to).map_err(invalid)?;
                    if url.host_str().is_some_and(is_metadata_address) {
                        let message = "the server redirects to a cloud's metadata address";
                        return Err(Error::access(message).into());
                    }
                    // --allow does not cover the query, which may be a secret.
                    follow(url.as_str().split(['?', '#']).next().unwrap_or_default())?;
                }
                _ => return Ok(response),
            }
            finish(response).await;
        }
        Err(too_many_redirects())
    }
}

fn invalid(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::pipeline(format!("the URL is not valid: {error}")).caused_by(error)
}

/// Reads a short answer to its end, which keeps the connection.
async fn finish(response: Response) {
    if response.content_length().is_some_and(|bytes| bytes <= 16 << 10) {
        let _ = response.bytes().await;
    }
}

/// A request for the bytes as they are stored.
pub(super) fn request(
    clients: &Clients,
    url: &Url,
    range: Option<&Range<u64>>,
) -> Result<RequestBuilder> {
    let request = clients
        .get(url.host_str().unwrap_or_default())?
        .get(url.clone())
        .header("accept-encoding", "identity");
    Ok(match range {
        Some(range) => request.header("range", format!("bytes={}-{}", range.start, range.end - 1)),
        None => request,
    })
}

/// Appends `range` from an answer that begins at `start` in the file.
pub(super) async fn copy_body(
    mut response: Response,
    start: u64,
    range: Range<u64>,
    append: Append<'_>,
) -> Result<(), Fault> {
    let wrong = || Error::unavailable("the server sent other bytes than were asked for");
    let mut unwanted = range.start.checked_sub(start).ok_or_else(wrong)?;
    while let Some(bytes) = response.chunk().await.map_err(Fault::of_reqwest)? {
        let skip = unwanted.min(bytes.len() as u64);
        unwanted -= skip;
        if append(&bytes[skip as usize..]) {
            break;
        }
    }
    Ok(())
}

/// An answer's body, unless that has over `limit` bytes.
pub(super) async fn whole_body(mut response: Response, limit: u64) -> Result<Bytes, Fault> {
    check_size(response.content_length().unwrap_or(0), limit)?;
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.map_err(Fault::of_reqwest)? {
        check_size((body.len() + bytes.len()) as u64, limit)?;
        body.extend_from_slice(&bytes);
    }
    Ok(body.into())
}

pub(super) fn too_many_redirects() -> Fault {
    Error::unavailable(format!("the server redirects over {MAX_REDIRECTS} times")).into()
}

fn succeeded(response: &Response) -> Result<(), Fault> {
    match response.status() {
        StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(()),
        status => Err(Fault::of_status(status, retry_after(response.headers()))),
    }
}

/// Where the answer starts in the file, and the file's size.
pub(super) fn span(response: &Response) -> Result<(u64, u64), Fault> {
    succeeded(response)?;
    let partial = || {
        let range = header(response.headers(), "content-range")?.strip_prefix("bytes ")?;
        Some((range.split_once('-')?.0.parse().ok()?, range.split_once('/')?.1.parse().ok()?))
    };
    let whole = response.status() == StatusCode::OK;
    let span = if whole { response.content_length().map(|size| (0, size)) } else { partial() };
    let message = "the server does not tell the file's size; download the file first";
    Ok(span.ok_or_else(|| Error::pipeline(message))?)
}

fn validator(response: &Response) -> &str {
    let get = |name| header(response.headers(), name);
    get("etag").or_else(|| get("last-modified")).unwrap_or_default().trim_start_matches("W/")
}
