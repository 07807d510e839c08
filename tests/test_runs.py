"""Many runs on one fleet share their batches, and no fate."""

import signal
from itertools import islice

import pytest

import forebay as fb
from support import data, functions
from support.cluster import eventually, run


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = data.write_numbered(tmp_path_factory.mktemp("records"), [1000] * 4)
    return data.numbered(folder).shuffle(200).batch(20)


@pytest.fixture
def open_loaders(cluster):
    """Opens a loader for each set of options, before any of them reads."""
    loaders = []

    def open_(pipeline, *each):
        new = [fb.Loader(pipeline, service=cluster.address, timeout=30, **own) for own in each]
        loaders.extend(new)
        assert all(map(len, new))
        return new

    yield open_
    for loader in loaders:
        loader.close()


def records_made(cluster, least):
    eventually(lambda: sum(cluster.records_made()) >= least, "the workers' heartbeats")
    return sum(cluster.records_made())


def test_eight_runs_have_each_batch_made_once(records, cluster, open_loaders):
    cluster.start(2)
    loaders = open_loaders(records, *({"run": f"lr-{number}"} for number in range(8)))
    expected = data.digests(fb.Loader(records))
    # One after another, so the first is a whole epoch ahead of the last.
    assert [data.digests(loader) for loader in loaders] == [expected] * 8
    assert records_made(cluster, 4000) <= 1.5 * 4000


def test_equal_readers_of_a_rank_share_too(records, cluster, open_loaders):
    cluster.start(2)
    ranks = [{"rank": rank, "world_size": 2} for rank in (0, 0, 0, 1, 1, 1)]
    streams = [data.digests(loader) for loader in open_loaders(records, *ranks)]
    assert streams == [data.digests(fb.Loader(records, **rank)) for rank in ranks]
    assert records_made(cluster, 4000) <= 1.5 * 4000


def test_a_run_that_lags_past_the_workers_memory_loses_nothing(tmp_path, cluster, open_loaders):
    large = data.numbered(data.write_numbered(tmp_path, [600], 200_000)).batch(10)
    cluster.start(1, "--memory", "64MiB")
    fast, slow = open_loaders(large, {"run": "fast"}, {"run": "slow"})
    slow_batches = iter(slow)
    first = data.digest(next(slow_batches))
    assert data.digests(fast) == [first, *data.digests(slow_batches)]


def test_a_run_that_began_after_a_file_was_added_is_not_refused(tmp_path, cluster, open_loaders):
    cluster.start()
    pipeline = data.numbered(data.write_numbered(tmp_path, [40])).batch(1)
    [first] = open_loaders(pipeline, {"run": "first", "rank": 0, "world_size": 2})
    data.write_tfrecord(tmp_path / "new.tfrecord", [data.example(id=40, blob=bytes(8))] * 2)
    [second] = open_loaders(pipeline, {"run": "second", "rank": 1, "world_size": 2})
    assert (len(first), len(second)) == (20, 21)


def test_a_fatal_batch_fails_all_ranks_of_its_run_and_no_other(tmp_path, cluster, open_loaders):
    pipeline = data.numbered(data.write_numbered(tmp_path, [4000])).batch(2)
    cluster.start(5, fault="abort=3998")
    ranks = [{"run": "victim", "rank": rank, "world_size": 2} for rank in range(2)]
    other_rank, victim, bystander = open_loaders(pipeline, *ranks, {"run": "bystander"})
    batches = iter(bystander)
    next(batches)
    victim.load_state_dict(victim.state_dict() | {"position": 3996})
    with pytest.raises(fb.DataError, match="is stopped"):
        list(victim)
    assert [worker.poll() for worker in cluster.workers].count(-signal.SIGABRT) == 4
    [job] = cluster.status()["jobs"]
    assert {own["name"]: bool(own["error"]) for own in job["runs"]} == {
        "bystander": False,
        "victim": True,
    }
    assert job["error"] is None
    assert data.ids(islice(batches, 100)) == list(range(2, 202))
    with pytest.raises(fb.DataError, match="is stopped"):
        eventually(lambda: not next(iter(other_rank)))


@pytest.fixture
def lose_workers(tmp_path, cluster, in_background):
    """Reads one batch, and kills workers as they hold it. Any later worker can finish it."""
    rows = data.numbered(data.write_numbered(tmp_path / "rows", [10]))
    (gate := tmp_path / "gate").write_text("5")
    (notes := tmp_path / "notes").touch()

    def start_worker():
        return cluster.start_worker(*functions.FLAGS, env=functions.ENV | {"NOTES": str(notes)})

    def lose(count, timeout):
        cluster.start_dispatcher()
        worker, pipeline = start_worker(), rows.map(functions.noted_record).batch(10)
        loader = fb.Loader(pipeline, service=cluster.address, timeout=timeout)
        reading = in_background(data.ids, loader)
        for lost in range(count):
            worker = start_worker() if lost else worker
            eventually(lambda pid=worker.pid: f"{pid} 5" in notes.read_text(), "a held batch")
            worker.end()
        gate.unlink()
        return reading, start_worker

    return lose


def test_three_deaths_of_the_workers_that_hold_a_batch_fail_nothing(lose_workers):
    reading, start_worker = lose_workers(3, timeout=30)
    start_worker()
    assert reading.result() == list(range(10))


def test_a_fleet_that_is_gone_first_has_its_suspect_named(lose_workers):
    reading, _ = lose_workers(2, timeout=10)
    with pytest.raises(fb.UnavailableError, match=r"2 workers died .* positions 0\.\.10 of"):
        reading.result()


def test_runs_are_shown_by_name(records, cluster, open_loaders, monkeypatch):
    cluster.start()
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    open_loaders(records, {"run": 'a "b"\n'}, {}, {"rank": 1, "world_size": 4, "run": ""})
    [job] = cluster.status()["jobs"]
    runs = [(own["name"], own["readers"], own["world_size"]) for own in job["runs"]]
    assert runs == [("", 1, 4), ('a "b"\n', 1, 1), ("slurm-42", 1, 1)]
    text = run("status", "--service", cluster.address).stdout
    host = job["runs"][0]["host"]
    assert f'run "a \\"b\\"\\n" on {host}: 1 of 1 ranks' in text
    assert f"run with no name on {host}: 1 of 4 ranks" in text


@pytest.mark.parametrize(("name", "words"), [(3, "must be a name"), ("é" * 65, "128 bytes")])
def test_a_bad_name_is_refused(records, cluster, name, words):
    with pytest.raises(fb.PipelineError, match=words):
        len(fb.Loader(records, service=cluster.start().address, run=name))
