"""Turns a loader's batch into the keyword arguments of the Trainer's model."""

from __future__ import annotations

from typing import Any

import torch
from transformers import default_data_collator

from forebay._batch import Batch, Ragged
from forebay._errors import PipelineError
from forebay._hf_batches import count_rows


def model_inputs(trainer: Any, batch: Batch) -> dict[str, Any]:
    if trainer.args.remove_unused_columns:
        batch = _used_fields(trainer, batch)
    has_ragged = any(isinstance(field, Ragged) for field in batch.values())
    if has_ragged and trainer.data_collator is default_data_collator:
        batch = {name: _stacked(name, field) for name, field in batch.items()}
    elif has_ragged or trainer._has_own_collator():
        return dict(trainer.data_collator(_records(batch)))
    return _as_collated(batch, trainer.label_names)


def parameters_of_model(trainer: Any) -> list[str]:
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns)


def _used_fields(trainer: Any, batch: Batch) -> Batch:
    parameters = parameters_of_model(trainer)
    used = {name: field for name, field in batch.items() if name in parameters}
    if not used:
        raise PipelineError(
            f"the model takes none of the pipeline's fields {list(batch)}, only {parameters}; "
            "add causal_lm() or rename, or set remove_unused_columns=False"
        )
    return used


def _stacked(name: str, field: Any) -> Any:
    """Lists that are stored as ragged often have one length all the same."""
    if not isinstance(field, Ragged) or isinstance(field.values, list):
        return field
    lengths = field.offsets.diff().unique().tolist()
    if len(lengths) > 1:
        raise PipelineError(
            f"the rows of {name!r} have from {lengths[0]} to {lengths[-1]} values; pad them with "
            f"causal_lm() or batch(size, pad={{{name!r}: value}}), or pass a data_collator"
        )
    return field.values.reshape(len(field), lengths[0], *field.values.shape[1:])


def _records(batch: Batch) -> list[dict[str, Any]]:
    """What a collator takes. Numbers and tokens come as plain Python, as from a `Dataset`."""

    def rows(field: Any) -> Any:
        if isinstance(field, Ragged):
            return field.to_list()
        return field.tolist() if torch.is_tensor(field) and field.ndim <= 2 else field

    columns = {name: rows(field) for name, field in batch.items()}
    return [{name: columns[name][row] for name in columns} for row in range(count_rows(batch))]


def _as_collated(batch: Batch, label_names: list[str]) -> dict[str, Any]:
    """Gives fields the names and types that they would get from the default collator."""
    inputs = {}
    for name, field in batch.items():
        if name in ("label", "label_ids") and name not in label_names and "labels" not in batch:
            name = "labels"
        if torch.is_tensor(field):
            if field.dtype == torch.float64:
                field = field.float()
            elif not field.is_floating_point() and name in ("input_ids", "labels", *label_names):
                field = field.long()
        inputs[name] = field
    return inputs
