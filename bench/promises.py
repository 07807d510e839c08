"""Measure what the guarantees page states: `promises.py scaling|stalls|unordered|soak`.

These use the tests' real clusters. `scaling` and `stalls` slow workers down on purpose, which
only a debug build allows, so run `cargo build` first.
"""

import argparse
import http.server
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import psutil
from shards import write_zstd

import forebay as fb

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import data
from support.cluster import Cluster, Server
from support.operations import HTTP, scrape


def rate(batches: Iterator[Any], seconds: float) -> float:
    start, records = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        records += len(next(batches)["id"])
    return records / elapsed


def scaling(folder: Path, seconds: float) -> None:
    """One rank's records a second, from workers that each make about 1,000."""
    plain = data.numbered(data.write_numbered(folder / "plain", [25_000] * 4, 256))
    data.write_numbered(folder / "zstd", [25_000] * 4, 256)
    subprocess.run(["zstd", "-q", "--rm", *(folder / "zstd").iterdir()], check=True)
    for shard in (folder / "zstd").glob("*.zst"):
        shard.rename(shard.with_suffix(""))  # compression is recognised by content
    compressed = data.numbered(folder / "zstd")
    cases = {
        "plain shards, shuffle(1024)": plain.shuffle(1024),
        # A window is then one shard, which all workers get from its owner.
        "zstd shards, shuffle(1024)": compressed.shuffle(1024),
        "zstd shards, shuffle()": compressed.shuffle(),
        "zstd shards, shuffle(interleave=4)": compressed.shuffle(interleave=4),
    }
    for name, records in cases.items():
        print(name)
        one = None
        for workers in (1, 2, 4, 8, 16):
            with Cluster(Path(tempfile.mkdtemp(dir=folder)), folder) as cluster:
                service = cluster.start(workers, fault="sleep=1000").address
                with fb.Loader(records.repeat().batch(64), service=service) as loader:
                    batches = iter(loader)
                    next(batches)
                    rate(batches, 3)
                    result = rate(batches, seconds)
            one = one or result
            share = result / one / workers
            print(f"{workers:2} workers: {result:6.0f} records/s, {share:.0%} of linear")


def waits(
    folder: Path, records: fb.Pipeline, fault: Callable[[Cluster], Any], seconds: float
) -> tuple[float, float]:
    """The wait for the first batch once the data is open, and the longest wait after the fault."""
    with Cluster(Path(tempfile.mkdtemp(dir=folder)), folder) as cluster:
        service = cluster.start(3, *HTTP, fault="sleep=200").address
        with fb.Loader(records.shuffle(512).repeat().batch(64), service=service) as loader:
            _ = loader.fingerprint  # opens the data
            start, times = time.perf_counter(), []
            for step, _ in enumerate(islice(loader, 50 + int(seconds * 50))):
                times.append(time.perf_counter())
                if step == 50:
                    threading.Thread(target=fault, args=[cluster], daemon=True).start()
                time.sleep(0.02)
    return times[0] - start, max(b - a for a, b in pairwise(times[50:])) - 0.02


def stalls(folder: Path, seconds: float) -> None:
    """The longest wait for a batch after each fault, with three workers and a 20 ms step."""

    def replace(cluster: Cluster) -> None:
        for server in cluster.servers:
            server.end()
        cluster.start(3, fault="sleep=200")

    def slow_down(cluster: Cluster) -> None:
        while (worker := cluster.workers[0]).poll() is None:
            for signal, pause in ((worker.freeze, 0.95), (worker.thaw, 0.05)):
                signal()
                time.sleep(pause)

    faults: dict[str, Callable[[Cluster], Any]] = {
        "none": lambda cluster: None,
        "worker killed": lambda cluster: cluster.workers[0].end(),
        "worker terminated": lambda cluster: cluster.workers[0].terminate(),
        "worker frozen": lambda cluster: cluster.workers[0].freeze(),
        "worker running 5% of the time": slow_down,
        "dispatcher restarted": lambda c: (c.dispatcher.end(), c.start_dispatcher()),
        "dispatcher frozen": lambda cluster: cluster.dispatcher.freeze(),
        "every server replaced": replace,
    }
    records = data.numbered(data.write_numbered(folder, [25_000] * 4, 256))
    for name, fault in faults.items():
        _, stall = waits(folder, records, fault, seconds)
        print(f"{name:30} {stall:.2f} s")

    def owner(cluster: Cluster) -> Server:
        """The fault comes within the first shard, so only its owner has sent any records."""
        sent = {w: scrape(w)["forebay_worker_peer_sent_bytes_total"] for w in cluster.workers}
        assert any(sent.values())
        return max(sent, key=sent.get)

    owner_faults: dict[str, Callable[[Cluster], Any]] = {
        "none": lambda cluster: None,
        "owner killed": lambda cluster: owner(cluster).end(),
        "owner frozen": lambda cluster: owner(cluster).freeze(),
    }
    write_zstd(folder, records=50_000, shards=3)
    # A shuffled batch needs nearly all of its shard, and with one shard nothing is read ahead.
    unpacking, _ = waits(folder, fb.read_jsonl(folder / "0.jsonl.zst"), faults["none"], 0.1)
    print(f"\n{'unpacking a 100 MB zstd shard':30} {unpacking:.2f} s")
    for name, fault in owner_faults.items():
        _, stall = waits(folder, fb.read_jsonl(folder / "*.jsonl.zst"), fault, seconds)
        print(f"{name:30} {stall:.2f} s")


