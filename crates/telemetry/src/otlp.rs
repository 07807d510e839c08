//! The OTLP exporters. They read most `OTEL_EXPORTER_OTLP_*` variables themselves.

use bytes::Bytes;
use forebay_plan::{Error, Result};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{
    MetricExporter, Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
    tonic_types::transport::{Certificate, ClientTlsConfig},
};
use tokio::runtime::Handle;

use crate::variable;

const DEFAULT_TIMEOUT_MILLIS: u64 = 10_000;
/// Where Linux distributions keep the authorities that they trust.
const SYSTEM_AUTHORITIES: [&str; 2] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

enum Transport {
    Grpc(Option<ClientTlsConfig>),
    Http(Client),
}

/// The two builders have the same methods, but no trait in common.
macro_rules! exporter {
    ($exporter:ident, $signal:literal) => {
        match transport($signal)? {
            None => return Ok(None),
            Some(Transport::Grpc(None)) => $exporter::builder().with_tonic().build(),
            Some(Transport::Grpc(Some(tls))) => {
                $exporter::builder().with_tonic().with_tls_config(tls).build()
            }
            Some(Transport::Http(client)) => $exporter::builder()
                .with_http()
                .with_protocol(Protocol::HttpBinary)
                .with_http_client(client)
                .build(),
        }
        .map(Some)
        // The exporter's own error is dropped: it could quote a password from the URL or a header.
        .map_err(|_| {
            Error::pipeline("cannot export telemetry; check the OTEL_EXPORTER_OTLP_* variables")
        })
    };
}

pub(crate) fn metrics() -> Result<Option<MetricExporter>> {
    exporter!(MetricExporter, "METRICS")
}

pub(crate) fn spans() -> Result<Option<SpanExporter>> {
    exporter!(SpanExporter, "TRACES")
}

/// How a signal is exported. Nothing is, unless an endpoint or the exporter is named.
fn transport(signal: &str) -> Result<Option<Transport>> {
    let setting = |name: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let wanted = match variable(&format!("OTEL_{signal}_EXPORTER")) {
        Some(exporters) => {
            exporters.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp"))
        }
        None => setting("ENDPOINT").is_some(),
    };
    if !wanted || variable("OTEL_SDK_DISABLED").is_some_and(|off| off.eq_ignore_ascii_case("true"))
    {
        return Ok(None);
    }
    let cannot = |error: &dyn std::fmt::Display| {
        Error::pipeline(format!("cannot export telemetry: {error}"))
    };
    let authorities = setting("CERTIFICATE").map(std::fs::read).transpose();
    let authorities = authorities.map_err(|error| {
        cannot(&format_args!("OTEL_EXPORTER_OTLP_CERTIFICATE: {error}")).caused_by(error)
    })?;
    let protocol = setting("PROTOCOL").unwrap_or_default().trim().to_ascii_lowercase();
    let is_grpc = protocol == "grpc";
    if !matches!(protocol.as_str(), "" | "grpc" | "http/protobuf") {
        tracing::warn!("the OTLP protocol {protocol:?} is not supported, so http/protobuf is used");
    }
    // With gRPC, an endpoint that has no scheme is secure unless it is said not to be.
    let is_insecure = setting("INSECURE").is_some_and(|word| word.eq_ignore_ascii_case("true"));
    let is_tls = setting("ENDPOINT").is_some_and(|url| match url.split_once("://") {
        Some((scheme, _)) => scheme.eq_ignore_ascii_case("https"),
        None => is_grpc && !is_insecure,
    });
    if is_grpc {
        let system = || SYSTEM_AUTHORITIES.iter().find_map(|path| std::fs::read(path).ok());
        let authorities = if is_tls { authorities.or_else(system) } else { None };
        let tls = |pem| ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem));
        Ok(Some(Transport::Grpc(authorities.map(tls))))
    } else {
        #[allow(deprecated, reason = "ring is the provider that needs only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let millis = setting("TIMEOUT").and_then(|millis| millis.parse().ok());
        let timeout = std::time::Duration::from_millis(millis.unwrap_or(DEFAULT_TIMEOUT_MILLIS));
        let mut client = reqwest::Client::builder().timeout(timeout);
        // Plain HTTP has to work in an image that has no authorities at all.
        if authorities.is_some() || !is_tls {
            let authorities =
                reqwest::Certificate::from_pem_bundle(&authorities.unwrap_or_default());
            client = client
                .tls_certs_only(authorities.map_err(|error| cannot(&error).caused_by(error))?);
        }
        let client = client.build().map_err(|error| cannot(&error).caused_by(error))?;
        Ok(Some(Transport::Http(Client { client, io: Handle::current() })))
    }
}

/// Exports are made on threads that have no sockets or timers, so this borrows the runtime's.
#[derive(Debug)]
struct Client {
    client: reqwest::Client,
    io: Handle,
}

#[async_trait::async_trait]
impl HttpClient for Client {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let (client, request) = (self.client.clone(), request.try_into()?);
        let response = self.io.spawn(async move { client.execute(request).await }).await?;
        // The exporter needs only the status, and any `Retry-After`.
        let response = http::Response::from(response.map_err(reqwest::Error::without_url)?);
        Ok(response.map(|_| Bytes::new()))
    }
}
