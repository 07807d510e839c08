"""CSV and JSON Lines as people save them, and the stages that tidy a table's fields."""

import csv
import gzip
import io
import json
import re

import numpy as np
import pyarrow.csv
import pytest

import forebay as fb
from support.sources import COMPRESSORS, comparable, read_columns, shared

TABLE = {
    "id": [1, 2, 3, 4],
    "name": ["Zoë", 'say "hi", ok', "two\nlines", "a;b|c"],
    "score": [0.5, None, -1e-3, 12.0],
    "passed": [True, False, True, False],
}
ROWS = [dict(zip(TABLE, row, strict=True)) for row in zip(*TABLE.values(), strict=True)]


@pytest.fixture
def table(tmp_path):
    """A pipeline over one shard for each of `contents`."""

    def table(read, *contents, **arguments):
        paths = [tmp_path / f"table-{shard}" for shard in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(paths, **arguments)

    return table


def as_csv(delimiter=",", lineterminator="\n", **options):
    out = io.StringIO(newline="")
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\r\n", **options)
    writer.writerows([TABLE, *(row.values() for row in ROWS)])
    return out.getvalue().replace("\r\n", lineterminator)


def as_jsonl(end="\n", **options):
    return "".join(json.dumps(row, **options) + end for row in ROWS)


def common_variants(write):
    """What editors, shells and compressors do to any text. `write` takes the line end."""
    clean = write("\n")
    return {
        "clean": clean,
        "crlf": write("\r\n"),
        "cr": write("\r"),
        "doubled cr": write("\r\r\n"),
        "no last line end": clean[:-1],
        "blank lines": "\n" + write("\n \t\n\n"),
        "bom": clean.encode("utf-8-sig"),
        "utf-16": write("\r\n").encode("utf-16"),
        "utf-16 big-endian": ("\ufeff" + clean).encode("utf-16-be"),
        "utf-16 with no bom": clean.encode("utf-16-le"),
        "utf-16 in gzip": gzip.compress(clean.encode("utf-16")),
        "dos end mark": write("\r\n") + "\x1a",
    } | {how: compress(clean.encode()) for how, compress in COMPRESSORS.items()}


CSV = common_variants(lambda end: as_csv(lineterminator=end)) | {
    "semicolons": as_csv(";"),
    "decimal commas": as_csv(";").replace(".", ","),
    "tabs": as_csv("\t"),
    "excel unicode text": as_csv("\t", "\r\n").encode("utf-16"),
    "pipes": as_csv("|"),
    "sep line": "sep=;\r\n" + as_csv(";"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "bom before a quote": as_csv(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "spaces after commas": as_csv("^").replace("^", ", "),
    "rows of bare separators": as_csv(lineterminator="\n,,,\n"),
    "trailing separators": as_csv(lineterminator=",,\n"),
    "title": "Results for March\n\n" + as_csv(),
    "padded title": "Results,,,\n,,,\n" + as_csv(),
    "title with a comma": "Results, March 2024\n" + as_csv(";"),
    "comments": "# exported by a tool\n# on 1 March, 2024\n" + as_csv(),
    "many comments": "# a, note, with, commas\n" * 300 + as_csv(),
    "title as wide as the table": "Results,March,all,final\n\n" + as_csv(),
    "group names": "who,,result,\n" + as_csv(),
    "backslashes before quotes": as_csv().replace('""hi""', '\\"hi\\"'),
    "capital booleans": as_csv().replace("True", "TRUE").replace("False", "FALSE"),
}
for spelling in ["NA", "N/A", "#N/A", "NULL", "null", "NaN", "nan", "None", "\\N", "?", "-"]:
    CSV[f"missing as {spelling}"] = as_csv().replace(",,", f",{spelling},")

JSONL = common_variants(as_jsonl) | {
    "unescaped": as_jsonl(ensure_ascii=False),
    "compact": as_jsonl(separators=(",", ":")),
    "absent key": as_jsonl().replace('"score": null, ', ""),
    "nan": as_jsonl().replace("null", "NaN"),
    "whole float": as_jsonl().replace("12.0", "12"),
    "keys reordered": "\n".join(json.dumps(row, sort_keys=row["id"] > 1) for row in ROWS),
    "array of lines": "[\n" + as_jsonl(",\n")[:-2] + "\n]\n",
    "joined files with boms": "\ufeff" + as_jsonl("\n\ufeff"),
}


@pytest.mark.parametrize("variant", CSV)
def test_untidy_csv_reads_like_the_clean_file(variant, table):
    assert repr(comparable(read_columns(table(fb.read_csv, CSV[variant])))) == repr(TABLE)


@pytest.mark.parametrize("variant", JSONL)
def test_untidy_json_lines_read_like_the_clean_file(variant, table):
    assert repr(comparable(read_columns(table(fb.read_jsonl, JSONL[variant])))) == repr(TABLE)


REFUSED = {
    "latin-1": (fb.read_csv, as_csv().encode("cp1252"), "record 0: .*UTF-8"),
    "utf-32": (fb.read_csv, as_csv().encode("utf-32"), "UTF-8"),
    "no header": (fb.read_csv, "1,0.5,a\n2,0.7,b\n", "header=False"),
    "open quote": (fb.read_csv, 'a,b\n1,"x\n2,y\n', "record 0: a quote is not closed"),
    "short row": (fb.read_csv, "a,b,c\n1,2,3\n4,5\n6,7,8\n", "record 1: .*2 cells"),
    "long row": (fb.read_csv, "a,b\n1,2\n3,4,5\n6,7\n", "record 1: .*3 cells"),
    "footnote": (fb.read_csv, as_csv() + "Source: a survey\n", "record 4: .*Source: a survey"),
    "json as csv": (fb.read_csv, as_jsonl(), "read_jsonl"),
    "bzip2": (fb.read_csv, b"BZh91AY&SY" + bytes(range(128, 256)), "damaged"),
    "xz": (fb.read_jsonl, b"\xfd7zXZ\0" + bytes(range(128, 256)), "damaged"),
    "lz4": (fb.read_jsonl, b"\x04\x22\x4d\x18" + bytes(range(128, 256)), "lz4 is not supported"),
    "zip": (fb.read_csv, b"PK\3\4\x14\0" + bytes(range(128, 256)), "zip"),
    "git lfs": (fb.read_csv, "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "lfs"),
    "array of lists": (fb.read_jsonl, json.dumps([[1, 2], [3, 4]]), "a record is an object"),
    "python's repr": (fb.read_jsonl, "\n".join(map(repr, ROWS)), "not valid JSON"),
    "cut line": (fb.read_jsonl, as_jsonl()[:-9], "record 3: .*not valid JSON"),
    "nesting": (fb.read_jsonl, '{"a": 1}\n{"a": ' + "[" * 10**5, "record 1: .*recursion"),
    "keys": (fb.read_jsonl, json.dumps(dict.fromkeys(range(5000), 1)), "4096 distinct keys"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_be_read_names_the_cause(kind, table):
    read, content, words = REFUSED[kind]
    with pytest.raises(fb.DataError, match=f"table-0.*{words}"):
        read_columns(table(read, content))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("read", [fb.read_csv, fb.read_jsonl])
def test_half_a_surrogate_pair_is_one_bad_record(read, encoding, table):
    words = [f"é😀{number}" for number in range(20_000)]
    words[7], words[15_000] = "x\ud83d", "\ude00x"
    head, line = ("word\n", "%s\n") if read is fb.read_csv else ("", '{"word": "%s"}\n')
    text = head + "".join(line % word for word in words)
    rows = table(read, text.encode(encoding, "surrogatepass"))
    with pytest.raises(fb.DataError, match="record 7"):
        read_columns(rows)
    assert read_columns(rows.skip_errors())["word"] == words[:7] + words[8:15_000] + words[15_001:]


@pytest.mark.parametrize("lost_bytes", [1, 3, 4, 5])
def test_utf16_that_is_cut_within_a_character_is_cut_short(lost_bytes, table):
    rows = table(fb.read_csv, "word\nfirst\nx😀\n".encode("utf-16")[:-lost_bytes])
    with pytest.raises(fb.DataError, match=r"record 1: .*cut short"):
        read_columns(rows)
    assert read_columns(rows.skip_errors(truncated=True)) == {"word": ["first"]}


def test_csv_guesses_can_be_overruled(table):
    rows = table(fb.read_csv, '1:"a\n2:b\n', separator=":", header=False, quotes=False)
    assert read_columns(rows) == {"column_1": [1, 2], "column_2": ['"a', "b"]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,m;y\n1,5;2\n2,5;3\n", {"x,m": [1.5, 2.5], "y": [2, 3]}),
        ("a, b\tc\nx, y\tz\nu, v\tw\n", {"a, b": ["x, y", "u, v"], "c": ["z", "w"]}),
        ("n;x\n1.200;0,5\n950;1,25\n", {"n": ["1.200", "950"], "x": [0.5, 1.25]}),
        ("x,\ty\n1,\t2\n3,\t4\n", {"x": [1, 3], "y": [2, 4]}),
        ("#a,b\nx,y\nz,\n", {"#a": ["x", "z"], "b": ["y", None]}),
        ("a,b\n\nx,y\nz,\n", {"a": ["x", "z"], "b": ["y", None]}),
        ("a,b\r\nx,y\nz,1\n", {"a": ["x", "z"], "b": ["y", "1"]}),
        ("a,\n1,2\n3,4\n", {"a": [1, 3], "column_2": [2, 4]}),
        ('a\nx\n""\n\ny\n', {"a": ["x", None, "y"]}),
        ('a,b\n"C:\\",1\n"D:\\x",2\n', {"a": ["C:\\", "D:\\x"], "b": [1, 2]}),
    ],
)
def test_csv_that_could_be_read_two_ways(content, expected, table):
    assert read_columns(table(fb.read_csv, content)) == expected


@pytest.mark.parametrize(
    ("read", "content", "words"),
    [
        (fb.read_csv, f"n,k\n{2**53 + 1},0\n0.5,0\n", "rounds integers"),
        (fb.read_jsonl, f'{{"n": {2**53 + 1}}}\n{{"n": 0.5}}\n', "rounds integers"),
        (fb.read_jsonl, '{"n": [1]}\n{"n": 2}\n', "lists, objects or single values"),
        (fb.read_jsonl, '{"n": [1]}\n{"n": ["a"]}\n', "in its lists"),
    ],
)
def test_a_type_that_changes_values_is_announced(read, content, words, table, caplog):
    assert len(read_columns(table(read, content))["n"]) == 2
    assert words in caplog.text


def test_some_columns_may_be_typed_and_others_inferred(table):
    rows = table(fb.read_csv, "a,b,c\n1,2,3\n", columns={"c": "str", "a": None})
    assert read_columns(rows) == {"c": ["3"], "a": [1]}


def test_csv_text_stays_text(table):
    rows = 'zip,id,country,amount\n01234,123456789012345678901,NA,"1,200"\n99999,1,DE,7\n'
    assert read_columns(table(fb.read_csv, rows)) == {
        "zip": ["01234", "99999"],
        "id": ["123456789012345678901", "1"],
        "country": [None, "DE"],
        "amount": ["1,200", "7"],
    }
    rows = table(fb.read_csv, rows, columns={"country": "str", "zip": np.int32})
    assert read_columns(rows) == {"country": ["NA", "DE"], "zip": [1234, 99999]}


@pytest.mark.parametrize("same_shard", [True, False])
@pytest.mark.parametrize(
    ("read", "header", "row"),
    [(fb.read_csv, "n,k\n", "%s,0\n"), (fb.read_jsonl, "", '{"n": %s, "k": 0}\n')],
)
def test_a_late_row_never_contradicts_the_type(read, header, row, same_shard, table, caplog):
    def ending_in(value, **arguments):
        start, last = header + row % 7 * 50_000, row % value
        return table(read, *([start + last] if same_shard else [start, header + last]), **arguments)

    assert repr(read_columns(ending_in(0.5))["n"][-2:]) == "[7.0, 0.5]"
    assert read_columns(ending_in('"seven"'))["n"][-2:] == ["7", "seven"]
    assert re.search(r'"n".* is read as text', caplog.text)
    for value in (0.5, '"seven"', 300):
        with pytest.raises(fb.DataError, match='field "n" holds') as caught:
            read_columns(ending_in(value, columns={"n": "uint8"}))
        assert caught.value.record == (50_000 if same_shard else 0)


def test_joined_csv_files_do_not_turn_a_header_into_data(table):
    joined = comparable(read_columns(table(fb.read_csv, as_csv() + "\ufeff" + as_csv())))
    assert joined == {name: values * 2 for name, values in TABLE.items()}


def test_shards_may_order_their_columns_differently(table):
    rows = table(fb.read_csv, "a,b\n1,x\n", "", "b;a\n", "b\ta\ny\t2\n")
    assert read_columns(rows) == {"a": [1, 2], "b": ["x", "y"]}


def test_quoted_json_numbers_are_text_unless_a_dtype_is_given(table):
    lines = '{"n": "007"}\n{"n": 8}\n{"n": ""}\n'
    assert read_columns(table(fb.read_jsonl, lines)) == {"n": ["007", "8", ""]}
    rows = table(fb.read_jsonl, lines, columns={"n": "int64"})
    assert read_columns(rows.fill_null({"n": -1})) == {"n": [7, 8, -1]}


def test_nested_json(table):
    rows = [
        {"meta": {"id": 2**63 - 1, "tags": ["a"]}, "boxes": [[1, 2.5]], "turns": [{"by": "me"}]},
        {"meta": {"id": 0}, "boxes": [], "text": "a\u2028b\U0001f600"},
    ]
    found = read_columns(table(fb.read_jsonl, "\n".join(map(json.dumps, rows))))
    assert found == {
        "meta.id": [2**63 - 1, 0],
        "meta.tags": [["a"], []],
        "boxes": [[[1, 2.5]], []],
        "turns": ['[{"by": "me"}]', None],
        "text": [None, rows[1]["text"]],
    }


@pytest.mark.parametrize(
    ("read", "content"),
    [(fb.read_csv, "a,b\n0,0\n1\n2,2\n"), (fb.read_jsonl, '{"a": 0}\n{"a": 1\n{"a": 2}\n')],
)
def test_a_bad_row_costs_one_record(read, content, table, make_loader):
    loader = make_loader(table(read, content).skip_errors().batch(3))
    assert [batch["a"].tolist() for batch in loader] == [[0, 2]]
    assert [error.record for error in loader.errors] == [1]


def test_csv_samples():
    for path in shared("csv/*"):
        dialect = pyarrow.csv.ParseOptions(delimiter=";" if "wine" in path.name else ",")
        nulls = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
        expected = pyarrow.csv.read_csv(path, parse_options=dialect, convert_options=nulls)
        rows = fb.read_csv(path)
        for column in expected.schema:
            if column.type == "int64" and expected[column.name].null_count:
                rows = rows.cast(column.name, "float64")
        assert comparable(read_columns(rows)) == expected.to_pydict(), path


def test_json_lines_samples():
    def flat(value, name=""):
        if not isinstance(value, dict):
            return {name[1:]: value}
        return {k: v for key in value for k, v in flat(value[key], f"{name}.{key}").items()}

    for path in shared("jsonl/*"):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
            expected = [flat(json.loads(line)) for line in lines]
        found = read_columns(fb.read_jsonl(path))
        assert set(found) == {name for row in expected for name in row}, path
        for name, values in found.items():
            for value, row in zip(values, expected, strict=True):
                is_json = isinstance(value, str) and not isinstance(row[name], str)
                assert (json.loads(value) if is_json else value) == row[name], (path, name)


# Fields


def test_a_table_becomes_features_and_a_label(table, make_loader):
    rows = table(fb.read_csv, "age,height,kind,sick\n30,1.5,a,true\n,NA,,\n")
    with pytest.raises(fb.DataError, match=r'record 1: .*"age".*fill_null'):
        list(make_loader(rows.batch(2)))
    rows = rows.fill_null({"age": -1, "height": 0, "kind": "?", "sick": False})
    rows = rows.stack(["age", "height"], "x").cast("x", "float32").rename({"sick": "y"})
    (batch,) = make_loader(rows.batch(2))
    assert batch["x"].dtype == np.float32
    assert batch["x"].tolist() == [[30, 1.5], [-1, 0]]
    assert (batch["y"].tolist(), batch["kind"], len(batch)) == ([True, False], ["a", "?"], 3)


def test_lists_are_ragged_unless_padded(table, make_loader):
    lists = [[1, 2, 3], [], [4], None, [5, 6]]
    rows = table(fb.read_jsonl, "\n".join(json.dumps({"tokens": row}) for row in lists))
    (batch,) = make_loader(rows.batch(5))
    assert batch["tokens"].values.tolist() == [1, 2, 3, 4, 5, 6]
    assert batch["tokens"].offsets.tolist() == [0, 3, 3, 4, 4, 6]
    padded = [batch["tokens"].tolist() for batch in make_loader(rows.batch(3, pad={"tokens": -1}))]
    assert padded == [[[1, 2, 3], [-1, -1, -1], [4, -1, -1]], [[-1, -1], [5, 6]]]
