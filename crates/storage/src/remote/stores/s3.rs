//! A bucket on S3 or a compatible store.

use forebay_plan::{Error, Result};
use object_store::aws::{AmazonS3Builder, AwsCredential};

use super::{Setup, Store, no_retries, parse_endpoint, printable};
use crate::remote::{
    client::is_loopback,
    connector::{Connector, Peer},
    credentials::{Renewer, aws, aws_profile::Profile},
    env::ANONYMOUS,
};

pub(super) fn build(setup: &Setup) -> Result<Store> {
    let &Setup { bucket, env, .. } = setup;
    let profile = Profile::chosen(env)?;
    let own_region = env.first(&["AWS_REGION", "AWS_DEFAULT_REGION"]);
    let own_region =
        own_region.or_else(|| profile.get("region")).or_else(|| profile.get("s3.region"));
    let clients = match env.get("AWS_CA_BUNDLE").or_else(|| profile.get("ca_bundle")) {
        Some(bundle) => setup.clients.trusting(&bundle).ok_or_else(|| {
            Error::access(format!("cannot read certificates from {bundle}; check AWS_CA_BUNDLE"))
        })?,
        None => setup.clients.clone(),
    };
    let endpoint = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT_URL"];
    let endpoint = (env.first(&endpoint))
        .or_else(|| profile.endpoint_of("s3"))
        .or_else(|| profile.get("endpoint_url"))
        .or_else(|| profile.endpoint_of("s3api"));
    let is_express =
        endpoint.is_none() && (bucket.ends_with("--x-s3") || bucket.ends_with("--xa-s3"));
    if is_express && own_region.is_none() {
        return Err(Error::pipeline(
            "a bucket of S3 Express does not tell its region; set AWS_REGION",
        ));
    }
    let own_region = printable("the region", own_region.unwrap_or_else(|| "us-east-1".into()))?;

    let builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_region(setup.corrections.region.as_ref().unwrap_or(&own_region))
        .with_s3_express(is_express)
        .with_retry(no_retries())
        .with_request_payer(env.get("AWS_REQUEST_PAYER").is_some_and(|payer| payer != "false"))
        .with_http_connector(Connector::new(&clients, Peer::Bucket));
    let builder = match endpoint {
        Some(endpoint) => match virtual_host(setup, &profile, &endpoint)? {
            Some(host) => builder.with_endpoint(host).with_virtual_hosted_style_request(true),
            None => builder.with_endpoint(endpoint),
        },
        // A dot in a bucket's name does not fit the certificate of a virtual host.
        None => builder.with_virtual_hosted_style_request(
            bucket.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-'),
        ),
    };

    let unsigned = [ANONYMOUS, "AWS_SKIP_SIGNATURE", "AWS_NO_SIGN_REQUEST"];
    let is_unsigned = unsigned.iter().any(|name| env.is_set(name));
    let issuer =
        if is_unsigned { None } else { aws::issuer(env, &profile, &own_region, &clients)? };
    let Some(issuer) = issuer else {
        let builder = builder.with_access_key_id("none").with_secret_access_key("none");
        let store = Store::new(builder.with_skip_signature(true).build())?;
        let anonymous = Some("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
        return Ok(Store { anonymous, lists_only_folders: is_express, ..store });
    };
    let renewer = Renewer::new(setup.keys, issuer);
    let credentials = renewer.provider(|key| AwsCredential {
        key_id: key.id.clone(),
        secret_key: key.secret.clone(),
        token: key.session_token.clone(),
    });
    let store = Store::new(builder.with_credentials(credentials).build())?;
    Ok(Store { renewer: Some(renewer), lists_only_folders: is_express, ..store })
}

/// The endpoint with the bucket in its host, if the settings or the server ask for that.
fn virtual_host(setup: &Setup, profile: &Profile, endpoint: &str) -> Result<Option<String>> {
    let mut url = parse_endpoint(endpoint)?;
    let by_variable = setup.env.is_set("AWS_VIRTUAL_HOSTED_STYLE_REQUEST");
    let by_profile = profile.get("s3.addressing_style").is_some_and(|style| style == "virtual");
    let is_wanted = by_variable || by_profile || setup.corrections.needs_virtual_host;
    // An address has no names below it.
    let Some(host) = url.domain().filter(|host| is_wanted && !is_loopback(host)) else {
        return Ok(None);
    };
    let label = format!("{}.", setup.bucket);
    // Other programs that read the variable want the bucket in the endpoint already.
    if !(by_variable && host.starts_with(&label)) {
        let host = label + host;
        let is_plain =
            setup.bucket.bytes().all(|c| c.is_ascii_alphanumeric() || b"-.".contains(&c));
        if !is_plain || url.set_host(Some(&host)).is_err() {
            return Err(Error::pipeline("the bucket's name cannot be part of a host's name"));
        }
    }
    Ok(Some(url.as_str().trim_end_matches('/').to_owned()))
}
