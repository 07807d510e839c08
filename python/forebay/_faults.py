"""What goes wrong in users' code, as text for the engine."""

import traceback
from types import TracebackType
from typing import Any

MAX_MESSAGE = 4000


class Unusable(Exception):
    """The function or data set cannot be used as it is, whatever the record."""


class BadRecord(Exception):
    """One row of a request is at fault. `cause` is what the user's code raised."""

    def __init__(self, row: int, message: str, cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.row = row
        self.cause = cause

    def answer(self) -> dict[str, Any]:
        # The engine tells one failure from another by where it was raised.
        trace = _users_traceback(self.cause) if self.cause else None
        frames = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(trace)]
        message = wire_text(str(self))
        return {"row": self.row, "message": message, "frames": list(map(wire_text, frames))}


def report(error: BaseException) -> str:
    """An exception, and then its traceback from the user's first frame on."""
    trace = _users_traceback(error)
    summary = f"{type(error).__name__}: {error}".splitlines()[0][:200].removesuffix(": ")
    if trace is None:
        return summary
    return f"{summary}\n{''.join(traceback.format_exception(type(error), error, trace)).rstrip()}"


def wire_text(message: str) -> str:
    """Valid Unicode that is short enough for an error on the wire."""
    if len(message) > MAX_MESSAGE:
        message = f"{message[: MAX_MESSAGE // 2]}\n...\n{message[-MAX_MESSAGE // 2 :]}"
    return message.encode(errors="backslashreplace").decode()


def _users_traceback(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") in ("forebay", "importlib"):
        trace = trace.tb_next
    return trace
