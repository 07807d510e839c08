"""Records and batches as the bytes that the engine reads and writes.

A packet is the length of a JSON header as four little-endian bytes, the header, and then each
column's values, starting at multiples of 16. It holds no code and no pickles.
"""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._batch import Batch, Ragged, bfloat16

Layout = dict[str, Any]
"""A column's dtype, its form and its missing rows."""
Piece = bytes | NDArray[np.uint8]

ALIGNMENT = 16
MAX_VALUE_BYTES = 1 << 30
INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = {np.dtype(name): name for name in ("bool", *INTEGERS, "float16", "float32", "float64")}


class Unfit(Exception):
    """A value that no column can hold. `row` is where it is."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row


class Reader:
    """A packet. Its arrays are writable views of `data`."""

    def __init__(self, data: bytearray) -> None:
        self._data, self._at = data, 4 + int.from_bytes(data[:4], "little")
        header = json.loads(data[4 : self._at])
        self.about: dict[str, Any] = header["about"]
        self.rows: int = header["rows"]
        self.layouts: dict[str, Layout] = dict(header["columns"])

    def batch(self) -> Batch:
        return {name: self._column(layout, self.rows) for name, layout in self.layouts.items()}

    def records(self) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = [{} for _ in range(self.rows)]
        for name, column in self.batch().items():
            for row, record in enumerate(records):
                record[name] = column[row]
            layout = self.layouts[name]
            if "ragged" not in layout["form"] and "float" not in layout["dtype"]:
                for row in layout.get("nulls", ()):
                    records[row][name] = None
        return records

    def _column(self, layout: Layout, rows: int) -> Any:
        self._at += -self._at % ALIGNMENT
        dtype, [(form, detail)] = layout["dtype"], layout["form"].items()
        if form == "same":
            return self._array(dtype, [rows, *detail])
        if form == "each":
            return [self._array(dtype, shape)[()] for shape in detail]
        if form == "ragged":
            offsets, items = detail
            return Ragged(self._column(items, offsets[-1]), np.array(offsets, np.int64))
        bounds, view = list(accumulate(detail, initial=self._at)), memoryview(self._data)
        self._at = bounds[-1]
        values: list[Any] = [
            str(view[start:end], "utf-8", "replace") if dtype == "str" else bytes(view[start:end])
            for start, end in pairwise(bounds)
        ]
        for row in layout.get("nulls", ()):
            values[row] = None
        return values

    def _array(self, dtype: str, shape: list[int]) -> NDArray[Any]:
        stored = "uint16" if dtype == "bfloat16" else dtype
        array: NDArray[Any] = np.frombuffer(self._data, stored, math.prod(shape), self._at)
        self._at += array.nbytes
        return (array if stored == dtype else bfloat16(array)).reshape(shape)


class Writer:
    """Builds a packet. `given` are the layouts of the fields that the function got."""

    def __init__(self, given: Mapping[str, Layout]) -> None:
        self._given, self._rows, self._size = given, 0, 0
        self._columns: list[tuple[str, Layout]] = []
        self._pieces: list[Piece] = []

    def finish(self, about: Any) -> list[Piece]:
        header = json.dumps({"about": about, "rows": self._rows, "columns": self._columns}).encode()
        header += b" " * (-(4 + len(header)) % ALIGNMENT)
        return [len(header).to_bytes(4, "little") + header, *self._pieces]

    def add_records(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Takes records whose values have been through `own`."""
        self._rows = len(records)
        for row, record in enumerate(records):
            if record.keys() != records[0].keys():
                fields = f"{list(record)}, but {list(records[0])} for an earlier record"
                raise Unfit(f"the fields {fields}; return the same ones for all", row)
        for name in records[0]:
            given = self._given.get(name, {"dtype": None, "form": ()})
            try:
                self._columns.append((name, self._values([r[name] for r in records], given)))
            except Unfit as error:
                raise Unfit(f"a field {name!r} that {error}", error.row) from None

    def add_batch(self, batch: Mapping[str, Any]) -> None:
        for name, values in batch.items():
            try:
                layout, rows = self._whole(values, self._given.get(name, {}).get("dtype"))
                if self._columns and rows != self._rows:
                    raise Unfit(f"has {rows} rows, while the fields before it have {self._rows}")
            except Unfit as error:
                raise Unfit(f"a field {name!r} that {error}") from None
            self._columns.append((name, layout))
            self._rows = rows

    def _whole(self, values: Any, given: str | None) -> tuple[Layout, int]:
        if isinstance(values, Ragged):
            items, count = self._whole(values.values, given)
            offsets = np.asarray(values.offsets, np.int64).tolist()
            rises = offsets[:1] == [0] and offsets[-1] == count and offsets == sorted(offsets)
            if not rises or "ragged" in items["form"]:
                raise Unfit(
                    "is no proper Ragged: its offsets must rise from 0 to its values' count"
                )
            return {"dtype": items["dtype"], "form": {"ragged": [offsets, items]}}, len(offsets) - 1
        if isinstance(values, np.ndarray) and values.dtype.kind in "OSTU" and values.ndim == 1:
            values = values.tolist()
        if _is_strings(values, given):
            return self._strings(values, given), len(values)
        array = _array(values)
        if array.ndim == 0:
            raise Unfit("is a single value; give it one for each row")
        self._add([array])
        return {"dtype": _name(array), "form": {"same": array.shape[1:]}}, len(array)

    def _values(self, values: list[Any], given: Layout) -> Layout:
        """One field of all records."""
        if _is_strings(values, given["dtype"] or "str"):
            return self._strings(values, given["dtype"])
        nulls = [row for row, value in enumerate(values) if value is None]
        stays_ragged = "ragged" in given["form"] and all(
            np.ndim(v) for v in values if v is not None
        )
        if stays_ragged or any(isinstance(value, list | _List) for value in values):
            return self._lists([[] if value is None else value for value in values], given["dtype"])
        model = next((value for value in values if value is not None), None)
        if model is None:
            model = np.zeros((), "float32" if given["dtype"] == "bfloat16" else given["dtype"])
        if nulls and isinstance(model, np.ndarray):
            blank = np.full_like(model, np.nan if "float" in _name(model) else 0)
            values = [blank if value is None else value for value in values]
        _agree(values, lambda array: f"{_name(array)} of {array.ndim} dimensions", model)
        shapes = [value.shape for value in values]
        same = shapes.count(shapes[0]) == len(shapes)
        self._add(values)
        form = {"same": shapes[0]} if same else {"each": shapes}
        return {"dtype": _name(model), "nulls": nulls, "form": form}

    def _lists(self, lists: list[Any], given: str | None) -> Layout:
        lists = [value.array if isinstance(value, _List) else value for value in lists]
        for row, value in enumerate(lists):
            if not (isinstance(value, list) or np.ndim(value)):
                raise Unfit("is a list for some records and not for others", row)
        offsets = list(accumulate(map(len, lists), initial=0))
        model = next((value for value in lists if len(value)), None)
        if isinstance(model, np.ndarray):
            lists = [value if len(value) else model[:0] for value in lists]
            _agree(lists, lambda array: f"a list of {_name(array)}{list(array.shape[1:])}", model)
            self._add(lists)
            items = {"dtype": _name(model), "form": {"same": model.shape[1:]}}
        elif model or given in ("str", "bytes"):
            items = self._strings([item for value in lists for item in value], given)
        else:
            typed = next((value for value in lists if isinstance(value, np.ndarray)), None)
            self._add([])
            dtype = (given or "int64") if typed is None else _name(typed)
            items = {"dtype": dtype, "form": {"same": () if typed is None else typed.shape[1:]}}
        return {"dtype": items["dtype"], "form": {"ragged": [offsets, items]}}

    def _strings(self, values: Sequence[Any], given: str | None) -> Layout:
        model = next((value for value in values if value is not None), None)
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
        self._add(encoded)
        nulls = [row for row, value in enumerate(values) if value is None]
        form = {"strings": list(map(len, encoded))}
        return {"dtype": "str" if is_text else "bytes", "nulls": nulls, "form": form}

    def _add(self, values: Sequence[Any]) -> None:
        for value in (bytes(-self._size % ALIGNMENT), *values):
            if not isinstance(value, bytes):
                value = value.tobytes() if value.nbytes < 4096 else value.ravel().view(np.uint8)
            self._size += len(value)
            if len(value):
                self._pieces.append(value)


