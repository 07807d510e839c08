"""Binary formats and files, value by value against the libraries that write them."""

import datetime
import decimal
import gzip
import io
import json
import os
import struct
import tarfile
import zipfile

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import data
from support.sources import (
    COMPRESSORS,
    SOURCES,
    comparable,
    parquet,
    read_columns,
    saved,
    shared,
    tar,
    text_of,
)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


# Parquet

FILLER = 77


def leaves(name, column):
    """The fields that a pyarrow column stands for, as (name, column) pairs."""
    kind = column.type
    if pa.types.is_struct(kind):
        for member, values in zip(kind, column.flatten(), strict=True):
            yield from leaves(f"{name}.{member.name}", values)
    elif pa.types.is_temporal(kind):
        yield name, column.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif pa.types.is_decimal(kind):
        yield name, pa.array([value and float(value) for value in column.to_pylist()], "float64")
    elif pa.types.is_list(kind) and pa.types.is_list(kind.value_type):
        rows = column.to_pylist()
        yield name, pa.array([json.dumps(row, separators=(",", ":")) for row in rows])
    else:
        yield name, column


def assert_reads_like_pyarrow(path):
    table, expected, fillers = pq.read_table(path), {}, {}
    for top in table.column_names:
        for name, column in leaves(top, table[top].combine_chunks()):
            is_list = hasattr(column.type, "value_type") and not pa.types.is_dictionary(column.type)
            item = column.type.value_type if is_list else column.type
            filler = True if item == pa.bool_() else FILLER if pa.types.is_integer(item) else None
            fillers |= {name: filler} if filler else {}

            def fill(values, filler=filler):
                return [filler if value is None else value for value in values]

            rows = column.to_pylist()
            expected[name] = [fill(row or []) for row in rows] if is_list else fill(rows)
    rows = fb.read_parquet(path)
    found = read_columns(rows.fill_null(fillers) if fillers else rows)
    assert list(found) == list(expected), path
    for name, values in expected.items():
        assert comparable(found[name]) == comparable(values), (path, name)


def every_type():
    moment = datetime.datetime(2024, 2, 29, 12, 30, 1)
    columns = {
        kind: pa.array([np.iinfo(kind).min, None, np.iinfo(kind).max], kind)
        for kind in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
    }
    columns |= {
        "half": pa.array(np.array([1.5, np.nan, -2], "float16")),
        "float": pa.array([0.1, None, -np.inf], "float32"),
        "flag": pa.array([False, None, True]),
        "text": pa.array(["é\n", None, ""]),
        "large": pa.array(["a", "b" * 40, None], pa.large_string()),
        "category": pa.array(["x", None, "x"]).dictionary_encode(),
        "binary": pa.array([b"\0\xff", None, b""]),
        "id": pa.array([b"abcd", b"efgh", None], pa.binary(4)),
        "price": pa.array([decimal.Decimal("-19.99"), None, 3], pa.decimal128(9, 2)),
        "wide": pa.array([decimal.Decimal("1234.5"), None, 3], pa.decimal128(30, 4)),
        "time": pa.array([moment, None, moment], pa.timestamp("us", "UTC")),
        "day": pa.array([moment.date(), None, datetime.date(1969, 1, 1)]),
        "span": pa.array([1, None, -5], pa.duration("ms")),
        "tokens": pa.array([[1, None, 3], None, []], pa.list_(pa.int32())),
        "words": pa.array([["a", None], [], None], pa.large_list(pa.string())),
        "point": pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.float32(), 2)),
        "image": pa.array([{"bytes": b"x", "path": None}, None, {"bytes": b"", "path": "p"}]),
    }
    return {name: pa.concat_arrays([column] * 20) for name, column in columns.items()}


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
@pytest.mark.parametrize("pages", ["1.0", "2.0"])
def test_parquet_types_and_codecs(codec, pages, write):
    options = {"compression": codec, "data_page_version": pages, "row_group_size": 25}
    assert_reads_like_pyarrow(write("a.parquet", parquet(every_type(), **options)))


def test_parquet_samples():
    for path in shared("parquet/*.parquet"):
        assert_reads_like_pyarrow(path)


