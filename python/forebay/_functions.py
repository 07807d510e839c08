"""What `map` needs to know about a function, short of calling it."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

Function = Callable[..., Any]
"""Takes a dict of fields, and `rng` if it has that parameter, and returns a dict."""
Predicate = Callable[[dict[str, Any]], Any]
"""Takes a dict of fields, and returns whether to keep the record."""


def takes_rng(function: Function) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False


def describe(function: Function) -> dict[str, Any]:
    """The arguments of `map` that stand for a callable. It is `local` if no name imports it."""
    if isinstance(function, functools.partial):
        given = [_spell(value) for value in function.args]
        given += [f"{name}={_spell(value)}" for name, value in function.keywords.items()]
        text = ", ".join(given)
        if len(text) > 60:
            text = hashlib.sha256(text.encode()).hexdigest()[:16]
        name = f"{describe(function.func)['fn']}({text})"
        return {"fn": name, "local": True, "rng": takes_rng(function) or None}
    module = getattr(function, "__module__", None) or type(function).__module__
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    is_public = not any(part.startswith("__") for part in (*module.split("."), name))
    named = is_public and getattr(sys.modules.get(module), name, None) is function
    return {
        "fn": f"{module}:{name}" if named else f"{module}.{name}",
        "local": None if named else True,
        "rng": takes_rng(function) or None,
    }


def _spell(value: object) -> str:
    """A bound argument, in a form that is the same in every process."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    return repr(value) if isinstance(value, int | float | str | bytes) else type(value).__name__


class Hosted:
    """A pipeline's callables by stage, as an embedded loader's threads call them."""

    def __init__(self, callables: Mapping[int, Function]) -> None:
        self._callables = callables
        self._functions: Any = None

    def answer(self, packet: bytearray, progress: Callable[[int], bool]) -> Any:
        if self._functions is None:
            from forebay._map import Functions  # it imports NumPy, which servers do without

            self._functions = Functions(self._callables, allowed=None)
        return self._functions.answer(packet, progress)
