"""A look at a pipeline: what a single rank would get in its first epoch, in this process."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from forebay import _html, _native
from forebay._batch import Batch
from forebay._errors import ForebayError
from forebay._plain import INT64, whole
from forebay._schema import Schema

if TYPE_CHECKING:
    from forebay._pipeline import Pipeline

MAX_LINE_CHARACTERS = 500


class Look:
    """One pipeline's answers. It does no IO until it is asked, and keeps no thread or file open."""

    def __init__(self, pipeline: _native.Pipeline) -> None:
        self._native = _native.Look(pipeline)
        self._is_batched = pipeline.is_batched

    def length(self) -> int:
        length = self._native.length()
        if length is None:
            raise TypeError("this pipeline repeats without end, so it has no len()")
        return length

    def item(self, key: Any) -> Batch:
        index = _index(key)
        found = self._native.get(index) if index in INT64 else None
        if found is not None:
            return self._unwrap(found)
        length = self._native.length()
        if length is None:
            raise IndexError(f"this pipeline repeats without end, and has no index {index}")
        items = "batches" if self._is_batched else "records"
        raise IndexError(f"index {index} is out of range for a pipeline of {length} {items}")

    def head(self, n: int) -> list[Batch]:
        from forebay._head import Head  # it imports NumPy, which servers do without

        return Head(map(self._unwrap, self._native.head(whole("head: n", n))), self._is_batched)

    def schema(self) -> Schema:
        return Schema(self._native.schema())

    def describe(self) -> dict[str, dict[str, Any]]:
        return self._native.describe()

    def html(self, calls: list[str]) -> str:
        """The source and the stages, and the fields if they can be had at once."""
        lines = "\n  .".join(_html.text(call, MAX_LINE_CHARACTERS) for call in calls)
        try:
            fields = Schema(self._native.quick_schema())._repr_html_()
        except ForebayError as error:
            reason = _html.text(str(error), MAX_LINE_CHARACTERS)
            fields = f"<p>The fields are not shown: {reason}. <code>.schema</code> asks again.</p>"
        return _html.block(f"<pre>{lines}</pre>", fields)

    def _unwrap(self, batch: Batch) -> Batch:
        """Without `batch`, a record comes as a batch of one."""
        return batch if self._is_batched else {name: values[0] for name, values in batch.items()}


def first_epoch(pipeline: Pipeline) -> Iterator[Batch]:
    """A generator, so that `iter(pipeline)` as a test for an iterable opens nothing."""
    from forebay._loader import Loader  # which imports the pipeline's module

    with Loader(pipeline, rank=0, world_size=1, service="") as loader:
        yield from loader


def _index(key: Any) -> int:
    if isinstance(key, slice):
        raise TypeError("a pipeline cannot be sliced; use skip(n) and take(n), or head(n)")
    if isinstance(key, str):
        raise TypeError(
            f"a pipeline is indexed by position; for a field, use select({key!r}), or "
            f"pipeline[0][{key!r}]"
        )
    try:
        return operator.index(key)
    except TypeError:
        raise TypeError(
            f"a pipeline's index is one integer, not {type(key).__name__}; use select for fields, "
            "and filter, skip or take for records"
        ) from None
