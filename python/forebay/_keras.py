"""A loader as the input of Keras's `fit`, `evaluate` and `predict`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras

from forebay._batch import Batch, Ragged
from forebay._epochs import Epoch
from forebay._errors import PipelineError
from forebay._frameworks import KNOWN_VERSIONS, callers, check_version, package_of
from forebay._iterations import commit_late, peek_only

if TYPE_CHECKING:
    from forebay._loader import Loader

Fields = str | Sequence[str] | Mapping[str, str]


def inputs(
    loader: Loader,
    x: Fields,
    y: Fields | None,
    weight: str | None,
    shapes: Mapping[str, Sequence[int | None]],
) -> Any:
    check_version("Keras", keras.__version__)
    pipeline = loader._handle.pipeline._native
    if not pipeline.is_batched:
        raise PipelineError("Keras takes batches; add batch to the pipeline")
    if y is None and weight is not None:
        raise PipelineError("sample_weight needs a target, y")
    weight = weight or pipeline.mask  # or the filler would be learned from
    parts = [x]
    if y is not None:
        parts.append(y)
        if weight is not None:
            parts.append(weight)
    first_batch = loader._numpy_sample("keras")
    sample = {name: _field(first_batch, name) for part in parts for name in _names(part)}

    def arrange(batch: Batch) -> tuple[Any, ...]:
        arranged = [_pick(batch, part) for part in parts]
        if y is not None and weight is not None:
            arranged[-1] = keras.ops.cast(arranged[-1], "float32")
        return tuple(arranged)

    if keras.backend.backend() == "tensorflow":
        from forebay._tensorflow import dataset

        return dataset(loader, lambda: _read_epoch(loader), sample, shapes).map(arrange)
    for name, value in sample.items():
        if isinstance(value, list | Ragged):
            raise PipelineError(
                f"field {name!r} is not an array, which only Keras on TensorFlow takes; decode it, "
                "or pad it in batch"
            )
    try:
        from forebay._keras_adapter import Adapter
    except ImportError as error:
        raise PipelineError(
            f"Keras {keras.__version__} lacks the private DataAdapter that keras() needs on this "
            f"backend; pip install 'keras=={KNOWN_VERSIONS['Keras']}.*', or set "
            "KERAS_BACKEND=tensorflow"
        ) from error
    return Adapter(
        lambda count: map(arrange, _read_epoch(loader, count)), loader._reader().length()
    )


def _names(fields: Fields) -> list[str]:
    if isinstance(fields, str):
        return [fields]
    if not isinstance(fields, Mapping | Sequence):
        raise PipelineError(f"keras takes the names of fields, not {type(fields).__name__}")
    return list(fields.values() if isinstance(fields, Mapping) else fields)


def _field(batch: Batch, name: str) -> Any:
    if name not in batch:
        raise PipelineError(f"no field {name!r}; the fields are {', '.join(map(repr, batch))}")
    return batch[name]


def _pick(batch: Batch, fields: Fields) -> Any:
    if isinstance(fields, str):
        return batch[fields]
    if isinstance(fields, Mapping):
        return {key: batch[name] for key, name in fields.items()}
    return tuple(batch[name] for name in fields)


def _read_epoch(loader: Loader, batches_at_a_time: int = 1) -> Iterator[Batch]:
    """A generator, as Keras makes iterators that it never reads, which must not move the loader."""
    loader._handle.check_rank()
    iteration = loader._reader().begin(for_keras=True)
    functions = {frame.f_code.co_name for frame in callers() if package_of(frame) == "keras"}
    if functions & {"_symbolic_build", "_maybe_symbolic_build"}:  # Keras only wants shapes
        iteration = peek_only(iteration)
    elif "_one_batch_ahead_iterator" in functions:  # on JAX with an accelerator
        iteration = commit_late(iteration, lag=batches_at_a_time)
    yield from Epoch(loader, iteration)
