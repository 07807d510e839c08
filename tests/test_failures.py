"""Whatever happens to the servers, the stream is the same as an undisturbed one.

The simulation checks how long stalls last. Here the loader's timeout only catches a hang.
"""

import signal

import pytest

import forebay as fb
from support import data
from support.cluster import eventually


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = data.write_numbered(tmp_path_factory.mktemp("records"), [500] * 4, 2048)
    return data.numbered(folder).shuffle(200)


@pytest.fixture
def read_through(records, cluster):
    """Reads two epochs, calls `faults[step]` on the way, and compares with an embedded run."""

    def read(faults):
        undisturbed, stream = fb.Loader(records.batch(20)), []
        loader = fb.Loader(records.batch(20), service=cluster.address, timeout=30, prefetch=2)
        for _ in range(2):
            for batch in loader:
                stream.append(data.digest(batch))
                faults.get(len(stream), lambda: None)()
        assert stream == data.digests([*undisturbed, *undisturbed])
        return loader

    return read


def test_killed_workers(cluster, read_through, caplog):
    first, second, _ = cluster.start(3).workers
    read_through({10: first.end, 60: second.end})
    assert "does not answer" not in caplog.text, "a kill is noticed at once, not by a timeout"


def test_a_frozen_worker_that_comes_back(cluster, read_through):
    first, second = cluster.start(2).workers
    read_through({10: first.freeze, 100: first.thaw, 101: second.end})


def test_a_frozen_only_worker_and_its_replacement(cluster, read_through):
    (only,) = cluster.start().workers
    read_through({10: lambda: (only.freeze(), cluster.start_worker())})


def test_a_slow_worker_has_its_batches_made_elsewhere(cluster, read_through):
    cluster.start(fault="sleep=100000").start_worker()
    read_through({})
    eventually(lambda: sum(cluster.records_made()) >= 4000)
    assert min(cluster.records_made()) < 400


def test_a_terminated_worker_drains_and_exits_cleanly(cluster, read_through, caplog):
    leaving, _ = cluster.start(2).workers
    loader = read_through({10: leaving.terminate})
    assert leaving.wait(timeout=15) == 0
    assert not caplog.records
    loader.close()


def test_a_worker_drains_while_its_trainer_pauses(cluster, read_through):
    leaving, _ = cluster.start(2, "--drain-timeout", 600).workers
    read_through({10: lambda: (leaving.terminate(), leaving.wait(timeout=60))})
    assert leaving.returncode == 0


def test_the_dispatcher_restarts_with_nothing_on_disk(cluster, read_through, tmp_path):
    first, second = cluster.start(2).workers

    def restart():
        cluster.start_dispatcher("--index", tmp_path / "empty")
        cluster.start_worker()
        first.end()
        second.end()

    # Between the two, a hundred batches come with no dispatcher at all.
    read_through({20: cluster.dispatcher.end, 120: restart})


def test_a_frozen_dispatcher(cluster, read_through):
    cluster.start(2)
    read_through({20: cluster.dispatcher.freeze})


def test_every_server_is_replaced_at_once(cluster, read_through):
    def replace():
        for server in cluster.servers:
            server.end()
        cluster.start(2)

    cluster.start(3)
    read_through({30: replace, 31: replace, 130: replace})


def test_data_that_changed_during_a_restart_is_an_error(tmp_path, cluster):
    pipeline = data.numbered(data.write_numbered(tmp_path, [50])).repeat().batch(5)
    batches = iter(fb.Loader(pipeline, service=cluster.start().address))
    next(batches)
    cluster.dispatcher.end()
    data.write_numbered(tmp_path, [51])
    cluster.start_dispatcher()
    # The worker may notice before the dispatcher does.
    with pytest.raises(fb.DataError, match=r"have changed since this loader opened|was changed"):
        all(batches)


@pytest.mark.parametrize(("fault", "words"), [("panic", "crashed"), ("wedge", "did not finish")])
def test_a_record_that_breaks_a_stage_fails_its_job_alone(fault, words, records, cluster):
    cluster.start(2, "--stage-timeout", 2, fault=f"{fault}=1234")
    with pytest.raises(fb.DataError, match=words) as caught:
        list(fb.Loader(records.batch(20), service=cluster.address, timeout=30))
    assert (caught.value.path[-14:], caught.value.record) == ("00002.tfrecord", 234)
    assert [worker.poll() for worker in cluster.workers] == [None, None]
    healthy = data.numbered(cluster.allow / caught.value.path[:-14]).take(1000).batch(20)
    assert data.ids(fb.Loader(healthy, service=cluster.address)) == list(range(1000))


def test_a_record_that_kills_workers_does_not_take_the_fleet(tmp_path, cluster):
    records = data.numbered(data.write_numbered(tmp_path, [4000]))
    cluster.start(5, fault="abort=1234")
    with pytest.raises(
        fb.DataError, match=r"job [0-9a-f]{32} is stopped.*\[1220, 1221, .*\.tfrecord"
    ):
        list(fb.Loader(records.batch(20), service=cluster.address, timeout=30))
    assert [worker.poll() for worker in cluster.workers].count(-signal.SIGABRT) == 4
    assert cluster.status()["jobs"][0]["error"]


def test_a_new_file_does_not_end_a_job_that_the_dispatcher_still_has(tmp_path, cluster, caplog):
    caplog.set_level("INFO", "forebay")
    pipeline = data.numbered(data.write_numbered(tmp_path, [50])).repeat().batch(50)
    batches = iter(fb.Loader(pipeline, service=cluster.start().address))
    next(batches)
    data.write_tfrecord(tmp_path / "new.tfrecord", [data.example(id=50, blob=bytes(8))])
    cluster.dispatcher.freeze()
    eventually(lambda: next(batches) and "lost the dispatcher" in caplog.text)
    cluster.dispatcher.thaw()
    cluster.start_worker()
    cluster.workers[0].end()
    assert data.ids(next(batches) for _ in range(100)) == list(range(50)) * 100


def test_inferring_features_waits_for_a_worker_and_outlives_a_restart(tmp_path, cluster):
    pipeline = fb.read_tfrecord(data.write_numbered(tmp_path, [20] * 5)).parse_example().batch(5)
    expected = data.digests(fb.Loader(pipeline))  # this also stores the indexes
    cluster.start_dispatcher()

    def reason_for_waiting():
        with pytest.raises(fb.UnavailableError) as caught:
            len(fb.Loader(pipeline, service=cluster.address, timeout=2))
        return str(caught.value)

    eventually(lambda: "has none; start `forebay worker" in reason_for_waiting())
    cluster.start_worker()
    with fb.Loader(pipeline, service=cluster.address, timeout=30) as loader:
        assert data.digests(loader) == expected
        for server in cluster.servers:
            server.end()
        cluster.start()
        assert data.digests([*loader, *loader, *loader]) == expected * 3


def test_large_batches_are_finished_the_same_through_seeks_and_a_lost_worker(tmp_path, cluster):
    records = data.numbered(data.write_numbered(tmp_path, [120], 200_000)).shuffle()
    pipeline = records.cast("blob", "float32", scale=0.5).batch(8)
    expected = data.digests(fb.Loader(pipeline))
    with fb.Loader(pipeline, service=cluster.start(2).address, timeout=30) as loader:
        for epoch in (3, 1, 2):
            loader.set_epoch(epoch)
            next(iter(loader))
        cluster.workers[0].end()
        loader.set_epoch(0)
        assert data.digests(loader) == expected
