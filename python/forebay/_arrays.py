"""The data of `from_arrays`, in a form that cannot change under a running loader."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from forebay import _native
from forebay._batch import Ragged
from forebay._errors import PipelineError


class Packed(NamedTuple):
    """One column's layout. `lengths` is for strings, and `offsets` for a ragged field."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    lengths: list[int]
    offsets: list[int] | None = None


class Arrays:
    """The columns' layouts, and the native table that holds a copy of their bytes."""

    def __init__(self, columns: list[Packed], data: list[Any]) -> None:
        self.columns = columns
        self.native = _native.Arrays(columns, [np.frombuffer(part, np.uint8) for part in data])

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (self.columns, self.native.data())


def pack(arrays: Mapping[str, Any]) -> Arrays:
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise PipelineError("from_arrays: pass a dict from each field's name to its array")
    columns = []
    for name, values in arrays.items():
        try:
            columns.append(_pack(name, values))
        except (TypeError, ValueError) as error:
            raise PipelineError(f"from_arrays: field {name!r}: {error}") from None
    return Arrays([layout for layout, _ in columns], [data for _, data in columns])


def _pack(name: str, values: Any) -> tuple[Packed, Any]:
    if isinstance(values, Ragged):
        items, data = _pack(name, values.values)
        offsets = np.asarray(values.offsets, np.int64).tolist()
        if offsets[:1] != [0] or offsets[-1] != items.shape[0] or offsets != sorted(offsets):
            raise ValueError("its offsets must rise from 0 to the number of values")
        return items._replace(offsets=offsets), data
    # NumPy would drop the zeros that end a bytes value.
    is_strings = isinstance(values, list | tuple) and values and isinstance(values[0], str | bytes)
    array = np.asarray(values, object if is_strings else None)
    if array.ndim == 0:
        raise ValueError("it needs a row for each record")
    if array.dtype.kind in "OSTU" and array.ndim == 1:
        return _pack_strings(name, array.tolist())
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"an array of {array.dtype} has no tensor form; convert it to numbers")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return Packed(name, array.dtype.name, array.shape, []), array.ravel().view(np.uint8)


def _pack_strings(name: str, values: list[Any]) -> tuple[Packed, bytes]:
    if all(isinstance(value, str) for value in values):
        dtype, values = "str", [value.encode() for value in values]
    elif all(isinstance(value, bytes) for value in values):
        dtype = "bytes"
    else:
        raise TypeError("its objects must be all str or all bytes; use forebay.Ragged for lists")
    return Packed(name, dtype, (len(values),), [len(value) for value in values]), b"".join(values)
