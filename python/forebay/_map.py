"""Calls users' functions for the engine, in a trainer or in a worker's Python process."""

import functools
import importlib
import os
import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import TracebackType
from typing import Any

import numpy as np

from forebay._functions import Function, takes_rng
from forebay._packet import Layout, Piece, Reader, Unfit, Writer, own

MAX_MESSAGE = 4000


class Unusable(Exception):
    """The function cannot be used as it is, whatever the record."""


class Turns:
    """Lends the global generators to one thread at a time, and puts their state back afterwards."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._holder: object | None = None
        self._expiry = 0.0

    @contextmanager
    def take(self, timeout: float) -> Iterator[None]:
        """A holder that hangs has been given up after its `timeout`, and loses its turn."""
        turn = object()
        with self._changed:
            while self._holder and (left := self._expiry - time.monotonic()) > 0:
                self._changed.wait(min(left, 1))
            if not self._holder:
                self._saved = random.getstate(), np.random.get_state(legacy=False)
            self._holder, self._expiry = turn, time.monotonic() + timeout
        try:
            yield
        finally:
            with self._changed:
                if self._holder is turn:
                    random.setstate(self._saved[0])
                    np.random.set_state(self._saved[1])
                    self._holder = None
                    self._changed.notify()


TURNS = Turns()


class Functions:
    """Answers the engine's requests. On a worker, `allowed` lists the modules that it may use."""

    def __init__(self, callables: Mapping[int, Function], allowed: Sequence[str] | None) -> None:
        self._callables, self._allowed = callables, allowed
        self._found: dict[tuple[int, str], tuple[Function, bool]] = {}

    def answer(self, packet: bytearray, progress: Callable[[int], bool]) -> list[Piece]:
        reader = Reader(packet)
        request, row = reader.about, 0
        shared = self._allowed is None and request["seed_globals"]
        about: Any
        try:
            call, writer, made = _Call(*self._find(request), request), Writer(reader.layouts), []
            inputs = [reader.batch()] if request["batched"] else reader.records()
            with TURNS.take(request["timeout"]) if shared else nullcontext():
                for row, (fields, seed) in enumerate(zip(inputs, request["seeds"], strict=True)):
                    if not progress(row):
                        raise Unusable("Python is shutting down")
                    try:
                        made.append(call(fields, seed))
                        if request["kept_by"] and call.drew(seed):
                            call.refuse_if_random(packet, row, seed, reader.layouts)
                    except Unfit as error:
                        raise Unfit(str(error), row) from None
            if request["batched"]:
                writer.add_batch(made[0])
            else:
                writer.add_records(made)
            return writer.finish("done")
        except Unusable as error:
            about = {"pipeline": _text(str(error))}
        except Unfit as error:
            about = _bad_record(error.row, f"{request['function']} returned {error}", [])
        except BaseException as error:  # noqa: BLE001 - even SystemExit must not end the process
            about = _bad_record(
                row, f"{request['function']} raised {report(error)}", _frames(error)
            )
        return Writer({}).finish(about)

    def _find(self, request: Mapping[str, Any]) -> tuple[Function, bool]:
        key = stage, name = request["stage"], request["function"]
        if key not in self._found:
            function = self._callables[stage] if stage in self._callables else self._import(name)
            self._found[key] = function, takes_rng(function)
        return self._found[key]

    def _import(self, name: str) -> Function:
        module, _, attribute = name.partition(":")
        if not self._allows(module):
            raise Unusable(f"the worker's --allow-python does not name {module}")
        try:
            function: Function | None = getattr(importlib.import_module(module), attribute, None)
        except BaseException as error:  # noqa: BLE001 - a module may call sys.exit
            raise Unusable(f"cannot import {module}: {report(error)}") from None
        if not callable(function):
            raise Unusable(f"{module} has no function {attribute}")
        inner: Any = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        home = getattr(inner, "__module__", None) or type(inner).__module__
        if not self._allows(home):
            raise Unusable(
                f"{name} comes from {home}, which the worker's --allow-python does not name; call "
                f"it from a function that {module} defines"
            )
        return function

    def _allows(self, module: str) -> bool:
        allowed = self._allowed
        return allowed is None or any(f"{module}.".startswith(f"{name}.") for name in allowed)


