"""How a pipeline names a function, and how a process finds it by that name."""

import functools
import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forebay import _kwargs
from forebay._errors import PipelineError
from forebay._faults import Unusable, report

Function = Callable[..., Any]
"""Takes a dict of fields, and `rng` if it has that parameter, and returns a dict."""
Predicate = Callable[..., Any]
"""Takes a dict of fields, and returns whether to keep the record."""


def takes_rng(function: Function) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False


def bind(
    kind: str, function: Function | str, kwargs: Mapping[str, Any] | None
) -> tuple[Function | None, dict[str, Any]]:
    """The callable with its `kwargs`, unless it is a name, and the arguments that stand for it."""
    if kwargs is None:
        kwargs = {}
    if not isinstance(kwargs, Mapping) or not all(str(name).isidentifier() for name in kwargs):
        raise PipelineError(f"{kind}: kwargs must be a dict from parameters' names to their values")
    try:
        table = _kwargs.encode((), kwargs)
    except TypeError as error:
        raise PipelineError(f"{kind}: kwargs: {error}") from None
    if isinstance(function, str):
        return None, {"fn": function, "kwargs": table or None}
    if table:
        # A copy, so that a later change reaches neither an embedded loader nor a worker.
        function = functools.partial(function, **_kwargs.decode(table)[1])
    return function, describe(function)


def describe(function: Function) -> dict[str, Any]:
    """The arguments that stand for a callable. It is `local` if no name imports it."""
    if isinstance(function, functools.partial):
        return _describe_partial(function) | {"rng": takes_rng(function) or None}
    module = getattr(function, "__module__", None) or type(function).__module__
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    is_public = not any(part.startswith("__") for part in (*module.split("."), name))
    named = is_public and getattr(sys.modules.get(module), name, None) is function
    return {
        "fn": f"{module}:{name}" if named else f"{module}.{name}",
        "local": None if named else True,
        "rng": takes_rng(function) or None,
    }


def _describe_partial(function: "functools.partial[Any]") -> dict[str, Any]:
    inner = describe(function.func)
    if not inner["local"] and not inner.get("kwargs"):
        try:
            return inner | {"kwargs": _kwargs.encode(function.args, function.keywords) or None}
        except TypeError:
            pass
    given = [_spell(value) for value in function.args]
    given += [f"{name}={_spell(value)}" for name, value in function.keywords.items()]
    text = ", ".join(given)
    if len(text) > 60:
        text = hashlib.sha256(text.encode()).hexdigest()[:16]
    return {"fn": f"{inner['fn']}({text})", "local": True}


def _spell(value: object) -> str:
    """A bound argument, in a form that is the same in every process."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    return repr(value) if isinstance(value, int | float | str | bytes) else type(value).__name__


def find(name: str, kwargs: Mapping[str, Any], allowed: Sequence[str] | None) -> Function:
    """Imports "module:function" and binds its arguments. A worker has `allowed` modules."""

    def allows(module: str) -> bool:
        return allowed is None or any(f"{module}.".startswith(f"{own}.") for own in allowed)

    module, _, attribute = name.partition(":")
    if not allows(module):
        raise Unusable(f"the worker's --allow-python does not name {module}")
    try:
        function: Function | None = getattr(importlib.import_module(module), attribute, None)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a module may raise anything
        raise Unusable(f"cannot import {module}: {report(error)}") from None
    if not callable(function):
        raise Unusable(f"{module} has no function {attribute}")
    inner: Any = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    home = getattr(inner, "__module__", None) or type(inner).__module__
    if not allows(home):
        raise Unusable(
            f"{name} comes from {home}, which the worker's --allow-python does not name; call "
            f"it from a function that {module} defines"
        )
    if not kwargs:
        return function
    try:
        args, named = _kwargs.decode(kwargs)
    except (TypeError, ValueError) as error:
        raise Unusable(f"the kwargs of {name} are malformed: {error}") from None
    return functools.partial(function, *args, **named)


def check_arguments(name: str, function: Function) -> None:
    """Refuses arguments that the function does not take, or every record would be a bad one."""
    if not isinstance(function, functools.partial):
        return
    try:
        signature = inspect.signature(function.func, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind_partial(*function.args, **function.keywords)
    except TypeError as error:
        raise Unusable(f"{name} does not take these kwargs: {error}") from None
