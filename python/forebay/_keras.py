"""A loader as the input of Keras's `fit`, `evaluate` and `predict`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
from keras.src.trainers.data_adapters import data_adapter, data_adapter_utils

from forebay._batch import Batch, Ragged
from forebay._errors import PipelineError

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
    batching = dict(loader._pipeline._stages).get("batch")
    if batching is None:
        raise PipelineError("Keras takes batches; add batch to the pipeline")
    if y is None and weight is not None:
        raise PipelineError("sample_weight needs a target, y")
    weight = weight or batching.get("mask")  # or the filler would be learned from
    parts = [x] if y is None else [x, y] if weight is None else [x, y, weight]
    whole = loader._peek("keras")
    sample = {name: _field(whole, name) for part in parts for name in _names(part)}

    def arrange(batch: Batch) -> tuple[Any, ...]:
        arranged = [_pick(batch, part) for part in parts]
        return (*arranged[:2], *(keras.ops.cast(weights, "float32") for weights in arranged[2:]))

    epochs = _Epochs(loader)
    if keras.backend.backend() == "tensorflow":
        return loader._tf_dataset(epochs.read, sample, shapes).map(arrange)
    for name, value in sample.items():
        if isinstance(value, list | Ragged):
            raise PipelineError(
                f"field {name!r} is not an array, which only Keras on TensorFlow takes; decode it, "
                "or pad it in batch"
            )
    return _Adapter(lambda: map(arrange, epochs.read()), loader._read().length())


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


class _Epochs:
    """Keras reads one batch to build a model and then starts over, which must not lose a place."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._rewind: tuple[dict[str, Any], dict[str, Any]] | None = None

    def read(self) -> Iterator[Batch]:
        loader = self._loader
        if self._rewind and loader.state_dict() == self._rewind[1]:
            loader.load_state_dict(self._rewind[0])
        batches = iter(loader)
        if loader.remaining == 0:  # the state was saved at an epoch's end, which Keras counts done
            loader.set_epoch(loader.epoch + 1)
            batches = iter(loader)
        start = loader.state_dict()
        for step, batch in enumerate(batches):
            is_undecided = step == 0 and loader._read().length() != 1
            self._rewind = (start, loader.state_dict()) if is_undecided else None
            yield batch


class _Adapter(data_adapter.DataAdapter):  # type: ignore[misc]
    """For the other backends. A `PyDataset` will not do: it is read by index, in any order."""

    def __init__(self, read: Any, length: int | None) -> None:
        self._read, self._length = read, length

    def __iter__(self) -> Any:
        return self._read()

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader repeats without end, so it has no len()")
        return self._length

    def __bool__(self) -> bool:
        return True

    @property
    def num_batches(self) -> int | None:
        return self._length

    @property
    def batch_size(self) -> None:
        return None

    def get_numpy_iterator(self) -> Any:
        return data_adapter_utils.get_numpy_iterator(self)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = data_adapter_utils.get_jax_iterator(self)
        if not super_batch:
            return batches
        return data_adapter_utils.super_batch_iterator(batches, super_batch, keras.ops.stack)

    def get_torch_dataloader(self) -> Any:
        return data_adapter_utils.get_torch_dataloader(self)
