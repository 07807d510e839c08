"""Users' torchvision and albumentations code, for workers with `--allow-python support.vision`."""

import albumentations as A
import numpy as np
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

FLAGS = ("--allow-python", __name__)

CROP = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(24), v2.RandomHorizontalFlip()])
NOISE = A.Compose([A.RandomCrop(24, 24), A.OneOf([A.GaussNoise(p=1), A.Rotate(p=1)], p=0.9)])


def crop(record):
    return {"image": CROP(record["image"])}


def noise(record):
    return NOISE(image=record["image"])


def noise_made_anew(record):
    return A.Compose([A.RandomCrop(24, 24)])(image=record["image"])


def photos(root):
    to_floats = v2.ToDtype(torch.float32, scale=True)
    return ImageFolder(root, v2.Compose([CROP, to_floats]))


def noisy_photos(root):
    return ImageFolder(root, lambda photo: NOISE(image=np.asarray(photo))["image"])
