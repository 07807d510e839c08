"""How a release's batches are recorded, and read again to compare.

The recorded digests depend on this file, so what it computes may never change.
"""

import hashlib
import os
import random
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import forebay as fb

MakeLoader = Callable[..., fb.Loader]

SEED = 7
# Indexes, caches and ledgers name files by absolute path and modification time. This path to the
# working folder is the same wherever that is, so a copy of the fixtures has the release's keys.
HERE = "/proc/self/cwd/"
MODIFIED = 1_700_000_000


def copy(release: Path, folder: Path, *parts: str) -> None:
    """Copy a release's data, with the times that it had then, and these other parts."""
    for part in ("data", *parts):
        shutil.copytree(release / part, folder / part)
    for path in (folder / "data").rglob("*"):
        os.utime(path, (MODIFIED, MODIFIED))


def add_noise(record: fb.Batch, rng: np.random.Generator) -> fb.Batch:
    """For `map`: draws from each generator that it seeds."""
    return record | {"noise": np.array([rng.random(), random.random(), np.random.rand()])}


def add_total(batch: fb.Batch) -> fb.Batch:
    """For `map` after `batch`."""
    return batch | {"total": np.cumsum(batch["id"])}


def _describe(values: Any) -> Any:
    if isinstance(values, fb.Ragged):
        return "ragged", _describe(values.values), _describe(values.offsets)
    if isinstance(values, np.ndarray | np.generic):
        return values.dtype.name, values.shape, hashlib.sha256(values.tobytes()).hexdigest()
    return values


def digest(batch: fb.Batch) -> str:
    """Stands for the name, dtype, shape and bytes of every field, in order."""
    # A source's paths are absolute, and the data moves. Packed ones are bytes, and stay the same.
    if "path" in batch and isinstance(batch["path"][0], str):
        batch = batch | {"path": [path.rpartition("/data/")[2] for path in batch["path"]]}
    fields = [(name, _describe(values)) for name, values in batch.items()]
    return hashlib.sha256(ascii(fields).encode()).hexdigest()[:10]


def digests(batches: Iterable[fb.Batch]) -> str:
    return " ".join(map(digest, batches))


def read(
    make_loader: MakeLoader, pipeline: fb.Pipeline, world_size: int = 1, epochs: int = 2
) -> list[list[str]]:
    """The digests of each rank's epochs."""
    ranks = []
    for rank in range(world_size):
        with make_loader(pipeline, seed=SEED, rank=rank, world_size=world_size) as loader:
            ranks.append([digests(loader) for _ in range(epochs)])
    return ranks


def resume(
    make_loader: MakeLoader, pipeline: fb.Pipeline, state: dict[str, Any], options: dict[str, Any]
) -> list[str]:
    """The digests of the rest of a state's epoch, and of the next epoch."""
    with make_loader(pipeline, seed=SEED, **options) as loader:
        loader.load_state_dict(state)
        epochs = [digests(loader), digests(loader)]
    if options.get("deterministic", True):
        return epochs
    return [" ".join(sorted(epoch.split())) for epoch in epochs]
