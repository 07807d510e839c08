"""The data of compose.py, written with no help from Forebay.

tfrecord/, jsonl/, zstd/, parquet/   the same rows in 12 shards: `id`, a uniform `score`, a
                                     `flag` that is 1 in a tenth, a `label` from 1,000 classes
                                     of unequal size, and four more floats
inputs/                              those rows again, in 1,000 TFRecord files
documents/                           a tenth as many: `id`, and `tokens` of log-normal length
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from loaders import CORES

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.data import example, write_tfrecord

SHARDS, INPUTS, CLASSES = 12, 1000, 1000
FIELDS = dict.fromkeys(["id", "flag", "label"], "int64")
FIELDS |= dict.fromkeys(["score", "x0", "x1", "x2", "x3"], "float32")
MEDIAN_TOKENS, SIGMA = 128, 0.8


def columns(shard: int, records: int) -> dict[str, np.ndarray]:
    """The rows of one shard, when all shards together have `records`."""
    ids = np.arange(shard * records // SHARDS, (shard + 1) * records // SHARDS)
    rng = np.random.default_rng(shard)
    flags = (rng.random(len(ids)) < 0.1).astype(np.int64)
    labels = (rng.random(len(ids)) ** 2 * CLASSES).astype(np.int64)
    floats = [name for name, dtype in FIELDS.items() if dtype == "float32"]
    # With few digits, so that JSON spells them briefly.
    numbers = {name: rng.integers(0, 10_000, len(ids)) / 10_000 for name in floats}
    return {"id": ids, "flag": flags, "label": labels} | numbers


def write_shard(folder: Path, records: int, shard: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table, name = pa.table(columns(shard, records)), f"{shard:02}"
    pq.write_table(table, folder / f"parquet/{name}.parquet", row_group_size=32_768)

    rows = table.to_pylist()
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    (folder / f"jsonl/{name}.jsonl").write_bytes(lines)
    (folder / f"zstd/{name}.jsonl.zst").write_bytes(pa.compress(lines, "zstd", asbytes=True))

    examples = [example(**row) for row in rows]
    write_tfrecord(folder / f"tfrecord/{name}.tfrecord", examples)
    inputs = range(shard, INPUTS, SHARDS)
    for first, number in enumerate(inputs):
        write_tfrecord(folder / f"inputs/{number:04}.tfrecord", examples[first :: len(inputs)])

    rng = np.random.default_rng([shard, 1])
    lengths = np.ceil(rng.lognormal(np.log(MEDIAN_TOKENS), SIGMA, len(rows) // 10)).astype(int)
    # No token is 0, which stands for padding.
    tokens = (rng.integers(1, 50_000, length, np.int32).tobytes() for length in lengths)
    documents = (example(id=row["id"], tokens=own) for own, row in zip(tokens, rows, strict=False))
    write_tfrecord(folder / f"documents/{name}.tfrecord", documents)


def write_all(folder: Path, records: int) -> None:
    for kind in ("parquet", "jsonl", "zstd"):
        (folder / kind).mkdir()
    with ProcessPoolExecutor(CORES) as pool:
        list(pool.map(partial(write_shard, folder, records), range(SHARDS)))
