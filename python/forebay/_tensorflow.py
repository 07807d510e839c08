"""A loader as a `tf.data.Dataset`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from forebay._batch import Batch, Ragged
from forebay._errors import PipelineError

if TYPE_CHECKING:
    from forebay._loader import Loader

Shapes = Mapping[str, Sequence[int | None]]


def whole_epoch(loader: Loader) -> Iterator[Batch]:
    """tf.data stops asking at the last batch, so the epoch is ended before that is given."""
    batches = iter(loader)
    for batch in batches:
        if loader.remaining == 0:
            next(batches, None)
        yield batch


def dataset(
    loader: Loader, batches: Callable[[], Iterator[Batch]], sample: Batch, shapes: Shapes
) -> Any:
    """The fields of `sample`, from a call of `batches` each time that it is iterated."""
    if unknown := shapes.keys() - sample.keys():
        raise PipelineError(f"shapes names {min(unknown)!r}; the fields are {list(sample)}")
    pipeline = loader._handle.pipeline._native
    rows = [pipeline.fixed_rows] if pipeline.is_batched else []
    varying = pipeline.varying_axes
    spec = {
        name: _spec(value, rows, shapes.get(name), varying.get(name, ()))
        for name, value in sample.items()
    }

    def generate() -> Iterator[Batch]:
        for batch in batches():
            yield {name: _tensor(name, batch[name], spec[name]) for name in spec}

    data = tf.data.Dataset.from_generator(generate, output_signature=spec)
    # `assert_cardinality` would fail a resumed epoch, which is short. This tail is empty, but
    # counts as endless, so that `take` states the length without enforcing it.
    data = data.concatenate(data.take(0).filter(lambda _: False).repeat())
    length = loader._reader().length()
    if length is not None:
        data = data.take(length)
    options = tf.data.Options()
    # Ranks are sharded already, and a hidden prefetch would put the state ahead of the model.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False
    return data.with_options(options)


def _spec(
    value: Any, rows: list[int | None], given: Sequence[int | None] | None, varying: Sequence[int]
) -> Any:
    """`value` is a batch's column, even where the loader yields single records."""
    if isinstance(value, Ragged):
        is_text = isinstance(value.values, list)
        dtype, item = (tf.string, ()) if is_text else (value.values.dtype, value.values.shape[1:])
        if not rows:
            return tf.TensorSpec([None, *item], dtype)
        return tf.RaggedTensorSpec([*rows, None, *item], dtype, ragged_rank=1)
    if isinstance(value, list):
        return tf.TensorSpec(rows, tf.string)
    seen = [None if axis in varying else n for axis, n in enumerate(value.shape[1:])]
    return tf.TensorSpec([*rows, *(seen if given is None else given)], value.dtype)


def _tensor(name: str, value: Any, spec: Any) -> Any:
    if isinstance(value, Ragged):
        values = _strings(value.values) if spec.dtype == tf.string else value.values
        return tf.RaggedTensor.from_row_splits(values, value.offsets, validate=False)
    if spec.dtype == tf.string:
        return _strings(value)
    if not spec.shape.is_compatible_with(value.shape):
        raise PipelineError(
            f"field {name!r} has shape {value.shape}, where the data set's is {spec.shape}; pass "
            f"shapes={{{name!r}: ...}} with one record's shape, and None where it varies"
        )
    return value


def _strings(value: Any) -> Any:
    """TensorFlow has no missing string."""
    texts = [text or b"" for text in value] if isinstance(value, list) else value or b""
    return tf.constant(texts, tf.string)
