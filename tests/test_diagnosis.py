"""Planted bottlenecks are named by the loader and by `forebay bench`, and advice fits the data."""

import gzip
import itertools
import json
import os
import time

import pytest

import forebay as fb
from support import bottlenecks, data, functions
from support.cluster import free_port, run
from support.commands import refusal


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    images = [data.picture(seed, (800, 600), progressive=True, quality=95) for seed in range(4)]
    folder = data.write_images(tmp_path_factory.mktemp("photos"), images * 4)
    return data.decoded(folder).resize("image", (32, 32)).batch(4)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return data.numbered(data.write_numbered(tmp_path_factory.mktemp("rows"), [400]))


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    folder = data.write_numbered(tmp_path_factory.mktemp("shard"), [2000], payload=800)
    return (folder / "00000.tfrecord").read_bytes()


def verdict(loader, limit, bottleneck, step=0.001):
    """Train until this verdict has held for 15 steps in a row. Returns the stats and the report."""
    held, deadline = 0, time.monotonic() + 30
    with loader:
        for _ in itertools.chain.from_iterable(itertools.repeat(loader)):
            time.sleep(step)
            stats = loader.stats()
            held = held + 1 if (stats["limit"], stats["bottleneck"]) == (limit, bottleneck) else 0
            if held == 15:
                break
            assert time.monotonic() < deadline, loader.report()
        return stats, loader.report()


def bench(pipeline, folder, *flags):
    pipeline.save(folder / "bench.toml")
    flags = ("--duration", "700ms", "--threads", 1, *flags)
    return run("bench", folder / "bench.toml", *flags, env=os.environ | functions.ENV).stdout


def advice(pipeline):
    return "\n".join(line for line in pipeline.explain().splitlines() if line.startswith("advice"))


def scattered(address):
    return fb.read_tfrecord(f"http://{address}/a.tfrecord").shuffle(block_size=1).batch(2)


def test_heavy_decoding(photos, make_loader):
    stats, report = verdict(make_loader(photos, threads=1), "stage", "decode_image")
    assert stats["stage_seconds"]["decode_image"] > stats["stage_seconds"]["resize"] > 0
    noun, present = ("workers", 2) if stats["workers"] else ("threads", 1)
    assert stats["needed"] > present == (stats["workers"] or stats["threads"])
    assert "limit: decode_image" in report
    assert f"about {stats['needed']} {noun} would end the wait ({present} now)" in report
    assert "add cache" in report


def test_a_slow_trainer(rows, make_loader):
    loader = make_loader(rows.batch(4))
    assert loader.stats()["limit"] is None
    assert "nothing to report" in loader.report()
    stats, report = verdict(loader, "trainer", "trainer", step=0.03)
    assert stats["wait_share"] < 0.05
    assert stats["step_seconds"] >= 0.03
    assert "the trainer itself" in report


@pytest.mark.parametrize("remote", [False, True])
def test_slow_python(rows, cluster, remote):
    if remote:
        cluster.start(1, "--allow-python", bottlenecks.__name__, env=functions.ENV)
    pipeline, service = rows.map(bottlenecks.slow).batch(8), cluster.address if remote else ""
    stats, report = verdict(fb.Loader(pipeline, service=service, threads=1), "stage", "map")
    assert (stats["needed"] is not None) == remote, "threads do not help Python, but workers do"
    assert "calls Python (support.bottlenecks:slow) for every record" in report


@pytest.mark.parametrize("remote", [False, True])
def test_slow_storage(shard, cluster, remote):
    with bottlenecks.slow_store(shard) as store:
        cluster.allow = f"http://{store}"
        service = cluster.start().address if remote else ""
        loader = fb.Loader(scattered(store), service=service, threads=1, prefetch=4)
        stats, report = verdict(loader, "storage", "read_tfrecord")
    assert stats["needed"] is None
    assert "limit: storage" in report


def test_decompression_is_not_taken_for_slow_storage(tmp_path):
    records = b"".join(data.framed(os.urandom(2000).hex().encode()) for _ in range(1000))
    (tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(records, 1))
    loader = fb.Loader(fb.read_tfrecord(tmp_path).batch(500), threads=8, prefetch=1)
    assert verdict(loader, "stage", "read_tfrecord", step=0)[0]["storage_seconds"] < 0.1


