"""What a function or a data set returns, as columns.

Where the values leave a field's type open, as None and empty lists do, it keeps the dtype that the
function was given it with. That is `given` throughout.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay import _layout
from forebay._batch import BFLOAT16_BITS, Ragged
from forebay._layout import Layout, Parts

MAX_VALUE_BYTES = 1 << 30
MAX_STACKED_BYTES = 4096
"""Smaller arrays are stacked in one call. Larger ones are sent as they are, which spares a copy."""
PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = {np.dtype(name): name for name in ("bool", *INTEGERS, "float16", "float32", "float64")}


class Unfit(Exception):
    """A value that no column can hold. `row` is where it is."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row


class _NumberList:
    """Numbers that were returned as a list, and so make a ragged field."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array


def own(name: str, value: Any, *, copy: bool = True) -> Any:
    """A record's value as `from_records` takes it. The next call cannot overwrite a copy."""
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU" and value.ndim < 2:
        return value.tolist()
    if _is_strings(value, "str"):
        return list(value)
    try:
        array = _array(value)
        if array.nbytes > MAX_VALUE_BYTES:
            raise Unfit("is over the limit of 1 GiB for one record")
    except Unfit as error:
        raise Unfit(f"a field {name!r} that {error}") from None
    if isinstance(value, list | tuple):
        return _NumberList(array)
    return array.copy() if copy else array


def stack_alike(values: Sequence[Any]) -> Parts | None:
    """The quick way for one field of all records, if they are small and of one type and shape."""
    kinds = set(map(type, values))
    kind, first = kinds.pop(), values[0]
    if kinds:
        return None
    try:
        if kind in PYTHON_NUMBERS:
            array = np.array(values, PYTHON_NUMBERS[kind])
        elif issubclass(kind, np.number | np.bool_):
            array = _array(np.array(values, kind))
        elif (
            not (kind is np.ndarray or _is_tensor(first))
            or first.nbytes > MAX_STACKED_BYTES
            or len({value.dtype for value in values}) > 1
        ):
            return None
        else:
            array = _array(
                np.array(values) if kind is np.ndarray else sys.modules["torch"].stack(values)
            )
    except (OverflowError, RuntimeError, ValueError, Unfit):  # the slow way tells which is at fault
        return None
    return _layout.same_shape(_dtype(array), array.shape, [array])


def from_batch(values: Any, given_layout: Layout | None) -> Parts:
    """One field of a batch."""
    given = given_layout["dtype"] if given_layout else None
    if isinstance(values, Ragged):
        items = from_batch(values.values, given_layout)
        offsets = _layout.valid_offsets(values.offsets, items.rows)
        if offsets is None or _layout.is_ragged(items.layout):
            raise Unfit("is no proper Ragged: its offsets must rise from 0 to its values' count")
        return _layout.ragged(offsets, items)
    if isinstance(values, np.ndarray) and values.dtype.kind in "OSTU" and values.ndim == 1:
        values = values.tolist()
    if _is_strings(values, given):
        return _strings(values, given)
    array = _array(values)
    if array.ndim == 0:
        raise Unfit("is a single value; give it one for each row")
    return _layout.same_shape(_dtype(array), array.shape, [array])


def from_records(values: list[Any], given_layout: Layout | None) -> Parts:
    """One field of all records, whose values have been through `own`."""
    given = given_layout["dtype"] if given_layout else None
    if _is_strings(values, given or "str"):
        return _strings(values, given)
    was_ragged = given_layout is not None and _layout.is_ragged(given_layout)
    stays_ragged = was_ragged and all(np.ndim(value) for value in values if value is not None)
    if stays_ragged or any(isinstance(value, list | _NumberList) for value in values):
        return _lists([[] if value is None else value for value in values], given)
    nulls = [row for row, value in enumerate(values) if value is None]
    model = _first_present(values)
    if model is None:
        model = np.zeros((), "float32" if given == "bfloat16" else given)
    if nulls and isinstance(model, np.ndarray):
        blank = np.full_like(model, np.nan if "float" in _dtype(model) else 0)
        values = [blank if value is None else value for value in values]
    _check_alike(values, model, lambda array: f"{_dtype(array)} of {array.ndim} dimensions")
    return _layout.arrays(_dtype(model), values, nulls)


