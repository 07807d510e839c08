"""Reads a pipeline, an epoch at a time."""

from __future__ import annotations

import json
import numbers
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self

from forebay import _native, _ranks
from forebay._batch import Batch
from forebay._epochs import Epoch, Sampler, has_rows
from forebay._errors import DataError, PipelineError, StateError
from forebay._outputs import Destination, require
from forebay._pipeline import Pipeline
from forebay._plain import whole
from forebay._readers import ReadAhead, Reader, Repeating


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
        output: What numbers come as: "numpy", "torch" or "jax".
        device: Where they go, a batch ahead of the loop: a PyTorch device, or a JAX device or
            sharding.
        pin_memory: Whether PyTorch tensors come in pinned memory. A CUDA `device` implies it.
        progress: Whether rank 0 shows a bar on stderr.
    """

    __module__ = "forebay"
    batch_sampler = None  # Lightning reads this from anything that has a `sampler`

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
        output: Literal["numpy", "torch", "jax"] = "numpy",
        device: Any = None,
        pin_memory: bool = False,
        progress: bool = False,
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
        self._destination = Destination(output, device, bool(pin_memory))
        self._progress = bool(progress)
        self._opened: _native.Loader | None = None
        self._reader: Reader | None = None
        self._real: Loader | None = None  # keeps a synthetic loader's source open
        self._is_rank_guessed = False
        self._closed = False
        self._iteration = 0
        self._is_under_way = False
        self._last_errors: list[DataError] = []
        self._final: dict[str, Any] = {}  # what can still be asked once it is closed

    def __iter__(self) -> Iterator[Batch]:
        """Yield one epoch: the next if the last was finished, and otherwise this one again.

        After `load_state_dict` or an `UnavailableError`, it yields the rest of the epoch.
        """
        reader = self._read()
        if self._rank is None and (now := _ranks.from_framework()) not in (None, self._layout()):
            raise PipelineError(
                f"this loader was first used as rank {self.rank} of {self.world_size}, before the "
                f"process group made (rank, world_size) {now}; make the loader after the group "
                "(with Lightning, in train_dataloader), or pass rank and world_size"
            )
        reader.begin()
        self._iteration += 1
        self._is_under_way = False
        return Epoch(self, reader)

    def __getitem__(self, index: Any) -> NoReturn:
        raise PipelineError(
            "a Loader is read in order, not by index; iterate over it directly, and do not wrap it "
            "in a DataLoader: it already batches, shuffles and prefetches in parallel"
        )

    def __len__(self) -> int:
        """The batches per rank in a whole epoch."""
        length = self._read().length()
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
        if self._reader:
            raise TypeError("a loader in use cannot be pickled; save its state_dict() instead")
        return self.__dict__ | {"_opened": None}

    def __repr__(self) -> str:
        service = self._settings.service
        where = (os.environ.get("FOREBAY_SERVICE") if service is None else service) or "embedded"
        if self._real:
            where = "synthetic"
        if self._closed or not self._reader or self._reader.native.is_inherited():
            place = "closed" if self._closed else "not open"
        else:
            left = "endless" if self.remaining is None else f"{self.remaining} batches left"
            place = f"rank {self.rank} of {self.world_size}, epoch {self.epoch}, {left}"
        return f"<Loader {where}, {place}: {self._pipeline!r}>"

    @property
    def remaining(self) -> int | None:
        """The batches left in this epoch, or None if it has no end."""
        return self._read().remaining()

    @property
    def epoch(self) -> int:
        """The number of the epoch being read, from 0."""
        return self._read().epoch()

    @property
    def rank(self) -> int:
        """This reader's rank."""
        return self._layout()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._layout()[1]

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

    @property
    def sampler(self) -> Sampler:
        """For code written around a `DistributedSampler`, such as Lightning: it has `set_epoch`."""
        return Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch to read next. This keeps a position just loaded for that same epoch."""
        self._read().set_epoch(whole("epoch", epoch))
        self._iteration += 1

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches that the loop has received, as small JSON data."""
        state: dict[str, Any] = json.loads(self._final.get("state") or self._read().state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved place, which may come from another rank count or batch size."""
        try:
            text = json.dumps(dict(state), default=lambda number: number.tolist())
        except (AttributeError, TypeError, ValueError):
            raise StateError("this is not what state_dict() returned") from None
        self._read().load_state(text)
        self._iteration += 1

    def stats(self) -> dict[str, Any]:
        """Counts and timings since the loader opened, and what limits it."""
        return self._final.get("stats") or self._open().stats()

    def report(self) -> str:
        """How much of each step is spent waiting, what limits the rate, and what to do about it."""
        return self._final.get("report") or self._open().report()

    def synthetic(self, steps: int | None = None) -> Loader:
        """A stand-in that repeats this loader's next batch at no cost, to time the model alone.

        Its epochs have `steps` batches, or as many as this loader's. This loader's next iteration
        yields what it would have anyway.
        """
        length = self._read().length() if steps is None else whole("steps", steps, least=1)
        batch = self._peek_rows()
        twin = object.__new__(Loader)
        twin.__dict__ = dict(self.__dict__)
        twin._real, twin._reader = self, Repeating(self._read(), batch, length)
        return twin

    def keras(
        self,
        x: str | Sequence[str] | Mapping[str, str],
        y: str | Sequence[str] | Mapping[str, str] | None = None,
        *,
        sample_weight: str | None = None,
        shapes: Mapping[str, Sequence[int | None]] | None = None,
    ) -> Any:
        """What Keras's `fit`, `evaluate` and `predict` take, on any backend.

        `x` and `y` each name a field, list several, or map the model's names to fields.
        `sample_weight` names a field, and defaults to the `mask` of `batch`. `shapes` is as in
        `as_tf_dataset`.
        """
        require("keras", "keras()")
        from forebay._keras import inputs

        return inputs(self, x, y, sample_weight, shapes or {})

    def as_tf_dataset(self, *, shapes: Mapping[str, Sequence[int | None]] | None = None) -> Any:
        """A `tf.data.Dataset` of dicts. Each iteration over it reads one epoch.

        `shapes` gives one record's shape, with None where it varies, for a field that `map` makes
        or whose shape the pipeline does not show.
        """
        require("tensorflow", "as_tf_dataset()")
        return self._tf_dataset(self._whole_epoch, self._peek("as_tf_dataset"), shapes or {})

    def close(self) -> None:
        """End the loader's threads and connections. Batches already received stay valid."""
        if self._opened and not (self._closed or self._real or self._opened.is_inherited()):
            self._last_errors = self.errors
            self._final = {"stats": self._opened.stats(), "report": self._opened.report()}
            self._final["state"] = self._reader and self._reader.state()
            (self._reader or self._opened).close()
        self._closed = True

    def _whole_epoch(self) -> Iterator[Batch]:
        """tf.data stops asking at the last batch, so the epoch is ended before that is given."""
        batches = iter(self)
        for batch in batches:
            if self.remaining == 0:
                next(batches, None)
            yield batch

    def _tf_dataset(
        self,
        batches: Callable[[], Iterator[Batch]],
        sample: Batch,
        shapes: Mapping[str, Sequence[int | None]],
    ) -> Any:
        from forebay._tensorflow import dataset

        return dataset(batches, sample, self._pipeline, shapes, self._read().length())

    def _peek(self, method: str) -> Batch:
        """The next iteration's first batch, as NumPy arrays."""
        if self._destination.output != "numpy":
            raise PipelineError(f"{method}() converts batches itself, so leave out output=")
        return self._peek_rows()

    def _peek_rows(self) -> Batch:
        reader = self._read()
        reader.begin()
        self._iteration += 1
        state, ends = reader.state(), 0
        try:
            while ends < 2:  # the rest of a resumed epoch may have nothing to show
                if (batch := reader.next()) is None:
                    ends += 1
                elif has_rows(batch):
                    return batch
        finally:
            reader.load_state(state)
        raise PipelineError("this loader has no records, so there is no batch to take shapes from")

    def _is_batched(self) -> bool:
        return any(kind == "batch" for kind, _ in self._pipeline._stages)

    def _layout(self) -> tuple[int, int]:
        return self._read().native.rank()

    def _read(self) -> Reader:
        """The first use of anything that depends on the rank fixes the rank."""
        self._check_usable()
        if self._reader is None:
            if self._opened and self._rank is None:  # it has only been asked about the data
                has_changed = _ranks.from_framework() not in (None, self._opened.rank())
                if has_changed or self._is_rank_guessed:
                    self._opened.close()
                    self._opened = None
            output = self._destination.open()
            native = self._open(needs_rank=True)
            self._reader = (ReadAhead if output.is_slow else Reader)(native, output)
        return self._reader

    def _open(self, needs_rank: bool = False) -> _native.Loader:
        self._check_usable()
        if self._opened is None:
            self._is_rank_guessed = not needs_rank and self._rank is None and _ranks.is_pending()
            rank = (0, 1) if self._is_rank_guessed else _ranks.resolve(self._rank)
            pipeline = self._pipeline._native
            self._opened = _native.Loader(pipeline, self._settings, rank, self._check_usable)
            weakref.finalize(self, self._opened.close)
        return self._opened

    def _check_usable(self) -> None:
        _ranks.refuse_data_loader_worker()
        if self._closed:
            raise PipelineError("this loader is closed")
        if self._opened and not self._reader and self._opened.is_inherited():
            self._opened = None  # the parent process only asked about the data
