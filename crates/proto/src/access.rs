//! Tokens and certificates: where they come from, and what each end does with them.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use forebay_plan::{Error, Result, decode_text, digest};
use http::HeaderValue;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, Server, ServerTlsConfig};

use crate::failures::root_cause;

/// A token travels in HTTP/2 headers, which peers limit to about 8 KiB.
const MAX_TOKEN_BYTES: usize = 4096;
const SCHEME: &str = "Bearer ";

/// Text that is never printed.
#[derive(Clone)]
pub struct Secret(String);

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// Where a process's credentials are.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// The token, unless there is a `token_file`.
    pub token: Option<Secret>,
    /// A file with one token a line. The first is sent, and any is accepted.
    pub token_file: Option<PathBuf>,
    /// This process's certificate chain.
    pub tls_cert: Option<PathBuf>,
    /// That certificate's key.
    pub tls_key: Option<PathBuf>,
    /// The authorities that sign its peers' certificates.
    pub tls_ca: Option<PathBuf>,
}

impl Sources {
    /// What the `FOREBAY_TOKEN*` and `FOREBAY_TLS_*` variables say.
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        Self {
            token: variable("FOREBAY_TOKEN").map(|token| Secret(token.to_string_lossy().into())),
            token_file: variable("FOREBAY_TOKEN_FILE").map(Into::into),
            tls_cert: variable("FOREBAY_TLS_CERT").map(Into::into),
            tls_key: variable("FOREBAY_TLS_KEY").map(Into::into),
            tls_ca: variable("FOREBAY_TLS_CA").map(Into::into),
        }
    }

    /// Reads the files.
    pub fn load(&self) -> Result<Credentials> {
        let current = Mutex::new(Arc::new(self.read()?));
        Ok(Credentials(Arc::new(Shared {
            sources: self.clone(),
            current,
            problem: Mutex::default(),
        })))
    }

    fn read(&self) -> Result<Secrets> {
        let tokens = match (&self.token_file, &self.token) {
            // The error does not name the file, in case the token itself was given as its name.
            (Some(path), _) => {
                let bytes = std::fs::read(path).map_err(|error| {
                    Error::access(format!("cannot read the token file: {error}")).caused_by(error)
                })?;
                let tokens = parse_tokens(&bytes)?;
                if tokens.is_empty() {
                    return Err(Error::access("the token file is empty"));
                }
                tokens
            }
            (None, Some(Secret(text))) => match parse_tokens(text.as_bytes())? {
                tokens if tokens.is_empty() && !text.is_empty() => {
                    return Err(Error::access("the token is blank"));
                }
                tokens => tokens,
            },
            (None, None) => Vec::new(),
        };
        let identity = match (&self.tls_cert, &self.tls_key) {
            (Some(cert), Some(key)) => Some((pem(cert, "CERTIFICATE")?, pem(key, "PRIVATE KEY")?)),
            (None, None) => None,
            _ => {
                return Err(Error::access(
                    "a certificate and its key go together; set both FOREBAY_TLS_CERT and \
                     FOREBAY_TLS_KEY, or --tls-cert and --tls-key",
                ));
            }
        };
        let authorities = self.tls_ca.as_ref().map(|path| pem(path, "CERTIFICATE")).transpose()?;
        Ok(Secrets { tokens, tls: TlsFiles { identity, authorities } })
    }
}

/// The `authorization` header for the token on each line.
fn parse_tokens(bytes: &[u8]) -> Result<Vec<HeaderValue>> {
    let text = decode_text(bytes).text;
    text.lines().map(str::trim).filter(|line| !line.is_empty()).map(parse_token).collect()
}

fn parse_token(token: &str) -> Result<HeaderValue> {
    match HeaderValue::try_from(format!("{SCHEME}{token}")) {
        Ok(mut header) if token.len() <= MAX_TOKEN_BYTES && token.is_ascii() => {
            header.set_sensitive(true);
            Ok(header)
        }
        _ => Err(Error::access(format!(
            "a token must be up to {MAX_TOKEN_BYTES} printable ASCII characters"
        ))),
    }
}

/// A PEM file that holds a `label`.
fn pem(path: &Path, label: &str) -> Result<String> {
    let name = path.to_string_lossy();
    // If a key was given instead of its path, an error that names the file would print the key.
    if name.contains("-----") || name.len() > 1024 {
        return Err(Error::access("give the path of a PEM file, not its contents"));
    }
    let refuse = |problem: String| Error::access(problem).in_file(name.as_ref());
    let bytes = std::fs::read(path)
        .map_err(|error| refuse(format!("cannot read it: {error}")).caused_by(error))?;
    let text = decode_text(&bytes).text;
    if text.contains("ENCRYPTED") && label == "PRIVATE KEY" {
        return Err(refuse("the key is encrypted; remove its passphrase".into()));
    }
    if !text.contains(&format!("{label}-----")) {
        return Err(refuse(format!("it holds no {} in PEM form", label.to_lowercase())));
    }
    Ok(text.into_owned())
}

/// The token in an `authorization` header.
fn token_of(header: &HeaderValue) -> Option<&[u8]> {
    let (scheme, token) = header.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME.as_bytes()).then_some(token)
}

/// Stands for a header's token wherever that only has to be recognised.
pub(crate) fn token_digest(header: &HeaderValue) -> String {
    token_of(header).map(|token| digest(&String::from_utf8_lossy(token))).unwrap_or_default()
}

/// What the sources held when they were last read.
#[derive(Default, PartialEq)]
struct Secrets {
    /// As values of the `authorization` header.
    tokens: Vec<HeaderValue>,
    tls: TlsFiles,
}

