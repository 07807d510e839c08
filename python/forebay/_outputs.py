"""What a batch's numbers are handed out as. A framework is imported only when it is asked for."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forebay._batch import Batch
from forebay._errors import PipelineError


class Output:
    """Leaves batches as NumPy arrays. Each framework has a subclass."""

    has_own_bfloat16 = False
    is_slow = False
    """Whether `send` copies, and so is worth doing ahead of the loop."""

    def send(self, batch: Batch) -> Callable[[], Batch]:
        """Start converting, on any thread. The loop's own thread calls the result to finish."""
        return lambda: batch


@dataclass(frozen=True)
class Destination:
    """A loader's arguments on where its batches go."""

    output: str
    device: Any
    pin_memory: bool

    def __post_init__(self) -> None:
        if self.output not in ("numpy", "torch", "jax"):
            raise PipelineError(
                f"output must be 'numpy', 'torch' or 'jax', not {self.output!r}; for TensorFlow "
                "and Keras, call loader.as_tf_dataset() or loader.keras(x, y)"
            )
        if self.pin_memory and self.output != "torch":
            raise PipelineError("pin_memory needs output='torch'")
        if self.device is not None and self.output == "numpy":
            raise PipelineError("device needs output='torch' or output='jax'")

    def open(self) -> Output:
        if self.output == "torch":
            require("torch", "output='torch'")
            from forebay._torch import Torch

            return Torch(self.device, self.pin_memory)
        if self.output == "jax":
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
