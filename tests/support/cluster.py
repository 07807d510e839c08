"""Real dispatcher and worker processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "forebay"]
# Only a debug build obeys FOREBAY_FAULT.
DEBUG_BUILD = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"
DEBUG_COMMAND = [str(Path(os.environ.get("DEBUG_PROGRAMS", DEBUG_BUILD)) / "forebay")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, what="the condition", timeout=30):
    """Wait until `condition()` is true, and return it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.03)
    return result


def run(*arguments, check=True, **options):
    """Run a `forebay` command to its end."""
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


class Server(subprocess.Popen):
    def __init__(self, command, log, env=None, **options):
        self.log_path = log
        with open(log, "ab") as output:
            environment = os.environ | (env or {})
            super().__init__(command, stdout=output, stderr=output, env=environment, **options)

    def log(self):
        return self.log_path.read_text()

    def cpu_seconds(self):
        return sum(psutil.Process(self.pid).cpu_times()[:2])

    def peak_memory(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10

    def freeze(self):
        self.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def end(self):
        self.kill()
        self.wait()


class Emulator:
    """Waits for a subclass's `process` until `is_ready()`, and ends it on exit."""

    def __enter__(self):
        try:
            eventually(self.is_ready, type(self).__name__, timeout=90)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


class Cluster:
    """Starts servers on loopback, logs them under `folder`, and ends them all on exit."""

    def __init__(self, folder, allow):
        self.folder, self.allow = folder, allow
        self.address = f"127.0.0.1:{free_port()}"
        self.servers, self.workers, self.dispatcher = [], [], None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for server in self.servers:
            server.end()
            if "PYTEST_CURRENT_TEST" in os.environ:  # pytest shows this if the test failed
                print(f"--- {server.args}\n{server.log()}")

    def spawn(self, *arguments, command=COMMAND, **options):
        log = self.folder / f"server-{len(self.servers)}.log"
        self.servers.append(Server([*command, *map(str, arguments)], log, **options))
        return self.servers[-1]

    def start_dispatcher(self, *flags, **options):
        flags = ("--listen", self.address, "--allow", self.allow, *flags)
        server = self.dispatcher = self.spawn("dispatcher", *flags, **options)
        eventually(lambda: "listening" in server.log() or server.poll() is not None)
        assert server.poll() is None, server.log()
        return server

    def start_worker(self, *flags, threads=1, fault=None, wait=True, **options):
        if fault:
            options = {"command": DEBUG_COMMAND, "env": {"FOREBAY_FAULT": fault}} | options
        flags = ("--dispatcher", self.address, "--threads", threads, *flags)
        self.workers.append(worker := self.spawn("worker", *flags, **options))
        if wait:
            eventually(lambda: "registered" in worker.log(), "a worker to register")
        return worker

    def start(self, workers=1, *flags, **options):
        self.start_dispatcher()
        for _ in range(workers):
            self.start_worker(*flags, **options)
        return self

    def status(self, *flags):
        return json.loads(run("status", "--service", self.address, "--json", *flags).stdout)

    def records_made(self):
        """What each worker has reported so far. Reports come once a second."""
        return [worker["records"] for worker in self.status()["workers"]]
