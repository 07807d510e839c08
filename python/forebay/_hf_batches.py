"""A loader in the place of the Trainer's `DataLoader`. Accelerate leaves it alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from forebay._batch import Batch, Ragged
from forebay._errors import PipelineError
from forebay._handle import Handle
from forebay._loader import Loader
from forebay._pipeline import Pipeline
from forebay._torch import Torch


class Inputs(dict[str, Any]):
    """A model's keyword arguments for one batch."""

    records: int | None = None
    """How many the batch has. It is None in the copies that the Trainer makes."""

    @property
    def is_stand_in(self) -> bool:
        """Whether it takes the place of an empty batch, so that its loss must not count."""
        return self.records == 0


class Batches:
    """Yields one epoch of a loader as `Inputs`, which `to_inputs` makes of each batch."""

    def __init__(self, loader: Loader, to_inputs: Callable[[Batch], dict[str, Any]]) -> None:
        self.loader = loader
        self._to_inputs = to_inputs
        self._mask = pipeline_of(loader)._native.mask
        self._stand_in: Batch | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Inputs]:
        for received in self.loader:
            batch = self._real_records(received)
            records = count_rows(batch)
            # Every rank has to run the model at every step, or the others would wait for it.
            inputs = Inputs(self._to_inputs(batch if records else self._first_record()))
            inputs.records = records
            yield inputs

    @property
    def batch_size(self) -> int:
        size = batch_size_of(self.loader)
        assert size is not None, "the Trainer batches every pipeline"
        return size

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def count_records(self) -> int:
        """The records in an epoch. After `take` or `repeat`, short batches may count as full."""
        step = self.batch_size * self.loader.world_size
        most = len(self) * step
        records: int = self.loader.state_dict()["records"]
        return records if most - step < records <= most else most

    def _real_records(self, batch: Batch) -> Batch:
        """The batch as tensors, without the filler of `batch(mask=...)`."""
        destination = self.loader._handle.destination
        if destination.collate_fn is not None:
            if not isinstance(batch, Mapping):
                raise PipelineError(
                    "for a Trainer, collate_fn must return a dict of the model's arguments"
                )
            batch = Torch(None, pin_memory=False).send_collated(batch)()
        elif destination.output == "numpy":
            batch = Torch(None, pin_memory=False).send(batch)()
        if self._mask in batch:
            records = int(batch.pop(self._mask).sum())
            return first_rows(batch, records)
        return batch

    def _first_record(self) -> Batch:
        """Always the same record, so that a resumed run draws the same random numbers."""
        if self._stand_in is None:
            with reopen(self.loader, pipeline_of(self.loader), (0, 1)) as whole:
                batches = map(self._real_records, whole)
                first = next((batch for batch in batches if count_rows(batch)), None)
            if first is None:
                raise PipelineError("skip_errors has left out every record; see loader.errors")
            self._stand_in = first_rows(first, 1)
        return dict(self._stand_in)


def reopen(loader: Loader, pipeline: Pipeline, rank: tuple[int, int] | None) -> Loader:
    """A new loader of `pipeline`, with the arguments of `loader`."""
    handle = loader._handle
    twin = object.__new__(Loader)
    twin._handle = Handle(pipeline, handle.settings, rank, handle.destination)
    twin._progress = False
    return twin


def pipeline_of(data: Pipeline | Loader) -> Pipeline:
    return data._handle.pipeline if isinstance(data, Loader) else data


def batch_size_of(data: object) -> int | None:
    """The size in the `batch` stage, if this is a pipeline or a loader and has one."""
    if not isinstance(data, Pipeline | Loader):
        return None
    return next((int(stage["size"]) for stage in find_stages(pipeline_of(data), "batch")), None)


def find_stages(pipeline: Pipeline, kind: str) -> list[dict[str, Any]]:
    """The arguments of each stage of this kind, in the pipeline or in its inputs."""
    found = [arguments for name, arguments in pipeline._stages if name == kind]
    for _, branch in pipeline._inputs:
        found += find_stages(branch, kind)
    return found


def count_rows(batch: Batch) -> int:
    return min(map(len, batch.values()), default=0)


def first_rows(batch: Batch, count: int) -> Batch:
    def cut(field: Any) -> Any:
        if isinstance(field, Ragged):
            return Ragged(field.values[: field.offsets[count]], field.offsets[: count + 1])
        return field[:count]

    return {name: cut(field) for name, field in batch.items()}
