//! Starting other `forebay` commands as processes that cannot outlive this one.

use std::{path::PathBuf, process::Stdio};

use forebay_plan::Result;
use tokio::process::Command;

use crate::failed;

/// Tells a command to stop when its standard input closes, as it does when its parent dies.
pub(crate) const PARENT_VARIABLE: &str = "FOREBAY_STOP_WITH_PARENT";

/// How this command was installed, and so how to start it again.
#[derive(Clone, Debug)]
pub enum Launcher {
    /// As a binary of its own.
    Binary,
    /// With the Python package, for this interpreter.
    Python(PathBuf),
}

impl Launcher {
    /// A subcommand that stops when its `stdin` is dropped, and is killed when it is dropped itself.
    pub(crate) fn command(&self, subcommand: &str) -> Result<Command> {
        let mut command = match self {
            Self::Binary => Command::new(
                std::env::current_exe().map_err(|error| failed("find this program", error))?,
            ),
            Self::Python(interpreter) => {
                let mut command = Command::new(interpreter);
                // -P keeps the working folder off the module path.
                command.args(["-P", "-m", "forebay"]);
                command
            }
        };
        // In a group of its own it misses a terminal's Ctrl-C, so the parent decides the order.
        command
            .arg(subcommand)
            .env(PARENT_VARIABLE, "1")
            .stdin(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true);
        Ok(command)
    }
}
