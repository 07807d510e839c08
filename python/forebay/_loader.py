"""The public `Loader`. It checks arguments, and passes each call on to its handle or reader."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, Self

from forebay import _ranks
from forebay._base_output import Collate
from forebay._batch import Batch
from forebay._epochs import Epoch, Sampler
from forebay._errors import DataError, PipelineError, StateError
from forebay._handle import Handle
from forebay._outputs import Destination, require
from forebay._pipeline import Pipeline
from forebay._plain import whole
from forebay._readers import Reader
from forebay._settings import Settings, run_name, service_address, timeout_seconds


class Loader:
    """One rank's reader of a pipeline. Iterating over it yields one epoch of batches.

    The data is opened, and the rank is resolved, at first use.

    Args:
        pipeline: What to read.
        service: The dispatcher, as "host:port". The default is `FOREBAY_SERVICE`. With neither, or
            with "", the pipeline runs in this process.
        run: Names the training run on a service. All its ranks need the same. The default is
            `FOREBAY_RUN`, or else the id that torchrun, Slurm or an indexed Kubernetes Job gives.
        seed: Decides the order and every random draw. All ranks need the same.
        rank: This reader's rank. The default comes from a JAX sharding across processes, an
            initialised torch.distributed or JAX, or else from `RANK` and `WORLD_SIZE`.
        world_size: The number of ranks.
        deterministic: If false, whichever batch is ready comes first, still exactly once.
        prefetch: How many batches wait at the trainer, up to 4,096. None tunes itself.
        threads: The threads of an embedded loader. None uses this rank's share of the host's CPUs.
        local_threads: With a service, this many threads of this process make batches too.
        processes: How many Python processes an embedded loader forks for its functions and data
            sets. The default is its threads for `from_dataset`, and otherwise 0, which runs them in
            this process. For code that waits on IO, give more than `threads`, which then rises to
            match.
        memory: The memory budget of an embedded loader, in bytes or as "2GiB". None uses a worker's
            default, as far as this rank's share of the host allows.
        spill: Where an embedded loader unpacks compressed shards and row groups that do not fit its
            memory. The default is `FOREBAY_SPILL`, or else a folder in the user's cache folder.
        spill_size: The most that it keeps in `spill`, in bytes or as "50GiB". The default is
            `FOREBAY_SPILL_SIZE`, or else half of the free space.
        timeout: The seconds that a wait may go without progress before `UnavailableError`. None
            waits for ever.
        token: The service's bearer token. The default is `FOREBAY_TOKEN`.
        tls_ca: A PEM file of the authorities that sign the service's certificates. It turns on TLS.
        index: Where an embedded loader keeps indexes, if not in the user's cache folder.
        collate_fn: Gets a batch's records as a list of dicts, of any shapes, and returns the batch.
        output: What numbers come as: "numpy", "torch" or "jax".
        device: A PyTorch device, or a JAX device or sharding. Each batch is sent there during the
            step before it.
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
        run: str | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        deterministic: bool = True,
        prefetch: int | None = None,
        threads: int | None = None,
        local_threads: int = 0,
        processes: int | None = None,
        memory: int | str | None = None,
        spill: str | os.PathLike[str] | None = None,
        spill_size: int | str | None = None,
        timeout: float | None = 300.0,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        index: str | os.PathLike[str] | None = None,
        collate_fn: Collate | None = None,
        output: Literal["numpy", "torch", "jax"] = "numpy",
        device: Any = None,
        pin_memory: bool = False,
        progress: bool = False,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise PipelineError(f"a Loader reads a forebay.Pipeline, not {type(pipeline).__name__}")
        destination = Destination(output, device, bool(pin_memory), collate_fn)
        settings = Settings(
            service=service_address(service),
            run=run_name(run),
            local_threads=whole("local_threads", local_threads),
            seed=whole("seed", seed),
            deterministic=bool(deterministic),
            prefetch=None if prefetch is None else whole("prefetch", prefetch, least=1),
            threads=None if threads is None else whole("threads", threads, least=1),
            processes=None if processes is None else whole("processes", processes),
            memory=None if memory is None else str(memory),
            spill=None if spill is None else os.fsdecode(spill),
            spill_size=None if spill_size is None else str(spill_size),
            timeout=timeout_seconds(timeout),
            token=token,
            tls_ca=None if tls_ca is None else os.fsdecode(tls_ca),
            index=None if index is None else os.fsdecode(index),
            finishes_on_device=destination.finishes_on_device(),
        )
        if collate_fn is not None:
            if not pipeline._native.is_batched:
                raise PipelineError("collate_fn gets the records of a batch; add batch(size)")
            pipeline = pipeline._unstacked()
        self._handle = Handle(pipeline, settings, _ranks.given(rank, world_size), destination)
        self._progress = bool(progress)

    def __iter__(self) -> Iterator[Any]:
        """Yield one epoch: the next if the last was finished, and otherwise this one again.

        After `load_state_dict` or an `UnavailableError`, it yields the rest of the epoch.
        """
        self._handle.check_rank()
        self._handle.warn_of_changed_dataset()
        return Epoch(self, self._reader().begin())

    def __getitem__(self, index: Any) -> NoReturn:
        raise PipelineError(
            "a Loader is read in order, not by index; iterate over it directly, and do not wrap it "
            "in a DataLoader: it already batches, shuffles and prefetches in parallel"
        )

    def __len__(self) -> int:
        """The batches per rank in a whole epoch."""
        length = self._reader().length()
        if length is None:
            raise TypeError("this loader repeats without end, so it has no len()")
        return length

    def __bool__(self) -> bool:
        return True  # or `if loader:` would open the data, and fail if it is endless

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """Another loader with the same arguments. Like pickling, it is refused once in use."""
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__ | {"_handle": copy.copy(self._handle)}
        return twin

    def __repr__(self) -> str:
        handle = self._handle
        mode = "synthetic" if handle.real else handle.settings.address() or "embedded"
        if handle.is_reading():
            left = "endless" if self.remaining is None else f"{self.remaining} batches left"
            status = f"rank {self.rank} of {self.world_size}, epoch {self.epoch}, {left}"
        else:
            status = "closed" if handle.is_closed else "not open"
        return f"<Loader {mode}, {status}: {handle.pipeline!r}>"

    @property
    def remaining(self) -> int | None:
        """The batches left in this epoch, or None if it has no end."""
        return self._reader().remaining()

    @property
    def epoch(self) -> int:
        """The number of the epoch being read, from 0."""
        return self._reader().epoch()

    @property
    def rank(self) -> int:
        """This reader's rank."""
        return self._reader().native.rank()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._reader().native.rank()[1]

    @property
    def fingerprint(self) -> str:
        """A name for the data, which stays the same when the data is moved."""
        return self._handle.native().fingerprint()

    @property
    def classes(self) -> list[str]:
        """An image folder's labels, by number."""
        return self._handle.native().classes()

    @property
    def errors(self) -> list[DataError]:
        """The records that `skip_errors` has left out of the latest epoch."""
        return self._handle.errors()

    @property
    def sampler(self) -> Sampler:
        """For code written around a `DistributedSampler`, such as Lightning: it has `set_epoch`."""
        return Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch to read next. This keeps a position just loaded for that same epoch."""
        self._reader().set_epoch(whole("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the loop has received, as small JSON data."""
        final = self._handle.final
        text = final.state if final and final.state else self._reader().state()
        state: dict[str, Any] = json.loads(text)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position, which may come from another rank count or batch size."""
        try:
            text = json.dumps(dict(state), default=lambda number: number.tolist())
        except (AttributeError, TypeError, ValueError):
            raise StateError("this is not what state_dict() returned") from None
        listing = json.loads(text).get("listing")
        self._handle.load_state(text, None if listing is None else json.dumps(listing))

    def refresh(self) -> bool:
        """Between epochs, take in the files that have been added. Call it on every rank.

        Returns whether the data has changed, and with it `len(loader)`.
        """
        return self._handle.refresh()

    def stats(self) -> dict[str, Any]:
        """Counts and timings since the loader opened, and what limits it."""
        final = self._handle.final
        return final.stats if final else self._handle.native().stats()

    def report(self) -> str:
        """How much of each step is spent waiting, what limits the rate, and what to do about it."""
        final = self._handle.final
        return final.report if final else self._handle.native().report()

    def synthetic(self, steps: int | None = None) -> Loader:
        """A stand-in that repeats this loader's next batch at no cost, to time the model alone.

        Its epochs have `steps` batches, or as many as this loader's. This loader's next iteration
        yields what it would have anyway.
        """
        length = self._reader().length() if steps is None else whole("steps", steps, least=1)
        twin = object.__new__(Loader)
        twin._handle = self._handle.synthetic(length)
        twin._progress = self._progress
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
        from forebay._tensorflow import dataset, whole_epoch

        sample = self._numpy_sample("as_tf_dataset")
        return dataset(self, lambda: whole_epoch(self), sample, shapes or {})

    def close(self) -> None:
        """End the loader's threads and connections. Batches already received stay valid."""
        self._handle.close()

    def _reader(self) -> Reader:
        return self._handle.reader()

    def _numpy_sample(self, method: str) -> Batch:
        """The next iteration's first batch, for a `method` that needs its fields and shapes."""
        if self._handle.destination.output != "numpy":
            raise PipelineError(f"{method}() converts batches itself, so leave out output=")
        if self._handle.destination.collate_fn is not None:
            raise PipelineError(
                f"{method}() needs batches of named arrays, so leave out collate_fn="
            )
        return self._reader().sample()

    def _is_batched(self) -> bool:
        return self._handle.pipeline._native.is_batched
