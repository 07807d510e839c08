"""`random_split`, `sliding_window`, `balance` and `bucket`, and where each may stand."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import data, functions
from support.composed import write_rows


def stored(folder, shards=3, **columns):
    """Parquet files with these columns, and a running `id`."""
    table = pa.table(columns)
    table = table.append_column("id", pa.array(range(len(table))))
    size = -(-len(table) // shards)
    for shard in range(shards):
        pq.write_table(table[shard * size :][:size], folder / f"{shard}.parquet")
    return fb.read_parquet(folder)


def test_a_split_is_exact_disjoint_and_the_same_under_every_seed_and_epoch(tmp_path, make_loader):
    parts = stored(tmp_path, x=np.zeros(1001)).shuffle().random_split([0.8, 0.1, 0.1])
    members = [sorted(data.ids(part.batch(64))) for part in parts]
    assert [len(own) for own in members] == [801, 100, 100]
    assert sorted(id for own in members for id in own) == list(range(1001))
    for seed in (1, 2):
        loader = make_loader(parts[1].batch(64), seed=seed)
        epochs = [data.ids(loader), data.ids(loader)]
        assert epochs[0] != epochs[1]
        assert sorted(epochs[0]) == sorted(epochs[1]) == members[1]


def test_a_split_has_its_own_seed_and_takes_counts():
    rows = fb.from_arrays({"id": np.arange(100)})
    first, second = (rows.random_split([90, 10], seed=seed)[1] for seed in (0, 1))
    assert len(first) == 10
    assert data.ids(first.batch(10)) != data.ids(second.batch(10))
    with pytest.raises(fb.PipelineError, match="add up to 99, but there are 100 records"):
        len(rows.random_split([90, 9])[0])


def test_a_split_keeps_each_value_together_across_inputs(tmp_path, make_loader):
    users = np.random.default_rng(0).integers(0, 500, 6000)
    rows = [{"id": id, "user": f"u{user}"} for id, user in enumerate(users)]
    first = fb.read_jsonl(write_rows(tmp_path / "a.jsonl", rows[:2000]))
    second = fb.read_parquet(write_rows(tmp_path / "b.parquet", rows[2000:]))
    parts = fb.concat([first, second]).random_split([0.9, 0.1], by="user")
    train, valid = (data.ids(make_loader(part.batch(500))) for part in parts)
    assert sorted(train + valid) == list(range(6000))
    assert abs(len(valid) - 600) < 20
    assert not set(users[train]) & set(users[valid])


def test_windows_stay_within_a_shard_and_a_value(tmp_path, make_loader):
    users = [0, 0, 0, 0, 1, 1, 2, 2, 2, 2, 2, 2, 2, 0, 0, 0]
    rows = stored(tmp_path, 2, user=users, name=[f"n{id}" for id in range(16)])

    def windows(**options):
        return data.ids(make_loader(rows.sliding_window(3, **options).batch(4)))

    assert [own[0] for own in windows()] == [0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13]
    assert windows(stride=4) == [[0, 1, 2], [4, 5, 6], [8, 9, 10], [12, 13, 14]]
    assert windows(stride=2, by="user") == [[0, 1, 2], [8, 9, 10], [10, 11, 12], [13, 14, 15]]
    batch = next(iter(make_loader(rows.sliding_window(2).batch(2))))
    assert batch["name"].to_list() == [["n0", "n1"], ["n1", "n2"]]


def test_windows_hold_what_earlier_stages_made(tmp_path, make_loader):
    frames = data.decoded(
        data.write_images(tmp_path, [data.picture(i, (32, 24)) for i in range(6)])
    )
    frames = frames.resize("image", (8, 8))
    pixels = next(iter(frames.batch(6)))["image"]
    (batch,) = make_loader(frames.sliding_window(4).shuffle().batch(3))
    assert batch["image"].shape == (3, 4, 8, 8, 3)
    assert np.array_equal(batch["image"], pixels[batch["label"]])


def test_windows_of_decoded_images_stay_within_the_memory(tmp_path, cluster):
    frame = data.picture(0, (512, 512), quality=5)
    clips = stored(tmp_path, 1, image=[frame] * 2000).decode_image("image").sliding_window(4)
    (worker,) = cluster.start(1, "--memory", "128MiB").workers
    loader = fb.Loader(clips.shuffle().batch(2).take(5), service=cluster.address)
    assert [batch["image"].shape for batch in loader] == [(2, 4, 512, 512, 3)] * 5
    assert worker.peak_memory() < 256 << 20


def test_a_window_with_a_bad_record_is_a_bad_record(tmp_path, make_loader):
    rows = stored(tmp_path, 1, x=[1, 2, 3, 999, 5, 6, 7]).cast("x", "uint8").sliding_window(2)
    with pytest.raises(fb.DataError, match=r"record 3.*999 does not fit"):
        list(make_loader(rows.batch(8)))
    loader = make_loader(rows.skip_errors().batch(8))
    assert data.ids(loader) == [[0, 1], [1, 2], [4, 5], [5, 6]]
    assert ["holds the bad record 3" in str(error) for error in loader.errors] == [True, True]


def test_balance_gives_each_batch_its_shares_and_wastes_no_common_record(tmp_path, make_loader):
    labels = np.array(["common"] * 900 + ["rare"] * 90 + ["scarce"] * 10)
    loader = make_loader(stored(tmp_path, label=labels).balance("label").shuffle().batch(30))
    batches = [*loader, *loader]
    assert len(loader) == 34
    assert all(set(Counter(own["label"]).values()) == {10} for own in batches[:33])
    seen = Counter(data.ids(batches))
    assert {count for id, count in seen.items() if id < 900} == {1}
    assert {seen[id] for id in range(990, 1000)} <= {66, 67}


@pytest.mark.parametrize(
    "values", [[False, True], [-1, 7], [0.1, 2.0], ["a", "é"], [b"a", b"b"]], ids=str
)
def test_balance_takes_weights_by_value(tmp_path, values):
    rows = stored(tmp_path, label=[values[0]] * 90 + [values[1]] * 10)
    ids = data.ids(rows.balance("label", dict(zip(values, [1, 3], strict=True))).batch(100))
    assert sum(id >= 90 for id in ids) == 75


def test_balance_says_what_is_wrong_with_its_values(tmp_path):
    rows = stored(tmp_path, label=[1, 2, 2], maybe=[1.0, None, 2.0], tags=[[1], [2], []])
    for field, weights, message in [
        ("label", {1: 1}, 'values with no weight: "2"'),
        ("label", {1: 1, 2: 1, 3: 1}, 'a weight for "3", but the values of "label" are "1", "2"'),
        ("maybe", None, r"1\.parquet, record 0.*missing; add fill_null"),
        ("tags", None, "one value for each record"),
    ]:
        with pytest.raises(fb.ForebayError, match=message):
            len(rows.balance(field, weights))
    with pytest.raises(fb.PipelineError, match="32768"):
        len(fb.from_arrays({"id": np.arange(40_000)}).balance("id"))


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    lengths = np.random.default_rng(0).lognormal(4, 1, 20_000).astype(np.int32) + 1
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int8))
    return stored(tmp_path_factory.mktemp("documents"), tokens=tokens).shuffle()


def padding(batches):
    tokens = [batch["tokens"] for batch in batches]
    return 1 - sum(own.sum() for own in tokens) / sum(own.size for own in tokens)


def test_buckets_leave_little_padding(documents, make_loader):
    assert padding(make_loader(documents.batch(32, pad={"tokens": 0}))) > 0.6
    loader = make_loader(documents.bucket("tokens").batch(32, pad={"tokens": 0}))
    epochs = [list(loader), list(loader)]
    assert padding(epochs[0]) < 0.1
    assert sorted(data.ids(epochs[0])) == list(range(20_000))
    widths = [[batch["tokens"].shape[1] for batch in epoch] for epoch in epochs]
    assert widths[0] != widths[1]
    assert abs(np.corrcoef(widths[0], range(625))[0, 1]) < 0.4


def test_ranks_get_similar_lengths_at_each_step(documents):
    pipeline = documents.bucket("tokens", 64).batch(16, pad={"tokens": 0})
    ranks = [fb.Loader(pipeline, rank=rank, world_size=4) for rank in range(4)]
    widths = np.array([[batch["tokens"].shape[1] for batch in rank] for rank in ranks])
    assert widths.sum() / (4 * widths.max(axis=0).sum()) > 0.9


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.batch(2).filter("id > 0"), "move it before batch"),
        (lambda p: p.shuffle().take(5).filter("id > 0"), "before that take or skip"),
        (lambda p: p.balance("id").random_split([0.5, 0.5]), "move it before balance"),
        (lambda p: fb.mix({"a": p}, {"a": 1}).filter("id > 0"), "add it to each input"),
        (lambda p: p.bucket("id").shuffle(), "move it before bucket"),
        (lambda p: p.shuffle().sliding_window(2), "source order"),
        (lambda p: p.sliding_window(2).sliding_window(2), "sliding_window"),
        (lambda p: p.sliding_window(2, stride=0), "stride must be at least 1"),
        (lambda p: p.map(functions.draw).filter("id > 0"), "random"),
        (lambda p: p.random_split([0.5, 0.4]), "add up to 0.9"),
        (lambda p: p.bucket("id", 2**20 + 1), "size must be from 1 to"),
        (lambda p: p.bucket("length"), '"length"'),
    ],
)
def test_a_misplaced_or_mistaken_stage_is_refused_with_its_remedy(build, message):
    with pytest.raises(fb.PipelineError, match=message):
        len(build(fb.from_arrays({"id": np.arange(10)})))
