"""A batch's documents laid end to end, as FlashAttention takes them. For NumPy and PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from forebay._errors import PipelineError

if TYPE_CHECKING:  # the servers import this package too, and have no use for NumPy
    from numpy.typing import NDArray

IGNORED_LABEL = -100
BOUNDARY_FIELDS = ("position_ids", "segment_ids", "attention_mask")


def cu_seqlens(batch: Mapping[str, Any]) -> tuple[Any, int]:
    """FlashAttention's `cu_seqlens` and `max_seqlen`, for the batch's rows laid end to end.

    The first holds each document's start and then the total, as int32. It is a tensor on the
    batch's device if the batch holds tensors, and otherwise a NumPy array.

    Documents are told apart by `position_ids`, or else by `segment_ids`. Tokens outside an
    `attention_mask` are left out. The padding of a packed row counts, as documents of its own.
    """
    import numpy as np

    offsets = _document_offsets(batch)
    return _like(_boundary_field(batch), offsets), int(np.diff(offsets).max(initial=0))


def flatten(batch: Mapping[str, Any], *, seq_idx: bool = False) -> dict[str, Any]:
    """A model's keyword arguments with all documents in one row, like `DataCollatorWithFlattening`.

    They are `input_ids`, `position_ids`, FlashAttention's arguments and, if the batch has them,
    `labels`, which must not be shifted. `seq_idx` adds each token's document number, for
    state-space layers. Documents are found as in `cu_seqlens`.
    """
    import numpy as np

    if "input_ids" not in batch:
        raise PipelineError(f"flatten needs input_ids, and got {list(batch)}; add causal_lm()")
    offsets = _document_offsets(batch)
    starts, lengths = offsets[:-1], np.diff(offsets)
    row: dict[str, NDArray[Any]] = {
        name: _without_padding(batch, _numpy(batch, name)).astype(np.int64)
        for name in ("input_ids", "labels", "position_ids")
        if name in batch
    }
    if "position_ids" not in row:
        row["position_ids"] = np.arange(offsets[-1], dtype=np.int64) - starts.repeat(lengths)
    if "labels" in row:
        row["labels"][starts] = IGNORED_LABEL  # or the document before would predict this token
    if seq_idx:
        row["seq_idx"] = np.arange(len(starts), dtype=np.int32).repeat(lengths)
    arguments = {name: _like(batch["input_ids"], values[None]) for name, values in row.items()}
    return arguments | flash_attention_arguments(batch)


def flash_attention_arguments(batch: Mapping[str, Any]) -> dict[str, Any]:
    """`cu_seqlens` under the names that transformers gives them."""
    offsets, longest = cu_seqlens(batch)
    return {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _document_offsets(batch: Mapping[str, Any]) -> NDArray[Any]:
    import numpy as np

    is_start = np.ones(_boundary_field(batch).shape, bool)
    if "position_ids" in batch:
        is_start[:, 1:] = np.diff(_numpy(batch, "position_ids")) != 1
    elif "segment_ids" in batch:
        is_start[:, 1:] = np.diff(_numpy(batch, "segment_ids")) != 0
    else:
        is_start[:, 1:] = False
    if "attention_mask" in batch:  # a row may be padded on the left
        is_start[:, 1:] |= _numpy(batch, "attention_mask")[:, :-1] == 0
    is_start = _without_padding(batch, is_start)
    return np.append(np.flatnonzero(is_start), len(is_start)).astype(np.int32)


def _boundary_field(batch: Mapping[str, Any]) -> Any:
    for name in BOUNDARY_FIELDS:
        if name in batch:
            return _rows(batch, name)
    raise PipelineError(
        f"finding a batch's documents needs one of {', '.join(BOUNDARY_FIELDS)}, and it has "
        f"{list(batch)}; add pack_sequences or causal_lm to the pipeline"
    )


def _without_padding(batch: Mapping[str, Any], rows: NDArray[Any]) -> NDArray[Any]:
    if "attention_mask" not in batch:
        return rows.reshape(-1)
    kept: NDArray[Any] = rows[_numpy(batch, "attention_mask") != 0]
    return kept


def _rows(batch: Mapping[str, Any], name: str) -> Any:
    if getattr(batch[name], "ndim", None) != 2:
        raise PipelineError(f"{name} must be an array of rows by tokens; add batch to the pipeline")
    return batch[name]


def _numpy(batch: Mapping[str, Any], name: str) -> NDArray[Any]:
    import numpy as np

    rows = _rows(batch, name)
    return np.asarray(rows.cpu() if _is_tensor(rows) else rows)


def _like(original: Any, array: NDArray[Any]) -> Any:
    """The array as a tensor on the device of `original`, if that is a tensor."""
    if _is_tensor(original):
        return sys.modules["torch"].as_tensor(array, device=original.device)
    return array


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
