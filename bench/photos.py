"""Each kind of photo, against OpenCV: `photos.py --data DIR`.

Both sides decode the same files, cut a random crop, resize it to 224 and flip half, in alternating
rounds. OpenCV does not antialias. The figure is CPU time on all threads, the median of the rounds.
The files are the photos of make_data.py, saved again as each kind. For 12 megapixels, sixteen are
enlarged and tiled, and OpenCV decodes at a quarter, the least that most crops can do with.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from loaders import SIZE, random_crop
from PIL import Image

import forebay as fb

LARGE = (4000, 3000)
TILES = 4  # along each side of a large photo
BATCH = 16


@dataclass(frozen=True)
class Kind:
    name: str
    suffix: str
    saving: dict[str, Any] = field(default_factory=dict)  # Pillow's options
    records: int = 512  # in a round
    large: bool = False
    draft: bool = False


KINDS = [
    Kind("baseline JPEG", "jpg", {"quality": 90}, records=2048),
    Kind("progressive JPEG", "jpg", {"quality": 90, "progressive": True}),
    Kind("lossy WebP", "webp", {"quality": 80}),
    Kind("PNG", "png"),
    Kind("12 MP JPEG", "jpg", {"quality": 90}, records=96, large=True),
    Kind("12 MP JPEG, draft", "jpg", {"quality": 90}, records=96, large=True, draft=True),
]


def tiled(photos: list[Image.Image]) -> Iterator[Image.Image]:
    width, height = LARGE[0] // TILES, LARGE[1] // TILES
    for first in range(0, len(photos), TILES**2):
        large = Image.new("RGB", LARGE)
        for tile, photo in enumerate(islice(cycle(photos), first, first + TILES**2)):
            corner = (tile % TILES * width, tile // TILES * height)
            large.paste(photo.resize((width, height), Image.Resampling.BICUBIC), corner)
        yield large


def save(kind: Kind, photos: list[Image.Image], folder: Path) -> list[Path]:
    paths = []
    for index, image in enumerate(tiled(photos) if kind.large else photos):
        paths.append(folder / f"{index:04}.{kind.suffix}")
        image.save(paths[-1], **kind.saving)
    return paths


def with_forebay(kind: Kind, paths: list[Path], seed: int) -> None:
    pipeline = (
        fb.read_files(paths)
        .repeat()
        .decode_image("data", draft=kind.draft)
        .random_resized_crop("data", SIZE)
        .random_flip("data")
        .select("data")
        .batch(BATCH)
        .take(kind.records // BATCH)
    )
    with fb.Loader(pipeline, service="", seed=seed, rank=0, world_size=1) as loader:
        records = sum(len(batch["data"]) for batch in loader)
    assert records == kind.records


def with_opencv(kind: Kind, paths: list[Path], seed: int) -> None:
    random.seed(seed)
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    if kind.large:
        # The flag for colour at a quarter would ask for BGR as well.
        flags |= cv2.IMREAD_REDUCED_GRAYSCALE_4
    for path in islice(cycle(paths), kind.records):
        image = cv2.imdecode(np.fromfile(path, np.uint8), flags)
        assert image is not None
        x, y, w, h = random_crop(image.shape[1], image.shape[0])
        image = cv2.resize(image[y : y + h, x : x + w], (SIZE, SIZE))
        if random.random() < 0.5:
            cv2.flip(image, 1)


def microseconds_per_record(
    load: Callable[[Kind, list[Path], int], None], kind: Kind, paths: list[Path], seed: int
) -> float:
    """Counts opening and closing too."""
    start = time.process_time()
    load(kind, paths, seed)
    return 1e6 * (time.process_time() - start) / kind.records


def compare_photos(data: Path, rounds: int, count: int = 64) -> None:
    cv2.setNumThreads(0)
    sources = sorted((data / "files").glob("*/*.jpg"))
    photos = []
    for path in random.Random(0).sample(sources, min(count, len(sources))):
        photos.append(Image.open(path).convert("RGB"))
        photos[-1].info.clear()
    print(f"{'CPU µs per record':20}{'forebay':>10}{'OpenCV':>10}{'ratio':>8}")
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            paths = save(kind, photos, Path(folder))
            ours, theirs = [], []
            for seed in range(rounds):
                ours.append(microseconds_per_record(with_forebay, kind, paths, seed))
                theirs.append(microseconds_per_record(with_opencv, kind, paths, seed))
        own, peer = statistics.median(ours), statistics.median(theirs)
        print(f"{kind.name:20}{own:10.0f}{peer:10.0f}{peer / own:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    parser.add_argument("--photos", type=int, default=64, help="how many to use")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    compare_photos(args.data, args.rounds, args.photos)


if __name__ == "__main__":
    main()
