"""How `parse_example` reads a feature."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forebay._errors import PipelineError
from forebay._plain import dtype_name


class FixedLen(NamedTuple):
    """A feature with this shape in every record. `default` stands in where it is missing.

    `dtype` is "bytes", "int64" or "float32".
    """

    shape: Sequence[int]
    dtype: str
    default: Any = None


class VarLen(NamedTuple):
    """A feature of any length, which becomes a `Ragged` field."""

    dtype: str


class FeatureList(NamedTuple):
    """A `SequenceExample`'s feature list: a `Ragged` field with an item of `shape` per step."""

    dtype: str
    shape: Sequence[int] = ()


Feature = FixedLen | VarLen | FeatureList


def describe(features: Mapping[str, Feature] | None) -> dict[str, Any] | None:
    """The features as a pipeline file lists them."""
    if features is None:
        return None
    if not isinstance(features, Mapping):
        raise PipelineError("parse_example: features must be a dict of FixedLen and VarLen")
    return {name: _describe(name, feature) for name, feature in features.items()}


def _describe(name: str, feature: object) -> dict[str, Any]:
    match feature:
        case FixedLen(shape, dtype, default):
            shape = [shape] if isinstance(shape, int) else shape
            return {"dtype": dtype_name(dtype), "shape": shape, "default": default}
        case VarLen(dtype):
            return {"dtype": dtype_name(dtype), "ragged": True}
        case FeatureList(dtype, shape):
            shape = [shape] if isinstance(shape, int) else shape
            return {"dtype": dtype_name(dtype), "shape": shape, "sequence": True}
    raise PipelineError(
        f"parse_example: feature {name!r} is {feature!r}; "
        "use forebay.FixedLen, forebay.VarLen or forebay.FeatureList"
    )
