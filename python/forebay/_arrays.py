"""The data of `from_arrays`, in a form that cannot change under a running loader."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from forebay import _layout, _native
from forebay._batch import Ragged
from forebay._errors import PipelineError
from forebay._layout import Parts


class Description(NamedTuple):
    """One column's name, number of rows and layout. `form` is in JSON."""

    name: str
    rows: int
    dtype: str
    form: str
    shape: tuple[int, ...]
    """For showing the column: the dimensions of its values, or for lists, of all their items."""


class Packed(NamedTuple):
    """A column as the pickles of version 0.1.0 describe it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    lengths: list[int]
    offsets: list[int] | None = None

    def upgrade(self) -> Description:
        if self.dtype in ("str", "bytes"):
            parts = _layout.strings(self.dtype, self.lengths, [])
        else:
            parts = _layout.same_shape(self.dtype, self.shape, [])
        if self.offsets is not None:
            parts = _layout.ragged(self.offsets, parts)
        return _describe(self.name, parts)


class Arrays:
    """The columns' descriptions, and the native table that holds a copy of their bytes."""

    def __init__(self, columns: Sequence[Description | Packed], data: Sequence[Any]) -> None:
        self.columns = [
            column.upgrade() if isinstance(column, Packed) else column for column in columns
        ]
        self.native = _native.Arrays(self.columns, [np.frombuffer(run, np.uint8) for run in data])

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (self.columns, self.native.data())


def pack(arrays: Mapping[str, Any]) -> Arrays:
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise PipelineError("from_arrays: pass a dict from each field's name to its array")
    columns = []
    data = []
    for name, values in arrays.items():
        try:
            parts = _take_apart(values)
        except (TypeError, ValueError) as error:
            raise PipelineError(f"from_arrays: field {name!r}: {error}") from None
        columns.append(_describe(name, parts))
        (run,) = parts.values
        data.append(run)
    return Arrays(columns, data)


def _describe(name: str, parts: Parts) -> Description:
    form = json.dumps(parts.layout["form"], separators=(",", ":"))
    shape = _layout.value_shape(parts.layout, parts.rows)
    return Description(name, parts.rows, parts.layout["dtype"], form, shape)


def _take_apart(values: Any) -> Parts:
    """A user's column, with its bytes in one run."""
    if not isinstance(values, Ragged):
        return _take_apart_flat(values)
    if isinstance(values.values, Ragged):
        raise TypeError("a field has one level of lists; flatten the inner Ragged, or pad it")
    items = _take_apart_flat(values.values)
    offsets = _layout.valid_offsets(values.offsets, items.rows)
    if offsets is None:
        raise ValueError("its offsets must rise from 0 to the number of values")
    return _layout.ragged(offsets, items)


def _take_apart_flat(values: Any) -> Parts:
    # NumPy would drop the zeros that end a bytes value.
    is_strings = isinstance(values, list | tuple) and values and isinstance(values[0], str | bytes)
    array = np.asarray(values, object if is_strings else None)
    if array.ndim == 0:
        raise ValueError("it needs a row for each record")
    if array.dtype.kind in "OSTU" and array.ndim == 1:
        return _take_apart_strings(array.tolist())
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"an array of {array.dtype} has no tensor form; convert it to numbers")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return _layout.same_shape(array.dtype.name, array.shape, [array.ravel().view(np.uint8)])


def _take_apart_strings(values: list[Any]) -> Parts:
    types = set(map(type, values))
    if all(issubclass(kind, str) for kind in types):
        dtype = "str"
        values = [value.encode() for value in values]
    elif all(issubclass(kind, bytes) for kind in types):
        dtype = "bytes"
    else:
        raise TypeError("its objects must be all str or all bytes; use forebay.Ragged for lists")
    return _layout.strings(dtype, list(map(len, values)), [b"".join(values)])
