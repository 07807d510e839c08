"""`collate_fn`."""

import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import data


@pytest.fixture
def rows(tmp_path):
    return data.numbered(data.write_numbered(tmp_path / "rows", [10, 14]))


def test_it_gets_records_of_any_shapes_as_the_stages_left_them(tmp_path, make_loader):
    images = data.decoded(data.write_images(tmp_path, data.photos(5))).normalize("image", 0.5, 0.2)
    expected = list(images)
    assert len({record["image"].shape for record in expected}) > 1
    first, second = make_loader(images.batch(3), collate_fn=lambda records: records)
    assert (len(first), len(second)) == (3, 2)
    for record, alone in zip(first + second, expected, strict=True):
        np.testing.assert_equal(record, alone)


def test_missing_values_and_lists_come_as_map_gets_them(tmp_path, make_loader):
    columns = {"count": [1, None], "real": [None, 0.5], "text": [None, "é"], "list": [[1, 2], []]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    [records] = make_loader(fb.read_parquet(tmp_path / "a.parquet").batch(2), collate_fn=list)
    np.testing.assert_equal(
        records,
        [
            {"count": 1, "real": np.nan, "text": None, "list": np.array([1, 2])},
            {"count": None, "real": 0.5, "text": "é", "list": np.array([], np.int64)},
        ],
    )


@pytest.mark.parametrize("result", [None, {}, ValueError("no error"), (1, [2])])
def test_what_it_returns_is_the_batch(rows, result):
    loader = fb.Loader(rows.batch(10), collate_fn=lambda records: result)
    assert list(loader) == [result] * 3
    assert list(loader.synthetic(2)) == [result] * 2


def test_it_follows_a_mask_and_a_map_of_batches(rows):
    def valid(records):
        return [bool(record["valid"]) for record in records]

    assert list(fb.Loader(rows.take(2).batch(3, mask="valid"), collate_fn=valid)) == [
        [True, True, False]
    ]
    doubled = rows.take(2).batch(2).map(lambda batch: {"id": np.tile(batch["id"], 2)})
    assert list(fb.Loader(doubled, collate_fn=len)) == [4]


def test_its_draws_follow_the_position_and_leave_the_trainers_alone(rows, make_loader):
    def noise(records):
        return random.random(), np.random.rand()

    loader = make_loader(rows.batch(4), collate_fn=noise)
    random.seed(1)
    first, second = list(loader), list(loader)
    assert random.random() == random.Random(1).random()
    assert len(set(np.ravel(first + second))) == 24

    stopped = fb.Loader(rows.batch(4), collate_fn=noise)
    assert list(islice(stopped, 2)) == first[:2]
    loader.load_state_dict(stopped.state_dict())
    assert list(loader) == first[2:]


def test_ctrl_c_in_it_loses_no_batch_and_its_errors_are_its_own(rows):
    faults = [KeyboardInterrupt()]

    def collate(records):
        if faults:
            raise faults.pop()
        return int(records[0]["id"])

    loader = fb.Loader(rows.batch(8), collate_fn=collate)
    batches = iter(loader)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert (loader.remaining, next(batches)) == (3, 0)
    faults.append(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_mistakes_are_explained(rows):
    with pytest.raises(fb.PipelineError, match=r"no records.*drop_remainder"):
        list(fb.Loader(rows.take(3).batch(1), rank=1, world_size=2, collate_fn=lambda own: own[0]))
    with pytest.raises(fb.PipelineError, match="add batch"):
        fb.Loader(rows, collate_fn=list)
    with pytest.raises(fb.PipelineError, match="must be a function"):
        fb.Loader(rows.batch(2), collate_fn="default")