def test_hugging_face_images_decode(write):
    images = [{"bytes": data.picture(i, (20, 10), "PNG"), "path": None} for i in range(3)]
    rows = fb.read_parquet(write("a.parquet", parquet({"image": images, "label": [0, 1, 2]})))
    rows = rows.decode_image("image.bytes").rename({"image.bytes": "pixels"})
    (batch,) = fb.Loader(rows.select("pixels", "label").batch(3))
    assert (list(batch), batch["pixels"].shape) == (["pixels", "label"], (3, 10, 20, 3))


def test_a_column_with_no_tensor_form_is_an_error_only_if_asked_for(write, caplog):
    tags = pa.array([[("a", b"x")]], pa.map_(pa.string(), pa.binary()))
    path = write("a.parquet", parquet({"n": [1], "tags": tags, "grid": [[[b"x"], []]]}))
    assert read_columns(fb.read_parquet(path)) == {"n": [1]}
    for name in ("tags.key", "grid"):
        assert f'"{name}' in caplog.text
        for rows in (fb.read_parquet(path, [name]), fb.read_parquet(path).select(name)):
            with pytest.raises(fb.PipelineError, match=f"{name}.*cannot be read"):
                read_columns(rows)


def test_a_damaged_page_costs_its_row_group(write, make_loader):
    options = {"row_group_size": 10, "write_page_checksum": True, "use_dictionary": False}
    content = bytearray(parquet({"id": range(30), "text": ["x"] * 30}, **options))
    chunk = pq.read_metadata(io.BytesIO(content)).row_group(1).column(0)
    content[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    rows = fb.read_parquet(write("a.parquet", content))
    with pytest.raises(fb.DataError, match=r"a\.parquet, record 10: .*damaged"):
        list(make_loader(rows.batch(7)))
    loader = make_loader(rows.skip_errors().batch(7))
    assert data.ids(loader) == [*range(10), *range(20, 30)]
    assert [error.record for error in loader.errors] == list(range(10, 20))
    assert read_columns(rows.select("text")) == {"text": ["x"] * 30}


def test_shards_that_differ_are_widened_or_refused(write):
    first = write("a.parquet", parquet({"n": pa.array([1], "int8"), "x": [2]}))
    second = write("b.parquet", parquet({"x": [0.5], "n": [2**40]}))
    assert read_columns(fb.read_parquet([first, second])) == {"n": [1, 2**40], "x": [2.0, 0.5]}
    with pytest.raises(fb.ForebayError, match=r'c\.parquet.*"n"'):
        read_columns(fb.read_parquet([first, write("c.parquet", parquet({"n": ["1"], "x": [1]}))]))


# NumPy


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "u1", "<i2", ">i4", ">u8", "<f2", ">f2", ">f4", "<f8"])
def test_arrays_of_any_layout(dtype, order, write):
    array = np.random.default_rng(0).integers(0, 99, (37, 3, 5)).astype(dtype, order=order)
    files = [write("a.npy", saved(np.save, array)), write("b.npz", saved(np.savez, data=array))]
    files.append(write("c.npz", saved(np.savez_compressed, data=array)))
    (batch,) = fb.Loader(fb.read_numpy(files).with_index().shuffle(9).batch(111))
    assert batch["data"].dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(batch["data"], array[batch["index"] % 37])


def test_arrays_of_text_and_times(write):
    arrays = {"u": np.array(["é", "abc"], ">U3"), "s": [b"a", b""], "t": np.array([1, 2], "M8[s]")}
    found = read_columns(fb.read_numpy(write("a.npz", saved(np.savez, **arrays))))
    assert found == {"u": ["é", "abc"], "s": [b"a", b""], "t": [1, 2]}


def test_numpy_samples():
    for path in shared("npy/*"):
        loaded = np.load(path)
        arrays = {"data": loaded} if path.suffix == ".npy" else dict(loaded)
        expected = {name: array.tolist() for name, array in arrays.items()}
        assert comparable(read_columns(fb.read_numpy(path))) == comparable(expected), path


ARRAYS = {"x": [[1, 2], [3, 4]], "é": [0.5, 1.5]}


class Pipe(io.BytesIO):
    """Cannot seek, so that a zip writer has to put each member's sizes after its data."""

    def seek(self, *_):
        raise OSError


