"""Takes a data set's items apart into named fields.

The parts of a nested value get names such as `target.boxes`, as a Parquet struct's members do.
"""

import dataclasses
import datetime
import os
from collections.abc import Mapping, Sequence
from typing import Any

from forebay._faults import Unusable
from forebay._results import Unfit

ONLY_FIELD = "data"
PLAIN = (bool, int, float, str, bytes)

Values = Sequence[Any]


def by_field(items: Values, fields: Sequence[str] | None) -> dict[str, Values]:
    """Each field's value in every item. `fields` names the parts of a tuple."""
    columns: dict[str, Values] = {}
    for name, values in top_parts(items, fields).items():
        _flatten(name, values, columns)
    if not columns:
        raise Unfit("nothing; a record needs at least one field")
    return columns


def top_parts(items: Values, fields: Sequence[str] | None) -> dict[str, Values]:
    """As `by_field`, but nested values stay whole."""
    if type(None) in set(map(type, items)):
        row = [item is None for item in items].index(True)
        raise Unfit("None; leave records out with the pipeline's filter, or skip_errors", row)
    first = items[0]
    if isinstance(first, Mapping) and fields:
        raise Unusable("its items are dicts, which name their own fields; use select or rename")
    is_tuple = isinstance(first, tuple) or (
        isinstance(first, list) and (len(fields or ()) > 1 or not _is_plain_list(first))
    )
    parts = _by_position(items, "") if is_tuple else _by_name(items, first, "")
    if parts is None:
        parts = {ONLY_FIELD: items}
    if fields:
        if len(fields) != len(parts):
            raise Unusable(f"fields has {len(fields)} names, but its items have {len(parts)} parts")
        parts = dict(zip(fields, parts.values(), strict=True))
    return parts


def _flatten(name: str, values: Values, columns: dict[str, Values]) -> None:
    first = next((value for value in values if value is not None), None)
    where = f"a record whose {name!r} is "
    parts = _by_position(values, where) if _has_parts(first) else _by_name(values, first, where)
    if parts is not None:
        for part, own in parts.items():
            _flatten(f"{name}.{part}", own, columns)
    elif name in columns:
        raise Unusable(f"its items have two fields called {name!r}; rename one")
    elif isinstance(first, os.PathLike | datetime.date | datetime.time):
        columns[name] = [_as_text(value) for value in values]
    else:
        columns[name] = values


def _as_text(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _by_name(values: Values, first: Any, where: str) -> dict[str, Values] | None:
    """The members of dicts or dataclasses."""
    if dataclasses.is_dataclass(first):
        _check_each(values, [type(value) is type(first) for value in values], first, where)
        names = [field.name for field in dataclasses.fields(first)]
        return {name: [getattr(value, name) for value in values] for name in names}
    if not isinstance(first, Mapping):
        return None
    keys, kinds = first.keys(), (dict, Mapping)
    fits = [isinstance(value, kinds) and value.keys() == keys for value in values]
    _check_each(values, fits, first, where)
    return {str(key): [value[key] for value in values] for key in keys}


def _by_position(values: Values, where: str) -> dict[str, Values]:
    first = next(value for value in values if value is not None)
    count, kinds = len(first), (tuple, list)
    fits = [isinstance(value, kinds) and len(value) == count for value in values]
    _check_each(values, fits, first, where)
    names = getattr(first, "_fields", None) or map(str, range(count))
    return dict(zip(names, zip(*values, strict=True), strict=True))


def _check_each(values: Values, fits: list[bool], first: Any, where: str) -> None:
    if not all(fits):
        row = fits.index(False)
        raise Unfit(
            f"{where}{_spell(values[row])}, but {_spell(first)} for an earlier record; return the "
            "same parts for all, and stack any number of arrays into one",
            row,
        )


def _spell(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {list(value)}"
    kind = type(value).__name__
    return f"a {kind} of {len(value)}" if isinstance(value, tuple | list) else f"a {kind}"


def _is_plain_list(items: Values) -> bool:
    """Whether it holds numbers or strings of one type, such as tokens."""
    kinds = set(map(type, items))
    return len(kinds) <= 1 and all(issubclass(kind, PLAIN) for kind in kinds)


def _has_parts(value: Any) -> bool:
    """Whether a tuple or list in an item holds separate things, such as two views of an image."""
    if not isinstance(value, tuple | list) or not value:
        return False
    if isinstance(value, tuple):
        return hasattr(value, "_fields") or not all(map(_is_scalar, value))
    return getattr(value[0], "ndim", 0) >= 2 or hasattr(value[0], "getbands")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, PLAIN) or getattr(value, "ndim", None) == 0
