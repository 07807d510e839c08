"""Makes each batch with the user's `collate_fn`."""

import hashlib
from collections.abc import Callable
from typing import Any

from forebay import _whole_items
from forebay._base_output import Collate, Output
from forebay._batch import COLLATED, Batch, Ragged
from forebay._errors import PipelineError
from forebay._generators import call_seeded
from forebay._pipeline import Pipeline

TURN_SECONDS = 300
"""How long a call may keep an embedded loader's functions from the global generators."""


class Collating(Output):
    """`records` says what the function gets, and `results` where what it returns goes."""

    def __init__(
        self, function: Collate, pipeline: Pipeline, seed: int, records: Output, results: Output
    ) -> None:
        self._has_whole_items = bool(pipeline._source[1].get("whole"))
        self._has_dataset = any(pipeline._all_datasets())
        self._function = function
        self._seed = seed
        self._records = records
        self._results = results
        self.has_own_bfloat16 = records.has_own_bfloat16
        self.is_slow = results.is_slow
        self.collate = self._collate

    def send(self, batch: Batch) -> Callable[[], Batch]:
        receive = self._results.send_collated(batch[COLLATED][0])
        return lambda: {COLLATED: [receive()]}

    def _collate(self, batch: Batch, place: tuple[int, int]) -> Batch:
        def call() -> Any:
            if records := self._as_records(batch):
                return self._function(records)
            try:
                return self._function([])
            except Exception as error:
                raise PipelineError(
                    "collate_fn failed on a batch with no records, which keeps the ranks in step; "
                    "have it take an empty list, or pass drop_remainder=True to batch, and if "
                    "skip_errors has left out all its records, see loader.errors"
                ) from error

        # The trainer is in this very call, so even PyTorch's generator can be lent.
        key = hashlib.sha256(repr((self._seed, *place)).encode()).digest()
        seed = int.from_bytes(key[:8], "little")
        return {COLLATED: [call_seeded(call, seed, TURN_SECONDS)]}

    def _as_records(self, batch: Batch) -> list[dict[str, Any]]:
        if self._has_whole_items:
            return [_whole_items.record(item) for item in batch.get(_whole_items.FIELD, ())]
        columns = [self._values(column) for column in batch.values()]
        return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]

    def _values(self, column: Any) -> list[Any]:
        # They were lists in the data set, where `+` joins them.
        if self._has_dataset and isinstance(column, Ragged):
            return column.to_list()
        return [self._records.for_record(column[row]) for row in range(len(column))]
