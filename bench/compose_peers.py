"""tf.data's and Grain's side of compose.py. Each stream is endless and shuffled.

tf.data reads the same TFRecords as Forebay. Grain needs random access, so it reads their Examples
from ArrayRecord files.
"""

import itertools
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from compose_data import FIELDS
from loaders import Batches, measure, shards
from shards import make

BATCH, THRESHOLD = 1024, 0.5
# A turn of Grain ends long before it has read this many of each shard.
GRAIN_SHARD_RECORDS = 20_000


def thirds(files: list[str]) -> list[list[str]]:
    return [files[first::3] for first in range(3)]


def tf_streams(data: Path, mixes: dict[str, Sequence[float]]) -> dict[str, Callable[[], Batches]]:
    import tensorflow as tf

    spec = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in FIELDS.items()}
    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}

    def records(files: list[str]) -> Any:
        names = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
        return tf.data.TFRecordDataset(names).shuffle(10_000)

    def parsed(examples: Any) -> Any:
        return examples.batch(BATCH).map(lambda own: tf.io.parse_example(own, spec), **parallel)

    def is_kept(example: Any) -> Any:
        return tf.io.parse_single_example(example, {"score": spec["score"]})["score"] < THRESHOLD

    def kept_rows(batch: Any) -> Any:
        rows = tf.where(batch["score"] < THRESHOLD)[:, 0]
        return {name: tf.gather(values, rows) for name, values in batch.items()}

    files = shards(data / "tfrecord")
    parts = [records(own) for own in thirds(files)]
    datasets = {
        "whole": parsed(records(files)),
        "filter": parsed(records(files).filter(is_kept)),
        "mask": parsed(records(files)).map(kept_rows, **parallel).rebatch(BATCH),
    }
    datasets |= {f"part {number}": parsed(part) for number, part in enumerate(parts)}
    for name, weights in mixes.items():
        datasets[name] = parsed(tf.data.Dataset.sample_from_datasets(parts, list(weights)))
    # By default the choice of each record's input becomes a parallel map, at seven times the CPU.
    options = tf.data.Options()
    options.experimental_optimization.map_parallelization = False
    return {
        name: own.prefetch(2).with_options(options).as_numpy_iterator
        for name, own in datasets.items()
    }


def write_array_records(data: Path, folder: Path, records: int) -> None:
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter

    for file in shards(data / "tfrecord"):
        path = folder / f"{Path(file).stem}.array_record"
        writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
        for example in itertools.islice(grain.experimental.TFRecordIterDataset(file), records):
            writer.write(example)
        writer.close()


def grain_streams(
    data: Path, mixes: dict[str, Sequence[float]]
) -> dict[str, Callable[[], Batches]]:
    import grain
    from tensorflow.core.example.example_pb2 import Example

    def parse(example: bytes) -> dict[str, int | float]:
        features = Example.FromString(example).features.feature
        return {
            name: (own.int64_list if FIELDS[name] == "int64" else own.float_list).value[0]
            for name, own in features.items()
        }

    def rows(files: list[str]) -> Any:
        source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(files))
        return source.shuffle(seed=0).repeat().map(parse)

    def batches(dataset: Any) -> Batches:
        # Threads would only contend for the GIL.
        yield from dataset.to_iter_dataset(grain.ReadOptions(0, 0)).batch(BATCH)

    make(data / "array_record", partial(write_array_records, data), GRAIN_SHARD_RECORDS)
    files = shards(data / "array_record", "array_record")
    parts = [rows(own) for own in thirds(files)]
    datasets = {
        "whole": rows(files),
        "filter": rows(files).filter(lambda row: row["score"] < THRESHOLD),
    }
    datasets |= {f"part {number}": part for number, part in enumerate(parts)}
    datasets |= {name: grain.MapDataset.mix(parts, weights) for name, weights in mixes.items()}
    return {name: partial(batches, own) for name, own in datasets.items()}


# Each peer's streams, and the modules that it needs.
PEERS = {
    "tf.data": (tf_streams, ["tensorflow"]),
    "Grain": (grain_streams, ["grain", "tensorflow"]),
}


def peer_costs(
    peer: str,
    data: Path,
    names: list[str],
    mixes: dict[str, Sequence[float]],
    seconds: float,
    rounds: int,
) -> dict[str, float]:
    """The CPU microseconds a record of each of the named streams that the peer has."""
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
    streams = PEERS[peer][0](data, mixes)
    costs: dict[str, list[float]] = {name: [] for name in names if name in streams}
    for _ in range(rounds):
        for name, own in costs.items():
            own.append(measure(streams[name](), seconds, seconds / 4)["cpu_s_per_1k"] * 1000)
    return {name: statistics.median(own) for name, own in costs.items()}
