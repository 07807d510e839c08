"""`forebay pack` on compressed shards and row groups, and its shuffle in two passes."""

import io
import itertools
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import release
from support.cluster import ROOT, run
from support.commands import contents, ledger, refusal
from support.data import INT, example, framed, ids, write_numbered
from support.sources import COMPRESSORS

RELEASE = ROOT / "tests/fixtures/release-0.1.0"
# What that release made of `pack pipeline.toml --shuffle --shard-size=4KiB`, once to its end, and
# once kept from writing its third shard.
WEAK_SHUFFLE = ROOT / "tests/fixtures/weak-shuffle"
# Makes a few thousand records take dozens of runs.
LITTLE_MEMORY = ("--sort-memory", "8KiB")


def write_blocks(folder, kind, blocks, each, text=lambda _: "x"):
    """Compressed shards or row groups with a running `id`. Returns their source."""
    folder.mkdir()
    rows = [{"id": n, "text": text(n)} for n in range(blocks * each)]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=each)
        return fb.read_parquet(folder)
    for block in range(blocks):
        lines = "".join(json.dumps(row) + "\n" for row in rows[block * each :][:each])
        suffix = {"gzip": "gz", "zstd": "zst"}[kind]
        (folder / f"{block:03}.jsonl.{suffix}").write_bytes(COMPRESSORS[kind](lines.encode()))
    return fb.read_jsonl(folder)


def pack(pipeline, out, *flags, command=run, **options):
    pipeline.save(file := out.with_suffix(".toml"))
    return command("pack", file, "-o", out, *flags, **options)


def stored_ids(folder):
    return ids(fb.Loader(fb.read_tfrecord(folder).parse_example({"id": INT}).batch(4096)))


def shards(folder):
    return {name: data for name, data in contents(folder).items() if name.startswith("part-")}


def limit_files_to(size):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def peak_memory(*arguments):
    """Of a command. `ru_maxrss` would count this process too, from which it is forked."""
    code = (
        "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read()));"
        "runpy.run_module('forebay', run_name='__main__')"
    )
    # Otherwise the peak would depend on how soon the allocator returns what was freed.
    env = os.environ | {"MIMALLOC_PURGE_DELAY": "0", "MIMALLOC_ALLOW_THP": "0"}
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True, env=env)
    return int(output.split("VmHWM:")[1].split()[0]) << 10


