"""Users' functions, which workers import with `--allow-python support.functions`."""

import os
import random
import signal
import threading
import time
from os import getenv  # noqa: F401 - an imported name, which workers must refuse
from pathlib import Path

import numpy as np

import forebay as fb

FLAGS = ("--allow-python", __name__)
ENV = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.getenv("PYTHONPATH", "")])}


def same(fields):
    return fields


def describe(record):
    i = int(record["id"])
    record["blob"][:] = 1
    return {
        "id": record["id"],
        "half": i / 2,
        "odd": i % 2 == 1,
        "name": None if i < 9 else f"né {i}".encode(),
        "words": ["é"] * (i // 9),
        "scores": [0.5] * (i // 9),
        "tokens": np.arange(i % 3 + 1, dtype=np.int32),
        "grid": np.arange(6, dtype=">u2").reshape(2, 3).T + i,
    }


def draw(fields, rng):
    first = random.random()
    time.sleep(0.0005)  # another thread gets its chance to disturb the generators
    draws = np.array([rng.random(), first, random.random(), np.random.rand()])
    return {"id": fields["id"], "draws": np.broadcast_to(draws, (*np.shape(fields["id"]), 4))}


def draw_globally(record):
    return {"id": record["id"], "noise": np.random.rand()}


def first_draw(record):
    return {"draw": record["draws"][0]}


def twice(batch):
    return {
        "id": np.tile(batch["id"], 2),
        "kinds": [type(batch["blob"]).__name__] * 2 * len(batch["id"]),
    }


def count_valid(batch):
    return batch | {"count": np.full(len(batch["id"]), batch["valid"].sum())}


def picky(fields):
    if np.isin(fields["id"], [4, 5, 6, 7, 13]).any():
        raise ValueError("an unlucky record")
    return fields


def to_unit_range(record):
    return record | {"image": record["image"] / np.float32(255)}


def pid(record):
    return {"id": record["id"], "pid": os.getpid()}


def crash(record):
    if record["id"] == 13:
        os.kill(os.getpid(), signal.SIGKILL)
    return record


def hang(record):
    while record["id"] == 13:
        time.sleep(1)
    return record


LAST_STAMP = threading.local()


def stamp(record):
    """Equal stamps show that a record came from a cache. Only a record that is tried again at once
    gets the same, so the function passes for repeatable."""
    if getattr(LAST_STAMP, "id", None) != record["id"]:
        LAST_STAMP.id, LAST_STAMP.value = record["id"], int.from_bytes(os.urandom(7))
    return record | {"stamp": LAST_STAMP.value}


OWN_GENERATOR = np.random.default_rng()


def flip_by_own_generator(record, p=0.5):
    return {"id": record["id"], "flipped": OWN_GENERATOR.random() < p}


def clock(fields):
    return {"time": np.full(np.shape(fields["id"]), time.monotonic_ns())}


def show_arguments(record, *args, **kwargs):
    return {"id": record["id"], "arguments": repr((args, sorted(kwargs.items())))}


def add(number, record, times=1):
    return {"id": record["id"] + number * times}


def scale(record, by):
    return {"id": record["id"] * by}


def is_multiple(record, of):
    return record["id"] % of == 0


def ragged(batch):
    rows = len(batch["id"])
    return {"list": fb.Ragged(np.repeat(batch["id"], 2), np.arange(rows + 1) * 2)}


def not_a_third(record):
    return record["id"] % 3 != 0


def noted(record):
    """A predicate that appends its process and the record to the file `$NOTES`."""
    with open(os.environ["NOTES"], "a") as notes:
        notes.write(f"{os.getppid()} {record['id']}\n")
    gate = Path(os.environ["NOTES"]).with_name("gate")
    while gate.exists() and record["id"] >= int(gate.read_text()):
        time.sleep(0.02)
    return not_a_third(record)


def noted_record(record):
    noted(record)
    return record


def divisible_by_environment(record):
    return record["id"] % int(os.environ["DIVISOR"]) == 0


def spell(record):
    """Makes ids, as a user's own tokenizer would."""
    ids = [int(word[1:]) for word in record["text"].split()]
    return {"ids": np.array(ids, np.int16), "double": [2 * id for id in ids], "pair": [1, 2]}


def features(record, pause=0.0):
    """Costly to make, the same each time, and of types that an Example has no list for."""
    time.sleep(pause)
    i = int(record["id"])
    return {
        "id": np.int32(i),
        "name": f"né {i}",
        "third": i / 3,
        "mask": np.arange(i % 4 + 1) % 2 == 0,
        "grid": np.full((2, i % 3), i, np.float16),
    }


def drift(record):
    return {"value": int(record["id"]) if record["id"] < 200 else float(record["id"])}


def needs_a_key(record):
    if "TEST_KEY" not in os.environ:
        raise PermissionError("this worker has no key")
    return {"id": record["id"]}
