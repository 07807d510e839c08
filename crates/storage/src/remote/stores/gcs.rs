//! A bucket on Google Cloud Storage.

use std::path::Path;

use forebay_plan::{Error, Result, decode_text};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use serde_json::Value;

use super::{Setup, Store, no_retries, parse_endpoint};
use crate::remote::{
    connector::{Connector, Peer},
    credentials::{Renewer, google::GoogleIssuer},
    env::{ANONYMOUS, Env, INSTANCE},
};

pub(super) fn build(setup: &Setup) -> Result<Store> {
    let &Setup { bucket, env, clients, .. } = setup;
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name(bucket)
        .with_retry(no_retries())
        .with_http_connector(Connector::new(clients, Peer::TranscodingBucket));
    if let Some(url) = env.first(&["GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"]) {
        let url = if url.contains("://") { url } else { format!("http://{url}") };
        parse_endpoint(&url)?;
        builder = builder.with_base_url(url.trim_end_matches('/'));
    }

    let is_unsigned = env.is_set(ANONYMOUS);
    let found = if is_unsigned { None } else { credentials_file(env)? };
    let issuer = match found {
        // Such a key signs its own tokens, and needs no server for that.
        Some((file, _)) if file["type"].as_str().is_none_or(|kind| kind == "service_account") => {
            return Store::new(builder.with_service_account_key(file.to_string()).build());
        }
        Some((file, origin)) => GoogleIssuer::of_file(&file, &origin, env, clients)?,
        None if env.is_set(INSTANCE) && !is_unsigned => GoogleIssuer::of_instance(env, clients),
        None => {
            let store =
                Store::new(builder.with_bearer_token("none").with_skip_signature(true).build())?;
            return Ok(Store { anonymous: Some("GOOGLE_APPLICATION_CREDENTIALS"), ..store });
        }
    };
    let renewer = Renewer::new(setup.keys, issuer);
    let credentials = renewer.provider(|key| GcpCredential { bearer: key.secret.clone() });
    let store = Store::new(builder.with_credentials(credentials).build())?;
    Ok(Store { renewer: Some(renewer), ..store })
}

/// What the first credentials file holds, and the variable or path that it is from.
fn credentials_file(env: &Env) -> Result<Option<(Value, String)>> {
    const INLINE: &str = "GOOGLE_SERVICE_ACCOUNT_KEY";
    let gcloud = env.get("CLOUDSDK_CONFIG").or_else(|| env.in_home(".config/gcloud"));
    let login = gcloud.map(|folder| format!("{folder}/application_default_credentials.json"));
    let path = env.first(&["GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"]);
    let (bytes, origin) = if let Some(text) = env.get(INLINE) {
        (text.into_bytes(), INLINE.to_owned())
    } else if let Some(path) = path.or(login.filter(|path| Path::new(path).exists())) {
        // A key that was put where its path belongs must not be repeated in an error.
        let may_be_key = path.contains('{') || path.len() > 255;
        let origin = if may_be_key { "the credentials file".into() } else { path.clone() };
        let bytes = std::fs::read(path).map_err(|error| {
            let remedy = "set GOOGLE_APPLICATION_CREDENTIALS to the path of a file";
            Error::access(format!("cannot read {origin} ({}); {remedy}", error.kind()))
        })?;
        (bytes, origin)
    } else {
        return Ok(None);
    };
    match serde_json::from_str(&decode_text(&bytes).text) {
        Ok(file @ Value::Object(_)) => Ok(Some((file, origin))),
        _ => {
            Err(Error::access(format!("{origin} does not hold credentials as JSON; make it again")))
        }
    }
}
