"""Boxes and masks follow the pixels."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from support.data import digests, picture
from support.sources import saved

BOX = [12, 8, 30, 20]
FORMATS = {"xyxy": BOX, "xywh": [12, 8, 18, 12], "cxcywh": [21, 14, 18, 12]}
STAGES = {
    "resize": lambda rows, **moved: rows.resize("image", (50, 23), **moved),
    "center_crop": lambda rows, **moved: rows.center_crop("image", (50, 14), **moved),
    "random_crop": lambda rows, **moved: rows.random_crop("image", 30, padding=5, **moved),
    "random_resized_crop": lambda rows, **moved: rows.random_resized_crop("image", 64, **moved),
    "random_flip": lambda rows, **moved: rows.random_flip("image", **moved),
    "rand_augment": lambda rows, **moved: rows.rand_augment("image", 1, 6, **moved),
}


def one_object(box):
    """Many draws of an image whose mask is 1 within the box."""
    mask = np.zeros((1, 36, 48), np.int16)
    mask[0, BOX[1] : BOX[3], BOX[0] : BOX[2]] = 1
    arrays = {"image": np.zeros((1, 36, 48, 3), np.uint8), "mask": mask, "boxes": np.array([[box]])}
    return fb.from_arrays(arrays).repeat(100)


def edges(box, box_format):
    x, y, width, height = box
    if box_format == "cxcywh":
        x, y = x - width / 2, y - height / 2
    return box if box_format == "xyxy" else [x, y, x + width, y + height]


@pytest.mark.parametrize("box_format", FORMATS)
@pytest.mark.parametrize("stage", STAGES)
def test_a_box_stays_around_its_mask(stage, box_format):
    moved = {"masks": ["mask"], "boxes": ["boxes"], "box_format": box_format, "mask_fill": -1}
    [batch] = STAGES[stage](one_object(FORMATS[box_format]), **moved).batch(100)
    assert batch["boxes"].dtype == np.float32
    for mask, [box] in zip(batch["mask"], batch["boxes"], strict=True):
        left, top, right, bottom = edges(box, box_format)
        if (mask == 1).any():
            y, x = np.nonzero(mask == 1)
            around = [x.min(), y.min(), x.max() + 1, y.max() + 1]
            assert [left, top, right, bottom] == pytest.approx(around, abs=1.01)
        else:
            assert min(right - left, bottom - top) < 1
    pads = stage in ("center_crop", "random_crop", "rand_augment")
    assert np.unique(batch["mask"]).tolist() == [-1] * pads + [0, 1]


RECORDS = [
    {"boxes": [[0, 0, 10, 10], [30, 0, 40, 10], [5, 5, 25, 15]], "names": ["a", "b", "c"]},
    {"boxes": [], "names": []},
    {"boxes": [[25, 1, 30, 9]], "names": ["d"]},
]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_detection_from_a_table_with_images_of_many_sizes(tmp_path, make_loader, kind):
    records = []
    for number, (record, size) in enumerate(
        zip(RECORDS, [(40, 20), (30, 30), (90, 10)], strict=True)
    ):
        (tmp_path / f"{number}.jpg").write_bytes(picture(number, size))
        labels = [ord(name) - ord("a") for name in record["names"]]
        records.append(record | {"file": f"{number}.jpg", "labels": labels})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "rows.parquet")

    rows = getattr(fb, f"read_{kind}")(tmp_path / f"rows.{kind}")
    images = rows.load_file("file", root=tmp_path, into="image").decode_image("image")
    flipped = images.random_flip("image", 1, boxes=["boxes"]).resize("image", 10, boxes=["boxes"])
    kept = flipped.center_crop("image", (10, 10), boxes=["boxes"])
    kept = kept.sanitize_boxes("boxes", labels=["labels", "names"])
    [batch] = make_loader(kept.batch(3))
    assert batch["boxes"].to_list() == [[[2.5, 2.5, 10, 7.5]], [], []]
    assert (batch["labels"].to_list(), batch["names"].to_list()) == ([[2], [], []], [["c"], [], []])

    padded = flipped.batch(3, pad={"image": 0, "boxes": 0, "labels": -1})
    [batch] = make_loader(padded)
    assert batch["image"].shape == (3, 10, 90, 3)
    assert batch["image"][0, :, :20].any()
    assert not batch["image"][0, :, 20:].any()
    assert batch["boxes"][2].tolist() == [[60, 1, 65, 9], [0] * 4, [0] * 4]
    assert batch["labels"].tolist() == [[0, 1, 2], [-1, -1, -1], [3, -1, -1]]
    assert digests([batch]) == digests(padded)


def test_sanitising_takes_the_format_from_the_stage_before():
    arrays = {"image": np.zeros((1, 9, 9), np.uint8), "boxes": [[6.0, 6, 2, 2, 1, 1, 2, 0]]}
    rows = fb.from_arrays(arrays).random_flip("image", 0, boxes=["boxes"], box_format="xywh")
    assert rows.sanitize_boxes("boxes")[0]["boxes"].tolist() == [6, 6, 2, 2]
    assert rows.sanitize_boxes("boxes", box_format="xyxy")[0]["boxes"].tolist() == []


def test_boxes_and_labels_that_do_not_fit_are_bad_records(tmp_path):
    arrays = {"boxes": [[0, 0, 5, 5], [0, 0, 5, 5], [0, 0, 5]], "labels": [[1], [1, 2], [1]]}
    pq.write_table(pa.table(arrays), tmp_path / "rows.parquet")
    rows = fb.read_parquet(tmp_path / "rows.parquet").sanitize_boxes("boxes", labels=["labels"])
    assert rows[0]["labels"].tolist() == [1]
    with pytest.raises(fb.DataError, match="it has 2 entries, but there are 1 boxes"):
        rows[1]
    with pytest.raises(fb.DataError, match=r"its shape is \[3\], but boxes are"):
        rows[2]


def test_a_forgotten_keyword_is_refused():
    rows = one_object(BOX).random_flip("image", boxes=["boxes"], box_format="xywh")
    with pytest.raises(fb.PipelineError, match='pass box_format="xywh" here too'):
        list(rows.resize("image", 9, boxes=["boxes"]))
    with pytest.raises(fb.PipelineError, match="name them in boxes= here too"):
        list(rows.resize("image", 9))
    for other in (rows.select("image"), rows.map(lambda record: record)):
        assert other.resize("image", 9)[0]["image"].shape == (9, 12, 3)
    assert rows.copy("image", "view").resize("view", 9)[0]["view"].shape == (9, 12, 3)


def test_a_clips_mask_moves_only_with_it():
    mask = np.arange(3 * 6 * 8, dtype=np.uint8).reshape(1, 3, 6, 8)
    clips = fb.from_arrays({"image": np.zeros((1, 3, 6, 8, 3), np.uint8), "mask": mask})
    flipped = clips.random_flip("image", 1, masks=["mask"])
    np.testing.assert_array_equal(flipped[0]["mask"], mask[0, ..., ::-1])
    with pytest.raises(fb.PipelineError, match="is a clip's mask"):
        list(flipped.center_crop("mask", 4))


def test_instance_masks_go_with_their_boxes():
    masks = np.arange(2 * 6 * 8, dtype=np.uint8).reshape(1, 2, 6, 8, 1)
    arrays = {"image": np.zeros((1, 6, 8, 3), np.uint8), "boxes": [[[0, 0, 1, 1], [2, 2, 6, 4]]]}
    moved = {"masks": ["masks"], "boxes": ["boxes"]}
    crops = fb.from_arrays(arrays | {"masks": masks}).center_crop("image", 4, **moved)
    [record] = crops.sanitize_boxes("boxes", labels=["masks"])
    np.testing.assert_array_equal(record["masks"], masks[0, 1:, 1:5, 2:6])
    with pytest.raises(fb.DataError, match=r"several are \[count, height, width, 1\]"):
        list(fb.from_arrays(arrays | {"masks": masks[..., 0]}).center_crop("image", 4, **moved))


def test_a_short_box_in_json_lines_can_be_found(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"boxes": [[1, 2, 9, 9]]}\n{"boxes": [[1, 2, 9]]}\n')
    with pytest.raises(fb.PipelineError, match="give the field a dtype in columns="):
        list(fb.read_jsonl(path).sanitize_boxes("boxes"))
    with pytest.raises(fb.DataError, match="record 1"):
        list(fb.read_jsonl(path, columns={"boxes": "float32"}).sanitize_boxes("boxes"))


def test_a_fill_that_the_mask_cannot_hold_is_refused():
    rows = one_object(BOX).cast("mask", "uint8")
    with pytest.raises(fb.PipelineError, match="mask_fill"):
        list(rows.center_crop("image", 99, masks=["mask"], mask_fill=-1))


def test_masks_from_a_parallel_folder(tmp_path, make_loader):
    for folder in ("images", "masks"):
        (tmp_path / "images" / folder).mkdir(parents=True)
    for number in range(3):
        (tmp_path / f"images/images/{number}.jpg").write_bytes(picture(number, (20, 10)))
        mask = Image.new("P", (20, 10), number + 1)
        mask.putpalette(bytes(range(256)) * 3)
        (tmp_path / f"images/masks/{number}.png").write_bytes(saved(mask.save, "PNG"))
    files = fb.read_files(tmp_path / "images/images/*.jpg")
    pairs = files.load_file("path", into="mask", replace={"/images/": "/masks/", ".jpg": ".png"})
    pairs = pairs.decode_image("data").decode_image("mask", mode="unchanged")
    [batch] = make_loader(pairs.center_crop("data", 12, masks=["mask"], mask_fill=255).batch(3))
    assert batch["mask"][:, :, 0, 0].tolist() == [[255, *[n] * 10, 255] for n in (1, 2, 3)]
