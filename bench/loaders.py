"""Measure one loader on one workload: `loaders.py WORKLOAD LOADER --data DIR --seconds N`.

Prints one JSON line. DIR comes from make_data.py. Peers are imported lazily, so
each can live in its own environment; `measure` needs only psutil. Linux only.
tf.data service listens on every interface: run it in a loopback-only namespace.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

Batches = Iterator[Any]  # each batch is a tuple or dict of numpy arrays
CORES = len(os.sched_getaffinity(0))
SIZE, AREA, RATIO = 224, (0.08, 1.0), (3 / 4, 4 / 3)
MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
STD = np.array([0.229, 0.224, 0.225], np.float32) * 255
# Whole-image constants: broadcasting over a last axis of 3 is much slower.
SCALE, SHIFT = np.tile(1 / STD, (SIZE, SIZE, 1)), np.tile(-MEAN / STD, (SIZE, SIZE, 1))
WORKLOADS = {  # shape and type of a batch's first array
    "imagenet": ((64, SIZE, SIZE, 3), "uint8"),
    "imagenet-f32": ((64, SIZE, SIZE, 3), "float32"),
    "cifar": ((128, 32, 32, 3), "float32"),
    "tabular": ((4096,), "int64"),
    "transport": ((64, SIZE * SIZE * 3), "uint8"),
}


# Measuring


def tree_sum(read: Callable[[psutil.Process], float]) -> float:
    """Sum a reading over this process and all its descendants."""
    me, total = psutil.Process(), 0.0
    for process in [me, *me.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += read(process)
    return total


def cpu_s() -> float:
    """User + system time of the process tree, including children that have exited."""
    return tree_sum(lambda process: sum(process.cpu_times()[:4]))


def arrays(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return list(batch) if isinstance(batch, tuple | list) else [batch]


def measure(batches: Iterable[Any], seconds: float, warmup: float = 2.0) -> dict[str, float]:
    """Drain an endless stream of batches (arrays, or tuples or dicts of arrays).

    CPU (user + system) and memory (PSS) cover this process and its descendants,
    so start any servers as children. Rates cover `seconds` after the warm-up.
    """
    stream = iter(batches)
    first = arrays(next(stream))
    started = psutil.Process().create_time() - psutil.boot_time()
    first_batch_s = time.clock_gettime(time.CLOCK_BOOTTIME) - started
    first_batch_cpu_s = cpu_s()
    record_bytes = sum(array.nbytes for array in first) / len(first[0])
    del first
    peak = 0.0

    def drain(duration: float) -> tuple[int, float, float]:
        nonlocal peak
        records, cpu = 0, -cpu_s()
        start, sampled = time.perf_counter(), 0.0
        while True:
            records += len(arrays(next(stream))[0])
            now = time.perf_counter()
            if now - start >= duration:
                return records, now - start, cpu + cpu_s()
            if now - sampled >= 1.0:  # reading PSS is slow; do not bill the loader for it
                before, sampled = time.thread_time(), now
                peak = max(peak, tree_sum(lambda process: process.memory_full_info().pss))
                cpu -= time.thread_time() - before

    drain(warmup)
    records, wall, cpu = drain(seconds)
    gb = records * record_bytes / 1e9
    return {
        "records_per_s": round(records / wall, 1),
        "cpu_s_per_1k": round(cpu / records * 1000, 7),
        "peak_mem_mb": round(peak / 1e6),
        "first_batch_s": round(first_batch_s, 2),
        "first_batch_cpu_s": round(first_batch_cpu_s, 2),
        "gb_per_s": round(gb / wall, 3),
        "cpu_s_per_gb": round(cpu / gb, 3),
        "cores_used": round(cpu / wall, 2),
    }


# Shared by the loaders


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def labelled_files(data: Path) -> list[tuple[str, int]]:
    return [(str(p), int(p.parent.name)) for p in sorted(data.glob("files/*/*.jpg"))]


def shards(folder: Path, suffix: str = "tfrecord") -> list[str]:
    return sorted(map(str, folder.glob(f"*.{suffix}")))


def load_cifar(data: Path) -> tuple[np.ndarray, np.ndarray]:
    return np.load(data / "cifar/images.npy"), np.load(data / "cifar/labels.npy")


def random_crop(width: int, height: int) -> tuple[int, int, int, int]:
    """Inception-style crop: (left, top, width, height)."""
    for _ in range(10):
        area = width * height * random.uniform(*AREA)
        ratio = math.exp(random.uniform(math.log(RATIO[0]), math.log(RATIO[1])))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return random.randint(0, width - w), random.randint(0, height - h), w, h
    side = min(width, height)
    return (width - side) // 2, (height - side) // 2, side, side


def finish(workload: str, image: np.ndarray) -> np.ndarray:
    """Normalize for the float32 workload."""
    if workload == "imagenet-f32":
        image = image.astype(np.float32, order="C")
        image *= SCALE
        image += SHIFT
    return image


def opencv_record(workload: str, item: tuple[str, int]) -> tuple[np.ndarray, int]:
    import cv2

    cv2.setNumThreads(0)
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.fromfile(item[0], np.uint8), flags)
    x, y, w, h = random_crop(image.shape[1], image.shape[0])
    image = cv2.resize(image[y : y + h, x : x + w], (SIZE, SIZE), interpolation=cv2.INTER_LINEAR)
    return finish(workload, cv2.flip(image, 1) if random.random() < 0.5 else image), item[1]


def cifar_batcher(data: Path) -> Callable[[Any], tuple[np.ndarray, np.ndarray]]:
    """Gather, flip and scale a whole batch of indices at once."""
    images, labels = load_cifar(data)
    pixels = images.view("V3")  # one item per pixel, so that flips move 3 bytes at a time

    def batch(indices: Any) -> tuple[np.ndarray, np.ndarray]:
        picked, flip = pixels[indices], np.random.random(len(indices)) < 0.5
        picked[flip] = picked[flip].take(np.arange(31, -1, -1), axis=2)
        return np.multiply(picked.view(np.uint8), 1 / 255, dtype=np.float32), labels[indices]

    return batch


# tf.data


def tf_dataset(workload: str, data: Path, antialias: bool = False) -> Any:
    import tensorflow as tf

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    integer = tf.io.FixedLenFeature([], tf.int64)
    image_spec = {"image": tf.io.FixedLenFeature([], tf.string), "label": integer}

    def records(name: str) -> Any:
        return tf.data.TFRecordDataset(shards(data / name)).repeat()

    def photo(record: Any) -> Any:
        row = tf.io.parse_single_example(record, image_spec)
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(row["image"]), tf.zeros([1, 0, 4]), min_object_covered=0,
            aspect_ratio_range=RATIO, area_range=AREA, max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )  # fmt: skip
        image = tf.io.decode_and_crop_jpeg(
            row["image"], tf.concat([begin[:2], size[:2]], 0), channels=3,
            dct_method="INTEGER_FAST", fancy_upscaling=False,
        )  # fmt: skip
        image = tf.image.resize(image, (SIZE, SIZE), antialias=antialias)
        if workload == "imagenet":
            return tf.image.random_flip_left_right(tf.cast(image, tf.uint8)), row["label"]
        return tf.image.random_flip_left_right(image) * SCALE + SHIFT, row["label"]

    def raw(batch: Any) -> Any:
        rows = tf.io.parse_example(batch, image_spec)
        return tf.io.decode_raw(rows["image"], tf.uint8), rows["label"]

    if workload == "cifar":
        images, labels = map(tf.constant, load_cifar(data))

        def gather(indices: Any) -> Any:
            picked = tf.gather(images, indices)
            flip = tf.random.uniform([128]) < 0.5
            picked = tf.raw_ops.Select(condition=flip, x=tf.reverse(picked, [2]), y=picked)
            return tf.cast(picked, tf.float32) * (1 / 255), tf.gather(labels, indices)

        ds = tf.data.Dataset.range(len(labels)).shuffle(10_000).repeat()
        ds = ds.batch(128, drop_remainder=True).map(gather, **parallel)
    elif workload == "tabular":
        spec = {f"C{i + 1}": integer for i in range(26)} | {"label": integer}
        spec |= {f"I{i + 1}": tf.io.FixedLenFeature([], tf.float32) for i in range(13)}
        ds = records("tabular").batch(4096, drop_remainder=True)
        ds = ds.map(lambda batch: tf.io.parse_example(batch, spec), **parallel)
    elif workload == "transport":
        ds = records("transport").batch(64, drop_remainder=True).map(raw, **parallel)
    else:
        ds = records("imagenet").map(photo, **parallel).batch(64, drop_remainder=True)
    return ds.prefetch(tf.data.AUTOTUNE)


def tf_local(workload: str, data: Path, antialias: bool = False) -> Batches:
    yield from tf_dataset(workload, data, antialias).as_numpy_iterator()


def tf_server(role: str, port: int) -> None:
    import tensorflow as tf

    service = tf.data.experimental.service
    if role == "dispatcher":
        service.DispatchServer(service.DispatcherConfig(port=port)).join()
    else:
        service.WorkerServer(service.WorkerConfig(f"localhost:{port}", "localhost:%port%")).join()


def tf_service(workload: str, data: Path, compression: str | None) -> Batches:
    port = free_port()
    spawn = multiprocessing.get_context("spawn")
    for role in ("dispatcher", "worker"):
        spawn.Process(target=tf_server, args=(role, port), daemon=True).start()
    import tensorflow as tf

    distribute = tf.data.experimental.service.distribute(
        "parallel_epochs", f"grpc://localhost:{port}", compression=compression
    )
    yield from tf_dataset(workload, data).apply(distribute).prefetch(2).as_numpy_iterator()


# The others


def torch_loader(workload: str, data: Path, pil: bool = False) -> Batches:
    import torch
    from PIL import Image
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler
    from torchvision import io
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    if workload == "cifar":  # whole batches in numpy, no worker processes
        sampler = BatchSampler(RandomSampler(range(50_000), num_samples=2**40), 128, True)
        rows: Any = range(50_000)
        yield from DataLoader(rows, batch_sampler=sampler, collate_fn=cifar_batcher(data))
        return
    files = labelled_files(data)
    augment = v2.Compose([v2.RandomResizedCrop(SIZE, AREA, RATIO), v2.RandomHorizontalFlip()])

    class Photos(torch.utils.data.Dataset):
        def __getitem__(self, index: int) -> tuple[Any, int]:
            path, label = files[index % len(files)]
            if pil:
                image = Image.open(path)
                pixels = np.array(augment(image if image.mode == "RGB" else image.convert("RGB")))
            else:
                image = io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)
                pixels = augment(image).permute(1, 2, 0).numpy()
            return torch.from_numpy(finish(workload, pixels)), label

    for images, labels in DataLoader(Photos(), 64, sampler=range(2**40), num_workers=CORES):
        yield images.numpy(), labels.numpy()


def dali(workload: str, data: Path, antialias: bool = False) -> Batches:
    from nvidia.dali import fn, pipeline_def, tfrecord, types

    @pipeline_def(batch_size=64, num_threads=CORES, device_id=None, seed=0)
    def photos() -> Any:
        row = fn.readers.tfrecord(
            path=shards(data / "imagenet"),
            index_path=shards(data / "imagenet", "idx"),
            features={
                "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
                "label": tfrecord.FixedLenFeature((), tfrecord.int64, -1),
            },
        )
        image = fn.decoders.image_random_crop(
            row["image"], device="cpu", random_area=AREA, random_aspect_ratio=RATIO,
            num_attempts=10, use_fast_idct=True,
        )  # fmt: skip
        image = fn.resize(image, size=(SIZE, SIZE), antialias=antialias)
        if workload == "imagenet":
            return fn.flip(image, horizontal=fn.random.coin_flip()), row["label"]
        image = fn.crop_mirror_normalize(
            image, mirror=fn.random.coin_flip(), mean=MEAN.tolist(), std=STD.tolist(),
            dtype=types.FLOAT, output_layout="HWC",
        )  # fmt: skip
        return image, row["label"]

    pipeline = photos()
    while True:
        yield tuple(np.asarray(output.as_tensor()) for output in pipeline.run())


def spdl_pipeline(workload: str, data: Path) -> Batches:
    from spdl.pipeline import PipelineBuilder

    load = partial(opencv_record, workload)

    def batch(items: list[tuple[str, int]]) -> tuple[np.ndarray, np.ndarray]:
        images, labels = zip(*map(load, items), strict=True)
        return np.stack(images), np.array(labels)

    builder = PipelineBuilder().add_source(itertools.cycle(labelled_files(data))).aggregate(64)
    pipeline = builder.pipe(batch, concurrency=CORES).add_sink(2).build(num_threads=CORES)
    with pipeline.auto_stop():
        yield from pipeline


def grain_dataset(workload: str, data: Path) -> Batches:
    import grain

    if workload == "cifar":
        ds = grain.MapDataset.range(50_000).shuffle(seed=0).repeat().batch(128)
        yield from ds.map(cifar_batcher(data)).to_iter_dataset(grain.ReadOptions(0, 0))
    else:
        ds = grain.MapDataset.source(labelled_files(data)).repeat()
        ds = ds.map(partial(opencv_record, workload)).batch(64)
        yield from ds.to_iter_dataset(grain.ReadOptions(CORES, CORES))


def turboloader_tar(workload: str, data: Path) -> Batches:
    import turboloader

    loader = turboloader.DataLoader(
        str(data / "tar/photos.tar"), batch_size=64, num_workers=CORES, image_size=SIZE,
        output_format="numpy", transform=turboloader.ImageNetNormalize(), train_aug=True,
        shuffle=True, drop_last=True,
    )  # fmt: skip
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        for images, meta in loader:
            yield images, np.asarray(meta["indices"])


# Forebay


def forebay_pipeline(workload: str, data: Path) -> Any:
    import forebay as fb

    integer = fb.FixedLen([], "int64")
    image_spec = {"image": fb.FixedLen([], "bytes"), "label": integer}

    def records(name: str) -> Any:
        return fb.read_tfrecord(shards(data / name)).shuffle().repeat()

    if workload == "cifar":
        images, labels = load_cifar(data)
        rows = fb.from_arrays({"image": images, "label": labels}).shuffle().repeat()
        return rows.random_flip("image").cast("image", "float32", scale=1 / 255).batch(128)
    if workload == "tabular":
        spec = {f"C{i + 1}": integer for i in range(26)} | {"label": integer}
        spec |= {f"I{i + 1}": fb.FixedLen([], "float32") for i in range(13)}
        return records("tabular").parse_example(spec).batch(4096)
    if workload == "transport":
        rows = records("transport").parse_example(image_spec)
        return rows.decode_raw("image", "uint8", [SIZE * SIZE * 3]).batch(64)
    rows = records("imagenet").parse_example(image_spec).decode_image("image")
    rows = rows.random_resized_crop("image", SIZE).random_flip("image")
    if workload == "imagenet-f32":
        rows = rows.normalize("image", (MEAN / 255).tolist(), (STD / 255).tolist())
    return rows.batch(64)


def forebay_embedded(workload: str, data: Path) -> Batches:
    import forebay as fb

    yield from fb.Loader(forebay_pipeline(workload, data))


def start_forebay(data: Path) -> str:
    """Start a dispatcher and a worker as children, and return the service's address."""
    command, address = str(Path(sys.executable).with_name("forebay")), f"127.0.0.1:{free_port()}"
    for role in (
        ["dispatcher", "--listen", address, "--allow", str(data)],
        ["worker", "--dispatcher", address],
    ):
        subprocess.Popen([command, *role], stdout=sys.stderr)
    return address


