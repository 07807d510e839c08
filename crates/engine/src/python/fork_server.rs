//! A copy of the trainer, made once, from which an embedded loader's Python processes are forked.
//!
//! So every process starts with the objects that the trainer had when its loader opened, even one
//! that replaces another. `forebay/_fork_server.py` is the other end.

use std::{
    io::{self, Read},
    net::Shutdown,
    os::{
        fd::AsFd,
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::ExitStatus,
    time::{Duration, Instant},
};

use forebay_plan::{Error, Result};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::{Host, descriptors::send_descriptors};

/// How long the server gets to end its processes before it is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it ends the server and all its processes.
#[derive(Debug)]
pub struct ForkServer {
    socket: UnixStream,
    pid: Pid,
}

/// A forked process. The server writes its exit status to this socket, and kills it when the socket
/// is shut down.
pub(super) struct Forked(UnixStream);

impl ForkServer {
    /// Forks the trainer. A lock that another of its threads holds just now stays held in the copy,
    /// so call this while the trainer waits.
    pub fn start(host: &dyn Host) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair().map_err(|error| {
            Error::unavailable(format!("cannot start Python processes: {error}")).caused_by(error)
        })?;
        let pid = Pid::from_raw(host.fork(theirs.as_fd())? as i32);
        Ok(Self { socket, pid: pid.ok_or_else(|| Error::internal("the fork has no process id"))? })
    }

    /// Asks for a process that answers on `socket`.
    pub(super) fn fork(&self, socket: &UnixStream) -> io::Result<Forked> {
        let (ours, theirs) = UnixStream::pair()?;
        send_descriptors(&self.socket, &[socket.as_fd(), theirs.as_fd()])?;
        ours.set_nonblocking(true)?;
        Ok(Forked(ours))
    }
}

impl Drop for ForkServer {
    fn drop(&mut self) {
        // Closing would not do, as later forks of the trainer hold the socket too.
        let _ = self.socket.shutdown(Shutdown::Both);
        let deadline = Instant::now() + STOP_TIMEOUT;
        while let Ok(None) = waitpid(Some(self.pid), WaitOptions::NOHANG) {
            if Instant::now() > deadline {
                let _ = kill_process(self.pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Forked {
    /// How it ended, if it has.
    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        let mut status = [0; 4];
        self.0.read_exact(&mut status).ok()?;
        Some(ExitStatus::from_raw(i32::from_le_bytes(status)))
    }

    pub fn kill(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
