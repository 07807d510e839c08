"""`map`, in the trainer's Python and in workers' Python processes."""

import os
import pickle
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import functions as fn
from support.cluster import DEBUG_COMMAND, Cluster, eventually, run
from support.data import decoded, digests, ids, numbered, photos, write_images, write_numbered


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """One worker that may run the functions, and one that must be given none of them."""
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        cluster.start(1).start_worker(*fn.FLAGS, threads=2, env=fn.ENV)
        yield cluster.address


@pytest.fixture
def rows(tmp_path):
    return numbered(write_numbered(tmp_path, [10, 14]))


def test_a_record_may_become_any_kind_of_field(rows, make_loader):
    [batch] = make_loader(rows.map(fn.describe).batch(24, pad={"tokens": -1}))
    assert batch["half"].tolist() == [i / 2 for i in range(24)]
    assert (batch["odd"].dtype, batch["tokens"].dtype) == (bool, np.int32)
    assert batch["name"][8:10] == [None, "né 9".encode()]
    assert batch["words"].to_list() == [["é"] * (i // 9) for i in range(24)]
    assert batch["scores"].to_list() == [[0.5] * (i // 9) for i in range(24)]
    assert batch["tokens"][:3].tolist() == [[0, -1, -1], [0, 1, -1], [0, 1, 2]]
    assert batch["grid"][10].tolist() == [[10, 13], [11, 14], [12, 15]]


def test_fields_pass_through_unchanged(tmp_path, make_loader):
    columns = {
        "text": ["a", None, "ü", ""],
        "list": [[1, 2], [], [3], None],
        "words": [["x"], [], ["y", "z"], []],
        "real": [1.5, None, 2.0, 3.0],
        "count": pa.array([1, None, 3, 4], pa.int16()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    table, filler = fb.read_parquet(tmp_path / "a.parquet"), {"count": 9}
    for size in (1, 3):
        plain = table.fill_null(filler).batch(size)
        expected = digests(fb.Loader(plain))
        assert digests(make_loader(table.map(fn.same).fill_null(filler).batch(size))) == expected
        assert digests(make_loader(plain.map(fn.same))) == expected


def test_built_in_stages_mean_the_same_after_a_map(tmp_path, make_loader):
    images = decoded(write_images(tmp_path, photos(5))).shuffle()

    def recipe(before, between, after):
        crops = between(before(images).random_resized_crop("image", 48).random_flip("image"))
        batches = after(crops.random_flip("image").batch(3))
        floats = batches.normalize("image", [0.4, 0.5, 0.6], 0.2).random_erasing("image")
        return floats.channels_first("image").with_index()

    def mapped(pipeline):
        return pipeline.map(fn.same)

    expected = digests(fb.Loader(recipe(fn.same, fn.same, fn.same)))
    assert digests(make_loader(recipe(mapped, mapped, fn.same))) == expected
    assert digests(make_loader(recipe(fn.same, fn.same, mapped))) == expected


def test_a_map_after_batch_gets_whole_batches(rows, make_loader):
    last = list(make_loader(rows.batch(20).map(fn.twice)))[-1]
    assert (last["id"].tolist(), last["kinds"]) == ([20, 21, 22, 23] * 2, ["ndarray"] * 8)
    last = list(make_loader(rows.batch(7, mask="valid").map(fn.count_valid)))[-1]
    assert (last["count"].tolist(), last["valid"].sum()) == ([3] * 7, 3)
    [only] = make_loader(rows.take(2).batch(2).map(fn.ragged))
    assert only["list"].to_list() == [[0, 0], [1, 1]]
    with pytest.raises(fb.PipelineError, match="made 8 rows of 4"):
        list(make_loader(rows.batch(4).map(fn.twice).with_index()))


@pytest.mark.parametrize("batched", [False, True])
def test_draws_are_the_same_anywhere_and_new_each_epoch(rows, service, batched):
    pipeline = rows.batch(4).map(fn.draw) if batched else rows.map(fn.draw).batch(4)

    def epochs(**options):
        with fb.Loader(pipeline, **options) as loader:
            return np.array([[batch["draws"] for batch in loader] for _ in range(2)])

    expected = epochs(threads=1)
    assert len(np.unique(expected)) == 2 * 4 * (6 if batched else 24)
    assert (epochs(threads=4) == expected).all()
    assert (epochs(service=service) == expected).all()
    assert (epochs(seed=1) != expected).all()


def test_the_trainers_generators_are_put_back(rows):
    def draws(pipeline):
        random.seed(1)
        np.random.seed(1)
        with fb.Loader(pipeline.batch(4), threads=3) as loader:
            list(loader)
        return random.random(), np.random.rand()

    assert draws(rows.map(fn.draw)) == draws(rows)


def test_without_seeded_globals_calls_run_together(rows):
    barrier = threading.Barrier(2, timeout=30)
    pipeline = rows.take(2).map(lambda r: {"place": barrier.wait()}, seed_globals=False).batch(1)
    with fb.Loader(pipeline, threads=2) as loader:
        assert sorted(ids(loader, "place")) == [0, 1]
        barrier.abort()


@pytest.mark.parametrize("batched", [False, True])
def test_an_exception_names_its_record_and_can_be_skipped(rows, make_loader, batched):
    def picky(rows):
        return rows.batch(4).map(fn.picky) if batched else rows.map(fn.picky).batch(4)

    with pytest.raises(fb.DataError, match="picky raised ValueError: an unlucky") as caught:
        list(make_loader(picky(rows.skip(8))))
    assert (os.path.basename(caught.value.path), caught.value.record) == ("00001.tfrecord", 3)
    assert 'functions.py", line' in str(caught.value)
    assert "_map.py" not in str(caught.value)

    loader = make_loader(picky(rows).skip_errors())
    batches = list(loader)
    assert ids(batches) == [i for i in range(24) if i not in (4, 5, 6, 7, 13)]
    assert batches[1]["blob"].shape == (0, 8)
    assert [error.record for error in loader.errors] == [4, 5, 6, 7, 3]


def test_a_function_that_fails_on_an_empty_batch_is_told_why(rows):
    batches = rows.map(fn.picky).skip_errors().batch(4)
    with pytest.raises(fb.DataError, match="records were all skipped"):
        list(fb.Loader(batches.map(lambda batch: {"id": batch["id"] - batch["id"].min()})))


def test_a_new_field_may_be_missing_from_most_records(rows):
    def sparse(record):
        return (
            {"score": 0.5, "tags": [1, 2]} if record["id"] == 20 else {"score": None, "tags": None}
        )

    (batch,) = fb.Loader(rows.map(sparse).batch(24))
    np.testing.assert_array_equal(batch["score"], [np.nan] * 20 + [0.5] + [np.nan] * 3)
    assert batch["tags"].offsets.tolist() == [0] * 21 + [2] * 4


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda r: None, "returned NoneType, not a dict"),
        (lambda r: {}, "at least one"),
        (lambda r: {"x": {"a": 1}}, "'x' that is a dict"),
        (lambda r: {"x": [[1], [1, 2]]}, "no array form"),
        (lambda r: {"x": "\ud800"}, "not valid Unicode"),
        (lambda r: {f"x{r['id']}": 1}, "record 1: .*same ones"),
        (lambda r: {"x": 0.5 if r["id"] else 1}, "record 1: .*float64.*int64"),
        (lambda r: {"x": "a" if r["id"] else 1}, "record 1: .*is str, but int64"),
        (lambda r: {"x": np.zeros(r["id"])}, "pad it"),
        (lambda r: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_a_result_that_fits_no_batch_is_explained(rows, function, words):
    with pytest.raises(fb.DataError, match=words):
        list(fb.Loader(rows.map(function).batch(4)))


def test_mistakes_are_never_skipped(rows, make_loader):
    with pytest.raises(fb.PipelineError, match=r'cast \(stage 4\): no field "nope"'):
        list(make_loader(rows.map(fn.same).cast("nope", "int8").skip_errors().batch(4)))
    with pytest.raises(fb.PipelineError, match="has no function nope"):
        list(make_loader(rows.map("support.functions:nope").skip_errors().batch(4)))


@pytest.mark.parametrize("name", ["f", "a:os.system", "a.__main__:f", "-c:f", "a:", 3])
def test_a_name_is_a_module_and_a_function(rows, name):
    with pytest.raises(fb.PipelineError, match="module:function"):
        rows.map(name)


def test_code_never_leaves_the_trainer(rows, service, tmp_path):
    offset = 100
    local = rows.map(lambda record: {"id": record["id"] + offset}).batch(24)
    assert ids(fb.Loader(local)) == list(range(100, 124))
    with pytest.raises(fb.PipelineError, match=r"cannot import .*lambda.*top level"):
        list(fb.Loader(local, service=service))
    with pytest.raises(fb.PipelineError, match="holds no code"):
        local.save(tmp_path / "p.toml")

    named = rows.map(fn.same).batch(24)
    named.save(tmp_path / "p.toml")
    assert fb.load(tmp_path / "p.toml") == named == pickle.loads(pickle.dumps(named))
    assert "map: support.functions:same, on each record" in named.explain()


def test_workers_run_only_what_is_allowed(rows, service):
    with pytest.raises(fb.PipelineError, match="getenv comes from os"):
        list(fb.Loader(rows.map("support.functions:getenv").batch(4), service=service))
    with pytest.raises(fb.UnavailableError, match="--allow-python"):
        list(fb.Loader(rows.map("copy:copy").batch(4), service=service, timeout=2))


def test_a_worker_that_cannot_import_does_not_start(cluster):
    flags = ("worker", "--dispatcher", cluster.address, "--allow-python", "no_such_module")
    done = run(*flags, check=False)
    assert done.returncode
    assert "cannot import no_such_module" in done.stderr
    worker = cluster.spawn(*flags, command=DEBUG_COMMAND, env={"FOREBAY_PYTHON": "/no/python"})
    assert worker.wait(30)
    assert "cannot run /no/python" in worker.log()


def test_lost_interpreters_are_replaced_and_reported(rows, cluster):
    env = fn.ENV | {"FOREBAY_PYTHON": sys.executable}
    cluster.start(1, *fn.FLAGS, "--stage-timeout", 4, command=DEBUG_COMMAND, env=env)
    [worker] = cluster.workers

    def read(function, pipeline=rows):
        with fb.Loader(pipeline.map(function).batch(8), service=cluster.address) as loader:
            return list(loader), loader.errors

    [first] = psutil.Process(worker.pid).children()
    first.send_signal(signal.SIGKILL)
    batches, _ = read(fn.pid)
    assert ids(batches) == list(range(24))
    assert first.pid not in ids(batches, "pid")
    assert "was replaced" in worker.log()

    with pytest.raises(fb.DataError, match=r"record 3: .*crashed .*SIGKILL"):
        read(fn.crash)
    batches, [error] = read(fn.hang, rows.skip_errors())
    assert ids(batches) == [i for i in range(24) if i != 13]
    assert (error.record, "did not finish" in str(error)) == (3, True)

    children = eventually(psutil.Process(worker.pid).children)
    worker.end()

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, children)), "the interpreters to end with their worker")


def test_a_loader_with_no_python_of_its_own_starts_processes(rows, monkeypatch):
    """This is how the Rust client runs a function."""
    for name, value in (fn.ENV | {"FOREBAY_PYTHON": sys.executable}).items():
        monkeypatch.setenv(name, value)
    pipeline = rows.map(fn.pid).batch(8)
    parts = pipeline._source, pipeline._paths, pipeline._stages
    pipeline._native = fb._native.Pipeline(*parts, None, [], None)
    with fb.Loader(pipeline, threads=1) as loader:
        [pid] = set(ids(loader, "pid"))
    eventually(lambda: not psutil.pid_exists(pid), "the process to end with its loader")


def test_an_embedded_function_that_hangs_names_its_record(rows):
    release = threading.Event()
    stuck = rows.map(lambda record: record if record["id"] != 3 or release.wait() else None)
    try:
        with pytest.raises(fb.DataError, match=r"record 3: .*did not finish"):
            list(fb.Loader(stuck.batch(8), threads=1, timeout=4))
        assert ids(fb.Loader(rows.map(fn.same).batch(8))) == list(range(24))
    finally:
        release.set()


def test_a_trainer_exits_cleanly_with_calls_under_way():
    script = """
import time, forebay as fb, numpy as np
slow = lambda record: time.sleep(0.01) or record
loader = fb.Loader(fb.from_arrays({"x": np.arange(9999)}).map(slow).batch(8), threads=4)
print(next(iter(loader))["x"].sum())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=60, check=True
    )
    assert (done.stdout, done.stderr) == (b"28\n", b"")
