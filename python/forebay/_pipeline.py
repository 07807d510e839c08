"""A source and its stages."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from forebay import _native
from forebay._batch import Batch
from forebay._code import code_digest
from forebay._dataset import LazyDataset
from forebay._errors import PipelineError
from forebay._features import Feature, describe
from forebay._foreign import ForeignMethods
from forebay._functions import Function, Predicate, bind
from forebay._functions import describe as describe_function
from forebay._hosted import Hosted
from forebay._image_stages import ImageStages
from forebay._inputs import spell_inputs, weights_by_text
from forebay._leaky_splits import notice_cut
from forebay._look import Look, first_epoch
from forebay._plain import Call, call, dtype_name, tokenizer_path
from forebay._schema import Schema

if TYPE_CHECKING:
    from forebay._arrays import Arrays

T = TypeVar("T")

atexit.register(_native.stop_calls)

FIELDLESS = {"shuffle", "take", "skip", "repeat", "batch", "skip_errors", "prefetch", "interleave"}
"""The stages that never look at a record's fields."""


class Pipeline(ImageStages, ForeignMethods):
    """A source and its stages, as immutable data. Get one from a source such as `read_tfrecord`.

    Each method returns a new pipeline, or raises `PipelineError` if the stage has a mistake.

    `len`, indexing, iteration and `head` show what a single rank would get in its first epoch, with
    the default seed and in this process: batches after `batch`, and otherwise records. To train,
    use a `Loader`.
    """

    __module__ = "forebay"
    __slots__ = (
        "_arrays",
        "_callables",
        "_dataset",
        "_hosted",
        "_inputs",
        "_look",
        "_native",
        "_paths",
        "_source",
        "_stages",
    )

    def __init__(
        self,
        source: Call,
        paths: list[str],
        stages: list[Call],
        arrays: Arrays | None = None,
        callables: dict[int, Function] | None = None,
        inputs: Sequence[tuple[str | None, Pipeline]] = (),
        dataset: LazyDataset | None = None,
    ) -> None:
        self._source, self._paths, self._stages, self._arrays = source, paths, stages, arrays
        self._callables, self._inputs = callables or {}, tuple(inputs)
        self._dataset = dataset
        self._hosted = Hosted(_present(self._all_callables()), _present(self._all_datasets()))
        self._native: _native.Pipeline = _native.Pipeline(
            source,
            paths,
            stages,
            arrays.native if arrays else None,
            [(name, pipeline._native) for name, pipeline in inputs],
            self._hosted,
        )
        self._look = Look(self._native)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self._source, self._paths, self._stages, self._arrays, self._callables
        return Pipeline, (*parts, self._inputs, self._dataset)

    def __eq__(self, other: object) -> bool:
        # As text, so that a NaN among the arguments equals itself.
        return isinstance(other, Pipeline) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return ".".join(self._spell_calls())

    def _repr_html_(self) -> str:
        return self._look.html(self._spell_calls())

    def _spell_calls(self) -> list[str]:
        def show(kind: str, arguments: Mapping[str, Any], *first: str) -> str:
            named = (f"{name}={value!r}" for name, value in arguments.items())
            return f"{kind}({', '.join([*first, *named])})"

        if self._dataset:
            kind, arguments = self._source
            others = {name: own for name, own in arguments.items() if name in ("fields", "kwargs")}
            source = show(kind, others, repr(arguments["factory"]))
            return [source, *(show(*stage) for stage in self._stages)]
        if self._arrays:
            data = ", ".join(f"{c.name}: {c.dtype}{list(c.shape)}" for c in self._arrays.columns)
        elif self._inputs:
            data = spell_inputs(self._inputs)
        elif len(self._paths) > 2:
            data = f"[{self._paths[0]!r}, and {len(self._paths) - 1} more]"
        else:
            data = repr(self._paths)
        return [show(*self._source, data), *(show(*stage) for stage in self._stages)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the pipeline as a TOML file, which `forebay.load` and the commands read."""
        self._native.save(path)

    def explain(self) -> str:
        """The optimised plan as text. This indexes and measures the data, unless that was done."""
        return self._native.explain()

    # A look

    def __len__(self) -> int:
        return self._look.length()

    def __getitem__(self, index: int) -> Batch:
        return self._look.item(index)

    def __iter__(self) -> Iterator[Batch]:
        return first_epoch(self)

    def __bool__(self) -> bool:
        return True  # or `if pipeline:` would open the data, and fail if it is endless

    def __contains__(self, item: object) -> NoReturn:  # or `in` would read a whole epoch
        raise TypeError("a pipeline cannot be searched; for a field, use `name in pipeline.schema`")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """One object to NumPy, which would otherwise read every pipeline in a list of them."""
        import numpy as np

        holder = np.empty((), object)
        holder[()] = self
        return holder

    def head(self, n: int = 5) -> list[Batch]:
        """The first `n` records or batches. A notebook shows them as a table with thumbnails."""
        return self._look.head(n)

    @property
    def schema(self) -> Schema:
        """Each field's `dtype` and `shape` in one record. After a `map`, those of the first."""
        return self._look.schema()

    def describe(self) -> dict[str, dict[str, Any]]:
        """Read an epoch for each field's `count` and `nulls`, and `min`, `max`, `mean` and `std`.

        Each element of an array or a list is a value. Missing values and NaN count only as `nulls`,
        and padding not at all. `std` divides by `count`, as NumPy's does.
        """
        return self._look.describe()

    # Order

    def shuffle(
        self,
        buffer_size: int | None = None,
        *,
        block_size: int | None = None,
        interleave: int | None = None,
    ) -> Pipeline:
        """Put the records in a new order each epoch.

        Blocks of `block_size` neighbouring records are drawn from the whole data set, and mixed
        `buffer_size` records at a time. The defaults follow from the data's size.

        A compressed shard or a Parquet row group is one block, however large. With `interleave`,
        about that many of them at a time are cut into small blocks and mixed.
        """
        return self._add(
            "shuffle", buffer_size=buffer_size, block_size=block_size, interleave=interleave
        )

    def take(self, n: int) -> Pipeline:
        """Keep the first `n` records: a fixed subset before `shuffle`, and steps after `batch`."""
        notice_cut(self, "take")
        return self._add("take", n=n)

    def skip(self, n: int) -> Pipeline:
        """Leave out the first `n` records, or steps after `batch`."""
        notice_cut(self, "skip")
        return self._add("skip", n=n)

    def repeat(self, count: int | None = None) -> Pipeline:
        """Repeat `count` times or without end, shuffled and augmented afresh each time."""
        return self._add("repeat", count=count)

    def batch(
        self,
        size: int,
        *,
        drop_remainder: bool = False,
        pad: Mapping[str, Any] | None = None,
        mask: str | None = None,
    ) -> Pipeline:
        """Group `size` records for each rank.

        `drop_remainder` keeps whole steps only. `pad` maps ragged fields to the value that fills
        them out to their longest row. `mask` fills short batches to full size, and names a
        boolean field that is true for real records.
        """
        drop = drop_remainder or None
        return self._add("batch", size=size, drop_remainder=drop, pad=pad, mask=mask)

    # Choosing records

    def filter(
        self,
        condition: str | Predicate,
        *,
        kwargs: Mapping[str, Any] | None = None,
        version: str | int | None = None,
    ) -> Pipeline:
        """Keep the records that meet SQL text such as "score >= 3 AND lang IN ('en', 'de')".

        `condition` may also be a Python predicate, which gets a record and `kwargs` as `map` does.
        The records are measured once, and the result is kept for later runs. Where it depends on
        Python or on `load_file`, it is kept only with a `version` that names that code and data.
        """
        if not isinstance(condition, str) and not callable(condition):
            raise PipelineError(f"filter: pass SQL text or a callable, not {condition!r}")
        predicate, named = bind("filter", condition, kwargs)
        arguments = {"condition": named.pop("fn"), "version": version} | named
        if version is not None:
            functions = [fn for fn in (*self._all_callables(), predicate) if fn is not None]
            unnamed = [fn for fn in functions if describe_function(fn)["local"]]
            arguments["code"] = code_digest(unnamed) if unnamed else None
        return self._with_stage(call("filter", arguments), predicate)

    def random_split(
        self, fractions: Sequence[float], *, seed: int = 0, by: str | None = None
    ) -> list[Pipeline]:
        """Disjoint random parts that cover the records, the same under every loader seed and epoch.

        `fractions` add up to 1, or are counts that add up to all records. Sizes are exact, as in
        PyTorch, unless records with one value of the field `by` have to stay together.
        """
        first = self._add("random_split", fractions=fractions, part=0, seed=seed, by=by)
        kind, arguments = first._stages[-1]
        parts = range(len(arguments["fractions"]))
        return [self._with_stage((kind, arguments | {"part": part})) for part in parts]

    def balance(self, field: str, weights: Mapping[Any, float] | None = None) -> Pipeline:
        """Give each value of `field` an equal share of the epoch, or its share of `weights`.

        The epoch keeps its length, so rare values repeat, and common ones take several epochs.
        """
        return self._add("balance", field=field, weights=weights_by_text(weights))

    def bucket(self, field: str, size: int = 256) -> Pipeline:
        """After `shuffle`, fill each run of `size` positions with records of similar length.

        A field that holds one number counts by its value. With `size` a multiple of the batches
        of all ranks together, they all get similar lengths at a step.
        """
        return self._add("bucket", field=field, size=size)

    def sliding_window(self, size: int, *, stride: int = 1, by: str | None = None) -> Pipeline:
        """Give each field a first dimension of `size` consecutive records.

        Windows begin `stride` records apart, and stay within one shard and one value of `by`.
        """
        return self._add("sliding_window", size=size, stride=stride, by=by)

    # Text

    def tokenize(
        self,
        field: str,
        tokenizer: str | os.PathLike[str],
        *,
        into: str = "tokens",
        eos: int | str | None = None,
        add_special_tokens: bool = True,
        max_length: int | None = None,
    ) -> Pipeline:
        """Replace the text in `field` with ragged int32 ids, as transformers gives them.

        `tokenizer` is a `tokenizer.json` or its folder: local, in a store, or "hf://OWNER/MODEL".
        `eos` is an id or a token to append. It counts towards `max_length`.
        """
        return self._add(
            "tokenize",
            field=field,
            tokenizer=tokenizer_path(tokenizer),
            into=into,
            eos=eos,
            add_special_tokens=add_special_tokens,
            max_length=max_length,
        )

    def tokenize_chat(
        self,
        field: str,
        tokenizer: str | os.PathLike[str],
        *,
        template: str | None = None,
        max_length: int | None = None,
    ) -> Pipeline:
        """Replace the messages in `field` with `tokens`, and a `loss_mask` of the assistant's.

        `template` is Jinja text, or by default the tokenizer's own. It gets any field `tools`.
        """
        path = tokenizer_path(tokenizer)
        return self._add(
            "tokenize_chat", field=field, tokenizer=path, template=template, max_length=max_length
        )

    def pack_sequences(
        self, field: str, length: int, *, mode: str = "concat", pad: int = 0
    ) -> Pipeline:
        """Join the documents in `field` into rows of `length`, losing and repeating no token.

        Rows get `segment_ids`, from 1 and 0 for padding, and `positions` within each segment.
        "concat" cuts a document wherever a row ends, and "best_fit" only if it is longer than a
        row. Lists as long as `field` are packed with it, and other fields are dropped.
        """
        return self._add("pack_sequences", field=field, length=length, mode=mode, pad=pad)

    def causal_lm(self, field: str = "tokens", *, shift: bool = False) -> Pipeline:
        """Replace `field` with int64 `input_ids`, `labels` and `position_ids`, for transformers.

        Labels are -100 on padding, outside `loss_mask` and on a segment's first token. With
        `shift`, each is the next token's. Rows that are not packed get `attention_mask`, and
        `batch` pads them.
        """
        return self._add("causal_lm", field=field, shift=shift)

    # Fields

    def with_index(self, name: str = "index") -> Pipeline:
        """Add each record's number in source order, as int64."""
        return self._add("with_index", name=name)

    def select(self, *fields: str) -> Pipeline:
        """Keep only these fields. The others are not even parsed."""
        return self._add("select", fields=fields)

    def rename(self, names: Mapping[str, str]) -> Pipeline:
        """Rename fields, from each old name to its new one."""
        return self._add("rename", names=names)

    def copy(self, field: str, into: str) -> Pipeline:
        """Add a field with the values of `field`, such as a second view of a decoded image."""
        return self._add("copy", field=field, into=into)

    def stack(self, fields: Sequence[str], into: str) -> Pipeline:
        """Replace numeric fields with one that holds them side by side."""
        return self._add("stack", fields=fields, into=into)

    def coalesce(self, fields: Sequence[str], into: str) -> Pipeline:
        """Replace fields with one that has, in each record, the first of them that is present."""
        return self._add("coalesce", fields=fields, into=into)

    def fill_null(self, values: Mapping[str, Any]) -> Pipeline:
        """Replace missing values and NaN. `values` maps each field to its replacement."""
        return self._add("fill_null", values=values)

    def skip_errors(self, limit: int = 100, *, truncated: bool = False) -> Pipeline:
        """Leave out up to `limit` bad records per rank and epoch, listed in `loader.errors`.

        With `truncated`, a cut shard gives its readable start instead of an error.
        """
        return self._add("skip_errors", limit=limit, truncated=truncated or None)

    # Python and caching

    def map(
        self,
        fn: Function | str,
        *,
        kwargs: Mapping[str, Any] | None = None,
        seed_globals: bool = True,
    ) -> Pipeline:
        """Call `fn`, from dict to dict, on each record, or after `batch` on each batch.

        `fn` is a callable or "module:function". Workers import it, so for a service it must be at
        the top level of a module that their `--allow-python` names. `kwargs` are further arguments
        of plain data, which a `functools.partial` may give too. If it has a parameter `rng`, it
        gets a seeded NumPy generator.

        `random`, `numpy.random` and albumentations are seeded for each call, and so is PyTorch on
        workers and with `Loader(processes=...)`. In the trainer's own process that makes calls take
        turns; `seed_globals=False` leaves the generators alone.
        """
        if not (isinstance(fn, str) or callable(fn)):
            raise PipelineError(f'map: fn must be a callable or "module:function", not {fn!r}')
        function, named = bind("map", fn, kwargs)
        stage = call("map", named | {"seed_globals": None if seed_globals else False})
        return self._with_stage(stage, function)

    def load_file(
        self,
        field: str,
        *,
        root: str | os.PathLike[str] | None = None,
        into: str | None = None,
        replace: Mapping[str, str] | None = None,
    ) -> Pipeline:
        """Read the file or URL that `field` names, as bytes that replace it or go `into` another.

        Relative paths begin at the folder or URL `root`, or else at the working folder. A missing
        file is a bad record. `replace` changes the last occurrence of each of its keys in the path,
        so that `{"/images/": "/masks/", ".jpg": ".png"}` leads from a photo to its mask.
        """
        return self._add("load_file", field=field, root=root, into=into, replace=replace)

    def cache(
        self, path: str | os.PathLike[str] | None = None, *, version: str | int | None = None
    ) -> Pipeline:
        """Keep the records as they are at this point, so that later epochs start from here.

        They are kept in memory, or with `path` in a folder or bucket that workers and later runs
        share. After a `map`, a path needs a `version`: change it whenever the function changes.
        """
        return self._add("cache", path=path, version=version)

    # Decoding

    def parse_example(self, features: Mapping[str, Feature] | None = None) -> Pipeline:
        """Replace `record` with the features of a `tf.train.Example`. None infers them."""
        return self._add("parse_example", features=describe(features))

    def decode_raw(self, field: str, dtype: Any, shape: Sequence[int]) -> Pipeline:
        """Read a bytes field as a little-endian tensor. One dimension may be -1."""
        return self._add("decode_raw", field=field, dtype=dtype_name(dtype), shape=shape)

    def decode_image(
        self,
        field: str,
        *,
        mode: str = "rgb",
        apply_exif_orientation: bool = False,
        draft: bool = False,
    ) -> Pipeline:
        """Decode an image to uint8, height by width by channels: "rgb", "gray" or "rgba".

        A list of image files becomes a clip: frames by height by width by channels.
        "unchanged" keeps palette indices, 16-bit and float values, and the file's own channels.
        With `draft`, a large JPEG may be decoded at reduced scale when a resize follows. That is
        faster, and the pixels differ slightly.
        """
        flags = {"apply_exif_orientation": apply_exif_orientation or None, "draft": draft or None}
        return self._add("decode_image", field=field, mode=mode, **flags)

    # Numbers

    def cast(self, field: str, dtype: Any, *, scale: float | None = None) -> Pipeline:
        """Convert to another type of number, multiplying by `scale` if it is given."""
        return self._add("cast", field=field, dtype=dtype_name(dtype), scale=scale)

    def normalize(
        self,
        field: str,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        dtype: Any = "float32",
    ) -> Pipeline:
        """Scale uint8 to [0, 1], then subtract each channel's `mean` and divide by its `std`."""
        return self._add("normalize", field=field, mean=mean, std=std, dtype=dtype_name(dtype))

    def channels_first(self, field: str) -> Pipeline:
        """Move the channels in front of the height and width."""
        return self._add("channels_first", field=field)

    # Ids

    def hash(self, field: str, buckets: int) -> Pipeline:
        """Replace each string or integer, also in a list, with an int64 id below `buckets`.

        The ids are those of TensorFlow's `to_hash_bucket_fast`, and an integer counts as its
        decimal digits. A missing value stays missing.
        """
        return self._add("hash", field=field, buckets=buckets)

    def lookup(
        self,
        field: str,
        vocabulary: Sequence[str] | Sequence[int] | str | os.PathLike[str],
        *,
        default: int | None = None,
    ) -> Pipeline:
        """Replace each string or integer, also in a list, with its int64 position in `vocabulary`.

        That is a list of up to 100,000 values, or the path or URL of a file with one on each line.
        Any other value gets `default`, or else makes a bad record. A missing value stays missing.
        """
        return self._add("lookup", field=field, vocabulary=vocabulary, default=default)

    # tf.data's names for what is automatic here

    def prefetch(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not needed: the loader prefetches."""
        raise PipelineError(
            "prefetch is automatic, so remove it; Loader(prefetch=...) fixes the depth"
        )

    def interleave(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not needed: shards are read in parallel."""
        raise PipelineError(
            "interleave is automatic, so remove it; pass all files to the source and add shuffle()"
        )

    def _add(self, kind: str, /, **arguments: Any) -> Pipeline:
        return self._with_stage(call(kind, arguments))

    def _with_stage(self, stage: Call, fn: Function | None = None) -> Pipeline:
        callables = self._callables | ({} if fn is None else {len(self._stages): fn})
        return self._with_stages([*self._stages, stage], callables)

    def _with_stages(self, stages: list[Call], callables: dict[int, Function]) -> Pipeline:
        parts = self._source, self._paths, stages, self._arrays, callables
        return Pipeline(*parts, self._inputs, self._dataset)

    def _unstacked(self) -> Pipeline:
        """For a `collate_fn`: batches hold records of any shapes, unless they are filled out."""
        if self._native.has_batch_stages:
            return self
        stages = list(self._stages)
        for index, (kind, arguments) in enumerate(stages):
            if kind == "batch" and not (arguments.get("pad") or arguments.get("mask")):
                stages[index] = kind, arguments | {"stack": False}
        source = self._source
        needs_fields = any(
            kind not in FIELDLESS or own.get("pad") or own.get("mask") for kind, own in stages
        )
        if self._dataset and not needs_fields:
            source = source[0], source[1] | {"whole": True}
        parts = self._paths, stages, self._arrays, self._callables, self._inputs, self._dataset
        return Pipeline(source, *parts)

    def _all_callables(self) -> Iterator[Function | None]:
        """An entry for each of its stages and then its inputs', which is how the engine counts."""
        yield from map(self._callables.get, range(len(self._stages)))
        for _, pipeline in self._inputs:
            yield from pipeline._all_callables()

    def _all_datasets(self) -> Iterator[LazyDataset | None]:
        """An entry for each stored source in it."""
        if not self._inputs:
            yield self._dataset
        for _, pipeline in self._inputs:
            yield from pipeline._all_datasets()

    def _identity(self) -> tuple[Any, ...]:
        local = (id(fn) for at, fn in self._callables.items() if "local" in self._stages[at][1])
        spelling = repr((self._source, self._paths, self._stages))
        given = self._dataset.given if self._dataset and "local" in self._source[1] else None
        return spelling, id(self._arrays), id(given), *local, *self._inputs


def _present(entries: Iterator[T | None]) -> dict[int, T]:
    return {index: entry for index, entry in enumerate(entries) if entry is not None}
