"""Batches as JAX arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from forebay._batch import Batch, Ragged, map_arrays, map_leaves
from forebay._errors import PipelineError
from forebay._outputs import Output

jax.tree_util.register_pytree_node(
    Ragged, lambda ragged: ((ragged.values, ragged.offsets), None), lambda _, parts: Ragged(*parts)
)


class Jax(Output):
    def __init__(self, device: Any) -> None:
        if not isinstance(device, jax.Device | jax.sharding.Sharding | None):
            raise PipelineError(f"device must be a jax.Device or a Sharding, not {device!r}")
        self._device = device
        self.is_slow = device is not None

    def send(self, batch: Batch) -> Callable[[], Batch]:
        batch = map_arrays(batch, self._put)
        return lambda: batch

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
