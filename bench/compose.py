"""Measure filters, mixtures, buckets and the like: `compose.py --data DIR [CASE...]`.

The data is made once in DIR; allow 1 GB. Linux only. It needs the packages in
tests/requirements.txt, and measures tf.data and Grain too where they are installed.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
from cases import servers
from compare import load_into_page_cache
from compose_data import CLASSES, FIELDS, INPUTS, SHARDS, columns, write_all
from compose_peers import BATCH, PEERS, THRESHOLD, peer_costs, thirds
from loaders import CORES, tree_sum
from shards import in_new_process, make

import forebay as fb

FORMATS = {"tfrecord": "TFRecord", "jsonl": "JSON Lines", "parquet": "Parquet"}
MIXES = {"equal weights": (1 / 3, 1 / 3, 1 / 3), "weights of 70:23:7": (0.7, 0.23, 0.07)}
RARE_SHARE, DOCUMENT_BATCH = 0.001, 64
NOTES = """
- Everything is shuffled. CPU is for each record delivered, and covers every process. Each figure is
  the median of interleaved rounds.
- A filter's `ratio` is between whole epochs, so it is half that of the two figures before it.
- The CPU figures and `ratio` are from whole epochs after the first. By then a loader has in memory
  whatever row groups fit there, and any input that is smaller than a shuffle window.
- `first epoch` is the same ratio for a new loader that has the indexes and the measurements. That
  includes its opening, and what it reads ahead for the next epoch. So do the bytes read."""


@dataclass
class Settings:
    data: Path
    records: int
    seconds: float
    rounds: int

    def files(self, kind: str) -> list[str]:
        return sorted(map(str, (self.data / kind).iterdir()))


def read(kind: str, files: list[str]) -> fb.Pipeline:
    if kind == "tfrecord":
        features = {name: fb.FixedLen([], dtype) for name, dtype in FIELDS.items()}
        return fb.read_tfrecord(files).parse_example(features)
    return fb.read_parquet(files) if kind == "parquet" else fb.read_jsonl(files)


def shuffled(records: fb.Pipeline) -> fb.Pipeline:
    return records.shuffle().batch(BATCH)


# Measuring


@dataclass
class Cost:
    """CPU microseconds a record. A peer's stream has no first epoch."""

    later: float
    first: float = float("nan")


def weighted(costs: Sequence[Cost], weights: Sequence[float]) -> Cost:
    later, first = np.dot(weights, [(cost.later, cost.first) for cost in costs])
    return Cost(later, first)


def cpu_microseconds() -> float:
    """As `cpu_s`, whose ticks of 10 ms are too coarse for one epoch in this process."""

    def seconds(process: psutil.Process) -> float:
        return time.process_time() if process.pid == os.getpid() else sum(process.cpu_times()[:2])

    return tree_sum(seconds) * 1e6


def read_epoch(loader: fb.Loader) -> int:
    return sum(len(batch["id"]) for batch in loader)


def opening(pipeline: fb.Pipeline, **options: str) -> tuple[float, float]:
    """The seconds and the CPU microseconds until a new loader knows its length."""
    cpu, start = cpu_microseconds(), time.perf_counter()
    with fb.Loader(pipeline, **options) as loader:
        len(loader)
        return time.perf_counter() - start, cpu_microseconds() - cpu


def measure_epochs(pipeline: fb.Pipeline, seconds: float, service: str, seed: int) -> Cost:
    cpu = cpu_microseconds()
    with fb.Loader(pipeline, service=service, seed=seed) as loader:
        records = read_epoch(loader)
        first = (cpu_microseconds() - cpu) / records
        records, cpu, start = 0, cpu_microseconds(), time.perf_counter()
        while not records or time.perf_counter() - start < seconds:
            records += read_epoch(loader)
        return Cost((cpu_microseconds() - cpu) / records, first)


def costs_of(
    settings: Settings, pipelines: dict[str, fb.Pipeline], service: str = ""
) -> dict[str, Cost]:
    for pipeline in pipelines.values():
        opening(pipeline, service=service)  # indexes and measures
    runs: dict[str, list[Cost]] = {name: [] for name in pipelines}
    for seed in range(settings.rounds):
        for name, pipeline in pipelines.items():
            runs[name].append(measure_epochs(pipeline, settings.seconds, service, seed))
    median = statistics.median
    return {
        name: Cost(median(run.later for run in own), median(run.first for run in own))
        for name, own in runs.items()
    }


