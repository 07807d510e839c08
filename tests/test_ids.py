"""`hash` and `lookup`, and standardising a table."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support.data import digests

COLUMNS = {
    "city": ["Zürich", None, "", "Oslo"],
    "user": [7, -12, 2**62, 7],
    "tags": [["a", "b"], [], ["b"], ["c", "a", "a"]],
    "age": [20, None, 40, 60],
}


@pytest.fixture
def rows(tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "rows.parquet")
    return fb.read_parquet(tmp_path / "rows.parquet")


def hashed(values, buckets):
    return fb.from_arrays({"x": values}).hash("x", buckets).batch(len(values))[0]["x"].tolist()


def test_the_example_in_tensorflows_manual():
    assert hashed(["Hello", "TensorFlow", "2.x"], 3) == [0, 2, 2]


def test_integers_lists_and_missing_values_are_hashed(rows, make_loader):
    ids = rows.hash("city", 10**9).hash("user", 10**9).hash("tags", 10**9).fill_null({"city": -1})
    [batch] = make_loader(ids.select("city", "user", "tags").batch(4))
    zurich, empty, oslo, a, b, c = hashed(["Zürich", "", "Oslo", "a", "b", "c"], 10**9)
    assert batch["city"].tolist() == [zurich, -1, empty, oslo]
    assert batch["user"].tolist() == hashed([str(user) for user in COLUMNS["user"]], 10**9)
    assert batch["tags"].to_list() == [[a, b], [], [b], [c, a, a]]
    assert batch["user"].dtype == np.int64


def test_a_filter_sees_the_ids(rows):
    [seven] = hashed([7], 1000)
    kept = rows.hash("user", 1000).filter(f"user = {seven}")
    assert kept.select("city").batch(4)[0]["city"] == ["Zürich", "Oslo"]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_vocabulary_is_a_list_or_a_file(rows, make_loader, tmp_path, ending):
    (tmp_path / "cities.txt").write_bytes(f"Oslo{ending}Zürich{ending}".encode("utf-8-sig"))
    ids = rows.lookup("city", tmp_path / "cities.txt", default=2).fill_null({"city": 3})
    ids = ids.lookup("user", [-12, 7], default=-1).lookup("tags", ["c", "b", "a"])
    [batch] = make_loader(ids.select("city", "user", "tags").batch(4, pad={"tags": 9}))
    assert batch["city"].tolist() == [1, 3, 2, 0]
    assert batch["user"].tolist() == [1, 0, -1, 1]
    assert batch["tags"].tolist() == [[2, 1, 9], [9, 9, 9], [1, 9, 9], [0, 2, 2]]


def test_values_that_differ_in_any_one_byte_get_their_own_ids():
    words = ["a" * length for length in range(40)]
    words += [f"{word[:at]}x{word[at + 1 :]}" for word in words for at in range(len(word))]
    ids = fb.from_arrays({"word": words}).lookup("word", words).batch(len(words))
    assert ids[0]["word"].tolist() == list(range(len(words)))


def test_the_longest_list_reaches_a_service(rows, service, tmp_path):
    words = [f"city number {number}" for number in range(99_999)] + ["Oslo"]
    ids = rows.skip(3).select("city").lookup("city", words).batch(1)
    assert [batch["city"].tolist() for batch in fb.Loader(ids, service=service)] == [[99_999]]
    ids.save(tmp_path / "ids.toml")
    assert digests(fb.load(tmp_path / "ids.toml")) == digests(ids)
    with pytest.raises(fb.PipelineError, match="give the path of a file"):
        rows.lookup("city", [*words, "Bern"])


def test_a_state_is_refused_after_its_vocabulary_changed(rows, tmp_path):
    (tmp_path / "tags.txt").write_text("a\nb\nc\n")
    ids = rows.select("tags").lookup("tags", tmp_path / "tags.txt").batch(1)
    loader = fb.Loader(ids)
    next(iter(loader))
    state = loader.state_dict()
    (tmp_path / "tags.txt").write_text("c\nb\na\n")
    with pytest.raises(fb.StateError):
        fb.Loader(ids).load_state_dict(state)


def test_an_unknown_value_is_a_bad_record(rows):
    ids = rows.select("tags").lookup("tags", ["a", "b"])
    with pytest.raises(fb.DataError, match=r'rows.parquet.*"c" is not in the vocabulary'):
        list(ids.batch(4))
    assert ids.skip_errors().batch(4)[0]["tags"].to_list() == [[0, 1], [], [1]]


def test_mistakes_are_named(rows, tmp_path):
    (tmp_path / "twice.txt").write_text("a\nb\na\n")
    for stage, message in [
        (lambda: rows.hash("user", 0), "buckets"),
        (lambda: rows.cast("age", "float32").hash("age", 9), "float32"),
        (lambda: rows.lookup("tags", []), "empty"),
        (lambda: rows.lookup("tags", tmp_path / "twice.txt"), '"a" twice, for the ids 0 and 2'),
        (lambda: rows.lookup("tags", tmp_path / "absent.txt"), "absent.txt"),
    ]:
        with pytest.raises(fb.ForebayError, match=message):
            list(stage().batch(4))


def test_standardising_from_describe(rows):
    age = rows.describe()["age"]
    standard = rows.normalize("age", age["mean"], age["std"]).fill_null({"age": 0})
    expected = np.array([-20, 0, 0, 20]) / np.std([20, 40, 60])
    np.testing.assert_allclose(standard.select("age").batch(4)[0]["age"], expected, atol=1e-6)
