"""The CPU that a later epoch of the imagenet recipe takes with decoded photos cached.

    python bench/cache.py DATA/imagenet [--photos 1000] [--path FOLDER]

The folder holds the TFRecord shards that make_data.py writes. Each epoch is read with one batch in
flight, so that next to none of its work is counted for another.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import forebay as fb

BATCH = 16
EPOCHS = 4


def epoch_costs(images: fb.Pipeline, photos: int) -> list[float]:
    """Microseconds of CPU for a photo, in each epoch."""
    crops = images.shuffle().random_resized_crop("image", 224).random_flip("image")
    costs = []
    with fb.Loader(crops.batch(BATCH), service="", threads=1, prefetch=1, memory="8GiB") as loader:
        len(loader)  # opens the data
        for _ in range(EPOCHS):
            start = time.process_time()
            assert sum(len(batch["label"]) for batch in loader) == photos
            costs.append((time.process_time() - start) / photos * 1e6)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", type=Path)
    parser.add_argument("--photos", type=int, default=1000)
    parser.add_argument("--path", type=Path, help="where to put the temporary cache folder")
    options = parser.parse_args()

    features = {"image": fb.FixedLen([], "bytes"), "label": fb.FixedLen([], "int64")}
    records = fb.read_tfrecord(options.shards).take(options.photos).parse_example(features)
    images = records.decode_image("image")
    print(f"{'cache':8}{'first µs':>10}{'later µs':>10}{'later/first':>13}{'later/uncached':>16}")
    with tempfile.TemporaryDirectory(dir=options.path) as folder:
        variants = {"none": images, "memory": images.cache(), "folder": images.cache(folder)}
        uncached = None
        for name, pipeline in variants.items():
            first, *others = epoch_costs(pipeline, options.photos)
            later = statistics.median(others)
            uncached = uncached or later
            print(
                f"{name:8}{first:10.0f}{later:10.0f}{later / first:13.2f}{later / uncached:16.2f}"
            )


if __name__ == "__main__":
    main()
