"""Compressed shards and row groups that are large beside a small memory budget."""

import gzip
import os
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

TEXT = np.random.default_rng(0).integers(97, 101, 1 << 16, np.uint8).tobytes().decode()


def text_of(number, size):
    start = number * 7919 % (len(TEXT) - size)
    return TEXT[start : start + size]


def write_jsonl(path, ids, size):
    """Lines of an `id` and a `text` of `size` letters, compressed as the name says."""
    lines = "".join(f'{{"id":{n},"text":"{text_of(n, size)}"}}\n' for n in ids).encode()
    if path.suffix == ".zst":
        lines = pa.compress(lines, "zstd", asbytes=True)
    elif path.suffix == ".gz":
        lines = gzip.compress(lines, 1)
    path.write_bytes(lines)


def write_shards(folder, counts, size, extension="jsonl.zst"):
    """A shard for each count, with ids that count up from 0."""
    folder.mkdir(exist_ok=True)
    starts = np.cumsum([0, *counts])
    for shard, (start, end) in enumerate(pairwise(starts)):
        write_jsonl(folder / f"{shard:02}.{extension}", range(start, end), size)
    return folder


def write_row_groups(path, counts, size):
    """The same records as Parquet, with a row group for each count."""
    schema = pa.schema({"id": pa.int64(), "text": pa.string()})
    start = 0
    with pq.ParquetWriter(path, schema, use_dictionary=False, write_batch_size=64) as writer:
        for count in counts:
            ids = range(start, start := start + count)
            table = pa.table({"id": ids, "text": [text_of(n, size) for n in ids]}, schema)
            writer.write_table(table, row_group_size=count)
    return path


def checked_ids(batches, size):
    """The ids of some batches, having checked that each came with its own text."""
    ids = []
    for batch in batches:
        own = batch["id"].tolist()
        assert list(batch["text"]) == [text_of(number, size) for number in own]
        ids += own
    return ids


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def open_files_in(folder, pid):
    """The links in /proc to the files that a process has open under `folder`, named or not."""
    links = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{name}"
        try:
            if os.readlink(link).startswith(str(folder)):
                links.append(link)
        except FileNotFoundError:
            continue
    return links