def test_a_slow_network(cluster, tmp_path):
    port, folder = free_port(), data.write_numbered(tmp_path, [64], payload=32_768)
    with bottlenecks.slow_link(port) as link:
        cluster.start(1, "--listen", f"127.0.0.1:{port}", "--advertise", link)
        loader = fb.Loader(data.numbered(folder).batch(8), service=cluster.address)
        assert "send fewer bytes" in verdict(loader, "network", "network")[1]


def test_bench_names_each_bottleneck(photos, rows, shard, service, tmp_path):
    def named(pipeline, *flags):
        result = json.loads(bench(pipeline, tmp_path, "--json", *flags))
        assert result["records_per_second"] > result["batches_per_second"] > 0
        return result["limit"], result["bottleneck"]

    assert named(photos) == named(photos, "--service", service) == ("stage", "decode_image")
    assert named(rows.map(bottlenecks.slow).batch(8)) == ("stage", "map")
    assert named(rows.batch(4), "--step-time", "0.2") == ("trainer", "trainer")
    with bottlenecks.slow_store(shard) as store:
        assert named(scattered(store)) == ("storage", "read_tfrecord")


def test_a_resize_that_is_fused_with_decoding_can_be_the_bottleneck(tmp_path):
    images = data.decoded(data.write_images(tmp_path, [data.picture(0, (16, 16))] * 16))
    pipeline = images.resize("image", 512).center_crop("image", 500).batch(1)
    assert "decode_image + resize" in pipeline.explain()
    seconds = json.loads(bench(pipeline, tmp_path, "--json"))["stage_seconds"]
    assert seconds["resize"] > seconds["decode_image"] > 0


def test_bench_prints_a_report_and_writes_a_timeline(photos, tmp_path):
    text = bench(photos, tmp_path, "--step-time", "2ms", "--trace", tmp_path / "trace.json")
    assert all(word in text for word in ["records/s", "limit: ", "\n  resize ", "advice: "])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert {event["name"] for event in slices} == {"wait", "step", "make batch"}
    assert all(event["dur"] >= 1999 for event in slices if event["name"] == "step")
    spans = sorted((event["tid"], event["ts"], event["ts"] + event["dur"]) for event in slices)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))
    assert any("decode_image" in event["args"] for event in events if event["ph"] == "C")


def test_bench_refuses_what_it_cannot_do(rows, tmp_path):
    rows.save(path := tmp_path / "rows.toml")
    for time_text in ["soon", "nan", "1e99", "-1"]:
        assert "like 80ms" in refusal("bench", path, f"--step-time={time_text}")
    assert "cannot write" in refusal("bench", path, "--trace", tmp_path / "no" / "trace.json")
    rows.take(0).save(path)
    assert "no batches" in refusal("bench", path)


def test_advice_on_stages(rows, photos, tmp_path):
    assert advice(rows.shuffle().batch(32)) == ""
    assert "for every record" in advice(rows.map(functions.same).batch(2))
    assert advice(rows.batch(2).map(functions.same)) == ""
    assert "--max-side 64" in advice(photos)
    large = data.decoded(data.write_images(tmp_path, [data.picture(0, (2000, 1500), quality=95)]))
    assert "pack --max-side 448" in advice(large.random_resized_crop("image", 224))
    assert "--max-side" not in advice(large.random_resized_crop("image", 1024))
    assert "up to resize (stage 3)" in advice(large.resize("image", 1024).random_flip("image"))
    assert advice(large.resize("image", 1024).cache()) == ""
    assert advice(large.random_flip("image").resize("image", 1024)) == ""


def test_advice_on_data(rows, tmp_path):
    assert "shuffle is weak" in advice(rows.shuffle(100, block_size=50).batch(32))
    assert advice(rows.shuffle(10, block_size=1).batch(32)) == ""

    for number in range(2000):
        (tmp_path / f"{number}.bin").write_bytes(b"x")
    assert "2000 files of about 1 B" in advice(fb.read_files(tmp_path / "*.bin"))

    records = data.framed(bytes(1 << 20)) * 20
    (tmp_path / "plain.tfrecord").write_bytes(records)
    (tmp_path / "packed.tfrecord.gz").write_bytes(gzip.compress(records, 1))
    assert advice(fb.read_tfrecord(tmp_path / "plain.tfrecord").shuffle()) == ""
    text = advice(fb.read_tfrecord(tmp_path / "packed.tfrecord.gz"))
    assert all(words in text for words in ["or row groups (1)", "are compressed"])
    assert "reads all the data" not in text
