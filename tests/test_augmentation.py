"""Filters, views, clips and MixUp, against Pillow and NumPy."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import forebay as fb
from support.data import (
    decoded,
    digests,
    each,
    example,
    photos,
    picture,
    whole,
    write_images,
    write_tfrecord,
)

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return decoded(write_images(tmp_path_factory.mktemp("photos"), photos(6)))


def noise(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize("size", [(64, 48), (701, 530)])
def test_filters_are_pillows(rows, name, size):
    resized = each(rows.resize("image", size, interpolation=name))
    for actual, pixels in zip(resized, each(rows), strict=True):
        expected = Image.fromarray(pixels).resize(size[::-1], Image.Resampling[name.upper()])
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("shape", "expected"), [((30, 40), (60, 80)), ((30, 90), (33, 100)), ((90, 30), (100, 33))]
)
def test_max_size_bounds_the_longer_side(shape, expected):
    images = fb.from_arrays({"image": noise(1, *shape, 3)})
    assert images.resize("image", 60, max_size=100)[0]["image"].shape[:2] == expected


def test_new_arguments_change_no_draw(rows):
    def recipe(**moved):
        boxed = rows.map(lambda record: record | {"boxes": np.float32([[0, 0, 9, 9]])})
        crops = boxed.random_resized_crop("image", 32, **moved).random_flip("image", **moved)
        return crops.rand_augment("image", **moved).select("image").batch(6)

    assert digests(recipe()) == digests(recipe(boxes=["boxes"], box_format="xywh", mask_fill=7))


@pytest.mark.parametrize(
    "stage",
    [
        lambda rows, p: rows.color_jitter("image", 0.9, 0.9, p=p),
        lambda rows, p: rows.rand_augment("image", 6, 20, p=p),
        lambda rows, p: rows.random_grayscale("image", p),
        lambda rows, p: rows.gaussian_blur("image", 5, (1, 2), p=p),
        lambda rows, p: rows.random_solarize("image", p=p),
    ],
    ids=["color_jitter", "rand_augment", "grayscale", "blur", "solarize"],
)
def test_p_decides_only_whether_an_image_is_changed(stage):
    images = noise(1000, 6, 7, 3)
    rows = fb.from_arrays({"image": images})
    never, sometimes, always = (whole(stage(rows, p))["image"] for p in (0, 0.3, 1))
    np.testing.assert_array_equal(never, images)
    is_changed = (sometimes != images).any((1, 2, 3))
    assert is_changed.mean() == pytest.approx(0.3, abs=0.05)
    np.testing.assert_array_equal(sometimes[is_changed], always[is_changed])


def test_grayscale_and_solarize_are_pillows(rows):
    grey, solarized = rows.random_grayscale("image", 1), rows.random_solarize("image", 100, 1)
    for pixels, *actual in zip(each(rows), each(grey), each(solarized), strict=True):
        image = Image.fromarray(pixels)
        expected = [image.convert("L").convert("RGB"), ImageOps.solarize(image, 100)]
        np.testing.assert_array_equal(actual, expected)


def test_views_draw_apart_and_are_the_same_on_a_service(rows, make_loader):
    views = rows.copy("image", "other")
    for view in ("image", "other"):
        views = views.random_resized_crop(view, 24).color_jitter(view, 0.4, p=0.8)
    batch = views.batch(6)[0]
    assert (batch["image"] != batch["other"]).any((1, 2, 3)).all()
    assert digests(make_loader(views.batch(6))) == digests([batch])
    first = rows.random_resized_crop("image", 24).color_jitter("image", 0.4, p=0.8)
    np.testing.assert_array_equal(batch["image"], whole(first)["image"])


def augmented(rows):
    crops = rows.resize("image", 40, interpolation="bicubic").random_crop("image", 36, padding=3)
    crops = crops.random_resized_crop("image", (20, 24)).random_flip("image")
    painted = crops.color_jitter("image", 0.4, 0.4, 0.4, 0.1).rand_augment("image")
    floats = painted.gaussian_blur("image", 3).normalize("image", MEAN, STD)
    return floats.random_erasing("image").channels_first("image")


def test_each_frame_of_a_clip_gets_what_an_image_would(make_loader, tmp_path):
    clips = noise(8, 3, 30, 34, 3)
    np.savez(tmp_path / "clips.npz", image=clips)
    [batch] = make_loader(augmented(fb.read_numpy(tmp_path / "clips.npz")).batch(8))
    assert batch["image"].shape == (8, 3, 3, 20, 24)
    for frame in range(3):
        expected = whole(augmented(fb.from_arrays({"image": clips[:, frame]})))
        np.testing.assert_array_equal(batch["image"][:, frame], expected["image"])


def test_a_list_of_files_is_a_clip(tmp_path):
    files = [picture(seed, (40, 30), "PNG") for seed in range(3)]
    lists = [files, files[:2], [files[0], picture(0, (9, 9))]]
    path = write_tfrecord(tmp_path / "clips.tfrecord", (example(image=own) for own in lists))
    clips = (
        fb.read_tfrecord(path).parse_example({"image": fb.VarLen("bytes")}).decode_image("image")
    )
    expected = [np.asarray(Image.open(io.BytesIO(file))) for file in files]
    np.testing.assert_array_equal(clips[0]["image"], expected)
    np.testing.assert_array_equal(clips[1]["image"], expected[:2])
    with pytest.raises(fb.DataError, match=r"9 by 9.*30 by 40"):
        clips[2]


def labelled(count, dtype=np.uint8):
    """Images of one level each, which is ten times their label."""
    images = (
        np.ones((count, 12, 16, 3), dtype) * 10 * np.arange(count, dtype=dtype).reshape(-1, 1, 1, 1)
    )
    return {"image": images, "label": np.arange(count)}


def assert_labels_match(batch):
    np.testing.assert_allclose(batch["label"].sum(1), 1, atol=1e-6)
    expected = batch["label"] @ (10 * np.arange(batch["label"].shape[1]))
    np.testing.assert_allclose(batch["image"].mean((1, 2, 3), float), expected, atol=0.501)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("is_planar", [False, True])
def test_mixed_labels_say_how_much_of_each_image_is_there(make_loader, tmp_path, dtype, is_planar):
    np.savez(tmp_path / "rows.npz", **labelled(20, dtype))
    rows = fb.read_numpy(tmp_path / "rows.npz").shuffle().repeat(10)
    rows = rows.channels_first("image") if is_planar else rows
    mixed = rows.batch(5).mixup("image", "label", 20, alpha=1, cutmix_alpha=1)
    batches = list(make_loader(mixed))
    for batch in batches:
        assert (batch["image"].dtype, batch["label"].dtype) == (dtype, np.float32)
        assert_labels_match(batch)
    pasted = sum(np.ptp(batch["image"][0]) > 0 for batch in batches)
    assert 10 < pasted < 30
    assert digests(batches) == digests(mixed)


def test_mixup_leaves_filler_rows_alone():
    rows = fb.from_arrays(labelled(3))
    [batch] = rows.batch(5, mask="valid").mixup("image", "label", 3, alpha=1)
    assert batch["valid"].tolist() == [True] * 3 + [False] * 2
    assert not batch["image"][3:].any()
    assert not batch["label"][3:].any()
    assert_labels_match({name: values[:3] for name, values in batch.items()})


@pytest.mark.parametrize("source", ["arrays", "dataset"])
def test_mixup_on_a_rank_with_an_empty_batch(source):
    arrays = labelled(3)
    records = [{name: values[row] for name, values in arrays.items()} for row in range(3)]
    rows = fb.from_arrays(arrays) if source == "arrays" else fb.from_dataset(records)
    mixed = rows.batch(1).mixup("image", "label", 5, cutmix_alpha=1)
    first, last = fb.Loader(mixed, rank=1, world_size=2)
    assert_labels_match(first)
    assert (len(last["image"]), last["label"].shape) == (0, (0, 5))


def test_mixup_among_other_stages():
    rows = fb.from_arrays(labelled(8)).batch(4)
    mixed = rows.mixup("image", "label", 8, alpha=1)
    floats = mixed.normalize("image", MEAN, STD).channels_first("image")
    for plain, batch in zip(mixed, floats, strict=True):
        expected = (plain["image"] / 255 - MEAN) / STD
        np.testing.assert_allclose(batch["image"], expected.transpose(0, 3, 1, 2), atol=1e-5)
    between = rows.map(lambda batch: batch).mixup("image", "label", 8, alpha=1)
    assert digests(between.map(lambda batch: batch)) == digests(mixed)
    assert [len(own) for own in fb.Loader(mixed, collate_fn=list)] == [4, 4]
    assert mixed.describe()["label"]["mean"] == pytest.approx(1 / 8)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda rows: rows.resize("image", 8, interpolation="cubic"), "bicubic"),
        (lambda rows: rows.resize("image", 8, max_size=7), "max_size"),
        (lambda rows: rows.resize("image", (8, 8), max_size=9), "max_size"),
        (lambda rows: rows.gaussian_blur("image", 4), "odd"),
        (lambda rows: rows.random_solarize("image", 0.5), "threshold"),
        (lambda rows: rows.color_jitter("image", 0.1, p=2), "p must"),
        (lambda rows: rows.copy("image", "label"), "label"),
        (lambda rows: rows.mixup("image", "label", 4), "batch"),
        (lambda rows: rows.batch(2).mixup("image", "label", 4, alpha=0), "above 0"),
        (lambda rows: rows.batch(2).mixup("label", "image", 4), "cast it first"),
    ],
)
def test_mistakes_are_named(stage, message):
    with pytest.raises(fb.PipelineError, match=message):
        list(stage(fb.from_arrays(labelled(4))))


def test_a_label_past_the_classes_is_a_bad_record():
    with pytest.raises(fb.DataError, match="3 is no class from 0 to 2"):
        list(fb.from_arrays(labelled(4)).batch(4).mixup("image", "label", 3))
    several = fb.from_arrays(labelled(2) | {"label": np.array([[0, 0, 1], [2, -1, -1]])})
    with pytest.raises(fb.DataError, match="it holds 2, but a label is"):
        list(several.batch(2).mixup("image", "label", 3))
