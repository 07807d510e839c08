"""What the loader offers trainers without any framework."""

import io
import re
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import forebay as fb
from support.data import ids

NUMBERS = fb.from_arrays({"id": np.arange(40)}).shuffle()


def test_importing_forebay_imports_no_framework_and_no_numpy():
    heavy = {"numpy", "ml_dtypes", "torch", "lightning", "tensorflow", "keras", "jax"}
    code = f"import sys, forebay, forebay.__main__; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "tensorflow"}, "as_tf_dataset"),
        ({"pin_memory": True}, "needs output='torch'"),
        ({"device": "cuda"}, "needs output="),
    ],
)
def test_a_mistaken_output_is_refused_at_once(arguments, message):
    with pytest.raises(fb.PipelineError, match=message):
        fb.Loader(NUMBERS, **arguments)


def test_a_missing_framework_is_named(monkeypatch):
    for package in ("torch", "jax", "keras", "tensorflow"):
        monkeypatch.setitem(sys.modules, package, None)
    for output in ("torch", "jax"):
        with pytest.raises(fb.PipelineError, match=f"pip install {output}"):
            iter(fb.Loader(NUMBERS, output=output))
    with pytest.raises(fb.PipelineError, match="pip install keras"):
        fb.Loader(NUMBERS).keras("id")
    with pytest.raises(fb.PipelineError, match="pip install tensorflow"):
        fb.Loader(NUMBERS).as_tf_dataset()


def test_synthetic_repeats_one_batch_and_leaves_the_place_alone():
    plain, loader = fb.Loader(NUMBERS.batch(4)), fb.Loader(NUMBERS.batch(4))
    first = ids(islice(plain, 3))
    loader.load_state_dict(plain.state_dict())
    rest = ids(fb.Loader(NUMBERS.batch(4)))[len(first) :]

    with loader.synthetic() as fake:
        taken = loader.stats()["batches"]
        for epoch in range(2):
            assert (len(fake), fake.epoch) == (10, epoch)
            assert [batch.pop("id").tolist() for batch in fake] == [rest[:4]] * 10
        assert loader.stats()["batches"] == taken
        assert "synthetic" in repr(fake)
    assert ids(loader) == rest


def test_synthetic_has_any_length_and_follows_the_pipelines_form():
    endless = fb.Loader(NUMBERS.repeat().batch(4))
    assert len(list(islice(endless.synthetic(), 500))) == 500
    assert len(list(endless.synthetic(steps=7))) == 7
    assert {record["id"].shape for record in fb.Loader(NUMBERS).synthetic()} == {()}
    with pytest.raises(fb.PipelineError, match="no records"):
        fb.Loader(NUMBERS.take(0).batch(4)).synthetic()


def test_the_sampler_steers_an_iteration_that_has_not_begun():
    loader, plain = fb.Loader(NUMBERS.batch(4)), fb.Loader(NUMBERS.batch(4))
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    plain.set_epoch(3)
    assert ids(batches) == ids(plain)

    next(batches := iter(loader))
    loader.sampler.set_epoch(5)
    with pytest.raises(RuntimeError, match="set_epoch"):
        next(batches)


def test_progress_writes_a_line_an_epoch_to_a_log_from_rank_0_only(capsys):
    for rank in range(2):
        loader = fb.Loader(NUMBERS.batch(4), progress=True, rank=rank, world_size=2)
        assert [len(list(loader)) for _ in range(2)] == [5, 5]
    line = r"epoch (\d) \[#{20}\] 5/5, [\d.]+ batches/s, \d+% waiting, 0:00 left"
    written = capsys.readouterr().err.splitlines()
    assert [re.fullmatch(line, text)[1] for text in written] == ["0", "1"]


def test_progress_redraws_in_a_terminal_and_ends_its_line(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr("forebay._progress.REDRAW_SECONDS", 0)
    loader = fb.Loader(NUMBERS.batch(4), progress=True)
    assert len(list(islice(loader, 3))) == 3
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 7
    left_early, resumed, end = terminal.getvalue().split("\n")
    assert re.findall(r"\repoch 0 \S+ (\d+)/10", left_early) == ["1", "2", "3"]
    assert re.findall(r"\repoch 0 \S+ (\d+)/10", resumed) == [str(n) for n in range(4, 11)]
    assert end == ""


def test_asking_about_the_data_does_not_fix_a_rank_that_is_half_set(monkeypatch):
    loader = fb.Loader(NUMBERS.batch(4))
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert loader.classes == []
    with pytest.raises(fb.PipelineError, match="only one of RANK and WORLD_SIZE"):
        len(loader)
    monkeypatch.setenv("RANK", "1")
    assert (loader.rank, len(loader)) == (1, 5)
