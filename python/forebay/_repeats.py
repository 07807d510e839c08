"""Finds out whether a function is repeatable, by calling it again for some records.

Its draws may come from anywhere, so only its results can tell. A function that is to be cached has
to give the same under every seed. Any other has to give the same under the same seed.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from forebay._faults import Unusable

Request = Mapping[str, Any]

KEPT_SCHEDULE = ((32, 1), (4096, 16), (2**64, 256))
"""Up to this many calls, one in that many is tried again."""
RECORD_SCHEDULE = ((8, 1), (2**64, 1024))
BATCH_SCHEDULE = ((2, 1), (2**64, 64))
MAX_FALSE_ALARMS = 256
"""Something else may be drawing from a generator, such as the trainer, or a logger."""


class Repeats:
    """The trials of one function or data set."""

    def __init__(self, name: str, remedy: str) -> None:
        self._name = name
        self._remedy = remedy
        self._false_alarms = 0
        self.warning: str | None = None

    def scheduled_rows(self, request: Request) -> set[int]:
        """The rows to try again, whether or not they seem to draw."""
        if self.warning and not request["kept_by"]:
            return set()
        schedule: tuple[tuple[int, int], ...] = RECORD_SCHEDULE
        if request["kept_by"]:
            schedule = KEPT_SCHEDULE
        elif request["batched"]:
            schedule = BATCH_SCHEDULE
        first = request["earlier_calls"]
        end = first + len(request["seeds"])
        calls = (range(first + -first % step, min(end, limit), step) for limit, step in schedule)
        return {call - first for own in calls for call in own}

    def heeds_draws(self) -> bool:
        """Whether a record should be tried again because a generator has moved."""
        return self._false_alarms < MAX_FALSE_ALARMS

    def check(
        self, request: Request, row: int, result: bytes, again: Callable[[int], bytes], drew: bool
    ) -> None:
        """`again` gives the row's result under a seed. `drew` says that a generator has moved."""
        seed = request["seeds"][row]
        if not request["kept_by"]:
            if _differs(result, again, [seed]):
                self.warning = (
                    f"{self._name} gave two different results for the same record and seed, so "
                    f"no second or resumed run will get the same batches; {self._remedy}"
                )
        else:
            # Each record tries other seeds, so that a rare draw shows in the end.
            trials = 3 if drew else 2 if request["earlier_calls"] < KEPT_SCHEDULE[0][0] else 1
            if _differs(result, again, [seed ^ change for change in range(1, trials + 1)]):
                raise self.frozen(request)
        self._false_alarms += drew

    def frozen(self, request: Request) -> Unusable:
        stage = request["kept_by"]
        if request["is_predicate"]:
            return Unusable(
                f"{self._name} is random, but a filter keeps the same records in every epoch; use "
                "random_split for a random part"
            )
        if stage == "pack":
            return Unusable(
                f"{self._name} is random or not repeatable, so packing would freeze its draws; "
                "remove them, and augment when reading"
            )
        return Unusable(
            f"{self._name} is random or not repeatable, so with the {stage} after it every epoch "
            f"would get the same draws; make the draws in a map that follows {stage}"
        )


def _differs(result: bytes, again: Callable[[int], bytes], seeds: list[int]) -> bool:
    for seed in seeds:
        with suppress(Exception):  # a passing fault, say of the network, proves nothing
            if again(seed) != result:
                return True
    return False
