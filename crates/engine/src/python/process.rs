//! One Python process, which runs `forebay._runner`.
//!
//! It is talked to over a socket, in frames: a length as eight little-endian bytes, and that many
//! bytes. It keeps the number of the row in hand in a shared file, which costs it no system call.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, BufWriter, ErrorKind, Read, Write},
    os::{
        fd::AsFd,
        unix::{fs::FileExt, net::UnixStream},
    },
    process::ExitStatus,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_columns::Buffer;
use rustix::process::{Pid, Signal, kill_process_group};

use super::{descriptors::send_descriptors, fork_server::Forked};

/// How long a process that has closed its socket gets to say how it ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_FRAME_BYTES: u64 = 16 << 30;

/// How a process was lost.
pub(super) enum Loss {
    Hung,
    Crashed(String),
}

/// The means of watching a process and ending it.
pub(super) enum Child {
    Spawned(std::process::Child),
    Forked(Forked),
}

/// Dropping it kills the process, and whatever that has started.
pub(super) struct Process {
    child: Child,
    socket: BufReader<UnixStream>,
    /// The same socket, for another thread to shut down.
    pub line: Arc<UnixStream>,
    row_in_hand: File,
    /// The keys of the callables that it has prepared, each data set with its length.
    pub prepared: HashMap<u64, Option<u64>>,
}

impl Drop for Child {
    fn drop(&mut self) {
        match self {
            Self::Spawned(child) => {
                // It leads a group, which holds the programs that it has started.
                let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
                let _ = child.kill().and_then(|()| child.wait());
            }
            Self::Forked(child) => child.kill(),
        }
    }
}

impl Process {
    /// Hands the process its shared file, and the `greeting` that it waits for.
    pub fn new(
        child: Child,
        socket: UnixStream,
        greeting: &[u8],
        deadline: Instant,
    ) -> io::Result<Self> {
        let row_in_hand = unnamed_file()?;
        row_in_hand.set_len(size_of::<u64>() as u64)?;
        let (line, socket) = (Arc::new(socket.try_clone()?), BufReader::new(socket));
        let process = Self { child, socket, line, row_in_hand, prepared: HashMap::new() };
        // If the process has ended already, its first frame or its exit status will tell why.
        let _ = send_descriptors(process.socket.get_ref(), &[process.row_in_hand.as_fd()])
            .and_then(|()| process.send(&[greeting], deadline));
        Ok(process)
    }

    /// Sends a request, given in pieces, and returns its answer.
    pub fn exchange(&mut self, request: &[&[u8]], deadline: Instant) -> Result<Bytes, Loss> {
        self.send(request, deadline).map_err(|error| self.loss(&error))?;
        self.receive(deadline)
    }

    pub fn receive(&mut self, deadline: Instant) -> Result<Bytes, Loss> {
        self.read_frame(deadline).map_err(|error| self.loss(&error))
    }

    /// How it ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        match &mut self.child {
            Child::Spawned(child) => child.try_wait().ok()?,
            Child::Forked(child) => child.try_wait(),
        }
    }

    /// The row of the latest request that it has begun last.
    pub fn row_in_hand(&self) -> usize {
        let mut row = [0; 8];
        let read = self.row_in_hand.read_exact_at(&mut row, 0);
        read.map_or(0, |()| u64::from_ne_bytes(row) as usize)
    }

    fn send(&self, pieces: &[&[u8]], deadline: Instant) -> io::Result<()> {
        self.socket.get_ref().set_write_timeout(Some(time_left(deadline)))?;
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut out = BufWriter::with_capacity((8 + len).min(64 << 10), self.socket.get_ref());
        let sent = (out.write_all(&(len as u64).to_le_bytes()))
            .and_then(|()| pieces.iter().try_for_each(|piece| out.write_all(piece)))
            .and_then(|()| out.flush());
        // Dropping it whole would try once more to write.
        drop(out.into_parts());
        sent
    }

    fn read_frame(&mut self, deadline: Instant) -> io::Result<Bytes> {
        self.socket.get_ref().set_read_timeout(Some(time_left(deadline)))?;
        let mut len = [0; 8];
        self.socket.read_exact(&mut len)?;
        let len @ ..=MAX_FRAME_BYTES = u64::from_le_bytes(len) else {
            return Err(io::Error::other("its answer is over the limit of 16 GiB"));
        };
        let mut frame = Buffer::stale(len as usize);
        self.socket.read_exact(&mut frame)?;
        Ok(frame.freeze())
    }

    fn loss(&mut self, error: &io::Error) -> Loss {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        loop {
            match (self.exit_status(), error.kind()) {
                (Some(status), _) => return Loss::Crashed(status.to_string()),
                (_, ErrorKind::WouldBlock | ErrorKind::TimedOut) => return Loss::Hung,
                _ if Instant::now() > deadline => return Loss::Crashed(error.to_string()),
                _ => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }
}

/// It needs no writable folder, which a container may lack.
#[cfg(target_os = "linux")]
fn unnamed_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("forebay", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

#[cfg(not(target_os = "linux"))]
fn unnamed_file() -> io::Result<File> {
    tempfile::tempfile()
}

/// Never zero, which a socket refuses.
fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}
