"""Keeps attention within each document of a packed row, or says that it cannot.

transformers reads the boundaries from `position_ids`, but only if it gets no cache and no
`attention_mask`. FlashAttention does so only for a single row. Some models never do.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import unwrap_peft_model

from forebay._batch import Batch
from forebay._errors import PipelineError
from forebay._flatten import flash_attention_arguments
from forebay._frameworks import warn_once
from forebay._hf_batches import find_stages
from forebay._hf_inputs import parameters_of_model
from forebay._pipeline import Pipeline

PROBE_DOCUMENT_TOKENS = 4
ROUNDING_SHARE = 0.01
"""Outputs that move by less than this share of a real change are put down to rounding."""


class DocumentBoundaries:
    """Prepares one pipeline's batches for the Trainer's model."""

    def __init__(self, trainer: Any, pipeline: Pipeline) -> None:
        self._trainer = trainer
        self._pipeline_packs = bool(find_stages(pipeline, "pack_sequences"))
        self._is_model_checked = False
        shifts = any(stage.get("shift") for stage in find_stages(pipeline, "causal_lm"))
        if shifts and self._is_causal_lm() and trainer.compute_loss_func is None:
            raise PipelineError(
                f"{type(self._model()).__name__} shifts its labels itself, so with "
                "causal_lm(shift=True) it would learn the token after the next; remove shift"
            )

    def keep_apart(self, batch: Batch, inputs: dict[str, Any]) -> dict[str, Any]:
        """Amends the `inputs` that were made of `batch`."""
        if "position_ids" not in inputs:
            was_stored_packed = "position_ids" in batch and "attention_mask" not in batch
            if self._pipeline_packs or was_stored_packed:
                self._warn("gets no position_ids, so documents in a packed row see each other")
            return inputs
        # The check runs the model, so all ranks have to decide alike, whatever their rows hold.
        if self._pipeline_packs or "attention_mask" not in inputs:
            self._check_model_once()
        elif not _has_several_documents_in_a_row(inputs):
            return inputs
        return self._with_boundaries(inputs)

    def _with_boundaries(self, inputs: dict[str, Any]) -> dict[str, Any]:
        inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        if "use_cache" in parameters_of_model(self._trainer):
            inputs["use_cache"] = False
        attention = getattr(getattr(self._model(), "config", None), "_attn_implementation", None)
        if "flash" in str(attention) and inputs["position_ids"].ndim == 2:
            inputs |= flash_attention_arguments(inputs)
        return inputs

    def _check_model_once(self) -> None:
        if self._is_model_checked:
            return
        self._is_model_checked = True
        if not self._is_causal_lm():
            if self._pipeline_packs:
                self._warn("is no causal language model, so packed documents may see each other")
        elif self._looks_across_documents():
            self._warn("lets documents in a packed row see each other, despite their position_ids")

    def _looks_across_documents(self) -> bool:
        """Changes a row's first document, and sees whether the outputs for the second change."""
        tokens = PROBE_DOCUMENT_TOKENS
        first, other_first, second = torch.arange(1, 3 * tokens + 1).split(tokens)
        change = (self._logits(first, second) - self._logits(other_first, second)).abs()
        return bool(change[tokens:].mean() > ROUNDING_SHARE * change[:tokens].mean())

    def _logits(self, *documents: Any) -> Any:
        positions = [torch.arange(len(document)) for document in documents]
        row = {"input_ids": torch.cat(documents)[None], "position_ids": torch.cat(positions)[None]}
        inputs = self._trainer._prepare_input(self._with_boundaries(row))
        model = self._trainer.model
        was_training = model.training
        # In evaluation mode dropout draws nothing, so a resumed run keeps its random numbers.
        model.eval()
        try:
            with torch.no_grad():
                return model(**inputs)[0][0].float()
        finally:
            model.train(was_training)

    def _model(self) -> Any:
        return unwrap_peft_model(self._trainer.accelerator.unwrap_model(self._trainer.model))

    def _is_causal_lm(self) -> bool:
        names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        return any(base.__name__ in names for base in type(self._model()).__mro__)

    def _warn(self, problem: str) -> None:
        warn_once(
            f"{type(self._model()).__name__} {problem}; to keep them apart, use causal_lm() "
            "without pack_sequences, or with a model that follows position_ids"
        )


def _has_several_documents_in_a_row(inputs: dict[str, Any]) -> bool:
    positions, mask = inputs["position_ids"], inputs["attention_mask"]
    if positions.ndim != 2 or mask.shape != positions.shape:
        return False  # the pipeline has made a mask or positions for this very model
    is_token = mask != 0
    return bool(((positions[:, 1:] == 0) & is_token[:, 1:] & is_token[:, :-1]).any())
