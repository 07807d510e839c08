"""The ImageNet training recipe with RandAugment, against torchvision: `augment.py --data DIR`.

Both read the same JPEG files in this process, in alternating rounds, and make the same float32
batches. The figure is CPU time on all threads. torchvision runs with no DataLoader, so it pays
nothing for passing batches between processes.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torchvision import datasets, transforms
from torchvision.transforms import v2

import forebay as fb

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH = 64
ERASING = 0.1


def forebay_batches(photos: Path, count: int, seed: int) -> Iterator[Any]:
    pipeline = (
        fb.read_image_folder(photos)
        .shuffle()
        .repeat()
        .decode_image("image")
        .random_resized_crop("image", 224)
        .random_flip("image")
        .rand_augment("image")
        .normalize("image", MEAN, STD)
        .random_erasing("image", p=ERASING)
        .channels_first("image")
        .select("image", "label")
        .batch(BATCH)
        .take(count)
    )
    with fb.Loader(pipeline, service="", seed=seed, rank=0, world_size=1) as loader:
        yield from islice(loader, count)


def torchvision_batches(photos: Path, count: int, seed: int, api: Any) -> Iterator[Any]:
    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, True)] if api is v2 else [api.ToTensor()]
    steps = [api.RandomResizedCrop(224), api.RandomHorizontalFlip(), api.RandAugment(), *to_float]
    recipe = api.Compose([*steps, api.Normalize(MEAN, STD), api.RandomErasing(ERASING)])
    folder, order = datasets.ImageFolder(photos, recipe), random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(count):
        picks = order.choices(range(len(folder)), k=BATCH)
        yield torch.utils.data.default_collate([folder[pick] for pick in picks])


def milliseconds_per_record(batches: Iterator[Any]) -> float:
    """Counts opening and closing too, and so any batches that were made ahead and not used."""
    start = time.process_time()
    records = BATCH * sum(1 for _ in batches)
    return 1000 * (time.process_time() - start) / records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    parser.add_argument("--batches", type=int, default=30, help=f"of {BATCH}, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    photos, count = args.data / "files", args.batches
    loaders = {
        "forebay": lambda seed: forebay_batches(photos, count, seed),
        "torchvision": lambda seed: torchvision_batches(photos, count, seed, transforms),
        "torchvision v2": lambda seed: torchvision_batches(photos, count, seed, v2),
    }
    rounds = [
        {name: milliseconds_per_record(batches(seed)) for name, batches in loaders.items()}
        for seed in range(args.rounds)
    ]
    medians = {name: statistics.median(figures[name] for figures in rounds) for name in loaders}
    print(f"{'':16}{'CPU ms per record':>20}{'forebay / this':>18}")
    for name, cost in medians.items():
        print(f"{name:16}{cost:20.2f}{medians['forebay'] / cost:18.2f}")


if __name__ == "__main__":
    main()