def forebay_service(workload: str, data: Path) -> Batches:
    import forebay as fb

    yield from fb.Loader(forebay_pipeline(workload, data), service=start_forebay(data))


PHOTOS, ALL = ("imagenet", "imagenet-f32"), tuple(WORKLOADS)
LOADERS: dict[str, tuple[Callable[[str, Path], Batches], tuple[str, ...]]] = {
    "forebay": (forebay_embedded, ALL),
    "forebay-service": (forebay_service, (*PHOTOS, "tabular", "transport")),
    "tf": (tf_local, ALL),
    "tf-antialias": (partial(tf_local, antialias=True), PHOTOS),
    "tf-service": (partial(tf_service, compression="AUTO"), ALL),
    "tf-service-uncompressed": (partial(tf_service, compression=None), ALL),
    "torch": (torch_loader, (*PHOTOS, "cifar")),
    "torch-pil": (partial(torch_loader, pil=True), PHOTOS),
    "dali": (dali, PHOTOS),
    "dali-antialias": (partial(dali, antialias=True), PHOTOS),
    "spdl": (spdl_pipeline, PHOTOS),
    "grain": (grain_dataset, (*PHOTOS, "cifar")),
    "turboloader": (turboloader_tar, ("imagenet-f32",)),
}


def checked(workload: str, batches: Batches) -> Batches:
    """Fail unless the loader delivers what the workload asks for."""
    shape, dtype = WORKLOADS[workload]
    for batch in batches:
        array = arrays(batch)[0]
        if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
            raise ValueError(f"want contiguous {shape} {dtype}, got {array.shape} {array.dtype}")
        yield batch


def exit_with_children() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch raises when its workers end
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(0)  # skip the peers' own teardown


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure one loader on one workload.")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    parser.add_argument("--seconds", type=float, default=6.0)
    parser.add_argument("--warmup", type=float, default=2.0)
    args = parser.parse_args()
    build, supported = LOADERS[args.loader]
    if args.workload not in supported:
        parser.error(f"{args.loader} runs only {', '.join(supported)}")
    if not (args.data / "transport").is_dir():  # built last
        parser.error(f"no data in {args.data}: run make_data.py first")
    batches = checked(args.workload, build(args.workload, args.data.resolve()))
    result = measure(batches, args.seconds, args.warmup)
    print(json.dumps({"workload": args.workload, "loader": args.loader} | result), flush=True)
    exit_with_children()


if __name__ == "__main__":
    main()
