//! Making a store from the environment.
//!
//! Given no credentials, object_store asks the cloud's metadata address for some. So every store
//! is built here, each setting is passed by name, and a store without credentials gets dummies.

use std::{collections::HashMap, path::Path, sync::Arc};

use forebay_plan::{Error, Result, decode_text};
use object_store::{
    ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key},
    azure::{AzureConfigKey as AzureKey, MicrosoftAzureBuilder},
    gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as GcsKey},
    list::PaginatedListStore,
};

use super::{
    Service,
    client::{Clients, Connector},
};

pub(super) const ANONYMOUS: &str = "FOREBAY_ANONYMOUS";
const INSTANCE: &str = "FOREBAY_INSTANCE_CREDENTIALS";

/// The process's environment, or variables that stand in for all of it.
#[derive(Clone, Default)]
pub(crate) struct Env(pub Option<Arc<HashMap<String, String>>>);

impl Env {
    pub fn get(&self, name: &str) -> Option<String> {
        let value = match &self.0 {
            Some(variables) => variables.get(name).cloned(),
            None => std::env::var(name).ok(),
        };
        value.filter(|value| !value.is_empty())
    }

    pub fn first(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn is_set(&self, name: &str) -> bool {
        let on = |value: String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        self.get(name).is_some_and(on)
    }

    pub fn in_home(&self, path: &str) -> Option<String> {
        Some(format!("{}/{path}", self.get("HOME")?))
    }
}

pub(super) trait Objects: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> Objects for T {}

/// A bucket's client.
pub(super) struct Store {
    pub objects: Box<dyn Objects>,
    /// How to give credentials, if it has none.
    pub anonymous: Option<&'static str>,
    /// The region that it signs for, on S3.
    pub region: Option<String>,
}

/// Builds a store without sending anything. `region` is one that the server itself has named.
pub(super) fn store(
    service: Service,
    bucket: &str,
    region: Option<String>,
    env: &Env,
    clients: &Arc<Clients>,
) -> Result<Store> {
    match service {
        Service::S3 => s3(bucket, region, env, clients),
        Service::Gcs => gcs(bucket, env, clients),
        Service::Azure => azure(bucket, env, clients),
        Service::Web | Service::Hub => Err(Error::internal("this server is not a bucket")),
    }
}

/// Retries happen above object_store, where they also steer the concurrency.
fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

fn connector(endpoint: Option<&str>, clients: &Arc<Clients>) -> Result<Connector> {
    if let Some(endpoint) = endpoint
        && !(endpoint.parse::<http::Uri>().is_ok()
            && reqwest::Url::parse(endpoint).is_ok_and(|url| url.scheme().starts_with("http")))
    {
        let message = format!("the endpoint {endpoint:?} must be an http:// or https:// URL");
        return Err(Error::pipeline(message));
    }
    clients.connector(endpoint.unwrap_or_default())
}

fn boxed(built: object_store::Result<impl Objects>) -> Result<Box<dyn Objects>> {
    match built {
        Ok(objects) => Ok(Box::new(objects)),
        Err(error) => {
            Err(Error::access(format!("the store's settings are unusable: {error}"))
                .caused_by(error))
        }
    }
}

/// Whether this can go in a header. object_store panics on a credential that cannot.
fn printable(name: &str, value: String) -> Result<String> {
    let value = value.trim();
    if value.bytes().all(|c| c.is_ascii_graphic()) {
        return Ok(value.to_owned());
    }
    Err(Error::access(format!("{name} holds spaces or odd characters; copy it again")))
}

fn s3(bucket: &str, region: Option<String>, env: &Env, clients: &Arc<Clients>) -> Result<Store> {
    let unsigned = [ANONYMOUS, "AWS_SKIP_SIGNATURE", "AWS_NO_SIGN_REQUEST"];
    let unsigned = unsigned.iter().any(|name| env.is_set(name));
    let profile = aws_profile(env)?;
    let setting = |names: &[&str], key: &str| env.first(names).or(profile.get(key).cloned());
    let region = region.or_else(|| setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region"));
    let region = printable("the region", region.unwrap_or_else(|| "us-east-1".into()))?;
    let endpoint = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT_URL"];
    let endpoint = setting(&endpoint, "endpoint_url");
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_region(&region)
        .with_retry(no_retries())
        .with_request_payer(env.get("AWS_REQUEST_PAYER").is_some_and(|payer| payer != "false"))
        .with_http_connector(connector(endpoint.as_deref(), clients)?);
    builder = match endpoint {
        Some(endpoint) => builder.with_endpoint(endpoint),
        // A dot in a bucket's name does not fit the certificate of a virtual host.
        None => builder.with_virtual_hosted_style_request(
            bucket.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-'),
        ),
    };

    let keys = [
        (S3Key::AccessKeyId, "AWS_ACCESS_KEY_ID"),
        (S3Key::SecretAccessKey, "AWS_SECRET_ACCESS_KEY"),
        (S3Key::Token, "AWS_SESSION_TOKEN"),
    ];
    let web_identity = [
        (S3Key::WebIdentityTokenFile, "AWS_WEB_IDENTITY_TOKEN_FILE"),
        (S3Key::RoleArn, "AWS_ROLE_ARN"),
        (S3Key::RoleSessionName, "AWS_ROLE_SESSION_NAME"),
    ];
    let container = [
        (S3Key::ContainerCredentialsRelativeUri, "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"),
        (S3Key::ContainerCredentialsFullUri, "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        (S3Key::ContainerAuthorizationTokenFile, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ];
    let from_env =
        |names: [(S3Key, &'static str); 3]| names.map(|(key, name)| (key, env.get(name)));
    let from_profile = keys.map(|(key, name)| (key, profile.get(&name.to_lowercase()).cloned()));
    let indirect = ["role_arn", "sso_session", "sso_start_url", "credential_process"];
    let indirect = indirect.into_iter().find(|key| profile.contains_key(*key));
    let whole = |set: &[(S3Key, Option<String>); 3]| set[0].1.is_some() && set[1].1.is_some();
    let (keys, web_identity) = (from_env(keys), from_env(web_identity));
    let mut anonymous = None;
    let chosen = if unsigned {
        None
    } else if whole(&keys) {
        Some(keys)
    } else if keys[0].1.is_some() || keys[1].1.is_some() {
        return Err(Error::access("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"));
    } else if whole(&web_identity) {
        Some(web_identity)
    } else if let Some(key) = indirect {
        return Err(Error::access(format!(
            "the AWS profile uses {key}, which Forebay cannot follow; run \
             eval \"$(aws configure export-credentials --format env)\" first"
        )));
    } else if whole(&from_profile) {
        Some(from_profile)
    } else {
        env.is_set(INSTANCE).then(|| from_env(container))
    };
    if let Some(settings) = chosen {
        for (key, value) in settings {
            let Some(mut value) = value else { continue };
            if matches!(key, S3Key::AccessKeyId | S3Key::SecretAccessKey | S3Key::Token) {
                value = printable(key.as_ref(), value)?;
            }
            builder = builder.with_config(key, value);
        }
    } else {
        builder = builder.with_access_key_id("none").with_secret_access_key("none");
        builder = builder.with_skip_signature(true);
        anonymous = Some("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
    }
    Ok(Store { objects: boxed(builder.build())?, anonymous, region: Some(region) })
}

/// The chosen profile's settings, from both of the AWS command's files.
fn aws_profile(env: &Env) -> Result<HashMap<String, String>> {
    let named = env.first(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]);
    let (name, mut settings, mut found) =
        (named.as_deref().unwrap_or("default"), HashMap::new(), false);
    for (variable, usual) in
        [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")]
    {
        let path = env.get(variable).or_else(|| env.in_home(usual));
        let bytes = path.and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        let mut inside = false;
        for line in decode_text(&bytes).text.lines() {
            if let Some((section, _)) =
                line.trim().strip_prefix('[').and_then(|s| s.split_once(']'))
            {
                inside = section.strip_prefix("profile ").unwrap_or(section).trim() == name;
                found |= inside;
            } else if let Some((key, value)) = line.split_once('=').filter(|_| inside) {
                settings.insert(key.trim().to_lowercase(), value.trim().to_owned());
            }
        }
    }
    if named.is_some() && !found {
        return Err(Error::access(format!("there is no AWS profile {name:?}; check AWS_PROFILE")));
    }
    Ok(settings)
}

fn gcs(bucket: &str, env: &Env, clients: &Arc<Clients>) -> Result<Store> {
    let endpoint = env.first(&["GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"]);
    let endpoint =
        endpoint.map(|url| if url.contains("://") { url } else { format!("http://{url}") });
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name(bucket)
        .with_retry(no_retries())
        .with_http_connector(connector(endpoint.as_deref(), clients)?);
    if let Some(endpoint) = &endpoint {
        builder = builder.with_base_url(endpoint.trim_end_matches('/'));
    }
    let login = env.in_home(".config/gcloud/application_default_credentials.json");
    let found = [
        (GcsKey::ServiceAccountKey, env.get("GOOGLE_SERVICE_ACCOUNT_KEY")),
        (GcsKey::ServiceAccount, env.get("GOOGLE_SERVICE_ACCOUNT")),
        (GcsKey::ApplicationCredentials, env.get("GOOGLE_APPLICATION_CREDENTIALS")),
        (GcsKey::ApplicationCredentials, login.filter(|path| Path::new(path).exists())),
    ];
    let found = found.into_iter().find_map(|(key, value)| Some((key, value?)));
    let (unsigned, mut anonymous) = (env.is_set(ANONYMOUS), None);
    if unsigned || (found.is_none() && !env.is_set(INSTANCE)) {
        builder = builder.with_bearer_token("none").with_skip_signature(true);
        anonymous = Some("GOOGLE_APPLICATION_CREDENTIALS");
    } else if let Some((key, value)) = found {
        builder = builder.with_config(key, value);
    }
    Ok(Store { objects: boxed(builder.build())?, anonymous, region: None })
}

fn azure(authority: &str, env: &Env, clients: &Arc<Clients>) -> Result<Store> {
    let connection = env.get("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let setting = |names: &[&str], key: &str| {
        let mut pairs = connection.split(';').filter_map(|pair| pair.split_once('='));
        env.first(names).or_else(|| Some(pairs.find(|pair| pair.0.trim() == key)?.1.to_owned()))
    };
    let (container, account) = match authority.split_once('@') {
        Some((container, host)) => (container, host.split('.').next().map(str::to_owned)),
        None => {
            let names = ["AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"];
            (authority, setting(&names, "AccountName"))
        }
    };
    let account = account.filter(|name| name.bytes().all(|c| c.is_ascii_alphanumeric()));
    let account = account.ok_or_else(|| Error::access("set AZURE_STORAGE_ACCOUNT_NAME"))?;
    let endpoint = setting(&["AZURE_STORAGE_ENDPOINT"], "BlobEndpoint");
    let mut builder = MicrosoftAzureBuilder::new()
        .with_account(account)
        .with_container_name(container)
        .with_retry(no_retries())
        .with_http_connector(connector(endpoint.as_deref(), clients)?);
    if let Some(endpoint) = endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    for (key, name) in [
        (AzureKey::ClientId, "AZURE_CLIENT_ID"),
        (AzureKey::AuthorityId, "AZURE_TENANT_ID"),
        (AzureKey::AuthorityHost, "AZURE_AUTHORITY_HOST"),
    ] {
        if let Some(value) = env.get(name) {
            builder = builder.with_config(key, value);
        }
    }
    let key = setting(&["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"], "AccountKey");
    let sas = setting(&["AZURE_STORAGE_SAS_TOKEN"], "SharedAccessSignature");
    let found = [
        ("access_key", AzureKey::AccessKey, key),
        ("sas_token", AzureKey::SasKey, sas),
        ("workload_identity", AzureKey::FederatedTokenFile, env.get("AZURE_FEDERATED_TOKEN_FILE")),
        ("client_secret", AzureKey::ClientSecret, env.get("AZURE_CLIENT_SECRET")),
    ];
    let found = found.into_iter().find_map(|(kind, key, value)| Some((kind, key, value?)));
    // Naming the kind stops object_store from falling back on a managed identity.
    let (unsigned, mut anonymous) = (env.is_set(ANONYMOUS), None);
    let kind = if unsigned || (found.is_none() && !env.is_set(INSTANCE)) {
        builder = builder.with_bearer_token_authorization("none").with_skip_signature(true);
        anonymous = Some("AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN");
        "bearer_token"
    } else if let Some((kind, key, value)) = found {
        builder = builder.with_config(key, value);
        kind
    } else {
        "managed_identity"
    };
    let builder = builder.with_config(AzureKey::CredentialType, kind);
    Ok(Store { objects: boxed(builder.build())?, anonymous, region: None })
}
