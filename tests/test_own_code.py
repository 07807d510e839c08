"""Functions' arguments and repeatability, and workers whose code is out of date."""

import functools
import itertools
import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import forebay as fb
from forebay import _modules
from support import functions as fn
from support.cluster import Cluster, eventually
from support.data import digests, ids, numbered, write_numbered


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster.start(2, *fn.FLAGS, env=fn.ENV).address


@pytest.fixture
def rows(tmp_path):
    return numbered(write_numbered(tmp_path / "data", [30, 34]))


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def test_plain_arguments_arrive_with_their_types(rows, make_loader, tmp_path):
    kwargs = {
        "size": (3, [4.5, None]),
        "table": {"b": b"\xff", "a": {1: True, "$tuple": 2**70}},
        "words": frozenset({"é\n\"'"}),
        "limit": -math.inf,
        "folder": Path("/a b"),
        "nothing": None,
    }
    pipeline = rows.take(1).map(fn.show_arguments, kwargs=kwargs).batch(1)
    pipeline.save(tmp_path / "p.toml")
    by_name = rows.take(1).map("support.functions:show_arguments", kwargs=kwargs).batch(1)
    for own in (pipeline, by_name, fb.load(tmp_path / "p.toml")):
        [batch] = make_loader(own)
        assert batch["arguments"] == [repr(((), sorted(kwargs.items())))]


def test_a_partial_gives_arguments_too(rows, make_loader):
    assert rows.map(functools.partial(fn.scale, by=2)) == rows.map(fn.scale, kwargs={"by": 2})
    added = rows.take(3).map(functools.partial(fn.add, 10), kwargs={"times": 2}).batch(3)
    assert ids(make_loader(added)) == [20, 21, 22]
    kept = rows.filter(functools.partial(fn.is_multiple, of=25)).batch(3)
    assert ids(make_loader(kept)) == [0, 25, 50]


def test_other_arguments_share_no_cache(rows, make_loader, tmp_path):
    for by in (2, 3):
        scaled = rows.map(fn.scale, kwargs={"by": by}).cache(tmp_path / "kept", version=1)
        assert ids(make_loader(scaled.batch(64))) == list(range(0, 64 * by, by))


def test_arguments_that_are_not_plain_stay_in_the_trainer(rows, service):
    with pytest.raises(fb.PipelineError, match="ndarray is not plain data; call its tolist"):
        rows.map(fn.scale, kwargs={"by": np.ones(1)})
    with pytest.raises(fb.PipelineError, match="over the limit of 1 MiB"):
        rows.map(fn.scale, kwargs={"by": "x" * (2 << 20)})
    with pytest.raises(fb.PipelineError, match="not for SQL"):
        rows.filter("id > 3", kwargs={"by": 2})
    local = rows.take(2).map(functools.partial(fn.scale, by=np.int8(3))).batch(2)
    assert ids(fb.Loader(local)) == [0, 3]
    with pytest.raises(fb.PipelineError, match="workers cannot import"):
        len(fb.Loader(local, service=service))


def test_a_misspelt_argument_is_no_bad_record(rows, make_loader):
    with pytest.raises(fb.PipelineError, match=r"does not take these kwargs.*'factor'"):
        list(make_loader(rows.map(fn.scale, kwargs={"factor": 2}).skip_errors().batch(4)))


def test_processes_run_closures_with_the_same_draws(rows):
    trainer = os.getpid()
    pipeline = rows.map(fn.draw).map(lambda record: record | {"away": os.getpid() != trainer})
    assert all(ids(fb.Loader(pipeline.batch(8), processes=2), "away"))
    assert not any(ids(fb.Loader(pipeline.batch(8)), "away"))
    drawn = rows.map(fn.draw).batch(8)
    assert digests(fb.Loader(drawn, processes=3)) == digests(fb.Loader(drawn))


@pytest.mark.parametrize("seed_globals", [True, False])
def test_no_generator_gets_past_a_cache(rows, make_loader, seed_globals):
    flipped = rows.map(fn.flip_by_own_generator, seed_globals=seed_globals)
    with pytest.raises(fb.PipelineError, match="flip_by_own_generator is random or not repeatable"):
        list(make_loader(flipped.cache().batch(8)))


def test_a_refused_function_stays_refused(rows):
    calls = itertools.count()
    cached = rows.map(lambda record: {"is_first": next(calls) == 0}).cache().batch(8)
    loader = fb.Loader(cached, threads=1)
    for _ in range(3):
        with pytest.raises(fb.PipelineError, match="is random or not repeatable"):
            list(loader)


def test_a_rare_draw_from_a_global_generator_gets_past_no_cache(rows):
    def rare(record):
        return {"noise": np.random.rand() if record["id"] == 61 else 0.0}

    with pytest.raises(fb.PipelineError, match="is random"):
        list(fb.Loader(rows.map(rare).cache().batch(8)))


def test_a_function_that_changes_its_record_in_place_is_repeatable(rows, caplog):
    def brighten(fields):
        fields["blob"] += 1
        return fields

    expected = [batch["blob"] + 2 for batch in rows.batch(8)]
    pipeline = rows.map(brighten).cache().batch(8).map(brighten)
    np.testing.assert_array_equal([batch["blob"] for batch in pipeline], expected)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_that_is_not_repeatable_is_reported_once(rows, make_loader, batched, caplog):
    pipeline = rows.batch(8).map(fn.clock) if batched else rows.map(fn.clock).batch(8)
    loader = make_loader(pipeline)
    assert len([*loader, *loader]) == 16
    [warning] = warnings_in(caplog)
    assert "support.functions:clock gave two different results" in warning
    assert "parameter rng" in warning


