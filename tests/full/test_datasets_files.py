"""Files that Hugging Face's datasets writes or reads give the records that it gives."""

import json

import datasets
import pytest

import forebay as fb
from support.sources import read_columns


def test_lines_are_those_of_load_dataset(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("one\r\n\n two \r\ré\x0c\u2028x\n\nlast".encode())
    expected = datasets.Dataset.from_text(str(path), cache_dir=tmp_path / "cache")
    assert read_columns(fb.read_text(path)) == expected.to_dict()


def test_a_saved_folder_gives_the_shards_that_it_lists(tmp_path, service):
    folder, count = tmp_path / "saved", 2500
    table = {"text": list(map(str, range(count))), "ids": [[i] * (i % 3) for i in range(count)]}
    datasets.Dataset.from_dict(table).shuffle(0).save_to_disk(folder, num_shards=2)
    saved = datasets.load_from_disk(folder)
    saved.map(lambda row: {"more": 1})
    assert list(folder.glob("cache-*.arrow"))
    for path in (folder, folder / "*", folder / "state.json"):
        assert read_columns(fb.read_arrow(path), service=service) == saved.to_dict()

    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(fb.DataError, match=r"data-00001-of-00002.*missing"):
        read_columns(fb.read_arrow(folder))


def test_a_dataset_dict_names_its_splits(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"name": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    with pytest.raises(fb.PipelineError, match=r'\["train", "test"\]; name one, as in ".*/train"'):
        read_columns(fb.read_arrow(tmp_path))
    assert read_columns(fb.read_arrow(tmp_path / "test")) == {"name": ["test"]}


def test_chats_with_json_features_come_back_as_written(tmp_path):
    call = {"name": "add", "arguments": {"a": 1, "b": [2, None]}}
    chats = [[{"role": "user", "content": "hi"}, {"role": "assistant", "calls": [call]}], []]
    text, anything = datasets.Value("string"), datasets.Json()
    calls = datasets.List({"name": text, "arguments": anything})
    features = {
        "typed": datasets.List({"role": text, "content": text, "calls": calls}),
        "listed": datasets.List(anything),
        "whole": anything,
    }
    table = datasets.Dataset.from_dict(dict.fromkeys(features, chats), datasets.Features(features))
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "a.parquet")
    for read, name in (fb.read_arrow, "saved"), (fb.read_parquet, "a.parquet"):
        columns = read_columns(read(tmp_path / name, dict.fromkeys(features, "json")))
        for feature in features:
            assert list(map(json.loads, columns[feature])) == chats, (name, feature)
