"""CSV, JSON and text as Python writes them, and files that are something else than they seem."""

import csv
import gzip
import io
import json
import math

import numpy as np
import pytest

import forebay as fb
from support.commands import suggested
from support.data import framed
from support.sources import arrow, comparable, parquet, read_columns, saved, tar


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


# Encodings


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "café £5 “x”"), ("latin-1", "größe"), ("shift_jis", "表ソ"), ("euc_kr", "한글")],
)
def test_a_named_encoding_is_read(write, make_loader, encoding, word):
    words = [f"{word}{number}" for number in range(50)]
    lines = [json.dumps({word: own}, ensure_ascii=False) for own in words]
    for read, name, text in [
        (fb.read_csv, word, as_csv([[word, "n"], *([own, 1] for own in words)])),
        (fb.read_jsonl, word, "\n".join(lines)),
        (fb.read_text, "text", "\r\n".join(words)),
    ]:
        plain = text.encode(encoding)
        # A byte-order mark says more about its own file than the argument does.
        files = [plain, gzip.compress(plain), text.encode("utf-8-sig")]
        paths = [write(content, str(number)) for number, content in enumerate(files)]
        with make_loader(read(paths, encoding=encoding).batch(150)) as loader:
            assert [batch[name] for batch in loader] == [words * 3]


def test_an_encoding_is_never_guessed(write):
    path = write("n,word\n1,café\n2,tea\n".encode("cp1252"))
    with pytest.raises(fb.DataError, match=r'record 0: .*encoding="cp1252"'):
        read_columns(fb.read_csv(path))
    assert read_columns(fb.read_csv(path, encoding="shift_jis").skip_errors())["word"] == ["tea"]
    with pytest.raises(fb.PipelineError, match='read_csv: unknown encoding "klingon"'):
        len(fb.read_csv(path, encoding="klingon"))


# CSV


def test_a_header_may_end_in_unnamed_columns(write):
    first = write("a,b,,\n1,x,,\n2,y,7,\n3,z\n4,w,,\n", "0.csv")
    second = write("a,b,,\n5,v,,\n", "1.csv")
    assert read_columns(fb.read_csv(second)) == {"a": [5], "b": ["v"]}
    rows = read_columns(fb.read_csv([second, first]))
    assert rows == {
        "a": [5, 1, 2, 3, 4],
        "b": [*"vxyzw"],
        "column_3": [None, None, "7", None, None],
    }
    full = read_columns(fb.read_csv(write("a,b,,\n1,2,3,4\n5,6,7,8\n")))
    assert full == {"a": [1, 5], "b": [2, 6], "column_3": [3, 7], "column_4": [4, 8]}


def test_quotes_that_join_rows_give_a_warning(write, caplog):
    quoted = as_csv([["text", "n"], ["two\nlines", 0], ['a "b"', 1]], delimiter="\t")
    assert read_columns(fb.read_csv(write(quoted, "quoted")))["n"] == [0, 1]
    raw = write('text\tn\nfine\t0\n"It began\t1\r\nwent on\t2\nand ended."\t3\n')
    assert read_columns(fb.read_csv(raw, quotes=False))["n"] == [0, 1, 2, 3]
    assert "quotes=False" not in caplog.text
    assert read_columns(fb.read_csv(raw))["n"] == [0, 3]
    assert "in record 1, quotes join lines" in caplog.text


def test_a_word_that_is_read_as_missing_gives_a_warning(write, caplog):
    path = write(
        as_csv([["file", "word", "x"], ["01.jpg", "eins", 1.5], ["2_a.png", "null", "NA"]])
    )
    rows = read_columns(fb.read_csv(path, {"file": None, "word": "str", "x": None}))
    assert (rows["word"], caplog.text) == (["eins", "null"], "")
    assert read_columns(fb.read_csv(path))["word"] == ["eins", None]
    assert 'field "word" holds text, in which "null" is read as a missing value' in caplog.text


