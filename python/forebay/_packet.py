"""Records and batches as the bytes that the engine reads and writes.

A packet is the length of a JSON header as four little-endian bytes, the header, and then each
column's values, starting at multiples of 16. It holds no code and no pickles.
`crates/columns/src/packet.rs` is the other end.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._batch import Batch
from forebay._layout import Layout, Parts, is_ragged, put_together
from forebay._results import Unfit, from_batch, from_records, own, stack_alike

__all__ = ["Layout", "Piece", "Reader", "Unfit", "Writer", "own"]

Piece = bytes | NDArray[np.uint8]

ALIGNMENT = 16
PREFIX = 4
"""The bytes that give the header's length."""
MIN_SHARED_ARRAY = 4096
"""Smaller arrays are copied, which is quicker than making a view of their bytes."""


class Reader:
    """A packet. Its arrays are writable views of `data`."""

    def __init__(self, data: bytearray) -> None:
        self._data = data
        self._header_end = PREFIX + int.from_bytes(data[:PREFIX], "little")
        header = json.loads(data[PREFIX : self._header_end])
        self.about: dict[str, Any] = header["about"]
        self.rows: int = header["rows"]
        self.layouts: dict[str, Layout] = dict(header["columns"])

    def batch(self) -> Batch:
        batch = {}
        cursor = self._header_end
        for name, layout in self.layouts.items():
            cursor += -cursor % ALIGNMENT
            batch[name], cursor = put_together(layout, self.rows, self._data, cursor)
        return batch

    def records(self) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = [{} for _ in range(self.rows)]
        for name, column in self.batch().items():
            for row, record in enumerate(records):
                record[name] = column[row]
            layout = self.layouts[name]
            # A missing list stays empty, and a missing float stays NaN.
            if not is_ragged(layout) and "float" not in layout["dtype"]:
                for row in layout.get("nulls", ()):
                    records[row][name] = None
        return records


class Writer:
    """Builds a packet. `given` are the layouts of the fields that the function got."""

    def __init__(self, given: Mapping[str, Layout]) -> None:
        self._given = given
        self._rows = 0
        self._columns: list[tuple[str, Layout]] = []
        self._pieces: list[Piece] = []
        self._value_bytes = 0

    def add_records(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Takes records whose values have been through `own`."""
        for row, record in enumerate(records):
            if record.keys() != records[0].keys():
                fields = f"{list(record)}, but {list(records[0])} for an earlier record"
                raise Unfit(f"the fields {fields}; return the same ones for all", row)
        for name in records[0]:
            self._add_owned(name, [record[name] for record in records])

    def add_values(self, fields: Mapping[str, Sequence[Any]]) -> None:
        """Takes each field's value in every record, as a data set gave them."""
        for name, values in fields.items():
            if column := stack_alike(values):
                self._add(name, column)
                continue
            owned: list[Any] = []
            try:
                for value in values:
                    owned.append(own(name, value, copy=False))
            except Unfit as error:
                raise Unfit(str(error), len(owned)) from None
            self._add_owned(name, owned)

    def add_batch(self, batch: Mapping[str, Any]) -> None:
        for name, values in batch.items():
            try:
                column = from_batch(values, self._given.get(name))
                if self._columns and column.rows != self._rows:
                    raise Unfit(
                        f"has {column.rows} rows, while the fields before it have {self._rows}"
                    )
            except Unfit as error:
                raise Unfit(f"a field {name!r} that {error}") from None
            self._add(name, column)

    def finish(self, about: Any) -> list[Piece]:
        header = json.dumps({"about": about, "rows": self._rows, "columns": self._columns}).encode()
        header += b" " * (-(PREFIX + len(header)) % ALIGNMENT)
        return [len(header).to_bytes(PREFIX, "little") + header, *self._pieces]

    def join(self) -> bytes:
        """The whole packet, to compare with another."""
        return b"".join(map(bytes, self.finish(None)))

    def _add_owned(self, name: str, values: list[Any]) -> None:
        try:
            self._add(name, from_records(values, self._given.get(name)))
        except Unfit as error:
            raise Unfit(f"a field {name!r} that {error}", error.row) from None

    def _add(self, name: str, column: Parts) -> None:
        self._columns.append((name, column.layout))
        self._rows = column.rows
        padding = bytes(-self._value_bytes % ALIGNMENT)
        for value in (padding, *column.values):
            piece: Piece
            if isinstance(value, bytes):
                piece = value
            elif value.nbytes < MIN_SHARED_ARRAY:
                piece = value.tobytes()
            else:
                piece = value.ravel().view(np.uint8)
            if len(piece):
                self._pieces.append(piece)
                self._value_bytes += len(piece)
