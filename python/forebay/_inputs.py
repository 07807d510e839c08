"""The arguments of `mix`, `concat` and `balance`, as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from forebay._errors import PipelineError

MAX_SHOWN = 4


def spell_inputs(inputs: Sequence[tuple[str | None, object]]) -> str:
    """The inputs of a `mix` or a `concat`, for a `repr`."""
    shown = [
        f"{own!r}" if name is None else f"{name!r}: {own!r}" for name, own in inputs[:MAX_SHOWN]
    ]
    if len(inputs) > MAX_SHOWN:
        shown.append(f"and {len(inputs) - MAX_SHOWN} more")
    text = ", ".join(shown)
    return f"[{text}]" if inputs[0][0] is None else f"{{{text}}}"


def weights_by_text(weights: Mapping[Any, float] | None) -> dict[str, float] | None:
    """The weights of `balance`, with each value spelled as measuring spells it."""
    if weights is None:
        return None
    if not isinstance(weights, Mapping):
        raise PipelineError("balance: weights must be a dict from each value to its weight")
    return {_text(value): weight for value, weight in weights.items()}


def _text(value: Any) -> str:
    import numpy as np

    match value:
        case bool() | np.bool_():
            return str(value).lower()
        case float() | np.floating():
            return np.format_float_positional(value + 0, trim="-")
        case bytes():
            return value.decode(errors="backslashreplace")
    return str(value)
