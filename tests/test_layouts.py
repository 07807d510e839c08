"""What a folder's layout means: partitions, table logs, companions, splits and classes."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support.commands import suggested, write_classes
from support.data import framed, picture
from support.sources import parquet, read_columns, tar


@pytest.fixture
def folder(tmp_path_factory):
    """Writes files by their paths into a new folder, whose name says nothing."""

    def write(files):
        root = tmp_path_factory.mktemp("data")
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return root

    return write


def ids(*numbers):
    return parquet({"id": numbers})


# Partitions

TABLE = pa.table({"x": [1.5, 2.5, 3.5], "year": [2023, 2024, 2024], "place": ["a/b é", "7", None]})


@pytest.fixture
def partitioned(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path / "lr=0.1" / "t", partition_cols=["year", "place"])
    return tmp_path / "lr=0.1" / "t"


def test_partitions_are_fields_on_request(partitioned, make_loader, caplog):
    with make_loader(fb.read_parquet(partitioned, partitioning="hive").batch(3)) as loader:
        [batch] = loader
    assert {name: list(values) for name, values in batch.items()} == TABLE.to_pydict()
    assert "left out" not in caplog.text


def test_partitions_are_chosen_typed_and_filtered_as_columns_are(partitioned):
    rows = fb.read_parquet(partitioned, {"year": "str"}, partitioning="hive")
    assert read_columns(rows.shuffle().take(3))["year"].count("2024") == 2
    rows = fb.read_parquet(partitioned / "**/*.parquet", partitioning="hive")
    assert read_columns(rows.filter("year = 2024"))["x"] == [2.5, 3.5]
    with pytest.raises(fb.DataError, match=r'"place" the value "a/b é".*does not fit int8'):
        read_columns(fb.read_parquet(partitioned, {"place": "int8"}, partitioning="hive"))
    assert list(suggested(partitioned).schema) == ["x", "year", "place"]


def test_partitions_are_not_dropped_in_silence(partitioned, caplog):
    assert list(read_columns(fb.read_parquet(partitioned))) == ["x"]
    assert 'field "year" is left out' in caplog.text
    assert '"lr"' not in caplog.text
    with pytest.raises(fb.PipelineError, match='partitioning="hive"'):
        read_columns(fb.read_parquet(partitioned, ["x", "year"]))


# Tables with a log


def commits(*versions):
    return {
        f"_delta_log/{number:020}.json": "".join(json.dumps(action) + "\n" for action in actions)
        for number, actions in enumerate(versions)
    }


def add(path, **more):
    return {"add": {"path": path, "dataChange": True, "deletionVector": None, **more}}


START = [
    {"protocol": {"minReaderVersion": 1}},
    {"metaData": {"configuration": {}}},
    add("a.parquet"),
]
DELETE = [{"commitInfo": {}}, add("b%20c.parquet"), {"remove": {"path": "a.parquet"}}]
PARTS = {"a.parquet": ids(1, 2, 3), "b c.parquet": ids(1, 3)}


def test_a_delta_table_is_its_live_files(folder, make_loader):
    others = {"_change_data/c.parquet": ids(2), "_delta_log/1.checkpoint.parquet": ids(9)}
    table = folder(PARTS | others | commits(START, DELETE))
    with make_loader(fb.read_parquet(table).batch(9)) as loader:
        assert [batch["id"].tolist() for batch in loader] == [[1, 3]]
    assert read_columns(fb.read_parquet(table / "*.parquet"))["id"] == [1, 2, 3, 1, 3]
    assert read_columns(fb.read_parquet([table, table]))["id"] == [1, 3] * 2


def test_so_is_a_partition_of_one(folder):
    parts = {"y=1/a.parquet": ids(1, 2), "y=1/b.parquet": ids(1), "y=2/c.parquet": ids(3)}
    table = folder(parts | commits([*map(add, parts)], [{"remove": {"path": "y=1/a.parquet"}}]))
    assert read_columns(fb.read_parquet(table / "y=1"))["id"] == [1]
    assert read_columns(fb.read_parquet(table / "y={1,2}"))["id"] == [1, 3]


def test_a_released_state_of_a_corrected_source_is_refused_with_the_reason(folder):
    table = folder(PARTS | commits(START, DELETE))
    with fb.Loader(fb.read_parquet(table / "*.parquet")) as loader:
        state = loader.state_dict()
    text = json.dumps(state)
    assert "listing" in text
    state = json.loads(text.replace("listing", "unknown_to_the_release"))
    with fb.Loader(fb.read_parquet(table)) as loader, pytest.raises(fb.StateError, match="Delta"):
        loader.load_state_dict(state)


MAPPED = {"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}
HUDI = "0a1b2c3d-0000-4000-8000-123456789abc-0_0-22-25_20240101120000000.parquet"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            commits(START, [add("a.parquet", deletionVector={})]),
            "Delta table with deletion vectors",
        ),
        (commits(START, [MAPPED]), "Delta table with column mapping"),
        ({f"_delta_log/{7:020}.json": "{}"}, "Delta table whose log no longer has all"),
        (commits(START, [add("gone.parquet")]), 'lists "gone.parquet", which is not among'),
        ({f"_delta_log/{0:020}.json": '{"add": '}, r"0\.json: the Delta table's log is damaged"),
        ({"metadata/v1.metadata.json": "{}"}, "an Iceberg table"),
        ({f"day=1/{HUDI}": ids(1), ".hoodie/hoodie.properties": ""}, "a Hudi table"),
    ],
)
def test_a_table_whose_rows_cannot_be_told_is_refused_by_name(folder, files, message):
    with pytest.raises(fb.DataError, match=message):
        len(fb.read_parquet(folder(PARTS | files)))


# Companions


@pytest.mark.parametrize(
    ("read", "shard", "content", "companions", "warns"),
    [
        (fb.read_parquet, "a.parquet", ids(1), ["_staging/b.parquet"], True),
        (fb.read_parquet, "_day=1/a.parquet", ids(1), ["_spark_metadata/0", "LICENSE"], False),
        (fb.read_tfrecord, "a-0-of-1", framed(b"a"), ["LICENSE", "_committed_1"], False),
        (fb.read_jsonl, "a.jsonl", '{"n": 1}', ["metadata.json"], True),
        (fb.read_text, "a.txt", "a", ["README.txt", "sub/LICENSE.txt"], False),
        (fb.read_text, "citation.train.txt", "a", ["readme.txt"], True),
        (fb.read_text, "wiki/License.txt", "a", ["LICENSE.txt"], False),
        (fb.read_csv, "citation.csv", "word\na\n", ["_logs/run.csv"], False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_companions_are_no_data(folder, caplog, read, shard, content, companions, warns):
    root = folder({shard: content} | dict.fromkeys(companions, '{"about": "the data"}'))
    assert len(read(root).head()) == 1
    assert ("passed over" in caplog.text) == warns


def test_braces_name_folders_as_a_list_does(folder):
    root = folder(dict.fromkeys(["a/0.jsonl", "b/0.jsonl", "b/metadata.json"], '{"n": 1}'))
    assert len(fb.read_jsonl(root / "{a,b}")) == 2


def test_what_is_named_or_is_all_there_is_stays(folder):
    root = folder({"_a/0.txt": "a", "README.txt": "b", "c.txt": "c"})
    assert read_columns(fb.read_text(root / "**/*"))["text"] == ["b", "a", "c"]
    assert read_columns(fb.read_text([root / "_a", root / "README.txt"]))["text"] == ["a", "b"]
    assert len(fb.read_jsonl(folder({"metadata.json": '{"n": 1}'}))) == 1
    assert len(fb.read_image_folder(folder({"_other/0.jpg": "", "cat/0.jpg": ""}))) == 2


def test_an_archives_metadata_is_no_sample(folder):
    names = ["__meta__/info.json", "README.md", "a.txt", "b/README.txt"]
    root = folder({"a.tar": tar((name, b"{}") for name in names)})
    assert read_columns(fb.read_webdataset(root)) == {
        "__key__": ["a", "b/README"],
        "txt": ["{}"] * 2,
    }


# Splits and classes


@pytest.mark.parametrize(
    ("train", "others", "pattern"),
    [
        (["train.csv"], ["dev.csv", "test.csv"], "train.csv"),
        (["d/train-0.csv", "d/train-1.csv"], ["d/validation-0.csv"], "d/train*.csv"),
        (["de/train/0.csv", "en/train/0.csv"], ["en/test/0.csv"], "*/train"),
        (["0_Train.csv", "1_Train.csv"], ["0_Val.csv"], "*Train*.csv"),
    ],
)
def test_several_splits_give_a_warning_with_the_path_for_one(
    folder, caplog, train, others, pattern
):
    root = folder(dict.fromkeys(train, "n\n1\n") | dict.fromkeys(others, "n\n2\n"))
    assert len(fb.read_csv(root).head()) == len(train + others)
    assert f'name one, as in "{root}/{pattern}"' in caplog.text
    caplog.clear()
    assert read_columns(fb.read_csv(root / pattern))["n"] == [1] * len(train)
    read_columns(fb.read_csv([root / train[0], root / others[0]]))
    assert "splits" not in caplog.text


def test_folders_of_splits_are_not_taken_for_classes_in_silence(folder, caplog):
    names = ["bullet_train", "cat", "test_tube", "train"]
    fb.read_image_folder(folder({f"{name}/0.jpg": "" for name in names})).head()
    assert "splits" not in caplog.text
    names = ["train/cat", "train/dog", "val/cat"]
    root = folder({f"{name}/0.jpg": picture(0, (8, 8)) for name in names})
    fb.read_image_folder(root).head()
    assert "the splits train, val" in caplog.text
    with fb.Loader(suggested(root)) as loader:
        assert list(loader.classes) == ["cat", "dog"]


def test_classes_fix_the_labels(tmp_path, make_loader):
    write_classes(tmp_path, "ac", each=1, size=(8, 8))
    (tmp_path / "empty").mkdir()
    with make_loader(fb.read_image_folder(tmp_path, classes=["c", "b", "a"]).batch(2)) as loader:
        assert list(loader.classes) == ["c", "b", "a"]
        assert [batch["label"].tolist() for batch in loader] == [[2, 0]]
    for root, classes, message in [
        (tmp_path, ["a"], r'c/000\.jpg: its subfolder "c" is not in classes'),
        (tmp_path, ["a", "c", "a"], '"a" twice'),
        (tmp_path / "a", ["a"], "give the folder above"),
    ]:
        with pytest.raises(fb.PipelineError, match=message):
            len(fb.read_image_folder(root, classes=classes))
