//! Which storage account a URL means, and where that is.
//!
//! Settings that belong to another account than the URL's are left aside. Otherwise a container of
//! the same name would be read from that account, which `--allow` has not seen.

use forebay_plan::{Error, Result};
use object_store::azure::authority_hosts;

use crate::remote::{Env, stores::parse_endpoint};

/// What follows `ACCOUNT.blob.` in each of Azure's clouds, and where that cloud's tokens come from.
/// A URL can name no other host, since whoever writes it would be sent the server's tokens.
const CLOUDS: [(&str, &str); 5] = [
    ("core.windows.net", authority_hosts::AZURE_PUBLIC_CLOUD),
    ("core.usgovcloudapi.net", authority_hosts::AZURE_GOVERNMENT),
    ("core.chinacloudapi.cn", authority_hosts::AZURE_CHINA),
    ("fabric.microsoft.com", authority_hosts::AZURE_PUBLIC_CLOUD),
    ("storage.azure.net", authority_hosts::AZURE_PUBLIC_CLOUD),
];

pub(super) struct Account {
    pub name: String,
    pub endpoint: String,
    /// Where its tokens come from.
    pub authority: &'static str,
    /// These two are from the connection string, if that is this account's.
    pub key: Option<String>,
    pub sas: Option<String>,
}

impl Account {
    /// `host` is what follows the `@` in the URL, if it has one.
    pub fn find(host: Option<&str>, env: &Env) -> Result<Self> {
        let connection = env.get("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
        let field = |key: &str| {
            let mut pairs = connection.split(';').filter_map(|pair| pair.split_once('='));
            Some(pairs.find(|pair| pair.0.trim() == key)?.1.trim().to_owned())
        };
        let owner = field("AccountName").or_else(|| account_at(&field("BlobEndpoint")?));
        let named = env.first(&["AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"]);
        let name = match host {
            Some(host) => host.split('.').next().map(str::to_owned),
            None => named.clone().or(owner.clone()),
        };
        let is_plain = |name: &String| name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        let name = name.filter(|name| !name.is_empty() && is_plain(name));
        let name = name.ok_or_else(|| Error::access("set AZURE_STORAGE_ACCOUNT_NAME"))?;

        let is_own = |owner: &String| owner.eq_ignore_ascii_case(&name);
        let owner = owner.or_else(|| field("BlobEndpoint").and(named.clone()));
        let own_field = |key: &str| field(key).filter(|_| owner.as_ref().is_none_or(is_own));
        let endpoint = env.get("AZURE_STORAGE_ENDPOINT");
        // Only a URL that names its account can name another than the endpoint's.
        let endpoint = endpoint
            .filter(|url| host.is_none() || account_at(url).or(named).as_ref().is_none_or(is_own));
        if endpoint.is_none() && owner.is_none() && field("BlobEndpoint").is_some() {
            return Err(Error::access(format!(
                "AZURE_STORAGE_CONNECTION_STRING does not say whose its BlobEndpoint is; unset it, \
                 or add AccountName={name} if it is this account's"
            )));
        }
        let endpoint = match endpoint.or_else(|| own_field("BlobEndpoint")) {
            Some(endpoint) => endpoint,
            None => format!("https://{}", blob_host(&name, host, own_field("EndpointSuffix"))?),
        };
        let url = parse_endpoint(&endpoint)?;
        let cloud = cloud_of(url.host_str().unwrap_or_default());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            authority: cloud.map_or(authority_hosts::AZURE_PUBLIC_CLOUD, |cloud| cloud.1),
            key: own_field("AccountKey"),
            sas: own_field("SharedAccessSignature"),
            name,
        })
    }
}

fn cloud_of(host: &str) -> Option<(&'static str, &'static str)> {
    CLOUDS
        .into_iter()
        .find(|(suffix, _)| host.strip_suffix(suffix).is_some_and(|rest| rest.ends_with('.')))
}

