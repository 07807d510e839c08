"""A copy of the trainer, from which an embedded loader's Python processes are forked.

Each request on its socket is one byte and two sockets: one for the new process to answer on, and a
lifeline. The process's exit status is written to the lifeline, and it is killed when that is shut
down. All are killed when the trainer ends, however it does. Each leads a process group, so that the
programs which it has started end with it. The other end is
`crates/engine/src/python/fork_server.rs`.
"""

import fcntl
import gc
import os
import selectors
import signal
import socket
import stat
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from forebay._calls import Calls
from forebay._runner import Connection

TRAINER_CHECK_SECONDS = 0.25
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")


def start(descriptor: int, calls: Calls) -> int:
    """Forks the server, which listens on `descriptor`, and returns its process id."""
    trainer = os.getpid()
    return _fork(lambda: _Server(socket.socket(fileno=descriptor), trainer, calls).run())


def _fork(main: Callable[[], None]) -> int:
    _flush()  # or the copy would write it again
    with warnings.catch_warnings():
        # Python warns whenever there are other threads. The copy needs none of them.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        _run_and_exit(main)
    return pid


def _run_and_exit(main: Callable[[], None]) -> NoReturn:
    """The copy must never return into the trainer's code, or run its exit handlers."""
    try:
        main()
        os._exit(0)
    except (BrokenPipeError, ConnectionResetError):  # the loader has closed
        os._exit(0)
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


class _Server:
    def __init__(self, requests: socket.socket, trainer: int, calls: Calls) -> None:
        self._requests = requests
        self._trainer = trainer
        self._calls = calls
        self._lifelines: dict[int, socket.socket] = {}
        self._selector = selectors.PollSelector()
        self._wakeups = socket.socketpair()

    def run(self) -> None:
        os.setpgid(0, 0)  # so that it can still clean up when the trainer's group is killed
        _leave_signals_to_trainer()
        _reopen_files()
        gc.freeze()  # a collection would touch, and so copy, every page of the trainer's objects
        self._wakeups[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeups[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._requests, selectors.EVENT_READ)
        self._selector.register(self._wakeups[0], selectors.EVENT_READ)
        try:
            while os.getppid() == self._trainer and self._handle_events():
                pass
        finally:
            for pid in self._lifelines:
                _kill_group(pid)
            for pid in self._lifelines:
                os.waitpid(pid, 0)

    def _handle_events(self) -> bool:
        """Returns whether to go on."""
        for key, _ in self._selector.select(TRAINER_CHECK_SECONDS):
            if key.fileobj is self._requests:
                _, descriptors, _, _ = socket.recv_fds(self._requests, 1, 2)
                if not descriptors:
                    return False
                self._start_process(*(socket.socket(fileno=own) for own in descriptors))
            elif key.fileobj is self._wakeups[0]:
                self._wakeups[0].recv(4096)
            else:
                self._selector.unregister(key.fileobj)
                _kill_group(key.data)
        self._report_exits()
        return True

    def _start_process(self, engine: socket.socket, lifeline: socket.socket) -> None:
        with engine:
            try:
                pid = _fork(lambda: self._answer(engine, lifeline))
            except OSError:  # the engine sees its sockets close
                lifeline.close()
                return
        with suppress(OSError):  # it has ended already
            os.setpgid(pid, pid)
        self._lifelines[pid] = lifeline
        self._selector.register(lifeline, selectors.EVENT_READ, pid)

    def _report_exits(self) -> None:
        while self._lifelines:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            _kill_group(pid)
            with self._lifelines.pop(pid) as lifeline:
                with suppress(KeyError):
                    self._selector.unregister(lifeline)
                with suppress(OSError):
                    lifeline.send(status.to_bytes(4, "little"))

    def _answer(self, engine: socket.socket, lifeline: socket.socket) -> None:
        """Runs in the new process."""
        os.setpgid(0, 0)
        _reopen_files()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for own in (self._requests, lifeline, *self._wakeups, *self._lifelines.values()):
            own.close()
        engine.set_inheritable(False)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        with suppress(AttributeError, OSError, ValueError):  # it will be killed, and never flush
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        # The processes are what runs in parallel, and OpenMP's threads do not survive a fork.
        for name in THREAD_LIMITS:
            os.environ.setdefault(name, "1")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        connection = Connection(engine)
        connection.greet()
        connection.serve(self._calls, {})


def _leave_signals_to_trainer() -> None:
    """What the trainer handles, such as Ctrl-C or a warning of preemption, it may well survive."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)  # other programs would inherit SIG_IGN


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        os.killpg(leader, signal.SIGKILL)


def _reopen_files() -> None:
    """Forks share a file's position, so one's seek would move another's read. It needs Linux."""
    for link in list(Path("/proc/self/fd").glob("*")):
        descriptor = int(link.name)
        with suppress(OSError):
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                with link.open("rb", buffering=0) as own:
                    own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), descriptor, os.get_inheritable(descriptor))
