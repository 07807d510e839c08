"""The first scan: its spread over the fleet, its memory, its progress, and early refusals."""

import gzip
import lzma
import random
import re
from functools import partial

import pyarrow as pa
import pytest

import forebay as fb
from support import data
from support.cluster import eventually

MIB = 1 << 20
LINE = b'{"text": "%s"}\n' % (b"a" * (MIB // 16 - 13))


@pytest.fixture(params=["embedded", "remote"])
def small_loader(request, cluster, store, tmp_path):
    """`fb.Loader` with 16 MiB of memory and a spill folder of 1 MiB."""
    if request.param == "embedded":
        return partial(fb.Loader, memory="16MiB", spill=tmp_path, spill_size="1MiB", timeout=20)
    cluster.start_dispatcher("--allow", store.url)
    cluster.start_worker("--memory", "16MiB", "--spill", tmp_path, "--spill-size", "1MiB")
    return partial(fb.Loader, service=cluster.address, timeout=20)


def count(pipeline, make_loader=fb.Loader, **options):
    return len(make_loader(pipeline.batch(1), **options))


def test_a_worker_takes_one_large_shard_for_each_thread(cluster, store, in_background):
    urls = [store.add(f"{number}.jsonl", LINE * 144, gate=MIB) for number in range(4)]
    cluster.start_dispatcher("--allow", store.url)
    records = in_background(count, fb.read_jsonl(urls), service=cluster.address, timeout=30)
    for threads, scans in [(1, 1), (2, 3), (1, 4)]:
        cluster.start_worker(threads=threads)
        eventually(lambda scans=scans: len(store.held) >= scans)
        cluster.status()
        assert len(store.held) == scans
    store.opened.set()
    assert records.result() == 4 * 144


def test_small_shards_overlap_on_one_thread(cluster, store, in_background):
    urls = [store.add(f"{number}.jsonl", LINE * 8, gate=1) for number in range(4)]
    cluster.start_dispatcher("--allow", store.url)
    cluster.start_worker()
    records = in_background(count, fb.read_jsonl(urls), service=cluster.address, timeout=30)
    eventually(lambda: len(store.held) == 4)
    store.opened.set()
    assert records.result() == 4 * 8


def test_scans_with_large_windows_stay_within_the_memory(cluster, store):
    record = data.framed(bytes(64 << 10))
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 48 * MIB}]
    shard = lzma.compress(record * 768, filters=filters)
    urls = [store.add(f"{number}.tfrecord.xz", shard) for number in range(12)]
    cluster.start_dispatcher("--allow", store.url)
    worker = cluster.start_worker("--memory", "128MiB", threads=16)
    assert count(fb.read_tfrecord(urls), service=cluster.address) == 12 * 768
    assert worker.peak_memory() < 256 * MIB


def test_a_waiting_loader_says_how_many_bytes_are_scanned(
    small_loader, store, in_background, caplog
):
    url = store.add("a.jsonl", LINE * 144, gate=3 * MIB)
    records = in_background(count, fb.read_jsonl(url), small_loader)
    notice = eventually(lambda: re.search("waiting for the first scan.*", caplog.text))
    assert "3.8 MiB of 9.0 MiB, 0 of 1 shards" in notice[0]
    store.opened.set()
    assert records.result() == 144


def test_a_loader_shows_the_bytes_of_a_scan_that_it_shares(store, in_background, caplog):
    pipeline = fb.read_jsonl(store.add("a.jsonl", LINE * 144, gate=3 * MIB))
    loaders = [in_background(count, pipeline) for _ in range(2)]
    eventually(lambda: caplog.text.count("waiting for the first scan") == 2)
    assert caplog.text.count("3.8 MiB of 9.0 MiB, 0 of 1 shards") == 2
    store.opened.set()
    assert [loader.result() for loader in loaders] == [144, 144]


@pytest.mark.parametrize("size", ["stored", "declared"])
def test_a_shard_that_cannot_fit_is_refused_at_its_first_bytes(small_loader, store, size):
    noise = random.Random(0).randbytes(MIB // 2).hex().encode()
    line = b'{"text": "%s"}\n' % noise
    if size == "stored":
        shard = gzip.compress(line, 1) * 40
    else:
        shard = pa.compress(line + LINE * 400, "zstd", asbytes=True)
    url = store.add("a.jsonl", shard, gate=1)
    with pytest.raises(fb.PipelineError, match=r"a\.jsonl.*unpacked.*--spill-size"):
        count(fb.read_jsonl(url), small_loader)


def test_a_file_that_is_larger_than_its_contents_is_not_refused(small_loader, store):
    url = store.add("a.jsonl.gz", gzip.compress(LINE) + bytes(24 * MIB))
    assert count(fb.read_jsonl(url), small_loader) == 1


@pytest.mark.parametrize(
    ("first", "stages", "message"),
    [
        (gzip.compress(b"a\n" + (b"x" * 999 + b"\n") * 16_000), lambda p: p, "--spill-size"),
        (
            gzip.compress(b"a\n" + b"1\n" * 3_000_000),
            lambda p: p.shuffle(4_000_000, interleave=2),
            "buffer_size",
        ),
        (b"a\n1\n", lambda p: p.select("b"), 'field "b"'),
    ],
    ids=["block", "buffer_size", "field"],
)
def test_the_first_shard_refuses_a_job_while_others_are_scanned(
    small_loader, store, first, stages, message
):
    urls = [store.add("a.csv", first), store.add("b.csv", b"a\n" + b"1\n" * (MIB // 4), gate=1)]
    with pytest.raises(fb.PipelineError, match=message):
        count(stages(fb.read_csv(urls)), small_loader)


def test_a_later_shard_may_bring_a_field(store, in_background, caplog):
    late = LINE * 8 + b'{"b": 2}\n'
    urls = [store.add("a.jsonl", b'{"a": 1}\n'), store.add("b.jsonl", late, gate=1)]
    records = in_background(count, fb.read_jsonl(urls).select("b"))
    eventually(lambda: "1 of 2 shards" in caplog.text or records.done())
    store.opened.set()
    assert records.result() == 10