def assert_uniform(order):
    """Each bound is over four standard deviations from what a uniform shuffle gives."""

    def chi_squared(counts):
        return ((counts - counts.mean()) ** 2 / counts.mean()).sum()

    order, count = np.array(order), len(order)
    assert sorted(order) == list(range(count))
    tenth = order * 10 // count
    # Where a record lands says nothing of where it was, and neither does its neighbour.
    assert 30 < chi_squared(np.bincount(tenth * 10 + np.arange(count) * 10 // count)) < 145
    assert 30 < chi_squared(np.bincount(tenth[::2] * 10 + tenth[1::2])) < 165
    # Records that were neighbours come in every order equally often.
    patterns = Counter(map(tuple, np.argsort(np.argsort(order).reshape(-1, 4)).tolist()))
    assert chi_squared(np.array([patterns[p] for p in itertools.permutations(range(4))])) < 60


@pytest.mark.parametrize("kind", ["gzip", "zstd", "parquet"])
@pytest.mark.parametrize("through_stages", [False, True])
def test_a_shuffle_of_large_blocks_is_uniform(tmp_path, kind, through_stages):
    # Each block is a window of its own, as a block of gigabytes is by default.
    rows = write_blocks(tmp_path / "data", kind, 4, 2000).shuffle(2000)
    rows = rows.select("id") if through_stages else rows
    flags = ["--shuffle", f"--seed={len(kind) + 10 * through_stages}"]
    pack(rows, tmp_path / "a", *flags, "--threads=3", *LITTLE_MEMORY)
    assert_uniform(stored_ids(tmp_path / "a"))
    pack(rows, tmp_path / "b", *flags, "--threads=1")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_blocks_too_large_for_the_default_window_are_mixed_in_little_memory(tmp_path):
    (tmp_path / "data").mkdir()
    for shard in range(2):
        with pa.CompressedOutputStream(tmp_path / f"data/{shard}.tfrecord.zst", "zstd") as file:
            for number in range(shard * 200, shard * 200 + 200):
                file.write(framed(example(id=number, blob=bytes(1 << 20))))
    flags = ["--compress=zstd", "--shard-size=8MiB", "--sort-memory=8MiB", "--threads=2"]
    for name, shuffle in {"in-order": [], "shuffled": ["--shuffle"]}.items():
        peak = peak_memory("pack", tmp_path / "data", "-o", tmp_path / name, *flags, *shuffle)
        assert peak < 200 << 20
    first = fb.read_tfrecord(tmp_path / "shuffled").parse_example({"id": INT}).take(100)
    assert 30 < sum(number < 200 for number in ids(fb.Loader(first.batch(10)))) < 70


def test_a_shuffle_of_very_many_shards_is_uniform(tmp_path):
    rows = fb.read_tfrecord(write_numbered(tmp_path / "data", [4] * 1100))
    pack(rows.shuffle(100, block_size=1), tmp_path / "out", "--shuffle")
    order = stored_ids(tmp_path / "out")
    assert_uniform(order)
    # A loader deals the shards into two groups, so its first half draws on only 550.
    assert len({number // 4 for number in order[:2200]}) > 950


def test_the_seed_decides_the_order_and_a_take_keeps_its_records(tmp_path):
    rows = write_blocks(tmp_path / "data", "gzip", 6, 100).shuffle(200).take(450)
    for seed in range(2):
        pack(rows, out := tmp_path / str(seed), "--shuffle", "--seed", seed)
        chosen = ids(fb.Loader(rows.batch(50), seed=seed))
        assert sorted(stored_ids(out)) == sorted(chosen)
        blocks_first = {number // 100 for number in stored_ids(out)[:100]}
        assert blocks_first == {number // 100 for number in chosen}
    assert stored_ids(tmp_path / "0") != stored_ids(tmp_path / "1")


@pytest.mark.parametrize("kind", ["zstd", "parquet"])
def test_a_pipeline_is_packed_in_the_order_of_its_loader(tmp_path, kind):
    rows = write_blocks(tmp_path / "data", kind, 5, 300)
    if kind == "zstd":
        lines = (json.dumps({"id": n, "text": "x"}) + "\n" for n in range(1500, 1800))
        (tmp_path / "data/002-plain.jsonl").write_text("".join(lines))
    cases = {
        "interleaved": (rows.shuffle(100, interleave=2), []),
        "subset": (rows.skip(100).take(1000).skip(250), []),
        "windows": (rows.skip(10).shuffle(600).skip(5).take(1400), []),
        # One window is a uniform shuffle already.
        "whole": (rows.shuffle(), ["--shuffle"]),
        "nothing": (rows.take(0), ["--shuffle"]),
    }
    for name, (pipeline, flags) in cases.items():
        pack(pipeline, tmp_path / name, *flags, *LITTLE_MEMORY)
        assert stored_ids(tmp_path / name) == ids(fb.Loader(pipeline.batch(100))), name


@pytest.mark.parametrize("order", ["stored", "windows", "uniform"])
def test_an_interrupted_run_continues_to_the_same_bytes(tmp_path, order):
    rows = write_blocks(tmp_path / "data", "zstd", 4, 300, lambda n: "x" * 40_000 * (n == 700))
    rows = rows if order == "stored" else rows.shuffle(600)
    flags, out = ["--shard-size=2KiB", *["--shuffle"] * (order == "uniform")], tmp_path / "out"
    pack(rows, out, *flags, command=refusal, **limit_files_to(30_000))
    assert not ledger(out)["complete"]
    assert "continuing after" in pack(rows, out, *flags, *LITTLE_MEMORY).stdout
    pack(rows, tmp_path / "fresh", *flags)
    assert contents(out) == contents(tmp_path / "fresh")
    assert "nothing to do" in pack(rows, out, *flags).stdout


def test_scratch_data_is_private_and_a_full_disk_names_the_flag(tmp_path, monkeypatch):
    rows, out = write_blocks(tmp_path / "data", "gzip", 2, 1000).shuffle(1000), tmp_path / "out"
    flags = ["--shuffle", *LITTLE_MEMORY]
    monkeypatch.setenv("FOREBAY_CACHE", str(tmp_path / "cache"))
    message = pack(rows, out, *flags, command=refusal, **limit_files_to(30_000))
    assert f"{tmp_path}/cache/spill: cannot keep scratch data" in message
    assert "--spill" in message
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOREBAY_SPILL", str(tmp_path / "file"))
    assert f"{tmp_path}/file: cannot keep" in pack(rows, out, *flags, command=refusal)

    # Every record is a run, and there are far more of those than files may be open.
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))}
    pack(rows, out, "--shuffle", "--sort-memory=1", "--spill", tmp_path / "spill", **few_files)
    assert sorted(stored_ids(out)) == list(range(2000))
    for folder in tmp_path / "cache/spill", tmp_path / "spill":
        assert (stat.S_IMODE(folder.stat().st_mode), list(folder.iterdir())) == (0o700, [])


@pytest.mark.parametrize("flags", [[], ["--shuffle"]])
def test_a_row_group_that_is_damaged_near_its_end_is_left_out_whole(tmp_path, flags):
    table = pa.table({"id": range(8000), "text": [f"{n:04}" * 1000 for n in range(8000)]})
    options = {"write_page_checksum": True, "use_dictionary": False, "write_batch_size": 100}
    pq.write_table(table, file := io.BytesIO(), row_group_size=2000, **options)
    content = bytearray(file.getvalue())
    for group in 1, 3:
        chunk = pq.read_metadata(file).row_group(group).column(1)
        content[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    (tmp_path / "a.parquet").write_bytes(content)
    rows = fb.read_parquet(tmp_path / "a.parquet")
    rows = rows.shuffle(2000) if flags else rows
    out = tmp_path / "out"
    assert "more than 3999 bad" in pack(rows.skip_errors(3999), out, *flags, command=refusal)
    done = pack(rows.skip_errors(4000), out, *flags, "--sort-memory=1MiB")
    assert "skipped 4,000 bad records" in done.stdout
    assert sorted(stored_ids(out)) == [*range(2000), *range(4000, 6000)]


def test_a_weak_shuffle_of_the_release_ends_as_it_began(tmp_path, monkeypatch):
    release.copy(RELEASE, tmp_path)
    shutil.copytree(WEAK_SHUFFLE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    command = ["pack", "pipeline.toml", "--shuffle", "--shard-size=4KiB", "-o"]
    done = run(*command, "interrupted")
    assert "continuing after" in done.stdout
    assert "weaker shuffle" in done.stderr
    assert shards(Path("interrupted")) == shards(Path("whole"))
    assert "nothing to do" in run(*command, "whole").stdout

    run(*command, "fresh")
    assert shards(Path("fresh")) != shards(Path("whole"))
    assert sorted(stored_ids("fresh")) == sorted(stored_ids("whole"))
    run(*command, "whole", "--overwrite")
    assert contents(Path("whole")) == contents(Path("fresh"))
