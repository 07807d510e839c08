"""Users' data sets, which workers make with `--allow-python support.datasets`."""

import datetime
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
from PIL import Image

FLAGS = ("--allow-python", __name__)


class Squares:
    def __init__(self, length=24, bad=(), crash=(), hang=()):
        self.length, self.bad, self.crash, self.hang = length, bad, crash, hang

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise ValueError("an unlucky record")
        if index in self.crash:
            os.kill(os.getpid(), signal.SIGKILL)
        while index in self.hang:
            time.sleep(1)
        return np.full((2, 3), index**2, np.float32), index


class BulkSquares(Squares):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Noisy(Squares):
    """Draws for its records from `start` on."""

    def __init__(self, length=24, start=0):
        super().__init__(length)
        self.start = start

    def __getitem__(self, index):
        draws = [random.random(), np.random.rand()] if index >= self.start else [0.0, 0.0]
        return {"id": index, "draws": np.array(draws), "label": index % 4 // 3}

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Meeting(Squares):
    """No record is ready until `callers` processes are each waiting for one."""

    def __init__(self, folder, callers):
        super().__init__(4 * callers)
        self.folder, self.callers = Path(folder), callers

    def __getitem__(self, index):
        (self.folder / str(os.getpid())).touch()
        while len(os.listdir(self.folder)) < self.callers:
            time.sleep(0.01)
        return {"id": index}


def shuffled(length):
    return [{"id": index} for index in random.sample(range(length), length)]


def lines(path):
    return Path(path).read_text().splitlines()


def documents(count):
    return [{"tokens": list(range(1, index % 7 + 2))} for index in range(count)]


def counted_by_environment():
    return Squares(int(os.environ["LENGTH"]))


def failing():
    raise OSError("the disk is gone")


def stream():
    return iter(range(3))


def labelled_by_set(length):
    names = [f"class {index % 20}" for index in range(length)]
    labels = {name: label for label, name in enumerate(set(names))}
    return [{"name": name, "label": labels[name]} for name in names]


def shuffled_by_chance(length):
    return np.random.default_rng().permutation(length)


class PaddedTogether(Squares):
    def __getitems__(self, indices):
        longest = max(index % 5 for index in indices)
        return [{"tokens": [1] * (index % 5) + [0] * (longest - index % 5)} for index in indices]


def odd_items():
    notes = [{"box": [0.5, 1], "crowd": False, 7: (None, "é", b"\0")}, {"area": 2**70}]
    return [
        (Image.new("P", (3, 2), (9, 8, 7)), notes, Path("a/b"), datetime.date(2020, 1, 2)),
        (np.ones((0, 4), ">f4"), [], np.float32(0.5), [np.array(["a", "bc"]), [1], [2, 3]]),
    ]
