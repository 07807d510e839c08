"""The global generators that users' code draws from: Python's, NumPy's and their libraries'."""

import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from forebay import _albumentations

T = TypeVar("T")


class Turns:
    """Lends the global generators to one thread at a time, and puts their state back afterwards."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._holder: object | None = None
        self._holder_thread = 0
        self._expiry = 0.0

    @contextmanager
    def take(self, timeout: float) -> Iterator[None]:
        """A holder that hangs has been given up after its `timeout`, and loses its turn."""
        if self._holder and self._holder_thread == threading.get_ident():
            yield
            return
        turn = object()
        with self._changed:
            while self._holder and (left := self._expiry - time.monotonic()) > 0:
                self._changed.wait(min(left, 1))
            if not self._holder:
                self._saved = random.getstate(), np.random.get_state(legacy=False)
            self._holder_thread, self._holder = threading.get_ident(), turn
            self._expiry = time.monotonic() + timeout
        try:
            yield
        finally:
            _albumentations.seed(None)
            with self._changed:
                if self._holder is turn:
                    random.setstate(self._saved[0])
                    np.random.set_state(self._saved[1])
                    self._holder = None
                    self._changed.notify()


TURNS = Turns()


class Generators:
    """Seeds them. Beside a trainer that leaves out PyTorch's, which its model draws from."""

    def __init__(self, *, is_beside_trainer: bool) -> None:
        self.is_beside_trainer = is_beside_trainer

    def seed(self, number: int) -> None:
        random.seed(number)
        # Both are Mersenne Twisters, and one key would give them the same numbers.
        np.random.seed([number & 0xFFFFFFFF, number >> 32, 1])
        if not self.is_beside_trainer and (generator := _torch_generator()):
            generator.manual_seed(number)
        _albumentations.seed(number)

    def lent(self, timeout: float) -> AbstractContextManager[None]:
        """Seed them only within this."""
        return TURNS.take(timeout) if self.is_beside_trainer else nullcontext()


def loaded_libraries() -> tuple[bool, bool]:
    """A call that changes these has to be made again, as its library has missed the seed."""
    return "torch" in sys.modules, "albumentations" in sys.modules


def state() -> tuple[Any, ...]:
    """A value that changes when any of them is drawn from."""
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    return random.getstate(), numpy_state, torch_state(), _albumentations.uses()


def torch_state() -> bytes:
    generator = _torch_generator()
    return generator.get_state().numpy().tobytes() if generator else b""


def call_seeded(function: Callable[[], T], seed: int, timeout: float) -> T:
    """For when the trainer waits: seeds all of them for one call, and puts them back afterwards."""
    generators = Generators(is_beside_trainer=False)

    def call() -> T:
        generator = _torch_generator()
        saved = generator.get_state() if generator else None
        try:
            generators.seed(seed)
            return function()
        finally:
            if generator:
                generator.set_state(saved)

    with TURNS.take(timeout):
        libraries = loaded_libraries()
        result = call()
        return result if libraries == loaded_libraries() else call()


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
