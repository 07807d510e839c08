"""What runs cost each other on one fleet: `fleet.py sharing|local|shares|straggler --data DIR`.

DIR comes from make_data.py. Every case decodes its imagenet photos.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import forebay as fb

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.cluster import Cluster, Server

BATCH = 32
CPUS = sorted(os.sched_getaffinity(0))


class Loop(threading.Thread):
    """A trainer whose step takes `step` seconds, in the background."""

    def __init__(self, loader: fb.Loader, step: float = 0) -> None:
        super().__init__()
        self.loader, self.step, self.records, self.waited, self.done = loader, step, 0, 0.0, False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.done = True
        self.join()
        self.loader.close()

    def run(self) -> None:
        batches = iter(self.loader)
        while not self.done:
            asked = time.perf_counter()
            next(batches)
            self.waited += time.perf_counter() - asked
            self.records += BATCH
            time.sleep(self.step)


def per_second(seconds: float, *readings: Callable[[], float], warmup: float = 3) -> list[float]:
    time.sleep(warmup)
    before = [read() for read in readings]
    time.sleep(seconds)
    return [(read() - start) / seconds for read, start in zip(readings, before, strict=True)]


def on_cpu(number: int) -> dict[str, Any]:
    return {"preexec_fn": lambda: os.sched_setaffinity(0, [CPUS[number]])}


def sharing(cluster: Cluster, photos: fb.Pipeline, seconds: float) -> None:
    """The workers' CPU for each record of the stream, as more readers take it."""
    workers = cluster.start(2).workers
    cases = {"one run": ["a"], "eight runs": [*"abcdefgh"], "eight readers of a rank": ["a"] * 8}
    one = None
    for seed, (name, runs) in enumerate(cases.items()):
        loaders = [fb.Loader(photos, service=cluster.address, run=run, seed=seed) for run in runs]
        assert all(loader.fingerprint for loader in loaders)
        with ExitStack() as stack:
            first, *_ = [stack.enter_context(Loop(loader, 0.06)) for loader in loaders]
            readings = lambda: sum(map(Server.cpu_seconds, workers)), lambda own=first: own.records
            cpu, records = per_second(seconds, *readings)
        one = one or cpu / records
        print(f"{name}: {1e6 * cpu / records:.0f} µs a record, {cpu / records / one:.2f} times one")


def local(cluster: Cluster, photos: fb.Pipeline, seconds: float) -> None:
    """One worker on one CPU, and the trainer with its own thread on another."""
    cluster.start(1, **on_cpu(0))
    os.sched_setaffinity(0, [CPUS[1]])
    rates = []
    for options in ({}, {"service": "", "threads": 1}, {"local_threads": 1}):
        with Loop(fb.Loader(photos, **{"service": cluster.address} | options)) as loop:
            rates += per_second(seconds, lambda own=loop: own.records)
    service, own, both = rates
    print(f"service {service:.0f}/s, embedded {own:.0f}/s, both {both:.0f}/s")
    print(f"{both / (service + own):.0%} of the sum")


def shares(cluster: Cluster, photos: fb.Pipeline, seconds: float) -> None:
    """A run that needs most of its team's half of a worker, beside another team's greedy jobs."""
    entry = '[{0}]\ntoken_file = "{0}"\nallow = ["{1}"]\nmax_workers = 2\n'
    for team in ("modest", "greedy"):
        (cluster.folder / team).write_text(team)
        with (cluster.folder / "teams.toml").open("a") as teams:
            teams.write(entry.format(team, cluster.allow))
    os.environ["FOREBAY_TOKEN"] = "operator"
    cluster.start_dispatcher("--teams", cluster.folder / "teams.toml")
    cluster.start_worker(**on_cpu(0))
    os.sched_setaffinity(0, [CPUS[1]])

    def loop(team: str, seed: int, step: float = 0) -> Loop:
        return Loop(fb.Loader(photos, service=cluster.address, token=team, seed=seed), step)

    with loop("greedy", 0) as alone:
        (capacity,) = per_second(seconds, lambda: alone.records)
    with loop("modest", 0, BATCH / (0.42 * capacity)) as modest, ExitStack() as stack:
        (calm,) = per_second(seconds, lambda: modest.records)
        greedy = [stack.enter_context(loop("greedy", seed)) for seed in range(8)]
        readings = lambda: modest.records, lambda: sum(own.records for own in greedy)
        kept, lent = per_second(seconds, *readings)
        desired = cluster.status()["desired_workers"]
    print(f"the worker makes {capacity:.0f}/s, and the run takes {calm:.0f}/s alone")
    print(f"beside eight greedy jobs it keeps {kept / calm:.1%}, and they get {lent:.0f}/s")
    print(f"desired workers: {desired}, with max_workers = 2 for each team")


def straggler(cluster: Cluster, photos: fb.Pipeline, seconds: float) -> None:
    """One of three workers runs for 5 ms in every 100, as under a tight CPU quota."""
    slow, done = cluster.start(3).workers[0], threading.Event()

    def throttle() -> None:
        while not done.is_set():
            for signal, pause in ((slow.freeze, 0.095), (slow.thaw, 0.005)):
                signal()
                time.sleep(pause)

    with Loop(fb.Loader(photos, service=cluster.address, prefetch=2), 0.04) as loop:
        (calm,) = per_second(5, lambda: loop.waited)
        threading.Thread(target=throttle).start()
        (first,) = per_second(10, lambda: loop.waited, warmup=0)
        (later,) = per_second(seconds, lambda: loop.waited, warmup=0)
        done.set()
        print(cluster.status()["jobs"][0]["verdict"])
    print(f"waiting: {calm:.1%} before, {first:.1%} in the first 10 s, {later:.1%} after that")


def main() -> None:
    cases = {case.__name__: case for case in (sharing, local, shares, straggler)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    photos = (
        fb.read_tfrecord(args.data.resolve() / "imagenet/*.tfrecord")
        .shuffle()
        .repeat()
        .parse_example({"image": fb.FixedLen([], "bytes"), "label": fb.FixedLen([], "int64")})
        .decode_image("image")
        .random_resized_crop("image", 224)
        .random_flip("image")
        .batch(BATCH)
    )
    with tempfile.TemporaryDirectory() as logs, Cluster(Path(logs), args.data.resolve()) as cluster:
        cases[args.case](cluster, photos, args.seconds)


if __name__ == "__main__":
    main()
