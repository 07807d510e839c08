"""Looks up the records of a request in a map-style data set.

Seeding takes longer than many look-ups do. So a data set is read unseeded, and by `__getitems__` if
it has that, for as long as no generator moves. From then on each record is looked up alone, under
its own seed. The records are the same either way.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from forebay import _generators
from forebay._faults import BadRecord, Unusable, report
from forebay._generators import Generators
from forebay._map import Progress
from forebay._packet import Reader, Unfit, Writer
from forebay._repeats import Repeats, Request

UNKNOWN_ROW = 2**64 - 1
OWN_GENERATOR = (
    "draw only from random, numpy.random, torch or albumentations, or seed a generator of its own "
    "from one of those in __getitem__, and return arrays that later calls do not overwrite"
)
SHARED_TORCH = "if it draws from PyTorch's generator, leave out processes=0; otherwise "
COMPARED_RECORDS = 64
"""The first records that `__getitems__` gives together are all looked up alone too."""

ByField = Callable[[Sequence[Any]], Mapping[str, Sequence[Any]]]


class DatasetCall:
    """One data set, ready for any number of requests."""

    def __init__(self, name: str, dataset: Any, by_field: ByField, generators: Generators) -> None:
        self._name = name
        self._dataset = dataset
        self._by_field = by_field
        self._generators = generators
        self._get_many = getattr(dataset, "__getitems__", None)
        self._draws = False
        self._has_answered = False
        self._left_to_compare = COMPARED_RECORDS
        self.witness: Mapping[str, Any] | None = None
        """A record by which processes tell that they have the same data set."""
        shared = SHARED_TORCH if generators.is_beside_trainer else ""
        self.repeats = Repeats(name, shared + OWN_GENERATOR)

    def answer(self, reader: Reader, progress: Progress) -> Writer:
        request, indices = reader.about, reader.batch()["index"].tolist()
        trial_rows = self.repeats.scheduled_rows(request)
        items = None if self._draws else self._unseeded(request, indices, trial_rows, progress)
        if items is None:
            self._draws = True
            items = self._one_by_one(indices, request["seeds"], progress)
        drew = self._draws and bool(request["kept_by"]) and self.repeats.heeds_draws()
        try:
            writer = self._write(items)
            # Without draws, the trials of `_unseeded` have shown all that one seed can.
            if self._draws or request["kept_by"]:
                for row in range(len(items)) if drew else sorted(trial_rows):
                    progress(row)
                    result = self._write(items[row : row + 1]).join()
                    self.repeats.check(
                        request, row, result, partial(self._again, indices[row]), drew
                    )
        except Unfit as error:
            raise BadRecord(error.row, f"{self._spell(indices[error.row])} gave {error}") from None
        self._compare_with_other_processes(request, indices[0])
        return writer

    def _compare_with_other_processes(self, request: Request, index: int) -> None:
        theirs = request["witness"]
        if self.repeats.warning or (self.witness and theirs in (None, self.witness)):
            return
        with suppress(Exception):  # a passing fault proves nothing
            if theirs is None:
                self.witness = self._witness(index, request["seeds"][0])
                return
            self.witness = theirs
            ours = self._witness(theirs["index"], theirs["seed"])
            if ours != theirs and ours == self._witness(theirs["index"], theirs["seed"]):
                self.repeats.warning = (
                    f"{self._spell(theirs['index'])} is another record in one process than in "
                    "another, so an epoch may repeat some records and miss others; have its "
                    "factory sort what it lists, and give any generator of its own a fixed seed"
                )

    def _witness(self, index: int, seed: int) -> dict[str, Any]:
        digest = hashlib.sha256(self._again(index, seed)).hexdigest()
        return {"index": index, "seed": seed, "digest": digest}

    def _unseeded(
        self, request: Request, indices: list[int], trial_rows: set[int], progress: Progress
    ) -> list[Any] | None:
        """The records, unless they depend on the generators or on each other."""
        # Under a seed of no record's, so that a trial shows whether the seed matters.
        self._generators.seed(~request["seeds"][0] % 2**64)
        if not self._has_answered:
            trial_rows = trial_rows | {0}
        before = _generators.state()
        try:
            items = None if request["one_by_one"] else self._all_at_once(indices, progress)
            is_together = items is not None
            if items is None:
                items = self._one_by_one(indices, None, progress)
        except BadRecord:
            if _generators.state() == before:
                raise
            return None
        if _generators.state() != before:
            return None
        if is_together and self._left_to_compare > 0:
            trial_rows = trial_rows | set(range(len(items))[:COMPARED_RECORDS])
            self._left_to_compare -= len(items)
        for row in trial_rows:
            progress(row)
            index, seed = indices[row], request["seeds"][row]
            with suppress(Exception):  # a record that is unfit is reported with all the others
                result = self._write(items[row : row + 1]).join()
                if (alone := self._again(index, seed)) != result:
                    if is_together and alone == self._again(index, ~seed % 2**64):
                        self._warn_of_neighbours()
                    return None
        self._has_answered = True
        return items

    def _warn_of_neighbours(self) -> None:
        self.repeats.warning = (
            f"the records of {self._name} depend on which others __getitems__ is asked for, as "
            "when it pads to the longest, so each is now looked up alone; pad with "
            "batch(pad=...) or in a collate_fn"
        )

    def _all_at_once(self, indices: list[int], progress: Progress) -> list[Any] | None:
        if self._get_many is None or len(indices) == 1:
            return None
        progress(UNKNOWN_ROW)
        try:
            items = self._get_many(indices)
        except (Exception, SystemExit):  # noqa: BLE001 - looking up one by one will name the record
            return None
        return items if isinstance(items, list) and len(items) == len(indices) else None

    def _one_by_one(
        self, indices: list[int], seeds: list[int] | None, progress: Progress
    ) -> list[Any]:
        items = []
        get = self._get if self._get_many else self._dataset.__getitem__
        for row, index in enumerate(indices):
            if progress(row) is False:
                raise Unusable("Python is shutting down")
            if seeds:
                self._generators.seed(seeds[row])
            try:
                items.append(get(index))
            except BaseException as error:  # noqa: BLE001 - even SystemExit must not end the process
                raise BadRecord(
                    row, f"{self._spell(index)} raised {report(error)}", error
                ) from None
        return items

    def _get(self, index: int) -> Any:
        """As a `DataLoader` does, this prefers `__getitems__`, unless that collates its records."""
        if self._get_many:
            items = self._get_many([index])
            if isinstance(items, list) and len(items) == 1:
                return items[0]
            self._get_many = None
        return self._dataset[index]

    def _again(self, index: int, seed: int) -> bytes:
        self._generators.seed(seed)
        return self._write([self._get(index)]).join()

    def _write(self, items: list[Any]) -> Writer:
        writer = Writer({})
        writer.add_values(self._by_field(items))
        return writer

    def _spell(self, index: int) -> str:
        return f"index {index} of {self._name}"
