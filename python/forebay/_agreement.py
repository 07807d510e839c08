"""Has the embedded ranks of a process group read the same files.

They meet in the group's key-value store, where the first to open a pipeline says what it has found.
No rank waits for another, so one that opens a loader alone hangs nobody.
"""

import hashlib
import importlib
import json
import os
from collections import Counter
from contextlib import suppress
from typing import Any

from forebay import _ranks
from forebay._pipeline import Pipeline

STORE_TIMEOUT_MS = 60_000

_times_opened: Counter[str] = Counter()


def first_found(pipeline: Pipeline, found: dict[str, Any], is_refresh: bool) -> dict[str, Any]:
    """What the first rank to get here has `found`, in as many openings of these paths."""
    # Refreshes are counted apart: every rank makes those, but one may open a loader alone.
    paths = hashlib.sha256(repr([is_refresh, _sources(pipeline)]).encode()).hexdigest()
    _times_opened[paths] += 1
    # torchrun's store may outlive a restart of its processes.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key, value = f"forebay/{attempt}/{paths}/{_times_opened[paths]}", json.dumps(found)
    first: dict[str, Any] = json.loads((_in_torch if _ranks.from_torch() else _in_jax)(key, value))
    return first


def _sources(pipeline: Pipeline) -> list[Any]:
    return [pipeline._source[0], pipeline._paths, [_sources(own) for _, own in pipeline._inputs]]


def _in_torch(key: str, value: str) -> str | bytes:
    store = importlib.import_module("torch.distributed.distributed_c10d")._get_default_store()
    # The store of a fake process group keeps nothing.
    with suppress(RuntimeError):
        return store.compare_set(key, "", value) or value
    return value


def _in_jax(key: str, value: str) -> str | bytes:
    client = importlib.import_module("jax._src.distributed").global_state.client
    if client is None:
        return value
    with suppress(RuntimeError):  # another rank was first
        client.key_value_set(key, value)
    first: str = client.blocking_key_value_get(key, STORE_TIMEOUT_MS)
    return first
