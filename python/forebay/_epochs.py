"""Iterations over a loader."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Self

from forebay._batch import Batch
from forebay._lightning import settle
from forebay._plain import whole
from forebay._progress import Bar
from forebay._readers import Reader

if TYPE_CHECKING:
    from forebay._loader import Loader


class Sampler:
    """Lightning announces an epoch after it has called `iter`, and reads on from that iterator."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`, but an iteration that has yielded nothing yet follows it."""
        loader, epoch = self._loader, settle(sys._getframe().f_back, epoch)
        reader = loader._read()
        # Lightning has already taken a batch from a loader that has no length.
        if reader.length() is None and reader.epoch() == epoch:
            return
        reader.set_epoch(whole("epoch", epoch))
        if loader._is_under_way:
            loader._iteration += 1


def has_rows(batch: Batch) -> bool:
    return all(map(len, batch.values()))


class Epoch:
    """One iteration over a loader. Unlike a generator, it can go on after Ctrl-C."""

    def __init__(self, loader: Loader, reader: Reader) -> None:
        self._loader, self._reader, self._iteration = loader, reader, loader._iteration
        self._bar: Bar | None = None
        self._batched = loader._is_batched()
        self._shows_bar = loader._progress and loader.rank == 0
        self._left = reader.remaining()

    def __del__(self) -> None:
        if self._bar:
            self._bar.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        while True:
            batch = self._next()
            if self._batched:
                return batch
            if has_rows(batch):  # unless skip_errors left the record out
                return {name: values[0] for name, values in batch.items()}

    def _next(self) -> Batch:
        if self._iteration != self._loader._iteration:
            if self._left == 0:
                raise StopIteration
            raise RuntimeError(
                "this iteration was ended by a later one, or by set_epoch or load_state_dict; "
                "a loader has one position, so use a second Loader to read in parallel"
            )
        reader = self._reader
        if not self._loader._is_under_way:  # until now, the sampler could change the epoch
            self._loader._is_under_way, self._left = True, reader.remaining()
            if self._shows_bar:
                self._bar = Bar(reader.epoch(), reader.length(), self._left)
        asked = time.monotonic()
        batch = reader.next()
        if batch is None:
            self._iteration, self._left = -1, 0
            raise StopIteration
        if self._left:
            self._left -= 1
        if self._bar:
            self._bar.advance(time.monotonic() - asked, self._left == 0)
        return batch
