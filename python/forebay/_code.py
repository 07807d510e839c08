"""Tells apart functions that share a name, such as two lambdas or the closures of one factory."""

import dis
import functools
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

MAX_DEPTH = 4
CHANGING_METHODS = {"add", "append", "extend", "update"}


def code_digest(functions: Iterable[Any]) -> str:
    """A digest of the functions' code, and of the plain values that they read."""
    return hashlib.sha256(repr([_spell(own, 0) for own in functions]).encode()).hexdigest()[:16]


def _spell(value: Any, depth: int) -> Any:
    """Plain data that is the same in every process. Other objects count only by their type."""
    match value:
        case None | bool() | int() | float() | str() | bytes():
            return value
        case CodeType():
            return value.co_code, value.co_names, [_spell(own, depth) for own in value.co_consts]
        case _ if depth > MAX_DEPTH:
            pass
        case tuple() | list():
            return [_spell(item, depth + 1) for item in value]
        case set() | frozenset():
            return sorted(repr(_spell(item, depth + 1)) for item in value)
        case dict():
            return _spell(list(value.items()), depth)
        case functools.partial():
            return _spell((value.func, value.args, value.keywords), depth)
        case FunctionType():
            defaults = value.__defaults__, value.__kwdefaults__
            return _spell((value.__code__, defaults, _values_read(value)), depth)
        case _ if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            is_plain = not value.dtype.hasobject
            return hashlib.sha256(value.tobytes()).digest() if is_plain else value.shape
        case _ if depth == 0:  # a method or a callable object
            owner = getattr(value, "__self__", value)
            code = getattr(value, "__func__", type(value).__call__)
            return _spell((code, getattr(owner, "__dict__", None)), depth)
    return type(value).__name__


def _values_read(function: FunctionType) -> dict[str, Any]:
    """Its closure and the globals that it names, without the tallies that it keeps there."""
    instructions = list(_instructions(function.__code__))
    read = {own.argval for own in instructions if own.opname == "LOAD_GLOBAL"}
    values = {name: function.__globals__.get(name) for name in sorted(read)}
    with suppress(ValueError):  # a variable of the closure has no value yet
        values |= inspect.getclosurevars(function).nonlocals
    stored = {own.argval for own in instructions if own.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    changes_containers = any(
        own.opname == "STORE_SUBSCR" or str(own.argval) in CHANGING_METHODS for own in instructions
    )
    return {
        name: value
        for name, value in values.items()
        if name not in stored and not (changes_containers and isinstance(value, list | set | dict))
    }


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
