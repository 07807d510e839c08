"""Trains a small network on CIFAR-10 with PyTorch: python cifar10_torch.py FOLDER

FOLDER holds the images as train/CLASS/* and test/CLASS/*.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import forebay as fb

MEAN, STD = (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_model():
    layers = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10)).to(DEVICE)


def fit(model, train, epochs):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(train))
    model.train()
    for _ in range(epochs):
        for batch in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def evaluate(model, test):
    model.eval()
    hits = [model(batch["image"]).argmax(1) == batch["label"] for batch in test]
    return torch.cat(hits).float().mean().item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(arguments)

    def load(images):
        batches = images.normalize("image", MEAN, STD).channels_first("image").batch(64)
        return fb.Loader(batches, output="torch", device=DEVICE, progress=True)

    train = fb.read_image_folder(args.folder / "train").shuffle().decode_image("image")
    train = train.random_crop("image", 32, padding=4).random_flip("image")
    test = fb.read_image_folder(args.folder / "test").decode_image("image")

    model = make_model()
    fit(model, load(train), args.epochs)
    accuracy = evaluate(model, load(test))
    print(f"test accuracy: {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