def npz(method=zipfile.ZIP_STORED, out=io.BytesIO, comment=b"", others=()):
    with zipfile.ZipFile(file := out(), "w", method) as archive:
        archive.comment = comment
        for name in others:
            entry = zipfile.ZipInfo(name)
            entry.comment = comment
            archive.writestr(entry, b"not an array")
        for name, values in ARRAYS.items():
            archive.writestr(f"{name}.npy", saved(np.save, values))
    return file.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip64", [False, True])
def test_archives_of_any_zip_writer(method, zip64, write, monkeypatch):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    litter = ["notes.txt", "folder/", "__MACOSX/._x.npy", "n" * 65_535]
    plain = npz(method)
    assert (b"PK\6\6" in plain) == zip64
    for variant, content in {
        "plain": plain,
        "data descriptors": npz(method, out=Pipe),
        "long comments and other files": npz(method, comment=b"c" * 65_535, others=litter),
        "padded": plain + bytes(4096),
        "wrong count of entries": plain[:-12] + b"\7" + plain[-11:],
        "cut in its comment": npz(method, comment=b"a comment")[:-3],
    }.items():
        assert read_columns(fb.read_numpy(write(f"{variant}.npz", content))) == ARRAYS, variant


def test_archives_that_cannot_be_read_name_the_cause(write):
    whole = npz()
    entry = whole.index(b"PK\1\2")

    def patched(offset, value):
        return whole[: entry + offset] + value + whole[entry + offset + len(value) :]

    refused = [(whole[:length], "damaged or cut short") for length in (4, entry, -12)]
    refused += [
        (patched(0, b"XX"), "damaged or cut short"),
        (patched(8, b"\1"), "encrypted"),
        (patched(20, struct.pack("<2I", 2**31, 2**31)), "damaged or cut short"),
        (patched(28, b"\4"), "damaged or cut short"),
        (patched(42, struct.pack("<I", 2**31)), "damaged or cut short"),
        (npz(zipfile.ZIP_BZIP2), "oddly compressed"),
        (npz(comment=b"c" * 65_535, others=map(str, range(260))), "directory is over 16 MiB"),
    ]
    for number, (content, words) in enumerate(refused):
        with pytest.raises(fb.DataError, match=f"{number}.npz.*{words}"):
            read_columns(fb.read_numpy(write(f"{number}.npz", content)))


def test_pickles_are_never_read(write):
    objects = np.array([{"a": 1}, None])
    with pytest.raises(fb.ForebayError, match="pickle"):
        read_columns(fb.read_numpy(write("a.npy", saved(np.save, objects))))
    mixed = write("a.npz", saved(np.savez, x=[1, 2], meta=objects))
    assert read_columns(fb.read_numpy(mixed)) == {"x": [1, 2]}


def test_a_second_array_in_one_file_is_announced(write, caplog):
    np.save(out := io.BytesIO(), np.arange(3))
    (values,) = read_columns(fb.read_numpy(write("a.npy", out.getvalue() * 2))).values()
    assert values == [0, 1, 2]
    assert "after the first array" in caplog.text


def test_arrays_of_different_lengths_need_choosing(write):
    path = write("a.npz", saved(np.savez, x_train=[1, 2, 3], x_test=[4]))
    with pytest.raises(fb.ForebayError, match="columns"):
        read_columns(fb.read_numpy(path))
    assert read_columns(fb.read_numpy(path, columns=["x_test"])) == {"x_test": [4]}


# WebDataset


def samples_by_tarfile(path):
    samples = {}
    with tarfile.open(path) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            folder, slash, name = member.name.rpartition("/")
            stem, _, field = name.partition(".")
            value, kind = archive.extractfile(member).read(), field.removesuffix(".gz")
            value = value if kind == field else gzip.decompress(value)
            value = int(value) if kind == "cls" else value.decode() if kind == "txt" else value
            key = folder + slash + stem
            samples.setdefault(key, {"__key__": key})[field] = value
    names = {name for sample in samples.values() for name in sample}
    return {name: [sample.get(name) for sample in samples.values()] for name in names}


@pytest.mark.parametrize("dialect", ["USTAR", "GNU", "PAX"])
def test_archives_of_each_dialect(dialect, write):
    folder = "v1.2/" + "long-é" * 18
    members = [("v1.2", None), (folder, None)]
    for i in range(5):
        members += [(f"{folder}/{i}.cls", b"%d\n" % i), (f"{folder}/{i}.seg.png", b"\0" * 512 * i)]
        members += [(f"{folder}/{i}.txt.gz", gzip.compress(b"caption"))] * (i % 2)
    path = write("a.tar", tar(members, getattr(tarfile, f"{dialect}_FORMAT")))
    assert read_columns(fb.read_webdataset(path)) == samples_by_tarfile(path)


