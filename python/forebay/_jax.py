"""Batches as JAX arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from forebay._batch import Batch, Ragged, map_arrays, map_leaves
from forebay._errors import PipelineError
from forebay._outputs import Lookup, Output

jax.tree_util.register_pytree_node(
    Ragged, lambda ragged: ((ragged.values, ragged.offsets), None), lambda _, parts: Ragged(*parts)
)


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
        batch = map_arrays(batch, self._put)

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

    def _put(self, name: str, array: Any) -> Any:
        _check_range(name, array)
        if not isinstance(self._device, jax.sharding.Sharding):
            return jax.device_put(array, self._device)
        try:
            return jax.make_array_from_process_local_data(self._device, array)
        except ValueError as error:
            raise PipelineError(
                f"field {name!r} of shape {array.shape} does not fit the sharding; give batch a "
                f"size that the devices divide and a mask, and pad ragged fields ({error})"
            ) from None


def _look_up(lookup: Lookup, pixels: Any, is_real: Any) -> Any:
    if lookup.moves_channels:
        pixels = pixels[:, None] if pixels.ndim == 3 else jax.numpy.moveaxis(pixels, -1, 1)
    is_planar = lookup.is_planar or lookup.moves_channels
    starts = np.arange(0, lookup.table.size, 256, dtype=np.int32)
    places = pixels + starts.reshape(-1, *[1] * (pixels.ndim - 2 if is_planar else 0))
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