def _lists(lists: list[Any], given: str | None) -> Parts:
    lists = [value.array if isinstance(value, _NumberList) else value for value in lists]
    for row, value in enumerate(lists):
        if not (isinstance(value, list) or np.ndim(value)):
            raise Unfit("is a list for some records and not for others", row)
    offsets = list(accumulate(map(len, lists), initial=0))
    model = next((value for value in lists if len(value)), None)
    if isinstance(model, np.ndarray):
        lists = [value if len(value) else model[:0] for value in lists]
        _check_alike(
            lists, model, lambda array: f"a list of {_dtype(array)}{list(array.shape[1:])}"
        )
        items = _layout.same_shape(_dtype(model), (offsets[-1], *model.shape[1:]), lists)
    elif model or given in ("str", "bytes"):
        items = _strings([item for value in lists for item in value], given)
    else:
        # Every list is empty, but one that is an array still has a dtype and a shape.
        empty = next((value for value in lists if isinstance(value, np.ndarray)), None)
        if empty is None:
            items = _layout.same_shape(given or "int64", (0,), [])
        else:
            items = _layout.same_shape(_dtype(empty), empty.shape, [])
    return _layout.ragged(offsets, items)


def _strings(values: Sequence[Any], given: str | None) -> Parts:
    model = _first_present(values)
    is_text = given != "bytes" if model is None else isinstance(model, str)
    encoded = []
    for row, value in enumerate(values):
        if value is not None and not isinstance(value, str if is_text else bytes):
            raise Unfit("is not all str or all bytes", row)
        try:
            encoded.append(value.encode() if isinstance(value, str) else value or b"")
        except UnicodeEncodeError:
            raise Unfit("is not valid Unicode; return it as bytes", row) from None
        if len(encoded[-1]) > MAX_VALUE_BYTES:
            raise Unfit("is over the limit of 1 GiB for one record", row)
    nulls = [row for row, value in enumerate(values) if value is None]
    return _layout.strings("str" if is_text else "bytes", list(map(len, encoded)), encoded, nulls)


def _first_present(values: Sequence[Any]) -> Any:
    return next((value for value in values if value is not None), None)


def _is_strings(values: Any, given: str | None) -> bool:
    if not isinstance(values, list | tuple):
        return False
    first = _first_present(values)
    return given in ("str", "bytes") if first is None else isinstance(first, str | bytes)


def _array(value: Any) -> NDArray[Any]:
    try:
        array = _tensor_array(value) if _is_tensor(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Unfit(f"has no array form ({error})") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in NUMBERS and not _is_bfloat16(array):
        if isinstance(value, list | tuple) and len(value) and isinstance(value[0], Mapping):
            raise Unfit("is a list of dicts; give each of their keys a list of its own")
        if isinstance(value, list | tuple):
            raise Unfit("is a list of mixed or unknown kinds; give each kind a field of its own")
        kind = f"an array of {array.dtype}" if array is value else f"a {type(value).__name__}"
        raise Unfit(f"is {kind}; use numbers, arrays, str, bytes or lists of one of them")
    return array


def _is_tensor(value: Any) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def _tensor_array(tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:  # NumPy has none, unless another package is installed
        return np.asarray(tensor.detach().view(torch.int16)).view([(BFLOAT16_BITS, "u2")])
    return np.asarray(tensor.numpy(force=True))


def _is_bfloat16(array: NDArray[Any]) -> bool:
    return array.dtype.name == "bfloat16" or array.dtype.names == (BFLOAT16_BITS,)


def _dtype(array: NDArray[Any]) -> str:
    """The name of the dtype of an array from `_array`. NumPy's own `dtype.name` is slow."""
    return NUMBERS.get(array.dtype, "bfloat16")


def _check_alike(values: list[Any], model: Any, describe: Callable[[NDArray[Any]], str]) -> None:
    def kind(value: Any) -> str:
        return describe(value) if isinstance(value, np.ndarray) else type(value).__name__

    wanted = kind(model)
    for row, value in enumerate(values):
        if kind(value) != wanted:
            raise Unfit(f"is {kind(value)}, but {wanted} for an earlier record", row)
