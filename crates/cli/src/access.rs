//! The flags for tokens, TLS and monitoring that several commands share.

use std::{ffi::OsString, path::PathBuf};

use forebay_plan::Result;
use forebay_proto::{
    access::{Credentials, Sources},
    server::{Access, Server},
};
use forebay_telemetry::{Telemetry, http::Http};

/// What a command shows the servers that it calls.
#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub(crate) struct Secrets {
    /// A file with the bearer token [default: the token in FOREBAY_TOKEN]
    #[arg(long, env = "FOREBAY_TOKEN_FILE", value_name = "FILE", hide_env_values = true)]
    token_file: Option<OsString>,
    /// This process's certificate chain, in PEM form
    #[arg(long, env = "FOREBAY_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    tls_cert: Option<OsString>,
    /// The private key of --tls-cert
    #[arg(long, env = "FOREBAY_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    tls_key: Option<OsString>,
    /// The certificate authorities to trust, in PEM form
    #[arg(long, env = "FOREBAY_TLS_CA", value_name = "FILE", hide_env_values = true)]
    tls_ca: Option<OsString>,
}

impl Secrets {
    pub fn load(&self) -> Result<Credentials> {
        let path = |path: &Option<OsString>| {
            path.clone().filter(|path| !path.is_empty()).map(PathBuf::from)
        };
        let sources = Sources {
            token_file: path(&self.token_file),
            tls_cert: path(&self.tls_cert),
            tls_key: path(&self.tls_key),
            tls_ca: path(&self.tls_ca),
            ..Sources::from_environment()
        };
        sources.load()
    }
}

/// Who may call a server, and how it is monitored.
#[derive(clap::Args)]
pub(crate) struct Serving {
    /// Serve /metrics, /healthz and /readyz at this address; they need no token. A dispatcher also serves its status page
    #[arg(long, env = "FOREBAY_HTTP", value_name = "ADDR")]
    http: Option<String>,
    #[command(flatten)]
    secrets: Secrets,
    /// Refuse callers that have no certificate from --tls-ca
    #[arg(long, env = "FOREBAY_TLS_CLIENT_CERTS", value_parser = switch)]
    tls_client_certs: bool,
    /// Accept connections from other machines even with no token
    #[arg(long, env = "FOREBAY_INSECURE", value_parser = switch)]
    insecure: bool,
}

impl Serving {
    /// Binds the gRPC address, and the HTTP one if there is one.
    pub async fn bind(
        &self,
        listen: &str,
        telemetry: &Telemetry,
    ) -> Result<(Server, Option<Http>)> {
        raise_file_limit();
        let (credentials, client_certs) = (self.secrets.load()?, self.tls_client_certs);
        let server =
            Server::bind(listen, Access::new(credentials, client_certs, self.insecure)).await?;
        let Some(address) = self.http.as_ref().filter(|address| !address.is_empty()) else {
            return Ok((server, None));
        };
        let http = Http::bind(address, telemetry).await?;
        tracing::info!("metrics and health checks are at http://{}", http.address());
        Ok((server, Some(http)))
    }

    /// The variables that give a child process the same access settings.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let Secrets { token_file, tls_cert, tls_key, tls_ca } = &self.secrets;
        let switch = |on: bool| Some(on.to_string().into());
        let variables = [
            ("FOREBAY_TOKEN_FILE", token_file.clone()),
            ("FOREBAY_TLS_CERT", tls_cert.clone()),
            ("FOREBAY_TLS_KEY", tls_key.clone()),
            ("FOREBAY_TLS_CA", tls_ca.clone()),
            ("FOREBAY_TLS_CLIENT_CERTS", switch(self.tls_client_certs)),
            ("FOREBAY_INSECURE", switch(self.insecure)),
        ];
        variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Reads a switch's variable. A word that is neither yes nor no must not turn a check off.
fn switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("write true or false"),
    }
}

/// Every peer takes a descriptor, and the usual soft limit is 1,024.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
