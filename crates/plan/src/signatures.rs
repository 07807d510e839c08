//! Keeping the secrets of web URLs out of names that outlast them, and out of what people see.
//!
//! A name drops only the parameters that are known to sign, because the others may choose the file.
//! What is shown drops the whole query, because any parameter may be a secret.

use std::borrow::Cow;

/// A query is signed if it has one of these.
const SIGNATURES: [&str; 5] =
    ["sig", "signature", "x-amz-signature", "x-goog-signature", "x-oss-signature"];
const SIGNING_PREFIXES: [&str; 3] = ["x-amz-", "x-goog-", "x-oss-"];
/// What comes with a signature of S3, GCS or their CDNs. States depend on these lists.
const SIGNING_PARAMETERS: &str = "signature expires awsaccesskeyid googleaccessid ossaccesskeyid \
    security-token policy key-pair-id keyname urlprefix";
/// The parts of one of Azure's shared access signatures.
const SAS_PARAMETERS: &str = "sig sv ss srt sp se st sip spr sr si sdd ses skoid sktid skt ske sks \
    skv saoid suoid scid skdutid sduoid";

fn is_web(url: &str) -> bool {
    url.starts_with("https://") || url.starts_with("http://")
}

/// The URL without the parameters that change when it is signed again. Others are kept as they are.
pub fn unsigned_url(url: &str) -> Cow<'_, str> {
    let Some((path, query)) = is_web(url).then(|| url.split_once('?')).flatten() else {
        return url.into();
    };
    let name_of = |pair: &str| pair.split('=').next().unwrap_or_default().to_ascii_lowercase();
    let names: Vec<String> = query.split('&').map(name_of).collect();
    let Some(signature) = names.iter().find(|name| SIGNATURES.contains(&name.as_str())) else {
        return url.into();
    };
    let known = if signature == "sig" { SAS_PARAMETERS } else { SIGNING_PARAMETERS };
    let mut kept = Vec::new();
    for (pair, name) in query.split('&').zip(&names) {
        let is_signing = SIGNING_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || known.split(' ').any(|parameter| parameter == name);
        if !is_signing {
            kept.push(pair);
        }
    }
    if kept.is_empty() { path.into() } else { format!("{path}?{}", kept.join("&")).into() }
}

/// A path as it is, or a web URL without its query, user and password.
pub fn shown_url(url: &str) -> Cow<'_, str> {
    if is_web(url) { without_user(url.split('?').next().unwrap_or(url)) } else { url.into() }
}

/// `text` without the query, user and password of any web URL in it.
pub fn hide_secrets(text: String) -> String {
    let first_url = text.find("http://").into_iter().chain(text.find("https://")).min();
    let Some(first_url) = first_url else { return text };
    let mut shown = text[..first_url].to_owned();
    // A URL's path may hold spaces, so a query counts in any later word.
    for word in text[first_url..].split_inclusive(|c: char| c.is_whitespace() || c == '"') {
        let bare = word.trim_end_matches(|c: char| c.is_whitespace() || "\"'`:;,.)]\\".contains(c));
        let kept = match bare.split_once('?') {
            Some((before, query)) if before.contains("://") || query.contains('=') => before,
            _ => bare,
        };
        shown += &without_user(kept);
        shown += &word[bare.len()..];
    }
    shown
}

fn without_user(url: &str) -> Cow<'_, str> {
    let Some((scheme, rest)) = url.split_once("://") else { return url.into() };
    let authority = rest.split('/').next().unwrap_or(rest);
    match authority.rfind('@') {
        // In abfss://container@account, that part is no secret.
        Some(at) if scheme.ends_with("http") || scheme.ends_with("https") => {
            format!("{scheme}://{}", &rest[at + 1..]).into()
        }
        _ => url.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_loses_only_what_signs() {
        for (url, expected) in [
            ("https://h/a?X-Amz-Date=1&versionId=7&X-Amz-Signature=b/c", "https://h/a?versionId=7"),
            ("https://h/a?AWSAccessKeyId=k&Expires=1&Signature=s", "https://h/a"),
            ("https://h/a?X-Goog-Credential=k&X-Goog-Signature=s", "https://h/a"),
            ("https://h/a?sv=1&se=2&sp=r&snapshot=3&sig=s", "https://h/a?snapshot=3"),
            ("https://h/a?id=1&expires=2&st=3", "https://h/a?id=1&expires=2&st=3"),
            ("https://h/a?st=3&signature=s", "https://h/a?st=3"),
            ("/data/a?sig=1", "/data/a?sig=1"),
        ] {
            assert_eq!(unsigned_url(url), expected);
        }
    }

    #[test]
    fn what_is_shown_has_no_query_and_no_password() {
        assert_eq!(shown_url("https://me:word@h/a@b c?key=x y"), "https://h/a@b c");
        for kept in ["s3://b/a?.tar", "abfss://data@account/a", "/data/a?b=c"] {
            assert_eq!(shown_url(kept), kept);
        }
        for (text, expected) in [
            ("no \"http://h/a b?key=x\"; why?", "no \"http://h/a b\"; why?"),
            ("https://u:p@h/a?x: not (http://h/b?sig=1).", "https://h/a: not (http://h/b)."),
            ("http://h or abfss://c@a/b", "http://h or abfss://c@a/b"),
        ] {
            assert_eq!(hide_secrets(text.into()), expected);
        }
    }
}
