"""`shuffle(interleave=N)` on compressed shards and row groups."""

import gzip
import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import data
from support.commands import suggested

BLOCKS, BLOCK_RECORDS = 12, 40
RECORDS = BLOCKS * BLOCK_RECORDS
COMPRESS = {"gz": gzip.compress, "zst": lambda plain: pa.compress(plain, "zstd", asbytes=True)}


def write_jsonl(folder, extensions):
    """A shard for each extension, of records whose `id` counts up from 0."""
    for shard, extension in enumerate(extensions):
        ids = range(shard * BLOCK_RECORDS, (shard + 1) * BLOCK_RECORDS)
        text = "".join(json.dumps({"id": number}) + "\n" for number in ids).encode()
        if extension:
            (folder / f"{shard:02}.jsonl.{extension}").write_bytes(COMPRESS[extension](text))
        else:
            (folder / f"{shard:02}.jsonl").write_bytes(text)
    return fb.read_jsonl(folder)


@pytest.fixture(scope="module", params=["gz", "zst", "parquet", "mixed"])
def records(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "parquet":
        for shard, ids in enumerate(np.split(np.arange(RECORDS), 2)):
            table = pa.table({"id": ids})
            pq.write_table(table, folder / f"{shard}.parquet", row_group_size=BLOCK_RECORDS)
        return fb.read_parquet(folder)
    if request.param == "mixed":
        return write_jsonl(folder, ["gz", "", "zst"] * (BLOCKS // 3))
    return write_jsonl(folder, [request.param] * BLOCKS)


def shuffled(records, interleave=4):
    return records.shuffle(80, block_size=3, interleave=interleave)


def test_an_epoch_has_each_record_once_and_a_batch_draws_on_n_blocks(records, make_loader):
    loader = make_loader(shuffled(records).with_index().batch(40))
    epochs = [list(loader), list(loader)]
    for batches in epochs:
        assert sorted(data.ids(batches)) == list(range(RECORDS))
        assert data.ids(batches) == data.ids(batches, "index")
        assert {len(np.unique(batch["id"] // BLOCK_RECORDS)) for batch in batches} == {4}
    assert data.ids(epochs[0]) != data.ids(epochs[1])
    assert data.ids(epochs[0]) == data.ids(fb.Loader(shuffled(records).batch(7)))


def test_a_subset_that_cuts_blocks_is_repeated_whole(records, make_loader):
    ids = data.ids(make_loader(shuffled(records.skip(55).take(300), 3).repeat(2).batch(32)))
    assert sorted(ids[:300]) == sorted(ids[300:]) == list(range(55, 355))
    assert ids[:300] != ids[300:]


def test_a_state_resumes_under_another_layout(records, make_loader):
    unbroken = data.ids(fb.Loader(shuffled(records).batch(16)))
    loader = make_loader(shuffled(records).batch(25))
    seen = data.ids(islice(loader, 7))
    ranks = [make_loader(shuffled(records).batch(8), rank=r, world_size=2) for r in (0, 1)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    for step in zip(*ranks, strict=True):
        seen += data.ids(step)
    assert seen == unbroken


@pytest.mark.parametrize("other", [None, 5])
def test_a_state_refuses_another_interleave(tmp_path, make_loader, other):
    records = write_jsonl(tmp_path, ["gz"] * BLOCKS)
    state = make_loader(shuffled(records).batch(8)).state_dict()
    with pytest.raises(fb.StateError, match="interleave=4"):
        make_loader(shuffled(records, other).batch(8)).load_state_dict(state)


def test_plain_shards_keep_their_order(tmp_path):
    records = write_jsonl(tmp_path, [""] * BLOCKS)
    with_it, without = (fb.Loader(shuffled(records, n).batch(8)) for n in (2, None))
    assert with_it.state_dict() == without.state_dict()
    assert data.ids(with_it) == data.ids(without)


@pytest.mark.parametrize("interleave", [0, -1, 2.5, "all"])
def test_interleave_is_a_positive_integer(tmp_path, interleave):
    with pytest.raises(fb.PipelineError, match="interleave"):
        fb.Loader(write_jsonl(tmp_path, ["gz"]).shuffle(interleave=interleave))


def test_a_loader_warns_once_of_batches_from_few_blocks(tmp_path, make_loader, caplog):
    records = write_jsonl(tmp_path, ["zst"] * BLOCKS)

    def warnings(pipeline):
        caplog.clear()
        loader = make_loader(pipeline.batch(40))
        assert len(list(loader)) == len(list(loader)) == BLOCKS
        return [message for message in caplog.messages if "interleave" in message]

    [warning] = warnings(records.shuffle(80))
    assert "about 2 of its 12 compressed shards; use shuffle(interleave=12)" in warning
    assert warnings(records.shuffle(80, interleave=12)) == []
    assert warnings(records.shuffle()) == []
    assert warnings(records) == []


def test_inspect_suggests_interleave_where_a_window_holds_few_blocks(tmp_path):
    rows = 1 << 20
    table = pa.table({"label": np.zeros(5 * rows, np.int8)})
    pq.write_table(table, tmp_path / "large.parquet", row_group_size=rows)
    pq.write_table(table[:500], tmp_path / "small.parquet", row_group_size=100)
    assert "interleave=5" in suggested(tmp_path / "large.parquet").explain()
    assert "interleave" not in suggested(tmp_path / "small.parquet").explain()
