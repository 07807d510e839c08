"""Answers the engine's requests, in the trainer or in a process of its own.

`crates/engine/src/python/` is the other end. A request either prepares a function or a data set
under a key, or calls what has that key.
"""

import tomllib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from forebay import _functions, _generators, _items, _whole_items
from forebay._dataset import LazyDataset
from forebay._dataset_call import DatasetCall
from forebay._faults import BadRecord, Unusable, wire_text
from forebay._functions import Function
from forebay._generators import Generators
from forebay._map import MapCall, Progress
from forebay._modules import CodeChanged, ExpectedCode
from forebay._packet import Piece, Reader, Writer


class Calls:
    """The trainer has `functions` by stage and `datasets` by branch. A worker has neither, but a
    list of the modules that are `allowed`, and the `code` that those have to match."""

    def __init__(
        self,
        generators: Generators,
        functions: Mapping[int, Function],
        datasets: Mapping[int, LazyDataset],
        allowed: Sequence[str] | None = None,
        code: ExpectedCode | None = None,
    ) -> None:
        self._generators = generators
        self._functions = functions
        self._datasets = datasets
        self._allowed = allowed
        self._code = code
        self._prepared: dict[int, MapCall | DatasetCall] = {}

    def answer(self, packet: bytearray, progress: Progress) -> list[Piece]:
        reader = Reader(packet)
        about: dict[str, Any]
        try:
            if "call" in reader.about:
                return self._call(reader, progress)
            about = {"ready": self._prepare(reader.about["prepare"], reader.about["keep"])}
        except BadRecord as error:
            about = {"record": error.answer()}
        except Unusable as error:
            about = {"pipeline": wire_text(str(error))}
        except CodeChanged as error:
            about = {"changed": wire_text(str(error))}
        return Writer({}).finish(about)

    def _call(self, reader: Reader, progress: Progress) -> list[Piece]:
        request, libraries = reader.about, _generators.loaded_libraries()
        call = self._prepared[request["call"]]
        seeds = request["seed_globals"]
        warning = call.repeats.warning
        with self._generators.lent(request["timeout"]) if seeds else nullcontext():
            writer = call.answer(reader, progress)
        if seeds and libraries != _generators.loaded_libraries():
            call.repeats.warning = warning
            return Writer({}).finish("again")
        witness = call.witness if isinstance(call, DatasetCall) and not request["witness"] else None
        return writer.finish({"done": {"warning": call.repeats.warning, "witness": witness}})

    def _prepare(self, definition: Mapping[str, Any], keep: list[int] | None) -> int | None:
        """Returns the length of a data set."""
        if keep is not None:
            self._prepared = {key: call for key, call in self._prepared.items() if key in keep}
        key, name, place = definition["key"], definition["name"], definition["place"]
        kwargs = tomllib.loads(definition["kwargs"])
        call: MapCall | DatasetCall
        length = None
        if definition["is_dataset"]:
            lazy = self._datasets.get(place) or LazyDataset(name, kwargs, allowed=self._allowed)
            columns = _whole_items.by_field if definition["is_whole"] else _items.by_field
            by_field = partial(columns, fields=definition["fields"])
            call = DatasetCall(name, lazy.get(), by_field, self._generators)
            length = lazy.length()
        else:
            function = self._functions.get(place)
            if function is None:
                function = _functions.find(name, kwargs, self._allowed)
            _functions.check_arguments(name, function)
            call = MapCall(name, function, self._generators)
        if self._code:
            self._code.check_loaded()
        self._prepared[key] = call
        return length
