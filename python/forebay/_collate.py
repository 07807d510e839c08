"""Makes each batch with the user's `collate_fn`."""

import hashlib
from collections.abc import Callable
from typing import Any

from forebay._batch import COLLATED, Batch
from forebay._generators import call_seeded
from forebay._outputs import Collate, Output

TURN_SECONDS = 300
"""How long a call may keep an embedded loader's functions from the global generators."""


class Collating(Output):
    """`records` says what the function gets, and `results` where what it returns goes."""

    def __init__(self, function: Collate, seed: int, records: Output, results: Output) -> None:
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
        convert = self._records.for_record
        rows = range(len(next(iter(batch.values()), ())))

        def call() -> Any:
            records = [{name: convert(own[row]) for name, own in batch.items()} for row in rows]
            return self._function(records)

        # The trainer is in this very call, so even PyTorch's generator can be lent.
        key = hashlib.sha256(repr((self._seed, *place)).encode()).digest()
        seed = int.from_bytes(key[:8], "little")
        return {COLLATED: [call_seeded(call, seed, TURN_SECONDS)]}
