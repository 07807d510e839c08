"""Batches as PyTorch tensors."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from forebay._base_output import Lookup, Output
from forebay._batch import BFLOAT16_BITS, Batch, map_arrays, map_leaves
from forebay._errors import PipelineError
from forebay._pinned import PINNED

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
        self._lookups: list[_DeviceLookup] = []
        self._mask: str | None = None
        if to_gpu:
            PINNED.add_user(self)

    def finish_with(self, lookups: list[Lookup], mask: str | None) -> None:
        device = self._device if self._stream is None else torch.device("cuda", self._gpu)
        # On the stream that will use the tables, so that they are there in time.
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            self._lookups = [_DeviceLookup(lookup, device) for lookup in lookups]
        self._mask = mask

    def send(self, batch: Batch) -> Callable[[], Batch]:
        if self._stream is not None:
            with torch.cuda.device(self._gpu):
                map_arrays(batch, lambda _, array: PINNED.pin(array))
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
            batch = self._finish(_map_tensors(batch, lambda tensor: tensor.to(self._device)))
        return lambda: batch

    def _upload(self, pinned: Any) -> Callable[[], Any]:
        """Copy and finish on a stream of its own, so that this overlaps the step before."""
        copied = torch.cuda.Event(blocking=True)
        with torch.cuda.stream(self._stream):
            batch = _map_tensors(pinned, lambda tensor: tensor.cuda(self._gpu, non_blocking=True))
            copied.record(self._stream)
            batch = self._finish(batch)
            finished = torch.cuda.current_stream(self._gpu).record_event()
        # The loader reuses its buffers as soon as `pinned` is gone.
        copied.synchronize()

        def receive() -> Any:
            stream = torch.cuda.current_stream(self._gpu)
            stream.wait_event(finished)
            # Or the copying stream could reuse this memory while a step still reads it.
            _map_tensors(batch, lambda tensor: tensor.record_stream(stream))
            return batch

        return receive

    def _finish(self, batch: Any) -> Any:
        for lookup in self._lookups:
            is_real = None if self._mask is None else batch[self._mask]
            batch[lookup.field] = lookup.apply(batch[lookup.field], is_real)
        return batch

    def _move_object(self, value: Any) -> Any:
        moves_itself = hasattr(value, "to") and not isinstance(value, torch.Tensor)
        return value.to(self._device) if moves_itself else value


class _DeviceLookup:
    def __init__(self, lookup: Lookup, device: Any) -> None:
        self.field = lookup.field
        self._lookup = lookup
        table = _adopt(lookup.table)
        self._dtype = table.dtype
        # As signed integers, which every device can gather. Each channel's values lie together.
        bits = getattr(torch, f"int{8 * table.element_size()}")
        self._table = table.view(bits).T.flatten().to(device)
        self._starts = torch.arange(0, table.numel(), 256, dtype=torch.int32).to(device)

    def apply(self, pixels: Any, is_real: Any) -> Any:
        if self._lookup.moves_channels:
            pixels = pixels.unsqueeze(1) if pixels.ndim == 3 else pixels.movedim(-1, -3)
        places = pixels.to(torch.int32, memory_format=torch.contiguous_format)
        if len(self._starts) > 1:
            is_planar = self._lookup.is_planar or self._lookup.moves_channels
            places += self._starts.view(-1, 1, 1) if is_planar else self._starts
        values = self._table.index_select(0, places.flatten()).view(places.shape)
        if is_real is not None:
            values.masked_fill_(~is_real.view(-1, *[1] * (values.ndim - 1)), 0)
        return values.view(self._dtype)


def _map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def _pin(tensor: Any) -> Any:
    return tensor.pin_memory() if tensor.is_cpu and not tensor.is_sparse else tensor


def _adopt(array: Any) -> Any:
    if array.dtype.names == (BFLOAT16_BITS,):
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
