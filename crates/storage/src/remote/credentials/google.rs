//! Tokens for GCS, from a credentials file or from the metadata server.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_plan::{Error, Result};
use reqsign_core::{Context, ProvideCredential, ProvideCredentialDyn};
use reqsign_google::{
    Credential, ServiceAccountImpersonationCredentialProvider, ServiceAccountImpersonationGrant,
    ServiceAccountTokenCredentialProvider, StaticCredentialProvider, VmMetadataCredentialProvider,
};
use serde_json::Value;

use super::{Issuer, Key, context::context};
use crate::remote::{Env, client::Clients};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

type Provider = Arc<dyn ProvideCredentialDyn<Credential = Credential>>;

pub(in crate::remote) struct GoogleIssuer {
    provider: Provider,
    context: Context,
    remedy: String,
}

impl GoogleIssuer {
    /// `file` is what a credentials file holds, and `origin` says where it is from.
    pub fn of_file(file: &Value, origin: &str, env: &Env, clients: &Arc<Clients>) -> Result<Self> {
        let provider = provider(file).map_err(|error| error.context(origin))?;
        let remedy = format!("check {origin}, or run gcloud auth application-default login");
        Ok(Self { provider, context: context(env, clients), remedy })
    }

    pub fn of_instance(env: &Env, clients: &Arc<Clients>) -> Self {
        let host = env.first(&["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"]);
        // The address, unlike the name, needs no DNS server.
        let host = host.unwrap_or_else(|| "169.254.169.254".into());
        Self {
            provider: Arc::new(VmMetadataCredentialProvider::new().with_endpoint(host)),
            context: context(env, clients),
            remedy: "check the service account of this machine or pod".into(),
        }
    }
}

#[async_trait]
impl Issuer for GoogleIssuer {
    async fn issue(&self) -> reqsign_core::Result<Key> {
        let token =
            self.provider.provide_credential(&self.context).await?.and_then(|own| own.token);
        let token = token.ok_or_else(|| reqsign_core::Error::unexpected("no token was given"))?;
        Ok(Key { secret: token.access_token, expires: token.expires_at, ..Key::default() })
    }

    fn remedy(&self) -> &str {
        &self.remedy
    }
}

fn provider(file: &Value) -> Result<Provider> {
    let as_written = || StaticCredentialProvider::new(file.to_string());
    match file["type"].as_str().unwrap_or_default() {
        "authorized_user" | "external_account" => Ok(Arc::new(as_written())),
        "service_account" => {
            Ok(Arc::new(ServiceAccountTokenCredentialProvider::from_provider(as_written())))
        }
        // reqsign's own reading of such a file takes only a user's login as the source.
        "impersonated_service_account" => {
            let url = file["service_account_impersonation_url"].as_str().unwrap_or_default();
            let target = last_part(url).strip_suffix(":generateAccessToken").ok_or_else(|| {
                Error::access("it names no account to impersonate; make the file again")
            })?;
            let delegates = file["delegates"].as_array().into_iter().flatten();
            let grant = ServiceAccountImpersonationGrant::new(target.replace("%40", "@"), [SCOPE])
                .with_delegates(delegates.filter_map(Value::as_str).map(last_part));
            let source = provider(&file["source_credentials"])?;
            Ok(Arc::new(ServiceAccountImpersonationCredentialProvider::new(source, grant)))
        }
        other => Err(Error::access(format!(
            "credentials of the type {other:?} cannot be used; give a service_account, \
             authorized_user, external_account or impersonated_service_account"
        ))),
    }
}

fn last_part(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}
