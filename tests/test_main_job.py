"""Photos from TFRecord shards to a trainer, through a dispatcher and workers."""

import gc
import threading
import time

import numpy as np
import pytest

import forebay as fb
from support import data
from support.cluster import eventually


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = data.write_images(tmp_path_factory.mktemp("photos"), data.photos(100), shards=3)
    images = data.decoded(folder).shuffle()
    return images.random_resized_crop("image", 224).random_flip("image")


def test_each_epoch_is_complete_and_different(train, make_loader):
    loader = make_loader(train.batch(32))
    epochs = [list(loader) for _ in range(2)]
    assert len(loader) == 4
    for batches in epochs:
        assert [batch["image"].shape for batch in batches] == [
            (rows, 224, 224, 3) for rows in (32, 32, 32, 4)
        ]
        assert batches[0]["image"].dtype == np.uint8
        assert sorted(data.ids(batches, "label")) == list(range(100))
    assert data.ids(epochs[0], "label") != data.ids(epochs[1], "label")
    first = [
        np.concatenate([b["image"] for b in epoch])[data.ids(epoch, "label").index(0)]
        for epoch in epochs
    ]
    assert not np.array_equal(*first)


def test_the_bytes_depend_on_nothing_but_the_seed(train, cluster):
    pipeline = train.normalize("image", [0.5] * 3, [0.25] * 3).channels_first("image").batch(16)

    def read(**options):
        with fb.Loader(pipeline, **{"seed": 5} | options) as loader:
            return data.digests([*loader, *loader])

    expected = read(threads=1)
    assert read(threads=5, prefetch=1) == expected
    assert not set(read(seed=6)) & set(expected)
    cluster.start(workers=1, threads=3)
    assert read(service=cluster.address) == expected
    cluster.start_worker()
    cluster.start_worker(threads=2)
    assert read(service=cluster.address, prefetch=7) == expected


def test_a_record_gets_the_same_draws_whatever_its_batch(train):
    def by_label(size):
        batches = fb.Loader(train.take(20).batch(size))
        return {
            i: x.tobytes() for b in batches for i, x in zip(b["label"], b["image"], strict=True)
        }

    assert by_label(3) == by_label(20)


def test_workers_may_start_before_the_dispatcher(tmp_path, cluster):
    worker = cluster.start_worker(wait=False)
    eventually(lambda: "waiting for the dispatcher" in worker.log())
    cluster.start_dispatcher()
    pipeline = data.numbered(data.write_numbered(tmp_path, [50])).batch(8)
    assert data.ids(fb.Loader(pipeline, service=cluster.address)) == list(range(50))


def test_one_file_feeds_many_workers_and_one_that_joins_takes_work(tmp_path, cluster):
    cluster.start(workers=2)
    pipeline = data.numbered(data.write_numbered(tmp_path, [6000], 1024)).shuffle().batch(20)
    batches = iter(fb.Loader(pipeline, service=cluster.address))
    seen = data.ids(next(batches) for _ in range(20))
    cluster.start_worker()
    for batch in batches:
        seen += batch["id"].tolist()
        time.sleep(0.005)
    assert sorted(seen) == list(range(6000))
    eventually(lambda: all(cluster.records_made()), "all three workers to report work")


def test_a_worker_that_joins_takes_over_batches_that_were_already_asked_for(tmp_path, cluster):
    cluster.start(fault="sleep=8000")
    pipeline = data.numbered(data.write_numbered(tmp_path, [640], 1024)).batch(10)
    loader = fb.Loader(pipeline, service=cluster.address, prefetch=64)
    batches = iter(loader)
    seen = data.ids([next(batches)])
    cluster.start_worker(fault="sleep=8000")
    seen += data.ids(next(batches) for _ in range(50))
    assert seen == list(range(510))
    loader.close()
    time.sleep(1.5)  # for the workers' next reports
    assert max(cluster.records_made()) < 480


def test_arrays_are_writable_and_outlive_the_loader(train, make_loader):
    with make_loader(train.batch(8)) as loader:
        batches = iter(loader)
        kept = next(batches)["image"]
        copy = kept.copy()
        assert len(list(batches)) == 12
    del loader, batches
    gc.collect()
    assert np.array_equal(kept, copy)
    assert kept.flags.writeable
    assert kept.flags.c_contiguous
    assert kept.ctypes.data % 64 == 0
    assert not kept.flags.owndata  # it is the buffer that was filled, not a copy


def test_other_threads_run_while_the_loader_waits(tmp_path, cluster):
    cluster.start_dispatcher()
    pipeline = data.numbered(data.write_numbered(tmp_path, [5])).batch(5)
    starter = threading.Timer(0.5, cluster.start_worker)
    starter.start()
    assert data.ids(fb.Loader(pipeline, service=cluster.address, timeout=30)) == [0, 1, 2, 3, 4]
    starter.join()


def test_a_400_mb_batch_goes_through(tmp_path, cluster):
    cluster.start(1, "--memory", "256MiB")
    pipeline = data.numbered(data.write_numbered(tmp_path, [4], 4_000_000)).repeat(25).batch(100)
    (batch,) = fb.Loader(pipeline, service=cluster.address)
    assert batch["blob"].nbytes == 400_000_000
    assert (batch["blob"].view(np.int64) == batch["id"][:, None]).all()
    assert batch["id"].tolist() == [0, 1, 2, 3] * 25


def test_a_paused_trainer_has_its_prefetch_and_an_idle_worker(train, cluster):
    (worker,) = cluster.start(1, "--memory", "128MiB").workers
    loader = fb.Loader(train.repeat().batch(32), service=cluster.address, prefetch=4)
    next(iter(loader))
    eventually(lambda: loader.stats()["buffered"] == 4)

    def is_idle():
        before = cluster.records_made()
        time.sleep(1.3)
        return cluster.records_made() == before

    eventually(is_idle)
    assert loader.stats()["buffered"] == loader.stats()["prefetch"] == 4
    assert 5 * 32 <= sum(cluster.records_made()) <= 10 * 32
    assert worker.peak_memory() < (128 + 128) << 20


def test_allow_limits_what_may_be_read(tmp_path, cluster):
    inside, sibling = (data.write_numbered(tmp_path / name, [3]) for name in ("in", "in-too"))
    (inside / "link").symlink_to(sibling)
    cluster.allow = inside
    cluster.start()
    assert len(fb.Loader(data.numbered(inside).batch(1), service=cluster.address)) == 3
    for folder in (sibling, inside / ".." / "in-too", inside / "link"):
        with pytest.raises(fb.AccessError, match="--allow"):
            len(fb.Loader(data.numbered(folder).batch(1), service=cluster.address))
