"""Users' own data sets, beside PyTorch's DataLoader: `own_dataset.py WORKLOAD LOADER --data DIR`.

    dataset  torchvision's ImageFolder on Pillow: random resized crop, flip, normalised float32
    trivial  a TensorDataset of 16 floats and a label, in batches of 256
    table    the photos as uint8 crops: from their folder, or from a CSV of paths with load_file

It prints what loaders.py prints, on the data of make_data.py. `compare.py WORKLOAD LOADER...` runs
several in turn. Each loader has as many Python processes as there are cores.
"""

import argparse
import itertools
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from loaders import CORES, Batches, exit_with_children, labelled_files, measure, start_forebay
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import forebay as fb

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH_SIZES = {"dataset": 64, "trivial": 256}


def make(workload: str, data: Path) -> Any:
    if workload == "trivial":
        return TensorDataset(torch.randn(1 << 20, 16), torch.arange(1 << 20))
    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    to_floats = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return ImageFolder(data / "files", transforms.Compose(crop + to_floats))


def endless_sampler(length: int) -> Iterator[int]:
    """One endless epoch, so that a DataLoader's workers neither restart nor run dry."""
    return itertools.chain.from_iterable(torch.randperm(length).tolist() for _ in itertools.count())


def data_loader(workload: str, data: Path, workers: int = CORES) -> Batches:
    dataset = make(workload, data)
    sampler = endless_sampler(len(dataset))
    yield from DataLoader(dataset, BATCH_SIZES[workload], sampler=sampler, num_workers=workers)


def wrapped(workload: str, data: Path) -> fb.Pipeline:
    records = fb.from_dataset("own_dataset:make", kwargs={"workload": workload, "data": data})
    return records.shuffle().repeat().batch(BATCH_SIZES[workload])


def crops(photos: fb.Pipeline) -> fb.Pipeline:
    images = photos.shuffle().repeat().decode_image("image").select("image", "label")
    return images.random_resized_crop("image", 224).random_flip("image")


def built_in(_: str, data: Path) -> fb.Pipeline:
    floats = crops(fb.read_image_folder(data / "files")).normalize("image", MEAN, STD)
    return floats.channels_first("image").batch(BATCH_SIZES["dataset"])


def folder(_: str, data: Path) -> fb.Pipeline:
    return crops(fb.read_image_folder(data / "files")).batch(64)


def table(_: str, data: Path) -> fb.Pipeline:
    rows = "".join(f"{path},{label}\n" for path, label in labelled_files(data))
    (data / "paths.csv").write_text("image,label\n" + rows)
    return crops(fb.read_csv(data / "paths.csv").load_file("image")).batch(64)


def forebay(
    build: Callable[[str, Path], fb.Pipeline], workload: str, data: Path, *, service: bool
) -> Batches:
    os.environ["FOREBAY_ALLOW_PYTHON"] = "own_dataset"
    os.chdir(Path(__file__).parent)  # where a worker finds this module
    address = start_forebay(data) if service else ""
    yield from fb.Loader(build(workload, data), service=address, output="torch")


LOADERS: dict[str, Callable[[str, Path], Batches]] = {
    "torch": data_loader,
    "torch-no-workers": partial(data_loader, workers=0),
}
PIPELINES = {"forebay": wrapped, "built-in": built_in, "folder": folder, "load-file": table}
for name, build in PIPELINES.items():
    LOADERS[name] = partial(forebay, build, service=False)
    LOADERS[f"{name}-service"] = partial(forebay, build, service=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=["dataset", "trivial", "table"])
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    parser.add_argument("--seconds", type=float, default=6.0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    batches = LOADERS[args.loader](args.workload, args.data.resolve())
    print(json.dumps(measure(batches, args.seconds)), flush=True)
    exit_with_children()


if __name__ == "__main__":
    main()
