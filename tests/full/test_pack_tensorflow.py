"""TensorFlow reads what `forebay pack` writes."""

import numpy as np
import pytest
import tensorflow as tf

from support.cluster import run
from support.commands import write_classes


def parsed(folder, features, compression=""):
    shards = sorted(map(str, folder.glob("part-*")))
    records = tf.data.TFRecordDataset(shards, compression_type=compression)
    return [tf.io.parse_single_example(record, features) for record in records]


@pytest.mark.parametrize(("flags", "compression"), [([], ""), (["--compress"], "GZIP")])
def test_images(tmp_path, flags, compression):
    files = write_classes(tmp_path / "photos", size=(300, 200))
    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    run("pack", tmp_path / "photos", "-o", tmp_path / "out", "--shard-size", "40KiB", *flags)
    rows = parsed(tmp_path / "out", features, compression)
    assert [(row["image"].numpy(), int(row["label"])) for row in rows] == list(files.values())
    run("pack", tmp_path / "photos", "-o", tmp_path / "small", "--max-side", 60, *flags)
    rows = parsed(tmp_path / "small", features, compression)
    assert [tuple(tf.io.decode_jpeg(row["image"]).shape) for row in rows] == [(40, 60, 3)] * 8


def test_tables(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"n": -5, "x": 0.5, "text": "é", "tokens": [1, 2]}\n{"x": 2.0, "text": "", "tokens": []}\n'
    )
    run("pack", tmp_path / "a.jsonl", "-o", tmp_path / "out")
    features = {
        "n": tf.io.FixedLenFeature([], tf.int64, default_value=99),
        "x": tf.io.FixedLenFeature([], tf.float32),
        "text": tf.io.FixedLenFeature([], tf.string),
        "tokens": tf.io.RaggedFeature(tf.int64),
    }
    rows = parsed(tmp_path / "out", features)
    assert [{name: np.asarray(row[name]).tolist() for name in features} for row in rows] == [
        {"n": -5, "x": 0.5, "text": "é".encode(), "tokens": [1, 2]},
        {"n": 99, "x": 2.0, "text": b"", "tokens": []},
    ]