def unordered(folder: Path, seconds: float) -> None:
    """An epoch with a 10 ms step, when one shard in eight takes 1 s to answer each request."""
    data.write_numbered(folder, [640] * 8, 16_384)
    slow = threading.Event()

    class Shards(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            if slow.is_set() and self.path.endswith("3.tfrecord"):
                time.sleep(1)
            size = (path := folder / self.path[1:]).stat().st_size
            first, last = self.headers.get("Range", f"bytes=0-{size - 1}")[6:].split("-")
            end = min(int(last or size) + 1, size)
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Range", f"bytes {first}-{end - 1}/{size}")
            self.send_header("Content-Length", str(end - int(first)))
            self.send_header("ETag", '"1"')
            self.end_headers()
            if self.command == "GET":
                with path.open("rb") as file:
                    self.wfile.write(os.pread(file.fileno(), end - int(first), int(first)))

        do_HEAD = do_GET

        def log_message(self, *arguments: Any) -> None:
            pass

    http.server.ThreadingHTTPServer.request_queue_size = 256
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Shards)
    server.handle_error = lambda *request: None  # the loader drops requests it no longer needs
    threading.Thread(target=server.serve_forever, daemon=True).start()
    shards = fb.read_tfrecord(f"http://127.0.0.1:{server.server_port}/0000{{0..7}}.tfrecord")
    for deterministic in (True, False):
        slow.clear()
        with fb.Loader(shards.batch(32), deterministic=deterministic, prefetch=32) as loader:
            steps = len(loader)
            slow.set()
            for _ in loader:
                time.sleep(0.01)
            waited = loader.stats()["wait_seconds"]
        print(f"deterministic={deterministic}: waited {waited:.2f} s in {steps} steps")


def soak(folder: Path, seconds: float) -> None:
    """Resident megabytes in each fifth of a run of short epochs, with a new job every 50."""
    images = data.decoded(data.write_images(folder, data.photos(250), shards=4)).shuffle()
    pipeline = images.random_resized_crop("image", 224).random_flip("image").batch(32)
    with Cluster(folder, folder) as cluster:
        cluster.start(1, "--memory", "256MiB")
        pids = {"trainer": os.getpid(), "dispatcher": cluster.dispatcher.pid}
        processes = {
            k: psutil.Process(v) for k, v in (pids | {"worker": cluster.workers[0].pid}).items()
        }
        peaks = {name: [0] * 5 for name in processes}
        start, epochs = time.monotonic(), 0
        while (fifth := int((time.monotonic() - start) / seconds * 5)) < 5:
            if epochs % 50 == 0:
                loader = fb.Loader(pipeline, service=cluster.address, seed=epochs)
            for _ in loader:
                time.sleep(0.1)
            epochs += 1
            for name, process in processes.items():
                peaks[name][fifth] = max(peaks[name][fifth], process.memory_info().rss // 10**6)
    for name, megabytes in peaks.items():
        print(f"{name:10}", *megabytes)


def main() -> None:
    runs = {run.__name__: run for run in (scaling, stalls, unordered, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--seconds", type=float, help="per case: 10, or 600 for soak")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["FOREBAY_CACHE"] = cache
        runs[args.run](Path(folder), args.seconds or (600 if args.run == "soak" else 10))


if __name__ == "__main__":
    main()
