"""Calls the function of a `map` or a `filter` on the rows of a request."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from forebay import _generators
from forebay._faults import BadRecord, Unusable, report
from forebay._functions import Function, takes_rng
from forebay._generators import Generators
from forebay._packet import Reader, Unfit, Writer, own
from forebay._repeats import Repeats, Request

Progress = Callable[[int], bool | None]
"""Is told each row as it is begun. It returns False if Python is shutting down."""

WATCHED_CALLS = 256
"""In the trainer, this many calls are watched for draws from PyTorch's generator."""
OWN_GENERATOR = "give the function a parameter rng, and seed any generator of its own from that"
SHARED_TORCH = (
    "if it draws from PyTorch's generator, as torchvision's transforms do, pass processes= to the "
    "Loader, which then seeds that for each record and leaves the trainer's alone; otherwise "
)


class MapCall:
    """One function, ready for any number of requests."""

    def __init__(self, name: str, function: Function, generators: Generators) -> None:
        self._name = name
        self._function = function
        self._generators = generators
        self._has_rng = takes_rng(function)
        shared = SHARED_TORCH if generators.is_beside_trainer else ""
        self.repeats = Repeats(name, shared + OWN_GENERATOR)

    def answer(self, reader: Reader, progress: Progress) -> Writer:
        if self._has_rng and reader.about["kept_by"]:
            raise self.repeats.frozen(reader.about)
        request, made = reader.about, []
        scheduled = self.repeats.scheduled_rows(request)
        watch = self._watcher(request)
        for row, fields in enumerate([reader.batch()] if request["batched"] else reader.records()):
            if progress(row) is False:
                raise Unusable("Python is shutting down")
            original = copy.deepcopy(fields) if watch or row in scheduled else fields
            try:
                self._seed(request, request["seeds"][row])
                before = watch and watch()
                made.append(self._call(request, fields, request["seeds"][row]))
                drew = before != (watch and watch())
                if drew or row in scheduled:
                    result = _write(reader, made[-1:]).join()
                    again = partial(self._again, reader, original)
                    self.repeats.check(request, row, result, again, drew)
            except Unfit as error:
                raise BadRecord(row, f"{self._name} returned {error}") from None
            except Unusable:
                raise
            except BaseException as error:  # noqa: BLE001 - even SystemExit must not end the process
                raise BadRecord(row, f"{self._name} raised {report(error)}", error) from None
        try:
            return _write(reader, made)
        except Unfit as error:
            raise BadRecord(error.row, f"{self._name} returned {error}") from None

    def _watcher(self, request: Request) -> Callable[[], Any] | None:
        """Reads the state of the generators that the function must not draw from."""
        if not self.repeats.heeds_draws():
            return None
        if request["kept_by"]:
            return _generators.state
        is_early = request["earlier_calls"] < WATCHED_CALLS and not self.repeats.warning
        is_shared = self._generators.is_beside_trainer and _generators.torch_state()
        return _generators.torch_state if is_early and is_shared else None

    def _again(self, reader: Reader, fields: dict[str, Any], seed: int) -> bytes:
        self._seed(reader.about, seed)
        return _write(reader, [self._call(reader.about, copy.deepcopy(fields), seed)]).join()

    def _seed(self, request: Request, seed: int) -> None:
        if request["seed_globals"]:
            self._generators.seed(seed)

    def _call(self, request: Request, fields: dict[str, Any], seed: int) -> Mapping[str, Any]:
        options = {"rng": np.random.default_rng(seed)} if self._has_rng else {}
        made = self._function(fields, **options)
        if request["is_predicate"]:
            return {"value": own("value", _truth(made))}
        if not isinstance(made, Mapping):
            raise Unfit(f"{type(made).__name__}, not a dict of fields")
        if not made or not all(isinstance(name, str) for name in made):
            raise Unfit(f"the fields {list(made)}; return at least one, and name each with a str")
        if request["batched"]:
            return made
        return {name: own(name, value) for name, value in made.items()}


def _write(reader: Reader, made: list[Mapping[str, Any]]) -> Writer:
    writer = Writer(reader.layouts)
    if reader.about["batched"]:
        writer.add_batch(made[0])
    else:
        writer.add_records(made)
    return writer


def _truth(result: Any) -> bool:
    """A predicate's result counts as in an `if`, unless it looks meant for a `map`."""
    if isinstance(result, Mapping):
        raise Unusable("the predicate returned a dict; return True or False, or use map")
    try:
        return bool(result)
    except ValueError:
        raise Unfit(f"{type(result).__name__}, which is neither true nor false") from None
