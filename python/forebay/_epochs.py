"""The objects through which a training loop steers a loader: its iterator and its sampler."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, Self

from forebay import _lightning
from forebay._batch import COLLATED, Batch
from forebay._iterations import Iteration, commit_late
from forebay._plain import whole
from forebay._progress import Bar
from forebay._readers import has_rows

if TYPE_CHECKING:
    from forebay._loader import Loader


class Sampler:
    """Lightning announces an epoch after it has called `iter`, and reads on from that iterator."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`, but an iteration that has yielded nothing yet follows it."""
        reader = self._loader._reader()
        reader.announce_epoch(whole("epoch", _lightning.correct_epoch(epoch, reader)))


class Epoch:
    """What `iter(loader)` returns. Unlike a generator, it can go on after Ctrl-C."""

    def __init__(self, loader: Loader, iteration: Iteration) -> None:
        self._bar: Bar | None = None
        self._loader = loader  # which would close if it were collected
        self._reader = loader._reader()
        self._native = self._reader.native
        self._iteration = iteration
        self._is_batched = loader._is_batched()
        self._is_collated = loader._handle.destination.collate_fn is not None
        self._remaining = self._reader.remaining()
        self._has_started = False
        self._has_finished = False

    def __del__(self) -> None:
        if self._bar:
            self._bar.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while True:
            batch = self._next_batch()
            if self._is_collated:
                return batch[COLLATED][0]
            if self._is_batched:
                return batch
            if has_rows(batch):  # unless skip_errors left the record out
                return {name: values[0] for name, values in batch.items()}

    def _next_batch(self) -> Batch:
        if self._has_finished:
            raise StopIteration
        is_replaced = self._native is not self._reader.native  # it has gone to other files
        if not (self._has_started or is_replaced):
            self._start()
        asked = time.monotonic()
        batch = None if is_replaced else self._iteration.next()
        if batch is None:
            if self._remaining != 0 and (is_replaced or not self._iteration.is_current()):
                raise RuntimeError(
                    "this iteration was ended by a later one, or by set_epoch or load_state_dict; "
                    "a loader has one position, so use a second Loader to read in parallel"
                )
            self._has_finished = True
            raise StopIteration
        if self._remaining:
            self._remaining -= 1
        if self._bar:
            self._bar.advance(time.monotonic() - asked, self._remaining == 0)
        return batch

    def _start(self) -> None:
        """Called at the first batch, as the sampler may change the epoch until then."""
        self._has_started = True
        if not self._iteration.is_current():
            return
        self._remaining = self._reader.remaining()
        if self._loader._progress and self._loader.rank == 0:
            self._bar = Bar(self._reader.epoch(), self._reader.length(), self._remaining)
        if _lightning.is_prefetching():
            self._iteration = commit_late(self._iteration, lag=1)
