"""A Python process that answers the engine on a socket.

A worker starts one as `python -m forebay._runner PROTOCOL MODULE...`, with the socket as its
standard input. `crates/engine/src/python/process.rs` is the other end.
"""

import faulthandler
import importlib
import json
import mmap
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from forebay import __version__, _modules
from forebay._calls import Calls
from forebay._faults import report
from forebay._generators import Generators
from forebay._packet import Piece

PROTOCOL = "3"
SEND_BUFFER_BYTES = 4 << 20
"""With room for a whole answer, the processes need not take turns. The system may allow less."""


class Connection:
    """Frames: a length as eight little-endian bytes, and that many bytes."""

    def __init__(self, engine: socket.socket) -> None:
        self._engine = engine
        engine.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        self._source = open(engine.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._sink = open(engine.fileno(), "wb", 64 << 10, closefd=False)  # noqa: SIM115
        os.register_at_fork(after_in_child=self._let_go)
        threading.Thread(target=self._end_with_engine, daemon=True).start()

    def greet(self) -> Any:
        """Takes the file for the row in hand. Returns the code to expect, if that is known."""
        _, [shared], _, _ = socket.recv_fds(self._engine, 1, 1)
        self._row_in_hand = memoryview(mmap.mmap(shared, 8)).cast("Q")
        os.close(shared)
        return json.loads(self._receive() or "null")

    def send(self, pieces: Sequence[Piece]) -> None:
        self._sink.write(sum(map(len, pieces)).to_bytes(8, "little"))
        for piece in pieces:
            self._sink.write(piece if isinstance(piece, bytes) else piece.data)
        self._sink.flush()

    def serve(self, calls: Calls, code: Any) -> None:
        """Says that this process is ready with its `code`, and answers until the engine goes."""
        self.send([json.dumps({"code": code}).encode()])
        note_row = partial(self._row_in_hand.__setitem__, 0)
        while (packet := self._receive()) is not None:
            note_row(0)
            self.send(calls.answer(packet, note_row))

    def _receive(self) -> bytearray | None:
        length = self._source.read(8)
        frame = bytearray(int.from_bytes(length, "little"))
        return frame if len(length) == 8 and self._source.readinto(frame) == len(frame) else None

    def _let_go(self) -> None:
        """A forked child that held the socket open would hide a crash from the engine."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._engine.fileno(), inheritable=False)

    def _end_with_engine(self) -> None:
        """Ends this process and its group when the engine is gone, even in the middle of a call."""
        poll = select.poll()
        poll.register(self._engine, select.POLLHUP)
        poll.poll()
        os.killpg(os.getpid(), signal.SIGKILL)


def main(protocol: str, *modules: str) -> None:
    connection = Connection(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that users' code cannot read the socket
    faulthandler.enable()
    if protocol != PROTOCOL:
        problem = f"{sys.executable} has forebay {__version__}; install the worker's release there"
        return connection.send([problem.encode(errors="backslashreplace")])
    code = connection.greet()
    generators = Generators(is_beside_trainer=False)
    try:
        # Before the imports, so that a file which changes meanwhile is noticed.
        code = code or {module: _modules.of_worker(module) for module in modules}
        generators.seed(0)  # a module may draw while it is imported, and must do so alike in all
        for module in modules:
            _import(module)
        expected = _modules.ExpectedCode(code)
        expected.check_loaded()
    except (ImportError, OSError, _modules.CodeChanged) as problem:
        return connection.send([str(problem).encode(errors="backslashreplace")])
    calls = Calls(generators, {}, {}, modules, expected)
    connection.serve(calls, code)


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except BaseException as error:  # noqa: BLE001 - a module may call sys.exit
        remedy = f"install it for {sys.executable}, or add its folder to PYTHONPATH"
        raise ImportError(f"cannot import {module} for map ({remedy}): {report(error)}") from None


if __name__ == "__main__":
    main(*sys.argv[1:])
