//! `forebay dispatcher`

use std::net::SocketAddr;

use forebay_dispatcher::Config;
use forebay_plan::Result;
use forebay_proto::transport;
use forebay_storage::Allow;
use tokio::net::TcpListener;

use crate::{DEFAULT_SERVICE, failed, say, stop::Stop};

/// Starts the line that tells a parent process, or a person, which port was taken.
pub(crate) const LISTENING: &str = "dispatcher listening on ";

#[derive(clap::Args)]
#[group(id = "dispatcher")]
pub(crate) struct Arguments {
    /// The address to listen on. Port 0 takes a free one
    #[arg(long, env = "FOREBAY_LISTEN", value_name = "ADDR", default_value = DEFAULT_SERVICE)]
    listen: String,
    /// The folders and URL prefixes that jobs may read [default: the working folder]
    #[arg(long, env = "FOREBAY_ALLOW", value_name = "PREFIX", num_args = 1..)]
    allow: Vec<String>,
    /// A folder or bucket to keep indexes in [default: the user's cache folder]
    #[arg(long, env = "FOREBAY_INDEX", value_name = "URL")]
    index: Option<String>,
}

impl Arguments {
    /// Checks the arguments, then binds.
    pub async fn bind(self) -> Result<(TcpListener, SocketAddr, Config)> {
        // The variable is one value, so it separates its prefixes with commas. A flag's may hold them.
        let listed =
            std::env::var("FOREBAY_ALLOW").ok().filter(|list| self.allow == [list.as_str()]);
        let mut prefixes =
            listed.map_or(self.allow, |list| list.split(',').map(Into::into).collect());
        prefixes.retain(|prefix| !prefix.is_empty());
        if prefixes.is_empty() {
            prefixes.push(".".into());
        }
        let config = Config { allow: Allow::prefixes(&prefixes)?, index: self.index };
        let listener = transport::bind(&self.listen).await?;
        let address = listener.local_addr().map_err(|error| failed("listen", error))?;
        say(format_args!("{LISTENING}{address}"));
        Ok((listener, address, config))
    }
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let mut stop = Stop::new()?;
    let (listener, _, config) = arguments.bind().await?;
    forebay_dispatcher::run(listener, config, stop.requested()).await
}
