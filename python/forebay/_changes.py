"""Notices that the trainer has changed a data set of which its processes hold a copy."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any

MAX_DEPTH = 4
MAX_SETTINGS = 10_000
MAX_LIST_ITEMS = 16

logger = logging.getLogger("forebay")


class Snapshot:
    """The plain settings of data sets, such as an epoch or an image size, as they are now."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self._datasets = list(datasets)
        self._settings = self._read()

    def warn_of_change(self) -> None:
        now = self._read()
        changed = [name for name, value in self._settings.items() if now.get(name, value) != value]
        if changed:
            self._datasets, self._settings = [], {}
            logger.warning(
                "%s has changed, but this loader's processes keep the data set as it was when it "
                "opened; make a new Loader after each change, and call its set_epoch",
                changed[0][1],
            )

    def _read(self) -> dict[tuple[int, str], str]:
        return {
            (number, name): value
            for number, dataset in enumerate(self._datasets)
            for name, value in islice(_walk(type(dataset).__name__, dataset, 0), MAX_SETTINGS)
        }


def _walk(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, int | float | str):
        yield name, repr(value)
    elif isinstance(value, list | tuple):
        yield name, str(len(value))
        if len(value) <= MAX_LIST_ITEMS and depth < MAX_DEPTH:
            for index, own in enumerate(value):
                yield from _walk(f"{name}[{index}]", own, depth + 1)
    elif value is not None:  # None may be a handle that is opened at first use
        yield name, type(value).__name__
        if depth < MAX_DEPTH and not isinstance(value, type | ModuleType | logging.Logger):
            for key, own in list(getattr(value, "__dict__", {}).items()):
                yield from _walk(f"{name}.{key}", own, depth + 1)
