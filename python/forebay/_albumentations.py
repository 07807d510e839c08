"""Seeds albumentations, whose transforms each keep two generators of their own.

A transform may sit in a closure, or be made anew for each record, so they cannot be found and
seeded. Instead, the two attributes become descriptors of its base classes. They give the record's
generators to a thread that is in a call of ours, and the transform's own to all others.
"""

import random
import sys
import threading
from typing import Any

import numpy as np

BASE_CLASSES = {
    "albumentations.core.composition": "BaseCompose",
    "albumentations.core.transforms_interface": "BasicTransform",
}


class _Record(threading.local):
    """The call that this thread is in."""

    seed: int | None = None
    generators: dict[str, Any] | None = None
    self_seeded: frozenset[int] = frozenset()
    """The ids of the transforms that the function has given a seed itself."""
    uses = 0


_RECORD = _Record()


class _Generator:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, transform: Any, owner: type | None = None) -> Any:
        if transform is None:
            return self
        if _RECORD.seed is None or id(transform) in _RECORD.self_seeded:
            try:
                return vars(transform)[self._name]
            except KeyError:
                raise AttributeError(self._name) from None
        if _RECORD.generators is None:
            # Other keys than those of `rng` and `random`, or they would give the same numbers.
            _RECORD.generators = {
                "random_generator": np.random.default_rng([_RECORD.seed, 2]),
                "py_random": random.Random(_RECORD.seed | 3 << 64),
            }
        _RECORD.uses += 1
        return _RECORD.generators[self._name]

    def __set__(self, transform: Any, generator: Any) -> None:
        vars(transform)[self._name] = generator
        if _RECORD.seed is not None and isinstance(generator, np.random.Generator):
            own = {id(transform)}
            seeded = _RECORD.self_seeded
            _RECORD.self_seeded = seeded | own if _has_seed(generator) else seeded - own


def _has_seed(generator: np.random.Generator) -> bool:
    """One that was made without a seed has 128 bits of the system's entropy instead."""
    entropy = getattr(getattr(generator.bit_generator, "_seed_seq", None), "entropy", 0)
    return not isinstance(entropy, int) or entropy < 2**64


def seed(number: int | None) -> None:
    """Seeds every transform for this thread, or with None leaves them to their own generators."""
    if "albumentations" not in sys.modules:
        return
    for module, name in BASE_CLASSES.items():
        base = getattr(sys.modules.get(module), name, None)
        # Before version 1.4.21 it drew from the global generators.
        if hasattr(base, "set_random_state") and "py_random" not in vars(base):
            for attribute in ("random_generator", "py_random"):
                setattr(base, attribute, _Generator(attribute))
    _RECORD.seed, _RECORD.generators, _RECORD.self_seeded = number, None, frozenset()


def uses() -> int:
    """A number that grows whenever a transform on this thread takes the record's generators."""
    return _RECORD.uses
