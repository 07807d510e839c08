"""Measuring: done once, shared by the fleet, continued, and reading no more than it has to."""

import json
import random
import re
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb
from support import data, functions
from support.cluster import eventually
from support.composed import write_rows
from support.sources import parquet


def lines(ids):
    return "".join(json.dumps({"id": id, "user": id // 5}) + "\n" for id in ids).encode()


def count(pipeline, make_loader=fb.Loader, **options):
    with make_loader(pipeline.batch(1), **options) as loader:
        return len(loader)


@pytest.fixture(params=["embedded", "remote"])
def new_loader(request, cluster, store, tmp_path):
    """`fb.Loader` with nothing kept but the folder `index`: on a service, all servers are new."""

    def remote(pipeline):
        for server in cluster.servers:
            server.end()
        cluster.start_dispatcher("--allow", store.url, "--index", tmp_path / "index")
        cluster.start_worker(*functions.FLAGS, env=functions.ENV, threads=4)
        return fb.Loader(pipeline, service=cluster.address, timeout=30)

    embedded = partial(fb.Loader, index=tmp_path / "index", threads=4, timeout=30)
    return embedded if request.param == "embedded" else remote


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """Takes the calls of `functions.noted` so far, as its parent process and the record's id."""
    path = tmp_path / "notes"
    path.touch()
    monkeypatch.setenv("NOTES", str(path))
    with open(path) as file:
        # A record that is tried again, to see that the function is repeatable, counts once.
        yield lambda: list(dict.fromkeys(tuple(map(int, line.split())) for line in file))


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "data").mkdir()
    for shard in range(8):
        (tmp_path / f"data/{shard}.jsonl").write_bytes(lines(range(30 * shard, 30 * shard + 30)))
    return fb.read_jsonl(tmp_path / "data")


def test_a_second_open_reads_no_records(store, new_loader):
    rows = fb.read_jsonl([store.add(f"{n}.jsonl", lines(range(n, 200, 2))) for n in range(2)])
    kept = rows.filter("id % 4 < 2").random_split([0.75, 0.25], by="user")[0]
    balanced = kept.balance("user").shuffle()
    first = count(balanced.bucket("id", 8), new_loader)
    assert 70 <= first <= 80
    assert store.take_bytes()
    assert count(balanced.bucket("id", 16), new_loader) == count(kept, new_loader) == first
    assert not store.take_bytes()


def test_the_parts_of_a_split_share_their_measurement(store, tmp_path):
    rows = fb.read_jsonl(store.add("a.jsonl", lines(range(100))))
    assert count(rows.random_split([0.8, 0.2], by="user")[0]) == 80
    store.take_bytes()
    assert [count(part) for part in rows.random_split([0.5, 0.3, 0.2], by="user")] == [50, 30, 20]
    assert not store.take_bytes()


def test_only_a_new_or_changed_file_is_measured_again(rows, tmp_path, notes, new_loader):
    pipeline = rows.filter(functions.noted, version=1)
    assert count(pipeline, new_loader) == 160
    assert sorted(id for _, id in notes()) == list(range(240))
    (tmp_path / "data/0.jsonl").write_bytes(lines([1000, 1001]))
    (tmp_path / "data/00.jsonl").write_bytes(lines([2000]))
    assert data.ids(new_loader(pipeline.batch(9)))[:5] == [1000, 1001, 2000, 31, 32]
    assert sorted(id for _, id in notes()) == [1000, 1001, 2000]


def test_a_predicate_is_kept_only_with_its_version(rows, notes, new_loader):
    calls = []
    for version in [None, None, 1, 1, 2]:
        kept = rows.filter(functions.noted, version=version)
        with new_loader(kept.shuffle().batch(16)) as loader:
            assert sorted(data.ids(loader)) == [id for id in range(240) if id % 3]
        calls.append(len(notes()))
    assert calls == [240, 240, 240, 0, 240]


def test_a_condition_after_a_map_is_not_kept_without_a_version(rows):
    def above(offset, **options):
        shifted = rows.map(lambda record: {"id": record["id"] + offset})
        return count(shifted.filter("id >= 200", **options))

    assert [above(0), above(100)] == [40, 140]
    assert [above(0, version="a"), above(100, version="b")] == [40, 140]


def test_workers_share_the_measuring_and_ranks_wait_for_one(
    rows, cluster, notes, tmp_path, in_background
):
    (gate := tmp_path / "gate").write_text("0")
    cluster.start(2, *functions.FLAGS, env=functions.ENV)
    options = {"service": cluster.address, "world_size": 2, "timeout": 30}
    kept = rows.filter(functions.noted, version=1)
    ranks = [in_background(count, kept, rank=rank, **options) for rank in range(2)]
    calls = []
    eventually(lambda: calls.extend(notes()) or len({worker for worker, _ in calls}) == 2)
    gate.unlink()
    assert [rank.result() for rank in ranks] == [80, 80]
    assert sorted(id for _, id in {*calls, *notes()}) == list(range(240))


def test_a_lost_worker_s_chunks_are_measured_by_another(
    rows, cluster, notes, tmp_path, in_background
):
    (gate := tmp_path / "gate").write_text("100")
    (first,) = cluster.start(1, *functions.FLAGS, env=functions.ENV).workers
    records = in_background(count, rows.filter(functions.noted), service=cluster.address)
    eventually(lambda: any(id >= 100 for _, id in notes()))
    first.end()
    gate.unlink()
    cluster.start_worker(*functions.FLAGS, env=functions.ENV)
    assert records.result() == 160


def test_measuring_shows_progress_and_goes_on_after_an_interruption(
    store, new_loader, in_background, caplog
):
    urls = [store.add(f"{n}.jsonl", lines(range(50 * n, 50 * n + 50))) for n in range(4)]
    assert count(fb.read_jsonl(urls), new_loader) == 200
    store.gates["/3.jsonl"] = 0
    kept = fb.read_jsonl(urls).filter("id % 2 = 0")
    loader = new_loader(kept.batch(1))
    length = in_background(len, loader)
    eventually(lambda: "waiting for the data to be measured: 150 of 200 records" in caplog.text)
    loader.close()
    with pytest.raises(fb.ForebayError):
        length.result()
    store.opened.set()
    store.take_bytes()
    assert count(kept, new_loader) == 100
    assert set(store.take_bytes()) <= {"3.jsonl"}


@pytest.mark.parametrize("harm", ["lost", "damaged"])
def test_a_measurement_that_is_gone_is_made_again(rows, tmp_path, new_loader, harm):
    pipeline = rows.filter("id % 3 != 0").filter("user % 2 = 0").shuffle(20)
    expected = data.digests(fb.Loader(pipeline.batch(10)))
    assert count(pipeline, new_loader) == 80
    for path in (tmp_path / "index").rglob("*"):
        if path.is_file():
            path.unlink() if harm == "lost" else path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert data.digests(new_loader(pipeline.batch(10))) == expected


def test_a_predicate_that_changes_its_mind_is_an_error(rows, cluster, tmp_path):
    cluster.start_dispatcher("--index", tmp_path / "index")
    first = cluster.start_worker(*functions.FLAGS, env=functions.ENV | {"DIVISOR": "2"})
    kept = rows.filter(functions.divisible_by_environment)
    loader = fb.Loader(kept.batch(4), service=cluster.address, prefetch=1)
    assert 0 < len(loader) < 60
    first.end()
    shutil.rmtree(tmp_path / "index")
    cluster.start_worker(*functions.FLAGS, env=functions.ENV | {"DIVISOR": "3"})
    with pytest.raises(fb.DataError, match=r"\.jsonl.*another result.*must always give the same"):
        list(loader)


def test_only_the_condition_s_columns_of_undecided_row_groups_are_read(store, new_loader):
    rng, ids = random.Random(0), range(40_000)
    columns = {
        "id": pa.array(ids),
        "noise": [rng.getrandbits(60) for _ in ids],
        "blob": [rng.randbytes(100) for _ in ids],
    }
    file = parquet(columns, row_group_size=4000, compression="none", use_dictionary=False)
    rows = fb.read_parquet(store.add("a.parquet", file))
    assert count(rows, new_loader) == 40_000
    store.take_bytes()
    one_column = 8 * 40_000
    assert count(rows.filter("id >= 8000 AND id < 20000"), new_loader) == 12_000
    assert store.take_bytes().total() == 0
    assert count(rows.filter("id >= 9000"), new_loader) == 31_000
    assert 0 < store.take_bytes().total() < one_column * 0.11
    assert 19_000 < count(rows.filter("noise % 2 = 0"), new_loader) < 21_000
    assert one_column <= store.take_bytes().total() < one_column * 1.1

    assert data.ids(new_loader(rows.filter("id < 4000").batch(500))) == list(range(4000))
    assert store.take_bytes().total() < len(file) * 0.11


def test_measuring_runs_no_stage_that_the_condition_does_not_need(tmp_path, make_loader):
    images = [data.picture(0, (16, 16)), b"not an image"] * 3
    kept = data.decoded(data.write_images(tmp_path, images)).filter("label % 2 = 0")
    assert data.ids(make_loader(kept.batch(2)), "label") == [0, 2, 4]


def test_a_bad_record_is_named_or_with_skip_errors_left_out(tmp_path, make_loader, caplog):
    records = [data.example(id=id) for id in range(10)]
    records[4] = records[7] = b"\xff\xff"
    rows = fb.read_tfrecord(data.write_tfrecord(tmp_path / "a.tfrecord", records))
    kept = rows.parse_example({"id": data.INT}).filter("id > 1")
    with pytest.raises(fb.DataError, match=r"a\.tfrecord, record 4"):
        count(kept, make_loader)
    assert data.ids(make_loader(kept.skip_errors().batch(3))) == [2, 3, 5, 6, 8, 9]
    assert re.search(r"leaves out 2 bad records, .*a\.tfrecord, record 4", caplog.text)
    with pytest.raises(fb.DataError, match="more than 1 bad records"):
        count(kept.skip_errors(1), make_loader)


def test_an_error_names_the_stored_record_whatever_views_follow(tmp_path, make_loader):
    path = write_rows(tmp_path / "a.jsonl", [{"id": id} for id in range(250, 260)])
    narrowed = fb.read_jsonl(path).filter("id % 2 = 0").skip(1).cast("id", "uint8")
    with pytest.raises(fb.DataError, match=r"a\.jsonl, record 6"):
        list(make_loader(narrowed.batch(1)))


def test_a_predicate_s_faults_name_the_record(rows):
    with pytest.raises(fb.DataError, match=r"(?s)\.jsonl, record 3.*ZeroDivisionError"):
        count(rows.filter(lambda record: 1 / (int(record["id"]) - 3)))


def test_a_filter_that_keeps_nothing_says_so(rows, make_loader, caplog):
    assert list(make_loader(rows.filter("id < 0").shuffle().batch(4))) == []
    assert "id < 0 keeps none of the 240 records" in caplog.text


def test_a_mistake_in_a_condition_names_the_place_and_the_fields(rows, make_loader):
    with pytest.raises(fb.PipelineError, match=r"(?s)column 12.*\bid\b.*\buser\b"):
        count(rows.filter("id > 3 AND usr = 1"), make_loader)
    with pytest.raises(fb.PipelineError, match="column 1"):
        rows.filter("__import__('os').getpid()")


def test_a_service_runs_only_predicates_that_workers_allow(rows, cluster):
    cluster.start()
    with pytest.raises(fb.PipelineError, match="lambda"):
        count(rows.filter(lambda record: True), service=cluster.address)
    with pytest.raises(fb.ForebayError, match="--allow-python"):
        count(rows.filter(functions.not_a_third), service=cluster.address, timeout=2)


def test_a_filter_changes_no_record_s_index_or_draws(rows):
    def by_id(pipeline):
        drawn = fb.Loader(pipeline.map(functions.draw_globally).with_index().shuffle())
        return {int(record["id"]): (record["index"], record["noise"]) for record in drawn}

    whole, kept = by_id(rows), by_id(rows.filter("id % 7 = 3"))
    assert kept == {id: own for id, own in whole.items() if id % 7 == 3}


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_cache_holds_the_right_records_of_each_view(rows, tmp_path, make_loader, place):
    for remainder in [0, 1, 0]:
        condition, cache = f"id % 2 = {remainder}", partial(fb.Pipeline.cache, path=tmp_path / "c")
        cached = (
            cache(rows).filter(condition) if place == "before" else cache(rows.filter(condition))
        )
        loader = make_loader(cached.shuffle().batch(16))
        assert Counter(data.ids([*loader, *loader])) == dict.fromkeys(range(remainder, 240, 2), 2)


def test_functions_that_share_a_name_and_a_version_share_no_measurement(rows):
    def among(ids):
        return lambda record: int(record["id"]) in ids

    def shifted(offset):
        return rows.map(lambda record: {"id": record["id"] + offset})

    predicates = [lambda r: r["id"] % 10 != 0, lambda r: r["id"] % 10 == 0]
    predicates += [among([1]), among([1, 2]), among({1, 2, 3}), among(np.arange(4))]
    assert [count(rows.filter(own, version=1)) for own in predicates] == [216, 24, 1, 2, 3, 4]
    assert [count(shifted(n).filter("id >= 200", version=1)) for n in (0, 100)] == [40, 140]


def test_a_closure_s_own_tally_does_not_have_it_measured_again(rows):
    calls = []
    for is_measured in (True, False):
        before = len(calls)
        assert count(rows.filter(lambda r: calls.append(1) or r["id"] < 9, version=1)) == 9
        assert (len(calls) > before) == is_measured
