"""`forebay inspect`, `index` and `preview`."""

import gzip
import io
import json
import os
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from support import functions
from support.cluster import run
from support.commands import refusal, suggested, write_classes
from support.data import picture, sample_data, write_images, write_numbered, write_tfrecord
from support.sources import arrow, megatron

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ODD = 'a "b" \\n {c}\'); raise SystemExit # é猫\x1b[31m\n'


def write_tar(path):
    with tarfile.open(path, "w") as tar:
        for number in range(5):
            for extension, body in ("jpg", picture(number)), ("cls", b"3"):
                member = tarfile.TarInfo(f"{number}.{extension}")
                member.size = len(body)
                tar.addfile(member, io.BytesIO(body))


def write_npy(path):
    with open(path, "wb") as file:
        np.save(file, np.ones((5, 3)))


def write_llm_c(path):
    header = np.array([20240520, 1, 5 * 1024] + [0] * 253, "<i4")
    path.write_bytes(header.tobytes() + np.arange(5 * 1024, dtype="<u2").tobytes())


def write_examples(path):
    write_images(path.parent, [picture(n) for n in range(5)])
    (path.parent / "train-0.tfrecord").rename(path)


WRITERS = {
    "tfrecord": ("a.tfrecord", write_examples),
    "webdataset": ("a.tar", write_tar),
    "parquet": (
        "a.parquet",
        lambda path: pq.write_table(pa.table({"n": [1, None, 3, 4, 5]}), path),
    ),
    "jsonl": ("a.jsonl", lambda path: path.write_text('{"tokens": [1, 2]}\n' * 5)),
    "numpy": ("a.npy", write_npy),
    "arrow": ("a.arrow", lambda path: path.write_bytes(arrow({"n": range(5)}, pa.ipc.new_stream))),
    "text": ("a.txt", lambda path: path.write_text("a line\n" * 5)),
    "tokens": ("a.bin", write_llm_c),
    "csv": ("a.csv", lambda path: path.write_text("x,y\n" + "1,a\n" * 5)),
}


def count_records(pipeline):
    return sum(len(batch["index"]) for batch in fb.Loader(pipeline.with_index()))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_format_is_recognised_and_its_pipeline_runs(tmp_path, kind):
    name, write = WRITERS[kind]
    write(tmp_path / name)
    (tmp_path / "README.md").write_text("notes\n" * 100_000)
    output = run("inspect", tmp_path).stdout
    assert f"format   {kind}\n" in output
    assert "5 records" in output
    assert count_records(suggested(tmp_path)) == 5
    if kind not in ("csv", "text"):
        plain = (tmp_path / name).read_bytes()
        packed = plain if kind in ("parquet", "numpy", "arrow", "tokens") else gzip.compress(plain)
        (tmp_path / "nameless").write_bytes(packed)
        assert f"format   {kind}\n" in run("inspect", tmp_path / "nameless").stdout


def test_a_megatron_pair_is_recognised_by_any_of_its_names(tmp_path):
    (tmp_path / "data").mkdir()
    for extension, content in megatron([[[1, 2]], [[3]]]).items():
        (tmp_path / f"data/a.{extension}").write_bytes(content)
    for name in ("data", "data/a", "data/a.bin", "data/a.idx"):
        (batch,) = fb.Loader(suggested(tmp_path / name))
        assert sorted(batch["tokens"].to_list()) == [[1, 2], [3]]
    assert "2 records in 1 shard" in run("index", tmp_path / "data").stdout
    (tmp_path / "data/a.idx").unlink()
    assert "format   files" in run("inspect", tmp_path / "data").stdout


def test_real_files_get_a_pipeline_that_runs(tmp_path, service):
    folders = ["tfrecord", "webdataset", "parquet", "csv", "jsonl"] if sample_data() else []
    for folder in folders:
        copy = shutil.copytree(sample_data() / "formats" / folder, tmp_path / folder)
        for path in sorted(copy.iterdir())[::2]:
            with fb.Loader(suggested(path).with_index("#"), service=service) as loader:
                assert next(iter(loader))["#"].size, path


def test_an_image_folder_shows_its_classes_and_first_record(tmp_path):
    write_classes(tmp_path / "photos", size=(300, 200))
    (tmp_path / "photos/labels.csv").write_text("a,b\n1,2\n")
    output = run("inspect", "photos", "-o", "start.toml", cwd=tmp_path).stdout
    assert '2: "cat", "dog"' in output
    assert "an image of height 200 and width 300" in output
    assert "File exists" in refusal("inspect", "photos", "-o", "start.toml", cwd=tmp_path)
    assert "8 records" in run("inspect", "start.toml", cwd=tmp_path).stdout
    (batch,) = fb.Loader(suggested(tmp_path / "photos"))
    assert batch["image"].shape == (8, 224, 224, 3)


