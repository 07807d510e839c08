"""What a batch is made of."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from forebay._errors import PipelineError

if TYPE_CHECKING:  # the servers import this package too, and have no use for NumPy
    import numpy as np
    from numpy.typing import NDArray

Batch = dict[str, Any]
"""Numbers are NumPy arrays, bytes and strings are lists, and variable-length fields `Ragged`."""

COLLATED = "collated"
"""What a `collate_fn` returns travels to the loop as the one row of this field."""
BFLOAT16_BITS = "bfloat16"
keep_bfloat16_bits = ContextVar("keep_bfloat16_bits", default=False)
"""Set for a framework with a bfloat16 of its own, which then needs no other package."""


class Ragged:
    """A list of any length for each row: row `i` is `values[offsets[i]:offsets[i + 1]]`."""

    __module__ = "forebay"
    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: Any) -> None:
        self.values = values
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Any:
        row = range(len(self))[row]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"

    def to_list(self) -> list[list[Any]]:
        """The rows as plain lists."""
        values = self.values if isinstance(self.values, list) else self.values.tolist()
        return [values[start:end] for start, end in pairwise(self.offsets.tolist())]

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        """Like `Tensor.to`, for `output="torch"`. The offsets follow the values' device."""
        if not hasattr(self.values, "to"):  # Lightning calls this on whatever a batch holds
            return self
        values = self.values.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", False)
        return Ragged(values, self.offsets.to(values.device, non_blocking=non_blocking))


def map_arrays(batch: Batch, change: Callable[[str, Any], Any]) -> Batch:
    """The batch with `change(name, array)` for each array, including those in ragged fields."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, Ragged):
            return Ragged(visit(name, value.values), change(name, value.offsets))
        return value if isinstance(value, list) else change(name, value)

    return {name: visit(name, value) for name, value in batch.items()}


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists, tuples and dataclasses, with `change` applied to all else."""
    if isinstance(value, Ragged):
        return Ragged(map_leaves(value.values, change), change(value.offsets))
    if isinstance(value, Mapping):
        changed = {key: map_leaves(item, change) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return changed
        twin = copy.copy(value)  # of its own class, such as a BatchEncoding
        twin.update(changed)
        return twin
    if hasattr(value, "to"):  # it knows best which of its parts may move, as a PackedSequence does
        return change(value)
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], str | bytes) and len(set(map(type, value))) == 1:
            return value
        items = [map_leaves(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, map_leaves(getattr(value, field.name), change))
        return instance
    return change(value)


@contextmanager
def own_bfloat16(has_own: bool) -> Iterator[None]:
    token = keep_bfloat16_bits.set(has_own)
    try:
        yield
    finally:
        keep_bfloat16_bits.reset(token)


def bfloat16(bits: NDArray[np.uint16]) -> NDArray[Any]:
    """View raw bits as bfloat16, which NumPy gets from the package that JAX and TensorFlow use."""
    if keep_bfloat16_bits.get():
        return bits.view([(BFLOAT16_BITS, "u2")])
    try:
        dtype = importlib.import_module("ml_dtypes").bfloat16
    except ImportError:
        raise PipelineError("NumPy has no bfloat16 of its own; pip install ml_dtypes") from None
    numbers: NDArray[Any] = bits.view(dtype)
    return numbers
