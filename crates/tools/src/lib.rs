//! The commands that look at data and rewrite it. Each is a file with its arguments and a `run`.

pub mod example;

use forebay_plan::Result;

/// One of these commands.
#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    /// Runs it, and returns its exit status.
    pub async fn run(self) -> Result<u8> {
        match self {}
    }
}
