"""Epochs, and states that resume them anywhere."""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import forebay as fb
from support import data

FIXTURES = Path(__file__).parent / "fixtures"
STEPS = 13


@pytest.fixture
def records(tmp_path):
    return data.numbered(data.write_numbered(tmp_path / "data", [40, 25, 35])).shuffle(30)


def resumed(make_loader, pipeline, loader, **options):
    text = json.dumps(loader.state_dict())
    assert len(text) < 1000
    other = make_loader(pipeline, **options)
    other.load_state_dict(json.loads(text))
    return other


@pytest.mark.parametrize("steps", [0, 1, 6, STEPS - 1, STEPS])
def test_a_state_yields_the_rest_of_its_epoch(steps, records, make_loader):
    pipeline = records.batch(8)
    unbroken = fb.Loader(pipeline)
    epochs = [data.digests(unbroken) for _ in range(3)]
    loader = make_loader(pipeline)
    loader.set_epoch(1)
    assert data.digests(islice(loader, steps)) == epochs[1][:steps]
    for other in (resumed(make_loader, pipeline, loader), resumed(fb.Loader, pipeline, loader)):
        assert (len(other), other.remaining, other.epoch) == (STEPS, STEPS - steps, 1)
        assert data.digests(other) == epochs[1][steps:]
        assert data.digests(other) == epochs[2]


def test_a_state_from_after_the_loop_yields_the_whole_next_epoch(records, make_loader):
    loader = make_loader(records.batch(8))
    list(loader)
    assert data.digests(resumed(make_loader, records.batch(8), loader)) == data.digests(loader)


def test_a_resume_of_a_resume_under_other_layouts_loses_nothing(records, make_loader):
    seen, loader = [], make_loader(records.batch(1))
    for ranks, size, steps in [(2, 5, 3), (3, 4, 2), (1, 9, 0), (4, 3, None)]:
        layouts = [{"rank": rank, "world_size": ranks} for rank in range(ranks)]
        loaders = [resumed(make_loader, records.batch(size), loader, **at) for at in layouts]
        streams = [list(islice(loader, steps)) for loader in loaders]
        seen += [i for stream in streams for i in data.ids(stream)]
        assert len({len(stream) for stream in streams}) == 1
        assert len({json.dumps(loader.state_dict()) for loader in loaders}) == 1
        loader = loaders[0]
    assert sorted(seen) == list(range(100))


def test_a_state_loads_on_a_fresh_cluster_after_the_data_moved(records, tmp_path, cluster):
    loader = fb.Loader(records.batch(8))
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), data.digests(batches)
    moved = data.numbered(Path(shutil.move(tmp_path / "data", tmp_path / "elsewhere")))
    loader = fb.Loader(moved.shuffle(30).batch(8), service=cluster.start().address)
    loader.load_state_dict(state)
    assert data.digests(loader) == rest


def test_loading_reads_nothing_from_before_its_position(tmp_path):
    pipeline = data.numbered(data.write_numbered(tmp_path, [10] * 30)).batch(10)
    state = fb.Loader(pipeline).state_dict() | {"position": 290}
    loader = fb.Loader(pipeline)
    loader.load_state_dict(state)
    for shard in sorted(tmp_path.iterdir())[:29]:
        shard.unlink()
    assert data.ids(loader) == list(range(290, 300))


def test_a_position_far_into_an_endless_epoch_is_a_seek(records):
    loader = fb.Loader(records.repeat().batch(50))
    loader.load_state_dict(loader.state_dict() | {"position": 10**12})
    assert sorted(data.ids(islice(loader, 2))) == list(range(100))
    with pytest.raises(TypeError, match="without end"):
        len(loader)


def test_a_state_from_other_data_or_another_order_is_refused(records, tmp_path):
    state = fb.Loader(records.batch(8)).state_dict()
    other_data = data.numbered(data.write_numbered(tmp_path / "other", [100])).shuffle(30)
    for loader, state_given, words in [
        (fb.Loader(other_data.batch(8)), state, "data fingerprint"),
        (fb.Loader(records.batch(8), seed=1), state, "seed is 0"),
        (fb.Loader(records.take(50).batch(8)), state, r"order .*take\(50\)"),
        (fb.Loader(records.batch(8)), state | {"version": 99}, "version 99"),
        (fb.Loader(records.batch(8)), {"weights": [1]}, "not a Forebay"),
        (fb.Loader(records.batch(8)), None, "state_dict"),
    ]:
        with pytest.raises(fb.StateError, match=words):
            loader.load_state_dict(state_given)


def test_when_an_iteration_is_the_next_epoch_and_when_the_same(records, caplog):
    unbroken = fb.Loader(records.batch(8))
    epochs = [data.digests(unbroken) for _ in range(3)]
    loader = fb.Loader(records.batch(8))
    assert data.digests(islice(loader, len(loader))) == epochs[0]
    assert loader.remaining == 0
    for _ in range(2):
        assert data.digests(islice(loader, 2)) == epochs[1][:2]
        assert not caplog.records
    batches = iter(loader)
    assert data.digests([next(batches), next(batches)]) == epochs[1][:2]
    assert "from its start again" in caplog.text

    state = loader.state_dict()
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match="one position"):
        next(batches)
    loader.set_epoch(1)
    assert data.digests(loader) == epochs[1][2:]
    loader.load_state_dict(state)
    loader.set_epoch(2)
    assert data.digests(loader) == epochs[2]


def test_out_of_order_batches_still_come_once_and_resume(tmp_path, cluster):
    cluster.start(fault="sleep=30000").start_worker()
    pipeline = data.numbered(data.write_numbered(tmp_path, [120])).batch(3)
    loader = fb.Loader(pipeline, service=cluster.address, deterministic=False)
    seen = data.ids(islice(loader, 15))
    assert seen != list(range(45)), "the slow worker's batches should have been passed over"
    seen += data.ids(resumed(fb.Loader, pipeline, loader, deterministic=False))
    assert sorted(seen) == list(range(120))
    with pytest.raises(fb.StateError, match="rank 0 of 1 with batches of 3"):
        resumed(fb.Loader, pipeline, loader, rank=0, world_size=2, deterministic=False)


@pytest.mark.parametrize("name", ["ordered", "unordered", "arrays"])
def test_a_version_1_state_resumes_with_the_same_records(name, records):
    saved = json.loads((FIXTURES / "states-v1.json").read_text())[name]
    arrays = fb.from_arrays({"id": np.arange(100), "x": np.eye(100, dtype="float32")}).shuffle()
    loader = fb.Loader((arrays if name == "arrays" else records).batch(8), seed=3)
    loader.load_state_dict(saved["state"])
    assert data.ids(loader) == saved["rest"]


def test_the_batch_that_passes_the_skip_limit_is_not_counted(tmp_path):
    examples = [b"\xff" if i in (1, 5) else data.example(id=i) for i in range(12)]
    records = fb.read_tfrecord(data.write_tfrecord(tmp_path / "a.tfrecord", examples))
    records = records.parse_example({"id": data.INT})
    strict = fb.Loader(records.skip_errors(1).batch(4))
    with pytest.raises(fb.DataError, match="more than 1"):
        list(strict)
    lenient = resumed(fb.Loader, records.skip_errors(2).batch(4), strict)
    assert data.ids(lenient) == [4, 6, 7, 8, 9, 10, 11]
