"""`forebay pack`."""

import io
import os
import resource
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from support.cluster import COMMAND, eventually, run
from support.commands import contents, ledger, refusal, suggested, write_classes
from support.data import (
    example,
    field,
    ids,
    numbered,
    picture,
    whole,
    write_numbered,
    write_tfrecord,
)


def unpacked(folder):
    return whole(fb.read_tfrecord(folder).parse_example())


@pytest.mark.parametrize("flags", [[], ["--compress"], ["--compress", "zstd"], ["--shuffle"]])
def test_an_image_folder_keeps_its_bytes_labels_and_classes(tmp_path, flags):
    files, out = write_classes(tmp_path / "photos", ["dog", 'é "x"'], each=8), tmp_path / "out"
    run("pack", tmp_path / "photos", "-o", out, "--shard-size", "64KiB", *flags)
    batch = unpacked(out)
    paths = [path.decode() for path in batch["path"]]
    assert dict(zip(paths, zip(batch["image"], batch["label"], strict=True), strict=True)) == files
    assert len(paths) == 16
    assert (paths == sorted(paths)) == ("--shuffle" not in flags)
    sizes = [shard["bytes"] for shard in ledger(out)["shards"]]
    assert len(sizes) > 2
    assert max(sizes) <= 64 << 10
    assert (
        ledger(out)["classes"]
        == fb.Loader(fb.read_tfrecord(out / "*.tfrecord*")).classes
        == ["dog", 'é "x"']
    )
    assert '2: "dog", "é \\"x\\""' in run("inspect", out).stdout


def test_shards_are_indexed_and_classes_survive_another_pack(tmp_path):
    write_classes(tmp_path / "photos")
    out, place = tmp_path / "out [1]", tmp_path / "indexes"
    run("pack", tmp_path / "photos", "-o", out, "--shard-size", "64KiB", "--index", place)
    stamps = {path: path.stat().st_mtime_ns for path in place.iterdir()}
    assert len(stamps) == len(ledger(out)["shards"])
    assert len(fb.Loader(fb.read_tfrecord(out).batch(1), index=place)) == 8
    assert {path: path.stat().st_mtime_ns for path in place.iterdir()} == stamps
    run("pack", out, "-o", tmp_path / "again")
    assert ledger(tmp_path / "again")["classes"] == ["cat", "dog"]
    run("preview", out, "-o", tmp_path / "grid.png")
    assert "label: 1 dog" in Image.open(tmp_path / "grid.png").text["Description"]


def test_a_table_keeps_its_values_and_its_gaps(tmp_path):
    columns = {
        "id": pa.array([0, 1, 2], pa.int16()),
        "gap": [-7, None, 2**62],
        "flag": [True, False, True],
        "text": ["é", None, ""],
        "tokens": [[1, 2], [], [3]],
        "words": [["a", "b"], ["c"], []],
        "exact": [0.1, None, 1e300],
        "rough": [0.1, None, 3.0],
        "huge": pa.array([0, 1, 2**64 - 1], pa.uint64()),
    }
    pq.write_table(pa.table(columns), source := tmp_path / "a.parquet", row_group_size=2)
    assert "record 2" in refusal("pack", source, "-o", tmp_path / "failed")
    done = run("pack", source, "-o", tmp_path / "out", "--raw", "exact", "--raw", "huge")
    assert '"rough" is rounded' in done.stderr
    (batch,) = fb.Loader(suggested(tmp_path / "out"))

    def column(name):
        rows = batch[name].to_list() if isinstance(batch[name], fb.Ragged) else batch[name]
        return [np.asarray(rows[row]).tolist() for row in np.argsort(batch["id"])]

    assert (batch["id"].dtype, batch["flag"].dtype) == (np.int16, bool)
    assert column("gap") == [[-7], [], [2**62]]
    assert column("text") == [["é".encode()], [], [b""]]
    assert column("tokens") == columns["tokens"]
    assert column("words") == [[b"a", b"b"], [b"c"], []]
    assert column("huge") == [0, 1, 2**64 - 1]
    np.testing.assert_array_equal(column("exact"), [0.1, np.nan, 1e300])
    np.testing.assert_array_equal(column("rough"), np.float32([0.1, np.nan, 3]))


def test_arrays_come_back_with_their_types(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "id": np.arange(20),
        "pixels": rng.integers(0, 256, (20, 4, 5, 3), np.uint8),
        "half": rng.normal(size=(20, 2, 3)).astype(np.float16),
        "signed": rng.integers(-128, 128, (20, 2), np.int8),
    }
    np.savez(tmp_path / "a.npz", **arrays)
    run("pack", tmp_path / "a.npz", "-o", tmp_path / "out")
    (batch,) = fb.Loader(suggested(tmp_path / "out"))
    for name, array in arrays.items():
        np.testing.assert_array_equal(batch[name], array[batch["id"]], strict=True)


