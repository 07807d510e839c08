"""The promises that every source keeps, embedded and remote."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import forebay as fb
from support import data
from support.sources import SOURCES, text_of

COUNTS = [70, 1, 0, 93, 39]
TOTAL = sum(COUNTS)


@pytest.fixture(scope="module", params=SOURCES)
def source(request):
    return SOURCES[request.param]


@pytest.fixture(scope="module")
def rows(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    source.write(folder, COUNTS)
    return source.read(folder)


def test_records_come_in_source_order_and_the_length_is_exact(source, rows, make_loader):
    with make_loader(rows.with_index().batch(16)) as loader:
        assert len(loader) == 13
        batches = list(loader)
    assert [len(batch["index"]) for batch in batches] == [16] * 12 + [11]
    assert source.texts(batches) == [text_of(i, 24) for i in range(TOTAL)]
    assert data.ids(batches, "index") == list(range(TOTAL))


@pytest.mark.parametrize("window", [None, 48])
def test_each_epoch_is_a_new_order_of_all_records(source, rows, window, make_loader):
    with make_loader(rows.with_index().shuffle(window).batch(32)) as loader:
        epochs = [list(loader), list(loader)]
    orders = list(map(source.ids, epochs))
    assert orders[0] != orders[1]
    for batches, order in zip(epochs, orders, strict=True):
        assert sorted(order) == list(range(TOTAL))
        assert data.ids(batches, "index") == order
        assert np.mean(np.diff(order) == 1) < 0.2, "neighbours stay together"


def test_ranks_share_an_epoch_in_equal_steps(source, rows, make_loader):
    ranks = [make_loader(rows.shuffle(48).batch(11), rank=r, world_size=3) for r in range(3)]
    shares = list(map(list, ranks))
    assert [*map(len, ranks), *map(len, shares)] == [7] * 6
    assert sorted(i for share in shares for i in source.ids(share)) == list(range(TOTAL))


def test_a_state_resumes_under_any_layout(source, rows, make_loader):
    shuffled = rows.shuffle(48)
    with make_loader(shuffled.batch(16), seed=5) as loader:
        batches = iter(loader)
        for _ in range(5):
            next(batches)
        state = json.loads(json.dumps(loader.state_dict()))
        rest = list(batches)

    def resumed(size, **layout):
        with make_loader(shuffled.batch(size), seed=5, **layout) as loader:
            loader.load_state_dict(state)
            return list(loader)

    assert len(rest) == 8
    assert data.digests(resumed(16)) == data.digests(rest)
    shares = [i for rank in range(2) for i in source.ids(resumed(25, rank=rank, world_size=2))]
    assert sorted(shares) == sorted(source.ids(rest))


def test_embedded_and_remote_give_the_same_bytes(rows, service):
    pipeline = rows.skip(3).shuffle(48).repeat(2).batch(30)
    embedded, remote = (data.digests(fb.Loader(pipeline, service=at)) for at in (None, service))
    assert len(embedded) == 14
    assert embedded == remote


def test_arrays_keep_the_same_promises():
    rows = fb.from_arrays({"id": np.arange(TOTAL)}).shuffle().batch(11)
    ranks = [fb.Loader(rows, rank=rank, world_size=3) for rank in range(3)]
    batches = iter(ranks[0])
    first = next(batches)
    ranks[1].load_state_dict(ranks[0].state_dict())
    whole = [[first, *batches], list(fb.Loader(rows, rank=1, world_size=3)), list(ranks[2])]
    assert [*map(len, ranks), *map(len, whole)] == [7] * 6
    assert Counter(i for share in whole for i in data.ids(share)) == Counter(range(TOTAL))
    assert data.ids(ranks[1]) == data.ids(whole[1][1:]) != sorted(data.ids(whole[1][1:]))


# The data is twelve times the budget. A process that held half of it would fail.
BUDGET, SHARD_ROWS, ROW_BYTES, SHARDS = "24MiB", 64, 32 << 10, 144
MAX_GROWTH = SHARD_ROWS * ROW_BYTES * SHARDS // 2
TRAINER = """
import sys, numpy, forebay as fb
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
before = peak()
loader = fb.Loader(fb.load(sys.argv[1]), memory=sys.argv[2], threads=2)
print(sum(len(batch["index"]) for batch in loader), peak() - before)
"""


# These tests are slow, and the two sources left out are unpacked as others are.
LARGE_SOURCES = [name for name in SOURCES if name not in ("arrow-stream", "text-zstd")]


@pytest.fixture(scope="module", params=LARGE_SOURCES)
def large(request, tmp_path_factory):
    """A pipeline over many links to one shard, which take no room on disk."""
    source, folder = SOURCES[request.param], tmp_path_factory.mktemp("large")
    for path in source.write(folder / "data", [SHARD_ROWS], ROW_BYTES):
        for copy in range(1, SHARDS):
            path.with_name(f"{copy}-{path.name}").hardlink_to(path)
    options = {"size": ROW_BYTES} if source.needs_size else {}
    rows = source.read(folder / "data", **options)
    rows = rows.with_index().shuffle(2 * SHARD_ROWS)
    rows.batch(32).save(folder / "pipeline.toml")
    return folder / "pipeline.toml"


def test_a_workers_memory_is_bounded(large, cluster):
    before = cluster.start(1, "--memory", BUDGET, threads=2).workers[0].peak_memory()
    with fb.Loader(fb.load(large), service=cluster.address) as loader:
        assert len(data.ids(loader, "index")) == SHARD_ROWS * SHARDS
    assert cluster.workers[0].peak_memory() - before < MAX_GROWTH


def test_an_embedded_loaders_memory_is_bounded(large):
    output = subprocess.check_output([sys.executable, "-c", TRAINER, large, BUDGET])
    records, growth = map(int, output.split())
    assert records == SHARD_ROWS * SHARDS
    assert growth < MAX_GROWTH
