"""For comparing pixels and draws with torchvision's."""

import io

import numpy as np
from PIL import Image
from torchvision import transforms as T

import forebay as fb

# The most that the mean error may be, in levels of 255.
TOLERANCE = 0.5
DRAWS = 4000


def opened(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def copies(image, count):
    return fb.from_arrays({"image": np.asarray(image)[None]}).repeat(count)


def error(actual, expected):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    return np.abs(actual.astype(np.float32) - expected).mean()


def assert_alike(ours, theirs):
    """Kolmogorov and Smirnov's test, at a level that equal distributions miss once in 10^5."""
    ours, theirs = np.sort(ours), np.sort(theirs)
    both = np.concatenate([ours, theirs])
    shares = [np.searchsorted(side, both, "right") / len(side) for side in (ours, theirs)]
    assert np.abs(shares[0] - shares[1]).max() < 2.47 * np.sqrt(1 / len(ours) + 1 / len(theirs))


def assert_columns_alike(ours, theirs):
    for column in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert_alike(*column)


def coordinates(height, width):
    """A mask in which each pixel holds its own row and column."""
    return np.stack(np.mgrid[:height, :width], -1).astype(np.int16)


def box_of(mask):
    """The top, left, height and width that an enlarged mask of coordinates was cut from."""
    (top, left), (bottom, right) = mask.min((0, 1)).tolist(), mask.max((0, 1)).tolist()
    return top, left, bottom - top + 1, right - left + 1


def is_flipped(mask):
    return mask[0, 0, 1] > mask[0, -1, 1]


def operations(image, magnitude=9):
    """RandAugment's choices for an image of this size, as a name and a signed magnitude."""
    space = T.RandAugment()._augmentation_space(31, (image.height, image.width))
    for name, (magnitudes, signed) in space.items():
        amount = float(magnitudes[magnitude]) if magnitudes.ndim else 0.0
        yield from ((name, sign * amount) for sign in ((1, -1) if signed else (1,)))
