"""Notices `shuffle().take()` beside `shuffle().skip()`, which only looks like a split."""

from __future__ import annotations

import weakref
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from forebay._frameworks import warn_once

if TYPE_CHECKING:
    from forebay._arrays import Arrays
    from forebay._pipeline import Pipeline


class Cut(NamedTuple):
    """A `take` or `skip` of a shuffled pipeline. It keeps none of the pipeline's data alive."""

    kind: str
    pipeline_hash: int
    arrays: weakref.ref[Arrays] | None
    """The hash has only their address, which other arrays may get later."""


_recent_cuts: deque[Cut] = deque(maxlen=256)


def notice_cut(pipeline: Pipeline, kind: str) -> None:
    """Call this when `take` or `skip`, as `kind` says, is added to `pipeline`."""
    kinds = [stage[0] for stage in pipeline._stages]
    if "shuffle" not in kinds or {"batch", "repeat"} & set(kinds[kinds.index("shuffle") :]):
        return
    arrays = weakref.ref(pipeline._arrays) if pipeline._arrays else None
    cut = Cut(kind, hash(pipeline), arrays)
    if cut._replace(kind="skip" if kind == "take" else "take") in tuple(_recent_cuts):
        warn_once(
            "shuffle().take() and shuffle().skip() do not split a data set: each epoch and each "
            "seed shuffles anew, so records move between the two, and a model would train on its "
            "validation data; use random_split, as in train, valid = rows.random_split([0.9, 0.1])"
        )
    _recent_cuts.append(cut)
