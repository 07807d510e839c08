//! Choosing where keys for S3 come from.
//!
//! reqsign's providers get the keys. Its own chain of them is not used, because that ends at the
//! metadata address, and goes on to another identity when the intended one fails.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_plan::{Error, Result};
use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential,
    ECSCredentialProvider, IMDSv2CredentialProvider, ProcessCredentialProvider, RequestSigner,
    SSOCredentialProvider, StaticCredentialProvider,
};
use reqsign_core::{Context, ProvideCredential, ProvideCredentialDyn, Signer};

use super::{Issuer, Key, aws_profile::Profile, context::context};
use crate::remote::{
    client::Clients,
    env::{Env, INSTANCE},
    stores::printable,
};

/// A longer chain of `source_profile`s is taken for a circle.
const MAX_ROLES: usize = 8;

pub(in crate::remote) struct AwsIssuer {
    provider: Arc<dyn ProvideCredentialDyn<Credential = Credential>>,
    context: Context,
    remedy: String,
    can_change: bool,
}

#[async_trait]
impl Issuer for AwsIssuer {
    async fn issue(&self) -> reqsign_core::Result<Key> {
        let found = self.provider.provide_credential(&self.context).await?;
        let found = found.ok_or_else(|| reqsign_core::Error::config_invalid("none were found"))?;
        Ok(Key {
            id: found.access_key_id,
            secret: found.secret_access_key,
            session_token: found.session_token.filter(|token| !token.is_empty()),
            expires: found.expires_in,
        })
    }

    fn remedy(&self) -> &str {
        &self.remedy
    }

    fn can_change(&self) -> bool {
        self.can_change
    }
}

/// The first source of keys that is set up, if any is. It sends nothing.
pub(in crate::remote) fn issuer(
    env: &Env,
    profile: &Profile,
    region: &str,
    clients: &Arc<Clients>,
) -> Result<Option<AwsIssuer>> {
    let suffix = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    // AWS_ENDPOINT_URL is not for this: it usually names a server that has only buckets.
    let sts = env.get("AWS_ENDPOINT_URL_STS").or_else(|| profile.endpoint_of("sts"));
    let sts = sts.unwrap_or_else(|| format!("https://sts.{region}.{suffix}"));
    let sources = Sources { env, region, sts, context: context(env, clients) };
    if let Some(issuer) = sources.variables()? {
        return Ok(Some(issuer));
    }
    if let (Some(file), Some(role)) =
        (env.get("AWS_WEB_IDENTITY_TOKEN_FILE"), env.get("AWS_ROLE_ARN"))
    {
        return Ok(Some(sources.web_identity(&role, file, env.get("AWS_ROLE_SESSION_NAME"))));
    }
    if let Some(issuer) = sources.profile(profile, 0)? {
        return Ok(Some(issuer));
    }
    Ok(env.is_set(INSTANCE).then(|| sources.container().unwrap_or_else(|| sources.instance())))
}

struct Sources<'a> {
    env: &'a Env,
    region: &'a str,
    /// The endpoint that roles are assumed at.
    sts: String,
    context: Context,
}

