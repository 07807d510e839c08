"""Build the benchmark data sets: `make_data.py --photos DIR --data DIR`.

Seeded and idempotent. TFRecords come from TensorFlow's own writer, so the
inputs are independent of any loader under test.

    imagenet/*.tfrecord   4 shards: "image" (JPEG bytes), "label" (int64)
    imagenet/*.idx        "offset length" per record (DALI needs these)
    files/LABEL/*.jpg     the same JPEGs, for loaders without a TFRecord reader
    cifar/*.npy           images 50,000 x 32 x 32 x 3 uint8, labels int64
    tabular/*.tfrecord    8 shards, 500,000 records: I1..I13 float, C1..C26 and label int64
    transport/*.tfrecord  4 shards: "image" (raw 224 x 224 x 3 uint8), "label" (int64)
"""

import argparse
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

SEED = 0
Row = dict[str, bytes | int | float]


def serialize(row: Row) -> bytes:
    example = tf.train.Example()
    for name, value in row.items():
        feature = example.features.feature[name]
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
        elif isinstance(value, float):
            feature.float_list.value.append(value)
        else:
            feature.int64_list.value.append(value)
    return example.SerializeToString(deterministic=True)


def write_shards(out: Path, rows: Iterable[Row], shards: int) -> list[list[int]]:
    """Write rows round-robin; return each shard's framed record sizes."""
    writers = [tf.io.TFRecordWriter(str(out / f"{i:02}.tfrecord")) for i in range(shards)]
    sizes: list[list[int]] = [[] for _ in writers]
    for i, row in enumerate(rows):
        record = serialize(row)
        writers[i % shards].write(record)
        sizes[i % shards].append(len(record) + 16)  # length and two checksums
    for writer in writers:
        writer.close()
    return sizes


def imagenet(out: Path, photos: list[Path]) -> None:
    order = np.random.default_rng(SEED).permutation(len(photos)).tolist()
    rows: Iterable[Row] = ({"image": photos[i].read_bytes(), "label": i} for i in order)
    for shard, sizes in enumerate(write_shards(out, rows, 4)):
        np.savetxt(out / f"{shard:02}.idx", np.c_[np.cumsum(sizes) - sizes, sizes], fmt="%d")


def files(out: Path, photos: list[Path]) -> None:
    for label, photo in enumerate(photos):
        folder = out / f"{label:04}"
        folder.mkdir()
        shutil.copyfile(photo, folder / f"{photo.stem}.jpg")


def tar(out: Path, photos: list[Path]) -> None:
    with tarfile.open(out / "photos.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for label, photo in enumerate(photos):
            archive.add(photo.resolve(), f"{label:04}.jpg")


def cifar(out: Path, photos: list[Path]) -> None:
    rng = np.random.default_rng(SEED)
    np.save(out / "images.npy", rng.integers(0, 256, (50_000, 32, 32, 3), dtype=np.uint8))
    np.save(out / "labels.npy", rng.integers(0, 10, 50_000, dtype=np.int64))


def tabular(out: Path, photos: list[Path]) -> None:
    rng, count = np.random.default_rng(SEED), 500_000
    dense = rng.lognormal(1.0, 1.5, (count, 13)).astype(np.float32)
    vocabulary = np.geomspace(4, 10_000_000, 26).astype(np.int64)  # 1- to 4-byte varints
    sparse = rng.integers(0, vocabulary, (count, 26))
    labels = (rng.random((count, 1)) < 0.25).astype(np.int64)
    names = [f"I{i + 1}" for i in range(13)] + [f"C{i + 1}" for i in range(26)] + ["label"]
    values = (
        d.tolist() + s.tolist() + y.tolist() for d, s, y in zip(dense, sparse, labels, strict=True)
    )
    write_shards(out, (dict(zip(names, row, strict=True)) for row in values), 8)


def transport(out: Path, photos: list[Path]) -> None:
    """Real pixels, so that a compressing transport sees realistic entropy."""
    pixels = (Image.open(p).convert("RGB").resize((224, 224)).tobytes() for p in photos)
    write_shards(out, ({"image": raw, "label": i} for i, raw in enumerate(pixels)), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the benchmark data sets.")
    parser.add_argument("--photos", type=Path, required=True, help="folder of JPEG files")
    parser.add_argument("--data", type=Path, required=True, help="output folder")
    args = parser.parse_args()
    photos = sorted(p for p in args.photos.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        parser.error(f"no JPEG files in {args.photos}")
    photos *= -(-1000 // len(photos))  # at least 1,000 records
    for build in (imagenet, files, tar, cifar, tabular, transport):
        final = args.data / build.__name__
        if not final.exists():
            partial = final.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            build(partial, photos)
            partial.rename(final)
        print(final)


if __name__ == "__main__":
    main()