def test_a_pipeline_file_runs_its_stages(tmp_path):
    files = write_classes(tmp_path / "photos")
    (tmp_path / "photos/dog/bad.jpg").write_bytes(b"no image")
    rows = fb.read_image_folder(tmp_path / "photos").decode_image("image").resize("image", 16)
    rows.select("image", "label").skip_errors().batch(4).save(tmp_path / "p.toml")
    assert "skipped 1 bad record" in run("pack", "p.toml", "-o", "out", cwd=tmp_path).stdout
    batch = unpacked(tmp_path / "out")
    assert batch["label"].tolist() == [label for _, label in files.values()]
    first = next(iter(fb.Loader(rows.batch(1))))["image"][0]
    assert (batch["image"][0], tuple(batch["image.shape"][0])) == (first.tobytes(), first.shape)

    rows.random_flip("image").save(tmp_path / "p.toml")
    assert "random_flip (stage 3)" in refusal("pack", "p.toml", "-o", "other", cwd=tmp_path)


def saved(image, kind, **options):
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def test_max_side_shrinks_only_what_is_larger(tmp_path):
    photo, exif = Image.open(io.BytesIO(picture(1, (400, 300)))), Image.Exif()
    exif[0x0112] = 6
    clear = photo.convert("RGBA")
    clear.putalpha(128)
    files = {
        "photo": saved(photo, "JPEG", exif=exif),
        "gray": saved(photo.convert("L"), "JPEG"),
        "clear": saved(clear, "PNG", exif=exif),
        "webp": saved(photo, "WEBP", lossless=True, exif=exif),
        "mask": saved(photo.convert("L").point(lambda value: value // 64 * 50), "PNG"),
        "small": picture(2, (200, 100)),
        "cut": picture(3, (400, 300))[:3000],
        "text": b"BM is no bitmap",
    }
    lists = field(2, field(1, field(1, b"frames")))
    source = write_tfrecord(tmp_path / "a.tfrecord", [example(**files) + lists])
    done = run("pack", source, "-o", tmp_path / "out", "--max-side", 200, "--mask", "mask")
    assert "shrank 5 images" in done.stdout
    assert "record 0" in done.stderr
    assert whole(fb.read_tfrecord(tmp_path / "out"))["record"][0].endswith(lists)
    batch = unpacked(tmp_path / "out")
    assert all(batch[name] == [files[name]] for name in ("small", "cut", "text"))
    for name, kind in {"photo": "JPEG", "gray": "JPEG", "webp": "PNG", "mask": "PNG"}.items():
        before, after = (Image.open(io.BytesIO(file)) for file in (files[name], batch[name][0]))
        expected = before.resize((200, 150), Image.NEAREST if name == "mask" else Image.BILINEAR)
        assert (after.format, after.mode) == (kind, before.mode)
        assert after.getexif().get(0x0112) == before.getexif().get(0x0112)
        error = np.abs(np.asarray(after, float) - np.asarray(expected)).mean()
        assert error <= (3 if kind == "JPEG" else 0), name
    clear = Image.open(io.BytesIO(batch["clear"][0]))
    assert (clear.getchannel("A").getextrema(), clear.getexif()[0x0112]) == ((128, 128), 6)


@pytest.mark.parametrize("kind", ["palette", "4-bit palette", "1-bit", "16-bit"])
def test_a_png_mask_keeps_its_classes(tmp_path, kind):
    classes = np.random.default_rng(0).integers(0, 16, (63, 93), np.uint8)
    mask = Image.fromarray(
        {"1-bit": classes > 7, "16-bit": classes * np.uint16(300)}.get(kind, classes)
    )
    if "palette" in kind:
        mask.putpalette(range(48 if "4" in kind else 255))
    record = example(mask=saved(mask, "PNG"))
    source = write_tfrecord(tmp_path / "a.tfrecord", [record])
    command = ["pack", source, "-o", tmp_path / "out", "--max-side", 31, "--mask"]
    assert '"maks" is none of ["mask"]' in refusal(*command, "maks")
    run(*command, "mask")
    after = Image.open(io.BytesIO(unpacked(tmp_path / "out")["mask"][0]))
    assert (after.mode, after.getpalette()) == (mask.mode, mask.getpalette())
    np.testing.assert_array_equal(after, np.asarray(mask)[1::3, 1::3])


def test_shuffling_is_thorough_and_the_same_on_any_threads(tmp_path):
    data = write_numbered(tmp_path / "data", [3000] * 3)
    for name, flags in {"a": ["--threads", 1], "b": ["--threads", 4], "c": ["--seed", 1]}.items():
        run("pack", data, "-o", tmp_path / name, "--shuffle", "--shard-size", "100KiB", *flags)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")
    order = ids(fb.Loader(numbered(tmp_path / "a").batch(1000)))
    assert sorted(order) == list(range(9000))
    assert abs(np.corrcoef(order, range(9000))[0, 1]) < 0.05


@pytest.mark.parametrize("through_stages", [False, True])
def test_a_full_disk_costs_only_the_unfinished_shards(tmp_path, through_stages, caplog):
    blobs = [b"x" * (40_000 if n == 5000 else 10) for n in range(6000)]
    records = [example(id=n, blob=blob) for n, blob in enumerate(blobs)]
    source = write_tfrecord(tmp_path / "a.tfrecord", records)
    if through_stages:
        fb.read_tfrecord(source).parse_example(
            {"id": fb.FixedLen([], "int64"), "blob": fb.FixedLen([], "bytes")}
        ).save(source := tmp_path / "p.toml")
    command, out = ["pack", source, "--shard-size", "20KiB", "-o"], tmp_path / "out"
    refusal(
        *command, out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000,) * 2)
    )
    assert "packing is unfinished" in run("inspect", out).stdout
    assert 5000 <= len(fb.Loader(fb.read_tfrecord(out))) < 6000
    assert "packing is unfinished" in caplog.text
    assert "unfinished" in refusal("pack", out, "-o", tmp_path / "again")
    kept = {out / shard["name"] for shard in ledger(out)["shards"]}
    stamps = {path: path.stat().st_mtime_ns for path in kept}
    assert "continuing after 5,000 records" in run(*command, out, "--overwrite").stdout
    assert {path: path.stat().st_mtime_ns for path in kept} == stamps
    run(*command, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_killed_run_continues_to_the_same_bytes(tmp_path):
    data, out = write_numbered(tmp_path / "data", [2000] * 2, payload=64), tmp_path / "out"
    command = ["pack", data, "--shuffle", "--compress", "zstd", "--shard-size", "4KiB", "-o"]
    with subprocess.Popen([*COMMAND, *command, out]) as process:
        eventually((out / "part-000003.tfrecord.zst").exists)
        process.kill()
    run(*command, out)
    run(*command, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


def test_nothing_is_overwritten_unasked(tmp_path):
    data, out = write_numbered(tmp_path / "data", [300]), tmp_path / "out"
    for flags in [], ["--overwrite"]:
        assert "holds other files" in refusal("pack", data, "-o", data, *flags)
    for source in data, data / "**/*":
        assert "inside the source" in refusal("pack", source, "-o", data / "packed")
    run("pack", data, "-o", out, "--shard-size", "4KiB")
    before = contents(out)
    assert "nothing to do" in run("pack", data, "-o", out, "--shard-size", "4KiB").stdout
    assert "--overwrite" in refusal("pack", data, "-o", out)
    assert "holds the source" in refusal("pack", out, "-o", out, "--overwrite")
    assert contents(out) == before
    (out / "part-000001.tfrecord").unlink()
    assert "part-000001" in refusal("pack", data, "-o", out, "--shard-size", "4KiB")
    (out / "notes.txt").write_text("mine")
    run("pack", data, "-o", out, "--overwrite")
    assert sorted(os.listdir(out)) == ["forebay-pack.json", "notes.txt", "part-000000.tfrecord"]
    write_numbered(data, [301])
    assert "other data" in refusal("pack", data, "-o", out)
    (out / "forebay-pack.json").write_text("{")
    assert "damaged" in refusal("pack", data, "-o", out)
    assert "packed 301 records" in run("pack", data, "-o", out, "--overwrite").stdout


def test_skipping_bad_records_keeps_those_with_gaps(tmp_path):
    (tmp_path / "a.csv").write_text("id,n\n0,5\n1,\n2\n3,7\n4\n5,8\n")
    rows = fb.read_csv(tmp_path / "a.csv")
    rows.skip_errors(1).save(source := tmp_path / "p.toml")
    assert "more than 1 bad" in refusal("pack", source, "-o", tmp_path / "out")
    rows.skip_errors().save(source)
    assert "skipped 2 bad records" in run("pack", source, "-o", tmp_path / "out").stdout
    assert sorted(ids(fb.Loader(suggested(tmp_path / "out")))) == [0, 1, 3, 5]


def test_a_bad_record_is_named(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", [b"first", b"second"])
    path.write_bytes(path.read_bytes().replace(b"second", b"Second"))
    assert "a.tfrecord, record 1" in refusal("pack", path, "-o", tmp_path / "out")
    assert "128MiB" in refusal("pack", path, "-o", tmp_path / "out", "--shard-size", 128)
