"""Golden tests of the orders of views and mixtures, and of what users store of them.

The fixtures must never change: saved states depend on these orders.
"""

import json
from pathlib import Path

import pytest

import forebay as fb
from support import data
from support.composed import write_rows

FIXTURES = Path(__file__).parent / "fixtures/composed"
WEIGHTS = {"a": 0.5, "b": 0.3, "c": 0.2}
ORDERS = {
    "filter": lambda a, b, c: a.filter("size > 30").shuffle(),
    "filter of gzip": lambda a, b, c: b.filter("size > 30").shuffle(100, interleave=2),
    "random_split": lambda a, b, c: a.random_split([0.7, 0.2, 0.1], seed=5)[1],
    "random_split by": lambda a, b, c: a.random_split([0.7, 0.3], seed=5, by="user")[1],
    "sliding_window": lambda a, b, c: a.sliding_window(3, stride=2, by="user").shuffle(),
    "balance": lambda a, b, c: a.balance("label").shuffle(64),
    "balance by weight": lambda a, b, c: fb.concat([a, b]).balance("label", {0: 1, 1: 2, 2: 4}),
    "bucket": lambda a, b, c: a.shuffle(200).bucket("size", 16),
    "concat": lambda a, b, c: fb.concat([a, b, c]).shuffle(),
    "mix": lambda a, b, c: fb.mix({"a": a, "b": b, "c": c}, WEIGHTS).shuffle(),
    "mix in buckets": lambda a, b, c: (
        fb.mix({"a": a, "b": b, "c": c}, WEIGHTS).shuffle(256).bucket("size", 16)
    ),
    "mix of a mix": lambda a, b, c: fb.mix(
        {"ab": fb.mix({"a": a, "b": b}, {"a": 2, "b": 1}), "c": c.shuffle()},
        [(0, {"ab": 1, "c": 1}), (100, {"ab": 0.83, "c": 0.17})],
        length=300,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("composed")
    for place, name in enumerate(["a/{}.jsonl", "b/{}.jsonl.gz", "c/{}.csv"]):
        for shard in range(3):
            ids = range(first := 1000 * place + 200 * shard, first + 200 - 70 * place)
            rows = [
                {"id": id, "label": (id % 11) // 5, "user": id // 7, "size": id * id % 97}
                for id in ids
            ]
            write_rows(folder / name.format(shard), rows)
    return folder


def sources(folder):
    return fb.read_jsonl(folder / "a"), fb.read_jsonl(folder / "b"), fb.read_csv(folder / "c")


def two_epochs(loader):
    ids = [data.ids(loader), data.ids(loader)]
    return f"{data.digest({'ids': ids})}, beginning {ids[0][:4]}"


@pytest.mark.parametrize("name", ORDERS)
def test_golden_order(name, folder):
    loader = fb.Loader(ORDERS[name](*sources(folder)).batch(32), seed=7)
    assert two_epochs(loader) == json.loads((FIXTURES / "orders.json").read_text())[name]


def test_a_stored_pipeline_and_state_of_a_mixture_resume_as_they_did(
    folder, make_loader, monkeypatch
):
    monkeypatch.chdir(folder)
    loader = make_loader(fb.load(FIXTURES / "pipeline-v1.toml"), seed=7)
    stored = json.loads((FIXTURES / "state-v1.json").read_text())
    loader.load_state_dict(stored["state"])
    assert two_epochs(loader) == stored["then"]
