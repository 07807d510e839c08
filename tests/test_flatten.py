"""`forebay.hf` without transformers."""

import subprocess
import sys

import numpy as np
import pytest

import forebay as fb

PACKED = {
    "segment_ids": np.array([[1, 1, 2, 3, 3], [1, 1, 1, 0, 0]]),
    "position_ids": np.array([[0, 1, 0, 0, 1], [0, 1, 2, 0, 0]]),
}


@pytest.mark.parametrize(
    ("field", "expected"),
    [("position_ids", [0, 2, 3, 5, 8, 9, 10]), ("segment_ids", [0, 2, 3, 5, 8, 10])],
)
def test_documents_end_at_their_boundaries_and_with_their_rows(field, expected):
    offsets, longest = fb.hf.cu_seqlens({field: PACKED[field]})
    assert (offsets.tolist(), offsets.dtype, longest) == (expected, np.int32, 3)


def test_padding_on_either_side_is_left_out_and_the_batch_is_unchanged():
    tokens = np.array([[5, 6, 0], [0, 7, 8], [0, 0, 0], [9, 9, 9]])
    batch = {"input_ids": tokens, "labels": tokens.copy(), "attention_mask": tokens != 0}
    flat = fb.hf.flatten(batch)
    assert flat["input_ids"].tolist() == [[5, 6, 7, 8, 9, 9, 9]]
    assert flat["labels"].tolist() == [[-100, 6, -100, 8, -100, 9, 9]]
    assert flat["position_ids"].tolist() == [[0, 1, 0, 1, 0, 1, 2]]
    assert flat["cu_seq_lens_q"].tolist() == [0, 2, 4, 7]
    assert (batch["labels"] == tokens).all()


def test_an_empty_batch_has_no_documents():
    offsets, longest = fb.hf.cu_seqlens({"position_ids": np.zeros((0, 4), int)})
    assert (offsets.tolist(), longest) == ([0], 0)


def test_mistakes_are_named():
    with pytest.raises(fb.PipelineError, match="add pack_sequences or causal_lm"):
        fb.hf.cu_seqlens({"tokens": np.zeros((1, 4))})
    with pytest.raises(fb.PipelineError, match="add batch"):
        fb.hf.cu_seqlens({"position_ids": np.arange(4)})
    with pytest.raises(fb.PipelineError, match="needs input_ids"):
        fb.hf.flatten(PACKED)


def test_only_the_trainer_needs_a_framework():
    code = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import forebay
assert "numpy" not in sys.modules
import numpy
print(forebay.hf.cu_seqlens({"position_ids": numpy.array([[0, 1, 0]])})[1])
forebay.hf.Trainer
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout == "2\n"
    assert "forebay.hf.Trainer needs torch; pip install torch" in done.stderr