def costs_of_peers(settings: Settings, names: list[str]) -> Iterator[tuple[str, dict[str, Cost]]]:
    for peer, (_, modules) in PEERS.items():
        if missing := [module for module in modules if not find_spec(module)]:
            print(f"{peer} is left out: install {' and '.join(missing)}")
            continue
        arguments = peer, settings.data, names, MIXES, settings.seconds, settings.rounds
        costs = in_new_process(peer_costs, *arguments)
        yield peer, {name: Cost(cost) for name, cost in costs.items()}


# Reporting


def print_header(title: str) -> None:
    print(f"\n{title:60}", *(f"{own:>11}" for own in ("µs CPU", "beside", "ratio", "first epoch")))


def print_costs(name: str, cost: Cost, baseline: Cost, share: float = 1.0) -> None:
    """The ratio is between epochs, of which this one has `share` of the baseline's records."""
    later, first = cost.later * share / baseline.later, cost.first * share / baseline.first
    cells = f"{cost.later:11.3f} {baseline.later:11.3f} {later:11.2f}"
    print(f"{name:60} {cells}" + ("" if np.isnan(first) else f" {first:11.2f}"), flush=True)


# Cases


def filter_case(settings: Settings) -> None:
    print_header("filter: an epoch of half, beside one of all (target 1.3)")
    scores = (columns(shard, settings.records)["score"] for shard in range(SHARDS))
    kept = sum(np.count_nonzero(own < THRESHOLD) for own in scores)
    share, openings = kept / settings.records, []
    for kind, name in FORMATS.items():
        whole = read(kind, settings.files(kind))
        half = whole.filter(f"score < {THRESHOLD}")
        costs = costs_of(settings, {"whole": shuffled(whole), "filter": shuffled(half)})
        assert len(half) == kept, "the filter keeps what NumPy keeps"
        print_costs(f"Forebay, {name}", costs["filter"], costs["whole"], share)
        with tempfile.TemporaryDirectory() as index:
            opening(shuffled(whole), index=index)
            first, cpu = opening(shuffled(half), index=index)
            second, _ = opening(shuffled(half), index=index)
        openings.append(
            f"measuring {name}: {first:.2f} s, and {cpu / settings.records:.3f} µs CPU a stored "
            f"record; a second open: {second:.3f} s"
        )
    for peer, costs in costs_of_peers(settings, ["whole", "filter", "mask"]):
        print_costs(f"{peer}, filter", costs["filter"], costs["whole"], share)
        if "mask" in costs:
            print_costs(f"{peer}, masking whole batches", costs["mask"], costs["whole"], share)
    print(*openings, sep="\n")


def mix_case(settings: Settings) -> None:
    print_header("mix: three inputs, beside each read alone (target 1.15)")
    files = thirds(settings.files("tfrecord"))
    parts = {f"part {number}": read("tfrecord", own) for number, own in enumerate(files)}
    mixes = {name: fb.mix(parts, dict(zip(parts, own, strict=True))) for name, own in MIXES.items()}
    pipelines = {name: shuffled(own) for name, own in (parts | mixes).items()}

    def report(loader: str, costs: dict[str, Cost]) -> None:
        for name, weights in MIXES.items():
            alone = weighted([costs[part] for part in parts], weights)
            print_costs(f"{loader}, {name}", costs[name], alone)

    report("Forebay embedded", costs_of(settings, pipelines))
    with servers(settings.data) as cluster:
        service = cluster.start(threads=CORES).address
        report("Forebay on a service", costs_of(settings, pipelines, service))
    for peer, costs in costs_of_peers(settings, list(pipelines)):
        report(peer, costs)


