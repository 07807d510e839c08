"""Forebay keeps accelerators fed: build a `Pipeline` from a source, and read it with a `Loader`."""

import typing as _typing

from forebay import _foreign, hf
from forebay._batch import Batch, Ragged
from forebay._errors import (
    AccessError,
    CancelledError,
    DataError,
    ForebayError,
    PipelineError,
    StateError,
    UnavailableError,
)
from forebay._features import FeatureList, FixedLen, VarLen
from forebay._loader import Loader
from forebay._native import __version__
from forebay._pipeline import Pipeline
from forebay._sources import (
    concat,
    from_arrays,
    from_dataset,
    load,
    mix,
    read_arrow,
    read_csv,
    read_files,
    read_image_folder,
    read_jsonl,
    read_numpy,
    read_packed,
    read_parquet,
    read_text,
    read_tfrecord,
    read_tokens,
    read_webdataset,
)

__all__ = [
    "AccessError",
    "Batch",
    "CancelledError",
    "DataError",
    "FeatureList",
    "FixedLen",
    "ForebayError",
    "Loader",
    "Pipeline",
    "PipelineError",
    "Ragged",
    "StateError",
    "UnavailableError",
    "VarLen",
    "__version__",
    "concat",
    "from_arrays",
    "from_dataset",
    "hf",
    "load",
    "mix",
    "read_arrow",
    "read_csv",
    "read_files",
    "read_image_folder",
    "read_jsonl",
    "read_numpy",
    "read_packed",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _foreign.module_attribute
