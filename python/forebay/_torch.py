"""Batches as PyTorch tensors."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from forebay._batch import BFLOAT16_BITS, Batch, map_arrays, map_leaves
from forebay._errors import PipelineError
from forebay._outputs import Output

logger = logging.getLogger("forebay")


class Torch(Output):
    has_own_bfloat16 = True

    def __init__(self, device: Any, pin_memory: bool) -> None:
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise PipelineError(f"device {device!r} is not one of PyTorch's: {error}") from None
        to_gpu = self._device is not None and self._device.type == "cuda"
        if to_gpu and not torch.cuda.is_available():
            raise PipelineError(f"device is {device!r}, but PyTorch finds no CUDA device here")
        if pin_memory and not torch.cuda.is_available():
            logger.warning("pin_memory does nothing, as PyTorch finds no CUDA device here")
            pin_memory = False
        # The current GPU is a setting of this thread, and `send` runs on another.
        self._gpu = None
        if to_gpu or pin_memory:
            index = self._device.index if to_gpu and self._device else None
            self._gpu = torch.cuda.current_device() if index is None else index
        self._stream = torch.cuda.Stream(self._gpu) if to_gpu else None
        self.is_slow = pin_memory or self._device is not None

    def send(self, batch: Batch) -> Callable[[], Batch]:
        return self._move(map_arrays(batch, lambda _, array: _adopt(array)))

    def send_collated(self, value: Any) -> Callable[[], Any]:
        receive = self._move(map_leaves(value, self.for_record))
        if self._device is None:
            return receive
        # Nothing is known of an object that moves itself, so it does that on the loop's stream.
        return lambda: map_leaves(receive(), self._move_object)

    def for_record(self, value: Any) -> Any:
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufV"
        return _adopt(np.asarray(value)) if is_array else value

    def _move(self, batch: Any) -> Callable[[], Any]:
        if self._gpu is not None:
            with torch.cuda.device(self._gpu):
                batch = _map_tensors(batch, _pin)
                if self._stream is not None:
                    return self._upload(batch)
        if self._device is not None:
            batch = _map_tensors(batch, lambda tensor: tensor.to(self._device))
        return lambda: batch

    def _upload(self, pinned: Any) -> Callable[[], Any]:
        """Copy on a stream of its own, so that the copy overlaps the step before."""
        # PyTorch does not reuse a pinned block until the copies out of it are done.
        with torch.cuda.stream(self._stream):
            batch = _map_tensors(pinned, lambda tensor: tensor.cuda(self._gpu, non_blocking=True))
            copied = torch.cuda.current_stream(self._gpu).record_event()

        def receive() -> Any:
            stream = torch.cuda.current_stream(self._gpu)
            stream.wait_event(copied)
            # Or the copying stream could reuse this memory while a step still reads it.
            _map_tensors(batch, lambda tensor: tensor.record_stream(stream))
            return batch

        return receive

    def _move_object(self, value: Any) -> Any:
        moves_itself = hasattr(value, "to") and not isinstance(value, torch.Tensor)
        return value.to(self._device) if moves_itself else value


def _map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def _pin(tensor: Any) -> Any:
    return tensor.pin_memory() if tensor.is_cpu and not tensor.is_sparse else tensor


def _adopt(array: Any) -> Any:
    if array.dtype.names == (BFLOAT16_BITS,):
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
