"""Stages and whole recipes, against torchvision on Pillow images.

The two draw from different generators. So a recipe's draws are read off a mask of coordinates, or
found among the few that are possible, and torchvision is then run with those.
"""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import functional as F
from torchvision.transforms.autoaugment import _apply_op

import forebay as fb
from support.data import decoded, each, photos, picture, whole, write_images
from support.pixels import (
    DRAWS,
    TOLERANCE,
    assert_alike,
    assert_columns_alike,
    box_of,
    coordinates,
    copies,
    error,
    is_flipped,
    opened,
    operations,
)

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


pytestmark = pytest.mark.usefixtures("seeded_torch")


@pytest.fixture(scope="module")
def files():
    return photos(12)


@pytest.fixture(scope="module")
def images(files):
    return [opened(file) for file in files]


@pytest.fixture(scope="module")
def rows(files, tmp_path_factory):
    return decoded(write_images(tmp_path_factory.mktemp("photos"), files))


def in_levels(normalized):
    return np.asarray(normalized, np.float32) * np.float32(STD)[:, None, None] * 255


@pytest.mark.parametrize("size", [256, 37, 600, (224, 224), (50, 333)])
def test_resize_and_center_crop(rows, images, size):
    for stage, theirs in (rows.resize, F.resize), (rows.center_crop, F.center_crop):
        for actual, image in zip(each(stage("image", size)), images, strict=True):
            assert error(actual, theirs(image, size)) < TOLERANCE


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_imagenet_evaluation_recipe(rows, images, dtype):
    rows = rows.resize("image", 256).center_crop("image", 224)
    rows = rows.normalize("image", MEAN, STD, dtype=dtype).channels_first("image")
    recipe = T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor(), T.Normalize(MEAN, STD)])
    for actual, image in zip(each(rows), images, strict=True):
        assert actual.dtype.name == dtype
        expected = recipe(image).to(getattr(torch, dtype)).float()
        assert error(in_levels(actual), in_levels(expected)) < 0.01


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_casts_round_as_torch_does(dtype):
    values = (torch.randn(5000) * 10.0 ** torch.randint(-9, 6, (5000,))).numpy()
    actual = whole(fb.from_arrays({"x": values}).cast("x", dtype))["x"]
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).view(torch.int16)
    np.testing.assert_array_equal(actual.view(np.int16), expected)


def apply(image, operation):
    return _apply_op(image, *operation, T.InterpolationMode.NEAREST, None)


def test_the_imagenet_training_recipe(images):
    for seed, image in enumerate(images[:4]):
        # No crop is reduced, so the mask keeps its first and last coordinates.
        image = F.resize(image, [200, 224])
        image.save(file := io.BytesIO(), "JPEG")
        arrays = {"image": [file.getvalue()], "mask": coordinates(200, 224)[None]}
        rows = fb.from_arrays(arrays).decode_image("image")
        rows = rows.random_resized_crop("image", 224, masks=["mask"])
        rows = rows.random_flip("image", masks=["mask"]).rand_augment("image")
        rows = rows.normalize("image", MEAN, STD).random_erasing("image", p=0.5)
        (batch,) = fb.Loader(rows.channels_first("image").batch(1), seed=seed)
        actual, mask = batch["image"][0], batch["mask"][0]

        crop = F.resized_crop(opened(file.getvalue()), *box_of(mask), [224, 224])
        crop = F.hflip(crop) if is_flipped(mask) else crop
        kept = (actual != 0).any(0)
        assert kept.mean() > 0.65
        levels = in_levels(actual) + np.float32(MEAN)[:, None, None] * 255
        levels = levels.transpose(1, 2, 0)[kept]
        firsts = (apply(crop, first) for first in operations(crop))
        pairs = (apply(first, second) for first in firsts for second in operations(crop))
        assert any(error(levels, np.asarray(pair)[kept]) < TOLERANCE for pair in pairs)


def test_a_reducing_crop_of_a_photo(files, images):
    for seed, (file, image) in enumerate(zip(files, images, strict=True)):
        arrays = {"image": [file], "mask": coordinates(image.height, image.width)[None]}
        rows = fb.from_arrays(arrays).decode_image("image")

        def crop(size, rows=rows, seed=seed):
            cropped = rows.random_resized_crop("image", size, masks=["mask"])
            return next(iter(fb.Loader(cropped.batch(1), seed=seed)))

        # The draw does not depend on the size, and only an enlarged mask shows all of it.
        box, batch = box_of(crop(max(image.size))["mask"][0]), crop(224)
        assert error(batch["image"][0], F.resized_crop(image, *box, [224, 224])) < TOLERANCE
        columns = Image.fromarray(arrays["mask"][0, ..., 1].astype(np.int32))
        expected = F.resized_crop(columns, *box, [224, 224], T.InterpolationMode.NEAREST)
        assert error(batch["mask"][0, ..., 1], expected) == 0


