"""Pins the loader's own buffers, so that a GPU can copy a batch from where it was made or received.

Pinning is slow, but the buffer pool hands out the same few buffers again and again. It frees none
of them while they are pinned, which is until the last loader that uploads has gone.
"""

import os
import threading
import weakref
from contextlib import suppress
from typing import Any

import torch

from forebay import _native

MIN_BYTES = 1 << 20
"""A smaller array is copied into PyTorch's own pinned memory, which costs next to nothing."""
MAX_TOTAL_BYTES = 2 << 30
PORTABLE = 1
"""CUDA's flag for memory that is pinned for every GPU."""


class PinnedBuffers:
    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        # Reentrant, as a user may be collected, and leave, while its thread holds the lock.
        self._lock = threading.RLock()
        self._sizes: dict[int, int] = {}
        self._users: set[int] = set()
        self._has_failed = False

    def add_user(self, user: object) -> None:
        with self._lock:
            self._users.add(id(user))
        weakref.finalize(user, self._remove_user, id(user)).atexit = False

    def pin(self, array: Any) -> None:
        """Pins the buffer behind a batch's array, if that is worth it and there is room."""
        if array.nbytes < MIN_BYTES or array.ctypes.data in self._sizes:
            return
        owner = array
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        with self._lock:
            if self._has_failed or sum(self._sizes.values()) + array.nbytes > MAX_TOTAL_BYTES:
                return
            if held := _native.hold_buffer(owner):
                self._register(*held)

    def _register(self, address: int, size: int) -> None:
        if int(torch.cuda.cudart().cudaHostRegister(address, size, PORTABLE)) == 0:
            self._sizes[address] = size
            return
        _native.release_buffer(address)
        self._has_failed = True
        # CUDA would report the failure again at this thread's next kernel.
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")

    def _remove_user(self, user: int) -> None:
        with self._lock:
            self._users.discard(user)
            while self._sizes and not self._users:
                address, _ = self._sizes.popitem()
                torch.cuda.cudart().cudaHostUnregister(address)
                _native.release_buffer(address)


PINNED = PinnedBuffers()
