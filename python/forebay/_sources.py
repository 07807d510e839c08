"""Where pipelines begin.

`paths` is a path or URL, a folder, a glob, a brace range such as `{000..127}`, or a list of these.
Matches are sorted by name, and a list keeps its order.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forebay import _native
from forebay._dataset import LazyDataset, is_factory, why_unusable
from forebay._errors import PipelineError
from forebay._functions import bind
from forebay._pipeline import Pipeline
from forebay._plain import Call, call, dtype_name, whole

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Columns = Sequence[str] | Mapping[str, Any] | None


def read_tfrecord(paths: Paths) -> Pipeline:
    """Read TFRecord shards, verifying their checksums. Each record is the bytes field `record`."""
    return _read("read_tfrecord", paths)


def read_image_folder(root: Path, *, classes: Sequence[str] | None = None) -> Pipeline:
    """Read `image` (bytes) and `path`, and `label` by sorted subfolder name if there are any.

    With `classes`, a label is the subfolder's position in that list, whichever of them are there.
    """
    return _read("read_image_folder", root, classes=classes)


def read_packed(folder: Paths) -> Pipeline:
    """Read what `forebay pack` wrote to a folder, with the fields' own types and shapes."""
    return _read("read_packed", folder)


def read_files(paths: Paths) -> Pipeline:
    """Read each file as one record, with the fields `data` (bytes) and `path`."""
    return _read("read_files", paths)


def read_webdataset(paths: Paths) -> Pipeline:
    """Read WebDataset tar shards: `__key__`, and a field for each extension."""
    return _read("read_webdataset", paths)


def read_parquet(
    paths: Paths, columns: Columns = None, *, partitioning: str | None = None
) -> Pipeline:
    """Read Parquet files. A struct's members are fields such as `image.bytes`.

    `columns={"messages": "json"}` reads a nested column whole, as JSON text. With
    `partitioning="hive"`, folders such as `year=2024` give fields too.
    """
    return _read("read_parquet", paths, columns=_columns(columns), partitioning=partitioning)


def read_csv(
    paths: Paths,
    columns: Columns = None,
    *,
    separator: str | None = None,
    header: bool | None = None,
    quotes: bool | None = None,
    encoding: str | None = None,
) -> Pipeline:
    """Read CSV files. `columns` lists names, or maps them to dtypes instead of inferring those.

    The separator and the header row are found unless given. With `quotes=False`, double quotes are
    plain text. `encoding`, such as "cp1252", is for text that is not UTF-8 or UTF-16.
    """
    dialect = {"separator": separator, "header": header, "quotes": quotes, "encoding": encoding}
    return _read("read_csv", paths, columns=_columns(columns), **dialect)


def read_jsonl(paths: Paths, columns: Columns = None, *, encoding: str | None = None) -> Pipeline:
    """Read JSON Lines, or JSON arrays of objects. The arguments are as for `read_csv`."""
    return _read("read_jsonl", paths, columns=_columns(columns), encoding=encoding)


def read_numpy(paths: Paths, columns: Sequence[str] | None = None) -> Pipeline:
    """Read a record per row: the field `data` from .npy files, and each array of .npz files."""
    return _read("read_numpy", paths, columns=_columns(columns))


def read_text(paths: Paths, *, encoding: str | None = None) -> Pipeline:
    """Read a record for each line, blank ones too. The field `text` has no line end."""
    return _read("read_text", paths, encoding=encoding)


def read_arrow(paths: Paths, columns: Columns = None) -> Pipeline:
    """Read Arrow IPC files and streams, or `save_to_disk` folders. Fields are as for Parquet."""
    return _read("read_arrow", paths, columns=_columns(columns))


def read_tokens(paths: Paths, *, dtype: Any = None, length: int | None = None) -> Pipeline:
    """Read int32 `tokens` from Megatron's .bin and .idx files, or from flat files.

    A record is one of Megatron's documents, or with `length` a whole row of that many tokens. Flat
    files need `length`, and `dtype` unless they have llm.c's or NumPy's header.
    """
    length = None if length is None else whole("read_tokens: length", length, 1)
    return _read("read_tokens", paths, dtype=dtype_name(dtype), length=length)