/// The host of an account's blobs. `suffix` is the connection string's.
fn blob_host(name: &str, host: Option<&str>, suffix: Option<String>) -> Result<String> {
    let Some(host) = host.filter(|host| host.contains('.')) else {
        return Ok(format!("{name}.blob.{}", suffix.as_deref().unwrap_or(CLOUDS[0].0)));
    };
    // A private endpoint answers under the account's usual name, which its certificate has.
    let host = host.to_ascii_lowercase().replace(".privatelink.", ".").replace(".dfs.", ".blob.");
    let has_suffix = suffix.is_some_and(|suffix| host == format!("{name}.blob.{suffix}"));
    if has_suffix || (host.contains(".blob.") && cloud_of(&host).is_some()) {
        return Ok(host);
    }
    Err(Error::pipeline(format!(
        "{host} is in none of Azure's clouds; check the URL, or set AZURE_STORAGE_ENDPOINT"
    )))
}

/// The account that an endpoint names: in its host on Azure, or in its path on an emulator.
fn account_at(endpoint: &str) -> Option<String> {
    let url = parse_endpoint(endpoint).ok()?;
    let name = match url.domain() {
        Some(host) if cloud_of(host).is_some() => host.split('.').next(),
        Some(host) if host.contains('.') => None,
        _ => url.path_segments()?.next(),
    };
    name.filter(|name| !name.is_empty()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn find(host: &str, variables: &[(&str, &str)]) -> Result<Account> {
        let all = variables
            .iter()
            .map(|(name, value)| (format!("AZURE_STORAGE_{name}"), value.to_string()));
        Account::find(
            Some(host).filter(|host| !host.is_empty()),
            &Env(Some(Arc::new(all.collect()))),
        )
    }

    #[test]
    fn the_host_in_a_url_chooses_the_cloud() {
        for (host, expected) in [
            ("prod", "prod.blob.core.windows.net"),
            ("prod.dfs.core.windows.net", "prod.blob.core.windows.net"),
            ("prod.privatelink.dfs.core.windows.net", "prod.blob.core.windows.net"),
            ("prod.dfs.core.usgovcloudapi.net", "prod.blob.core.usgovcloudapi.net"),
            ("prod.blob.core.chinacloudapi.cn", "prod.blob.core.chinacloudapi.cn"),
            ("prod.z7.dfs.storage.azure.net", "prod.z7.blob.storage.azure.net"),
            ("westus-onelake.dfs.fabric.microsoft.com", "westus-onelake.blob.fabric.microsoft.com"),
        ] {
            assert_eq!(find(host, &[]).unwrap().endpoint, format!("https://{expected}"));
        }
        for host in ["prod.blob.example.com", "prod.blob.notcore.windows.net"] {
            assert!(find(host, &[]).is_err(), "{host}");
        }
        let china = [("CONNECTION_STRING", "AccountName=a;EndpointSuffix=core.chinacloudapi.cn")];
        let account = find("", &china).unwrap();
        assert_eq!(account.endpoint, "https://a.blob.core.chinacloudapi.cn");
        assert_eq!(account.authority, authority_hosts::AZURE_CHINA);
    }

    #[test]
    fn the_settings_of_another_account_are_left_aside() {
        for setting in [
            (
                "CONNECTION_STRING",
                "AccountName=dev;AccountKey=a==;BlobEndpoint=http://gateway.test",
            ),
            ("CONNECTION_STRING", "BlobEndpoint=https://dev.blob.core.windows.net/;AccountKey=a=="),
            ("ENDPOINT", "http://azurite:10000/dev"),
        ] {
            let prod = find("prod.dfs.core.windows.net", &[setting]).unwrap();
            assert_eq!((&*prod.endpoint, prod.key), ("https://prod.blob.core.windows.net", None));
            let dev = find("dev.dfs.core.windows.net", &[setting]).unwrap();
            assert!(setting.1.contains(&dev.endpoint));
            assert_eq!(dev.key.is_some(), setting.1.contains("AccountKey"));
        }
        let unnamed = [("CONNECTION_STRING", "BlobEndpoint=http://gateway.test")];
        assert!(find("prod", &unnamed).err().unwrap().message().contains("AccountName=prod"));
        let gateway = find("prod", &[("ENDPOINT", "http://gateway.test/")]).unwrap();
        assert_eq!(gateway.endpoint, "http://gateway.test");
        let with_path = [("ENDPOINT", "http://gateway:8080/blob"), ("ACCOUNT_NAME", "prod")];
        assert_eq!(find("", &with_path).unwrap().endpoint, "http://gateway:8080/blob");
    }
}
