"""bzip2 and xz shards as Python's own modules write them, and parts of large row groups."""

import bz2
import lzma
import os
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import data
from support.cluster import run
from support.sources import SOURCES, read_columns, text_of

COMPRESS = {
    "bz2": lambda plain: bz2.compress(plain, 1),
    "xz": lambda plain: lzma.compress(plain, preset=0),
}


def compress_in_place(path, how):
    packed = path.with_name(f"{path.name}.{how}")
    packed.write_bytes(COMPRESS[how](path.read_bytes()))
    path.unlink()
    return packed


@pytest.mark.parametrize("how", COMPRESS)
@pytest.mark.parametrize("name", ["tfrecord", "webdataset", "csv", "jsonl", "npy"])
def test_a_folder_of_compressed_shards_reads_as_the_plain_one(name, how, tmp_path):
    paths = SOURCES[name].write(tmp_path, [30, 7])
    expected = read_columns(SOURCES[name].read(tmp_path))
    for path in paths:
        compress_in_place(path, how)
    assert read_columns(SOURCES[name].read(tmp_path)) == expected


@pytest.mark.parametrize("how", COMPRESS)
def test_joined_streams_are_one_shard_whatever_its_name(how, tmp_path):
    text = "".join(f'{{"n": {n}}}\n' for n in range(100)).encode()
    # Parallel compressors cut anywhere, and a stream may be empty or padded.
    streams = [COMPRESS[how](part) for part in (b"", text[:333], b"", text[333:])]
    (tmp_path / "shard").write_bytes(b"".join(streams) + bytes(8))
    assert read_columns(fb.read_jsonl(tmp_path / "shard")) == {"n": list(range(100))}


@pytest.mark.parametrize("how", COMPRESS)
def test_a_cut_shard_keeps_its_start_only_on_request(how, tmp_path):
    source = SOURCES["jsonl"]
    (path,) = source.write(tmp_path, [400], size=2000)
    cut = compress_in_place(path, how)
    os.truncate(cut, cut.stat().st_size * 3 // 5)
    with pytest.raises(fb.DataError, match="truncated=True") as caught:
        read_columns(source.read(cut).skip_errors())
    assert caught.value.path == str(cut)
    decompressor = bz2.BZ2Decompressor() if how == "bz2" else lzma.LZMADecompressor()
    kept = decompressor.decompress(cut.read_bytes()).count(b"\n")
    loader = fb.Loader(source.read(cut).skip_errors(truncated=True).batch(50))
    assert kept > 0
    assert list(source.texts(loader)) == [text_of(i, 2000) for i in range(kept)]


@pytest.mark.parametrize("how", COMPRESS)
def test_a_flipped_bit_is_never_misread(how, tmp_path):
    records = [np.random.default_rng(i).bytes(100) for i in range(50)]
    content = bytearray(COMPRESS[how](b"".join(map(data.framed, records))))
    content[len(content) // 3] ^= 1
    (tmp_path / "a.tfrecord").write_bytes(content)
    with pytest.raises(fb.DataError, match=r"a\.tfrecord.*damaged"):
        read_columns(fb.read_tfrecord(tmp_path / "a.tfrecord"))


def with_dictionary(content, code):
    """An xz file whose first block claims a dictionary of 2 ** (code / 2 + 12) bytes."""
    content = bytearray(content)
    assert content[12:16] == b"\x02\x00\x21\x01"
    content[16] = code
    content[20:24] = struct.pack("<I", zlib.crc32(content[12:20]))
    return content


def test_the_xz_dictionary_is_limited(tmp_path):
    content = COMPRESS["xz"](b'{"n": 1}\n')
    (tmp_path / "at").write_bytes(with_dictionary(content, 36))
    assert read_columns(fb.read_jsonl(tmp_path / "at")) == {"n": [1]}
    (tmp_path / "over").write_bytes(with_dictionary(content, 37))
    with pytest.raises(fb.DataError, match=r"over.*dictionary is over 1(.0)? GiB; .*xz -9"):
        read_columns(fb.read_jsonl(tmp_path / "over"))


@pytest.mark.parametrize("how", COMPRESS)
def test_inspect_sees_through_compression(how, tmp_path):
    (tmp_path / f"a.csv.{how}").write_bytes(COMPRESS[how](b"a,b\n1,2\n"))
    assert "format   csv\n" in run("inspect", tmp_path).stdout
    # None of the largest bzip2 block comes out until all of it has been read.
    records = data.framed(np.random.default_rng(0).bytes(1000_000))
    (tmp_path / "nameless").write_bytes(
        bz2.compress(records) if how == "bz2" else COMPRESS[how](records)
    )
    assert "format   tfrecord\n" in run("inspect", tmp_path / "nameless").stdout


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_inspect_samples_a_large_row_group(version, tmp_path):
    noise = np.random.default_rng(0).bytes(20_000_000)
    columns = {
        "word": [f"word-{n % 7}" for n in range(20_000)],
        "tokens": [[n + 4321, n] for n in range(20_000)],
        "noise": [noise[n * 1000 : (n + 1) * 1000] for n in range(20_000)],
    }
    options = {"data_page_version": version, "write_page_checksum": True}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", **options)
    output = run("inspect", tmp_path / "a.parquet").stdout
    assert "word-0" in output
    assert "4321" in output