def test_webdataset_samples():
    for path in shared("webdataset/*"):
        assert read_columns(fb.read_webdataset(path)) == samples_by_tarfile(path), path


def test_a_sample_ends_with_its_shard(write, tmp_path):
    write("0.tar", tar([("k.json", b'{"a": 1}'), ("k.npy", saved(np.save, [1.5, 2]))]))
    write("1.tgz", gzip.compress(tar([("k.npy", saved(np.save, [3.0, 4])), ("._k.npy", b"x")])))
    assert read_columns(fb.read_webdataset(tmp_path)) == {
        "__key__": ["k", "k"],
        "json": ['{"a": 1}', None],
        "npy": [[1.5, 2], [3, 4]],
    }


def test_a_missing_label_points_to_fill_null(write):
    members = [("a.cls", b"3"), ("a.txt", b"x"), ("b.txt", b"y")]
    rows = fb.read_webdataset(write("a.tar", tar(members)))
    with pytest.raises(fb.DataError, match=r"record 1: .*fill_null"):
        read_columns(rows)
    assert read_columns(rows.fill_null({"cls": -1}))["cls"] == [3, -1]
    assert read_columns(rows.skip_errors())["txt"] == ["x"]


def test_arrays_of_different_shapes_name_the_record_and_the_remedy(write):
    arrays = [[1, 2], [3, 4], [5]]
    members = [(f"{i}.npy", saved(np.save, array)) for i, array in enumerate(arrays)]
    rows = fb.read_webdataset(write("a.tar", tar(members)))
    with pytest.raises(fb.ForebayError, match=r"a\.tar, record 2: .*pad"):
        read_columns(rows.skip_errors())
    (batch,) = fb.Loader(rows.batch(3, pad={"npy": 0}))
    assert batch["npy"].tolist() == [[1, 2], [3, 4], [5, 0]]


# Files and paths


def test_an_image_folder_passes_over_litter(write, tmp_path):
    images = ["Zebra/a.JPG", "ant [1]/50% *?.jpeg", "ant [1]/deep/#2.Png", "ünï/写真 1.webp"]
    litter = [".git/a.jpg", "Zebra/._a.JPG", "Zebra/Thumbs.db", "__MACOSX/a.jpg", "Zebra/a.txt"]
    for name in images + litter:
        write(name, name.encode())
    rows = fb.read_image_folder(tmp_path)
    assert fb.Loader(rows).classes == ["Zebra", "ant [1]", "ünï"]
    assert read_columns(rows) == {
        "image": [name.encode() for name in images],
        "path": [str(tmp_path / name) for name in images],
        "label": [0, 1, 1, 2],
    }
    assert list(read_columns(fb.read_image_folder(tmp_path / "ünï"))) == ["image", "path"]


def test_a_class_with_no_images_keeps_its_label(write, tmp_path, caplog):
    for name in ["ant/a.jpg", "bee/a.psd", "cat/a.jpg"]:
        write(name, b"")
    assert read_columns(fb.read_image_folder(tmp_path))["label"] == [0, 2]
    assert 'still count as classes (1, such as "bee")' in caplog.text
    assert 'passed over (1, such as "a.psd")' in caplog.text


def test_a_cache_is_no_class_and_nor_is_a_folder_that_has_gone(write, tmp_path, make_loader):
    for name in ["cat/a.jpg", "dog/a.jpg"]:
        write(name, b"")
    (tmp_path / "ant").mkdir()
    rows = fb.read_image_folder(tmp_path).cache(tmp_path / "cache").batch(2)
    first = make_loader(rows)
    assert data.ids(first, "label") == [1, 2]
    (tmp_path / "ant").rmdir()
    assert data.ids(make_loader(rows), "label") == [0, 1]


def test_shards_with_no_extension_are_found_and_others_are_announced(write, tmp_path, caplog):
    write("part-00000", b"a,b\n1,2\n")
    write("README.md", b"notes")
    assert (read_columns(fb.read_csv(tmp_path))["a"], caplog.text) == ([1], "")
    write("more.dat", b"a,b\n3,4\n")
    assert read_columns(fb.read_csv(tmp_path))["a"] == [1]
    assert "more.dat" in caplog.text


