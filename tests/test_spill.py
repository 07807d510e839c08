"""Shards and row groups that are larger than memory, and the folder that they are unpacked into."""

import gzip
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import forebay as fb
from support import data, shards
from support.cluster import eventually
from support.operations import HTTP, scrape

MEMORY = 32 << 20
SLACK = 128 << 20
SIZE = 20_000
SHARD = 2000  # 38 MiB
SPILL_USED = "forebay_worker_spill_used_bytes"
SPILL_WRITTEN = "forebay_worker_spill_written_bytes_total"
STORAGE_READ = "forebay_storage_read_bytes_total"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four shards, each larger than the memory budget. They are indexed already."""
    folder = shards.write_shards(tmp_path_factory.mktemp("shards"), [SHARD] * 4, SIZE)
    assert len(fb.Loader(fb.read_jsonl(folder).batch(SHARD))) == 4
    return folder


def shuffled(folder, **options):
    return fb.read_jsonl(folder).shuffle(SHARD, **options).batch(50)


@pytest.mark.parametrize("kind", ["jsonl.zst", "parquet"])
def test_unequal_blocks_far_over_the_budget_stay_within_it(tmp_path, cluster, kind):
    counts = [10, 10_000, 300, 10, 10]  # up to 190 MiB
    if kind == "parquet":
        records = fb.read_parquet(shards.write_row_groups(tmp_path / "a.parquet", counts, SIZE))
    else:
        records = fb.read_jsonl(shards.write_shards(tmp_path / "data", counts, SIZE))
    (worker,) = cluster.start(1, "--memory", MEMORY, threads=2).workers
    ids = shards.checked_ids(fb.Loader(records.shuffle().batch(64), service=cluster.address), SIZE)
    assert sorted(ids) == list(range(sum(counts)))
    assert worker.peak_memory() < MEMORY + SLACK


def test_shards_with_long_windows_are_not_all_unpacked_at_once(tmp_path, cluster):
    """Each decoder takes 64 MiB, so the eight together would pass the bound."""
    shards.write_jsonl(first := tmp_path / "0.jsonl.zst", range(3500), SIZE)
    frame = bytearray(first.read_bytes())
    frame[5] = (26 - 10) << 3  # the window that `zstd --long=26` declares
    first.write_bytes(frame)
    for number in range(1, 8):
        os.link(first, tmp_path / f"{number}.jsonl.zst")
    (worker,) = cluster.start(1, "--memory", "384MiB", threads=2).workers
    pipeline = fb.read_jsonl(tmp_path).select("id").shuffle(interleave=8).batch(1000)
    assert len(data.ids(fb.Loader(pipeline, service=cluster.address))) == 8 * 3500
    assert worker.peak_memory() < (384 << 20)


@pytest.mark.parametrize("order", ["stored", "shuffled", "interleaved"])
def test_every_kind_of_field_comes_back_from_the_spill_folder(tmp_path, order):
    lines = []
    for n in range(3000):
        record = {"id": n, "text": shards.text_of(n, 400), "tokens": [n, None][: n % 3]}
        record |= {"words": ["é"] * (n % 4), "score": None if n % 5 == 0 else n / 2}
        lines.append("{broken" if n % 1000 == 7 else json.dumps(record))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    records = fb.read_jsonl(tmp_path / "a.jsonl.gz").skip_errors(3).fill_null({"tokens": -1})
    if order != "stored":
        records = records.shuffle(500, interleave=2 if order == "interleaved" else None)
    pipeline, spill = records.batch(64), tmp_path / "spill"
    spilling, roomy = fb.Loader(pipeline, memory="1MiB", spill=spill), fb.Loader(pipeline)
    assert data.digests(spilling) == data.digests(roomy)
    assert sorted(error.record for error in spilling.errors) == [7, 1007, 2007]
    assert shards.open_files_in(spill, os.getpid())
    spilling.close()
    eventually(lambda: not shards.open_files_in(spill, os.getpid()))


def test_the_folder_is_private_counted_and_empty_even_after_a_crash(folder, tmp_path, cluster):
    spill = tmp_path / "not" / "there"
    flags = ("--memory", MEMORY, "--spill", spill, "--spill-size", "1GiB", *HTTP)
    (worker,) = cluster.start(1, *flags).workers
    batches = iter(fb.Loader(shuffled(folder), service=cluster.address))
    next(batches)
    metrics = scrape(worker)
    assert metrics["forebay_worker_spill_budget_bytes"] == 1 << 30
    assert metrics[SPILL_USED] > MEMORY
    assert metrics["forebay_worker_spill_read_bytes_total"] >= 50 * SIZE
    assert {os.stat(link).st_mode & 0o777 for link in shards.open_files_in(spill, worker.pid)} == {
        0o600
    }
    assert spill.stat().st_mode & 0o777 == 0o700
    worker.end()
    assert list(spill.iterdir()) == []


def test_the_next_shard_is_unpacked_ahead_and_an_ended_job_leaves_nothing(folder, cluster):
    (worker,) = cluster.start(1, "--memory", MEMORY, *HTTP).workers
    with fb.Loader(shuffled(folder), service=cluster.address, prefetch=2) as loader:
        assert len(data.ids(islice(loader, 8))) == SHARD // 5
        eventually(lambda: scrape(worker)[SPILL_WRITTEN] > 2 * SHARD * SIZE)
        assert scrape(worker)[SPILL_WRITTEN] < 2.1 * SHARD * SIZE
    eventually(lambda: scrape(worker)[SPILL_USED] == 0, timeout=60)


def test_two_jobs_and_ranks_far_apart_unpack_each_shard_once(folder, cluster):
    (worker,) = cluster.start(1, "--memory", MEMORY, *HTTP).workers
    ranks = [(0, 0), (1, 20), (2, 40)]  # each with the steps that it is ahead by

    def read(seed, rank, ahead):
        loader = fb.Loader(
            shuffled(folder), service=cluster.address, seed=seed, rank=rank, world_size=3
        )
        batches = iter(loader)
        return batches, data.ids(islice(batches, ahead))

    readers = [read(seed, *rank) for seed in (1, 2) for rank in ranks]
    with ThreadPoolExecutor(len(readers)) as pool:
        ids = list(pool.map(lambda reader: reader[1] + data.ids(reader[0]), readers))
    assert sorted(n for own in ids for n in own) == sorted([*range(4 * SHARD)] * 2)
    assert scrape(worker)[STORAGE_READ] == pytest.approx(shards.stored_bytes(folder), rel=0.01)


def test_a_budget_of_two_shards_costs_only_time(folder, cluster):
    (worker,) = cluster.start(1, "--memory", MEMORY, "--spill-size", "80MiB", *HTTP).workers
    ids, most_used = [], 0
    for batch in fb.Loader(shuffled(folder), service=cluster.address):
        ids += shards.checked_ids([batch], SIZE)
        most_used = max(most_used, scrape(worker)[SPILL_USED])
    assert sorted(ids) == list(range(4 * SHARD))
    assert SHARD * SIZE < most_used <= 80 << 20


def test_with_no_usable_folder_a_shard_runs_if_it_fits_in_memory(folder, tmp_path, cluster):
    (tmp_path / "file").touch()
    spill = tmp_path / "file" / "below"
    ids = data.ids(fb.Loader(shuffled(folder), memory="100MiB", spill=spill))
    assert ids == data.ids(fb.Loader(shuffled(folder)))

    service = cluster.start(1, "--memory", MEMORY, "--spill", spill).address
    assert f"the spill folder {spill}" in cluster.workers[0].log()
    for options in [
        {"service": service},
        {"memory": MEMORY, "spill": spill},
        {"memory": MEMORY, "spill_size": "1MiB"},
    ]:
        with pytest.raises(fb.PipelineError, match=r"does not fit in memory.*--spill-size"):
            list(fb.Loader(shuffled(folder), **options))


def test_a_disk_that_fills_up_gives_an_error_that_names_the_flag(folder, tmp_path):
    """A limit on the size of files fails a write as a full disk does."""
    code = f"""if True:
        import resource, forebay as fb
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))
        pipeline = fb.read_jsonl({str(folder)!r}).shuffle({SHARD}).batch(50)
        print(sum(len(batch["id"]) for batch in fb.Loader(pipeline, memory="100MiB")))
        list(fb.Loader(pipeline, memory="24MiB"))"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout == f"{4 * SHARD}\n"
    assert "File too large" in done.stderr.splitlines()[-1]
    assert "--spill" in done.stderr.splitlines()[-1]


