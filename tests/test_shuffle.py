"""How well `shuffle` mixes data that is sorted by class. `-s` prints the documented figures."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support.cluster import run

CLASSES, BATCH = 1000, 256
PERFECT = CLASSES * (1 - (1 - 1 / CLASSES) ** BATCH)


def mixing(batches):
    """The classes in a batch, as a share of those that a perfect shuffle gives."""
    return np.mean([len(np.unique(labels)) for labels in batches]) / PERFECT


def sparse(folder, shards, records, record_bytes):
    """Shards that take no disk. The order depends on counts and sizes alone."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (records, record_bytes)}
    for shard in range(shards):
        with open(folder / f"{shard:04}.npy", "wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.truncate(file.tell() + records * record_bytes)
    return fb.read_numpy(folder), shards * records


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    return sparse(tmp_path_factory.mktemp("imagenet"), 1024, 1251, 110_000)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return sparse(tmp_path_factory.mktemp("table"), 64, 1_000_000, 500)


@pytest.fixture(scope="module")
def row_groups(tmp_path_factory):
    """As many records as `table` has, with a row group for each of its shards."""
    path = tmp_path_factory.mktemp("row_groups") / "table.parquet"
    row_group = pa.table({"value": np.zeros(1_000_000, bool)})
    with pq.ParquetWriter(path, row_group.schema) as writer:
        for _ in range(64):
            writer.write_table(row_group)
    return fb.read_parquet(path), 64_000_000


def measure(data, loader=fb.Loader, **settings):
    rows, total = data
    pipeline = rows.shuffle(**settings).with_index().select("index").batch(BATCH).take(40)
    return mixing(batch["index"] * CLASSES // total for batch in loader(pipeline))


def test_the_default_mixes_photos_and_tables(make_loader, imagenet, table):
    assert measure(imagenet, make_loader) > 0.6
    assert measure(table, make_loader) > 0.6


@pytest.mark.parametrize(
    ("data", "buffer_size", "block_size", "expected"),
    [
        ("imagenet", None, None, 0.91),
        ("imagenet", None, 1, 1.00),
        ("imagenet", None, 4, 0.77),
        ("imagenet", None, 8, 0.56),
        ("imagenet", None, 64, 0.11),
        ("imagenet", 256, 2, 0.54),
        ("imagenet", 4096, 8, 0.82),
        ("table", None, None, 0.80),
        ("table", None, 4096, 0.28),
        ("table", 10_000, None, 0.67),
        ("table", 10_000, 512, 0.08),
    ],
)
def test_the_documented_trade(request, data, buffer_size, block_size, expected):
    found = measure(request.getfixturevalue(data), buffer_size=buffer_size, block_size=block_size)
    print(f"\n{data}, buffer_size={buffer_size}, block_size={block_size}: {found:.2f}")
    assert found == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("interleave", "expected"),
    [(None, 0.07), (4, 0.27), (8, 0.46), (16, 0.62), (32, 0.74), (64, 0.81)],
)
def test_the_documented_interleave(row_groups, interleave, expected):
    # These are the default sizes for records of 500 bytes, which would take 32 GB to write.
    found = measure(row_groups, buffer_size=268_435, block_size=524, interleave=interleave)
    print(f"\nrow_groups, interleave={interleave}: {found:.2f}")
    assert found == pytest.approx(expected, abs=0.005)


def test_real_labels_mix_over_a_whole_epoch_on_every_rank(tmp_path, make_loader):
    labels = np.arange(100_000) * CLASSES // 100_000
    for shard, part in enumerate(np.split(labels, 4)):
        np.save(tmp_path / f"{shard}.npy", part)
    pipeline = fb.read_numpy(tmp_path).shuffle(8192).batch(BATCH)
    ranks = [[b["data"] for b in make_loader(pipeline, rank=r, world_size=2)] for r in (0, 1)]
    assert min(mixing(batches[:-1]) for batches in ranks) > 0.6
    np.testing.assert_array_equal(np.sort(np.concatenate(ranks[0] + ranks[1])), labels)
    assert mixing(b["data"] for b in fb.Loader(fb.read_numpy(tmp_path).batch(BATCH))) < 0.02


def test_each_epoch_has_new_neighbours(imagenet):
    loader = fb.Loader(imagenet[0].shuffle().with_index().select("index").batch(BATCH).take(4))
    first, second = (np.concatenate([batch["index"] for batch in loader]) for _ in range(2))
    assert len(np.intersect1d(first, second)) < 20


def test_packing_frees_records_from_their_row_groups(tmp_path):
    labels = pa.table({"label": np.arange(20_000) * CLASSES // 20_000})
    pq.write_table(labels, tmp_path / "a.parquet", row_group_size=1000)
    run("pack", tmp_path / "a.parquet", "-o", tmp_path / "packed")

    def quality(rows):
        return mixing(b["label"] for b in list(fb.Loader(rows.shuffle(2000).batch(BATCH)))[:-1])

    assert quality(fb.read_parquet(tmp_path / "a.parquet")) < 0.5
    assert quality(fb.read_tfrecord(tmp_path / "packed").parse_example()) > 0.6
