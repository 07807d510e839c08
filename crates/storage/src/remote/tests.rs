//! Requests to a loopback server that misbehaves on demand.

use std::{
    collections::{BTreeSet, VecDeque},
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
};

use forebay_plan::{ErrorKind, ErrorOrigin, causes};
use tokio::runtime::Handle;

use super::*;
use crate::{Allow, RangeReader, Request, Storage};

enum Step {
    Status(u16, &'static str),
    /// Sends half of the body and hangs up.
    Cut,
    /// Never answers.
    Stall,
    Redirect(String),
    Body(&'static str),
    /// Answers 400 with this body.
    BadRequest(&'static str),
}

#[derive(Default)]
struct Script {
    steps: VecDeque<Step>,
    tag: u32,
    /// The head of every request so far, in lowercase.
    seen: Vec<String>,
    stalled: Vec<TcpStream>,
}

struct Server {
    url: String,
    script: Arc<Mutex<Script>>,
}

fn content() -> Vec<u8> {
    (0..100_000u32).map(|n| (n % 251) as u8).collect()
}

impl Server {
    /// Serves `content` at every path, after playing the steps of its script.
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let script = Arc::<Mutex<Script>>::default();
        let shared = script.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| answer(stream, &mut shared.lock()));
        });
        Self { url, script }
    }

    fn play(&self, steps: impl IntoIterator<Item = Step>) {
        self.script.lock().steps.extend(steps);
    }

    fn last_request(&self) -> String {
        self.script.lock().seen.last().unwrap().clone()
    }

    /// Storage that sends every kind of request here, and sees no other variables than these.
    fn storage(&self, variables: &[(&str, &str)]) -> Storage {
        let endpoints = ["AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"];
        let all = (endpoints.map(|name| (name, &*self.url)).into_iter())
            .chain([("AZURE_STORAGE_ACCOUNT_NAME", "account")])
            .chain(variables.iter().copied());
        let all = all.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Storage::with_env(Handle::current(), Env(Some(Arc::new(all))))
    }
}

fn answer(mut stream: TcpStream, script: &mut Script) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let (head, content) = (head.to_lowercase(), content());
    let range = head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let range = range.map(|(first, last)| first.parse::<usize>().unwrap()..=last.parse().unwrap());
    let (mut status, mut headers, mut body) = match range {
        Some(range) => {
            let header =
                format!("content-range: bytes {}-{}/100000\r\n", range.start(), range.end());
            (206, header, &content[range])
        }
        None => (200, String::new(), &content[..]),
    };
    let mut sent = if head.starts_with("head") { 0 } else { body.len() };
    script.seen.push(head);
    match script.steps.pop_front() {
        Some(Step::Stall) => return script.stalled.push(stream),
        Some(Step::Cut) => sent /= 2,
        Some(Step::Status(code, header)) => (status, headers, body) = (code, header.into(), &[]),
        Some(Step::Redirect(to)) => {
            (status, headers, body) = (302, format!("location: {to}\r\n"), &[])
        }
        Some(Step::Body(text)) => body = text.as_bytes(),
        Some(Step::BadRequest(text)) => {
            status = 400;
            body = text.as_bytes();
            sent = body.len();
        }
        None => {}
    }
    let head = format!(
        "HTTP/1.1 {status} X\r\n{headers}etag: \"{}\"\r\ncontent-length: {}\r\n\
         last-modified: Mon, 01 Jan 2024 00:00:00 GMT\r\nconnection: close\r\n\r\n",
        script.tag,
        body.len()
    );
    let _ = stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat());
}

async fn find(storage: &Storage, url: &str, allow: &Allow) -> Result<File> {
    Ok(storage.list(&[url.to_owned()], allow, &crate::Filter::all()).await?.remove(0))
}

