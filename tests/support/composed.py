"""Random composed pipelines, each with a plain in-memory model of what it has to deliver.

A model's `check` gets the ids that its pipeline gave from the start of training, over any number of
epochs. No id is in two stored sources, so a combined stream can be taken apart by input.
"""

import gzip
import itertools
import json
import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import forebay as fb
from support import data, functions

FIELDS = ("id", "label", "user", "size")
FORMATS = ("jsonl", "jsonl.gz", "parquet", "tfrecord", "csv")
CONDITIONS = {
    "label != 1": lambda row: row["label"] != 1,
    "size > 20 OR user IN (2, 3)": lambda row: row["size"] > 20 or row["user"] in (2, 3),
    "NOT (id % 7 BETWEEN 2 AND 3)": lambda row: row["id"] % 7 not in (2, 3),
    "id % 1000 >= 25": lambda row: row["id"] % 1000 >= 25,
    functions.not_a_third: functions.not_a_third,
}


def write_rows(path, rows):
    """Writes dicts of integers in the format that the file's name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    match "".join(path.suffixes):
        case ".jsonl":
            path.write_text(lines)
        case ".jsonl.gz":
            # At level 0 the size, which fingerprints cover, is the same with any zlib.
            path.write_bytes(gzip.compress(lines.encode(), 0))
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=16)
        case ".tfrecord":
            data.write_tfrecord(path, [data.example(**row) for row in rows])
        case ".csv":
            table = [rows[0], *(row.values() for row in rows)]
            path.write_text("".join(",".join(map(str, line)) + "\n" for line in table))
    return path


def read_rows(paths, format, fields=FIELDS):
    if format == "tfrecord":
        return fb.read_tfrecord(paths).parse_example(dict.fromkeys(fields, data.INT))
    return getattr(fb, f"read_{format.partition('.')[0]}")(paths)


@dataclass
class Stored:
    """A source on disk, and the rows of each of its shards."""

    pipeline: fb.Pipeline
    shards: list


def write_sources(folder, count=10):
    rng, sources = random.Random(0), []
    for number in range(count):
        format, ids, shards = FORMATS[number % len(FORMATS)], itertools.count(1000 * number), []
        for shard in range(rng.randint(1, 4)):
            users = sorted(rng.choices(range(12), k=rng.choice([1, 9, 40, 70])))
            labels = rng.choices(range(3), [8, 3, 1], k=len(users))
            values = zip(ids, labels, users, rng.sample(range(100), len(users)), strict=False)
            shards.append([dict(zip(FIELDS, own, strict=True)) for own in values])
            write_rows(folder / str(number) / f"{shard}.{format}", shards[-1])
        sources.append(Stored(read_rows(folder / str(number), format), shards))
    return sources


@dataclass
class Rows:
    """The same rows in every pass."""

    rows: list
    shuffled: bool = False

    def __len__(self):
        return len(self.rows)

    def ids(self):
        return {row["id"] for row in self.rows}

    def shuffle(self):
        return replace(self, shuffled=True)

    def check(self, stream):
        expected = [row["id"] for row in self.rows]
        assert expected or not stream
        for start in range(0, len(stream), len(expected) or 1):
            given = stream[start : start + len(expected)]
            if self.shuffled:
                assert len(set(given)) == len(given), "a pass repeats a record"
                assert set(given) <= set(expected)
            else:
                assert given == expected[: len(given)]


@dataclass
class Repeat:
    inner: object
    count: int

    def __len__(self):
        return len(self.inner) * self.count

    def ids(self):
        return self.inner.ids()

    def shuffle(self):
        return replace(self, inner=self.inner.shuffle())

    def check(self, stream):
        self.inner.check(stream)


@dataclass
class Combined:
    """Inputs that each go on where they stopped. With no `weights`, they come one after another."""

    inputs: list
    weights: list | None
    length: int

    def __len__(self):
        return self.length

    def ids(self):
        return set().union(*(own.ids() for own in self.inputs))

    def shuffle(self):
        weights = self.weights or [len(own) for own in self.inputs]
        return Combined([own.shuffle() for own in self.inputs], weights, self.length)

    def check(self, stream):
        place_of = {id: place for place, own in enumerate(self.inputs) for id in own.ids()}
        places = [place_of[id] for id in stream]
        for place, own in enumerate(self.inputs):
            own.check([id for id in stream if place_of[id] == place])
        if self.weights is None:
            turns = [place for place, own in enumerate(self.inputs) for _ in range(len(own))]
            assert places == list(itertools.islice(itertools.cycle(turns), len(stream)))
            return
        for place, weight in enumerate(self.weights if stream else []):
            ahead = np.cumsum([0, *(np.equal(places, place) - weight / sum(self.weights))])
            assert np.ptp(ahead) < (1.001 if len(self.weights) == 2 else 2), "a run lacks its share"


def first_ids(batches):
    """Each record's id, or that of a sliding window's first record."""
    return [np.ravel(id)[0].item() for batch in batches for id in batch["id"]]


class Builder:
    """Makes one random pipeline with its model. Each stored source is used once at most."""

    def __init__(self, seed, sources):
        self.rng = random.Random(seed)
        self.unused = self.rng.sample(sources, len(sources))
        # The inputs' fields have to agree, so all have windows or none.
        self.window = self.rng.choice([None, None, None, None, 3])

    def chance(self, probability):
        return self.rng.random() < probability

    def pipeline(self, depth=0):
        kind = self.rng.choice(["rows", "rows", "concat", "mix", "mix"][: 5 if depth < 2 else 2])
        if kind == "rows" or len(self.unused) < 9 - 2 * depth:
            pipeline, model = self.rows()
            if not self.window and self.chance(0.25):
                pipeline, model = self.balance(pipeline, model)
        else:
            inputs = [self.pipeline(depth + 1) for _ in range(self.rng.randint(2, 3))]
            pipeline, model = getattr(self, kind)(*zip(*inputs, strict=True))
        if self.chance(0.5):
            pipeline, model = pipeline.shuffle(**self.shuffle_sizes()), model.shuffle()
        if self.chance(0.15):
            pipeline, model = pipeline.repeat(2), Repeat(model, 2)
        return pipeline, model

    def shuffle_sizes(self):
        small = {"buffer_size": self.rng.randint(8, 60), "block_size": self.rng.randint(1, 8)}
        return self.rng.choice([{}, small, small | {"interleave": 2}])

    def rows(self):
        """One source or a concat of two, narrowed by views."""
        count = 2 if len(self.unused) > 6 and self.chance(0.25) else 1
        sources = [self.unused.pop() for _ in range(count)]
        pipeline = fb.concat(own.pipeline for own in sources) if count > 1 else sources[0].pipeline
        shards = [shard for own in sources for shard in own.shards]
        rows = [row for shard in shards for row in shard]
        for _ in range(self.rng.randint(0, 3)):
            narrower, kept = self.rng.choice([self.filter, self.split, self.cut])(pipeline, rows)
            if len(kept) >= 4:
                pipeline, rows = narrower, kept
        if self.window:
            pipeline, rows = self.slide(pipeline, rows, shards)
        return pipeline, Rows(rows)

    def filter(self, pipeline, rows):
        condition = self.rng.choices(list(CONDITIONS), [3, 3, 3, 3, 1])[0]
        return pipeline.filter(condition), list(filter(CONDITIONS[condition], rows))

    def cut(self, pipeline, rows):
        skip, take = self.rng.randint(0, 9), self.rng.randint(1, 2 * len(rows))
        return pipeline.skip(skip).take(take), rows[skip:][:take]

    def split(self, pipeline, rows):
        """Which records a part has is random, so the model learns that from the rows in memory."""
        arguments = {"fractions": [0.6, 0.1, 0.3], "seed": self.rng.randrange(9)}
        arguments["by"] = self.rng.choice([None, "user"])
        in_memory = fb.from_arrays({name: np.array([row[name] for row in rows]) for name in FIELDS})
        parts = [data.ids(part.batch(999)) for part in in_memory.random_split(**arguments)]
        assert sorted(id for part in parts for id in part) == sorted(row["id"] for row in rows)
        part = self.rng.choice([0, 0, 2])
        kept = [row for row in rows if row["id"] in parts[part]]
        return pipeline.random_split(**arguments)[part], kept

    def slide(self, pipeline, rows, shards):
        stride, by, firsts = self.rng.randint(1, 3), self.rng.choice([None, "user"]), []
        for shard in shards:
            kept = [row for row in shard if row in rows]
            for _, run in itertools.groupby(kept, lambda row: row.get(by)):
                firsts += list(run)[: 1 - self.window : stride]
        return pipeline.sliding_window(self.window, stride=stride, by=by), firsts

    def balance(self, pipeline, model):
        labels = sorted(Counter(row["label"] for row in model.rows))
        classes = [Rows([row for row in model.rows if row["label"] == own]) for own in labels]
        weights = {label: self.rng.randint(1, 3) for label in labels} if self.chance(0.5) else None
        shares = list(weights.values()) if weights else [1] * len(labels)
        return pipeline.balance("label", weights), Combined(classes, shares, len(model))

    def concat(self, pipelines, models):
        return fb.concat(pipelines), Combined(models, None, sum(map(len, models)))

    def mix(self, pipelines, models):
        weights = [self.rng.choice([1, 2, 0.3, self.rng.random()]) * bool(own) for own in models]
        if not any(weights):
            return self.concat(pipelines, models)
        names = [f"input {place}" for place in range(len(models))]
        length = self.rng.choice([None, self.rng.randint(1, 300)])
        inputs, by_name = (dict(zip(names, own, strict=True)) for own in (pipelines, weights))
        pipeline = fb.mix(inputs, by_name, length=length)
        if length is None:
            length = len(pipeline)
            shares = [weight / sum(weights) for weight in weights]
            pairs = [(len(own), share) for own, share in zip(models, shares, strict=True) if share]
            assert all(length * share < records + 0.001 for records, share in pairs)
            assert any((length + 1) * share > records - 1 for records, share in pairs)
        return pipeline, Combined(models, weights, length)
