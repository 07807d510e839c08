"""One of a worker's Python processes: `python -m forebay._runner PROTOCOL MODULE...`.

Its standard input is a socket to the worker. A frame on it is a length as eight little-endian
bytes, and that many bytes.
"""

import faulthandler
import importlib
import os
import select
import socket
import sys
import threading
from collections.abc import Sequence

from forebay import __version__
from forebay._map import Functions, report
from forebay._packet import Piece

PROTOCOL = "2"


def main(protocol: str, *modules: str) -> None:
    worker = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that users' code cannot read the socket
    os.register_at_fork(after_in_child=lambda: _let_go(worker))
    faulthandler.enable()
    threading.Thread(target=_end_with, args=(worker,), daemon=True).start()
    source, sink = worker.makefile("rb"), worker.makefile("wb", 64 << 10)

    def send(pieces: Sequence[Piece]) -> bool:
        sink.write(sum(map(len, pieces)).to_bytes(8, "little"))
        for piece in pieces:
            sink.write(piece if isinstance(piece, bytes) else piece.data)
        sink.flush()
        return True

    problem = _prepare(protocol, modules)
    send([(problem or "ready").encode(errors="backslashreplace")])
    functions = Functions({}, modules)
    while not problem and len(length := source.read(8)) == 8:
        packet = bytearray(int.from_bytes(length, "little"))
        if source.readinto(packet) == len(packet):
            send(functions.answer(packet, lambda row: send([])))


def _prepare(protocol: str, modules: Sequence[str]) -> str | None:
    if protocol != PROTOCOL:
        return f"{sys.executable} has forebay {__version__}; install the worker's release there"
    for module in modules:
        try:
            importlib.import_module(module)
        except BaseException as error:  # noqa: BLE001 - a module may call sys.exit
            remedy = f"install it for {sys.executable}, or add its folder to PYTHONPATH"
            return f"cannot import {module} for map ({remedy}): {report(error)}"
    return None


def _let_go(worker: socket.socket) -> None:
    """A forked child that held the socket open would hide a crash from the worker."""
    os.dup2(0, worker.fileno(), inheritable=False)


def _end_with(worker: socket.socket) -> None:
    """Ends this process when the worker is gone, even in the middle of a call."""
    poll = select.poll()
    poll.register(worker, select.POLLHUP)
    poll.poll()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