#[tokio::test]
async fn every_service_resumes_backs_off_hedges_and_notices_a_new_version() {
    let server = Server::new();
    for url in ["s3://b/a", "gs://b/a", "az://b/a", &format!("{}/a?signed=1", server.url)] {
        let storage = server.storage(&[]);
        let file = find(&storage, url, &Allow::all()).await.unwrap();
        assert!(!server.last_request().contains("authorization"));
        server.play([Step::Status(503, ""), Step::Cut, Step::Status(500, "")]);
        assert_eq!(storage.read(&file, 1000..3000).await.unwrap()[..], content()[1000..3000]);
        assert!(server.last_request().contains("bytes=2000-2999"), "{url}");
        assert_eq!((storage.stats().retries, storage.stats().throttles), (3, 1));

        let storage = server.storage(&[]);
        storage.read(&file, 0..10).await.unwrap();
        server.play([Step::Stall, Step::Status(500, "")]);
        assert_eq!(storage.read(&file, 5..9).await.unwrap()[..], content()[5..9]);
        assert!(storage.stats().hedges >= 2 && storage.stats().retries == 0);

        server.script.lock().tag += 1;
        let (error, replaced) =
            (storage.read(&file, 0..10).await.unwrap_err(), crate::replaced(url));
        assert!(error.to_string().starts_with(&replaced.to_string()), "{error}");
        assert_eq!((error.kind(), error.origin()), (replaced.kind(), replaced.origin()));
    }
}

#[tokio::test]
async fn close_ranges_share_a_request() {
    let server = Server::new();
    let storage = server.storage(&[]);
    let file = &find(&storage, "s3://b/a", &Allow::all()).await.unwrap();
    let ranges = [90_000..90_010, 1010..2000, 0..1000, 500..600, 7..7];
    let requests = ranges.clone().map(|range| Request { file, range });
    let mut got = vec![None; ranges.len()];
    let mut keep = |number: usize, buffer: Buffer| {
        got[number] = Some(buffer.to_vec());
        Ok(())
    };
    storage.read_each(&requests, &mut keep).await.unwrap();
    assert_eq!(
        got,
        ranges.map(|range| Some(content()[range.start as usize..range.end as usize].to_vec()))
    );
    assert_eq!(storage.stats().requests - storage.stats().hedges, 1 + 2);
}

#[tokio::test]
async fn a_store_that_stays_down_is_unavailable_and_a_denial_names_the_remedy() {
    let server = Server::new();
    let storage = server.storage(&[("FOREBAY_STORAGE_TIMEOUT", "0")]);
    server.play([Step::Status(500, "")]);
    let error = find(&storage, "s3://b/a", &Allow::all()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    assert_eq!(error.origin(), Some(ErrorOrigin::Storage));
    server.play((0..6).map(|_| Step::Status(403, "")));
    let error = find(&storage, "s3://b/a", &Allow::all()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Access && error.message().contains("FOREBAY_INSTANCE"));
    assert_eq!(error.origin(), Some(ErrorOrigin::Storage));
    assert!(causes(&error).any(|cause| cause.is::<object_store::Error>()));
}

#[tokio::test]
async fn the_code_in_a_bad_request_tells_that_credentials_have_expired() {
    let server = Server::new();
    let file = find(&server.storage(&[]), "s3://b/a", &Allow::all()).await.unwrap();
    let storage = server.storage(&[]);
    server.play((0..3).map(|_| Step::BadRequest("<Error><Code>ExpiredToken</Code></Error>")));
    let error = storage.read(&file, 0..10).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Access && error.message().contains("(ExpiredToken)"),
        "{error}"
    );
}

#[tokio::test]
async fn an_answer_that_breaks_off_keeps_its_cause() {
    let server = Server::new();
    let storage = server.storage(&[("FOREBAY_STORAGE_TIMEOUT", "0")]);
    let file = find(&storage, &format!("{}/a", server.url), &Allow::all()).await.unwrap();
    server.play([Step::Cut]);
    let error = storage.read(&file, 1000..3000).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.origin()),
        (ErrorKind::Unavailable, Some(ErrorOrigin::Storage))
    );
    assert!(causes(&error).any(|cause| cause.is::<reqwest::Error>()));
}

#[tokio::test]
async fn a_profile_signs_for_the_region_that_the_store_names() {
    let (server, home) = (Server::new(), tempfile::tempdir().unwrap());
    let write =
        |name: &str, text: &str| crate::local::put(&home.path().join(name), text.as_bytes());
    write(".aws/config", "[default]\nregion=no\n[profile lab]\r\nregion = eu-west-1\r\n").unwrap();
    write(".aws/credentials", "[lab]\naws_access_key_id = key\naws_secret_access_key = a=b")
        .unwrap();
    let home = ("HOME", home.path().to_str().unwrap());
    let storage = server.storage(&[home, ("AWS_PROFILE", "lab")]);
    server.play([Step::Status(301, "x-amz-bucket-region: ap-east-1\r\n")]);
    find(&storage, "s3://b/a", &Allow::all()).await.unwrap();
    let seen = server.script.lock().seen.clone();
    assert!(seen[0].contains("credential=key/") && seen[0].contains("/eu-west-1/s3/"));
    assert!(seen[1].contains("/ap-east-1/s3/"));
    let storage = server.storage(&[home, ("AWS_PROFILE", "typo")]);
    let error = find(&storage, "s3://b/a", &Allow::all()).await.unwrap_err();
    assert!(error.message().contains("no AWS profile"), "{error}");
}