RANK = """if True:
    import json, sys, forebay as fb
    folder, spill, rank, interleave = json.loads(sys.argv[1])
    pipeline = fb.read_jsonl(folder).shuffle(2000, interleave=interleave).batch(50)
    for batch in fb.Loader(pipeline, rank=rank, world_size=4, spill=spill, prefetch=2):
        print(batch["id"].tolist(), flush=True)
        sys.stdin.readline()"""


def start_ranks(folder, spill, interleave=None):
    """Four embedded ranks. Each prints a batch's ids, and waits for a line before the next."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    arguments = [json.dumps([str(folder), str(spill), rank, interleave]) for rank in range(4)]
    return [subprocess.Popen([sys.executable, "-c", RANK, own], **pipes) for own in arguments]


def take_step(ranks):
    ids = [number for rank in ranks for number in json.loads(rank.stdout.readline())]
    for rank in ranks:
        rank.stdin.write("\n")
    return ids


def files_in(spill):
    return [path for path in spill.rglob("*") if path.is_file()]


@pytest.mark.parametrize("interleave", [None, 2])
def test_embedded_ranks_on_a_host_unpack_a_shard_once_between_them(folder, tmp_path, interleave):
    ranks = start_ranks(folder, tmp_path, interleave)
    ids = [number for _ in range(30) for number in take_step(ranks)]
    written = 0
    for rank in ranks:
        with open(f"/proc/{rank.pid}/io") as counts:
            written += int(counts.read().split("wchar:")[1].split()[0])
    assert 3 * SHARD * SIZE < written < 4.1 * SHARD * SIZE
    assert {path.stat().st_mode & 0o777 for path in files_in(tmp_path)} == {0o600}

    ids += [number for _ in range(10) for number in take_step(ranks)]
    assert ids == data.ids(fb.Loader(shuffled(folder, interleave=interleave)))
    for rank in ranks:
        rank.communicate()
        assert rank.returncode == 0
    assert files_in(tmp_path) == []


def test_ranks_outlive_one_that_is_killed_and_the_next_run_clears_up(folder, tmp_path):
    ranks = start_ranks(folder, tmp_path)
    eventually(lambda: files_in(tmp_path))
    ranks[0].kill()
    expected = data.ids(fb.Loader(shuffled(folder)))
    for step in range(12):
        assert take_step(ranks[1:]) == expected[step * 200 + 50 : (step + 1) * 200]
    for rank in ranks:
        rank.kill()
        rank.communicate()
    assert files_in(tmp_path)
    len(fb.Loader(shuffled(folder), spill=tmp_path))
    assert files_in(tmp_path) == []