def test_file_names_are_no_numbers_with_units(write, caplog):
    read_columns(fb.read_csv(write("file,size\n000001.jpg,5 kg\n000002.png,7 kg\n")))
    assert ('"file"' in caplog.text, '"size"' in caplog.text) == (False, True)


# JSON

ROWS = [
    {"id": n, "text": f'é😀\u2028\0 "]}}, \\{n}', "x": x, "box": [[n, 1]], "meta": {"ok": n > 1}}
    for n, x in enumerate([0.5, math.inf, -math.inf, math.nan, 1e-320])
]
COLUMNS = {name: [row[name] for row in ROWS] for name in ("id", "text", "x", "box")}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2, ensure_ascii=False),
        json.dumps(ROWS, indent=0),
        json.dumps(ROWS, separators=(",", ":")),
        "".join(json.dumps(row, indent="\t") for row in ROWS),
        "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
        "[\n" + ",\n".join(map(json.dumps, ROWS)) + "]",
    ],
    ids=["array", "indented", "indent-0", "compact", "objects", "row-by-row", "closed-on-last-row"],
)
def test_whatever_json_dump_writes_is_read(write, caplog, text):
    expected = COLUMNS | {"meta.ok": [n > 1 for n in range(5)]}
    assert comparable(read_columns(fb.read_jsonl(write(text)))) == comparable(expected)
    assert caplog.text == ""


def test_a_large_array_is_shuffled_like_lines(write, make_loader):
    rows = [{"id": n, "text": "x" * (300_000 if n == 0 else n % 90)} for n in range(6000)]
    text = json.dumps(rows, indent=1)
    paths = [write(text), write(gzip.compress(text.encode(), 1), "packed")]
    with make_loader(fb.read_jsonl(paths).shuffle().batch(12_000)) as loader:
        [batch] = loader
    assert sorted(batch["id"]) == sorted([*range(6000)] * 2)
    assert batch["text"] == [rows[n]["text"] for n in batch["id"]]


def test_inspect_recognises_an_array_by_its_content(write):
    assert "meta.ok" in suggested(write(json.dumps(ROWS, indent=2))).schema


def test_half_a_surrogate_pair_is_replaced_with_a_warning(write, caplog):
    path = write("\n".join(json.dumps({"t": text, "n": 1}) for text in ["😀", "a\ud83d", "\ude00"]))
    assert read_columns(fb.read_jsonl(path)) == {"t": ["😀", "a\ufffd", "\ufffd"], "n": [1] * 3}
    assert "record 1 holds half a surrogate pair" in caplog.text


def test_json_that_holds_no_list_of_records_is_not_misread(write, caplog):
    assert len(fb.read_jsonl(write(json.dumps({"data": ROWS}, indent=2), "one")).head()) == 1
    assert "holds one object" in caplog.text
    with pytest.raises(fb.DataError, match="record 5: more follows the file's array"):
        len(fb.read_jsonl(write(f"{json.dumps(ROWS)}\n" * 2, "chats")))
    with pytest.raises(fb.DataError, match="record 2: the file is cut short"):
        len(fb.read_jsonl(write(json.dumps(ROWS).partition('"id": 2')[0], "cut")))


# Files of another kind

KINDS = {
    "Arrow": (fb.read_arrow, arrow({"n": [1]})),
    "Parquet": (fb.read_parquet, parquet({"n": [1]})),
    "NumPy": (fb.read_numpy, saved(np.save, np.arange(3))),
    "TFRecord": (fb.read_tfrecord, framed(b"a")),
    "tar": (fb.read_webdataset, tar([("a.txt", b"a")])),
    "Git LFS pointer": (None, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "HTML page": (fb.read_text, b"<!DOCTYPE html>\n<html><title>Sign in</title></html>\n"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_another_kind_is_named(write, kind):
    own, content = KINDS[kind]
    path = write(content)
    readers = [fb.read_csv, fb.read_jsonl, *(read for read, _ in KINDS.values() if read)]
    for read in readers:
        if read is own:
            assert len(read(path)) > 0
        else:
            with pytest.raises(fb.DataError, match=f"file: this is an? {kind}"):
                len(read(path))