class _List:
    """Numbers that were returned as a list, and so make a ragged field."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array


def own(name: str, value: Any) -> Any:
    """A record's value in a form that `Writer` takes, and that the next call cannot overwrite."""
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, bytearray):
        return bytes(value)
    if _is_strings(value, "str"):
        return list(value)
    try:
        array = _array(value)
        if array.nbytes > MAX_VALUE_BYTES:
            raise Unfit("is over the limit of 1 GiB for one record")
    except Unfit as error:
        raise Unfit(f"a field {name!r} that {error}") from None
    return _List(array) if isinstance(value, list | tuple) else array.copy()


def _is_strings(values: Any, given: str | None) -> bool:
    """A list that is empty or all None goes by the dtype that its field had."""
    if not isinstance(values, list | tuple):
        return False
    first = next((value for value in values if value is not None), None)
    return given in ("str", "bytes") if first is None else isinstance(first, str | bytes)


def _array(value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Unfit(f"has no array form ({error})") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in NUMBERS and array.dtype.name != "bfloat16":
        kind = f"an array of {array.dtype}" if array is value else f"a {type(value).__name__}"
        raise Unfit(f"is {kind}; use numbers, arrays, str, bytes or lists of one of them")
    return array


def _name(array: NDArray[Any]) -> str:
    return NUMBERS.get(array.dtype, "bfloat16")


def _agree(values: list[Any], describe: Any, model: Any) -> None:
    def kind(value: Any) -> str:
        return str(describe(value)) if isinstance(value, np.ndarray) else type(value).__name__

    wanted = kind(model)
    for row, value in enumerate(values):
        if kind(value) != wanted:
            raise Unfit(f"is {kind(value)}, but {wanted} for an earlier record", row)
