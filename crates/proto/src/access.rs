//! Tokens and certificates: where they come from, and what each end does with them.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use forebay_plan::{Error, Result, decode_text};
use http::HeaderValue;
use subtle::ConstantTimeEq;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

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
            (Some(cert), Some(key)) => {
                Some(Identity::from_pem(pem(cert, "CERTIFICATE")?, pem(key, "PRIVATE KEY")?))
            }
            (None, None) => None,
            _ => {
                return Err(Error::access(
                    "a certificate and its key go together; set both FOREBAY_TLS_CERT and \
                     FOREBAY_TLS_KEY, or --tls-cert and --tls-key",
                ));
            }
        };
        let authorities = self.tls_ca.as_ref().map(|path| pem(path, "CERTIFICATE")).transpose()?;
        Ok(Credentials { tokens, identity, authorities: authorities.map(Certificate::from_pem) })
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

/// What a process shows its peers, and asks of them. The default is nothing.
#[derive(Clone, Default)]
pub struct Credentials {
    /// As values of the `authorization` header.
    tokens: Vec<HeaderValue>,
    identity: Option<Identity>,
    authorities: Option<Certificate>,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl Credentials {
    /// Whether there is a token.
    pub fn has_token(&self) -> bool {
        !self.tokens.is_empty()
    }

    /// Whether there is a certificate, so that a server speaks TLS.
    pub fn has_certificate(&self) -> bool {
        self.identity.is_some()
    }

    /// Whether there are authorities, so that a caller speaks TLS.
    pub fn has_authorities(&self) -> bool {
        self.authorities.is_some()
    }

    pub(crate) fn authorization(&self) -> Option<HeaderValue> {
        self.tokens.first().cloned()
    }

    /// Whether an `authorization` header holds one of the tokens. The comparison takes constant
    /// time, so that timing does not reveal how much of a guess was right.
    pub(crate) fn accepts(&self, header: &HeaderValue) -> bool {
        header.as_bytes().split_at_checked(SCHEME.len()).is_some_and(|(scheme, token)| {
            let matches = |own: &HeaderValue| own.as_bytes()[SCHEME.len()..].ct_eq(token).into();
            scheme.eq_ignore_ascii_case(SCHEME.as_bytes()) && self.tokens.iter().any(matches)
        })
    }

    pub(crate) fn client_tls(&self) -> Option<ClientTlsConfig> {
        let mut config = ClientTlsConfig::new().ca_certificate(self.authorities.clone()?);
        if let Some(identity) = &self.identity {
            config = config.identity(identity.clone());
        }
        Some(config)
    }

    /// A client certificate is optional in the handshake, so that the gate can refuse a caller that
    /// has none with a message.
    pub(crate) fn server_tls(&self, client_certs: bool) -> Option<ServerTlsConfig> {
        let mut config = ServerTlsConfig::new().identity(self.identity.clone()?);
        if client_certs && let Some(authorities) = &self.authorities {
            config = config.client_ca_root(authorities.clone());
        }
        Some(config.client_auth_optional(true))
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
