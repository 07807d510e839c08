"""Nested values give the same fields from Parquet and Arrow as from JSON Lines."""

import json

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb
from support.commands import suggested
from support.data import field, varint, write_tfrecord
from support.sources import arrow, comparable, parquet, read_columns

BOXES = [[[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.5]], [], [[9.0, 9.0, 9.0, 9.0]]]
FORMATS = {
    "parquet": (fb.read_parquet, lambda table: parquet(table, row_group_size=2)),
    "arrow": (fb.read_arrow, lambda table: arrow(table, rows=2)),
}


@pytest.fixture(params=FORMATS)
def shards(request, tmp_path):
    """Writes each table as a shard, and reads them all."""
    read, encode = FORMATS[request.param]

    def write(*tables, columns=None):
        for number, table in enumerate(tables):
            (tmp_path / f"{number}.{request.param}").write_bytes(encode(table))
        return read(tmp_path, columns)

    return write


def parsed(texts):
    return [text and json.loads(text) for text in texts]


@pytest.mark.parametrize(
    "parts",
    [
        [BOXES, [None, [[0.0] * 4]]],
        [[[], None], BOXES],
        [[[[1, 2], [3]], [[4]]]],
        [[[[1, 2]]], [[[3]]], [[]]],
        [[[[1, None]], [None]]],
        [[[["a", "b"], ["c", "d"]], None]],
        [[{"a": 1.5}], [{"a": 2.5, "b": "x", "c": {"d": [1]}}], [None]],
    ],
    ids=["boxes", "empty-first", "uneven", "shards-differ", "nulls", "words", "members"],
)
def test_fields_are_those_of_json_lines(shards, tmp_path, parts):
    for number, values in enumerate(parts):
        lines = [json.dumps({"n": 1, "v": value}, separators=(",", ":")) for value in values]
        (tmp_path / f"{number}.jsonl").write_text("\n".join(lines))
    expected = fb.read_jsonl(tmp_path)
    rows = shards(*({"n": [1] * len(values), "v": values} for values in parts))
    assert rows.schema == expected.schema
    assert comparable(read_columns(rows)) == comparable(read_columns(expected))


def test_boxes_and_polygons_inside_a_list_of_structs(shards, make_loader):
    objects = [
        [{"box": [1, 2], "kind": 7, "outline": [[1, 2, 3], [4]]}, {"box": [3, 4], "kind": 8}],
        [],
    ]
    with make_loader(shards({"o": objects}).batch(2)) as loader:
        [batch] = loader
    assert batch["o.box"].to_list() == [[[1, 2], [3, 4]], []]
    assert batch["o.kind"].to_list() == [[7, 8], []]
    assert parsed(batch["o.outline"]) == [[[[1, 2, 3], [4]], None], []]


def test_deeper_lists_and_given_dtypes(shards):
    cubes = np.arange(24).reshape(2, 2, 3, 2).tolist()
    assert read_columns(shards({"v": cubes}))["v"] == cubes
    assert parsed(read_columns(shards({"v": cubes}, columns={"v": "json"}))["v"]) == cubes
    rows = shards({"v": [[[1, 2]], [[3, 4], [5]], [[6, 7]]]}, columns={"v": "float32"})
    with pytest.raises(fb.DataError, match=r"record 1: .* list of 1 where the others have 2"):
        read_columns(rows)
    assert read_columns(rows.skip_errors())["v"] == [[[1, 2]], [[6, 7]]]


def test_a_map_is_json_text_and_its_keys_can_be_named(shards):
    maps = [{"w": 1.5, "h": 2.0}, {}, None, {"h": 3.0}]
    table = {"m": pa.array(maps, pa.map_(pa.string(), pa.float64())), "n": [1, 2, 3, 4]}
    assert parsed(read_columns(shards(table))["m"]) == maps
    keys = comparable(read_columns(shards(table, columns=["m.h", "n"])))
    assert keys == {"m.h": [2.0, None, None, 3.0], "n": [1, 2, 3, 4]}


