"""Text lines, Arrow, token files, and nested columns as JSON text."""

import gzip
import json
import os
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb
from support.cluster import ROOT
from support.data import digests
from support.sources import arrow, comparable, megatron, parquet, read_columns, saved


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


# Text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_are_those_of_python(encoding, write):
    text = "é one\r\n\n two \r\rthree\x0c\u2028\x85\n" * 9000 + "last"
    path = write("a.txt", text.encode(encoding))
    with open(path, encoding=encoding) as file:
        expected = [line.rstrip("\n") for line in file]
    packed = write("b.txt.gz", gzip.compress(path.read_bytes()))
    assert read_columns(fb.read_text([path, packed]))["text"] == expected * 2
    assert read_columns(fb.read_text(path).filter("text <> ''"))["text"] == [
        *filter(None, expected)
    ]


def test_a_line_that_is_not_utf8_is_a_bad_record(write):
    rows = fb.read_text(write("a.txt", b"one\ncaf\xe9\nthree\n"))
    with pytest.raises(fb.DataError, match=r"a\.txt, record 1.*not UTF-8 at byte 3.*iconv"):
        read_columns(rows)
    assert read_columns(rows.skip_errors())["text"] == ["one", "three"]


# Arrow


def many_types(count):
    def column(value, kind=None):
        return pa.array([None if i % 7 == 3 else value(i) for i in range(count)], kind)

    words = column(lambda i: f"é{i % 50}" * (i % 9))
    return {
        "flag": column(lambda i: i % 3 == 0),
        "small": column(lambda i: i % 100, pa.int8()),
        "real": column(lambda i: i / 4, pa.float32()),
        "price": column(lambda i: Decimal(i) / 100, pa.decimal128(9, 2)),
        "time": column(lambda i: i, pa.timestamp("ms")),
        "word": words,
        "large": words.cast(pa.large_string()),
        "view": words.cast(pa.string_view()),
        "coded": words.dictionary_encode(),
        "hash": column(lambda i: b"%04d" % (i % 9999), pa.binary(4)),
        "ids": column(lambda i: list(range(i % 5)), pa.large_list(pa.int32())),
        "point": pa.array([[i, 1] for i in range(count)], pa.list_(pa.int32(), 2)),
        "image": column(lambda i: {"bytes": b"x" * (i % 4), "size": {"width": i}}),
        "boxes": column(lambda i: [{"name": "a", "ok": bool(i % 2)}] * (i % 3)),
        "nothing": pa.nulls(count),
    }


ZEROS = {"flag": False, "small": 0, "time": 0, "image.size.width": 0}


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_arrow_gives_what_parquet_gives(new, compression, write):
    columns = many_types(3000)
    rows = fb.read_arrow(write("a.arrow", arrow(columns, new, 1301, compression=compression)))
    expected = fb.read_parquet(write("a.parquet", parquet(columns)))
    assert rows.schema == expected.schema
    got, expected = (read_columns(each.fill_null(ZEROS)) for each in (rows, expected))
    assert comparable(got) == comparable(expected)
    assert got["coded"] == got["view"] == columns["word"].to_pylist()


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_large_batch_is_streamed_with_the_same_values(compression, write):
    # The filler makes the batch too large to be read whole, and its steps end inside bitmaps.
    columns = many_types(2000) | {"filler": [os.urandom(6007) for _ in range(2000)]}
    rows = fb.read_arrow(write("a.arrow", arrow(columns, compression=compression)))
    rows = rows.fill_null(ZEROS).batch(100)
    assert digests(fb.Loader(rows, memory="24MiB")) == digests(fb.Loader(rows, memory="2GiB"))


def test_types_with_no_tensor_form_leave_the_others_readable(write, caplog):
    members = [pa.array([1, 2]), pa.array(["a", "b"])]
    columns = {
        "union": pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), members),
        "runs": pa.RunEndEncodedArray.from_arrays([2], ["a"]),
        "views": pa.array([[1], [2]], pa.list_view(pa.int8())),
        "n": [5, 6],
    }
    path = write("a.arrow", arrow(columns))
    assert read_columns(fb.read_arrow(path)) == {"n": [5, 6]}
    assert "union" in caplog.text
    with pytest.raises(fb.ForebayError, match="no form in JSON"):
        read_columns(fb.read_arrow(path, {"views": "json"}))


@pytest.mark.parametrize("deltas", [False, True])
def test_a_stream_may_change_its_dictionary(deltas, write):
    parts = [["a", "b"], ["a", "b", "c"], ["z", "a"]]
    words = pa.chunked_array([pa.array(part).dictionary_encode() for part in parts])
    content = arrow({"word": words}, pa.ipc.new_stream, emit_dictionary_deltas=deltas)
    assert read_columns(fb.read_arrow(write("a.arrows", content)))["word"] == words.to_pylist()


