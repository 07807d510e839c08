"""Reads a pipeline, an epoch at a time."""

from __future__ import annotations

import json
import numbers
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from forebay import _native, _ranks
from forebay._batch import Batch
from forebay._errors import DataError, PipelineError, StateError
from forebay._pipeline import Pipeline
from forebay._plain import whole


@dataclass(frozen=True, repr=False)
class Settings:
    """A loader's checked arguments, as the native module reads them."""

    service: str | None
    seed: int
    deterministic: bool
    prefetch: int | None
    threads: int | None
    memory: str | None
    timeout: float
    token: str | None
    tls_ca: str | None
    index: str | None


class Loader:
    """One rank's reader of a pipeline. Iterating over it yields one epoch of batches.

    The data is opened, and the rank is resolved, at first use.

    Args:
        pipeline: What to read.
        service: The dispatcher, as "host:port". The default is `FOREBAY_SERVICE`. With neither, or
            with "", the pipeline runs in this process.
        seed: The root of the order and of every random draw. All ranks need the same.
        rank: This reader's rank. The default comes from an initialised torch.distributed or JAX,
            or else from `RANK` and `WORLD_SIZE`.
        world_size: The number of ranks.
        deterministic: If false, whichever batch is ready comes first, still exactly once.
        prefetch: How many batches wait at the trainer. None tunes itself.
        threads: The threads of an embedded loader. None uses the CPU quota.
        memory: The budget of an embedded loader, in bytes or as "2GiB".
        timeout: The seconds that a wait may go without progress before `UnavailableError`.
        token: The service's bearer token. The default is `FOREBAY_TOKEN`.
        tls_ca: A PEM file of the authorities that sign the service's certificates. It turns on TLS.
        index: Where an embedded loader keeps indexes, if not in the user's cache folder.
    """

    __module__ = "forebay"

    def __init__(
        self,
        pipeline: Pipeline,
        *,
        service: str | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        deterministic: bool = True,
        prefetch: int | None = None,
        threads: int | None = None,
        memory: int | str | None = None,
        timeout: float | None = 300.0,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise PipelineError(f"a Loader reads a forebay.Pipeline, not {type(pipeline).__name__}")
        if not (timeout is None or (isinstance(timeout, numbers.Real) and timeout > 0)):
            raise PipelineError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        if not isinstance(service, str | None):
            raise PipelineError(f"service must be an address like 'host:5050', not {service!r}")
        self._pipeline = pipeline
        self._rank = _ranks.given(rank, world_size)
        self._settings = Settings(
            service=service,
            seed=whole("seed", seed),
            deterministic=bool(deterministic),
            prefetch=None if prefetch is None else whole("prefetch", prefetch, least=1),
            threads=None if threads is None else whole("threads", threads, least=1),
            memory=None if memory is None else str(memory),
            timeout=float("inf" if timeout is None else timeout),
            token=token,
            tls_ca=None if tls_ca is None else os.fsdecode(tls_ca),
            index=None if index is None else os.fsdecode(index),
        )
        self._opened: _native.Loader | None = None
        self._closed = False
        self._iteration = 0
        self._last_errors: list[DataError] = []

    def __iter__(self) -> Iterator[Batch]:
        """Yield one epoch: the next if the last was finished, and otherwise this one again.

        After `load_state_dict` or an `UnavailableError`, it yields the rest of the epoch.
        """
        native = self._open()
        native.begin()
        self._iteration += 1
        return _Epoch(self, native)

    def __len__(self) -> int:
        """The batches per rank in a whole epoch."""
        length = self._open().length()
        if length is None:
            raise TypeError("this loader repeats without end, so it has no len()")
        return length

    def __bool__(self) -> bool:
        return True  # or `if loader:` would open the data, and fail if it is endless

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if self._opened:
            raise TypeError("a loader in use cannot be pickled; save its state_dict() instead")
        return self.__dict__

    def __repr__(self) -> str:
        service = self._settings.service
        where = (os.environ.get("FOREBAY_SERVICE") if service is None else service) or "embedded"
        if self._closed or not self._opened or self._opened.is_inherited():
            place = "closed" if self._closed else "not open"
        else:
            left = "endless" if self.remaining is None else f"{self.remaining} batches left"
            place = f"rank {self.rank} of {self.world_size}, epoch {self.epoch}, {left}"
        return f"<Loader {where}, {place}: {self._pipeline!r}>"

    @property
    def remaining(self) -> int | None:
        """The batches left in this epoch, or None if it has no end."""
        return self._open().remaining()

    @property
    def epoch(self) -> int:
        """The number of the epoch being read, from 0."""
        return self._open().epoch()

    @property
    def rank(self) -> int:
        """This reader's rank."""
        return self._open().rank()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._open().rank()[1]

    @property
    def fingerprint(self) -> str:
        """A name for the data, which stays the same when the data is moved."""
        return self._open().fingerprint()

    @property
    def classes(self) -> list[str]:
        """An image folder's labels, by number."""
        return self._open().classes()

    @property
    def errors(self) -> list[DataError]:
        """The records that `skip_errors` has left out of the latest epoch."""
        return self._opened.errors() if self._opened and not self._closed else self._last_errors

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch to read next. This keeps a position just loaded for that same epoch."""
        self._open().set_epoch(whole("epoch", epoch))
        self._iteration += 1

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches that the loop has received, as small JSON data."""
        state: dict[str, Any] = json.loads(self._open().state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved place, which may come from another rank count or batch size."""
        try:
            text = json.dumps(dict(state), default=lambda number: number.tolist())
        except (AttributeError, TypeError, ValueError):
            raise StateError("this is not what state_dict() returned") from None
        self._open().load_state(text)
        self._iteration += 1

    def stats(self) -> dict[str, Any]:
        """Counts and timings since the loader opened."""
        return self._open().stats()

    def close(self) -> None:
        """End the loader's threads and connections. Batches already received stay valid."""
        if self._opened and not self._closed and not self._opened.is_inherited():
            self._last_errors = self.errors
            self._opened.close()
        self._closed = True

    def _open(self) -> _native.Loader:
        if self._closed:
            raise PipelineError("this loader is closed")
        if self._opened is None:
            rank = _ranks.resolve(self._rank)
            self._opened = _native.Loader(self._pipeline._native, self._settings, rank)
            weakref.finalize(self, self._opened.close)
        return self._opened


class _Epoch:
    """One iteration over a loader. Unlike a generator, it can go on after Ctrl-C."""

    def __init__(self, loader: Loader, native: _native.Loader) -> None:
        self._loader, self._native, self._iteration = loader, native, loader._iteration
        self._batched = any(kind == "batch" for kind, _ in loader._pipeline._stages)
        self._left = native.remaining()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        while True:
            batch = self._next()
            if self._batched:
                return batch
            if all(map(len, batch.values())):  # unless skip_errors left the record out
                return {name: values[0] for name, values in batch.items()}

    def _next(self) -> Batch:
        if self._iteration != self._loader._iteration:
            if self._left == 0:
                raise StopIteration
            raise RuntimeError(
                "this iteration was ended by a later one, or by set_epoch or load_state_dict; "
                "a loader has one position, so use a second Loader to read in parallel"
            )
        batch = self._native.next()
        if batch is None:
            self._iteration, self._left = -1, 0
            raise StopIteration
        if self._left:
            self._left -= 1
        return batch