#[tokio::test]
async fn redirects_stay_within_allow() {
    let (server, other) = (Server::new(), Server::new());
    let (storage, url) = (server.storage(&[]), format!("{}/data/a", server.url));
    let allow = Allow::prefixes(&[format!("{}/data", server.url)]).unwrap();
    let outside = || Step::Redirect(format!("{}/data/a", other.url));
    for step in [outside(), Step::Redirect("../secret".into())] {
        server.play([step]);
        assert_eq!(find(&storage, &url, &allow).await.unwrap_err().kind(), ErrorKind::Access);
    }
    server.play([Step::Redirect("b".into())]);
    let file = find(&storage, &url, &allow).await.unwrap();
    server.play([Step::Redirect("c?signed".into())]);
    assert_eq!(storage.read(&file, 0..9).await.unwrap()[..], content()[..9]);
    // The kept target is asked first, and then the file's own URL.
    server.play([outside(), outside()]);
    assert_eq!(storage.read(&file, 0..9).await.unwrap_err().kind(), ErrorKind::Access);
    assert!(other.script.lock().seen.is_empty());

    server.play([outside()]);
    assert!(find(&storage, &url, &Allow::all()).await.is_ok());
}

#[tokio::test]
async fn a_listing_that_repeats_a_page_is_an_error() {
    const PAGE: &str = "<ListBucketResult>\
        <NextContinuationToken>same</NextContinuationToken></ListBucketResult>";
    let (server, allow) = (Server::new(), Allow::all());
    let storage = server.storage(&[]);
    server.play([PAGE; 4].map(Step::Body));
    let files = find(&storage, "s3://b/photos/", &allow).await.unwrap_err();
    let folders = storage.subfolders("s3://b/photos/", &allow).await.unwrap_err();
    for error in [files, folders] {
        assert!(error.to_string().contains("repeats a page"), "{error}");
    }
}

#[tokio::test]
async fn a_range_reader_asks_ahead_for_each_byte_once_and_keeps_storage_faults() {
    let server = Server::new();
    let storage = server.storage(&[]);
    let file = find(&storage, "s3://b/a", &Allow::all()).await.unwrap();
    let open = storage.open(&file).await.unwrap();
    let ranges_asked = |script: &Script| {
        let range = |head: &String| {
            let range = head.lines().find_map(|line| line.strip_prefix("range: bytes="))?;
            let (first, last) = range.split_once('-')?;
            Some((first.parse::<u64>().ok()?, last.parse::<u64>().ok()? + 1))
        };
        // A set, since a slow request may be sent twice.
        Vec::from_iter(BTreeSet::from_iter(script.seen.iter().filter_map(range)))
    };
    server.script.lock().seen.clear();
    let mut reader = RangeReader::new(&open, 1000..60_000, 20_000);
    let read = move || {
        let mut bytes = vec![0; 59_000];
        // The second read is longer than the budget.
        for part in [0..10, 10..45_000, 45_000..59_000] {
            reader.read_exact(&mut bytes[part]).unwrap();
        }
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
        bytes
    };
    assert_eq!(storage.unblock(read).await.unwrap(), content()[1000..60_000]);
    let asked = ranges_asked(&server.script.lock());
    assert_eq!(asked[..2], [(1000, 11_000), (11_000, 21_000)]);
    assert!(asked.windows(2).all(|pair| pair[0].1 == pair[1].0), "{asked:?}");
    assert_eq!(asked.last().unwrap().1, 60_000);

    server.script.lock().tag += 1;
    let mut reader = RangeReader::new(&open, 0..100, 1000);
    let error = storage.unblock(move || reader.read(&mut [0])).await.unwrap().unwrap_err();
    assert_eq!(crate::from_io(error), crate::replaced(&file.url));
}
