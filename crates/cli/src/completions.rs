//! `forebay completions`

use std::io::{ErrorKind, Write};

use clap::CommandFactory;
use clap_complete::Shell;
use forebay_plan::Result;

use crate::failed;

#[derive(clap::Args)]
#[command(
    after_help = "To turn them on, add this to ~/.bashrc:\n  source <(forebay completions bash)"
)]
pub(crate) struct Arguments {
    /// The shell that will run the script
    shell: Shell,
}

pub(crate) fn run(arguments: Arguments) -> Result<()> {
    // The generator panics if its output is closed, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(
        arguments.shell,
        &mut crate::Arguments::command(),
        "forebay",
        &mut script,
    );
    match std::io::stdout().write_all(&script) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(failed("write the script", error))
        }
        _ => Ok(()),
    }
}
