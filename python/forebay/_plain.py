"""Arguments as the plain data that a pipeline file can hold."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from forebay._errors import PipelineError

Call = tuple[str, dict[str, Any]]
"""The kind of a source or a stage, and its arguments."""

INT64 = range(-(2**63), 2**63)


def call(kind: str, arguments: Mapping[str, Any]) -> Call:
    """An argument that is None takes its default, so it is left out."""
    try:
        return kind, plain(arguments)
    except (TypeError, ValueError) as error:
        raise PipelineError(f"{kind}: {error}") from None


def plain(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):  # arrays, tensors and scalars
        value = value.tolist()
    match value:
        case bool() | float():
            return value
        case int() if int(value) in INT64:
            return int(value)
        case str():
            return value.encode().decode()  # refuses lone surrogates
        case bytes():
            return {"hex": value.hex()}
        case os.PathLike():
            return plain(os.fsdecode(value))
        case Mapping() if all(isinstance(key, str) for key in value):
            return {plain(key): plain(item) for key, item in value.items() if item is not None}
        case Sequence():
            return [plain(item) for item in value]
    raise TypeError(f"{value!r} cannot be an argument; use numbers, strings, lists or dicts")


def dtype_name(dtype: Any) -> Any:
    """The name of a dtype given as a string, a Python type, or NumPy's or a framework's dtype."""
    if dtype is None or isinstance(dtype, str):
        return dtype
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    name = name.removeprefix("torch.")
    return {"int": "int64", "float": "float64", "string": "bytes", "bool_": "bool"}.get(name, name)


def tokenizer_path(tokenizer: Any) -> str:
    if isinstance(tokenizer, str | os.PathLike):
        return os.fsdecode(tokenizer)
    raise PipelineError(
        f"the tokenizer must be a path or a URL, not a {type(tokenizer).__name__}; pass "
        '"hf://OWNER/MODEL", or the folder that its save_pretrained wrote'
    )


def whole(name: str, value: Any, least: int = 0) -> int:
    """Check an argument that counts something."""
    try:
        if least <= (number := operator.index(value)) < 2**64:
            return number
    except TypeError:
        pass
    raise PipelineError(f"{name} must be a whole number from {least} up, not {value!r}")