def from_arrays(arrays: Mapping[str, Any]) -> Pipeline:
    """A record for each row of these arrays, which are copied once. It always runs embedded."""
    from forebay._arrays import pack

    return Pipeline(("from_arrays", {}), [], [], pack(arrays))


def from_dataset(
    dataset: Any,
    *,
    fields: Sequence[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Pipeline:
    """A record for each index of a map-style data set: any object with `__len__` and `__getitem__`.

    `dataset` may also be a factory that makes one from `kwargs`: a function, a class or
    "module:factory". A service needs a factory, from a module that its workers' `--allow-python`
    names. `fields` names the parts of a tuple, which are otherwise "0", "1" and so on.
    """
    if isinstance(dataset, str) or is_factory(dataset):
        dataset, named = bind("from_dataset", dataset, kwargs)
    elif problem := why_unusable(dataset):
        raise PipelineError(f"from_dataset: this is {problem}")
    elif kwargs:
        raise PipelineError("from_dataset: kwargs are for a factory, and this data set is made")
    else:
        named = {"fn": f"{type(dataset).__module__}.{type(dataset).__qualname__}", "local": True}
    arguments = {"factory": named["fn"], "fields": [fields] if isinstance(fields, str) else fields}
    source = call("from_dataset", arguments | {key: named.get(key) for key in ("kwargs", "local")})
    return Pipeline(source, [], [], dataset=_lazy_dataset(source, dataset))


def load(path: Path) -> Pipeline:
    """Read a pipeline file, as `Pipeline.save` writes it, from a path or from any store."""
    return _from_parts(*_native.load(path))


def concat(pipelines: Iterable[Pipeline]) -> Pipeline:
    """The records of each pipeline in turn. A `shuffle` after it mixes them."""
    if isinstance(pipelines, Pipeline | Mapping) or not isinstance(pipelines, Iterable):
        raise PipelineError("concat: pass a list of pipelines, as in concat([first, second])")
    return _combine(("concat", {}), [(None, pipeline) for pipeline in pipelines])


def mix(
    inputs: Mapping[str, Pipeline],
    weights: Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]],
    *,
    length: int | None = None,
    source: str | None = None,
) -> Pipeline:
    """Draw records from `inputs` in proportion to `weights`. Both are dicts by name.

    `weights` may be a schedule, `[(position, weights), ...]`, whose positions count records from
    the start of training. An epoch is `length` records, by default the most that repeat no input.
    Each input goes on across epochs where it stopped. `source` names an int64 field to add, with
    the place of each record's input.
    """
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise PipelineError("mix: pass the inputs by name, as in mix({'a': a, 'b': b}, weights)")
    arguments = {"weights": weights, "length": length, "source": source}
    return _combine(call("mix", arguments), list(inputs.items()))


def _combine(source: Call, inputs: list[tuple[str | None, Pipeline]]) -> Pipeline:
    for _, given in inputs:
        if not isinstance(given, Pipeline):
            raise PipelineError(f"{source[0]}: an input is {type(given).__name__}, not a pipeline")
    return Pipeline(source, [], [], inputs=inputs)


def _from_parts(source: Call, paths: list[str], stages: list[Call], inputs: list[Any]) -> Pipeline:
    pipelines = [(name, _from_parts(*parts)) for name, parts in inputs]
    dataset = _lazy_dataset(source, None) if source[0] == "from_dataset" else None
    return Pipeline(source, paths, stages, inputs=pipelines, dataset=dataset)


def _lazy_dataset(source: Call, given: Any) -> LazyDataset:
    _, arguments = source
    return LazyDataset(arguments["factory"], arguments.get("kwargs", {}), given)


def _read(kind: str, paths: Paths, **arguments: Any) -> Pipeline:
    try:
        # A pipeline is refused as one path, rather than read as a list of them.
        one = isinstance(paths, str | bytes | os.PathLike | Pipeline)
        names = [os.fsdecode(path) for path in ([paths] if one else paths)]  # type: ignore
    except TypeError:
        raise PipelineError(f"{kind}: {paths!r} is not a path or a list of paths") from None
    return Pipeline(call(kind, arguments), call(kind, {"paths": names})[1]["paths"], [])


def _columns(columns: Columns) -> Any:
    if isinstance(columns, Mapping):
        return {name: dtype_name(dtype) or "auto" for name, dtype in columns.items()}
    return [columns] if isinstance(columns, str) else columns
