"""The examples, and their accuracy beside the frameworks' own loaders.

The training data is sorted by class, so a weak shuffle or a misplaced label would show. It is real
MNIST and CIFAR-10 where FOREBAY_TEST_DATA is set, and generated otherwise.
"""

import gzip
import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import forebay as fb
from support import data
from support.cluster import DEBUG_COMMAND, ROOT
from support.trainers import example, torchrun

SAMPLES = data.sample_data()
# Fetching the model is part of installing, so it needs the proxies that the tests run without.
INSTALL_ENVIRONMENT = dict(os.environ)
# The model takes half a second for each. The samples have 250.
VIT_PHOTOS = int(os.environ.get("VIT_PHOTOS", "12"))


@pytest.fixture
def torch(seeded_torch):
    return seeded_torch


def patterns(count, side, channels, seed):
    """Noisy images of ten classes, sorted by class, and their labels."""
    coarse = np.random.default_rng(0).integers(60, 200, (10, 4, 4, channels))
    shapes = (coarse + coarse[:, :, ::-1]).repeat(side // 4, 1).repeat(side // 4, 2) / 2
    labels = np.arange(count) * 10 // count
    noise = np.random.default_rng(seed).normal(0, 30, (count, side, side, channels))
    return (shapes[labels] + noise).clip(0, 255).astype(np.uint8), labels


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def mnist():
    if not SAMPLES:
        return [(x[..., 0], y) for x, y in (patterns(n, 28, 1, n) for n in (4000, 500))]

    def read(name, header):
        packed = (SAMPLES / f"formats/mnist/t10k-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    by_class = np.argsort(labels[:8000], kind="stable")
    return (images[by_class], labels[by_class]), (images[8000:], labels[8000:])


def test_mnist_with_keras_is_as_accurate_as_from_arrays(tmp_path):
    import keras

    script, (train, test) = example("mnist_keras"), mnist()
    for name, (images, labels) in [("train", train), ("test", test)]:
        np.savez(tmp_path / name, image=images, label=labels)
    keras.utils.set_random_seed(0)
    ours = script.main([str(tmp_path / "train.npz"), str(tmp_path / "test.npz")])

    keras.utils.set_random_seed(0)
    model = script.make_model()
    model.fit(train[0] / np.float32(255), train[1], batch_size=128, epochs=3, verbose=0)
    _, theirs = model.evaluate(test[0] / np.float32(255), test[1], verbose=0)
    print(f"MNIST: Forebay {ours:.3f}, Keras {theirs:.3f}")
    assert theirs > 0.9
    assert ours == pytest.approx(theirs, abs=0.015)


def test_cifar10_with_pytorch_is_as_accurate_as_with_a_data_loader(tmp_path, torch):
    from torchvision import datasets, transforms

    if SAMPLES:
        with tarfile.open(SAMPLES / "formats/cifar10/image-folder.tar.gz") as archive:
            archive.extractall(tmp_path, filter="data")
    else:
        for name, count in [("train", 1000), ("test", 200)]:
            for index, (pixels, label) in enumerate(
                zip(*patterns(count, 32, 3, count), strict=True)
            ):
                (folder := tmp_path / name / str(label)).mkdir(parents=True, exist_ok=True)
                (folder / f"{index}.png").write_bytes(encoded(pixels))
    script = example("cifar10_torch")

    def load(name, *augment):
        steps = [*augment, transforms.ToTensor(), transforms.Normalize(script.MEAN, script.STD)]
        images = datasets.ImageFolder(tmp_path / name, transforms.Compose(steps))

        def collate(records):
            tensors = [
                tensor.to(script.DEVICE) for tensor in torch.utils.data.default_collate(records)
            ]
            return dict(zip(("image", "label"), tensors, strict=True))

        return torch.utils.data.DataLoader(images, 64, shuffle=bool(augment), collate_fn=collate)

    torch.manual_seed(0)
    ours = script.main([str(tmp_path), "--epochs", "3"])
    torch.manual_seed(0)
    model = script.make_model()
    train = load("train", transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip())
    script.fit(model, train, 3)
    theirs = script.evaluate(model, load("test"))
    print(f"CIFAR-10: Forebay {ours:.3f}, DataLoader {theirs:.3f}")
    assert theirs > 0.35
    assert ours == pytest.approx(theirs, abs=0.04)  # 1,000 test images: a standard error of 0.016


def test_the_tabular_model_learns_from_a_csv_file_with_gaps(tmp_path):
    rng = np.random.default_rng(0)
    kinds = np.concatenate([rng.integers(3, size=200), np.arange(900) // 300])
    lines = ["name,kind,length,mass"]
    for row, kind in enumerate(kinds):
        mass = "" if row % 50 == 0 else rng.normal(3000 + 900 * (kind == 1), 200)
        lines.append(f"bird {row},{kind},{rng.normal(40 + 4 * kind, 1.5)},{mass}")
    (tmp_path / "birds.csv").write_text("\n".join(lines))
    assert (
        example("tabular_jax").main([str(tmp_path / "birds.csv"), "kind", "length", "mass"]) > 0.9
    )


def test_imagenet_ddp_resumes_on_the_service(tmp_path, service, torch):
    data.write_images(tmp_path, data.photos(8), shards=2)
    flags = ["--service", service, "--model", "shufflenet_v2_x0_5", "--size", 32, "--batch-size", 2]
    script = [ROOT / "examples/imagenet_ddp.py", tmp_path / "*.tfrecord", *flags]
    script += ["--checkpoint", tmp_path / "last.pt"]
    assert re.findall(r"epoch (\d) \S+ 2/2", torchrun(*script, "--epochs", 1).stdout) == ["0"]
    assert re.findall(r"epoch (\d) \S+ 2/2", torchrun(*script, "--epochs", 2).stdout) == ["1"]
    saved = torch.load(tmp_path / "last.pt")
    assert (saved["schedule"]["last_epoch"], saved["loader"]["epoch"]) == (4, 1)


def test_the_rust_trainer_learns_the_same_embedded_and_on_the_service(tmp_path, service):
    images, labels = patterns(200, 16, 3, 1)
    rows = zip(map(encoded, images), labels.tolist(), strict=True)
    shard = data.write_tfrecord(
        tmp_path / "a.tfrecord", [data.example(image=image, label=label) for image, label in rows]
    )
    # `cargo test` builds the examples.
    command = [os.path.join(os.path.dirname(DEBUG_COMMAND[0]), "examples/trainer"), shard, "10"]
    embedded, remote = (
        subprocess.check_output(command, text=True, env=os.environ | {"FOREBAY_SERVICE": address})
        for address in ("", service)
    )
    assert embedded == remote
    assert int(re.search(r"epoch 2: (\d+) of 200 right", embedded)[1]) > 190


def downloaded(model, *patterns):
    """The folder with these files of a public model."""
    code = (
        "import huggingface_hub as hub\n"
        f"print(hub.snapshot_download({model!r}, allow_patterns={list(patterns)}))"
    )
    path = subprocess.check_output([sys.executable, "-c", code], env=INSTALL_ENVIRONMENT, text=True)
    return Path(path.splitlines()[-1])


@pytest.fixture(scope="module")
def resnet18():
    import timm

    source = {"file": downloaded("timm/resnet18.a1_in1k", "*.safetensors") / "model.safetensors"}
    return timm.create_model("resnet18.a1_in1k", True, pretrained_cfg_overlay=source).eval()


@pytest.mark.timeout(360)
def test_a_pretrained_resnet_predicts_the_same_through_torchvision(tmp_path, resnet18, torch):
    from timm.data import ImageNetInfo
    from torchvision import transforms

    if not SAMPLES:
        for index in range(20):
            (tmp_path / f"{index}.jpg").write_bytes(data.picture(index))
    folder = SAMPLES / "photos" if SAMPLES else tmp_path
    mean, std = resnet18.pretrained_cfg["mean"], resnet18.pretrained_cfg["std"]
    images = fb.read_image_folder(folder).decode_image("image").resize("image", 256)
    images = images.center_crop("image", 224).normalize("image", mean, std).channels_first("image")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize(mean, std)])

    ours, theirs, names = [], [], []
    with torch.inference_mode():
        for batch in fb.Loader(images.batch(10), output="torch"):
            paths = [folder / path for path in batch["path"]]
            reference = torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths])
            ours += resnet18(batch["image"]).argmax(1).tolist()
            theirs += resnet18(reference).argmax(1).tolist()
            names += [path.name.partition("_")[0] for path in paths]
    agreement = np.mean(np.equal(ours, theirs))
    accuracy = np.mean(np.array(ImageNetInfo().label_names())[ours] == names)
    print(f"ResNet-18 on {len(ours)} photos: agreement {agreement:.3f}, top-1 {accuracy:.3f}")
    assert len(ours) >= 20
    assert agreement >= 0.99
    assert accuracy > 0.6 or not SAMPLES  # the real photos are named by class


def test_vit_agrees_with_its_own_processor(torch):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    folder = downloaded("google/vit-base-patch16-224", "*.json", "*.safetensors")
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    model = AutoModelForImageClassification.from_pretrained(folder).eval()
    files = data.photos(VIT_PHOTOS)
    images = fb.from_arrays({"image": files}).decode_image("image").resize("image", (224, 224))
    images = images.normalize("image", processor.image_mean, processor.image_std)
    ours = images.channels_first("image").batch(len(files))[0]["image"]
    opened = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    theirs = processor(opened, return_tensors="pt")["pixel_values"]
    assert np.abs(ours - theirs.numpy()).mean((1, 2, 3)).max() * 127.5 < 0.5
    with torch.inference_mode():
        classes = [
            torch.cat([model(own).logits.argmax(1) for own in pixels.split(10)])
            for pixels in (torch.from_numpy(ours), theirs)
        ]
    agreement = np.mean(np.equal(*map(np.asarray, classes)))
    print(f"ViT on {len(files)} photos: agreement {agreement:.3f}")
    assert agreement >= 0.99
