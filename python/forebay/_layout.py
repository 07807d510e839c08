"""The one description of a column's buffers, as `crates/columns/src/layout.rs` defines it.

The functions that return `Parts` take a column apart, and `put_together` is the reverse.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._batch import Ragged, bfloat16

Layout = dict[str, Any]
"""A column's `dtype`, its `form`, and its missing rows as `nulls`."""
Value = bytes | NDArray[Any]


class Parts(NamedTuple):
    """A column, taken apart. Its bytes are those of `values`, back to back."""

    layout: Layout
    rows: int
    values: Sequence[Value]


def same_shape(
    dtype: str, shape: Sequence[int], values: Sequence[Value], nulls: Sequence[int] = ()
) -> Parts:
    """Numbers that together make one array of `shape`, rows first."""
    return Parts({"dtype": dtype, "nulls": nulls, "form": {"same": shape[1:]}}, shape[0], values)


def arrays(dtype: str, values: Sequence[NDArray[Any]], nulls: Sequence[int] = ()) -> Parts:
    """An array for each row. There is at least one."""
    shapes = [value.shape for value in values]
    if shapes.count(shapes[0]) == len(shapes):
        return same_shape(dtype, (len(values), *shapes[0]), values, nulls)
    return Parts({"dtype": dtype, "nulls": nulls, "form": {"each": shapes}}, len(values), values)


def strings(
    dtype: str, lengths: Sequence[int], values: Sequence[bytes], nulls: Sequence[int] = ()
) -> Parts:
    """A string of each of these lengths in bytes."""
    layout = {"dtype": dtype, "nulls": nulls, "form": {"strings": lengths}}
    return Parts(layout, len(lengths), values)


def ragged(offsets: Sequence[int], items: Parts) -> Parts:
    """A list for each row, which holds the items between two offsets."""
    layout = {"dtype": items.layout["dtype"], "form": {"ragged": [offsets, items.layout]}}
    return Parts(layout, len(offsets) - 1, items.values)


def valid_offsets(offsets: Any, item_count: int) -> list[int] | None:
    """A user's offsets as a list, unless they fail to rise from 0 to `item_count`."""
    bounds: list[int] = np.asarray(offsets, np.int64).tolist()
    if bounds[:1] != [0] or bounds[-1] != item_count or bounds != sorted(bounds):
        return None
    return bounds


def is_ragged(layout: Layout) -> bool:
    return "ragged" in layout["form"]


def value_shape(layout: Layout, rows: int) -> tuple[int, ...]:
    """The dimensions that a column's values share, rows first. For lists, those of the items."""
    if is_ragged(layout):
        offsets, item_layout = layout["form"]["ragged"]
        return value_shape(item_layout, offsets[-1])
    return (rows, *layout["form"].get("same", ()))


def put_together(layout: Layout, rows: int, data: bytearray, start: int) -> tuple[Any, int]:
    """The column whose bytes begin at `start`, and where they end. Arrays are views of `data`."""
    dtype = layout["dtype"]
    [(form, detail)] = layout["form"].items()
    if form == "same":
        array = _view(dtype, [rows, *detail], data, start)
        return array, start + array.nbytes
    values: list[Any] = []
    if form == "each":
        for shape in detail:
            array = _view(dtype, shape, data, start)
            values.append(array[()])
            start += array.nbytes
        return values, start
    if form == "ragged":
        offsets, item_layout = detail
        items, end = put_together(item_layout, offsets[-1], data, start)
        return Ragged(items, np.array(offsets, np.int64)), end
    assert form == "strings", form
    bounds = list(accumulate(detail, initial=start))
    view = memoryview(data)
    if dtype == "str":
        values = [str(view[low:high], "utf-8", "replace") for low, high in pairwise(bounds)]
    else:
        values = [bytes(view[low:high]) for low, high in pairwise(bounds)]
    for row in layout.get("nulls", ()):
        values[row] = None
    return values, bounds[-1]


def _view(dtype: str, shape: Sequence[int], data: bytearray, start: int) -> NDArray[Any]:
    stored = "uint16" if dtype == "bfloat16" else dtype
    array: NDArray[Any] = np.frombuffer(data, stored, math.prod(shape), start)
    return (array if stored == dtype else bfloat16(array)).reshape(shape)
