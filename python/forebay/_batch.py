"""What a batch is made of."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

from forebay._errors import PipelineError

if TYPE_CHECKING:  # the servers import this package too, and have no use for NumPy
    import numpy as np
    from numpy.typing import NDArray

Batch = dict[str, Any]
"""Numbers are NumPy arrays, bytes and strings are lists, and variable-length fields `Ragged`."""


class Ragged:
    """A list of any length for each row: row `i` is `values[offsets[i]:offsets[i + 1]]`."""

    __module__ = "forebay"
    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: NDArray[np.int64]) -> None:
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


def bfloat16(bits: NDArray[np.uint16]) -> NDArray[Any]:
    """View raw bits as bfloat16, which NumPy gets from the package that JAX and TensorFlow use."""
    import importlib

    try:
        dtype = importlib.import_module("ml_dtypes").bfloat16
    except ImportError:
        raise PipelineError("NumPy has no bfloat16 of its own; pip install ml_dtypes") from None
    numbers: NDArray[Any] = bits.view(dtype)
    return numbers
