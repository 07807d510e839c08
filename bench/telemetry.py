"""Measures the CPU time that telemetry adds to the servers.

    python bench/telemetry.py 'DATA/*.tfrecord'    # Examples with a JPEG `image`

Rounds alternate between no telemetry and all of it: a scrape and an OTLP export every second,
which is 15 to 60 times as often as is usual, with 1% or all of the splits traced.
"""

import argparse
import http.server
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import forebay as fb

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.cluster import Cluster
from support.operations import HTTP, scrape


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def thread_seconds(cluster):
    """The servers' CPU time in all, and outside the threads that make batches."""
    tasks = [
        task for server in cluster.servers for task in Path(f"/proc/{server.pid}/task").iterdir()
    ]
    times = [((task / "comm").read_text(), (task / "schedstat").read_text()) for task in tasks]
    times = [(name, int(text.split()[0]) / 1e9) for name, text in times]
    rest = sum(seconds for name, seconds in times if not name.startswith("forebay-cpu"))
    return sum(seconds for _, seconds in times), rest


def measure(pipeline, allow, env, seconds):
    """Microseconds a record: in all, and outside the threads that make batches."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), allow) as cluster:
        flags = HTTP if env else ()
        cluster.start_dispatcher(*flags, env=env)
        cluster.start_worker(*flags, env=env)
        with fb.Loader(pipeline, service=cluster.address) as loader:
            batches = iter(loader)
            for _ in range(10):
                next(batches)
            before, start, records, scrapes = thread_seconds(cluster), time.monotonic(), 0, 0
            while (elapsed := time.monotonic() - start) < seconds:
                records += len(next(batches)["image"])
                if env and elapsed > scrapes:
                    scrapes += 1
                    for server in cluster.servers:
                        scrape(server)
            after = thread_seconds(cluster)
        while cluster.servers:
            cluster.servers.pop().end()
    return [(end - begin) / records * 1e6 for begin, end in zip(before, after, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shards = os.path.abspath(arguments.shards)
    records = fb.read_tfrecord(shards).shuffle().repeat()
    images = records.parse_example({"image": fb.FixedLen([], "bytes")}).decode_image("image")
    pipeline = images.random_resized_crop("image", 224).random_flip("image").batch(64)

    collector = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    on = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_METRIC_EXPORT_INTERVAL": "1000",
        "OTEL_BSP_SCHEDULE_DELAY": "1000",
    }
    settings = {"off": {}, "1% traced": on, "all traced": on | {"OTEL_TRACES_SAMPLER": "always_on"}}
    results = {name: [] for name in settings}
    for _ in range(arguments.rounds):
        for name, env in settings.items():
            results[name].append(measure(pipeline, os.path.dirname(shards), env, arguments.seconds))
    medians = {
        name: list(map(statistics.median, zip(*runs, strict=True)))
        for name, runs in results.items()
    }
    base_total, base_rest = medians["off"]
    # Decoding drifts by more than telemetry costs, so the other threads give the finer figure.
    print(f"{'':12}{'µs/record':>10}{'change':>9}{'other threads':>15}{'as share':>10}")
    for name, (total, rest) in medians.items():
        change, share = total / base_total - 1, (rest - base_rest) / base_total
        print(f"{name:12}{total:10.1f}{change:9.1%}{rest:15.1f}{share:10.2%}")


if __name__ == "__main__":
    main()
