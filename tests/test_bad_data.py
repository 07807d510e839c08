"""A bad record is a DataError that names its file and number, and the worker lives on."""

import pickle

import pytest

import forebay as fb
from support import data

BAD = 7


def flip_a_bit(records):
    frames = [bytearray(data.framed(record)) for record in records]
    frames[BAD][40] ^= 1
    return b"".join(frames)


def break_a_length(records):
    frames = [bytearray(data.framed(record)) for record in records]
    frames[BAD][2] ^= 1
    return b"".join(frames)


def cut(records):
    return b"".join(map(data.framed, records[: BAD + 1]))[:-30]


def replace_with(record):
    return lambda records: b"".join(map(data.framed, [*records[:BAD], record, *records[BAD + 1 :]]))


DAMAGE = {
    "checksum": (flip_a_bit, "checksum"),
    "length": (break_a_length, "checksum|length"),
    "cut shard": (cut, "cut|truncated"),
    "missing feature": (replace_with(data.example(image=data.picture(0))), "label"),
    "wrong type": (replace_with(data.example(image=data.picture(0), label=1.5)), "label"),
    "no example": (replace_with(b"\xff" * 20), "Example"),
    "no image": (replace_with(data.example(image=b"<html>", label=1)), "image"),
    "cut image": (replace_with(data.example(image=data.picture(0)[:-900], label=1)), "image"),
}


@pytest.fixture
def damaged(tmp_path):
    def write(damage):
        records = [data.example(image=data.picture(i, (64, 48)), label=i) for i in range(24)]
        data.write_tfrecord(tmp_path / "a.tfrecord", records[:12])
        (tmp_path / "b.tfrecord").write_bytes(damage(records[12:]))
        return data.decoded(tmp_path).shuffle().random_resized_crop("image", 16)

    return write


@pytest.mark.parametrize("kind", DAMAGE)
def test_the_error_names_file_and_record(kind, damaged, tmp_path, make_loader):
    damage, words = DAMAGE[kind]
    with pytest.raises(fb.DataError, match=words) as caught:
        list(make_loader(damaged(damage).batch(5)))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.record) == (str(tmp_path / "b.tfrecord"), BAD)
    assert f"b.tfrecord, record {BAD}:" in str(error)
    (tmp_path / "b.tfrecord").unlink()
    assert data.ids(make_loader(data.decoded(tmp_path).batch(5)), "label") == list(range(12))


@pytest.mark.parametrize("kind", ["checksum", "missing feature", "cut image"])
def test_skipping_costs_one_record_and_moves_no_other(kind, damaged, make_loader):
    valid = damaged(lambda records: b"".join(map(data.framed, records)))
    expected = [batch["label"].tolist() for batch in fb.Loader(valid.batch(5))]
    loader = make_loader(damaged(DAMAGE[kind][0]).skip_errors().batch(5))
    batches = [batch["label"].tolist() for batch in loader]
    assert batches == [[label for label in batch if label != 12 + BAD] for batch in expected]
    assert [error.record for error in loader.errors] == [BAD]


def test_the_skip_limit_counts_over_an_epoch(tmp_path, make_loader):
    records = [data.example(id=i) if i % 10 else b"\xff" for i in range(40)]
    records = fb.read_tfrecord(data.write_tfrecord(tmp_path / "a.tfrecord", records))
    records = records.parse_example({"id": data.INT})
    loader = make_loader(records.skip_errors(4).batch(10))
    assert [len(data.ids(loader)) for _ in range(2)] == [36, 36]
    with pytest.raises(fb.DataError, match="record 30: more than 3 bad records"):
        list(make_loader(records.skip_errors(3).batch(10)))


def test_batches_before_the_bad_one_arrive(damaged, tmp_path, make_loader):
    damaged(flip_a_bit)
    batches = iter(make_loader(data.decoded(tmp_path).batch(6)))
    assert data.ids((next(batches) for _ in range(3)), "label") == list(range(18))
    with pytest.raises(fb.DataError):
        next(batches)


def test_a_file_replaced_mid_job_is_an_error(tmp_path, make_loader):
    loader = make_loader(data.numbered(data.write_numbered(tmp_path, [40, 40])).batch(4))
    assert len(loader) == 20
    data.write_numbered(tmp_path, [41, 41])
    with pytest.raises(fb.DataError, match=r"changed|replaced"):
        list(loader)


def test_a_glob_that_matches_nothing_is_an_error(tmp_path, make_loader):
    with pytest.raises(fb.ForebayError, match=r"nothing-\*"):
        len(make_loader(fb.read_tfrecord(tmp_path / "nothing-*").batch(1)))


def test_no_batch_follows_the_one_that_passes_the_skip_limit(tmp_path, make_loader):
    records = [b"\xff" if i in (1, 5) else data.example(id=i) for i in range(12)]
    records = fb.read_tfrecord(data.write_tfrecord(tmp_path / "a.tfrecord", records))
    loader = make_loader(records.parse_example({"id": data.INT}).skip_errors(1).batch(4))
    batches = iter(loader)
    assert data.ids([next(batches)]) == [0, 2, 3]
    for _ in range(2):
        with pytest.raises(fb.DataError, match="record 5: more than 1"):
            next(batches)
        assert loader.remaining == 2
    assert data.ids([next(iter(loader))]) == [0, 2, 3]


def test_a_bad_record_counts_once_however_often_it_is_repeated(tmp_path):
    records = [data.example(id=i) if i % 2 else b"\xff" for i in range(400)]
    records = fb.read_tfrecord(data.write_tfrecord(tmp_path / "a.tfrecord", records))
    loader = fb.Loader(records.parse_example({"id": data.INT}).skip_errors(200).repeat(3).batch(8))
    assert len(data.ids(loader)) == 600
    assert [error.record for error in loader.errors] == list(range(0, 400, 2))