def test_a_function_that_draws_as_it_should_is_not_reported(rows, make_loader, caplog):
    assert len(list(make_loader(rows.map(fn.draw).batch(8).map(fn.draw)))) == 8
    assert not warnings_in(caplog)


def write_code(folder, offset):
    """A package whose function gets its number from a module beside the package."""
    (folder / "recipes").mkdir(parents=True, exist_ok=True)
    (folder / "recipes/__init__.py").write_text("")
    (folder / "recipes/unused.py").write_text(f"FOLDER = {str(folder)!r}")
    (folder / "recipes/add.py").write_text(
        "import offsets\ndef add(record):\n    return {'id': record['id'] + offsets.OFFSET}\n"
    )
    (folder / "offsets.py").write_text(f"OFFSET = {offset}\n")
    return folder


def start_worker(cluster, folder, module="recipes.add"):
    path = os.pathsep.join([str(folder), os.getenv("PYTHONPATH", "")])
    environment = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    return cluster.start_worker("--allow-python", module, env=environment)


def address_of(worker):
    return worker.log().split(" registered with")[0].split()[-1]


def test_a_worker_with_other_code_than_the_trainer_is_named_and_not_used(
    rows, cluster, tmp_path, monkeypatch, caplog
):
    cluster.start_dispatcher()
    stale = start_worker(cluster, write_code(tmp_path / "old", 100), "recipes")
    monkeypatch.syspath_prepend(write_code(tmp_path / "trainer", 200))
    pipeline = rows.map("recipes.add:add").filter("id >= 210").batch(2)
    named = f"worker {address_of(stale)} is not used, as its Python module offsets differs"
    with pytest.raises(fb.UnavailableError, match=named):
        len(fb.Loader(pipeline, service=cluster.address, timeout=1))

    caplog.clear()
    start_worker(cluster, write_code(tmp_path / "new", 200), "recipes")
    with fb.Loader(pipeline, service=cluster.address) as loader:
        assert ids([*loader, *loader]) == list(range(210, 264)) * 2
    [warning] = warnings_in(caplog)
    assert named in warning
    assert named in cluster.dispatcher.log()
    assert any(named in error["message"] for error in cluster.status()["errors"])
    assert "recipes" not in sys.modules


def test_without_the_trainers_code_a_job_keeps_to_what_most_workers_had(
    rows, cluster, tmp_path, caplog
):
    cluster.start_dispatcher()
    old, new = write_code(tmp_path / "old", 100), write_code(tmp_path / "new", 200)
    first, second, other = (start_worker(cluster, folder) for folder in (old, old, new))
    pipeline = rows.map("recipes.add:add").batch(2)
    with fb.Loader(pipeline, service=cluster.address) as loader:
        assert ids(loader) == list(range(100, 164))
        [warning] = warnings_in(caplog)
        assert f"worker {address_of(other)} is not used" in warning

        # A new dispatcher would choose the later of the two that are left.
        second.end()
        first.freeze()
        cluster.dispatcher.end()
        cluster.start_dispatcher()
        eventually(lambda: "is not used" in cluster.dispatcher.log())
        first.thaw()
        assert ids([*loader, *loader, *loader]) == list(range(100, 164)) * 3
    first.end()
    eventually(lambda: len(cluster.status()["workers"]) == 1)
    assert ids(fb.Loader(pipeline, service=cluster.address, timeout=20)) == list(range(200, 264))


@pytest.mark.parametrize("module", ["recipes", "recipes.add"])
def test_a_worker_runs_no_code_that_changed_after_it_started(rows, cluster, tmp_path, module):
    """With the package allowed, the module is imported late. Otherwise a new process imports it."""
    cluster.start_dispatcher()
    worker = start_worker(cluster, write_code(tmp_path / "code", 100), module)
    write_code(tmp_path / "code", 200)
    if module == "recipes.add":
        [process] = psutil.Process(worker.pid).children()
        process.kill()
    with pytest.raises(fb.UnavailableError, match=r"offsets\.py has changed since this worker"):
        list(fb.Loader(rows.map("recipes.add:add").batch(8), service=cluster.address, timeout=3))


def test_a_modules_code_takes_in_what_it_imports_unless_that_is_installed(tmp_path):
    files = {
        "app/__init__.py": "",
        "app/main.py": "import json, numpy\nfrom . import a\ndef f():\n  from .deep.b import x\n",
        "app/a.py": "import beside\r\n",
        "app/deep/b.py": "from ..a import y\nfrom ... import nothing\n",
        "app/train.py": "",
        "beside.py": "import helper, forebay",
        "lib/helper.py": "def broken(:",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    code = f"from {_modules.__name__} import *; print(sorted(of_trainer(['app.main', 'absent'])))"
    code = f"import sys; sys.path.append('lib'); {code}"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout == "['app', 'app.a', 'app.deep.b', 'app.main', 'beside', 'helper']\n"