impl Sources<'_> {
    fn issuer(
        &self,
        provider: impl ProvideCredential<Credential = Credential>,
        remedy: impl Into<String>,
    ) -> AwsIssuer {
        let (provider, context) = (Arc::new(provider), self.context.clone());
        AwsIssuer { provider, context, remedy: remedy.into(), can_change: true }
    }

    /// The keys that `get` finds under the names of their variables.
    fn plain_keys(&self, get: impl Fn(&str) -> Option<String>) -> Result<Option<AwsIssuer>> {
        let get = |name| get(name).map(|value| printable(name, value)).transpose();
        let (Some(id), Some(secret)) = (get("AWS_ACCESS_KEY_ID")?, get("AWS_SECRET_ACCESS_KEY")?)
        else {
            return Ok(None);
        };
        let mut provider = StaticCredentialProvider::new(&id, &secret);
        if let Some(token) = get("AWS_SESSION_TOKEN")? {
            provider = provider.with_session_token(&token);
        }
        Ok(Some(self.issuer(provider, "copy the keys again")))
    }

    fn variables(&self) -> Result<Option<AwsIssuer>> {
        match self.plain_keys(|name| self.env.get(name))? {
            Some(issuer) => Ok(Some(AwsIssuer { can_change: false, ..issuer })),
            None if self.env.first(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]).is_some() => {
                Err(Error::access("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"))
            }
            None => Ok(None),
        }
    }

    fn profile_keys(&self, profile: &Profile) -> Result<Option<AwsIssuer>> {
        self.plain_keys(|name| profile.get(&name.to_lowercase()))
    }

    /// `depth` counts the roles that wait for this profile's keys.
    fn profile(&self, profile: &Profile, depth: usize) -> Result<Option<AwsIssuer>> {
        let (name, keys) = (&profile.name, self.profile_keys(profile)?);
        // As a role's source, a profile gives its own keys even if it also names a role.
        if depth > 0 && keys.is_some() {
            return Ok(keys);
        }
        if let Some(role) = profile.get("role_arn") {
            return self.role(profile, &role, depth).map(Some);
        }
        if profile.get("sso_account_id").or_else(|| profile.get("sso_session")).is_some()
            && profile.get("credential_process").is_none()
        {
            let provider = SSOCredentialProvider::new().with_profile(name);
            return Ok(Some(self.issuer(provider, format!("run aws sso login --profile {name}"))));
        }
        match profile.get("credential_process") {
            Some(command) if keys.is_none() => {
                let provider = ProcessCredentialProvider::new().with_command(command);
                let remedy =
                    format!("run the credential_process of the profile {name:?} to see why");
                Ok(Some(self.issuer(provider, remedy)))
            }
            _ => Ok(keys),
        }
    }

    fn role(&self, profile: &Profile, role: &str, depth: usize) -> Result<AwsIssuer> {
        let session = profile.get("role_session_name");
        if let Some(file) = profile.get("web_identity_token_file") {
            return Ok(self.web_identity(role, file, session));
        }
        let source = self.role_source(profile, depth)?;
        let signer = RequestSigner::new("sts", self.region);
        let signer = Signer::new(self.context.clone(), source.provider, signer);
        let mut provider = AssumeRoleCredentialProvider::new(role.to_owned(), signer)
            .with_role_session_name(session.unwrap_or_else(|| "forebay".into()))
            .with_region(self.region.to_owned())
            .with_sts_endpoint(&self.sts);
        if let Some(id) = profile.get("external_id") {
            provider = provider.with_external_id(id);
        }
        if let Some(seconds) = profile.get("duration_seconds") {
            let invalid = |_| unusable(profile, "has a duration_seconds that is no number");
            provider = provider.with_duration_seconds(seconds.parse().map_err(invalid)?);
        }
        Ok(self.issuer(provider, format!("check who may assume {role}, or {}", source.remedy)))
    }

    /// Where the keys come from that the role of `profile` is assumed with.
    fn role_source(&self, profile: &Profile, depth: usize) -> Result<AwsIssuer> {
        if profile.get("mfa_serial").is_some() {
            return Err(unusable(
                profile,
                "needs an MFA code; use a credential_process that gives one",
            ));
        }
        if depth == MAX_ROLES {
            return Err(unusable(profile, "leads back to itself; check each source_profile"));
        }
        let source =
            match (profile.get("source_profile"), profile.get("credential_source").as_deref()) {
                (Some(name), _) => {
                    self.profile(&profile.other(&name, "source_profile")?, depth + 1)?
                }
                (None, Some("Ec2InstanceMetadata" | "EcsContainer"))
                    if !self.env.is_set(INSTANCE) =>
                {
                    let problem =
                        format!("uses this machine's identity; set {INSTANCE}=1 to allow that");
                    return Err(unusable(profile, &problem));
                }
                (None, Some("Ec2InstanceMetadata")) => Some(self.instance()),
                (None, Some("EcsContainer")) => self.container(),
                (None, _) => None,
            };
        source.ok_or_else(|| {
            unusable(profile, "has no keys to assume its role with; check its source_profile")
        })
    }

    fn web_identity(&self, role: &str, token_file: String, session: Option<String>) -> AwsIssuer {
        let remedy = format!("check the token in {token_file}, and who may assume {role}");
        let provider = AssumeRoleWithWebIdentityCredentialProvider::new()
            .with_role_arn(role)
            .with_web_identity_token_file(token_file)
            // Policies may name this session, so it cannot change.
            .with_role_session_name(session.unwrap_or_else(|| "WebIdentitySession".into()))
            .with_sts_endpoint(&self.sts);
        self.issuer(provider, remedy)
    }

    /// ECS's agent or EKS's, if a variable names one.
    fn container(&self) -> Option<AwsIssuer> {
        let mut provider = match self.env.get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") {
            Some(path) => ECSCredentialProvider::new().with_relative_uri(path),
            None => ECSCredentialProvider::new()
                .with_endpoint(self.env.get("AWS_CONTAINER_CREDENTIALS_FULL_URI")?),
        };
        if let Some(file) = self.env.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE") {
            provider = provider.with_auth_token_file(file);
        }
        Some(self.issuer(provider, "check the role of this pod or task"))
    }

    fn instance(&self) -> AwsIssuer {
        let remedy = "check that this machine has a role, and AWS_EC2_METADATA_DISABLED is not set";
        self.issuer(IMDSv2CredentialProvider::new(), remedy)
    }
}

fn unusable(profile: &Profile, problem: &str) -> Error {
    Error::access(format!("the AWS profile {:?} {problem}", profile.name))
}
