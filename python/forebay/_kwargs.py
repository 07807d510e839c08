"""A function's plain arguments, in a form that a pipeline file can hold and give back unchanged.

TOML has numbers, strings, lists and tables. Each other plain type is a table of one tagged entry.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from forebay._plain import INT64

POSITIONAL = "$args"
"""Holds the positional arguments of a `functools.partial`."""
MAX_CHARACTERS = 1 << 20


def encode(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Raises TypeError unless all is plain data."""
    try:
        table = {name: _encode(kwargs[name]) for name in sorted(kwargs)}
        if args:
            table[POSITIONAL] = _encode(list(args))
    except (RecursionError, UnicodeError):
        raise TypeError("it holds itself, or a string that is not valid Unicode") from None
    if len(repr(table)) > MAX_CHARACTERS:
        raise TypeError("it is over the limit of 1 MiB; pass the path of a file instead")
    return table


def decode(table: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the named arguments."""
    kwargs = {name: _decode(value) for name, value in table.items()}
    return kwargs.pop(POSITIONAL, []), kwargs


def _encode(value: Any) -> Any:
    # By exact type, as a subclass such as an enum would come back as something else.
    kind = type(value)
    if kind in (bool, float) or (kind is int and value in INT64):
        return value
    if kind is str:
        return value.encode().decode()
    if kind is list:
        return [_encode(item) for item in value]
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {_encode(key): _encode(item) for key, item in value.items()}
    if kind is dict:
        return {"$dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if kind is tuple:
        return {"$tuple": [_encode(item) for item in value]}
    if kind in (set, frozenset):
        return {f"${kind.__name__}": sorted(map(_encode, value), key=repr)}
    if kind is int:
        return {"$int": str(value)}
    if kind is bytes:
        return {"$bytes": value.hex()}
    if isinstance(value, Path):
        return {"$path": _encode(str(value))}
    if value is None:
        return {"$none": True}
    remedy = "call its tolist()" if hasattr(value, "tolist") else "make it inside the function"
    raise TypeError(f"a {kind.__name__} is not plain data; {remedy}")


def _decode(value: Any) -> Any:
    match value:
        case list():
            return [_decode(item) for item in value]
        case {"$dict": pairs}:
            return dict(_decode(pairs))
        case {"$tuple": items}:
            return tuple(_decode(items))
        case {"$set": items}:
            return set(_decode(items))
        case {"$frozenset": items}:
            return frozenset(_decode(items))
        case {"$int": digits}:
            return int(digits)
        case {"$bytes": digits}:
            return bytes.fromhex(digits)
        case {"$path": text}:
            return Path(text)
        case {"$none": _}:
            return None
        case dict():
            return {key: _decode(item) for key, item in value.items()}
    return value
