"""`pack --service`, `index --service`, `read_packed`, and where a service lets jobs write."""

import json
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import data, functions
from support.cluster import COMMAND, eventually, run
from support.commands import contents, ledger, refusal, write_classes


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return data.numbered(data.write_numbered(tmp_path_factory.mktemp("records"), [150] * 4))


@pytest.fixture
def fleet(cluster):
    return cluster.start(2, *functions.FLAGS, env=functions.ENV)


@pytest.fixture
def pack(tmp_path, cluster):
    """The arguments that have the cluster pack a pipeline into a folder of this name."""

    def arguments(pipeline, name, *flags):
        pipeline.save(tmp_path / "pipeline.toml")
        service = ("--service", cluster.address, "--shard-size", "4KiB")
        return ["pack", tmp_path / "pipeline.toml", "-o", tmp_path / name, *service, *flags]

    return arguments


def each_record(pipeline):
    """Every value, with its type and shape."""
    batches = fb.Loader(pipeline.batch(50), collate_fn=list)
    return [repr(sorted(record.items())) for batch in batches for record in batch]


@pytest.mark.parametrize("on_service", [False, True])
def test_every_type_and_shape_comes_back(tmp_path, service, make_loader, on_service):
    numbers = np.arange(40)
    columns = {
        "flag": numbers % 3 == 0,
        "small": numbers.astype(np.int8) - 20,
        "wide": numbers.astype(np.uint64),
        "half": numbers.astype(np.float16) / 4,
        "double": numbers / (3 if on_service else 4),
        "text": [f"né {n}" if n % 7 else None for n in numbers],
        "blob": [bytes([n, 255]) for n in numbers],
        "tokens": pa.array([range(n % 5) for n in numbers], pa.list_(pa.int32())),
        "words": [["é"] * (n % 3) for n in numbers],
        "pixels": pa.array([[n] * 3 for n in numbers], pa.list_(pa.uint8(), 3)),
        "point": pa.array([[n, -n] for n in numbers], pa.list_(pa.float32(), 2)),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    flags = ["--service", service] if on_service else []
    run("pack", tmp_path / "a.parquet", "-o", tmp_path / "out", "--shard-size", "2KiB", *flags)
    source, packed = fb.read_parquet(tmp_path / "a.parquet"), fb.read_packed(tmp_path / "out")
    assert len(ledger(tmp_path / "out")["shards"]) > 2
    assert packed.schema == source.schema
    assert each_record(packed) == each_record(source)
    chosen = [own.filter("small > 0").select("text", "tokens").batch(8) for own in (source, packed)]
    assert data.digests(make_loader(chosen[1])) == data.digests(fb.Loader(chosen[0]))


def test_images_of_many_sizes_and_their_classes_come_back(tmp_path):
    write_classes(tmp_path / "photos", ["cat", "dog"], each=3)
    source = fb.read_image_folder(tmp_path / "photos").decode_image("image")
    source.save(tmp_path / "decoded.toml")
    run("pack", tmp_path / "decoded.toml", "-o", tmp_path / "out [1]", "--compress", "zstd")
    packed = fb.read_packed(tmp_path / "out [1]")
    assert fb.Loader(packed).classes == ["cat", "dog"]
    assert data.digests(fb.Loader(packed.batch(1))) == data.digests(fb.Loader(source.batch(1)))


def test_records_that_were_copied_come_back_as_they_were(tmp_path, service):
    folder = data.write_numbered(tmp_path / "records", [30, 30])
    run("pack", folder, "-o", tmp_path / "out", "--service", service)
    assert data.ids(fb.read_packed(tmp_path / "out").parse_example().batch(7)) == list(range(60))


def test_the_fleet_filters_maps_and_writes(records, fleet, pack, tmp_path):
    pipeline = records.filter("id % 3 > 0").shuffle().map(functions.features)
    assert "packed 400 records" in run(*pack(pipeline, "out", "--compress")).stdout
    assert each_record(fb.read_packed(tmp_path / "out")) == each_record(pipeline)
    assert "nothing to do" in run(*pack(pipeline, "out", "--compress")).stdout
    assert "other settings" in refusal(*pack(pipeline, "out"))
    run(*pack(pipeline, "out", "--overwrite"))
    assert each_record(fb.read_packed(tmp_path / "out")) == each_record(pipeline)


def test_the_bytes_are_the_same_whoever_dies(records, fleet, pack, tmp_path):
    pipeline = records.shuffle().map(functions.features, kwargs={"pause": 0.004})
    run(*pack(pipeline, "calm"))
    command, out = [*COMMAND, *map(str, pack(pipeline, "rough"))], tmp_path / "rough"

    def wait_for_shards(count):
        is_begun = (out / "forebay-pack.json").exists
        eventually(lambda: is_begun() and len(ledger(out)["shards"]) >= count, "more shards")

    with subprocess.Popen(command) as first:
        wait_for_shards(2)
        fleet.workers[0].end()
        wait_for_shards(5)
        first.kill()
    with pytest.raises(fb.DataError, match="unfinished"):
        len(fb.read_packed(out))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as second:
        wait_for_shards(len(ledger(out)["shards"]) + 1)
        for server in fleet.servers:
            server.end()
        fleet.start(1, *functions.FLAGS, env=functions.ENV)
        assert "continuing after" in second.communicate(timeout=60)[0]
    assert contents(out) == contents(tmp_path / "calm")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda own: own.map(functions.flip_by_own_generator), "packing would freeze its draws"),
        (lambda own: own.batch(4).map(functions.same), "move it before batch"),
        (lambda own: own.map(functions.drift), "value: float64|value: int64"),
        (lambda own: own.filter("id < 0"), "nothing to pack"),
    ],
)
def test_what_cannot_be_packed_is_refused(records, fleet, pack, change, words):
    message = refusal(*pack(change(records), "out"))
    assert any(own in message for own in words.split("|"))


