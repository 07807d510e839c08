"""A data set's items as they are, from its process to a `collate_fn`.

An item is a length as four little-endian bytes, a JSON tree of that length, and the bytes of its
arrays. Unlike a pickle, it can make nothing but plain data.
"""

import dataclasses
import datetime
import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from forebay._items import Values, top_parts
from forebay._results import Unfit

FIELD = "item"
PREFIX = 4
TIMES: dict[str, Any] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}
JSON_VALUES = {type(None), bool, int, float, str}


def by_field(items: Values, fields: Sequence[str] | None) -> dict[str, Values]:
    """One field, which holds each item's record."""
    encoded = []
    for row, item in enumerate(items):
        try:
            record = {name: own for name, [own] in top_parts([item], fields).items()}
            buffers: list[bytes] = []
            tree = json.dumps(_write(record, buffers)).encode()
        except (Unfit, RecursionError, RuntimeError, TypeError) as error:
            raise Unfit(str(error), row) from None
        encoded.append(b"".join([len(tree).to_bytes(PREFIX, "little"), tree, *buffers]))
    return {FIELD: encoded}


def record(item: bytes) -> Any:
    end = PREFIX + int.from_bytes(item[:PREFIX], "little")
    return _Reader(memoryview(item)[end:]).read(json.loads(item[PREFIX:end]))


def _write(value: Any, buffers: list[bytes]) -> Any:
    """A value of JSON's own, or a pair of a kind and what makes one."""
    torch, pillow = sys.modules.get("torch"), sys.modules.get("PIL.Image")
    if type(value) in JSON_VALUES:
        return value
    if type(value) is list and set(map(type, value)) <= JSON_VALUES:
        return "plain", value
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, [_write(own, buffers) for own in value]
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return "dict", [[_write(own, buffers) for own in pair] for pair in value.items()]
    if isinstance(value, bytes | bytearray):
        buffers.append(bytes(value))
        return "bytes", len(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OTV":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, [value.dtype.str, value.shape, _write(value.tobytes(), buffers)]
    if torch and isinstance(value, torch.Tensor):
        data = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        return "tensor", [str(value.dtype).partition(".")[2], value.shape, _write(data, buffers)]
    if pillow and isinstance(value, pillow.Image):
        palette = value.getpalette() if value.mode == "P" else None
        return "image", [value.mode, value.size, palette, _write(value.tobytes(), buffers)]
    if isinstance(value, os.PathLike):
        return "path", os.fsdecode(value)
    for kind, time in TIMES.items():
        if isinstance(value, time):
            return kind, value.isoformat()
    if isinstance(value, int | float | str):  # such as an enumeration
        return value
    raise Unfit(
        f"a {type(value).__name__}, which cannot leave its process; use numbers, strings, arrays, "
        "tensors and images, in any lists, tuples and dicts"
    )


class _Reader:
    def __init__(self, buffers: memoryview) -> None:
        self._buffers = buffers

    def read(self, tree: Any) -> Any:
        if not isinstance(tree, list):
            return tree
        kind, parts = tree
        match kind:
            case "plain":
                return parts
            case "list":
                return [self.read(own) for own in parts]
            case "tuple":
                return tuple(self.read(own) for own in parts)
            case "dict":
                return {self.read(key): self.read(value) for key, value in parts}
            case "bytes":
                return bytes(self._take(parts))
            case "array" | "scalar":
                dtype, shape, (_, size) = parts
                array = np.frombuffer(self._take(size), dtype).reshape(shape).copy()
                return array if kind == "array" else array[()]
            case "tensor":
                return self._tensor(*parts)
            case "image":
                return self._image(*parts)
            case "path":
                return Path(parts)
            case _:
                return TIMES[kind].fromisoformat(parts)

    def _tensor(self, dtype: str, shape: list[int], data: Any) -> Any:
        torch = importlib.import_module("torch")
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        tensor.view(-1).view(torch.uint8).numpy()[:] = self._take(data[1])
        return tensor

    def _image(self, mode: str, size: list[int], palette: list[int] | None, data: Any) -> Any:
        image = importlib.import_module("PIL.Image").frombytes(mode, size, self.read(data))
        if palette:
            image.putpalette(palette)
        return image

    def _take(self, size: int) -> memoryview:
        taken, self._buffers = self._buffers[:size], self._buffers[size:]
        return taken
