//! Single requests to a web server.
//!
//! object_store's HTTP client drops the query of a signed URL and follows any redirect, so this
//! uses reqwest directly.
//!
//! A file's version is its tag or its date, and then one line for each allowed prefix that it was
//! redirected to when it was listed. That is how `--allow` still binds a worker's reads.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use forebay_plan::{Error, File, Result};
use reqwest::{RequestBuilder, Response, StatusCode, Url};

use super::{
    Append, Fault,
    client::Clients,
    fault::{header, retry_after},
};
use crate::{Allow, allow::covers, whole::check_size};

pub(super) const MAX_REDIRECTS: usize = 10;
/// The largest file to take from a server that sends all of it for every range.
const MAX_RANGELESS_BYTES: u64 = 16 << 20;

pub(super) struct Web(Arc<Clients>);

impl Web {
    pub fn new(clients: Arc<Clients>) -> Self {
        Self(clients)
    }

    /// Asks for one byte rather than for the headers, since a signed URL permits only GET.
    pub async fn head(&self, url: &str, allow: &Allow) -> Result<Option<File>, Fault> {
        let mut redirects = String::new();
        let mut follow = |to: &str| {
            redirects = format!("{redirects}\n{}", allow.prefix_of(to)?);
            Ok(())
        };
        let response = self.send(url, Some(0..1), &mut follow).await?;
        let size = match response.status() {
            StatusCode::NOT_FOUND | StatusCode::GONE => return Ok(None),
            StatusCode::RANGE_NOT_SATISFIABLE => 0,
            _ => span(&response)?.1,
        };
        if response.status() == StatusCode::OK && size > MAX_RANGELESS_BYTES {
            let message = "the server does not serve byte ranges; download the file first";
            return Err(Error::pipeline(message).into());
        }
        let version = format!("{}{redirects}", validator(&response));
        if response.status() == StatusCode::PARTIAL_CONTENT && response.content_length() == Some(1)
        {
            // Finishing the answer keeps the connection.
            let _ = response.bytes().await;
        }
        Ok(Some(File { url: url.to_owned(), size, version }))
    }

    pub async fn get(&self, url: &str, allow: &Allow, limit: u64) -> Result<Option<Bytes>, Fault> {
        let response = self.send(url, None, &mut |to| allow.prefix_of(to).map(drop)).await?;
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
        let mut lines = file.version.split('\n');
        let version = lines.next().unwrap_or_default();
        let mut follow = |to: &str| {
            if lines.clone().any(|prefix| covers(prefix, to)) {
                return Ok(());
            }
            Err(Error::access(
                "the server now redirects to a location that was not checked against --allow \
                 when the job began; start the job again",
            ))
        };
        let response = self.send(&file.url, Some(range.clone()), &mut follow).await?;
        let (start, size) = span(&response)?;
        if size != file.size || validator(&response) != version {
            return Err(Fault::Gone);
        }
        copy_body(response, start, range, append).await
    }

    /// The answer after every redirect, each of which `follow` has to accept first.
    async fn send(
        &self,
        url: &str,
        range: Option<Range<u64>>,
        follow: &mut (dyn FnMut(&str) -> Result<()> + Send),
    ) -> Result<Response, Fault> {
        let invalid =
            |error| Error::pipeline(format!("the URL is not valid: {error}")).caused_by(error);
        let mut url = Url::parse(url).map_err(invalid)?;
        for _ in 0..=MAX_REDIRECTS {
            let request = request(&self.0, &url, range.as_ref())?;
            let response = request.send().await.map_err(Fault::of_reqwest)?;
            match header(response.headers(), "location") {
                Some(to) if response.status().is_redirection() => {
                    url = url.join(to).map_err(invalid)?;
                    // --allow does not cover the query, which may be a secret.
                    follow(url.as_str().split(['?', '#']).next().unwrap_or_default())?;
                }
                _ => return Ok(response),
            }
        }
        Err(too_many_redirects())
    }
}

/// A request for the bytes as they are stored.
pub(super) fn request(
    clients: &Clients,
    url: &Url,
    range: Option<&Range<u64>>,
) -> Result<RequestBuilder> {
    let request = clients.get(url.as_str())?.get(url.clone()).header("accept-encoding", "identity");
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
