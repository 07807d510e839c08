"""Habits from tf.data get an error or a warning that says what to use."""

import numpy as np
import pytest

import forebay as fb
from forebay._frameworks import warn_once

REMEDIES = {
    "shard": "rank",
    "flat_map": "sliding_window",
    "unbatch": "remove the earlier batch",
    "zip": "one source",
    "concatenate": r"use (forebay\.)?concat\b",
    "sample_from_datasets": "mix",
    "choose_from_datasets": "mix",
    "rejection_resample": "balance",
    "bucket_by_sequence_length": r"bucket\b",
    "padded_batch": "pad=",
    "window": "sliding_window",
}


@pytest.mark.parametrize("name", REMEDIES)
def test_a_missing_name_says_what_to_use(name, tmp_path):
    rows = fb.read_csv("a.csv")
    for owner in (rows, fb.Pipeline, fb):
        with pytest.raises(fb.PipelineError, match=REMEDIES[name]):
            getattr(owner, name)([rows, rows], seed=1)
    (tmp_path / "p.toml").write_text(
        f'source = {{ kind = "read_csv", paths = "a.csv" }}\nstage = [{{ kind = "{name}" }}]'
    )
    with pytest.raises(fb.PipelineError, match=rf"\(stage 1\): .*{REMEDIES[name]}"):
        fb.load(tmp_path / "p.toml")


def test_other_names_are_still_missing():
    assert not hasattr(fb, "zap")
    assert "zip" not in fb.__all__


@pytest.fixture
def warnings(caplog):
    warn_once.cache_clear()
    return lambda: [line for line in caplog.messages if "random_split" in line]


@pytest.mark.parametrize("order", [("take", "skip"), ("skip", "take")])
def test_a_split_after_shuffle_warns_once(order, warnings, tmp_path):
    for count, kind in enumerate(order):
        getattr(fb.read_csv(tmp_path).shuffle().with_index(), kind)(10)
        assert len(warnings()) == count
    shuffled = fb.from_arrays({"x": np.arange(9)}).shuffle()
    shuffled.take(3), shuffled.skip(3)
    assert len(warnings()) == 1


def test_other_uses_of_take_and_skip_do_not_warn(warnings, tmp_path):
    rows = fb.read_csv(tmp_path)
    for pipeline in (rows, rows.shuffle().batch(2), rows.shuffle().repeat()):
        pipeline.take(3), pipeline.skip(3)
    rows.shuffle().skip(3).take(3)
    fb.read_jsonl(tmp_path).shuffle().take(3)
    for kind in ("take", "skip") * 5:
        getattr(fb.from_arrays({"x": np.arange(9)}).shuffle(), kind)(3)
    assert warnings() == []
