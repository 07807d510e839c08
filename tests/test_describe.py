"""`Pipeline.describe`, against NumPy and exact arithmetic."""

import math
import signal
import statistics
import subprocess
import sys

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support.data import picture, write_images


def summary(values, nulls=0):
    values = np.asarray(values, np.float64)
    numbers = {"min": values.min(), "max": values.max(), "mean": values.mean(), "std": values.std()}
    return pytest.approx({"count": values.size, "nulls": nulls} | numbers, rel=1e-11)


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool", "f2", "f4", "f8", ml_dtypes.bfloat16])
def test_every_type_of_number(dtype):
    rng = np.random.default_rng(0)
    scalars, arrays = (rng.integers(-100, 100, s).astype(dtype) for s in (5001, (5001, 7, 41)))
    described = fb.from_arrays({"a": scalars, "b": arrays}).shuffle().describe()
    assert described == {"a": summary(scalars), "b": summary(arrays)}


def test_large_numbers_keep_their_precision():
    small = np.random.default_rng(0).integers(0, 100, 100_000)
    columns = {
        "i": small + np.iinfo("i8").min,
        "u": np.uint64(2**64 - 1) - small.astype("u8"),
        "f": small + 1e12,
    }
    for name, found in fb.from_arrays(columns).describe().items():
        values = columns[name].tolist()
        assert (found["min"], found["max"]) == (min(values), max(values))
        assert found["mean"] == pytest.approx(statistics.mean(values), rel=1e-15)
        assert found["std"] == pytest.approx(small.std(), rel=1e-6)


def test_an_infinite_value_gives_an_infinite_mean():
    found = fb.from_arrays({"x": np.r_[np.inf, np.ones(5000)]}).describe()["x"]
    assert (found["min"], found["max"], found["mean"]) == (1, math.inf, math.inf)
    assert math.isnan(found["std"])


@pytest.mark.parametrize("options", [None, {}, {"pad": {"list": 0}, "mask": "valid"}])
def test_missing_values_are_counted_and_padding_is_not(tmp_path, options):
    columns = {
        "int": [5, None, 8, None],
        "float": [1.0, math.nan, None, 4.0],
        "text": ["a", None, "", "d"],
        "list": [[1, None, 3], None, [], [7]],
        "words": [["a", "b"], [], None, ["c"]],
        "none": pa.array([None] * 4, pa.int32()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    rows = fb.read_parquet(tmp_path / "a.parquet")
    rows = rows if options is None else rows.batch(3, **options)
    assert rows.describe() == {
        "int": summary([5, 8], nulls=2),
        "float": summary([1, 4], nulls=2),
        "text": {"count": 3, "nulls": 1},
        "list": summary([1, 3, 7], nulls=2),
        "words": {"count": 3, "nulls": 1},
        "none": {"count": 0, "nulls": 4, "min": None, "max": None, "mean": None, "std": None},
    }
    assert rows.fill_null({"int": 2}).describe()["int"] == summary([5, 2, 8, 2])
    assert rows.cast("int", "float32").describe()["int"] == summary([5, 8], nulls=2)


def test_images_of_any_size_after_their_closing_stages(tmp_path):
    write_images(tmp_path, [picture(seed, (20 + seed, 30)) for seed in range(20)])
    rows = fb.read_tfrecord(tmp_path).parse_example().decode_image("image")
    for pipeline in (rows, rows.normalize("image", 0.5, 0.25)):
        pixels = np.concatenate([record["image"].ravel() for record in pipeline])
        assert pipeline.describe()["image"] == summary(pixels)


def test_what_functions_return():
    rows = fb.from_arrays({"x": np.arange(50)})
    odd = rows.map(lambda row: {"odd": row["x"] if row["x"] % 2 else None})
    assert odd.describe() == {"odd": summary(range(1, 50, 2), nulls=25)}
    batches = rows.batch(8, mask="valid").map(lambda batch: batch | {"x": batch["x"] + 1})
    assert batches.describe() == {"x": summary(range(1, 51))}


def test_ctrl_c_ends_it():
    code = """
import forebay as fb, numpy as np
def announce(row):
    print("started", flush=True)
    return row
rows = fb.from_arrays({"x": np.arange(9)})
try:
    rows.map(announce).cache().repeat(10**15).describe()
except KeyboardInterrupt:
    print("then", len(rows))
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert "started" in child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert "then 9" in child.communicate(timeout=60)[0]
        finally:
            child.kill()
