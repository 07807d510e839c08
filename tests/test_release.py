"""What earlier releases wrote still opens, and gives the batches that it gave them.

Each `fixtures/release-*/make.py` says how its folder was made. A failure here is a break for users:
mend the code, and leave the fixtures as they are.
"""

import functools
import json
import os
import runpy
import shutil
from pathlib import Path

import pytest

import forebay as fb
from support import functions, release
from support.cluster import ROOT, Cluster, run
from support.commands import contents, ledger

RELEASES = sorted(ROOT.glob("tests/fixtures/release-*"))


@functools.cache
def recorded(folder):
    states = json.loads((folder / "states.json").read_text())
    return json.loads((folder / "digests.json").read_text()) | {"states": states}


@functools.cache
def script(folder):
    return runpy.run_path(str(folder / "make.py"))


@functools.cache
def built(folder, root=""):
    return script(folder)["pipelines"](root)


def each(part, where=lambda name, value: True):
    """Runs a test on each entry of a part of each release's records."""
    cases = [
        pytest.param(folder, name, value, id=f"{folder.name}-{name}")
        for folder in RELEASES
        for name, value in recorded(folder)[part].items()
        if where(name, value)
    ]
    assert cases
    return pytest.mark.parametrize(("folder", "name", "expected"), cases)


def saved(folder, name):
    """The release's pipeline file. Arrays cannot be saved."""
    is_arrays = name.startswith("arrays")
    return built(folder)[name] if is_arrays else fb.load(folder / f"pipelines/{name}.toml")


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Each release's files, in a place that the service may read."""
    copies = {folder: tmp_path_factory.mktemp("release") for folder in RELEASES}
    for folder, copy in copies.items():
        release.copy(folder, copy, "packed")
    return copies


@pytest.fixture
def _in_copy(folder, copies, monkeypatch):
    monkeypatch.chdir(copies[folder])


@pytest.fixture
def _in_own_copy(folder, tmp_path, monkeypatch):
    """For tests that change the files."""
    release.copy(folder, tmp_path, "packed", "indexes", "caches")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """As the shared service, but its workers may run the functions of `map`."""
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster.start(2, "--allow-python", release.__name__, env=functions.ENV).address


@pytest.fixture(params=["embedded", "remote"])
def make_loader_here(request, _in_own_copy, cluster):
    """`fb.Loader` with the release's indexes, and with servers that share the working folder."""
    if request.param == "embedded":
        return functools.partial(fb.Loader, index="indexes")
    cluster.allow = release.HERE
    cluster.start_dispatcher("--index", "indexes")
    cluster.start_worker()
    return functools.partial(fb.Loader, service=cluster.address, timeout=60)


@each("batches")
@pytest.mark.usefixtures("_in_copy")
def test_a_pipeline_file_gives_the_same_batches(folder, name, expected, make_loader):
    for world_size, ranks in expected.items():
        epochs = len(ranks[0])
        assert release.read(make_loader, saved(folder, name), int(world_size), epochs) == ranks


@each("batches", lambda name, _: not name.startswith(("arrays", "long")))
@pytest.mark.usefixtures("_in_copy")
def test_the_same_python_gives_the_same_batches(folder, name, expected, tmp_path):
    pipeline = built(folder)[name]
    assert release.read(fb.Loader, pipeline) == expected["1"]
    pipeline.save(tmp_path / "again.toml")
    assert release.read(fb.Loader, fb.load(tmp_path / "again.toml")) == expected["1"]


@each("states")
@pytest.mark.usefixtures("_in_copy")
def test_a_state_resumes(folder, name, expected, make_loader):
    pipeline, state = saved(folder, expected["pipeline"]), expected["state"]
    for reader in expected["readers"]:
        assert release.resume(make_loader, pipeline, state, reader["options"]) == reader["rest"]


@each("states", lambda name, _: name in ("tfrecord-windows", "parquet-windows"))
@pytest.mark.usefixtures("_in_copy")
def test_a_state_is_still_refused_by_another_order(folder, name, expected):
    with pytest.raises(fb.StateError, match="order"):
        release.resume(
            fb.Loader, saved(folder, name.removesuffix("-windows")), expected["state"], {}
        )


def unpacked(make_loader, path):
    return release.read(make_loader, fb.read_tfrecord(path).parse_example().batch(16), epochs=1)


@each("packs")
@pytest.mark.usefixtures("_in_copy")
def test_packed_shards_read_with_their_classes(folder, name, expected, make_loader):
    assert unpacked(make_loader, f"packed/{name}") == expected["batches"]
    with make_loader(fb.read_tfrecord(f"packed/{name}")) as loader:
        assert loader.classes == expected["classes"]


@each("packs")
@pytest.mark.usefixtures("_in_own_copy")
def test_pack_recognises_a_finished_run(folder, name, expected):
    out = Path("packed", name)
    assert "nothing to do" in run("pack", *expected["arguments"], "-o", out).stdout
    assert contents(out) == contents(folder / out)


@each("packs", lambda _, pack: pack["interrupted"])
@pytest.mark.usefixtures("_in_own_copy")
def test_pack_continues_an_interrupted_run(folder, name, expected):
    out = Path("packed", f"{name}-interrupted")
    assert "packing is unfinished" in run("inspect", out).stdout
    assert "continuing after" in run("pack", *expected["arguments"], "-o", out).stdout
    assert ledger(out)["complete"]
    assert unpacked(fb.Loader, out) == expected["batches"]


# Indexes and caches may be made again, so these tests ask for right batches, and not for hits.


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_indexes_are_never_misread(folder, make_loader_here):
    for name in recorded(folder)["indexed"]:
        batches = release.read(make_loader_here, built(folder, release.HERE)[name])
        assert batches == recorded(folder)["batches"][name]["1"], name


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_caches_are_never_misread(folder, make_loader_here):
    for name, expected in recorded(folder)["caches"].items():
        for kind, batches in expected.items():
            pipeline = script(folder)["cached"](name, f"caches/{name}", kind == "variant")
            assert release.read(make_loader_here, pipeline) == batches, (name, kind)


@each("caches")
@pytest.mark.usefixtures("_in_own_copy")
def test_cache_entries_under_the_present_key_are_never_misread(folder, name, expected):
    """Once keys have changed, nothing else makes the present code open the old entries."""
    pipeline = script(folder)["cached"](name, "fresh")
    assert release.read(fb.Loader, pipeline) == expected["same"]
    (present,), (old,) = Path("fresh").iterdir(), Path("caches", name).iterdir()
    shutil.rmtree(present)
    old.rename(present)
    assert release.read(fb.Loader, pipeline) == expected["same"]


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
@pytest.mark.usefixtures("_in_own_copy")
def test_indexes_and_caches_of_replaced_files_are_not_used(folder):
    first, second = sorted(Path("data/parquet").iterdir())
    swapped = second.read_bytes(), first.read_bytes()
    for path, data in zip((first, second), swapped, strict=True):
        path.write_bytes(data)
        os.utime(path, (release.MODIFIED + 1,) * 2)
    cached = script(folder)["cached"]
    expected = release.read(functools.partial(fb.Loader, index="fresh"), cached("rows", None))
    assert expected != recorded(folder)["caches"]["rows"]["same"]
    with_old_indexes = functools.partial(fb.Loader, index="indexes")
    assert release.read(with_old_indexes, cached("rows", "caches/rows")) == expected