def test_string_views_may_be_in_any_order(write):
    words = pa.array([f"a word of some length, {i}" for i in range(5000)], pa.string_view())
    _, views, *buffers = words.buffers()
    backwards = pa.py_buffer(np.frombuffer(views, "V16")[: len(words)][::-1].tobytes())
    words = pa.Array.from_buffers(words.type, len(words), [None, backwards, *buffers])
    path = write("a.arrow", arrow({"word": words}, compression="zstd"))
    assert read_columns(fb.read_arrow(path))["word"] == words.to_pylist()


def test_a_string_that_is_not_utf8_spoils_only_its_record(write):
    content = arrow({"word": ["one", "t?o", "three"]}).replace(b"t?o", b"t\xffo")
    rows = fb.read_arrow(write("a.arrow", content))
    assert read_columns(rows.skip_errors())["word"] == ["one", "three"]


def test_only_the_buffers_of_the_fields_in_use_are_read(write):
    images = [{"bytes": bytes(5000), "path": f"p{i}"} for i in range(4)]
    content = arrow({"image": images, "n": range(4)}, compression="zstd")
    # The frame that follows this length holds the images' bytes.
    start = (20_000).to_bytes(8, "little")
    rows = fb.read_arrow(write("a.arrow", content.replace(start + b"\x28", start + b"\x00")))
    assert read_columns(rows.select("image.path", "n"))["image.path"] == ["p0", "p1", "p2", "p3"]
    with pytest.raises(fb.DataError, match=r"a\.arrow, record 0.*damaged"):
        read_columns(rows)


