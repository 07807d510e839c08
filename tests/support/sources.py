"""Writes the same records in every format, with no help from Forebay."""

import gzip
import io
import json
import math
import struct
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import forebay as fb
from support import data


def joined_gzip(plain):
    """Two streams, as `cat a.gz b.gz` leaves them."""
    half = len(plain) // 2
    return gzip.compress(plain[:half], 1) + gzip.compress(plain[half:], 1)


COMPRESSORS = {
    "gzip": lambda plain: gzip.compress(plain, 1),
    "joined-gzip": joined_gzip,
    "zlib": lambda plain: zlib.compress(plain, 1),
    "zstd": lambda plain: pa.compress(plain, "zstd", asbytes=True),
}


def saved(save, *arguments, **options):
    """The bytes that `save(file, ...)` writes."""
    out = io.BytesIO()
    save(out, *arguments, **options)
    return out.getvalue()


def tar(members, format=tarfile.PAX_FORMAT):
    """An archive of (name, content) pairs. None stands for a folder."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content or b"")
            info.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(content or b""))
    return out.getvalue()


def parquet(columns, **options):
    return saved(lambda out: pq.write_table(pa.table(columns), out, **options))


def arrow(columns, new=pa.ipc.new_file, rows=None, **options):
    """An IPC file, or with `new=pa.ipc.new_stream` a stream, in record batches of `rows`."""
    table, out = pa.table(columns), io.BytesIO()
    with new(out, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return out.getvalue()


MEGATRON_DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"]


def megatron(documents, dtype="uint16"):
    """The files of a pair by their extensions. A document is a list of sequences of tokens."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    boundaries = np.cumsum([0, *map(len, documents)])
    code = MEGATRON_DTYPES.index(dtype) + 1
    index = [
        struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(sequences), len(boundaries)),
        np.array([len(sequence) for sequence in sequences], "<i4").tobytes(),
        np.cumsum([0, *(sequence.nbytes for sequence in sequences)])[:-1].tobytes(),
        boundaries.tobytes(),
    ]
    return {"idx": b"".join(index), "bin": b"".join(map(np.ndarray.tobytes, sequences))}


def text_of(number, size):
    return (f"<{number:06}>" * size)[:size]


def _tfrecord(ids, texts):
    rows = zip(ids, texts, strict=True)
    return b"".join(data.framed(data.example(id=i, text=text.encode())) for i, text in rows)


def _webdataset(ids, texts):
    rows = zip(ids, texts, strict=True)
    return tar(m for i, t in rows for m in [(f"{i}.cls", b"%d" % i), (f"{i}.txt", t.encode())])


def _parquet(ids, texts):
    columns = {"id": pa.array(ids, pa.int64()), "text": pa.array(texts, pa.string())}
    return parquet(columns, row_group_size=16, use_dictionary=False)


def _arrow(**options):
    def encode(ids, texts):
        columns = {"id": pa.array(ids, pa.int64()), "text": pa.array(texts, pa.string())}
        return arrow(columns, rows=16, **options)

    return encode


def _text(_, texts):
    return "".join(text + "\n" for text in texts).encode()


# A token of 32 bits holds four characters, so that a record is as large as in the other formats.
def _tokens(_, texts):
    return "".join(texts).encode()


def _megatron(_, texts):
    return megatron([[np.frombuffer(text.encode(), "<i4")] for text in texts], "int32")


