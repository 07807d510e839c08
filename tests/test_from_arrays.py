"""What `from_arrays` takes, and what its pickles and saved states must go on meaning."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import forebay as fb

FIXTURES = Path(__file__).parent / "fixtures"


def every_form():
    return {
        "number": np.arange(3, dtype="int16"),
        "flag": [True, False, True],
        "long": np.arange(3 * 64, dtype="float32").reshape(3, 8, 8),
        "empty": np.zeros((3, 0), "uint8"),
        "text": ["é", "", "abc"],
        "blob": [b"\0", b"a\0", b""],
        "numbers": fb.Ragged(np.arange(5.0), [0, 2, 2, 5]),
        "long_items": fb.Ragged(np.arange(600, dtype="uint16").reshape(2, 300), [0, 0, 2, 2]),
        "words": fb.Ragged(["a", "bc"], [0, 1, 1, 2]),
    }


def plain(values):
    if isinstance(values, fb.Ragged):
        return plain(values.values), list(values.offsets)
    if isinstance(values, list) and isinstance(values[0], str | bytes):
        return values
    array = np.asarray(values)
    return array.dtype, array.shape, array.tolist()


def made_now():
    return fb.from_arrays(every_form()).batch(3)


def pickled_now():
    return pickle.loads(pickle.dumps(made_now()))


def pickled_by_the_first_release():
    return pickle.loads((FIXTURES / "from-arrays-v1.pickle").read_bytes())


def pickled_again():
    return pickle.loads(pickle.dumps(pickled_by_the_first_release()))


@pytest.mark.parametrize(
    "make", [made_now, pickled_now, pickled_by_the_first_release, pickled_again]
)
def test_every_form_keeps_its_values_and_its_fingerprint(make):
    loader = fb.Loader(make())
    # A state names its data by the fingerprint, and is refused if that differs.
    loader.load_state_dict(json.loads((FIXTURES / "from-arrays-state-v1.json").read_text()))
    (batch,) = loader
    expected = every_form()
    assert list(batch) == list(expected)
    for name, values in expected.items():
        assert plain(batch[name]) == plain(values), name


def test_a_pipeline_shows_the_types_of_its_arrays():
    shown = "long_items: uint16[2, 300], words: str[2])"
    assert shown in repr(made_now())
    assert repr(pickled_by_the_first_release()) == repr(made_now())


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (7, "'x': it needs a row for each record"),
        (["a", b"b"], "'x': its objects must be all str or all bytes"),
        (["a", None], "'x': its objects must be all str or all bytes"),
        (np.array([["a"]]), "'x': an array of <U1 has no tensor form"),
        (np.ones(2, np.longdouble), 'unknown dtype "float128"; use one of'),
        (fb.Ragged([1, 2], [0, 1]), "'x': its offsets must rise from 0"),
        (fb.Ragged([1, 2], [0, 2, 1, 2]), "'x': its offsets must rise from 0"),
        (fb.Ragged([1, 2], []), "'x': its offsets must rise from 0"),
        (fb.Ragged(fb.Ragged([1, 2], [0, 0, 2]), [0, 2]), "'x': a field has one level of lists"),
    ],
)
def test_values_with_no_column_form_are_refused(values, words):
    with pytest.raises(fb.PipelineError, match=words):
        fb.from_arrays({"x": values})


def test_a_row_over_the_limit_is_refused():
    # These zeros are never touched, so they take no memory.
    with pytest.raises(fb.PipelineError, match='a row of "x" is over the limit of 1 GiB'):
        fb.from_arrays({"x": np.zeros((1, 2**30 + 1), "uint8")})
