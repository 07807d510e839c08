"""A tokenizer and a Pillow transform, as users would write them."""

import os
import random

from PIL import Image, ImageFilter
from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(os.environ["TOKENIZER_FILE"])


def tokenize(record):
    return {"tokens": TOKENIZER.encode(record["text"]).ids}


def tilt_and_blur(record, rng):
    image = Image.fromarray(record["image"]).rotate(rng.uniform(-20, 20), Image.BILINEAR)
    return record | {"image": image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))}
