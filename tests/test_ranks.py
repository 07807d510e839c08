"""Equal steps on every rank, with nothing dropped or repeated."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import forebay as fb
from support import data
from support.cluster import eventually


def read_ranks(make_loader, pipeline, ranks):
    """Reads the ranks one after another."""
    return [list(make_loader(pipeline, rank=rank, world_size=ranks)) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("counts", "size", "ranks"),
    [([200], 8, 3), ([97], 8, 4), ([0, 5, 0, 60], 7, 5), ([2] * 1500, 128, 2), ([3], 4, 5)],
    ids=["one shard", "short tail", "empty shards", "many shards", "fewer records than ranks"],
)
def test_steps_are_equal_and_records_come_once(counts, size, ranks, tmp_path, make_loader):
    pipeline = data.numbered(data.write_numbered(tmp_path, counts)).shuffle().batch(size)
    epochs = read_ranks(make_loader, pipeline, ranks)
    assert {len(epoch) for epoch in epochs} == {-(-sum(counts) // (size * ranks))}
    assert len(make_loader(pipeline, rank=0, world_size=ranks)) == len(epochs[0])
    assert sorted(i for epoch in epochs for i in data.ids(epoch)) == list(range(sum(counts)))
    assert all(len(batch["id"]) for epoch in epochs for batch in epoch) == (sum(counts) >= ranks)


def test_drop_remainder_keeps_whole_steps(tmp_path, make_loader):
    records = data.numbered(data.write_numbered(tmp_path, [50]))
    epochs = read_ranks(make_loader, records.batch(4, drop_remainder=True), 3)
    assert [[len(batch["id"]) for batch in epoch] for epoch in epochs] == [[4] * 4] * 3
    assert sorted(i for epoch in epochs for i in data.ids(epoch)) == list(range(48))


@pytest.mark.parametrize("records", [2, 26])
def test_a_mask_gives_every_batch_one_shape(records, tmp_path, make_loader):
    images = [data.picture(i, (12, 10), "PNG") for i in range(records)]
    pipeline = data.decoded(data.write_images(tmp_path, images)).cast("image", "float32")
    epochs = read_ranks(make_loader, pipeline.batch(4, mask="valid"), 3)
    batches = [batch for epoch in epochs for batch in epoch]
    assert {(b["image"].shape, b["valid"].dtype.name) for b in batches} == {
        ((4, 10, 12, 3), "bool")
    }
    assert sorted(np.concatenate([b["label"][b["valid"]] for b in batches])) == list(range(records))


def test_a_forced_empty_batch_keeps_its_shape_and_warns(caplog):
    pipeline = fb.from_arrays({"x": np.ones((1, 3))}).batch(2)
    (batch,) = fb.Loader(pipeline, rank=1, world_size=2)
    assert batch["x"].shape == (0, 3)
    assert "batch is empty" in caplog.text


def test_late_slow_stalled_and_doubled_ranks_get_their_own_bytes(tmp_path, service):
    pipeline = data.numbered(data.write_numbered(tmp_path, [400] * 3, 512)).shuffle().batch(10)
    expected = [data.digests(epoch) for epoch in read_ranks(fb.Loader, pipeline, 4)]
    stalled = iter(fb.Loader(pipeline, service=service, rank=3, world_size=4))
    first = next(stalled)

    def read(rank, delay, step_time):
        time.sleep(delay)
        loader = fb.Loader(pipeline, service=service, rank=rank, world_size=4)
        return [time.sleep(step_time) or data.digest(batch) for batch in loader]

    readers = [(0, 0, 0), (0, 0, 0.005), (1, 0.5, 0), (2, 0, 0.02)]
    with ThreadPoolExecutor(len(readers)) as pool:
        streams = list(pool.map(lambda reader: read(*reader), readers))
    assert streams == [expected[rank] for rank, *_ in readers]
    assert data.digests([first, *stalled]) == expected[3]


def test_a_rank_that_lists_other_files_is_refused(tmp_path, service):
    pipeline = data.numbered(data.write_numbered(tmp_path, [10])).batch(2)
    with fb.Loader(pipeline, service=service, rank=0, world_size=2) as first:
        assert len(first) == 3
        data.write_tfrecord(tmp_path / "late.tfrecord", [data.example(id=10, blob=bytes(8))])
        with pytest.raises(fb.DataError, match=r"other data than rank 0.*late\.tfrecord is new"):
            len(fb.Loader(pipeline, service=service, rank=1, world_size=2))


def test_jobs_share_a_worker_fairly_and_are_cleaned_up(tmp_path, cluster):
    cluster.start(fault="sleep=1000")
    records = data.numbered(data.write_numbered(tmp_path, [500])).shuffle().repeat()
    done, stop = {}, threading.Event()

    def read(seed, size, rank, world_size):
        options = {"seed": seed, "rank": rank, "world_size": world_size}
        with fb.Loader(records.batch(size), service=cluster.address, **options) as loader:
            for batch in loader:
                done[seed, rank] = done.get((seed, rank), 0) + len(batch["id"])
                if stop.is_set():
                    return

    def totals():
        return np.array([sum(n for key, n in [*done.items()] if key[0] == job) for job in (0, 1)])

    # The first job has more ranks and larger batches, which must not get it a larger share.
    readers = [(0, 40, 0, 3), (0, 40, 1, 3), (0, 40, 2, 3), (1, 10, 0, 1)]
    with ThreadPoolExecutor(len(readers)) as pool:
        running = [pool.submit(read, *reader) for reader in readers]
        try:
            eventually(lambda: len(done) == len(readers))
            before = totals()
            eventually(lambda: (totals() - before).sum() > 2500)
            shares = totals() - before
            assert len(cluster.status()["jobs"]) == 2
        finally:
            stop.set()
        assert [reader.result() for reader in running] == [None] * 4
    assert 0.3 < shares[0] / shares.sum() < 0.7
    eventually(lambda: cluster.status()["jobs"] == [], "the jobs to be cleaned up")


def test_the_rank_comes_from_the_environment_at_first_use(monkeypatch, caplog):
    pipeline = fb.from_arrays({"id": np.arange(8)}).batch(2)
    loader = fb.Loader(pipeline)
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(fb.PipelineError, match="only one of RANK and WORLD_SIZE"):
        len(loader)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with caplog.at_level(logging.INFO, "forebay"):
        assert data.ids(loader) == [2, 3, 6, 7]
    assert caplog.messages == ["reading as rank 1 of 2, from RANK and WORLD_SIZE"]
    assert data.ids(fb.Loader(pipeline, rank=0, world_size=2)) == [0, 1, 4, 5]