def test_indexes_and_caches_may_lie_among_the_data(write, tmp_path):
    data.write_numbered(tmp_path, [5])
    for _ in range(2):
        rows = data.numbered(tmp_path).cache(tmp_path / "kept").batch(5)
        assert data.ids(fb.Loader(rows, index=tmp_path)) == list(range(5))
    assert len(fb.Loader(fb.read_files(tmp_path))) == 1


def test_the_sample_image_folder(tmp_path):
    for path in shared("cifar10/image-folder.tar.gz"):
        with tarfile.open(path) as archive:
            wanted = [member for member in archive if member.name.startswith("test/")]
            archive.extractall(tmp_path, wanted, filter="data")
        found = read_columns(fb.read_image_folder(tmp_path / "test"))
        assert found["label"] == [label for label in range(10) for _ in range(100)]
        assert found["image"] == [file.read_bytes() for file in sorted(tmp_path.rglob("*.jpg"))]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["s-*"], ["s-08", "s-09", "s-10"]),
        (["s-{09..10}", "s-08"], ["s-09", "s-10", "s-08"]),
        (["**/s-?8"], ["deep/s-08", "s-08"]),
        (["[x]"], ["[x]"]),
        (["deep"], ["deep/empty", "deep/s-08"]),
    ],
)
def test_patterns(patterns, expected, write, tmp_path):
    for name in ["s-08", "s-09", "s-10", "[x]", "x", "deep/s-08", "deep/empty", "deep/.hidden"]:
        write(name, b"" if "empty" in name else b"data")
    found = read_columns(fb.read_files([tmp_path / pattern for pattern in patterns]))
    assert found["path"] == [str(tmp_path / name) for name in expected]


def test_one_missing_name_among_many_is_an_error(write, tmp_path):
    write("s-0", b"")
    for paths in (tmp_path / "s-{0..1}", [tmp_path / "s-0", tmp_path / "s-1*"]):
        with pytest.raises(fb.ForebayError, match="s-1"):
            read_columns(fb.read_files(paths))


# Bad data, in every format


@pytest.mark.parametrize("name", [name for name in SOURCES if "-" not in name])
def test_a_wrong_field_name_lists_the_right_ones(name, tmp_path):
    source = SOURCES[name]
    source.write(tmp_path, [2])
    with pytest.raises(fb.PipelineError, match=f"wrong.*{source.field}"):
        read_columns(source.read(tmp_path).select("wrong"))


@pytest.mark.parametrize("name", ["parquet", "arrow", "csv", "jsonl", "npz"])
def test_a_wrong_column_name_lists_the_right_ones(name, tmp_path):
    SOURCES[name].write(tmp_path, [2])
    for columns in (["Text"], {"Text": "str"}):
        with pytest.raises(fb.ForebayError, match=r"Text.*id.*text"):
            read_columns(SOURCES[name].read(tmp_path, columns=columns))


@pytest.mark.parametrize("reader", ["tfrecord", "webdataset", "parquet", "arrow", "jsonl", "npy"])
@pytest.mark.parametrize("content", ["tfrecord", "webdataset", "parquet", "csv-gzip", "npy"])
def test_a_file_of_another_format_is_named(reader, content, tmp_path):
    if reader != content:
        (path,) = SOURCES[content].write(tmp_path, [40])
        with pytest.raises(fb.DataError) as caught:
            read_columns(SOURCES[reader].read(path).skip_errors())
        assert caught.value.path == str(path)


CUTTABLE = ["tfrecord", "tfrecord-gzip", "tfrecord-zlib", "tfrecord-zstd", "webdataset"]
CUTTABLE += ["webdataset-gzip", "csv-gzip", "jsonl-zstd", "npy", "npy-gzip"]
CUTTABLE += ["text-zstd", "arrow", "arrow-stream"]


