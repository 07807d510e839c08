"""`cache`, in memory and in a folder."""

import gzip
import logging
import random
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import forebay as fb
from support import functions as fn
from support.cluster import COMMAND, Cluster, eventually
from support.data import decoded, digests, ids, numbered, photos, write_images, write_numbered


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster.start(1, *fn.FLAGS, threads=2, env=fn.ENV).address


@pytest.fixture(params=["memory", "folder"])
def path(request, tmp_path):
    return tmp_path / "kept [1]" if request.param == "folder" else None


@pytest.fixture
def rows(tmp_path):
    """Two shards, which make several blocks each."""
    return numbered(write_numbered(tmp_path / "data", [50, 30], payload=1024))


def stamps(batches):
    return {i: s for b in batches for i, s in zip(ids([b]), ids([b], "stamp"), strict=True)}


def entries(folder):
    return sorted(file for file in folder.rglob("[0-9]*") if file.is_file())


def epochs(loader, count=2):
    with loader:
        return [digests(loader) for _ in range(count)]


def test_a_cache_changes_no_byte(tmp_path, path, make_loader):
    images = decoded(write_images(tmp_path / "data", photos(7), shards=2))

    def recipe(images):
        crops = images.shuffle().random_resized_crop("image", 32).random_flip("image")
        return crops.normalize("image", 0.5, 0.2).random_erasing("image").with_index().batch(3)

    expected = epochs(fb.Loader(recipe(images)))
    assert expected[0] != expected[1]
    for _ in range(2):
        assert epochs(make_loader(recipe(images.cache(path)))) == expected


def test_it_changes_no_byte_after_a_map_or_a_batch(rows, path, make_loader):
    def recipe(keep):
        grids = rows.shuffle().map(fn.describe).batch(9, pad={"tokens": 0}).channels_first("grid")
        return keep(grids).normalize("grid", 0.5, 0.2).rename({"tokens": "padded"})

    cached = recipe(lambda pipeline: pipeline.cache(path, version=1))
    assert epochs(make_loader(cached)) == epochs(fb.Loader(recipe(fn.same)))


def test_later_epochs_are_served_from_it_in_a_new_order(rows, path, make_loader):
    loader = make_loader(rows.map(fn.stamp).cache(path, version="a").shuffle().batch(16))
    # The first few epochs are begun together, before anything is kept.
    seen = pairwise(stamps(loader) for _ in range(20))
    second, third = next(pair for pair in seen if pair[0] == pair[1])
    assert sorted(second) == list(range(80)) != list(second) != list(third)


def test_a_folder_is_shared_by_runs_of_any_order_and_layout(rows, tmp_path, service):
    kept = rows.map(fn.stamp).cache(tmp_path / "kept", version=1)
    first = stamps(fb.Loader(kept.batch(7)))
    assert stamps(fb.Loader(kept.shuffle().batch(5), service=service, seed=3)) == first
    half = stamps(fb.Loader(kept.skip(3).shuffle().batch(5), rank=1, world_size=2))
    assert half.items() < first.items()


def test_a_stale_entry_is_never_served(rows, tmp_path):
    def read(pipeline, version=1):
        kept = pipeline.map(fn.stamp).cache(tmp_path / "kept", version=version)
        return stamps(fb.Loader(kept.batch(80)))[0]

    seen = [read(rows), read(rows, version=2), read(rows.cast("blob", "int16"))]
    assert read(rows) == seen[0]
    shard = tmp_path / "data/00000.tfrecord"
    (tmp_path / "new").write_bytes(shard.read_bytes())
    (tmp_path / "new").replace(shard)
    assert len({*seen, read(rows)}) == 4

    kept = rows.cache(tmp_path / "kept")
    assert list(next(iter(fb.Loader(kept.select("id").batch(80))))) == ["id"]
    assert digests(fb.Loader(kept.batch(80))) == digests(fb.Loader(rows.batch(80)))


def test_damaged_entries_are_made_again(rows, tmp_path, caplog):
    kept = rows.cache(tmp_path / "kept").batch(16)
    expected = digests(fb.Loader(kept))
    files = entries(tmp_path / "kept")
    whole = [file.read_bytes() for file in files]
    files[0].write_bytes(whole[0][:100])
    files[1].write_bytes(whole[1][:-50] + b"?" + whole[1][-49:])
    files[2].write_bytes(whole[3])
    files[3].write_bytes(b"")
    files[4].rename(files[4].with_name(".0123.partial"))  # what a killed writer leaves
    with caplog.at_level(logging.WARNING, "forebay"):
        assert digests(fb.Loader(kept)) == expected
    assert "damaged" in caplog.text
    assert [file.read_bytes() for file in files] == whole


def test_a_place_that_cannot_be_written_costs_only_time(rows, tmp_path, caplog):
    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING, "forebay"):
        made = epochs(fb.Loader(rows.cache(tmp_path / "file/kept").batch(16)))
    assert made == epochs(fb.Loader(rows.batch(16)))
    assert caplog.text.count("made anew") == 1


