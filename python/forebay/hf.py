"""Forebay with Hugging Face's libraries. Only `Trainer` imports transformers, at its first use."""

import typing as _typing

from forebay._flatten import cu_seqlens, flatten
from forebay._outputs import require as _require

__all__ = ["Trainer", "cu_seqlens", "flatten"]

if _typing.TYPE_CHECKING:
    from forebay._hf_trainer import Trainer
else:

    def __getattr__(name: str) -> type:
        if name != "Trainer":
            raise AttributeError(f"module 'forebay.hf' has no attribute {name!r}")
        for package in ("torch", "transformers", "accelerate"):
            _require(package, "forebay.hf.Trainer")
        from forebay._hf_trainer import Trainer

        return Trainer
