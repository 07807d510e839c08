"""What `Pipeline.head` returns, and the table that a notebook shows of it."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay import _html, _native
from forebay._batch import Batch, Ragged

MAX_FIELDS = 50
MAX_THUMBNAILS = 200
SHOWN_OF_BATCH = 4
SHOWN_OF_ARRAY = 8
SHOWN_OF_BYTES = 40
MIN_IMAGE_SIDE = 8
"""A smaller array of uint8 is more likely a table than a picture."""
CHANNELS = (1, 3, 4)


class Head(list[Batch]):
    """A list of records or batches, which a notebook shows as a table with thumbnails."""

    def __init__(self, items: Iterable[Batch] = (), is_batched: bool = False) -> None:
        super().__init__(items)
        self._is_batched = is_batched

    def _repr_html_(self) -> str:
        items = self[: _html.MAX_ROWS]
        names = list(dict.fromkeys(name for item in items for name in item))
        shown = names[:MAX_FIELDS]
        cells = Cells()
        cell = cells.of_batch if self._is_batched else cells.of_record
        rows = [
            [str(index), *(cell(item[name]) if name in item else "" for name in shown)]
            for index, item in enumerate(items)
        ]
        headings = ["batch" if self._is_batched else "record", *map(_html.text, shown)]
        return _html.block(
            _html.table(headings, rows),
            _html.left_out(len(self) - len(items), "batches" if self._is_batched else "records"),
            _html.left_out(len(names) - len(shown), "fields"),
        )


class Cells:
    """Draws one table's cells as HTML, until it has used up its thumbnails."""

    def __init__(self) -> None:
        self._thumbnails_left = MAX_THUMBNAILS

    def of_record(self, value: Any) -> str:
        if thumbnail := self._thumbnail(value):
            return f"{thumbnail}<br>{_html.text(_size(value))}"
        return _html.text(_spell(value))

    def of_batch(self, values: Any) -> str:
        """The first records' values of one field."""
        is_array = isinstance(values, np.ndarray)
        if not (isinstance(values, list | Ragged) or (is_array and values.ndim > 1)):
            return _html.text(_spell(values))
        first = [values[row] for row in range(min(len(values), SHOWN_OF_BATCH))]
        pieces = [self._thumbnail(value) or f"{_html.text(_spell(value))}<br>" for value in first]
        size = _size(values) if is_array else f"{len(values)} records"
        return f"{' '.join(pieces)}<div>{_html.text(size)}</div>"

    def _thumbnail(self, value: Any) -> str | None:
        if not self._thumbnails_left:
            return None
        png = None
        if isinstance(value, bytes):
            png = _native.thumbnail(value)
        elif isinstance(value, np.ndarray) and (pixels := _as_pixels(value)) is not None:
            height, width, channels = pixels.shape
            png = _native.thumbnail(pixels.tobytes(), (height, width, channels))
        if png is None:
            return None
        self._thumbnails_left -= 1
        return f'<img alt="thumbnail" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _as_pixels(array: NDArray[Any]) -> NDArray[Any] | None:
    """The array as height by width by channels, if it looks like an image."""
    if array.dtype != np.uint8 or array.ndim not in (2, 3):
        return None
    if array.ndim == 2:
        array = array[:, :, None]
    elif array.shape[2] not in CHANNELS:
        array = array.transpose(1, 2, 0)
    is_image = array.shape[2] in CHANNELS and min(array.shape[:2]) >= MIN_IMAGE_SIDE
    return array if is_image else None


def _size(value: bytes | NDArray[Any]) -> str:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    return f"{value.dtype}{list(value.shape)}"


def _spell(value: Any) -> str:
    """The start of a value, as text."""
    if isinstance(value, bytes) and len(value) > SHOWN_OF_BYTES:
        return f"{value[:SHOWN_OF_BYTES]!r}… {_size(value)}"
    if isinstance(value, np.ndarray):
        return f"{_list(value.flat[:SHOWN_OF_ARRAY], value.size)} {_size(value)}"
    if isinstance(value, list):
        return _list(value[:SHOWN_OF_ARRAY], len(value))
    return str(value)


def _list(first: Iterable[Any], length: int) -> str:
    items = [_spell(item)[: _html.MAX_CHARACTERS] for item in first]
    return f"[{', '.join(items)}{', …' if length > len(items) else ''}]"