def test_a_member_need_only_be_in_some_shards(shards):
    tables = [{"m": [{"a": 1}] * 3}, {"m": [{"a": 2, "b": "x"}]}]
    assert read_columns(shards(*tables, columns=["m.b"])) == {"m.b": [None, None, None, "x"]}
    assert list(shards(*tables, columns=["m.b", "m.a"]).schema) == ["m.b", "m.a"]
    assert read_columns(shards(*tables).select("m.b").skip(3)) == {"m.b": ["x"]}
    with pytest.raises(fb.PipelineError, match=r'no field "m\.c"; the fields are "m\.a"'):
        len(shards(*tables, columns=["m.c"]))


class Array2D(pa.ExtensionType):
    """Stored as Hugging Face's datasets stores its type of this name."""

    def __init__(self):
        super().__init__(pa.list_(pa.list_(pa.float32())), "tests.Array2D")

    def __arrow_ext_serialize__(self):
        return b'[[2, 3], "float32"]'

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def test_extension_types_read_as_their_storage(shards):
    values = np.arange(12, dtype="float32").reshape(2, 2, 3)
    table = {
        "grid": Array2D().wrap_array(pa.array(values.tolist(), Array2D().storage_type)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(values),
        "uuid": pa.array([b"a" * 16, b"b" * 16], pa.uuid()),
        "json": pa.array(['{"a": 1}', "[]"], pa.json_()),
    }
    assert read_columns(shards(table)) == {
        "grid": values.tolist(),
        "tensor": values.reshape(2, 6).tolist(),
        "uuid": [b"a" * 16, b"b" * 16],
        "json": ['{"a": 1}', "[]"],
    }


def test_nested_columns_do_not_change_the_order_of_a_parquet_file(tmp_path):
    """Release 0.1.0 left them out, and the default shuffle goes by the size of a record."""
    table = {"n": range(6000), "v": [[[0.0] * 64]] * 6000}
    (tmp_path / "a.parquet").write_bytes(parquet(table, row_group_size=50))
    states = []
    for columns in (None, ["n"]):
        with fb.Loader(fb.read_parquet(tmp_path, columns).shuffle()) as loader:
            states.append(loader.state_dict())
    assert states[0] == states[1]


# SequenceExample. `full/test_tensorflow.py` compares it with TensorFlow.


def ints(values):
    return field(3, field(1, b"".join(map(varint, values))))


def sequence_example(label, **lists):
    def entry(key, value):
        return field(1, field(1, key.encode()) + field(2, value))

    steps = {key: b"".join(field(1, ints(step)) for step in own) for key, own in lists.items()}
    context = entry("label", ints([label]))
    return field(1, context) + field(2, b"".join(entry(*pair) for pair in steps.items()))


@pytest.fixture
def sequences(tmp_path):
    records = [sequence_example(1, word=[[5], [6]], point=[[1, 2]]), sequence_example(2, word=[])]
    write_tfrecord(tmp_path / "a.tfrecord", records)
    return fb.read_tfrecord(tmp_path)


def test_feature_lists_are_read_inferred_and_suggested(sequences, make_loader, tmp_path):
    features = {
        "label": fb.FixedLen([], "int64"),
        "point": fb.FeatureList("int64", [2]),
        "word": fb.FeatureList("int64"),
    }
    for rows in (sequences.parse_example(features), sequences.parse_example()):
        with make_loader(rows.batch(2)) as loader:
            [batch] = loader
        assert list(batch) == list(features)
        assert batch["word"].to_list() == [[5, 6], []]
        assert batch["point"].to_list() == [[[1, 2]], []]
    assert suggested(tmp_path).schema == rows.schema


@pytest.mark.parametrize(
    ("name", "feature", "message"),
    [
        ("word", fb.VarLen("int64"), r'SequenceExample; read it with FeatureList\("int64"\)'),
        ("word", fb.FixedLen([], "int64", 0), "SequenceExample"),
        ("label", fb.FeatureList("int64"), "is no feature list"),
        ("point", fb.FeatureList("int64"), "step 0: its length is 2"),
        ("word", fb.FeatureList("bytes"), "step 0: it holds int64, not bytes"),
    ],
)
def test_the_wrong_kind_of_feature_is_an_error(sequences, name, feature, message):
    with pytest.raises(fb.DataError, match=f"record 0: .*{message}"):
        read_columns(sequences.parse_example({name: feature}))
