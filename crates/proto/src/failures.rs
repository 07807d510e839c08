//! Says why a connection failed.

use forebay_plan::{Error, ErrorOrigin, causes};
use rustls::{AlertDescription, InvalidMessage};

/// Describes a failed connection. One that TLS refused would be refused again, so it is no outage.
pub(crate) fn broken(error: &(dyn std::error::Error + 'static)) -> Error {
    let cause = root_cause(error);
    let refused = |alert: AlertDescription| {
        let alert = format!("{alert:?}").to_lowercase();
        Error::access(format!(
            "the server refused the TLS handshake ({alert}); check FOREBAY_TLS_CERT"
        ))
    };
    let described = match tls_error(error) {
        Some(rustls::Error::InvalidCertificate(_)) => Error::access(format!(
            "{cause}; check tls_ca or --tls-ca, and the names in the certificate"
        )),
        Some(
            rustls::Error::AlertReceived(AlertDescription::ProtocolVersion)
            | rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType),
        ) => Error::access(
            "it does not speak TLS; give it --tls-cert, or unset tls_ca and FOREBAY_TLS_CA",
        ),
        // A record that was damaged on its way says nothing about the next connection.
        Some(rustls::Error::AlertReceived(alert)) if alert != AlertDescription::BadRecordMac => {
            refused(alert)
        }
        _ => Error::unavailable(cause),
    };
    described.with_origin(ErrorOrigin::Network)
}

/// The TLS error underneath `error`, if there is one.
fn tls_error(error: &(dyn std::error::Error + 'static)) -> Option<rustls::Error> {
    if let Some(found) = causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>()) {
        return Some(found.clone());
    }
    // In TLS 1.3 a server refuses a client's certificate only once the client has begun to speak
    // HTTP/2, and h2 keeps nothing of that alert but its text. This turns the text back.
    let text = causes(error).last()?.to_string();
    let mut alerts = (0..=u8::MAX).map(|code| rustls::Error::AlertReceived(code.into()));
    alerts.find(|alert| alert.to_string() == text)
}

/// The innermost message. The outer layers of an error say only "transport error".
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string().to_lowercase()
}