def test_records_that_are_no_examples_stay_bytes(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", [b"\xff\x00plain"])
    assert next(iter(fb.Loader(suggested(path))))["record"] == [b"\xff\x00plain"]


def test_users_text_stays_text(tmp_path):
    path = tmp_path / 'it\'s "odd" \\ [1].jsonl'
    path.write_text("".join(json.dumps({ODD: n, "text": ODD}) + "\n" for n in (1, None)))
    assert "\x1b" not in run("inspect", path).stdout
    (batch,) = fb.Loader(suggested(path))
    assert sorted(batch[ODD]) == [0, 1]
    assert batch["text"] == [ODD, ODD]


def test_a_pipeline_file_is_printed_as_the_same_pipeline(tmp_path):
    features = {"image": fb.FixedLen([], "bytes"), "w": fb.FixedLen([2], "float32", float("inf"))}
    rows = fb.read_tfrecord(write_images(tmp_path / "data", [picture(0)])).parse_example(features)
    rows = rows.decode_image("image").random_crop("image", (8, 9), padding=2).rename({"w": ODD})
    pipeline = rows.normalize("image", MEAN, STD).select("image", ODD).batch(2, mask="valid")
    pipeline.save(tmp_path / "p.toml")
    assert suggested(tmp_path / "p.toml") == pipeline


def test_mistakes_are_named(tmp_path):
    assert "no files match" in refusal("inspect", tmp_path / "nothing*")
    (tmp_path / "a.txt").write_text("x;y\n1;2\n")
    assert "format   text" in run("inspect", tmp_path / "a.txt").stdout
    assert "1 record," in run("inspect", tmp_path / "a.txt", "--format", "csv").stdout
    assert "a.txt, record 0" in refusal("index", tmp_path / "a.txt", "--format", "tfrecord")


def test_an_indexed_data_set_opens_without_its_records(tmp_path):
    data, place = write_numbered(tmp_path / "data", [30, 40]), tmp_path / "indexes"
    assert "70 records in 2 shards" in run("index", data, "-o", place).stdout
    stamps = {path: path.stat().st_mtime_ns for path in place.iterdir()}
    assert len(stamps) == 2
    assert sorted(os.listdir(data)) == ["00000.tfrecord", "00001.tfrecord"]
    assert len(fb.Loader(fb.read_tfrecord(data).batch(10), index=place)) == 7
    # A scan would have stored its result.
    assert {path: path.stat().st_mtime_ns for path in place.iterdir()} == stamps
    assert "could not be kept" in refusal("index", data, "-o", data / "00000.tfrecord/x")


def preview(tmp_path, pipeline, *flags):
    pipeline.save(tmp_path / "p.toml")
    run(
        "preview",
        tmp_path / "p.toml",
        "-o",
        tmp_path / "grid.png",
        *flags,
        env=os.environ | functions.ENV,
    )
    with Image.open(tmp_path / "grid.png") as grid:
        return np.asarray(grid).astype(int), grid.text["Description"].split("\n")


@pytest.mark.parametrize(
    "finish",
    [
        lambda rows: rows,
        lambda rows: rows.normalize("image", MEAN, STD).channels_first("image"),
        lambda rows: rows.channels_first("image").normalize("image", MEAN, STD, dtype="bfloat16"),
        lambda rows: rows.cast("image", "float32").normalize("image", 127.5, 127.5),
        lambda rows: rows.cast("image", "float16", scale=1 / 255).rename({"image": "x"}),
        lambda rows: rows.map(functions.to_unit_range),
    ],
)
def test_preview_draws_the_first_batch_with_normalisation_undone(tmp_path, finish):
    write_classes(tmp_path / "photos")
    rows = fb.read_image_folder(tmp_path / "photos").shuffle().decode_image("image")
    rows = rows.random_resized_crop("image", 160).random_flip("image")
    grid, labels = preview(tmp_path, finish(rows).batch(3), "-n", 4, "--seed", 5)
    batch = next(iter(fb.Loader(rows.batch(4), seed=5)))
    assert np.abs(grid[8:168, 8:168] - batch["image"][0]).max() <= 1
    assert np.abs(grid[8:168, 176:336] - batch["image"][1]).max() <= 1
    assert (grid[170:180, 8:168] < 50).any(), "a label is written under the picture"
    expected = [f"label: {n} {['cat', 'dog'][n]}" for n in batch["label"]]
    assert [label.split(";")[0] for label in labels] == expected


def test_preview_draws_each_view_with_its_boxes(tmp_path):
    arrays = {"image": np.full((1, 160, 160, 3), 90, np.uint8), "boxes": [[[10, 20, 30, 40]]]}
    np.savez(tmp_path / "a.npz", **arrays)
    views = fb.read_numpy(tmp_path / "a.npz").copy("image", "plain")
    grid, _ = preview(tmp_path, views.random_flip("image", 1, boxes=["boxes"], box_format="xywh"))
    flipped, plain = grid[8:168, 8:168], grid[8:168, 168:328]
    y, x = np.nonzero((flipped == [255, 0, 0]).all(2))
    assert (x.min(), y.min(), x.max(), y.max()) == (120, 20, 149, 59)
    assert (flipped[25:55, 125:145] == 90).all()
    assert (plain == 90).all()


def test_preview_shows_real_records_and_odd_names(tmp_path):
    write_classes(tmp_path / "photos", ["<b>é猫\x1b\n"], each=3)
    rows = fb.read_image_folder(tmp_path / "photos").decode_image("image", mode="gray")
    masked = rows.resize("image", (20, 30)).batch(8, mask="valid")
    assert preview(tmp_path, masked, "--label", "label")[1] == ["label: 0 <b>é猫\\x1b\\n"] * 3
    assert len(preview(tmp_path, rows)[1]) == 3, "sizes may differ when there is no batch"
    assert "drew 3 records" in run("preview", "photos", cwd=tmp_path).stdout


def test_preview_says_what_it_cannot_draw(tmp_path):
    write_classes(tmp_path / "photos")
    fb.read_image_folder(tmp_path / "photos").save(tmp_path / "p.toml")
    assert "add decode_image" in refusal("preview", "p.toml", cwd=tmp_path)
    assert '"label"' in refusal("preview", "p.toml", "--label", "lable", cwd=tmp_path)
    assert ".png" in refusal("preview", "p.toml", "-o", "p.toml", cwd=tmp_path)