def test_the_cifar_recipe_and_its_draws(images):
    image = F.resize(images[0], [32, 32])
    padded, possible = F.pad(image, 4), {}
    for top, left, flip in np.ndindex(9, 9, 2):
        crop = F.crop(padded, top, left, 32, 32)
        possible[(F.hflip(crop) if flip else crop).tobytes()] = (top, left, flip)
    rows = copies(image, DRAWS).random_crop("image", 32, padding=4).random_flip("image")
    ours = [possible[actual.tobytes()] for actual in whole(rows)["image"]]
    recipe = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()])
    assert_columns_alike(ours, [possible[recipe(image).tobytes()] for _ in range(DRAWS)])
    assert len(set(ours)) == len(possible)


def test_masks_follow_fixed_geometry(images):
    mask = images[0].convert("L")
    rows = fb.from_arrays({"image": np.asarray(images[0])[None], "mask": np.asarray(mask)[None]})
    rows = rows.resize("image", 101, masks=["mask"]).center_crop("image", 120, masks=["mask"])
    expected = F.center_crop(F.resize(mask, 101, T.InterpolationMode.NEAREST), 120)
    assert error(each(rows, "mask")[0], expected) == 0


@pytest.mark.parametrize(
    ("name", "amounts"),
    [
        *[(name, (0, 0.37, 1.9)) for name in ("brightness", "contrast", "saturation")],
        ("hue", (-0.5, -0.13, 0.02, 0.4)),
    ],
)
def test_color_jitter_at_fixed_amounts(rows, images, name, amounts):
    for amount in amounts:
        jittered = each(rows.take(4).color_jitter("image", **{name: (amount, amount)}))
        for actual, image in zip(jittered, images[:4], strict=True):
            assert error(actual, getattr(F, f"adjust_{name}")(image, amount)) < TOLERANCE


def test_color_jitter_draws(images):
    image, settings = F.resize(images[1], [8, 8]), (0.6, 0.5, 0.7, 0.2)
    ours = whole(copies(image, DRAWS).color_jitter("image", *settings))["image"]
    jitter = T.ColorJitter(*settings)
    theirs = np.stack([jitter(image) for _ in range(DRAWS)])

    def summary(batch):
        return np.column_stack([batch.mean((1, 2)), batch.std((1, 2)), batch.std(3).mean((1, 2))])

    assert_columns_alike(summary(ours), summary(theirs))


@pytest.mark.parametrize("magnitude", [2, 9, 30])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_each_rand_augment_operation_and_its_share(magnitude, mode):
    image = opened(picture(5, (75, 48))).point(lambda level: 20 + level * 3 // 4).convert(mode)
    choices = list(operations(image, magnitude))
    possible = np.stack([np.atleast_3d(apply(image, choice)) for choice in choices])
    rows = copies(np.atleast_3d(image), DRAWS).rand_augment("image", 1, magnitude)
    shares = Counter()
    for result, times in Counter(map(bytes, whole(rows)["image"])).items():
        actual = np.frombuffer(result, np.uint8).reshape(possible.shape[1:])
        errors = [error(actual, expected) for expected in possible]
        assert min(errors) < TOLERANCE, choices[np.argmin(errors)]
        shares[np.argmin(errors)] += times / DRAWS
    # Some choices give the same picture, as saturation does for grey.
    signs, expected = Counter(name for name, _ in choices), Counter()
    for (name, _), result in zip(choices, possible, strict=True):
        expected[np.argmin([error(result, other) for other in possible])] += 1 / 14 / signs[name]
    assert shares == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("height", "width"), [(40, 48), (48, 9)])
def test_random_resized_crop_draws(height, width):
    arrays = {"image": np.zeros((1, height, width), np.uint8)}
    rows = fb.from_arrays(arrays | {"mask": coordinates(height, width)[None]}).repeat(DRAWS)
    masks = whole(rows.random_resized_crop("image", 48, masks=["mask"]))["mask"]
    image, draw = torch.zeros(1, height, width), T.RandomResizedCrop.get_params
    theirs = [draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(DRAWS)]
    assert_columns_alike(list(map(box_of, masks)), theirs)


@pytest.mark.parametrize("value", [0, (1.5, -2, 3)])
def test_random_erasing_and_its_draws(value):
    image = torch.rand(3, 24, 30) + 10

    def box(result):
        changed = np.argwhere((result != image.numpy()).any(0))
        return box_of(changed[None]) if len(changed) else (-1, -1, 0, 0)

    rows = copies(image.permute(1, 2, 0), DRAWS).channels_first("image")
    ours = whole(rows.random_erasing("image", p=0.8, value=value))["image"]
    fill = torch.tensor(value).reshape(-1, 1, 1)
    for actual in ours[:100]:
        assert error(actual, F.erase(image, *box(actual), fill)) == 0
    erase = T.RandomErasing(p=0.8, value=value)
    assert_columns_alike(list(map(box, ours)), [box(erase(image).numpy()) for _ in range(DRAWS)])


def test_random_erasing_with_noise():
    rows = copies(np.full((24, 30, 3), 99, np.float32), 50)
    ours = whole(rows.random_erasing("image", p=1, value="random"))["image"]
    assert_alike(ours[ours != 99], torch.randn(20_000).numpy())
