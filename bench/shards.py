"""Measure an epoch of large shards beside one plain pass over them: `shards.py --data DIR`.

The sources are four zstd shards of JSON Lines and one Parquet row group, each of 1 GB unpacked.
They are made once in DIR, and read from disk and from MinIO. The spill folder and MinIO's copy go
there too, so allow 15 GB. Linux only. It needs zstd, curl, minio, boto3 and pyarrow.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from compare import load_into_page_cache
from loaders import cpu_s, tree_sum
from storage import BUCKET, KEYS

import forebay as fb

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.cluster import Cluster
from support.operations import HTTP, scrape

SHARDS, SHARD_RECORDS, TEXT_BYTES, BATCH = 4, 500_000, 1976, 256
REGION = "us-east-1"
NOTES = """
- A baseline only unpacks. Forebay also parses, shuffles, and makes batches of Python strings.
- A scan builds the indexes, once for a data set. Each epoch starts in new processes that have them.
- CPU and memory cover the trainer, the dispatcher and the workers, but not MinIO, which shares the
  cores. Memory is the sum of their peak resident sizes, without the page cache.
- An epoch is counted up to its last batch. By then the loader has begun to read ahead for the next
  epoch, and that work is included: it shows as fetched / stored above 1.
- An embedded loader has no count of the bytes that it reads from disk."""


# Data


@cache
def corpus() -> bytes:
    """Made-up words with Zipf's frequencies. It is too long for zstd to find a record twice."""
    rng = np.random.default_rng(0)
    words = [bytes(rng.integers(97, 123, n, np.uint8)) for n in rng.integers(2, 10, 20_000)]
    return b" ".join([words[i] for i in (rng.zipf(1.15, 5_000_000) % len(words)).tolist()])


def texts(ids: range) -> Iterator[bytes]:
    source = corpus()
    for start in np.random.default_rng(ids.start).integers(0, len(source) - TEXT_BYTES, len(ids)):
        yield source[start : start + TEXT_BYTES]


def write_zstd(folder: Path, records: int, shards: int = SHARDS) -> None:
    for shard in range(shards):
        ids = range(shard * records, (shard + 1) * records)
        command = ["zstd", "-q", "-o", folder / f"{shard}.jsonl.zst"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=1 << 20) as zstd:
            for row in zip(ids, texts(ids), strict=True):
                zstd.stdin.write(b'{"id":%d,"text":"%b"}\n' % row)
        assert zstd.returncode == 0


def write_parquet(folder: Path, records: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    text = pa.array(texts(range(records)), pa.string(), size=records)
    table = pa.table({"id": np.arange(records), "text": text})
    pq.write_table(table, folder / "0.parquet", row_group_size=records, compression="zstd")


def make(folder: Path, write: Callable[[Path, int], None], records: int) -> None:
    if not folder.exists():
        draft = folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write(draft, records)
        draft.rename(folder)


# Measuring. Each case runs in a new process, so that its peak memory is its own.


@dataclass
class Source:
    kind: str
    folder: Path
    records: int
    endpoint: str | None  # MinIO's, or None to read the folder itself

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.iterdir())

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def location(self) -> str:
        return f"s3://{BUCKET}/{self.kind}" if self.endpoint else str(self.folder)


@dataclass
class Figures:
    seconds: float
    cpu_seconds: float
    peak_bytes: float
    fetched_bytes: float | None = None
    first_batch_seconds: float | None = None
    worker_peak_bytes: float | None = None


def peak_memory(process: psutil.Process) -> int:
    """The most resident bytes that a process has had, or 0 once it has ended."""
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10
    return 0


def zstd_pass(source: Source) -> Figures:
    start, cpu, peak = time.perf_counter(), cpu_s(), 0
    with ExitStack() as stack:
        files, stream = source.files, None
        if source.endpoint:
            urls = [f"{source.endpoint}/{BUCKET}/{source.kind}/{file.name}" for file in files]
            curl = subprocess.Popen(["curl", "-fsS", *urls], stdout=subprocess.PIPE)
            files, stream = [], stack.enter_context(curl).stdout
        zstd = psutil.Popen(["zstd", "-dcq", *files], stdin=stream, stdout=subprocess.DEVNULL)
        while zstd.poll() is None:
            peak = max(peak, peak_memory(zstd))
            time.sleep(0.02)
        assert zstd.returncode == 0
    return Figures(time.perf_counter() - start, cpu_s() - cpu, peak, source.stored_bytes)


def pyarrow_pass(source: Source) -> Figures:
    import pyarrow.parquet as pq
    from pyarrow.fs import LocalFileSystem, S3FileSystem

    store = LocalFileSystem()
    if source.endpoint:
        store = S3FileSystem(endpoint_override=source.endpoint, region=REGION, anonymous=True)
    path = f"{source.location.removeprefix('s3://')}/{source.files[0].name}"
    start, cpu = time.perf_counter(), cpu_s()
    table = pq.ParquetFile(path, filesystem=store).read_row_group(0, use_threads=False)
    seconds = time.perf_counter() - start
    assert len(table) == source.records
    return Figures(seconds, cpu_s() - cpu, tree_sum(peak_memory), source.stored_bytes, seconds)


