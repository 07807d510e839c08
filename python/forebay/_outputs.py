"""What a batch's numbers are handed out as. A framework is imported only when it is asked for."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forebay._base_output import Collate, Output
from forebay._errors import PipelineError

if TYPE_CHECKING:
    from forebay._jax import Split
    from forebay._pipeline import Pipeline

ACCELERATORS = {"cuda", "gpu", "tpu"}
"""The kinds of device, in PyTorch's and JAX's words, that run closing stages for the trainer."""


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

    def open(self, pipeline: Pipeline, seed: int) -> Output:
        output = self._open_framework()
        if self.collate_fn is None:
            return output
        from forebay._collate import Collating

        records = output if self.output != "numpy" else Output()
        return Collating(self.collate_fn, pipeline, seed, records, output)

    def split(self) -> Split | None:
        """This process's part of a batch, if `device` is a JAX sharding across processes."""
        if self._framework() != "jax" or "jax" not in sys.modules:
            return None
        from forebay._jax import split_of

        # What a `collate_fn` returns may have its records along any dimension.
        return split_of(self.device, by_rows=self.collate_fn is None)

    def finishes_on_device(self) -> bool:
        if self.device is None or self.collate_fn is not None:
            return False
        if self.output == "torch":
            kind = "cuda" if isinstance(self.device, int) else str(self.device).partition(":")[0]
            return kind in ACCELERATORS
        # A sharding of other dimensions than the rows is meant for the finished layout.
        if any(tuple(getattr(self.device, "spec", ()))[1:]):
            return False
        devices = getattr(self.device, "device_set", [self.device])
        return all(getattr(device, "platform", None) in ACCELERATORS for device in devices)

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
