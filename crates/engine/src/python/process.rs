//! A pool of Python processes, each running `forebay._runner`.
//!
//! They talk over a socket, in frames: a length as eight little-endian bytes, and that many bytes.
//! Before it answers, a process sends an empty frame for each record that it starts on.

use std::{
    io::{self, BufReader, BufWriter, ErrorKind, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream, unix::process::CommandExt},
    path::PathBuf,
    process::{Child, Command},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_columns::{Buffer, packet::Packet};
use forebay_plan::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::Python;

/// The version of the frames and packets. `forebay._runner` refuses any other.
const PROTOCOL: &str = "2";
/// Importing a framework and loading a model can take minutes.
const START_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a process that has closed its socket gets to say how it ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_FRAME_BYTES: u64 = 16 << 30;
/// The pool is what runs in parallel, so libraries should not start threads for every core too.
const THREAD_LIMITS: [&str; 4] =
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"];

/// How a process was lost.
pub(super) enum Loss {
    Hung,
    Crashed(String),
}

pub(super) struct Process {
    child: Child,
    socket: BufReader<UnixStream>,
}

pub(crate) struct Processes {
    interpreter: PathBuf,
    pub(super) modules: Vec<String>,
    /// Each is ready, or says why it could not be started.
    idle: Mutex<Vec<Result<Process>>>,
    idle_count: Semaphore,
}

impl Processes {
    /// Starts `count` processes, and waits until they have imported the modules.
    pub(super) fn start(
        Python { interpreter, modules }: Python,
        count: usize,
    ) -> Result<Arc<Self>> {
        let named = || Some(std::env::var_os("FOREBAY_PYTHON").filter(|v| !v.is_empty())?.into());
        let interpreter = interpreter.or_else(named).unwrap_or_else(|| "python3".into());
        let pool =
            Self { interpreter, modules, idle: Mutex::default(), idle_count: Semaphore::new(0) };
        // One alone first, so that a mistake is reported once.
        pool.give_back(Ok(pool.await_start(pool.spawn()?)?));
        for process in (1..count).map(|_| pool.spawn()).collect::<Result<Vec<_>>>()? {
            pool.give_back(Ok(pool.await_start(process)?));
        }
        Ok(Arc::new(pool))
    }

    /// An idle process, which the caller must give back or replace.
    pub(super) async fn take(self: &Arc<Self>) -> Result<Process> {
        self.idle_count.acquire().await.expect("it is never closed").forget();
        let process = self.idle.lock().pop().expect("there is one for each permit");
        process.inspect_err(|_| self.replace())
    }

    pub(super) fn give_back(&self, process: Result<Process>) {
        self.idle.lock().push(process);
        self.idle_count.add_permits(1);
    }

    /// Starts a process to replace one that is gone, without waiting for it.
    pub(super) fn replace(self: &Arc<Self>) {
        let pool = Arc::clone(self);
        let start = move || pool.give_back(pool.spawn().and_then(|new| pool.await_start(new)));
        if let Err(error) = std::thread::Builder::new().name("forebay-python".into()).spawn(start) {
            self.give_back(Err(Error::unavailable(format!("cannot start a thread: {error}"))));
        }
    }

    fn spawn(&self) -> Result<Process> {
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(&self.interpreter);
            command.args(["-u", "-m", "forebay._runner", PROTOCOL]).args(&self.modules);
            let unset = THREAD_LIMITS.into_iter().filter(|name| std::env::var_os(name).is_none());
            command.envs(unset.map(|name| (name, "1")));
            // In a group of its own, Ctrl-C does not end it while the worker drains.
            let child = command.stdin(OwnedFd::from(theirs)).process_group(0).spawn()?;
            Ok(Process { child, socket: BufReader::new(ours) })
        };
        spawn().map_err(|error: io::Error| self.unusable(&error.to_string()).caused_by(error))
    }

    /// A process first sends `ready`, or why it is not.
    fn await_start(&self, mut process: Process) -> Result<Process> {
        match process.receive(Instant::now() + START_TIMEOUT) {
            Ok(frame) if frame == "ready" => Ok(process),
            Ok(frame) => Err(Error::pipeline(String::from_utf8_lossy(&frame))),
            Err(error) => Err(match process.loss(&error) {
                Loss::Hung => self.unusable("it did not finish its imports in ten minutes"),
                Loss::Crashed(how) => self.unusable(&format!("it ended at once ({how})")),
            }),
        }
    }

    fn unusable(&self, why: &str) -> Error {
        Error::pipeline(format!(
            "cannot run {} for map: {why}; set FOREBAY_PYTHON to a Python that has the forebay \
             package and your modules",
            self.interpreter.display()
        ))
    }
}

impl Process {
    /// Sends a request and returns its answer, keeping `progress` at the row being worked on.
    pub fn exchange(
        &mut self,
        request: &Packet,
        deadline: Instant,
        progress: &AtomicUsize,
    ) -> Result<Bytes, Loss> {
        let mut exchange = || {
            self.send(request, deadline)?;
            let mut started = 0;
            loop {
                let frame = self.receive(deadline)?;
                if !frame.is_empty() {
                    return Ok(frame);
                }
                progress.store(started, Relaxed);
                started += 1;
            }
        };
        exchange().map_err(|error| self.loss(&error))
    }

    fn send(&self, request: &Packet, deadline: Instant) -> io::Result<()> {
        self.socket.get_ref().set_write_timeout(Some(time_left(deadline)))?;
        let mut out = BufWriter::with_capacity(64 << 10, self.socket.get_ref());
        let sent = (out.write_all(&(request.len() as u64).to_le_bytes()))
            .and_then(|()| request.pieces().try_for_each(|piece| out.write_all(piece)))
            .and_then(|()| out.flush());
        // Dropping it whole would try once more to write.
        drop(out.into_parts());
        sent
    }

    fn receive(&mut self, deadline: Instant) -> io::Result<Bytes> {
        if self.socket.buffer().is_empty() {
            self.socket.get_ref().set_read_timeout(Some(time_left(deadline)))?;
        }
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
            match (self.child.try_wait(), error.kind()) {
                (Ok(Some(status)), _) => return Loss::Crashed(status.to_string()),
                (_, ErrorKind::WouldBlock | ErrorKind::TimedOut) => return Loss::Hung,
                _ if Instant::now() > deadline => return Loss::Crashed(error.to_string()),
                _ => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }
}

/// Never zero, which a socket refuses.
fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