def test_a_job_cannot_replace_a_finished_snapshot(records, service, tmp_path):
    records.save(path := tmp_path / "a.toml")
    run("pack", path, "-o", tmp_path / "out", "--service", service)
    before, recipe = contents(tmp_path / "out"), ledger(tmp_path / "out")["recipe"]
    settings = json.dumps(recipe[recipe.index("{") : recipe.index("}") + 1])
    writer = f"kind = 'pack'\nsettings = {settings}\npath = '{tmp_path}/out'\nrecipe = '{recipe}'"
    path.write_text(f"{path.read_text()}\n[[stage]]\n{writer}\n")
    with pytest.raises(fb.AccessError, match="ledger"):
        next(iter(fb.Loader(fb.load(path).batch(3), service=service)))
    assert contents(tmp_path / "out") == before


def test_a_damaged_snapshot_is_named(records, tmp_path):
    records.save(tmp_path / "a.toml")
    run("pack", tmp_path / "a.toml", "-o", tmp_path / "out", "--shard-size", "4KiB")
    with pytest.raises(fb.PipelineError, match=r"has no forebay-pack\.json"):
        len(fb.read_packed(tmp_path))
    path = tmp_path / "out/forebay-pack.json"
    path.write_text(path.read_text().replace('"bytes",', '"int64",').replace('"int64"', '"bool"'))
    with pytest.raises(fb.DataError, match=r"part-000000.*does not hold the ledger's"):
        list(fb.read_packed(tmp_path / "out"))
    (tmp_path / "out/part-000001.tfrecord").unlink()
    with pytest.raises(fb.DataError, match=r'part-000001\.tfrecord" was changed or removed'):
        len(fb.read_packed(tmp_path / "out"))


def test_jobs_write_only_where_allow_write_says(records, cluster, pack, tmp_path):
    cluster.start_dispatcher("--allow-write", tmp_path / "open")
    cluster.start_worker()
    assert "--allow-write" in refusal(*pack(records, "opened"))
    with pytest.raises(fb.AccessError, match="--allow-write"):
        len(fb.Loader(records.cache(tmp_path / "open/../cache"), service=cluster.address))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pipeline.toml"]
    run(*pack(records, "open/out"))
    cached = fb.read_packed(tmp_path / "open/out").cache(tmp_path / "open/cache").batch(100)
    assert data.ids(fb.Loader(cached, service=cluster.address)) == list(range(600))


def test_the_fleet_indexes_and_measures_ahead_of_time(records, cluster, tmp_path):
    cluster.start_dispatcher("--index", tmp_path / "indexes")
    worker = cluster.start_worker()
    (pipeline := records.filter("id % 4 = 0").batch(10)).save(tmp_path / "a.toml")
    done = run("index", tmp_path / "a.toml", "--service", cluster.address)
    assert "indexed 150 records" in done.stdout
    worker.end()
    assert len(fb.Loader(pipeline, service=cluster.address, timeout=10)) == 15


def test_a_pipeline_file_is_loaded_from_a_store(records, store, tmp_path):
    records.take(5).batch(5).save(tmp_path / "a.toml")
    store.files["/team/a.toml"] = (tmp_path / "a.toml").read_bytes()
    assert data.ids(fb.load(f"{store.url}/team/a.toml")) == list(range(5))
    assert ".take(n=5)" in run("inspect", f"{store.url}/team/a.toml").stdout
    with pytest.raises(fb.DataError, match=r"team/b\.toml"):
        fb.load(f"{store.url}/team/b.toml")


def test_other_values_of_the_same_size_make_another_snapshot(service, tmp_path):
    values, path = np.arange(1000), tmp_path / "id.npy"
    np.save(path, values)
    fb.read_numpy(path).save(tmp_path / "a.toml")
    command = ["pack", tmp_path / "a.toml", "-o", tmp_path / "out", "--service", service]
    run(*command)
    values[500] = 0
    np.save(path, values)
    assert "--overwrite" in refusal(*command)