def forebay_pass(
    source: Source, scratch: Path, workers: int, is_scan: bool, interleave: int | None = None
) -> Figures:
    """The first scan or one epoch, with the indexes in `scratch`. No workers means embedded."""
    os.environ |= {"FOREBAY_CACHE": str(scratch), "FOREBAY_SPILL": str(scratch / "spill")}
    read = fb.read_jsonl if source.kind == "zstd" else fb.read_parquet
    pipeline = read(f"{source.location}/*").shuffle(interleave=interleave).batch(BATCH)
    with Cluster(Path(tempfile.mkdtemp(dir=scratch)), source.location) as cluster:
        service = cluster.start(workers, "--memory", "512MiB", *HTTP).address if workers else ""
        start, cpu, first_batch_seconds = time.perf_counter(), cpu_s(), None
        times_seen = np.zeros(source.records, np.uint8)
        with fb.Loader(pipeline, service=service) as loader:
            if is_scan:
                len(loader)
            else:
                for batch in loader:
                    first_batch_seconds = first_batch_seconds or time.perf_counter() - start
                    np.add.at(times_seen, batch["id"], np.uint8(1))
            figures = Figures(time.perf_counter() - start, cpu_s() - cpu, tree_sum(peak_memory))
            figures.first_batch_seconds = first_batch_seconds
            if workers:
                reads = [scrape(w)["forebay_storage_read_bytes_total"] for w in cluster.workers]
                figures.fetched_bytes = sum(reads)
                figures.worker_peak_bytes = max(w.peak_memory() for w in cluster.workers)
    assert is_scan or (times_seen == 1).all(), "an epoch has each record once"
    return figures


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


# Reporting

COLUMNS = (
    "source",
    "store",
    "reader",
    "seconds",
    "CPU µs a record",
    "CPU / baseline",
    "fetched MB",
    "fetched / stored",
    "peak MiB",
    "largest worker's MiB",
    "first batch s",
)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def cell(value: float | None, unit: float, digits: int) -> str:
    return "" if value is None else f"{value / unit:,.{digits}f}"


def compare(source: Source, scratch: Path, minio: psutil.Process) -> None:
    embedded, service = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
    baselines = {"zstd": ("`zstd -d`", zstd_pass), "parquet": ("pyarrow", pyarrow_pass)}
    cases = [
        baselines[source.kind],
        ("embedded: first scan", forebay_pass, embedded, 0, True),
        ("embedded: `shuffle()`", forebay_pass, embedded, 0, False),
        ("embedded: `shuffle(interleave=4)`", forebay_pass, embedded, 0, False, 4),
        ("2 workers of 512 MiB: first scan", forebay_pass, service, 2, True),
        ("2 workers of 512 MiB: `shuffle()`", forebay_pass, service, 2, False),
    ]
    baseline = None
    for name, function, *arguments in cases:
        sent_before = minio.io_counters().write_chars
        figures = in_new_process(function, source, *arguments)
        if source.endpoint:
            figures.fetched_bytes = minio.io_counters().write_chars - sent_before
        baseline = baseline or figures
        print_row(
            source.kind,
            "MinIO" if source.endpoint else "disk",
            name,
            cell(figures.seconds, 1, 1),
            cell(figures.cpu_seconds, source.records / 1e6, 2),
            cell(figures.cpu_seconds, baseline.cpu_seconds, 2),
            cell(figures.fetched_bytes, 1e6, 0),
            cell(figures.fetched_bytes, source.stored_bytes, 2),
            cell(figures.peak_bytes, 1 << 20, 0),
            cell(figures.worker_peak_bytes, 1 << 20, 0),
            cell(figures.first_batch_seconds, 1, 2),
        )


def main() -> None:
    from support.s3 import Minio  # here, as boto3 would add to every case's memory

    writers = {"zstd": write_zstd, "parquet": write_parquet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scale", type=float, default=1.0, help="the GB in a shard, from 0.01")
    parser.add_argument("--sources", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("--stores", nargs="+", choices=["disk", "minio"], default=["disk", "minio"])
    args = parser.parse_args()
    records = round(SHARD_RECORDS * args.scale)
    root = args.data.resolve() / f"shards-{records}"
    for kind in args.sources:
        in_new_process(make, root / kind, writers[kind], records)

    for name in list(os.environ):
        if name.startswith(("AWS_", "FOREBAY_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ |= KEYS | {"AWS_REGION": REGION, "AWS_EC2_METADATA_DISABLED": "true"}
    with tempfile.TemporaryDirectory(dir=root) as scratch, Minio(Path(scratch)) as minio:
        os.environ |= {"HOME": scratch, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{minio.port}"}
        minio.client.create_bucket(Bucket=BUCKET)
        minio.publish(BUCKET)
        print_row(*COLUMNS)
        print_row(*["---"] * 3, *["---:"] * (len(COLUMNS) - 3))
        for kind in args.sources:
            for store in args.stores:
                total = records * SHARDS if kind == "zstd" else records
                source = Source(kind, root / kind, total, endpoint=None)
                if store == "minio":
                    minio.upload(BUCKET, source.folder, f"{kind}/")
                    source.endpoint = os.environ["AWS_ENDPOINT_URL"]
                else:
                    load_into_page_cache(source.folder)
                compare(source, Path(scratch), psutil.Process(minio.process.pid))
    print(NOTES)


if __name__ == "__main__":
    main()