def _token_rows(paths, size=24):
    return fb.read_tokens(paths, dtype="uint32", length=size // 4)


def _csv(ids, texts):
    return "".join(["id,text\n", *map("{},{}\n".format, ids, texts)]).encode()


def _jsonl(ids, texts):
    rows = zip(ids, texts, strict=True)
    return "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in rows).encode()


def _npy(_, texts):
    return saved(np.save, np.array(texts, "S"))


def _npz(save):
    return lambda ids, texts: saved(save, id=np.array(ids, "int64"), text=np.array(texts, "S"))


def _examples(paths):
    return fb.read_tfrecord(paths).parse_example({"id": data.INT, "text": data.BYTES})


class Source(NamedTuple):
    """`read` takes a folder, and its `field` holds each record's text."""

    extension: str
    encode: Callable | None  # None if each record is a file; it may give a dict by extension
    read: Callable
    field: str = "text"
    needs_size: bool = False  # whether `read` takes the `size` that the records were written with

    def write(self, folder: Path, counts, size=24):
        """Writes shards of `counts` records, numbered from 0. Returns their paths."""
        folder.mkdir(parents=True, exist_ok=True)
        first, files = 0, {}
        for shard, count in enumerate(counts):
            ids = list(range(first, first := first + count))
            texts = [text_of(i, size) for i in ids]
            if self.encode:
                shards = {shard: self.encode(ids, texts)}
            else:
                shards = dict(zip(ids, map(str.encode, texts), strict=True))
            for number, content in shards.items():
                parts = content if isinstance(content, dict) else {self.extension: content}
                files |= {f"{number:05}.{extension}": part for extension, part in parts.items()}
        paths = [folder / name for name in files]
        for path, content in zip(paths, files.values(), strict=True):
            path.write_bytes(content)
        return paths

    def texts(self, batches):
        columns = (batch[self.field] for batch in batches)
        if self.field == "tokens":
            columns = (rows.to_list() if isinstance(rows, fb.Ragged) else rows for rows in columns)
            return [np.array(row, "<i4").tobytes().decode() for rows in columns for row in rows]
        values = (value for column in columns for value in column)
        return [value if isinstance(value, str) else value.decode() for value in values]

    def ids(self, batches):
        return [int(text[1:7]) for text in self.texts(batches)]

    def compressed(self, how):
        # The name stays, since compression is recognised by content.
        return self._replace(encode=lambda *rows: COMPRESSORS[how](self.encode(*rows)))


SOURCES = {
    "tfrecord": Source("tfrecord", _tfrecord, _examples),
    "webdataset": Source("tar", _webdataset, fb.read_webdataset, "txt"),
    "parquet": Source("parquet", _parquet, fb.read_parquet),
    "csv": Source("csv", _csv, fb.read_csv),
    "jsonl": Source("jsonl", _jsonl, fb.read_jsonl),
    "npy": Source("npy", _npy, fb.read_numpy, "data"),
    "npz": Source("npz", _npz(np.savez), fb.read_numpy),
    "npz-deflated": Source("npz", _npz(np.savez_compressed), fb.read_numpy),
    "text": Source("txt", _text, fb.read_text),
    "arrow": Source("arrow", _arrow(), fb.read_arrow),
    "arrow-stream": Source(
        "arrow", _arrow(new=pa.ipc.new_stream, compression="lz4"), fb.read_arrow
    ),
    "tokens": Source("bin", _tokens, _token_rows, "tokens", needs_size=True),
    "megatron": Source("bin", _megatron, fb.read_tokens, "tokens"),
    "files": Source("bin", None, fb.read_files, "data"),
    "image-folder": Source("jpg", None, fb.read_image_folder, "image"),
}
SOURCES |= {
    f"{name}-{how}": SOURCES[name].compressed(how)
    for name, how in [
        *(("tfrecord", how) for how in COMPRESSORS),
        ("webdataset", "gzip"),
        ("csv", "gzip"),
        ("jsonl", "zstd"),
        ("npy", "gzip"),
        ("text", "zstd"),
    ]
}


def read_columns(pipeline, **options):
    """Every field as one plain list."""
    columns = {}
    with fb.Loader(pipeline.batch(4096), **options) as loader:
        for batch in loader:
            for name, values in batch.items():
                if isinstance(values, fb.Ragged):
                    values = values.to_list()
                rows = values.tolist() if isinstance(values, np.ndarray) else values
                columns.setdefault(name, []).extend(rows)
    return columns


def comparable(value):
    """`value` with None for NaN, so that missing values equal each other."""
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def shared(pattern):
    """The sample files that match, which are none without FOREBAY_TEST_DATA."""
    root = data.sample_data()
    found = sorted((root / "formats").glob(pattern)) if root else []
    assert found or not root, f"no sample matches {pattern}"
    return found
