"""Writes test data with no help from Forebay."""

import hashlib
import io
import os
import struct
from pathlib import Path

import google_crc32c
import numpy as np
from PIL import Image

import forebay as fb

INT = fb.FixedLen([], "int64")
BYTES = fb.FixedLen([], "bytes")


def sample_data():
    """The folder with `photos/` and `formats/`, or None."""
    folder = os.environ.get("FOREBAY_TEST_DATA")
    return Path(folder) if folder else None


def varint(value):
    value, out = value % 2**64, bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def example(**features):
    """A serialised tf.train.Example. A value is bytes, an int, a float, or a list of one kind."""
    entries = b""
    for name, value in features.items():
        values = value if isinstance(value, list) else [value]
        if values and isinstance(values[0], bytes):
            feature = field(1, b"".join(field(1, item) for item in values))
        elif values and isinstance(values[0], float):
            feature = field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = field(3, field(1, b"".join(map(varint, values))))
        entries += field(1, field(1, name.encode()) + field(2, feature))
    return field(1, entries)


def framed(record):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(record))
    return length + checksum(length) + record + checksum(record)


def write_tfrecord(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(map(framed, records))
    return path


def write_numbered(folder, counts, payload=8):
    """Shards whose records have a running `id`, and a `blob` of `payload` bytes made from it."""
    first = 0
    for shard, count in enumerate(counts):
        ids = range(first, first + count)
        records = (example(id=i, blob=struct.pack("<q", i) * (payload // 8)) for i in ids)
        write_tfrecord(folder / f"{shard:05}.tfrecord", records)
        first += count
    return folder


def numbered(folder):
    """Reads what `write_numbered` wrote."""
    records = fb.read_tfrecord(folder / "*.tfrecord").parse_example({"id": INT, "blob": BYTES})
    return records.decode_raw("blob", "uint8", [-1])


def picture(seed, size=None, kind="JPEG", **options):
    """An encoded image with smooth areas, edges and grain."""
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(180, 420, 2).tolist()
    coarse = Image.fromarray(rng.integers(0, 256, (7, 9, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize((width, height), Image.BICUBIC)).astype(np.int16)
    pixels[height // 3 : height // 2, width // 4 :] //= 3
    pixels = (pixels + rng.integers(-12, 13, pixels.shape)).clip(0, 255).astype(np.uint8)
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, kind, **options)
    return out.getvalue()


def photos(count):
    """Real photos where there are any, and generated ones otherwise."""
    real = sorted((sample_data() / "photos").glob("*.JPEG")) if sample_data() else []
    return [real[i].read_bytes() if i < len(real) else picture(i) for i in range(count)]


def write_images(folder, images, shards=1):
    """Shards whose records have an `image`, and a `label` that is its place in `images`."""
    for shard, labels in enumerate(np.array_split(range(len(images)), shards)):
        records = (example(image=images[i], label=i) for i in labels.tolist())
        write_tfrecord(folder / f"train-{shard}.tfrecord", records)
    return folder


def decoded(folder):
    """Reads what `write_images` wrote."""
    records = fb.read_tfrecord(folder / "*.tfrecord")
    return records.parse_example({"image": BYTES, "label": INT}).decode_image("image")


def digest(batch):
    """Stands for every byte, name, type and shape in a batch."""
    state = hashlib.sha256()
    for name, values in batch.items():
        if isinstance(values, np.ndarray):
            state.update(repr((name, values.dtype, values.shape)).encode() + values.tobytes())
        else:
            rows = values.to_list() if isinstance(values, fb.Ragged) else values
            state.update(repr((name, rows)).encode())
    return state.hexdigest()[:16]


def digests(batches):
    return [digest(batch) for batch in batches]


def ids(batches, name="id"):
    return [value for batch in batches for value in batch[name].tolist()]


def whole(pipeline):
    """All records as one batch."""
    (batch,) = fb.Loader(pipeline.batch(100_000))
    return batch


def each(pipeline, field="image"):
    """A field's value in each record, whatever its shape."""
    return [batch[field][0] for batch in fb.Loader(pipeline.batch(1))]
