"""Names that people bring from tf.data. Each raises an error that says what to use instead."""

from collections.abc import Callable
from typing import Any, NoReturn

from forebay._errors import PipelineError

ADVICE = {
    "shard": "remove it, as ranks divide each step's records by themselves; if the launcher sets "
    "no rank, use Loader(rank=index, world_size=num_shards)",
    "flat_map": "to read many files, pass them all to the source; for windows, use "
    "sliding_window(size); to drop records, use filter(condition)",
    "unbatch": "remove the earlier batch, as stages work on records; from_arrays and read_numpy "
    "give a record for each row",
    "zip": "keep a record's fields in one source, such as from_arrays({'x': x, 'y': y}); "
    "forebay.concat and forebay.mix combine the records of several pipelines",
    "concatenate": "use forebay.concat([first, second])",
    "sample_from_datasets": "use forebay.mix({'a': a, 'b': b}, {'a': 0.7, 'b': 0.3})",
    "choose_from_datasets": "use forebay.mix(inputs, weights), whose weights may be a schedule",
    "rejection_resample": "use balance(field, weights)",
    "bucket_by_sequence_length": "use shuffle().bucket(field).batch(size, pad={field: 0})",
    "padded_batch": "use batch(size, pad={field: value})",
    "window": "use sliding_window(size, stride=...)",
}


def refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise PipelineError(f"Forebay has no {name}; {ADVICE[name]}")

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = f"Not in Forebay: {ADVICE[name]}."
    return refuse


def module_attribute(name: str) -> Callable[..., NoReturn]:
    """The package's `__getattr__`, for those who try `forebay.zip` as `tf.data.Dataset.zip`."""
    if name not in ADVICE:
        raise AttributeError(f"module 'forebay' has no attribute {name!r}")
    return refusal(name)


class ForeignMethods:
    """A base of `Pipeline`. Its methods take any arguments, so they work on the class too."""

    __slots__ = ()

    shard = refusal("shard")
    flat_map = refusal("flat_map")
    unbatch = refusal("unbatch")
    zip = refusal("zip")
    concatenate = refusal("concatenate")
    sample_from_datasets = refusal("sample_from_datasets")
    choose_from_datasets = refusal("choose_from_datasets")
    rejection_resample = refusal("rejection_resample")
    bucket_by_sequence_length = refusal("bucket_by_sequence_length")
    padded_batch = refusal("padded_batch")
    window = refusal("window")
