//! A container on Azure Blob Storage.

mod account;

use std::time::Duration;

use async_trait::async_trait;
use forebay_plan::Result;
use object_store::azure::{
    AzureConfigKey as Setting, AzureCredential, AzureCredentialProvider, MicrosoftAzureBuilder,
};
use reqsign_core::time::Timestamp;

use self::account::Account;
use super::{Setup, Store, no_retries, unusable};
use crate::remote::{
    connector::{Connector, Peer},
    credentials::{Issuer, Key, Renewer, issuer_connector},
    env::{ANONYMOUS, INSTANCE},
};

/// object_store does not tell when a token expires, but replaces one that has less than this left.
const KNOWN_LIFE: Duration = Duration::from_secs(300);

pub(super) fn build(setup: &Setup) -> Result<Store> {
    let &Setup { bucket, env, clients, .. } = setup;
    let (container, host) =
        bucket.split_once('@').map_or((bucket, None), |(own, host)| (own, Some(host)));
    let account = Account::find(host, env)?;
    let builder = |connector: Connector| {
        MicrosoftAzureBuilder::new()
            .with_account(&account.name)
            .with_container_name(container)
            .with_endpoint(account.endpoint.clone())
            .with_retry(no_retries())
            .with_http_connector(connector)
    };
    let bucket = builder(Connector::new(clients, Peer::Bucket));
    // Naming the kind stops object_store from falling back on a managed identity.
    let with = |builder: MicrosoftAzureBuilder, kind: &str, setting: Setting, value: String| {
        builder.with_config(Setting::CredentialType, kind).with_config(setting, value)
    };
    let anonymous = |bucket| {
        let bucket = with(bucket, "bearer_token", Setting::Token, "none".into());
        let store = Store::new(bucket.with_skip_signature(true).build())?;
        Ok(Store {
            anonymous: Some("AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN"),
            ..store
        })
    };
    if env.is_set(ANONYMOUS) {
        return anonymous(bucket);
    }
    if let Some(key) =
        env.first(&["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"]).or(account.key.clone())
    {
        return Store::new(with(bucket, "access_key", Setting::AccessKey, key).build());
    }
    if let Some(sas) = env.get("AZURE_STORAGE_SAS_TOKEN").or(account.sas.clone()) {
        return Store::new(with(bucket, "sas_token", Setting::SasKey, sas).build());
    }

    // A second store is built only for its tokens, which go through a connector of their own.
    let authority = env.get("AZURE_AUTHORITY_HOST").unwrap_or_else(|| account.authority.into());
    let mut tokens = builder(issuer_connector(env, clients))
        .with_authority_host(authority.trim_end_matches('/'));
    for (setting, name) in [
        (Setting::ClientId, "AZURE_CLIENT_ID"),
        (Setting::AuthorityId, "AZURE_TENANT_ID"),
        (Setting::MsiEndpoint, "IDENTITY_ENDPOINT"),
    ] {
        if let Some(value) = env.get(name) {
            tokens = tokens.with_config(setting, value);
        }
    }
    let tokens = if let Some(file) = env.get("AZURE_FEDERATED_TOKEN_FILE") {
        with(tokens, "workload_identity", Setting::FederatedTokenFile, file)
    } else if let Some(secret) = env.get("AZURE_CLIENT_SECRET") {
        with(tokens, "client_secret", Setting::ClientSecret, secret)
    } else if env.is_set(INSTANCE) {
        tokens.with_config(Setting::CredentialType, "managed_identity")
    } else {
        return anonymous(bucket);
    };
    let issuer = AzureIssuer(tokens.build().map_err(unusable)?.credentials().clone());
    let renewer = Renewer::new(setup.keys, issuer);
    let credentials = renewer.provider(|key| AzureCredential::BearerToken(key.secret.clone()));
    let store = Store::new(bucket.with_credentials(credentials).build())?;
    Ok(Store { renewer: Some(renewer), ..store })
}

struct AzureIssuer(AzureCredentialProvider);

#[async_trait]
impl Issuer for AzureIssuer {
    async fn issue(&self) -> reqsign_core::Result<Key> {
        match self.0.get_credential().await.as_deref() {
            Ok(AzureCredential::BearerToken(token)) => {
                let expires = Some(Timestamp::now() + KNOWN_LIFE);
                Ok(Key { secret: token.clone(), expires, ..Key::default() })
            }
            _ => Err(reqsign_core::Error::unexpected("no token could be read")),
        }
    }

    fn remedy(&self) -> &str {
        "check AZURE_CLIENT_ID, AZURE_TENANT_ID, and the secret, token file or managed identity"
    }
}
