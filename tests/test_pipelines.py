"""Building, checking, saving and explaining pipelines."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import forebay as fb
from support import data

RECORDS = fb.read_tfrecord("nowhere/*.tfrecord")
PARSED = RECORDS.parse_example({"image": data.BYTES, "label": data.INT})
IMAGES = PARSED.decode_image("image")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: PARSED.decode_image("img"), r'decode_image \(stage 2\).*"image", "label"'),
        (lambda: PARSED.resize("image", 8), r"resize \(stage 2\).*decode_image"),
        (lambda: IMAGES.resize("image", 0), r"resize \(stage 3\)"),
        (lambda: IMAGES.random_flip("image", p=2), r"random_flip \(stage 3\)"),
        (lambda: IMAGES.normalize("image", [0.5, 0.5], [1, 1]), r"normalize \(stage 3\)"),
        (lambda: IMAGES.cast("image", "float8"), r"cast \(stage 3\).*float32"),
        (lambda: RECORDS.batch(4).shuffle(), r"shuffle \(stage 2\).*before batch"),
        (lambda: RECORDS.batch(0), r"batch \(stage 1\)"),
        (lambda: RECORDS.take(-1), r"take \(stage 1\)"),
        (lambda: RECORDS.take(object()), "take: .* cannot be an argument"),
        (lambda: RECORDS.parse_example({"a": "int64"}), "parse_example.*FixedLen"),
        (lambda: RECORDS.prefetch(2), "automatic"),
        (lambda: RECORDS.interleave(len), "automatic"),
        (lambda: fb.read_tfrecord(7), "read_tfrecord: 7 is not a path"),
        (lambda: fb.from_arrays({"a": [1], "b": [1, 2]}), '"b" has 2 rows'),
        (lambda: fb.from_arrays({"a": np.ones(2, complex)}), "'a'.*complex128"),
        (lambda: fb.Loader(RECORDS, rank=2, world_size=2), "rank 2 is outside"),
        (lambda: fb.Loader(RECORDS, prefetch=0), "prefetch"),
        (lambda: len(fb.Loader(RECORDS, service="no port")), "host:port"),
    ],
)
def test_a_mistake_is_reported_before_any_work(mistake, words):
    with pytest.raises(fb.PipelineError, match=words):
        mistake()


def test_a_pipeline_survives_a_file_and_a_pickle(tmp_path):
    features = {
        "image": fb.FixedLen([], "bytes", default=b"\xff\0"),
        'odd "name"\n': fb.FixedLen([2], np.float32, default=np.array([np.nan, 1])),
        "tags": fb.VarLen("int64"),
    }
    pipeline = RECORDS.shuffle(np.int64(9)).parse_example(features).decode_image("image")
    pipeline = pipeline.resize("image", (8, 6)).batch(4, pad={"tags": -1}, mask="valid").repeat()
    pipeline.save(tmp_path / "pipeline.toml")
    assert fb.load(tmp_path / "pipeline.toml") == pipeline == pickle.loads(pickle.dumps(pipeline))
    assert pipeline.take(1) != pipeline


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_version_1_file_loads_however_it_was_saved(encoding, newline, tmp_path, monkeypatch):
    text = (Path(__file__).parent / "fixtures/pipeline-v1.toml").read_text()
    (tmp_path / "pipeline.toml").write_text(text, encoding, newline=newline)
    data.write_images(tmp_path / "data", [data.picture(i, (40, 30), "PNG") for i in range(6)])
    monkeypatch.chdir(tmp_path)
    images = data.decoded(Path("data")).shuffle().random_resized_crop("image", 8)
    pipeline = images.random_flip("image").normalize("image", [0.5] * 3, [0.25] * 3).batch(4)
    assert data.digests(fb.Loader(fb.load("pipeline.toml"))) == data.digests(fb.Loader(pipeline))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[source", "line 1"),
        ("", "source"),
        ("source = {kind = 'read_tfrecords', paths = 'a'}", "read_tfrecord"),
        ("source = {kind = 'read_tfrecord', paths = 'a'}\n[[stage]]\nkind = 'shufle'", "shuffle"),
        ("source = {kind = 'read_tfrecord', paths = 'a'}\n[[stage]]\nkind='take'\nm=1", "`m`"),
    ],
)
def test_a_mistake_in_a_file_names_the_file(text, words, tmp_path):
    (tmp_path / "typed.toml").write_text(text)
    with pytest.raises(fb.PipelineError, match=rf"(?s)typed\.toml: .*{words}"):
        fb.load(tmp_path / "typed.toml")


def test_explain_shows_the_data_the_fused_pass_and_the_trainers_part(tmp_path):
    images = data.decoded(data.write_images(tmp_path, [data.picture(0)] * 5)).shuffle()
    images = images.random_resized_crop("image", 8).random_flip("image").select("image")
    lines = images.cast("image", "float32").batch(2).explain().splitlines()
    assert lines[0].startswith("read_tfrecord: 5 records in 1 file,")
    assert lines[1].startswith("order: shuffle(buffer_size=")
    assert any("decode_image" in line and "random_flip" in line for line in lines)
    assert any("trainer" in line and "cast" in line for line in lines)
    assert "not opened" in IMAGES.explain()
    joined = fb.concat([images.take(1), images.take(2)]).repeat(2)
    assert joined.explain().startswith("order: concat.repeat(2)\n")


def test_take_skip_and_repeat(tmp_path, make_loader):
    records = data.numbered(data.write_numbered(tmp_path, [6, 4]))

    def batches(pipeline):
        return [batch["id"].tolist() for batch in make_loader(pipeline)]

    assert batches(records.skip(3).take(5).batch(4)) == [[3, 4, 5, 6], [7]]
    assert batches(records.take(3).repeat(2).batch(4)) == [[0, 1, 2, 0], [1, 2]]
    assert batches(records.batch(4).repeat().skip(2).take(2)) == [[8, 9], [0, 1, 2, 3]]
    assert batches(records.take(0).repeat().batch(4)) == []
    first, second = batches(records.skip(2).shuffle().repeat(2).batch(8))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(2, 10))


def test_from_arrays_takes_arrays_as_people_hold_them(service, caplog):
    big_endian = np.arange(600, dtype=">i4").reshape(100, 6).T
    arrays = {
        "strided": big_endian,
        "flags": [True, False] * 3,
        "text": np.array(list("abcdeé")),
        "blobs": [b"\0" * i for i in range(6)],
        "lists": fb.Ragged(np.arange(5.0), np.array([0, 0, 2, 2, 3, 5, 5])),
    }
    pipeline = pickle.loads(pickle.dumps(fb.from_arrays(arrays).with_index()))
    expected = big_endian.copy()
    big_endian[:] = 0
    (batch,) = fb.Loader(pipeline.batch(6), service=service)
    assert "from_arrays runs in this process" in caplog.text
    assert np.array_equal(batch["strided"], expected)
    assert batch["flags"].tolist() == arrays["flags"]
    assert (batch["text"], batch["blobs"]) == (list("abcdeé"), arrays["blobs"])
    assert batch["lists"].to_list() == [[], [0, 1], [], [2], [3, 4], []]
    assert [record["index"] for record in fb.Loader(pipeline)] == list(range(6))


def test_importing_forebay_imports_no_framework():
    code = "import forebay, sys; print({'numpy', 'torch', 'jax', 'tensorflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("block_size", [1, 3, 50])
def test_shuffled_numbers_are_parsed_where_they_lie_in_their_window(tmp_path, block_size):
    """Each block is a buffer, and the parser has a path of its own for a buffer's last bytes."""
    records = (
        data.example(id=n, big=-(n << 40), half=n / 2, other=b"x" * (n % 9)) for n in range(500)
    )
    rows = fb.read_tfrecord(data.write_tfrecord(tmp_path / "a.tfrecord", records))
    features = {"id": data.INT, "big": data.INT, "half": fb.FixedLen([], "float32")}
    [batch] = rows.shuffle(200, block_size=block_size).parse_example(features).batch(500)
    assert sorted(batch["id"]) == list(range(500))
    assert batch["big"].tolist() == [-(n << 40) for n in batch["id"].tolist()]
    assert batch["half"].tolist() == (batch["id"] / 2).tolist()


def test_small_and_large_batches_arrive_in_order(tmp_path, service):
    """A worker sends small ones together, and large ones alone."""
    sizes = np.random.default_rng(0).choice([0, 10, 5000, 300_000], 600, p=[0.3, 0.4, 0.25, 0.05])
    records = [bytes([number % 256]) * size for number, size in enumerate(sizes)]
    rows = fb.read_tfrecord(data.write_tfrecord(tmp_path / "a.tfrecord", records)).batch(1)
    assert [batch["record"][0] for batch in fb.Loader(rows, service=service)] == records
