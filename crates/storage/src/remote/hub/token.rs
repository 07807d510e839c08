//! The user's token, from where `huggingface_hub` looks for it.

use std::io::ErrorKind;

use forebay_plan::{Error, Result};
use http::HeaderValue;
use parking_lot::Mutex;

use crate::remote::{Env, env::ANONYMOUS};

pub(super) struct Token {
    env: Env,
    header: Mutex<Result<Option<HeaderValue>>>,
}

impl Token {
    pub fn new(env: Env) -> Self {
        Self { header: Mutex::new(load(&env)), env }
    }

    /// The value of `Authorization`, if there is a token.
    pub fn header(&self) -> Result<Option<HeaderValue>> {
        let header = &mut *self.header.lock();
        if header.is_err() {
            *header = load(&self.env);
        }
        header.clone()
    }

    /// Reads the token again after a refusal, and tells whether there is one to try again with.
    pub fn reload(&self) -> bool {
        let header = load(&self.env);
        let has_token = matches!(header, Ok(Some(_)));
        *self.header.lock() = header;
        has_token
    }
}

fn load(env: &Env) -> Result<Option<HeaderValue>> {
    if env.is_set(ANONYMOUS) || env.is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    if let Some(token) = env.first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        return bearer(&token).map_err(|error| error.context("HF_TOKEN"));
    }
    let Some(path) = token_path(env) else { return Ok(None) };
    match std::fs::read_to_string(&path) {
        Ok(token) => bearer(&token).map_err(|error| error.context(path)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(Error::access(format!(
            "cannot read the hub's token from {path} ({error}); set HF_TOKEN, or \
             FOREBAY_ANONYMOUS=1 for public data"
        ))),
    }
}

/// The file that `hf auth login` writes.
fn token_path(env: &Env) -> Option<String> {
    let path = (env.get("HF_TOKEN_PATH"))
        .or_else(|| Some(env.get("HF_HOME")? + "/token"))
        .or_else(|| Some(env.get("XDG_CACHE_HOME")? + "/huggingface/token"))
        .unwrap_or_else(|| "~/.cache/huggingface/token".into());
    match path.strip_prefix("~/") {
        Some(rest) => env.in_home(rest),
        None => Some(path),
    }
}

fn bearer(token: &str) -> Result<Option<HeaderValue>> {
    let token = token.trim_start_matches('\u{feff}').trim();
    if token.is_empty() {
        return Ok(None);
    }
    let mut header = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| Error::access("the token must be one line of text; copy it again"))?;
    header.set_sensitive(true);
    Ok(Some(header))
}