def inputs_case(settings: Settings) -> None:
    print_header(f"inputs: {INPUTS:,} files as inputs, beside them as one source")
    files, start = settings.files("inputs"), time.perf_counter()
    inputs = {Path(file).stem: read("tfrecord", [file]) for file in files}
    weights = {name: 1 + number % 13 for number, name in enumerate(inputs)}
    # Its records cost many times as much, so a full epoch would take most of the run.
    mixed = shuffled(fb.mix(inputs, weights, length=settings.records // 4))
    building = time.perf_counter() - start
    costs = costs_of(settings, {"mix": mixed, "one": shuffled(read("tfrecord", files))})
    print_costs("mix", costs["mix"], costs["one"])
    seconds = statistics.median(opening(mixed)[0] for _ in range(settings.rounds))
    print(f"building it in Python: {building:.2f} s; opening it: {seconds:.2f} s (target 1 s)")

    for kind, name in (FORMATS | {"zstd": "zstd JSON Lines"}).items():
        files = settings.files(kind)
        common, rare = read(kind, files[::2]), read(kind, files[1::2])
        mixed = fb.mix(
            {"common": common, "rare": rare}, {"common": 1 - RARE_SHARE, "rare": RARE_SHARE}
        )
        record_bytes = sum(map(os.path.getsize, files)) / settings.records
        with_rare, alone = (bytes_read(shuffled(own)) / record_bytes for own in (mixed, common))
        print(
            f"bytes read / bytes delivered, {name}: {with_rare:.2f} with a {RARE_SHARE:.1%} input "
            f"as large as the other, {alone:.2f} without"
        )


def bytes_read(pipeline: fb.Pipeline) -> float:
    """What a new loader reads from files in its first epoch, for each record that it delivers."""
    opening(pipeline)
    before = psutil.Process().io_counters().read_chars
    with fb.Loader(pipeline) as loader:
        records = read_epoch(loader)
        return (psutil.Process().io_counters().read_chars - before) / records


def bucket_case(settings: Settings) -> None:
    print_header("bucket: log-normal lengths, beside a plain shuffle")
    features = {"id": fb.FixedLen([], "int64"), "tokens": fb.FixedLen([], "bytes")}
    documents = fb.read_tfrecord(settings.files("documents")).parse_example(features)
    documents = documents.decode_raw("tokens", "int32", [-1]).shuffle()
    plain = documents.batch(DOCUMENT_BATCH, pad={"tokens": 0})
    bucketed = documents.bucket("tokens").batch(DOCUMENT_BATCH, pad={"tokens": 0})
    costs = costs_of(settings, {"bucket": bucketed, "plain": plain})
    print_costs(f"bucket, in batches of {DOCUMENT_BATCH}", costs["bucket"], costs["plain"])
    print(
        f"padding: {padding_share(bucketed):.1%} with bucket (target under 10%), "
        f"{padding_share(plain):.1%} without"
    )


def padding_share(pipeline: fb.Pipeline) -> float:
    tokens, cells = 0, 0
    with fb.Loader(pipeline) as loader:
        for batch in loader:
            tokens += np.count_nonzero(batch["tokens"])
            cells += batch["tokens"].size
    return 1 - tokens / cells


def compare_with_source(settings: Settings, title: str, views: dict[str, fb.Pipeline]) -> None:
    print_header(f"{title}: a record, beside one of the source")
    pipelines = views | {"source": tfrecords(settings)}
    costs = costs_of(settings, {name: shuffled(own) for name, own in pipelines.items()})
    for name in views:
        print_costs(name, costs[name], costs["source"])


def tfrecords(settings: Settings) -> fb.Pipeline:
    return read("tfrecord", settings.files("tfrecord"))


def balance_case(settings: Settings) -> None:
    rows = tfrecords(settings)
    views = {"2 classes": rows.balance("flag"), f"{CLASSES:,} classes": rows.balance("label")}
    compare_with_source(settings, "balance", views)


def random_split_case(settings: Settings) -> None:
    large, small = tfrecords(settings).random_split([0.8, 0.2])
    compare_with_source(settings, "random_split", {"the 80% part": large, "the 20% part": small})


def sliding_window_case(settings: Settings) -> None:
    rows = tfrecords(settings)
    views = {f"windows of 16, {own} apart": rows.sliding_window(16, stride=own) for own in (1, 16)}
    compare_with_source(settings, "sliding_window", views)


CASES = {
    "filter": filter_case,
    "mix": mix_case,
    "inputs": inputs_case,
    "bucket": bucket_case,
    "balance": balance_case,
    "random_split": random_split_case,
    "sliding_window": sliding_window_case,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--records", type=int, default=1_200_000, help="in the whole data set")
    parser.add_argument("--seconds", type=float, default=0.7, help="of one turn, at least")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CASES)}")
    if args.records < 10 * INPUTS or args.rounds < 1:
        parser.error(f"it takes at least {10 * INPUTS} records and one round")
    data = args.data.resolve() / f"compose-{args.records}"
    in_new_process(make, data, write_all, args.records)
    load_into_page_cache(data)

    os.environ.pop("FOREBAY_SERVICE", None)
    with tempfile.TemporaryDirectory(dir=args.data) as scratch:
        os.environ |= {"FOREBAY_CACHE": scratch, "FOREBAY_SPILL": f"{scratch}/spill"}
        for name in args.cases or CASES:
            CASES[name](Settings(data, args.records, args.seconds, args.rounds))
    print(NOTES)


if __name__ == "__main__":
    main()
