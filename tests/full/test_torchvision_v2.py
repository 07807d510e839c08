"""Boxes, masks, blur and MixUp, against torchvision's v2 transforms."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import forebay as fb
from support.data import photos, picture, whole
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

# Masks are resized as Pillow images: on tensors, torchvision's nearest is off by half a pixel.
NEAREST = v2.InterpolationMode.NEAREST
HEIGHT, WIDTH = 60, 84
EDGES = torch.tensor([[3.5, 7, 40, 30], [60, 40, 84, 60], [0, 0, 5, 4], [30, 20, 50, 41.25]])
MASK = np.random.default_rng(0).integers(0, 20, (HEIGHT // 6, WIDTH // 6), np.uint8)
MASK = MASK.repeat(6, 0).repeat(6, 1)


pytestmark = pytest.mark.usefixtures("seeded_torch")


def boxes_in(box_format):
    boxes = tv_tensors.BoundingBoxes(EDGES, format="XYXY", canvas_size=(HEIGHT, WIDTH))
    return F.convert_bounding_box_format(boxes, new_format=box_format.upper())


def annotated(box_format, count=1):
    arrays = {
        "image": np.asarray(opened(picture(1, (WIDTH, HEIGHT)))),
        "mask": MASK,
        "places": coordinates(HEIGHT, WIDTH),
        "boxes": boxes_in(box_format).numpy(),
        "labels": np.arange(len(EDGES)),
    }
    return fb.from_arrays({name: own[None] for name, own in arrays.items()}).repeat(count)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_the_detection_recipe(box_format):
    moved = {"masks": ["mask", "places"], "boxes": ["boxes"], "box_format": box_format}
    rows = annotated(box_format, 60).random_resized_crop("image", (90, 120), **moved)
    rows = rows.random_flip("image", **moved).sanitize_boxes("boxes", labels=["labels"], min_size=2)
    sanitize, counts = v2.SanitizeBoundingBoxes(min_size=2), set()
    for record in rows:
        expected = {"boxes": boxes_in(box_format), "mask": Image.fromarray(MASK)}
        for name, own in expected.items():
            own = F.resized_crop(own, *box_of(record["places"]), [90, 120], NEAREST)
            expected[name] = F.horizontal_flip(own) if is_flipped(record["places"]) else own
        # Its rounding can leave an edge just outside the image, which would drop the box.
        edges = F.clamp_bounding_boxes(
            F.convert_bounding_box_format(expected["boxes"], new_format="XYXY")
        )
        kept = sanitize({"boxes": edges, "labels": torch.arange(len(EDGES))})
        np.testing.assert_allclose(record["boxes"], expected["boxes"][kept["labels"]], atol=1e-3)
        assert record["labels"].tolist() == kept["labels"].tolist()
        assert error(record["mask"], expected["mask"]) == 0
        counts.add(len(record["labels"]))
    assert len(counts) > 2


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda rows, **moved: rows.resize("image", 100, **moved), v2.Resize(100)),
        (
            lambda rows, **moved: rows.resize("image", 50, max_size=61, **moved),
            v2.Resize(50, max_size=61),
        ),
        (
            lambda rows, **moved: rows.center_crop("image", (31, 45), **moved),
            v2.CenterCrop((31, 45)),
        ),
        (lambda rows, **moved: rows.center_crop("image", 92, **moved), v2.CenterCrop(92)),
    ],
)
def test_fixed_geometry(ours, theirs):
    [record] = ours(annotated("xywh"), masks=["mask"], boxes=["boxes"], box_format="xywh")
    np.testing.assert_allclose(record["boxes"], theirs(boxes_in("xywh")), atol=1e-3)
    theirs.interpolation = NEAREST
    assert error(record["mask"], theirs(Image.fromarray(MASK))) == 0


def test_a_padded_crop_fills_the_mask():
    moved = {"masks": ["mask", "places"], "boxes": ["boxes"], "mask_fill": 255}
    for record in annotated("xyxy", 20).random_crop("image", 70, padding=12, **moved):
        y, x = np.argwhere(record["places"][..., 0] != 255)[0]
        top, left = record["places"][y, x] - (y, x) + 12
        for name, own in {"mask": tv_tensors.Mask(MASK), "boxes": boxes_in("xyxy")}.items():
            expected = F.crop(F.pad(own, [12], fill=255), int(top), int(left), 70, 70)
            assert error(record[name], expected) == 0


def test_masks_and_boxes_under_rand_augment():
    moved = {"masks": ["mask"], "boxes": ["boxes"], "mask_fill": 255}
    batch = whole(annotated("xyxy", 300).rand_augment("image", 1, 15, **moved))
    apply = v2.RandAugment()._apply_image_or_video_transform
    mask, possible = Image.fromarray(MASK), {MASK.tobytes(): EDGES}
    for choice in operations(mask, 15):
        if choice[0].startswith(("Shear", "Translate", "Rotate")):
            moved_mask = apply(mask, *choice, NEAREST, {"others": [255]})
            possible[moved_mask.tobytes()] = apply(
                boxes_in("xyxy"), *choice, NEAREST, {"others": None}
            )
    for actual, boxes in zip(batch["mask"], batch["boxes"], strict=True):
        np.testing.assert_allclose(boxes, possible[actual.tobytes()], atol=1e-2)
    assert len(set(map(bytes, batch["mask"]))) == len(possible) == 11


@pytest.mark.parametrize(("kernel", "sigma"), [(23, 0.1), (23, 2), (9, 1.3), ((3, 7), 5), (1, 1)])
def test_blur_at_fixed_parameters(kernel, sigma):
    for image in map(opened, photos(2)):
        for own in (image, image.convert("L"), image.crop((0, 0, 13, 12))):
            [record] = copies(np.atleast_3d(own), 1).gaussian_blur("image", kernel, sigma)
            expected = np.atleast_3d(v2.GaussianBlur(kernel, sigma)(own))
            assert error(record["image"], expected) < TOLERANCE / 5


def test_the_draws_of_a_dino_view():
    image = opened(picture(2, (10, 8)))
    rows = copies(image, DRAWS).color_jitter("image", 0.4, 0.4, 0.2, 0.1, p=0.8)
    rows = rows.random_grayscale("image", 0.2).gaussian_blur("image", 5, p=0.5)
    ours = whole(rows.random_solarize("image", p=0.2))["image"]
    jitter, blur = v2.ColorJitter(0.4, 0.4, 0.2, 0.1), v2.GaussianBlur(5)
    steps = [v2.RandomApply([jitter], 0.8), v2.RandomGrayscale(0.2), v2.RandomApply([blur], 0.5)]
    recipe = v2.Compose([*steps, v2.RandomSolarize(128, 0.2)])
    theirs = np.stack([recipe(image) for _ in range(DRAWS // 2)])

    def summary(batch):
        colour, edges = batch.std(3).mean((1, 2)), np.diff(batch.astype(int), axis=1).std((1, 2, 3))
        return np.column_stack([batch.mean((1, 2, 3)), colour, edges])

    assert_columns_alike(summary(ours), summary(theirs))


def mixed_pairs(**alphas):
    """Batches of a black and a white image."""
    images = np.stack([np.zeros((1, 20, 30), np.float32), np.ones((1, 20, 30), np.float32)])
    rows = fb.from_arrays({"image": images, "label": [0, 1]}).repeat(DRAWS // 2)
    return torch.from_numpy(images), list(rows.batch(2).mixup("image", "label", 2, **alphas))


@pytest.mark.parametrize("alpha", [0.2, 0.8, 3.0])
def test_mixup_and_its_draws(alpha):
    images, ours = mixed_pairs(alpha=alpha)
    mixup = v2.MixUp(alpha=alpha, num_classes=2)
    theirs = [mixup(images, torch.arange(2))[1][0, 0] for _ in ours]
    assert_alike([batch["label"][0, 0] for batch in ours], theirs)
    for batch in ours[:50]:
        expected = mixup.transform(
            images, {"lam": batch["label"][0, 0], "labels": None, "batch_size": 2}
        )
        assert error(batch["image"], expected) < 1e-6


def test_cutmix_and_its_draws():
    images, ours = mixed_pairs(alpha=0, cutmix_alpha=1)
    cutmix = v2.CutMix(num_classes=2)

    def summary(images, labels):
        pasted = np.argwhere(np.asarray(images[0, 0]))
        return [*(box_of(pasted[None]) if len(pasted) else [0] * 4), round(float(labels[0, 0]), 4)]

    theirs = [summary(*cutmix(images, torch.arange(2))) for _ in ours]
    assert_columns_alike([summary(batch["image"], batch["label"]) for batch in ours], theirs)
