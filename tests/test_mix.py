"""`mix` and `concat`: shares, schedules, changed resumes, fields, and what they show."""

import gzip
import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import forebay as fb
from support import data
from support.cluster import eventually
from support.composed import read_rows, write_rows
from support.operations import HTTP, scrape

SIZES = {"web": 600, "code": 200, "books": 50}
FORMATS = {"web": "jsonl.gz", "code": "tfrecord", "books": "parquet"}
WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}


@pytest.fixture
def inputs(tmp_path):
    """An input's ids begin at 1000 times its place."""
    pipelines = {}
    for place, (name, size) in enumerate(SIZES.items()):
        for shard, ids in enumerate(np.array_split(np.arange(size) + 1000 * place, 3)):
            rows = [{"id": id} for id in ids.tolist()]
            write_rows(tmp_path / name / f"{shard}.{FORMATS[name]}", rows)
        pipelines[name] = read_rows(tmp_path / name, FORMATS[name], ["id"])
    return pipelines


def names(ids):
    return Counter(list(SIZES)[id // 1000] for id in ids)


def of(name, ids):
    return [id for id in ids if list(SIZES)[id // 1000] == name]


def test_each_batch_has_its_shares_and_an_epoch_repeats_no_input(inputs, make_loader):
    pipeline = fb.mix(inputs, WEIGHTS, source="source").shuffle().batch(16)
    ranks = [make_loader(pipeline, rank=rank, world_size=2) for rank in range(2)]
    batches = [batch for rank in ranks for batch in rank]
    for batch in batches:
        assert batch["source"].dtype == np.int64
        assert np.array_equal(batch["source"], batch["id"] // 1000)
        due = len(batch["id"]) * np.array(list(WEIGHTS.values()))
        assert np.abs(np.bincount(batch["source"], minlength=3) - due).max() <= 1
    assert names(set(data.ids(batches))) == {"web": 300, "code": 150, "books": 50}
    assert ranks[0].stats()["shares"] == pytest.approx(WEIGHTS, abs=0.04)


def test_inputs_go_on_across_epochs_and_are_reshuffled_when_they_run_out(inputs, make_loader):
    loader = make_loader(fb.mix(inputs, WEIGHTS, length=250).shuffle().batch(50))
    ids = [id for _ in range(4) for id in data.ids(loader)]
    assert sorted(of("web", ids)) == list(range(600))
    first, second = of("books", ids)[:50], of("books", ids)[50:]
    assert first != second
    assert sorted(first) == sorted(second) == list(range(2000, 2050))


def test_a_schedule_counts_from_the_start_of_training(inputs, make_loader):
    schedule = [(0, {"web": 1}), (150, {"web": 1, "code": 1}), (250, {"books": 1})]
    loader = make_loader(fb.mix(inputs, schedule, length=100).batch(50))
    batches = [names(batch["id"]) for _ in range(3) for batch in loader]
    assert batches == [{"web": 50}] * 3 + [{"web": 25, "code": 25}] * 2 + [{"books": 50}]


@pytest.mark.parametrize("endless", [False, True])
def test_a_resumed_run_may_change_weights_and_inputs(inputs, make_loader, caplog, endless):
    def loader_of(weights, size, **layout):
        pipeline = fb.mix({name: inputs[name] for name in weights}, weights, length=400)
        pipeline = pipeline.shuffle(40, block_size=4)
        return make_loader((pipeline.repeat() if endless else pipeline).batch(size), **layout)

    def resume(state, weights, steps):
        ranks = [loader_of(weights, 10, rank=rank, world_size=2) for rank in range(2)]
        for rank in ranks:
            rank.load_state_dict(json.loads(json.dumps(state)))
        ids = [id for rank in ranks for id in data.ids(islice(rank, steps))]
        assert ranks[0].state_dict() == ranks[1].state_dict()
        return ids, ranks[0].state_dict()

    first = loader_of({"web": 3, "code": 1}, 8)
    before = data.ids(islice(first, 15))
    changed, state = resume(first.state_dict(), {"web": 1, "code": 3}, 4)
    assert names(changed) == {"web": 20, "code": 60}
    assert '"web" goes from 75% to 25%' in caplog.text

    caplog.clear()
    unchanged, state = resume(state, {"web": 1, "code": 3}, 2)
    assert "changed" not in caplog.text
    swapped, state = resume(state, {"books": 1, "code": 1.6}, 6)
    assert 'added "books"; dropped "web"' in caplog.text
    assert len(json.dumps(state)) < 1000

    ids = before + changed + unchanged + swapped
    assert len(set(ids)) == len(ids) == 360
    assert names(ids) == {"web": 120, "code": 194, "books": 46}


def test_a_changed_run_is_the_same_embedded_and_remote_over_later_epochs(inputs, service):
    first = fb.Loader(fb.mix(inputs, WEIGHTS).shuffle().batch(20))
    before, streams = data.ids(islice(first, 7)), []
    for address in (None, service):
        changed = fb.mix(inputs, dict.fromkeys(inputs, 1), length=300).shuffle().batch(20)
        loader = fb.Loader(changed, service=address)
        loader.load_state_dict(first.state_dict())
        streams.append([id for _ in range(3) for id in data.ids(loader)])
    assert streams[0] == streams[1]
    assert sorted(of("code", before + streams[0])[:200]) == list(range(1000, 1200))


def test_a_state_refuses_an_input_whose_data_is_another(inputs):
    state = fb.Loader(fb.mix(inputs, WEIGHTS).batch(4)).state_dict()
    for other, message in [
        (fb.mix(inputs | {"web": inputs["web"].filter("id > 9")}, WEIGHTS), '"web" has other data'),
        (fb.mix({"new": inputs["web"]}, {"new": 1}), "none of its inputs"),
        (fb.concat(inputs.values()), "does not fit"),
    ]:
        with pytest.raises(fb.StateError, match=message):
            fb.Loader(other.batch(4)).load_state_dict(state)


def test_a_thousand_inputs_have_a_small_state_that_seeks(tmp_path, make_loader):
    inputs = {}
    for number in range(1000):
        path = write_rows(tmp_path / f"{number}.jsonl", [{"id": 3 * number + n} for n in range(3)])
        inputs[f"a rather long name, even with é, for input {number}"] = fb.read_jsonl(path)
    pipeline = fb.mix(inputs, dict.fromkeys(inputs, 1)).shuffle()
    first, second = make_loader(pipeline.batch(100)), make_loader(pipeline.batch(300))
    ids = data.ids(islice(first, 12))
    assert len(json.dumps(first.state_dict())) < 1000 + 100 * len(inputs)
    second.load_state_dict(first.state_dict())
    assert sorted(ids + data.ids(second)) == list(range(3000))


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_small_share_reads_little_of_its_input(store, pack):
    line = b'{"id": %7d, "text": "' + b"x" * 1000 + b'"}\n'

    def source(name, shards):
        files = [pack(b"".join(line % id for id in range(1000))) for _ in range(shards)]
        urls = [store.add(f"{name}{number}.jsonl", file) for number, file in enumerate(files)]
        return fb.read_jsonl(urls), sum(map(len, files))

    (main, main_bytes), (small, _) = source("main", 20), source("small", 40)
    pipeline = fb.mix({"main": main, "small": small}, {"main": 0.999, "small": 0.001}).shuffle()
    assert len(pipeline) == 20_020
    store.take_bytes()
    with fb.Loader(pipeline.batch(100).take(200)) as loader:
        assert len(data.ids(loader)) == 20_000
    read = store.take_bytes()
    assert sum(size for name, size in read.items() if name.startswith("small")) < 0.16 * main_bytes


def test_inputs_have_their_own_stores_and_stages(tmp_path, store, cluster):
    photos = data.decoded(data.write_images(tmp_path, [data.picture(i) for i in range(6)]))
    photos = photos.random_resized_crop("image", 8).normalize("image", 0.5, 0.5)
    records = [data.example(pixels=bytes([i]) * 192, label=100 + i) for i in range(6)]
    raw = fb.read_tfrecord(store.add("raw.tfrecord", b"".join(map(data.framed, records))))
    raw = raw.parse_example({"label": data.INT, "pixels": data.BYTES})
    raw = raw.decode_raw("pixels", "uint8", [8, 8, 3]).rename({"pixels": "image"})
    inputs = {"photos": photos, "raw": raw.cast("image", "float32")}
    pipeline = fb.mix(inputs, {"photos": 1, "raw": 1}).channels_first("image").batch(12)

    cluster.start_dispatcher("--allow", store.url)
    cluster.start_worker()
    (batch,) = fb.Loader(pipeline, service=cluster.address)
    assert data.digests([batch]) == data.digests(pipeline)
    is_raw = batch["label"] >= 100
    assert batch["image"].shape == (12, 3, 8, 8)
    assert np.abs(batch["image"][~is_raw]).max() <= 1
    assert (batch["label"][is_raw] - 100 == batch["image"][is_raw].T).all()


def test_a_closing_stage_of_a_mixture_still_runs_on_the_trainer(tmp_path, service):
    photos = data.decoded(data.write_images(tmp_path, [data.picture(i) for i in range(4)]))
    both = fb.concat([photos.resize("image", (8, 8)), photos.center_crop("image", 8)])
    pipeline = both.shuffle().normalize("image", 0.5, 0.5).batch(3)
    assert "on the trainer, normalize" in pipeline.explain()
    assert data.digests(fb.Loader(pipeline, service=service)) == data.digests(pipeline)


def test_one_source_may_be_several_inputs_with_draws_of_their_own(tmp_path):
    photos = data.decoded(data.write_images(tmp_path, [data.picture(0)]))
    (batch,) = fb.concat([photos, photos]).random_resized_crop("image", 16).batch(2)
    assert not np.array_equal(*batch["image"])


def test_a_service_checks_every_input_s_path(inputs, cluster, store):
    outside = fb.read_jsonl(store.add("a.jsonl", b'{"id": 1}\n'))
    nested = fb.concat([inputs["web"], fb.mix({"a": outside}, {"a": 1})])
    with pytest.raises(fb.AccessError, match="--allow"):
        len(fb.Loader(nested.batch(1), service=cluster.start().address))
    assert not store.take_bytes()


def test_fields_that_disagree_are_named_with_their_inputs(inputs, tmp_path, make_loader):
    other = fb.read_jsonl(write_rows(tmp_path / "other.jsonl", [{"id": 0.5, "text": "a"}]))
    pipeline = fb.mix({"web": inputs["web"], "other": other}, {"web": 1, "other": 1})
    with pytest.raises(fb.PipelineError) as raised:
        len(make_loader(pipeline.batch(2)))
    assert 'only input "other" has "text"' in str(raised.value)
    assert '"id" is int64 in input "web", but float64 in input "other"' in str(raised.value)
    assert len(make_loader(pipeline.select("id").cast("id", "float64").batch(2))) == 1


def test_fields_that_maps_make_are_compared_too(inputs):
    renamed = inputs["code"].map(lambda record: {"key": record["id"]})
    with pytest.raises(fb.PipelineError, match=r"disagree.*\(id: int64\).*\(key: int64\)"):
        list(fb.mix({"web": inputs["web"], "code": renamed}, {"web": 1, "code": 1}).batch(4))


def test_a_bad_record_of_one_input_is_named_and_may_be_skipped(inputs, make_loader):
    inputs["web"] = inputs["web"].take(258).cast("id", "uint8").cast("id", "int64")
    pipeline = fb.mix(inputs, WEIGHTS, length=430).shuffle()
    with pytest.raises(fb.DataError, match=r"web/1\.jsonl\.gz, record 5[67]"):
        list(make_loader(pipeline.batch(10)))
    loader = make_loader(pipeline.skip_errors().batch(10))
    assert sorted(of("web", data.ids(loader))) == list(range(256))
    assert len(loader.errors) == 2


def test_with_index_counts_on_through_a_concat(inputs):
    pipeline = fb.concat([inputs["books"], inputs["code"]]).with_index().shuffle()
    (batch,) = pipeline.batch(250)
    assert batch["id"][batch["index"].argsort()].tolist() == [
        *range(2000, 2050),
        *range(1000, 1200),
    ]


def test_inputs_with_different_lambdas_share_no_cache(inputs):
    same = inputs["code"].map(lambda record: record)
    negated = inputs["code"].map(lambda record: {"id": -record["id"]})
    for both in (fb.concat([same.cache(), negated.cache()]), fb.concat([same, negated]).cache()):
        assert len(set(data.ids(fb.Loader(both.batch(10), threads=1, prefetch=1)))) == 400


def test_an_input_whose_share_grows_says_that_it_keeps_its_window(inputs, caplog):
    def loader(share):
        pipeline = fb.mix(inputs, {"web": 1 - share, "code": share, "books": 0}, length=500)
        return fb.Loader(pipeline.shuffle().batch(100))

    first, second = loader(0.02), loader(0.8)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert '"code" keeps the shuffle window of its earlier share, 1/32 of the usual' in caplog.text


def test_arrays_mix_with_files(inputs):
    arrays = fb.from_arrays({"id": np.arange(2000, 2100)}).filter("id % 2 = 0")
    ids = data.ids(fb.mix({"code": inputs["code"], "a": arrays}, {"code": 1, "a": 1}).batch(9))
    assert sorted(ids) == [*range(1000, 1050), *range(2000, 2100, 2)]


def test_explain_gives_the_passes_over_each_input(inputs):
    text = fb.mix(inputs, WEIGHTS, length=1000).shuffle().batch(8).explain()
    for passes in ["1.00 passes over its 600", "1.50 passes over its 200", "2.00 passes"]:
        assert passes in text


def test_workers_count_the_records_of_each_input(inputs, cluster):
    (worker,) = cluster.start(1, *HTTP).workers
    odd = 'we"b\n{x}'
    pipeline = fb.mix({odd: inputs["web"], "code": inputs["code"]}, {odd: 3, "code": 1})
    with fb.Loader(pipeline.batch(40), service=cluster.address) as loader:
        list(loader)

    def counts():
        series = scrape(worker).items()
        return {name: value for name, value in series if "worker_input_records_total" in name}

    (code_name, code), (odd_name, web) = sorted(eventually(counts).items())
    assert 'input="code"' in code_name
    assert r'input="we\"b\n{x}"' in odd_name
    assert web == 3 * code >= 600


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: fb.mix([p], [1]), "by name"),
        (lambda p: fb.mix({"a": p}, [1]), "weights must be numbers by input name"),
        (lambda p: fb.mix({"a": p, "b": p}, {"a": 1}), '"b" has no weight'),
        (lambda p: fb.mix({"a": p}, {"a": 1, "b": 1}), 'a weight for "b", but the inputs are "a"'),
        (lambda p: fb.mix({"a": p}, {"a": -1}), "not negative"),
        (lambda p: fb.mix({"a": p}, {"a": float("nan")}), "finite"),
        (lambda p: fb.mix({"a": p}, {"a": 0}), "sum above 0"),
        (lambda p: fb.mix({"a": p}, [(5, {"a": 1})]), "begin at 0"),
        (lambda p: fb.mix({"a": p}, {"a": 1}, length=0), "length must be at least 1"),
        (lambda p: fb.mix({"a": p}, {"a": 1}, source="id"), '"id"'),
        (lambda p: fb.mix({"a": p.batch(2)}, {"a": 1}), "batch the result"),
        (lambda p: fb.mix({"a": p.take(0)}, {"a": 1}), 'input "a" has no records'),
        (lambda p: fb.mix({}, {}), "input"),
        (lambda p: fb.concat([]), "input"),
        (lambda p: fb.concat(p), "a list of pipelines"),
        (lambda p: fb.concat([p, "b.jsonl"]), "str, not a pipeline"),
        (lambda p: fb.concat([p.repeat(), p]), "has no end"),
    ],
)
def test_mistakes_are_refused_with_their_remedy(build, message):
    with pytest.raises(fb.PipelineError, match=message):
        len(build(fb.from_arrays({"id": np.arange(10)})))
