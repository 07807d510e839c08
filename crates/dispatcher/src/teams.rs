//! The file of `--teams`: who may read what, and their shares of the fleet.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    path::{Path, PathBuf},
    sync::Arc,
};

use forebay_open::Grants;
use forebay_plan::{Error, Plan, Result, allows_module, decode_text};
use forebay_proto::{
    access::{Credentials, Sources},
    v1,
};
use forebay_storage::Allow;
use serde::Deserialize;

use crate::{Dispatcher, run_blocking};

const MAX_NAME_BYTES: usize = 63;
const SHARES: std::ops::RangeInclusive<f64> = 0.001..=1000.0;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    token_file: PathBuf,
    allow: Vec<String>,
    #[serde(default)]
    allow_python: Vec<String>,
    share: Option<f64>,
    max_workers: Option<std::num::NonZeroU32>,
}

pub(crate) struct Team {
    pub grants: Grants,
    modules: Vec<String>,
    max_workers: Option<u32>,
    for_workers: v1::Team,
}

/// By name.
pub(crate) type Teams = BTreeMap<String, Arc<Team>>;

impl Team {
    pub fn name(&self) -> &str {
        &self.for_workers.name
    }

    /// Whether both may do the same.
    pub fn has_rights_of(&self, other: &Self) -> bool {
        self.modules == other.modules
            && self.grants.read.to_prefixes() == other.grants.read.to_prefixes()
    }

    pub fn check_python(&self, plan: &Plan) -> Result<()> {
        match plan.python_modules().find(|module| !allows_module(&self.modules, module)) {
            None => Ok(()),
            Some(module) => Err(Error::access(format!(
                "team {} may not run Python from {module}; name it in the team's allow_python",
                self.name()
            ))),
        }
    }
}

/// Where the teams come from, and what they have to stay within.
#[derive(Clone)]
pub(crate) struct TeamsFile {
    pub path: PathBuf,
    pub grants: Grants,
    pub credentials: Credentials,
}

impl TeamsFile {
    /// Reads it and its token files, which blocks.
    pub fn read(&self) -> Result<Teams> {
        self.parse().map_err(|error| error.context(format_args!("--teams {}", self.path.display())))
    }

    fn parse(&self) -> Result<Teams> {
        if !self.credentials.has_token() {
            return Err(Error::access(
                "the service needs a token of its own too; pass --token-file",
            ));
        }
        let bytes = std::fs::read(&self.path)
            .map_err(|error| Error::pipeline(format!("cannot read it: {error}")))?;
        // The parser's whole message quotes the line, which may hold a token by mistake.
        let text = decode_text(&bytes).text;
        // A shell empties the file before it writes it again.
        if text.is_empty() {
            return Err(Error::pipeline("it is empty; to have no teams, leave a comment in it"));
        }
        let entries: BTreeMap<String, Entry> = toml::from_str(&text).map_err(|error| {
            let line = 1 + text[..error.span().map_or(0, |span| span.start)].matches('\n').count();
            Error::pipeline(format!("line {line}: {}", error.message()))
        })?;
        let (mut teams, mut digests) = (Teams::new(), self.credentials.token_digests());
        for (name, entry) in entries {
            let context = |error: Error| error.context(format_args!("team {name:?}"));
            let team = self.team(&name, entry).map_err(context)?;
            if team.for_workers.token_digests.iter().any(|own| digests.contains(own)) {
                return Err(context(Error::access(
                    "another team or the service has its token; give it its own",
                )));
            }
            digests.extend_from_slice(&team.for_workers.token_digests);
            teams.insert(name, Arc::new(team));
        }
        Ok(teams)
    }

    fn team(&self, name: &str, entry: Entry) -> Result<Team> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(Error::pipeline(format!(
                "a name is up to {MAX_NAME_BYTES} letters, digits, dots, hyphens and underscores"
            )));
        }
        let share = entry.share.unwrap_or(1.0);
        if !SHARES.contains(&share) {
            return Err(Error::pipeline(format!(
                "share must be from {} to {}",
                SHARES.start(),
                SHARES.end()
            )));
        }
        let read = Allow::prefixes(&entry.allow)?;
        self.grants.read.check_covers(&read)?;
        let token_file = self.path.parent().unwrap_or(Path::new("")).join(entry.token_file);
        let tokens = Sources { token_file: Some(token_file), ..Sources::default() }.load()?;
        Ok(Team {
            grants: Grants { read, write: self.grants.write.clone(), is_team: true },
            modules: entry.allow_python,
            max_workers: entry.max_workers.map(Into::into),
            for_workers: v1::Team {
                name: name.into(),
                share,
                token_digests: tokens.token_digests(),
            },
        })
    }
}

impl Dispatcher {
    /// The team of this name as it is now.
    pub(crate) fn team(&self, name: &str) -> Result<Arc<Team>> {
        let team = self.teams.lock().get(name).cloned();
        team.ok_or_else(|| Error::access(format!("the service has no team {name} any more")))
    }

    pub(crate) fn set_teams(&self, teams: Teams) {
        let caps = teams.iter().filter_map(|(name, team)| Some((name.clone(), team.max_workers?)));
        self.core.lock().set_team_caps(caps.collect());
        let for_workers: Arc<[_]> = teams.values().map(|team| team.for_workers.clone()).collect();
        *self.teams.lock() = teams;
        if for_workers != *self.access.teams.borrow() {
            tracing::info!(teams = for_workers.len(), "loaded the teams");
            self.access.teams.send_replace(for_workers);
        }
    }

    /// Reads the file again and again. While it has a mistake, the teams stay as they were.
    pub(crate) async fn follow_teams(&self, file: Option<TeamsFile>) -> Infallible {
        let Some(file) = file else { return std::future::pending().await };
        let (mut timer, mut problem) = (self.access.reload_timer(), None);
        loop {
            timer.tick().await;
            let file = file.clone();
            let found =
                run_blocking(move || file.read()).await.map(|teams| self.set_teams(teams)).err();
            if let Some(error) = found.as_ref().filter(|_| found != problem) {
                tracing::warn!("the teams stay as they were: {error}");
            }
            problem = found;
        }
    }
}
