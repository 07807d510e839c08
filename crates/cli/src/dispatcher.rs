//! `forebay dispatcher`

use clap::builder::RangedU64ValueParser;
use forebay_dispatcher::Config;
use forebay_plan::Result;
use forebay_proto::server::Server;
use forebay_storage::Allow;
use forebay_telemetry::{Telemetry, http::Http};

use crate::{DEFAULT_SERVICE, LogFormat, access::Serving, say, stop::Stop};

/// Starts the line that tells a parent process, or a person, which port was taken.
pub(crate) const LISTENING: &str = "dispatcher listening on ";

#[derive(clap::Args)]
#[group(id = "dispatcher")]
pub(crate) struct Arguments {
    /// The address to listen on. Port 0 takes a free one
    #[arg(long, env = "FOREBAY_LISTEN", value_name = "ADDR", default_value = DEFAULT_SERVICE)]
    listen: String,
    /// The folders and URL prefixes that jobs may read. They may write there too, unless --allow-write is given [default: the working folder]
    #[arg(long, env = "FOREBAY_ALLOW", value_name = "PREFIX", num_args = 1..)]
    allow: Vec<String>,
    /// The only folders and URL prefixes where jobs may write, for `cache` and `pack --service`
    #[arg(long, env = "FOREBAY_ALLOW_WRITE", value_name = "PREFIX", num_args = 1..)]
    allow_write: Vec<String>,
    /// A TOML file that gives each team its token, its data and its share of the workers. Changes need no restart
    #[arg(long, env = "FOREBAY_TEAMS", value_name = "FILE")]
    teams: Option<std::path::PathBuf>,
    /// A folder or bucket to keep indexes in [default: the user's cache folder]
    #[arg(long, env = "FOREBAY_INDEX", value_name = "URL")]
    index: Option<String>,
    /// The most jobs that may run at once. A job is a pipeline with its data and seed
    #[arg(long, env = "FOREBAY_MAX_JOBS", value_name = "N", default_value = "256", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    max_jobs: usize,
    /// The most loaders that may be open at once, over all jobs
    #[arg(long, env = "FOREBAY_MAX_READERS", value_name = "N", default_value = "16384", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 20))]
    max_readers: usize,
    #[command(flatten)]
    pub serving: Serving,
}

impl Arguments {
    /// Checks the arguments, then binds.
    pub async fn bind(
        self,
        telemetry: &Telemetry,
        log_format: LogFormat,
    ) -> Result<(Server, Option<Http>, Config)> {
        let mut prefixes = split_prefixes(self.allow, "FOREBAY_ALLOW");
        let writable = split_prefixes(self.allow_write, "FOREBAY_ALLOW_WRITE");
        if prefixes.is_empty() {
            prefixes.push(".".into());
        }
        let config = Config {
            allow: Allow::prefixes(&prefixes)?,
            allow_write: (!writable.is_empty()).then(|| Allow::prefixes(&writable)).transpose()?,
            teams: self.teams,
            index: self.index,
            max_jobs: self.max_jobs,
            max_readers: self.max_readers,
            starts_workers: false,
        };
        let (server, http) = self.serving.bind(&self.listen, telemetry).await?;
        match log_format {
            LogFormat::Text => say(format_args!("{LISTENING}{}", server.address())),
            LogFormat::Json => tracing::info!("{LISTENING}{}", server.address()),
        }
        Ok((server, http, config))
    }
}

/// The `variable` is one value, so it separates its prefixes with commas. A flag's may hold them.
fn split_prefixes(given: Vec<String>, variable: &str) -> Vec<String> {
    let listed = std::env::var(variable).ok().filter(|list| given == [list.as_str()]);
    let mut prefixes = listed.map_or(given, |list| list.split(',').map(Into::into).collect());
    prefixes.retain(|prefix| !prefix.is_empty());
    prefixes
}

pub(crate) async fn run(
    arguments: Arguments,
    telemetry: &Telemetry,
    log_format: LogFormat,
) -> Result<()> {
    let mut stop = Stop::new()?;
    let (server, http, config) = arguments.bind(telemetry, log_format).await?;
    forebay_dispatcher::run(server, http, config, Box::pin(stop.requested())).await
}
