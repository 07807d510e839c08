"""Finds out which rank this process is."""

import importlib.util
import logging
import os
import sys

from forebay._errors import PipelineError
from forebay._plain import whole

logger = logging.getLogger("forebay")


def given(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """Check a loader's arguments."""
    if rank is None and world_size in (None, 1):
        return None if world_size is None else (0, 1)
    if rank is None or world_size is None:
        raise PipelineError("pass both rank and world_size, or neither")
    rank, world_size = whole("rank", rank), whole("world_size", world_size, least=1)
    if rank >= world_size:
        raise PipelineError(f"rank {rank} is outside a world_size of {world_size}; count from 0")
    return rank, world_size


def refuse_data_loader_worker() -> None:
    """Each worker process would read the whole epoch, and forget its position afterwards."""
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info():
        raise PipelineError(
            "a Loader cannot run in a DataLoader's worker processes, as each would repeat the same "
            "data; iterate over the Loader itself, which is already parallel, or set num_workers=0"
        )


def from_framework() -> tuple[int, int] | None:
    """What an initialised torch.distributed or JAX says."""
    return from_torch() or _jax()


def is_pending() -> bool:
    """Whether a launcher has set one of the two variables, as Lightning does until `fit`."""
    is_half_set = bool(os.environ.get("RANK")) != bool(os.environ.get("WORLD_SIZE"))
    return is_half_set and from_framework() is None


def resolve(
    arguments: tuple[int, int] | None, of_sharding: tuple[int, int] | None
) -> tuple[int, int] | None:
    """The rank and the number of ranks. None leaves it to `RANK` and `WORLD_SIZE`."""
    if found := arguments:
        source = "the arguments"
    elif found := of_sharding:
        source = "the sharding"
    elif found := from_torch():
        source = "torch.distributed"
    elif found := _jax():
        source = "JAX"
    else:
        return None
    logger.info("reading as rank %d of %d, from %s", *found, source)
    return found


# A framework that has not been imported cannot have been initialised, so neither is imported here.


def from_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _jax() -> tuple[int, int] | None:
    jax = sys.modules.get("jax")
    if not (jax and getattr(jax.distributed, "is_initialized", lambda: jax.process_count() > 1)()):
        return None
    # `process_index` starts the backend, which waits for every other process to do so too. It is
    # the launcher's number anyway, except on TPUs, whose runtime numbers the hosts itself.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state and state.client and not importlib.util.find_spec("libtpu"):
        return state.process_id, state.num_processes
    return jax.process_index(), jax.process_count()
