"""Whole recipes in built-in stages, against their usual code: `recipes.py [RECIPE...] --data DIR`.

The image recipes run against torchvision's v2 transforms on Pillow, and the recommender against
tf.data. Both sides read the same files in this process, in alternating rounds, and make the same
batches. The figure is CPU time on all threads. torchvision runs with no DataLoader, so it pays
nothing for passing batches between processes.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

import forebay as fb

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = v2.InterpolationMode.BICUBIC
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CLASSES = 1000
BLUR_KERNEL = 9
Record = dict[str, Any]


class Recipe(NamedTuple):
    batch_size: int
    batches: int  # in a round
    ours: Callable[[Path, int], fb.Pipeline]
    theirs: Callable[[Path, int], Iterable[Any]]


# Inputs


def write_annotations(data: Path, folder: Path) -> None:
    """A table of the photos, each with a class, seven boxes and a mask of 21 classes."""
    rng, lines = np.random.default_rng(0), []
    for number, path in enumerate(sorted(data.glob("files/*/*.jpg"))[:250]):
        size, mask = Image.open(path).size, folder / f"{number}.png"
        classes = Image.fromarray(rng.integers(0, 21, (6, 8), np.uint8))
        classes.resize(size, Image.Resampling.NEAREST).save(mask)
        boxes = np.sort(rng.random((7, 2, 2)) * size, 1).reshape(7, 4).tolist()
        record = {"image": str(path), "label": number, "mask": str(mask)}
        lines.append(json.dumps(record | {"boxes": boxes, "labels": list(range(7))}))
    (folder / "photos.jsonl").write_text("\n".join(lines))


def photos(folder: Path, *fields: str) -> fb.Pipeline:
    rows = fb.read_jsonl(folder / "photos.jsonl").select("image", *fields).shuffle().repeat()
    return rows.load_file("image").decode_image("image")


def floats(rows: fb.Pipeline, field: str = "image") -> fb.Pipeline:
    return rows.normalize(field, MEAN, STD).channels_first(field)


def pillow_batches(
    folder: Path,
    size: int,
    transform: Callable[[Image.Image, Record], Any],
    collate: Callable[[list[Any]], Any] = default_collate,
) -> Iterator[Any]:
    records = list(map(json.loads, (folder / "photos.jsonl").read_text().splitlines()))
    while True:
        picks = random.choices(records, k=size)
        yield collate([transform(Image.open(own["image"]).convert("RGB"), own) for own in picks])


def classified(folder: Path, size: int, *steps: Any) -> Iterator[Any]:
    transform = v2.Compose(steps)
    return pillow_batches(folder, size, lambda image, own: (transform(image), own["label"]))


# Classification


def resnet(folder: Path, size: int) -> fb.Pipeline:
    crops = photos(folder, "label").random_resized_crop("image", 224).random_flip("image")
    return floats(crops.rand_augment("image")).random_erasing("image", p=0.1).batch(size)


def resnet_torchvision(folder: Path, size: int) -> Iterator[Any]:
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandAugment()]
    return classified(folder, size, *steps, *TO_FLOATS, v2.RandomErasing(0.1))


def timm(folder: Path, size: int) -> fb.Pipeline:
    crops = photos(folder, "label").random_resized_crop("image", 224, interpolation="bicubic")
    images = floats(crops.random_flip("image").rand_augment("image"))
    batches = images.random_erasing("image", p=0.25, value="random").batch(size)
    return batches.mixup("image", "label", CLASSES, alpha=0.8, cutmix_alpha=1)


def timm_torchvision(folder: Path, size: int) -> Iterator[Any]:
    crop = [v2.RandomResizedCrop(224, interpolation=BICUBIC), v2.RandomHorizontalFlip()]
    steps = [*crop, v2.RandAugment(), *TO_FLOATS, v2.RandomErasing(0.25, value="random")]
    mix = v2.RandomChoice(
        [v2.MixUp(alpha=0.8, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)]
    )
    return (mix(*batch) for batch in classified(folder, size, *steps))


def clip(folder: Path, size: int) -> fb.Pipeline:
    images = photos(folder, "label").resize("image", 224, interpolation="bicubic")
    return floats(images.center_crop("image", 224)).batch(size)


def clip_torchvision(folder: Path, size: int) -> Iterator[Any]:
    return classified(folder, size, v2.Resize(224, BICUBIC), v2.CenterCrop(224), *TO_FLOATS)


# Several views


class View(NamedTuple):
    size: int
    scale: tuple[float, float]
    jitter: tuple[float, float, float, float]
    blur: float
    solarize: float = 0

    def ours(self, rows: fb.Pipeline, field: str) -> fb.Pipeline:
        rows = rows.copy("image", field)
        rows = rows.random_resized_crop(field, self.size, scale=self.scale, interpolation="bicubic")
        rows = rows.random_flip(field).color_jitter(field, *self.jitter, p=0.8)
        rows = rows.random_grayscale(field, 0.2).gaussian_blur(field, BLUR_KERNEL, p=self.blur)
        return floats(rows.random_solarize(field, p=self.solarize), field)

    def theirs(self) -> Any:
        crop = v2.RandomResizedCrop(self.size, self.scale, interpolation=BICUBIC)
        colours = [v2.RandomApply([v2.ColorJitter(*self.jitter)], 0.8), v2.RandomGrayscale(0.2)]
        blur = v2.RandomApply([v2.GaussianBlur(BLUR_KERNEL)], self.blur)
        solarize = v2.RandomSolarize(128, self.solarize)
        return v2.Compose([crop, v2.RandomHorizontalFlip(), *colours, blur, solarize, *TO_FLOATS])


def of_views(size: int, batches: int, views: list[View]) -> Recipe:
    def ours(folder: Path, size: int) -> fb.Pipeline:
        rows, fields = photos(folder), [f"view{number}" for number in range(len(views))]
        for field, view in zip(fields, views, strict=True):
            rows = view.ours(rows, field)
        return rows.select(*fields).batch(size)

    def theirs(folder: Path, size: int) -> Iterator[Any]:
        transforms = [view.theirs() for view in views]
        return pillow_batches(folder, size, lambda image, _: [own(image) for own in transforms])

    return Recipe(size, batches, ours, theirs)


MILD = (0.4, 0.4, 0.2, 0.1)
SIMCLR = [View(224, (0.08, 1), (0.8, 0.8, 0.8, 0.2), blur=0.5)] * 2
DINO = [View(224, (0.4, 1), MILD, blur=1), View(224, (0.4, 1), MILD, blur=0.1, solarize=0.2)]
DINO += [View(96, (0.05, 0.4), MILD, blur=0.5)] * 8


# Detection and segmentation


def detection(folder: Path, size: int) -> fb.Pipeline:
    rows = photos(folder, "boxes", "labels").random_flip("image", boxes=["boxes"])
    rows = rows.resize("image", 800, max_size=1333, boxes=["boxes"])
    rows = floats(rows.sanitize_boxes("boxes", labels=["labels"]))
    return rows.batch(size, pad={"image": 0})


def detection_torchvision(folder: Path, size: int) -> Iterator[Any]:
    steps = [v2.RandomHorizontalFlip(), v2.Resize(800, max_size=1333), v2.SanitizeBoundingBoxes()]
    recipe = v2.Compose([*steps, *TO_FLOATS])

    def transform(image: Image.Image, own: Record) -> Any:
        boxes = tv_tensors.BoundingBoxes(own["boxes"], format="XYXY", canvas_size=image.size[::-1])
        return recipe(image, {"boxes": boxes, "labels": torch.tensor(own["labels"])})

    def pad(pairs: list[Any]) -> Any:
        images, targets = zip(*pairs, strict=True)
        batch = torch.zeros(size, *np.max([image.shape for image in images], 0))
        for image, out in zip(images, batch, strict=True):
            out[:, : image.shape[1], : image.shape[2]] = image
        return batch, targets

    return pillow_batches(folder, size, transform, pad)


def segmentation(folder: Path, size: int) -> fb.Pipeline:
    moved: dict[str, Any] = {"masks": ["mask"], "mask_fill": 255}
    rows = photos(folder, "mask").load_file("mask").decode_image("mask", mode="unchanged")
    rows = rows.resize("image", 520, **moved).random_crop("image", 480, **moved)
    return floats(rows.random_flip("image", **moved)).cast("mask", "int64").batch(size)


def segmentation_torchvision(folder: Path, size: int) -> Iterator[Any]:
    recipe = v2.Compose([v2.Resize(520), v2.RandomCrop(480), v2.RandomHorizontalFlip(), *TO_FLOATS])

    def transform(image: Image.Image, own: Record) -> Any:
        pixels, mask = recipe(image, tv_tensors.Mask(Image.open(own["mask"])))
        return pixels, mask.long()

    return pillow_batches(folder, size, transform)


# A recommender, on records like Criteo's with a history of items

DENSE, SPARSE = [f"I{n}" for n in range(13)], [f"C{n}" for n in range(26)]
ITEMS, BUCKETS = [f"item-{number}" for number in range(100_000)], 1_000_000


def write_clicks(folder: Path) -> None:
    import tensorflow as tf

    rng = random.Random(0)
    with tf.io.TFRecordWriter(str(folder / "clicks.tfrecord")) as writer:
        for _ in range(1 << 16):
            example = tf.train.Example()
            features = example.features.feature
            for name in DENSE:
                features[name].float_list.value.append(rng.gauss(3, 2))
            for name in SPARSE:
                features[name].bytes_list.value.append(rng.randbytes(4).hex().encode())
            history = rng.choices(ITEMS, k=rng.randrange(1, 20))
            features["history"].bytes_list.value.extend(map(str.encode, history))
            features["label"].int64_list.value.append(rng.randrange(2))
            writer.write(example.SerializeToString())
    (folder / "items.txt").write_text("\n".join(ITEMS))


def recommender(folder: Path, size: int) -> fb.Pipeline:
    features: dict[str, Any] = {"history": fb.VarLen("bytes"), "label": fb.FixedLen([], "int64")}
    features |= dict.fromkeys(DENSE, fb.FixedLen([], "float32"))
    features |= dict.fromkeys(SPARSE, fb.FixedLen([], "bytes"))
    rows = fb.read_tfrecord(folder / "clicks.tfrecord").shuffle().repeat().parse_example(features)
    for name in SPARSE:
        rows = rows.hash(name, BUCKETS)
    rows = rows.lookup("history", folder / "items.txt", default=-1)
    return rows.stack(DENSE, "dense").normalize("dense", 3, 2).batch(size)


def recommender_tf(folder: Path, size: int) -> Iterable[Any]:
    import tensorflow as tf

    fixed = tf.io.FixedLenFeature
    features = {"history": tf.io.RaggedFeature(tf.string), "label": fixed([], tf.int64)}
    features |= dict.fromkeys(DENSE, fixed([], tf.float32))
    features |= dict.fromkeys(SPARSE, fixed([], tf.string))
    lines = tf.lookup.KeyValueTensorInitializer(ITEMS, tf.range(len(ITEMS), dtype=tf.int64))
    items = tf.lookup.StaticHashTable(lines, -1)

    def prepare(records: Any) -> Record:
        batch = tf.io.parse_example(records, features)
        batch |= {name: tf.strings.to_hash_bucket_fast(batch[name], BUCKETS) for name in SPARSE}
        dense = tf.stack([batch.pop(name) for name in DENSE], 1)
        return batch | {"dense": (dense - 3) / 2, "history": items.lookup(batch["history"])}

    records = tf.data.TFRecordDataset(str(folder / "clicks.tfrecord")).repeat().shuffle(10_000)
    yield from records.batch(size).map(prepare, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


RECIPES = {
    "resnet": Recipe(64, 16, resnet, resnet_torchvision),
    "timm": Recipe(64, 16, timm, timm_torchvision),
    "clip": Recipe(64, 16, clip, clip_torchvision),
    "simclr": of_views(32, 12, SIMCLR),
    "dino": of_views(32, 8, DINO),
    "detection": Recipe(8, 32, detection, detection_torchvision),
    "segmentation": Recipe(16, 32, segmentation, segmentation_torchvision),
    "recommender": Recipe(4096, 192, recommender, recommender_tf),
}


def forebay_batches(recipe: Recipe, folder: Path, seed: int) -> Iterator[Any]:
    pipeline = recipe.ours(folder, recipe.batch_size).take(recipe.batches)
    with fb.Loader(pipeline, service="", seed=seed, rank=0, world_size=1) as loader:
        yield from loader


def microseconds_per_record(recipe: Recipe, batches: Iterable[Any]) -> float:
    """Counts opening and closing too."""
    start = time.process_time()
    count = sum(1 for _ in batches)
    assert count == recipe.batches
    return 1e6 * (time.process_time() - start) / (count * recipe.batch_size)


def compare_recipe(name: str, folder: Path, rounds: int) -> None:
    recipe, ours, theirs = RECIPES[name], [], []
    for seed in range(rounds):
        random.seed(seed)
        torch.manual_seed(seed)
        ours.append(microseconds_per_record(recipe, forebay_batches(recipe, folder, seed)))
        batches = islice(recipe.theirs(folder, recipe.batch_size), recipe.batches)
        theirs.append(microseconds_per_record(recipe, batches))
    own, peer = statistics.median(ours), statistics.median(theirs)
    print(f"{name:20}{own:10.2f}{peer:10.2f}{own / peer:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"some of {', '.join(RECIPES)}; all by default")
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    names = args.recipes or list(RECIPES)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_annotations(args.data.resolve(), Path(folder))
        if "recommender" in names:
            write_clicks(Path(folder))
        print(f"{'CPU µs per record':20}{'forebay':>10}{'peer':>10}{'share':>8}")
        for name in names:
            compare_recipe(name, Path(folder), args.rounds)


if __name__ == "__main__":
    main()