@pytest.mark.parametrize("name", CUTTABLE)
def test_a_cut_shard_keeps_its_start_only_on_request(name, tmp_path, caplog):
    source = SOURCES[name]
    cut, _ = source.write(tmp_path, [400, 5], size=2000)
    os.truncate(cut, cut.stat().st_size * 3 // 5 + 1)
    rows = source.read(tmp_path).shuffle(64)
    with pytest.raises(fb.DataError, match="truncated=True") as caught:
        read_columns(rows.skip_errors())
    assert caught.value.path == str(cut)
    loader = fb.Loader(rows.skip_errors(truncated=True).batch(1))
    texts = sorted(source.texts(loader))
    kept = len(texts) - 5
    assert 0 < kept < 260
    assert texts == [text_of(i, 2000) for i in [*range(kept), *range(400, 405)]]
    assert (len(loader), loader.errors) == (len(texts), [])
    assert f"{cut} is cut" in caplog.text


def test_broken_framing_keeps_the_start_only_on_request(write):
    archive = bytearray(tar([(f"{number}.txt", b"text") for number in range(6)]))
    archive[4 * 1024 + 10] ^= 1
    frames = bytearray(data.framed(b"text") * 6)
    frames[4 * 20] ^= 1
    shards = fb.read_webdataset(write("a.tar", archive)), fb.read_tfrecord(write("b", frames))
    # A sample is whole only once the next has begun.
    for rows, kept in zip(shards, [3, 4], strict=True):
        with pytest.raises(fb.DataError, match=r"record [34]"):
            read_columns(rows.skip_errors())
        assert len(list(fb.Loader(rows.skip_errors(truncated=True)))) == kept


@pytest.mark.parametrize("how", COMPRESSORS)
def test_a_flipped_bit_in_a_compressed_shard_is_never_misread(how, write):
    records = [np.random.default_rng(i).bytes(100) for i in range(50)]
    content = bytearray(COMPRESSORS[how](b"".join(map(data.framed, records))))
    content[len(content) // 3] ^= 1
    with pytest.raises(fb.DataError, match=r"a\.tfrecord"):
        read_columns(fb.read_tfrecord(write("a.tfrecord", content)))


def test_ranks_keep_equal_steps_when_one_skips(tmp_path, make_loader):
    (path,) = SOURCES["tfrecord"].write(tmp_path, [8])
    path.write_bytes(path.read_bytes().replace(b"<000005>", b"<000004>", 1))
    rows = SOURCES["tfrecord"].read(path).skip_errors().batch(1)
    ranks = [make_loader(rows, rank=rank, world_size=2) for rank in range(2)]
    shares = list(map(list, ranks))
    assert list(map(len, shares)) == [4, 4]
    assert sorted(data.ids(shares[0] + shares[1])) == [0, 1, 2, 3, 4, 6, 7]
    assert [(error.path, error.record) for r in ranks for error in r.errors] == [(str(path), 5)]


# Limits. The files are sparse: their zeros take no room.

OVER = (1 << 30) + 512


def long_record():
    length = struct.pack("<Q", OVER)
    crc = google_crc32c.value(length)
    return length + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tar_header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf()


def npy_header(*shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


def deep_parquet():
    value = 1
    for _ in range(70):
        value = {"a": value}
    return parquet({"a": [value]}, store_schema=False)


LIMITS = {
    "record": (fb.read_tfrecord, long_record(), OVER + 4, "1(.0)? GiB"),
    "file": (fb.read_files, b"", OVER, "1(.0)? GiB"),
    "sample": (fb.read_webdataset, tar_header("a.bin", OVER), OVER + 1024, "1(.0)? GiB"),
    "tar name": (fb.read_webdataset, tar_header("a", 2 << 20, b"L"), 3 << 20, "damaged"),
    "row": (fb.read_numpy, npy_header(1, OVER), OVER, "1(.0)? GiB"),
    "npy header": (fb.read_numpy, b"\x93NUMPY\2\0" + b"\xff" * 4, 1 << 20, "too long"),
    "nesting": (fb.read_parquet, deep_parquet(), 0, "64"),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_input_past_a_limit_is_refused(limit, write):
    read, start, zeros, words = LIMITS[limit]
    path = write("big", start)
    os.truncate(path, len(start) + zeros)
    with pytest.raises(fb.DataError, match=f"big.*{words}"):
        read_columns(read(path))


def test_braces_are_limited(tmp_path):
    with pytest.raises(fb.PipelineError, match=r"1,?000,?000"):
        read_columns(fb.read_files(tmp_path / "{0..99999}-{0..99999}"))
