"""What the output for every framework has in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from forebay._batch import Batch

Collate = Callable[[list[dict[str, Any]]], Any]


class Lookup(NamedTuple):
    """The closing stages of a uint8 field, as a table of the very bits that the CPU would give."""

    field: str
    table: Any
    """The result for each of the 256 values, in each channel or in all: [256, channels]."""
    is_planar: bool
    """Whether the channels arrive in front of the height and width, rather than last."""
    moves_channels: bool
    """Whether they have to be moved there. An image of two dimensions gains a third."""


class Output:
    """Leaves batches as NumPy arrays. Each framework has a subclass."""

    has_own_bfloat16 = False
    is_slow = False
    """Whether `send` copies, and so is worth doing ahead of the loop."""
    collate: Callable[[Batch, tuple[int, int]], Batch] | None = None
    """Changes a batch on the loop's own thread, before `send`. It gets the epoch and position."""

    def finish_with(self, lookups: list[Lookup], mask: str | None) -> None:
        """Says what is left to do on the device. Rows that `mask` leaves out stay zero."""
        raise NotImplementedError

    def send(self, batch: Batch) -> Callable[[], Batch]:
        """Start converting, on any thread. The loop's own thread calls the result to finish."""
        return lambda: batch

    def send_collated(self, value: Any) -> Callable[[], Any]:
        """As `send`, for whatever a `collate_fn` has returned."""
        return lambda: value

    def for_record(self, value: Any) -> Any:
        """One value of a record, as a `collate_fn` gets it."""
        return value
