"""Batches for Keras on JAX or PyTorch, through its private `DataAdapter`.

The public `PyDataset` will not do: it is read by index, in any order.
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.data_adapter_utils import (
    get_jax_iterator,
    get_numpy_iterator,
    get_torch_dataloader,
)


class Adapter(DataAdapter):  # type: ignore[misc]
    """`read` yields an epoch, and is told how many batches Keras takes at a time."""

    def __init__(self, read: Callable[[int], Iterator[Any]], length: int | None) -> None:
        self._read = read
        self._length = length

    def __iter__(self) -> Iterator[Any]:
        return self._read(1)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader repeats without end, so it has no len()")
        return self._length

    def __bool__(self) -> bool:
        return True

    @property
    def num_batches(self) -> int | None:
        return self._length

    @property
    def batch_size(self) -> None:
        return None

    def get_numpy_iterator(self) -> Any:
        return get_numpy_iterator(self)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        if not super_batch:
            return get_jax_iterator(self)
        # Only a Keras that passes `super_batch` has this.
        from keras.src.trainers.data_adapters.data_adapter_utils import super_batch_iterator

        batches = get_jax_iterator(self._read(super_batch))
        return super_batch_iterator(batches, super_batch, keras.ops.stack)

    def get_torch_dataloader(self) -> Any:
        return get_torch_dataloader(self)
