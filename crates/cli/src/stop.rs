//! The signals that tell a command to stop.

use std::io::Read;

use forebay_plan::Result;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
};

use crate::{child::PARENT_VARIABLE, failed};

/// Catches SIGINT and SIGTERM from when it is made.
pub(crate) struct Stop {
    interrupt: Signal,
    terminate: Signal,
    /// Closes when the command that started this one has gone, however it went.
    parent: Option<mpsc::Receiver<()>>,
}

impl Stop {
    pub fn new() -> Result<Self> {
        let catch = |kind| signal(kind).map_err(|error| failed("catch signals", error));
        let parent = std::env::var_os(PARENT_VARIABLE).map(|_| {
            let (alive, parent) = mpsc::channel(1);
            std::thread::spawn(move || {
                let _ = std::io::stdin().read_to_end(&mut Vec::new());
                drop(alive);
            });
            parent
        });
        Ok(Self {
            interrupt: catch(SignalKind::interrupt())?,
            terminate: catch(SignalKind::terminate())?,
            parent,
        })
    }

    /// Waits for the next request to stop.
    pub async fn requested(&mut self) {
        let orphaned = async {
            match &mut self.parent {
                Some(parent) => parent.recv().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
            _ = orphaned => self.parent = None,
        }
    }
}