/// The text of PEM files.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsFiles {
    /// A certificate chain and its key.
    identity: Option<(String, String)>,
    authorities: Option<String>,
}

impl TlsFiles {
    fn identity(&self) -> Option<Identity> {
        self.identity.as_ref().map(|(cert, key)| Identity::from_pem(cert, key))
    }

    pub fn client_config(&self) -> Option<ClientTlsConfig> {
        let mut config = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(self.authorities.as_ref()?));
        if let Some(identity) = self.identity() {
            config = config.identity(identity);
        }
        Some(config)
    }

    /// A client certificate is optional in the handshake, so that the gate can refuse a caller that
    /// has none with a message.
    pub fn server_config(&self, client_certs: bool) -> Option<ServerTlsConfig> {
        let mut config = ServerTlsConfig::new().identity(self.identity()?);
        if client_certs && let Some(authorities) = &self.authorities {
            config = config.client_ca_root(Certificate::from_pem(authorities));
        }
        Some(config.client_auth_optional(true))
    }
}

/// Has `server` speak TLS, unless the files do not fit together.
pub(crate) fn with_tls(server: Server, config: ServerTlsConfig) -> Result<Server> {
    server.tls_config(config).map_err(|error| {
        let cause = root_cause(&error);
        Error::access(format!(
            "cannot use the TLS files ({cause}); check that the key is the certificate's"
        ))
        .caused_by(error)
    })
}

/// What a process shows its peers, and asks of them. The default is nothing. Clones share what
/// [`Self::reload`] finds.
#[derive(Clone, Default)]
pub struct Credentials(Arc<Shared>);

#[derive(Default)]
struct Shared {
    sources: Sources,
    current: Mutex<Arc<Secrets>>,
    /// Why the last reload failed, which is logged once.
    problem: Mutex<Option<Error>>,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl Credentials {
    /// Reads the files again, which blocks. While they cannot be used, as between the renewals of a
    /// certificate and of its key, the earlier ones stay.
    pub fn reload(&self) {
        let mut problem = self.0.problem.lock();
        let found = self.replace_if_changed().err();
        if let Some(error) = found.as_ref().filter(|_| found != *problem) {
            tracing::warn!("the earlier token and certificates stay in use: {error}");
        }
        *problem = found;
    }

    fn replace_if_changed(&self) -> Result<()> {
        let secrets = self.0.sources.read()?;
        if secrets != *self.current() {
            if let Some(config) = secrets.tls.server_config(true) {
                with_tls(Server::builder(), config)?;
            }
            *self.0.current.lock() = Arc::new(secrets);
            tracing::info!("reloaded the token and certificates");
        }
        Ok(())
    }

    fn current(&self) -> Arc<Secrets> {
        Arc::clone(&self.0.current.lock())
    }

    /// Whether there is a token.
    pub fn has_token(&self) -> bool {
        !self.current().tokens.is_empty()
    }

    /// Whether its token comes from a file, and so may change.
    pub fn has_token_file(&self) -> bool {
        self.0.sources.token_file.is_some()
    }

    /// Whether there is a certificate, so that a server speaks TLS.
    pub fn has_certificate(&self) -> bool {
        self.0.sources.tls_cert.is_some()
    }

    /// Whether there are authorities, so that a caller speaks TLS.
    pub fn has_authorities(&self) -> bool {
        self.0.sources.tls_ca.is_some()
    }

    /// A digest of each token, the one that is sent first.
    pub fn token_digests(&self) -> Vec<String> {
        self.current().tokens.iter().map(token_digest).collect()
    }

    /// A digest of the token that is sent, or nothing if there is none.
    pub fn token_digest(&self) -> String {
        self.current().tokens.first().map(token_digest).unwrap_or_default()
    }

    pub(crate) fn authorization(&self) -> Option<HeaderValue> {
        self.current().tokens.first().cloned()
    }

    /// Whether an `authorization` header holds one of the tokens. The comparison takes constant
    /// time, so that timing does not reveal how much of a guess was right.
    pub(crate) fn accepts(&self, header: &HeaderValue) -> bool {
        token_of(header).is_some_and(|token| {
            let matches = |own: &HeaderValue| own.as_bytes()[SCHEME.len()..].ct_eq(token).into();
            self.current().tokens.iter().any(matches)
        })
    }

    pub(crate) fn tls(&self) -> TlsFiles {
        self.current().tls.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sources(token: &str) -> Sources {
        Sources { token: Some(token.to_owned().into()), ..Sources::default() }
    }

    #[test]
    fn only_a_whole_token_is_accepted() {
        let credentials = sources("\u{feff}new-one \r\n\r\nold-one\r\n").load().unwrap();
        let accepts = |header| credentials.accepts(&HeaderValue::from_static(header));
        assert_eq!(credentials.authorization().unwrap(), "Bearer new-one");
        assert!(accepts("Bearer new-one") && accepts("bearer old-one"));
        for header in ["", "Bearer ", "Bearer new", "Bearer new-one2", "new-one", "Basic  new-one"]
        {
            assert!(!accepts(header), "{header}");
        }
    }

    #[test]
    fn a_secret_is_never_printed() {
        let (good, bad) = (sources("hunter2"), sources("hunter2\u{7}"));
        let key = Some("-----BEGIN PRIVATE KEY-----\nhunter2".into());
        let inline = Sources { tls_cert: key.clone(), tls_key: key, ..Sources::default() };
        let as_path = Sources { token_file: Some("hunter2".into()), ..Sources::default() };
        let errors = [bad, inline, as_path].map(|sources| sources.load().unwrap_err());
        assert!(!format!("{good:?} {:?} {errors:?}", good.load()).contains("hunter2"));
    }
}