def test_a_full_disk_and_a_kill_cost_only_time(rows, tmp_path):
    kept = rows.cache(tmp_path / "kept").batch(16)
    kept.save(tmp_path / "p.toml")
    command = [*COMMAND, "bench", tmp_path / "p.toml", "--duration"]

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    full = subprocess.run([*command, "0.2"], preexec_fn=fill_disk, capture_output=True, check=True)
    assert b"made anew" in full.stderr
    before = entries(tmp_path / "kept")
    assert all(entry.stat().st_size < 10_000 for entry in before)
    with subprocess.Popen([*command, "60"]) as writer:
        eventually(lambda: entries(tmp_path / "kept") != before)
        writer.kill()
    assert digests(fb.Loader(kept)) == digests(fb.Loader(rows.batch(16)))


def test_entries_stay_small_when_stages_enlarge_records(tmp_path):
    rows = numbered(write_numbered(tmp_path / "data", [60]))
    rows = rows.map(lambda record: fn.picky(record) | {"big": np.zeros(100_000, np.uint8)})
    kept = rows.cache(tmp_path / "kept", version=1).shuffle().batch(8)
    with pytest.raises(fb.DataError, match="unlucky"):
        list(fb.Loader(kept))
    assert len(ids(fb.Loader(kept.skip_errors()))) == len(entries(tmp_path / "kept")) == 55


def test_a_function_is_told_apart_by_its_bound_arguments(rows, tmp_path):
    def scale(record, factor):
        return {"id": record["id"] * factor}

    for factor in (2, 3):
        kept = rows.map(partial(scale, factor=factor)).cache(tmp_path / "kept", version=1)
        assert ids(fb.Loader(kept.batch(80)))[1] == factor


def test_writers_may_race(rows, tmp_path):
    kept = rows.cache(tmp_path / "kept").shuffle().batch(16)
    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(lambda _: digests(fb.Loader(kept)), range(4)))
    assert [*runs, digests(fb.Loader(kept))] == [digests(fb.Loader(rows.shuffle().batch(16)))] * 5


def test_compressed_shards_are_cached_in_small_blocks(rows, tmp_path, path):
    for shard in (tmp_path / "data").iterdir():
        shard.write_bytes(gzip.compress(shard.read_bytes()))
    expected = epochs(fb.Loader(rows.shuffle().batch(16)))
    assert epochs(fb.Loader(rows.cache(path).shuffle().batch(16))) == expected
    assert path is None or len(entries(path)) > 2


def test_bad_records_are_reported_every_epoch(rows, path, make_loader):
    kept = rows.map(fn.picky).cache(path, version=1).batch(4)
    for pipeline in (kept, kept.skip_errors(), kept):
        loader = make_loader(pipeline)
        if pipeline is kept:
            with pytest.raises(fb.DataError, match="record 4: "):
                list(loader)
            continue
        for _ in range(2):
            assert ids(loader) == [i for i in range(80) if i not in (4, 5, 6, 7, 13)]
            assert [error.record for error in loader.errors] == [4, 5, 6, 7, 13]


def test_data_over_the_budget_is_cached_in_part_without_thrashing():
    def grow(record):
        return fn.stamp(record) | {"big": np.zeros(100_000, np.uint8)}

    pipeline = fb.from_arrays({"id": np.arange(160)}).map(grow).cache().shuffle().batch(8)
    with fb.Loader(pipeline, memory="16MiB") as loader:
        _, *later = [stamps(loader) for _ in range(4)]
    kept = [{i for i in range(160) if epoch[i] == later[0][i]} for epoch in later[1:]]
    assert kept[0] == kept[1]
    assert 48 <= len(kept[0]) <= 75


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda p: p.random_flip("x").cache(), r"random_flip \(stage 1\) is random"),
        (lambda p: p.color_jitter("x", 0.1).cache(), r"color_jitter \(stage 1\) is random"),
        (lambda p: p.map(fn.draw).cache(), r"map \(stage 1\) is random"),
        (lambda p: p.map(fn.same).cache("kept"), "pass version="),
        (lambda p: p.batch(2).map(fn.same).cache(), "gets batches"),
        (lambda p: p.cache().cache(), "one is enough"),
        (lambda p: p.cache(""), "path is empty"),
        (lambda p: fb.from_arrays({"x": [1]}).cache("kept"), "pass version="),
    ],
)
def test_a_cache_that_could_change_the_data_is_refused(build, words):
    with pytest.raises(fb.PipelineError, match=words):
        build(fb.read_parquet("a.parquet"))


@pytest.mark.parametrize("name", ["draw", "draw_globally"])
def test_a_function_that_turns_out_to_be_random_is_refused(rows, make_loader, name):
    with pytest.raises(fb.PipelineError, match=rf"map \(stage 3\): .*{name} is random"):
        list(make_loader(rows.map(f"support.functions:{name}").cache().batch(4)))


def test_a_function_that_seldom_acts_on_its_draws_is_refused(rows):
    seldom = rows.map(lambda record: record | {"flipped": random.random() < 0.05})
    with pytest.raises(fb.PipelineError, match="is random"):
        list(fb.Loader(seldom.cache().batch(4)))


def test_a_service_writes_only_where_it_is_allowed(rows, service, tmp_path_factory):
    outside = tmp_path_factory.getbasetemp().with_suffix(".outside")
    with pytest.raises(fb.AccessError, match="--allow"):
        list(fb.Loader(rows.cache(outside).batch(4), service=service))
    assert not outside.exists()
