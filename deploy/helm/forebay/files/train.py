"""Reads like a trainer, with a sleep in place of the model.

The loader takes the service, the token, the certificates and the rank from the environment.
"""

import argparse
import time

import forebay as fb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="TFRecord shards of Examples with a JPEG and an integer label")
parser.add_argument("--image-key", default="image")
parser.add_argument("--label-key", default="label")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--step-seconds", type=float, default=0.1)
options = parser.parse_args()

image, label = options.image_key, options.label_key
train = (
    fb.read_tfrecord(options.data)
    .shuffle()
    .parse_example({image: fb.FixedLen([], "bytes"), label: fb.FixedLen([], "int64")})
    .decode_image(image)
    .random_resized_crop(image, 224)
    .random_flip(image)
    .batch(options.batch_size)
)
with fb.Loader(train) as loader:
    for epoch in range(options.epochs):
        records, started = 0, time.monotonic()
        for batch in loader:
            records += len(batch[label])
            time.sleep(options.step_seconds)
        print(f"epoch {epoch}: {records} records in {time.monotonic() - started:.1f} s", flush=True)