class _Call:
    """A function, seeded as a request asks."""

    def __init__(self, function: Function, has_rng: bool, request: Mapping[str, Any]) -> None:
        self._function, self._has_rng, self._request = function, has_rng, request
        if has_rng and request["kept_by"]:
            raise self._frozen()

    def __call__(self, fields: dict[str, Any], seed: int) -> Mapping[str, Any]:
        if self._request["seed_globals"]:
            _seed(seed)
        options = {"rng": np.random.default_rng(seed)} if self._has_rng else {}
        made = self._function(fields, **options)
        if self._request["is_predicate"]:
            return {"value": own("value", _truth(made))}
        if not isinstance(made, Mapping):
            raise Unfit(f"{type(made).__name__}, not a dict of fields")
        if not made or not all(isinstance(name, str) for name in made):
            raise Unfit(f"the fields {list(made)}; return at least one, and name each with a str")
        if self._request["batched"]:
            return made
        return {name: own(name, value) for name, value in made.items()}

    def drew(self, seed: int) -> bool:
        """Whether the global generators have moved since they were given `seed`."""
        if not self._request["seed_globals"]:
            return False
        after = random.random(), np.random.random()
        _seed(seed)
        return after != (random.random(), np.random.random())

    def refuse_if_random(
        self, packet: bytearray, row: int, seed: int, given: Mapping[str, Layout]
    ) -> None:
        """Another thread may have drawn, so only a result that follows the seed proves it."""

        def result(seed: int) -> bytes:
            writer = Writer(given)
            writer.add_records([self(Reader(bytearray(packet)).records()[row], seed)])
            return b"".join(map(bytes, writer.finish(None)))

        # Each record tries other seeds, so that a rare draw shows in the end.
        if len({result(seed ^ change) for change in range(4)}) > 1:
            raise self._frozen()

    def _frozen(self) -> Unusable:
        function, stage = self._request["function"], self._request["kept_by"]
        if self._request["is_predicate"]:
            return Unusable(
                f"{function} is random, but a filter keeps the same records in every epoch; use "
                "random_split for a random part"
            )
        return Unusable(
            f"{function} is random, so with the {stage} after it every epoch would get the same "
            f"draws; move {stage} before it"
        )


def _truth(result: Any) -> bool:
    """A predicate's result counts as in an `if`, unless it looks meant for a `map`."""
    if isinstance(result, Mapping):
        raise Unusable("the predicate returned a dict; return True or False, or use map")
    try:
        return bool(result)
    except ValueError:
        raise Unfit(f"{type(result).__name__}, which is neither true nor false") from None


def _seed(seed: int) -> None:
    random.seed(seed)
    # Both are Mersenne Twisters, and one key would give them the same numbers.
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])


def _bad_record(row: int, message: str, frames: list[str]) -> dict[str, Any]:
    return {"record": {"row": row, "message": _text(message), "frames": frames}}


def _users_traceback(error: BaseException) -> TracebackType | None:
    """An exception's traceback from the user's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") in ("forebay", "importlib"):
        trace = trace.tb_next
    return trace


def _frames(error: BaseException) -> list[str]:
    """Where an exception was raised, so that the engine can tell one failure from another."""
    frames = traceback.walk_tb(_users_traceback(error))
    return [_text(f"{frame.f_code.co_filename}:{line}") for frame, line in frames]


def report(error: BaseException) -> str:
    """An exception, and then its traceback from the user's first frame on."""
    trace = _users_traceback(error)
    summary = f"{type(error).__name__}: {error}".splitlines()[0][:200].removesuffix(": ")
    if trace is None:
        return summary
    return f"{summary}\n{''.join(traceback.format_exception(type(error), error, trace)).rstrip()}"


def _text(message: str) -> str:
    """Valid Unicode that is short enough for an error on the wire."""
    if len(message) > MAX_MESSAGE:
        message = f"{message[: MAX_MESSAGE // 2]}\n...\n{message[-MAX_MESSAGE // 2 :]}"
    return message.encode(errors="backslashreplace").decode()