HUGE_BATCH = """
import sys, numpy, forebay as fb
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
before, total = peak(), 0
for batch in fb.Loader(fb.read_arrow(sys.argv[1]).batch(64), memory="32MiB", threads=2):
    assert [int(text[:8]) for text in batch["text"]] == batch["id"].tolist()
    total += len(batch["id"])
print(total, peak() - before)
"""


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_one_huge_record_batch_is_read_in_bounded_memory(compression, write):
    count, size = 25_000, 8192
    columns = {"id": range(count), "text": [f"{i:08}" * (size // 8) for i in range(count)]}
    path = write("a.arrow", arrow(columns, compression=compression))
    records, growth = map(
        int, subprocess.check_output([sys.executable, "-c", HUGE_BATCH, path]).split()
    )
    path.unlink()
    assert records == count
    assert growth < count * size // 2


def test_arrow_mistakes_name_their_remedy(write):
    stream = arrow({"n": [1]}, pa.ipc.new_stream)
    for content, message in [
        (gzip.compress(stream), "compressed as a whole; unpack it"),
        (stream * 2, "save one stream to a file"),
        (b"FEA1" + bytes(20), "Feather version 1"),
        (b"", "not an Arrow file"),
    ]:
        with pytest.raises(fb.DataError, match=message):
            read_columns(fb.read_arrow(write("a.arrow", content)))


# Nested columns as JSON text

CALL = {"function": {"name": "add", "arguments": {"terms": [[1], [2, 3]], "exact": True}}}
CHATS = [
    [{"role": "user", "content": 'a "é"\n'}, {"role": "assistant", "tool_calls": [CALL]}],
    [],
    None,
]
TABLES = [(fb.read_parquet, parquet), (fb.read_arrow, arrow)]


def parsed(texts):
    return [text and json.loads(text) for text in texts]


@pytest.mark.parametrize(("read", "encode"), TABLES)
def test_a_nested_column_is_read_as_json(read, encode, write, make_loader):
    documents = pa.array(['{"a": [1]}', "2"], pa.json_())
    columns = {
        "messages": CHATS,
        "scores": pa.array([{1: 0.5, 2: None}, {}, None], pa.map_(pa.int8(), pa.float32())),
        "tools": pa.ListArray.from_arrays([0, 2, 2, 2], documents),
        "meta": [{"id": 1, "tags": [["a"]]}, None, {"id": 3, "tags": None}],
    }
    path = write("a", encode(columns))
    wanted = {"messages": "json", "scores": "str", "tools": "json", "meta.tags": "str"}
    (batch,) = make_loader(read(path, wanted).batch(3))
    assert {name: parsed(texts) for name, texts in batch.items()} == {
        "messages": CHATS,
        "scores": [{"1": 0.5, "2": None}, {}, None],
        "tools": [[{"a": [1]}, 2], [], []],
        "meta.tags": [[["a"]], None, None],
    }


@pytest.mark.parametrize(("read", "encode"), TABLES)
def test_str_applies_to_members_that_are_all_strings(read, encode, write):
    path = write("a", encode({"m": [[{"role": "user", "raw": b"x"}], [{"raw": b"\xff"}]]}))
    assert read_columns(read(path, {"m": "str"}).take(1)) == {
        "m.role": [["user"]],
        "m.raw": [["x"]],
    }
    whole = read(path, {"m": "json"})
    assert parsed(read_columns(whole.skip_errors())["m"]) == [[{"role": "user", "raw": "x"}]]
    with pytest.raises(fb.DataError, match=r"record 1.*not UTF-8"):
        read_columns(whole)


def test_json_fields_reach_the_workers_that_scan(write, service):
    path = write("a.parquet", parquet({"messages": CHATS, "n": [1, 2, 3]}))
    source = f'kind = "read_parquet", paths = "{path}", json_fields = ["messages", "n", "tools"]'
    rows = fb.load(write("pipeline.toml", f"source = {{ {source} }}".encode()))
    columns = read_columns(rows, service=service)
    assert (parsed(columns.pop("messages")), columns) == (CHATS, {"n": [1, 2, 3]})


# Tokens


def write_pair(prefix, documents, dtype="uint16"):
    for extension, content in megatron(documents, dtype).items():
        prefix.with_name(f"{prefix.name}.{extension}").write_bytes(content)
    return prefix


def tokens(paths, **arguments):
    return read_columns(fb.read_tokens(paths, **arguments))["tokens"]


def test_the_writer_of_these_tests_agrees_with_megatron():
    documents = [[[1, 2, 3]], [[4], [5, 65535, 7]], [], [[8, 9]]]
    for extension, content in megatron(documents).items():
        assert (ROOT / f"crates/formats/fixtures/megatron.{extension}").read_bytes() == content


def test_a_pair_has_many_names(tmp_path):
    write_pair(tmp_path / "a.v1", [[[1], [2]], [[3]]])
    for names in ["", "*", "*.bin", "*.idx", "a.v1", "a.v1.bin", "a.v1.idx", "a.v1.bin a.v1.idx"]:
        assert tokens([tmp_path / name for name in names.split(" ")]) == [[1, 2], [3]], names
    with pytest.raises(fb.PipelineError, match=r'no files match ".*/b"'):
        tokens(tmp_path / "b")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "int64", "float32"])
def test_documents_and_rows_hold_every_token(dtype, tmp_path):
    rng = np.random.default_rng(0)
    documents = [rng.integers(256, size=rng.integers(300)).tolist() for _ in range(200)]
    prefix = write_pair(tmp_path / "a", [[ids[:5], ids[5:]] for ids in documents], dtype)
    assert tokens(prefix) == documents
    joined = np.concatenate(documents)
    assert (
        tokens(prefix, length=600) == joined[: len(joined) // 600 * 600].reshape(-1, 600).tolist()
    )


def test_a_view_of_documents_is_measured_on_workers(tmp_path, service):
    documents = [[number] * (number % 4) for number in range(100)]
    for half in range(2):
        write_pair(tmp_path / str(half), [[ids] for ids in documents[50 * half :][:50]])
    rows = fb.read_tokens(tmp_path).filter("length(tokens) > 1").shuffle()
    assert sorted(read_columns(rows, service=service)["tokens"]) == [d for d in documents if d[1:]]


def test_a_new_idx_file_alone_is_noticed(tmp_path):
    prefix = write_pair(tmp_path / "a", [[[1]], [[2, 3]]])
    assert tokens(prefix) == [[1], [2, 3]]
    (tmp_path / "a.idx").write_bytes(megatron([[[1, 2]], [[3]]])["idx"])
    os.utime(tmp_path / "a.idx", (1, 1))
    assert tokens(prefix) == [[1, 2], [3]]


def test_flat_files_give_whole_rows(write, tmp_path, caplog):
    ids = np.arange(70_000, 70_011, dtype="<u4")
    write("a.npy", ids.tobytes())
    assert tokens(tmp_path, dtype=np.uint32, length=4) == ids[:8].reshape(2, 4).tolist()
    assert "left out" not in caplog.text
    write("b.npy", saved(np.save, ids.astype("int64")))
    write("c.bin", np.array([20240801, 7, 11] + [0] * 253, "<i4").tobytes() + ids.tobytes())
    (batch,) = fb.Loader(fb.read_tokens(tmp_path, dtype="uint32", length=4).batch(9))
    assert batch["tokens"].dtype == np.int32
    assert batch["tokens"].tolist() == ids[:8].reshape(2, 4).tolist() * 3
    assert "9 tokens at the ends of the files" in caplog.text


def test_token_mistakes_name_their_remedy(write, tmp_path):
    path = write("a.bin", np.array([1, 2, 2**31], "<u4").tobytes())
    for arguments, message in [
        ({"length": 1}, r'a\.bin.*no header.*dtype="uint16"'),
        ({"dtype": "uint32"}, r"a\.bin.*length=1024"),
        ({"dtype": "uint32", "length": 1}, r"a\.bin, record 2.*2147483648.*int32"),
        ({"dtype": "int64", "length": 1}, "no whole number of int64 tokens; check dtype"),
        ({"dtype": "float32", "length": 1}, "must be an integer type"),
        ({"dtype": "uint32", "length": 0}, "length"),
    ]:
        with pytest.raises(fb.ForebayError, match=message):
            tokens(path, **arguments)
    write("a.idx", b"some other kind of index")
    with pytest.raises(fb.DataError, match=r"a\.idx.*not Megatron's index"):
        tokens(tmp_path, dtype="uint32", length=1)
