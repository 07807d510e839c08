"""A worker stays within --memory plus 128 MiB. `bench/promises.py soak` watches for longer."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import forebay as fb
from support import data, operations
from support.cluster import eventually

BUDGET = 96 << 20
SLACK = 128 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four times the budget, in records small enough to be read through windows."""
    return data.write_numbered(tmp_path_factory.mktemp("large"), [12_500] * 8, 4000)


def test_with_a_stalled_rank_and_more_data_than_memory(folder, cluster):
    cluster.start(2, "--memory", BUDGET, threads=2)
    pipeline = data.numbered(folder).shuffle(8000).batch(1000)
    ranks = [fb.Loader(pipeline, service=cluster.address, rank=r, world_size=2) for r in (0, 1)]
    stalled = iter(ranks[1])
    seen = data.ids([next(stalled)]) + data.ids(ranks[0]) + data.ids(stalled)
    assert sorted(seen) == list(range(100_000))
    assert max(worker.peak_memory() for worker in cluster.workers) < BUDGET + SLACK


def test_with_many_jobs(folder, cluster):
    (worker,) = cluster.start(1, "--memory", BUDGET, threads=2).workers
    pipeline = data.numbered(folder).shuffle(4000).batch(1000)

    def read(seed):
        loader = fb.Loader(pipeline, service=cluster.address, seed=seed)
        return loader, len(set(data.ids(islice(loader, 6))))

    with ThreadPoolExecutor(16) as pool:
        assert [count for _, count in list(pool.map(read, range(16)))] == [6000] * 16
    assert worker.peak_memory() < BUDGET + SLACK


def reserved(worker, consumer):
    series = f'forebay_worker_memory_reserved_bytes{{consumer="{consumer}"}}'
    return operations.scrape(worker)[series]


def test_an_ended_jobs_cache_stays_until_another_job_needs_its_room(folder, cluster):
    (worker,) = cluster.start(1, "--memory", BUDGET, *operations.HTTP, threads=2).workers
    with fb.Loader(
        data.numbered(folder).take(20_000).cache().batch(500), service=cluster.address
    ) as first:
        assert len(data.ids(first)) == 20_000
    eventually(lambda: reserved(worker, "batches") == 0)
    cached = reserved(worker, "caches")
    assert 0.4 * BUDGET < cached <= 0.45 * BUDGET

    # Its window takes 40% of the budget, and its batches a good part of the rest.
    second = data.numbered(folder).take(30_000).shuffle(10_000).batch(2500)
    assert sorted(data.ids(fb.Loader(second, service=cluster.address))) == list(range(30_000))
    assert reserved(worker, "caches") < cached
    assert worker.peak_memory() < BUDGET + SLACK


@pytest.mark.parametrize(("shuffled", "batch_size"), [(True, 256), (False, 2)])
def test_with_large_records_side_by_side(tmp_path, cluster, shuffled, batch_size):
    """The mean size says little here: a few blocks hold nearly all the bytes."""
    small = 200_000 if shuffled else 2000
    sizes = [50] * small + [8_000_000] * 30
    data.write_tfrecord(tmp_path / "a.tfrecord", (bytes(size) for size in sizes))
    (worker,) = cluster.start(1, "--memory", BUDGET, threads=2).workers
    records = fb.read_tfrecord(tmp_path / "a.tfrecord")
    pipeline = (records.shuffle(25_000, block_size=32) if shuffled else records).batch(batch_size)
    batches = fb.Loader(pipeline, service=cluster.address)
    assert sorted(len(record) for batch in batches for record in batch["record"]) == sizes
    assert worker.peak_memory() < BUDGET + SLACK


def test_with_several_jobs_that_cache_in_folders(folder, tmp_path, cluster):
    (worker,) = cluster.start(1, "--memory", BUDGET, threads=2).workers

    def read(version):
        cached = data.numbered(folder).cache(tmp_path, version=version)
        loader = fb.Loader(cached.shuffle(8000).batch(500), service=cluster.address)
        return loader, len(set(data.ids(islice(loader, 3))))

    with ThreadPoolExecutor(6) as pool:
        assert [count for _, count in list(pool.map(read, range(6)))] == [1500] * 6
    assert worker.peak_memory() < BUDGET + SLACK


def test_a_window_over_the_budget_is_refused_with_the_size_it_needs(folder, cluster):
    pipeline = data.numbered(folder).shuffle(100_000).batch(8)
    service = cluster.start(1, "--memory", BUDGET).address
    for loader in (fb.Loader(pipeline, service=service), fb.Loader(pipeline, memory=BUDGET)):
        with pytest.raises(fb.PipelineError, match=r"holds 3\d\d MiB.*buffer_size.*--memory"):
            list(loader)


def test_the_order_of_a_huge_window_counts_too(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros(2_000_000, np.uint8))
    pipeline = fb.read_numpy(tmp_path / "rows.npy").shuffle(2_000_000, block_size=1).batch(8)
    with pytest.raises(fb.PipelineError, match="buffer_size"):
        len(fb.Loader(pipeline, memory=BUDGET))


def test_a_worker_that_is_too_small_leaves_the_job_to_the_others(folder, cluster, caplog):
    cluster.start(1, "--memory", "16MiB").start_worker()
    pipeline = data.numbered(folder).take(20_000).shuffle(4000).select("id").batch(500)
    assert sorted(data.ids(fb.Loader(pipeline, service=cluster.address))) == list(range(20_000))
    assert "needs a memory budget" in caplog.text
