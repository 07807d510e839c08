"""Batches as JAX arrays."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from forebay._base_output import Lookup, Output
from forebay._batch import Batch, Ragged, map_arrays, map_leaves
from forebay._errors import PipelineError

jax.tree_util.register_pytree_node(
    Ragged, lambda ragged: ((ragged.values, ragged.offsets), None), lambda _, parts: Ragged(*parts)
)


class Split(NamedTuple):
    """How a sharding divides a global batch between processes."""

    rank: int
    world_size: int
    has_replicas: bool


def split_of(device: Any, *, by_rows: bool) -> Split | None:
    """Processes that hold the same parts of an array share a rank. None within one process.

    With `by_rows`, only the first dimension tells parts apart, as a record cannot be divided.
    """
    if not isinstance(device, jax.sharding.Sharding) or device.is_fully_addressable:
        return None
    # Any shape will do that the devices divide.
    shape = (len(device.device_set),) * max(1, len(getattr(device, "spec", ())))
    held = defaultdict(set)
    for own, index in device.devices_indices_map(shape).items():
        starts = tuple(part.start or 0 for part in index or ())
        held[own.process_index].add(starts[:1] if by_rows else starts)
    if jax.process_index() not in held:
        raise PipelineError("the sharding has no device of this process, so no batch can go there")
    ranks = sorted({tuple(sorted(parts)) for parts in held.values()})
    if sum(map(len, ranks)) != len(set().union(*ranks)):
        raise PipelineError(
            "under this sharding, two processes share some rows of a batch but not all; order the "
            "mesh's devices so that processes hold either the same rows or different ones"
        )
    rank = ranks.index(tuple(sorted(held[jax.process_index()])))
    return Split(rank, len(ranks), has_replicas=len(ranks) < len(held))


class Jax(Output):
    def __init__(self, device: Any) -> None:
        if not isinstance(device, jax.Device | jax.sharding.Sharding | None):
            raise PipelineError(f"device must be a jax.Device or a Sharding, not {device!r}")
        self._device = device
        self.is_slow = device is not None
        self._lookups: dict[str, Callable[[Any, Any], Any]] = {}
        self._mask: str | None = None

    def finish_with(self, lookups: list[Lookup], mask: str | None) -> None:
        is_sharded = isinstance(self._device, jax.sharding.Sharding)
        options = {"out_shardings": self._device} if is_sharded else {}
        self._lookups = {own.field: jax.jit(partial(_look_up, own), **options) for own in lookups}
        self._mask = mask

    def send(self, batch: Batch) -> Callable[[], Batch]:
        batch = map_arrays(batch, self._put_rows)

        # On the loop's thread, as all hosts have to start their computations in the same order.
        def finish() -> Batch:
            is_real = None if self._mask is None else batch[self._mask]
            return batch | {name: own(batch[name], is_real) for name, own in self._lookups.items()}

        return finish

    def send_collated(self, value: Any) -> Callable[[], Any]:
        def put(leaf: Any) -> Any:
            is_array = isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind in "biufV"
            return self._put("of collate_fn", leaf) if is_array else leaf

        value = map_leaves(value, put)
        return lambda: value

    @cached_property
    def _split(self) -> Split | None:
        return split_of(self._device, by_rows=True)

    def _put_rows(self, name: str, array: Any) -> Any:
        if self._split is None or not array.ndim:
            return self._put(name, array)
        # Left to guess, JAX would join the processes' whole records along a sharded dimension.
        return self._put(name, array, (len(array) * self._split.world_size, *array.shape[1:]))

    def _put(self, name: str, array: Any, global_shape: tuple[int, ...] | None = None) -> Any:
        _check_range(name, array)
        if not isinstance(self._device, jax.sharding.Sharding):
            return jax.device_put(array, self._device)
        try:
            return jax.make_array_from_process_local_data(self._device, array, global_shape)
        except ValueError as error:
            raise PipelineError(
                f"field {name!r} of shape {array.shape} does not fit the sharding; give batch a "
                f"size that the devices divide and a mask, and pad ragged fields ({error})"
            ) from None


def _look_up(lookup: Lookup, pixels: Any, is_real: Any) -> Any:
    if lookup.moves_channels:
        pixels = pixels[:, None] if pixels.ndim == 3 else jax.numpy.moveaxis(pixels, -1, -3)
    is_planar = lookup.is_planar or lookup.moves_channels
    starts = np.arange(0, lookup.table.size, 256, dtype=np.int32)
    places = pixels + (starts.reshape(-1, 1, 1) if is_planar else starts)
    # Each channel's values lie together.
    values = jax.numpy.asarray(lookup.table.T.ravel())[places]
    if is_real is None:
        return values
    return jax.numpy.where(is_real.reshape(-1, *[1] * (values.ndim - 1)), values, 0)


def _check_range(name: str, array: Any) -> None:
    """JAX narrows 64-bit integers unless told not to, and would wrap them around in silence."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and narrow != array.dtype and array.size:
        for value in (int(array.min()), int(array.max())):
            if not np.iinfo(narrow).min <= value <= np.iinfo(narrow).max:
                raise PipelineError(
                    f"field {name!r} holds {value}, which does not fit JAX's {narrow}; set "
                    "JAX_ENABLE_X64=1, or leave the field out with select"
                )
