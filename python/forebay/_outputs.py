"""What a batch's numbers are handed out as. A framework is imported only when it is asked for."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forebay._batch import Batch
from forebay._errors import PipelineError

Collate = Callable[[list[dict[str, Any]]], Any]


class Output:
    """Leaves batches as NumPy arrays. Each framework has a subclass."""

    has_own_bfloat16 = False
    is_slow = False
    """Whether `send` copies, and so is worth doing ahead of the loop."""
    collate: Callable[[Batch, tuple[int, int]], Batch] | None = None
    """Changes a batch on the loop's own thread, before `send`. It gets the epoch and position."""

    def send(self, batch: Batch) -> Callable[[], Batch]:
        """Start converting, on any thread. The loop's own thread calls the result to finish."""
        return lambda: batch

    def send_collated(self, value: Any) -> Callable[[], Any]:
        """As `send`, for whatever a `collate_fn` has returned."""
        return lambda: value

    def for_record(self, value: Any) -> Any:
        """One value of a record, as a `collate_fn` gets it."""
        return value


@dataclass(frozen=True)
class Destination:
    """A loader's arguments on where its batches go."""

    output: str
    device: Any
    pin_memory: bool
    collate_fn: Collate | None = None

    def __post_init__(self) -> None:
        if self.output not in ("numpy", "torch", "jax"):
            raise PipelineError(
                f"output must be 'numpy', 'torch' or 'jax', not {self.output!r}; for TensorFlow "
                "and Keras, call loader.as_tf_dataset() or loader.keras(x, y)"
            )
        if not (self.collate_fn is None or callable(self.collate_fn)):
            raise PipelineError(f"collate_fn must be a function, not {self.collate_fn!r}")
        if self.pin_memory and self._framework() != "torch":
            raise PipelineError("pin_memory needs output='torch'")
        if self.device is not None and self._framework() == "numpy":
            raise PipelineError("device needs output='torch' or output='jax'")

    def open(self, seed: int) -> Output:
        output = self._open_framework()
        if self.collate_fn is None:
            return output
        from forebay._collate import Collating

        return Collating(
            self.collate_fn, seed, output if self.output != "numpy" else Output(), output
        )

    def _framework(self) -> str:
        """A `collate_fn` may take NumPy's arrays, and still return tensors for a device."""
        is_moved = self.device is not None or self.pin_memory
        if self.output != "numpy" or self.collate_fn is None or not is_moved:
            return self.output
        return "jax" if type(self.device).__module__.startswith("jax") else "torch"

    def _open_framework(self) -> Output:
        if self._framework() == "torch":
            require("torch", "output='torch'")
            from forebay._torch import Torch

            return Torch(self.device, self.pin_memory)
        if self._framework() == "jax":
            require("jax", "output='jax'")
            from forebay._jax import Jax

            return Jax(self.device)
        return Output()


def require(package: str, purpose: str) -> None:
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise PipelineError(f"{purpose} needs {package}; pip install {package}") from None
