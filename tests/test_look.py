"""`len`, indexing, iteration, `head` and `schema` of a pipeline, against what a loader gives."""

import copy
import gzip
import itertools
import multiprocessing
import pickle
import random

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support.cluster import eventually
from support.data import example, framed, numbered, write_numbered, write_tfrecord

NOWHERE = fb.read_csv("/no/such/folder/*.csv")


def loaded(pipeline, limit=None):
    with fb.Loader(pipeline, rank=0, world_size=1, service="") as loader:
        return plain(itertools.islice(iter(loader), limit))


def plain(items):
    return [{name: np.asarray(value).tolist() for name, value in item.items()} for item in items]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The ids from 0 to 59, in each way that records are read."""
    folder = tmp_path_factory.mktemp("look")
    write_numbered(folder, [25, 0, 35])
    pq.write_table(pa.table({"id": range(60)}), folder / "a.parquet", row_group_size=13)
    for shard in range(3):
        lines = "".join(f'{{"id": {20 * shard + row}}}\n' for row in range(20))
        (folder / f"{shard}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    return [
        fb.from_arrays({"id": np.arange(60)}),
        numbered(folder).select("id"),
        fb.read_parquet(folder / "a.parquet"),
        fb.read_jsonl(folder / "*.jsonl.gz"),
    ]


def random_pipeline(pipeline, rng):
    def cut(pipeline, most):
        pipeline = pipeline.skip(rng.randrange(most)) if rng.random() < 0.4 else pipeline
        return pipeline.take(rng.randrange(most * 6)) if rng.random() < 0.3 else pipeline

    pipeline = cut(pipeline, 12)
    if rng.random() < 0.6:
        shuffled = pipeline.shuffle(16, block_size=4, interleave=rng.choice([None, 2]))
        pipeline = cut(shuffled, 12)
    if rng.random() < 0.3:
        pipeline = cut(pipeline.repeat(rng.choice([None, 2])), 30)
    if rng.random() < 0.7:
        options = rng.choice([{}, {"drop_remainder": True}, {"mask": "valid"}])
        pipeline = cut(pipeline.batch(rng.randint(1, 9), **options), 4)
        if rng.random() < 0.5:
            pipeline = cut(pipeline.repeat(rng.choice([None, 3])), 20)
    return pipeline


@pytest.mark.parametrize("seed", range(80))
def test_a_look_shows_what_a_loader_gives(sources, seed):
    rng = random.Random(seed)
    pipeline = random_pipeline(sources[seed % 4], rng)
    with fb.Loader(pipeline, service="") as loader:
        is_endless = loader.remaining is None
    expected = loaded(pipeline, 100 if is_endless else None)
    assert plain(pipeline.head()) == expected[:5]
    assert plain(itertools.islice(pipeline, 100)) == expected[:100]
    for index in rng.sample(range(len(expected)), min(4, len(expected))):
        assert plain([pipeline[index]]) == [expected[index]]
    if is_endless:
        return
    assert len(pipeline) == len(expected)
    assert plain(pipeline.head(10**15)) == expected
    if expected:
        assert plain([pipeline[-1], pipeline[-len(expected)]]) == [expected[-1], expected[0]]
    for index in (len(expected), -len(expected) - 1, 2**63 - 1, 2**70):
        with pytest.raises(IndexError, match=f"pipeline of {len(expected)} "):
            pipeline[index]
    ids = [i for item in expected for i in np.asarray(item["id"])[item.get("valid", True)].flat]
    summary = pipeline.describe()
    assert list(summary) == ["id"]
    assert summary["id"]["count"] == len(ids)
    assert summary["id"]["mean"] == (pytest.approx(np.mean(ids)) if ids else None)


def test_random_draws_are_the_loaders():
    images = np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), np.uint8)
    pipeline = fb.from_arrays({"x": images}).shuffle().random_crop("x", 4).repeat(2)
    pipeline = pipeline.normalize("x", 0.5, 0.2).batch(4)
    assert plain(pipeline[index] for index in range(5)) == loaded(pipeline)


def test_ranks_and_services_are_ignored(sources, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("FOREBAY_SERVICE", "not an address")
    pipeline = sources[1].batch(10)
    assert len(pipeline) == len(list(pipeline)) == 6
    assert pipeline[np.int64(1)]["id"].tolist() == list(range(10, 20))
    assert pipeline.describe()["id"]["count"] == 60


def test_an_endless_pipeline_has_items_but_no_end(sources):
    pipeline = sources[0].batch(7).repeat()
    assert pipeline[9 * 10**12 + 8]["id"].tolist() == [56, 57, 58, 59]
    with pytest.raises(TypeError, match="without end"):
        len(pipeline)
    with pytest.raises(IndexError, match="without end"):
        pipeline[-1]
    with pytest.raises(fb.PipelineError, match="before repeat"):
        pipeline.describe()


@pytest.mark.parametrize(
    ("key", "remedy"), [(slice(3), "take"), ("id", r"select\('id'\)"), (1.0, "one integer")]
)
def test_other_keys_say_what_to_use(key, remedy):
    with pytest.raises(TypeError, match=remedy):
        NOWHERE[key]


def test_head_takes_a_count(sources):
    assert sources[1].head(0) == []
    with pytest.raises(fb.PipelineError, match="whole number"):
        NOWHERE.head(-1)


def test_what_needed_no_data_still_needs_none():
    other = NOWHERE.batch(2)
    assert NOWHERE
    assert iter(NOWHERE)
    assert {NOWHERE: 1}[copy.deepcopy(NOWHERE)]
    assert pickle.loads(pickle.dumps(other)) == other
    assert np.array([NOWHERE, other]).tolist() == [NOWHERE, other]
    assert np.random.default_rng(0).choice([other, other]) == other
    with pytest.raises(TypeError, match="schema"):
        _ = "id" in NOWHERE
    with pytest.raises(fb.PipelineError, match="is not a path"):
        fb.read_csv(NOWHERE)
    with pytest.raises(fb.PipelineError, match="from_arrays: field 'x'"):
        fb.from_arrays({"x": NOWHERE})
    with pytest.raises(fb.PipelineError, match="cannot be an argument"):
        other.select(NOWHERE)


def test_a_skipped_record_keeps_its_index(tmp_path):
    records = [example(id=0), b"\xff", example(id=2), b"\xff", example(id=4), example(id=5)]
    rows = fb.read_tfrecord(write_tfrecord(tmp_path / "a.tfrecord", records))
    rows = rows.parse_example({"id": fb.FixedLen([], "int64")})
    pipeline = rows.skip_errors()
    assert len(pipeline) == 6
    assert pipeline[2]["id"] == 2
    assert plain(pipeline.head(3)) == loaded(pipeline, 3) == [{"id": 0}, {"id": 2}, {"id": 4}]
    assert pipeline.batch(3)[0]["id"].tolist() == [0, 2]
    assert pipeline.describe()["id"]["count"] == 4
    assert list(pipeline.skip(1).map(lambda row: {"x": row["id"]}).batch(2).schema) == ["x"]
    with pytest.raises(fb.DataError, match="leaves out item 1") as raised:
        pipeline[1]
    assert raised.value.record == 1
    for look in (rows.skip_errors(1).head, rows.skip_errors(1).describe):
        with pytest.raises(fb.DataError, match="more than 1 bad"):
            look()


def test_the_schema_is_that_of_one_record(tmp_path):
    table = pa.table({"n": pa.array([1], pa.int16()), "s": ["a"], "l": [[1.5]], "image": [b""]})
    pq.write_table(table, tmp_path / "a.parquet")
    rows = fb.read_parquet(tmp_path / "a.parquet").decode_image("image")
    assert repr(rows.schema) == (
        "Schema({'n': int16, 's': str, 'l': float64[ragged], 'image': uint8[?, ?, 3]})"
    )
    schema = rows.resize("image", (4, 6)).batch(2, pad={"l": 0}, mask="valid").schema
    assert {name: (field.dtype, field.shape) for name, field in schema.items()} == {
        "n": ("int16", ()),
        "s": ("str", ()),
        "l": ("float64", (None,)),
        "image": ("uint8", (4, 6, 3)),
        "valid": ("bool", ()),
    }
    assert rows.schema["l"].ragged
    assert not schema["l"].ragged


def test_functions_see_only_the_records_that_are_asked_for(sources):
    seen = []

    def note(row):
        seen.append(row["id"].tolist())
        return {"pair": np.zeros((*row["id"].shape, 2), np.float32)}

    def calls(look):
        seen.clear()
        look()
        return [own for own, _ in itertools.groupby(sorted(seen))]  # some are tried twice

    records, batches = sources[1].map(note).batch(3), sources[1].batch(3).map(note)
    assert calls(lambda: len(records)) == []
    assert calls(lambda: records.schema) == [0]
    assert calls(lambda: records.head(2)) == [0, 1, 2, 3, 4, 5]
    assert calls(lambda: records[-1]) == [57, 58, 59]
    assert calls(lambda: batches.schema) == [[0, 1, 2]]
    assert repr(records.schema) == repr(batches.schema) == "Schema({'pair': float32[2]})"
    with pytest.raises(fb.PipelineError, match="there is none"):
        _ = records.take(0).schema


def bytes_read(look):
    before = psutil.Process().io_counters().read_chars
    look()
    return psutil.Process().io_counters().read_chars - before


@pytest.mark.skipif(not psutil.LINUX, reason="it counts the bytes that Linux saw being read")
def test_little_is_read_of_shuffled_data(tmp_path):
    rng = np.random.default_rng(0)
    for shard in range(8):
        data = b"".join(framed(rng.bytes(1000)) for _ in range(1000))
        (tmp_path / f"{shard}.tfrecord").write_bytes(data)
        (tmp_path / f"{shard}.gz").write_bytes(gzip.compress(data, 1))
    shuffled = fb.read_tfrecord(tmp_path / "*.tfrecord").shuffle()
    packed = fb.read_tfrecord(tmp_path / "*.gz").shuffle()
    assert len(shuffled.head(1)) == len(packed.head(1)) == 1
    for look in (shuffled.__len__, lambda: shuffled.schema, shuffled.head, lambda: shuffled[5000]):
        assert bytes_read(look) < 300_000
    assert bytes_read(lambda: packed[5500]) < 1_900_000  # one shard of the eight


def test_changed_files_are_seen(tmp_path, monkeypatch):
    for folder, first in (("a", 1), ("b", 7)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "1.csv").write_text(f"x\n{first}\n")
    monkeypatch.chdir(tmp_path / "b")
    pipeline = fb.read_csv("*.csv")
    assert pipeline[0]["x"] == 7
    monkeypatch.chdir(tmp_path / "a")
    assert pipeline[0]["x"] == 1
    (tmp_path / "a/1.csv").write_text("x\n22\n")
    assert pipeline[0]["x"] == 22
    (tmp_path / "a/2.csv").write_text("x\n3\n")
    assert pipeline[1]["x"] == 3
    (tmp_path / "a/3.csv").write_text("x\n4\n")
    assert len(pipeline) == 3
    (tmp_path / "a/0.csv").write_text("x\n5\n")
    eventually(lambda: pipeline[0]["x"] == 5)


def test_no_thread_is_left(sources):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    for pipeline in sources:
        assert len(pipeline)
        assert pipeline[3]
        assert pipeline.head()
        assert pipeline.describe()
        assert next(iter(pipeline))
    eventually(lambda: threads() <= before)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_look_too(sources):
    pipeline, context = sources[1], multiprocessing.get_context("fork")
    assert pipeline[3]["id"] == 3
    results = context.Queue()
    child = context.Process(target=lambda: results.put((pipeline[4]["id"], len(pipeline))))
    child.start()
    assert results.get(timeout=60) == (4, 60)
    child.join()
