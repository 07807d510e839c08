"""Data sets and transforms of PyTorch, torchvision, albumentations, Hugging Face and Grain."""

import subprocess
import sys

import albumentations as A
import datasets
import grain
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from transformers import BatchEncoding

import forebay as fb
from support import data, vision
from support import functions as fn
from support.cluster import Cluster
from support.data import digests, ids


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster.start(1, *vision.FLAGS, env=fn.ENV).address


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number in range(16):
        (root / "ab"[number % 2]).mkdir(exist_ok=True)
        (root / "ab"[number % 2] / f"{number}.jpg").write_bytes(data.picture(number, (64, 48)))
    return root


@pytest.fixture
def images(root):
    return fb.read_image_folder(root).decode_image("image").select("image")


def two_epochs(pipeline, **options):
    with fb.Loader(pipeline, **options) as loader:
        return digests(loader), digests(loader)


def test_an_image_folder_gives_what_a_data_loader_gives(root):
    transform = v2.Compose([v2.ToImage(), v2.CenterCrop(32), v2.ToDtype(torch.float32, scale=True)])
    dataset = Subset(ImageFolder(root, transform), range(15, 0, -1))
    pipeline = fb.from_dataset(dataset, fields=["image", "label"]).batch(6)
    ours = [[batch["image"], batch["label"]] for batch in fb.Loader(pipeline, output="torch")]
    torch.testing.assert_close(ours, list(DataLoader(dataset, 6)), rtol=0, atol=0)


def test_tensors_of_any_kind_keep_their_values():
    columns = (
        torch.randn(9, 2).bfloat16(),
        torch.randn(9, 3000).bfloat16(),
        torch.randn(9, requires_grad=True),
        torch.randn(40, 40, 9).permute(2, 1, 0),
        torch.arange(9) > 4,
    )
    [batch] = fb.Loader(fb.from_dataset(TensorDataset(*columns)).batch(9), output="torch")
    torch.testing.assert_close(tuple(batch.values()), columns, rtol=0, atol=0)


def test_hugging_faces_data_sets_come_as_they_are():
    photos = [Image.new("RGB", (4, 2), (shade, 0, 0)) for shade in range(20)]
    columns = {
        "image": photos,
        "text": list("abcd" * 5),
        "tokens": [[1] * (i % 3) for i in range(20)],
    }
    dataset = datasets.Dataset.from_dict(columns)
    for own in (dataset, dataset.with_format("numpy")):
        [batch] = fb.Loader(fb.from_dataset(own).batch(20, pad={"tokens": 0}))
        assert batch["image"][:, 0, 0, 0].tolist() == list(range(20))
        assert batch["text"] == columns["text"]
        assert batch["tokens"].sum(axis=1).tolist() == [i % 3 for i in range(20)]
    with pytest.raises(fb.PipelineError, match="only be iterated"):
        fb.from_dataset(dataset.to_iterable_dataset())
    with pytest.raises(fb.PipelineError, match=r"pick one of its splits, \['train'\]"):
        fb.from_dataset(datasets.DatasetDict(train=dataset))


def test_grains_data_sets_come_as_they_are():
    dataset = grain.MapDataset.range(30).shuffle(seed=3).map(lambda number: {"id": number * 2})
    assert ids(fb.Loader(fb.from_dataset(dataset).batch(8))) == [own["id"] for own in dataset]
    with pytest.raises(fb.PipelineError, match="only be iterated"):
        fb.from_dataset(dataset.to_iter_dataset())
    with pytest.raises(fb.PipelineError, match="has no end"):
        len(fb.from_dataset(dataset.repeat()))


def test_pytorchs_iterables_are_refused():
    class Stream(IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    with pytest.raises(fb.PipelineError, match="could not be resumed"):
        fb.from_dataset(Stream())
    with pytest.raises(fb.PipelineError, match=r"pass its \.dataset"):
        fb.from_dataset(DataLoader([1]))


@pytest.mark.parametrize("factory", [vision.photos, vision.noisy_photos])
def test_a_data_sets_augmentation_repeats_anywhere(root, service, factory, caplog):
    pipeline = fb.from_dataset(factory, kwargs={"root": root}).batch(4)
    first, second = expected = two_epochs(pipeline, processes=1)
    assert not set(first) & set(second)
    assert two_epochs(pipeline, processes=3) == two_epochs(pipeline, service=service) == expected
    assert digests(pipeline.head(4)) == first
    assert not caplog.records


@pytest.mark.parametrize("function", [vision.crop, vision.noise, vision.noise_made_anew])
def test_a_maps_augmentation_repeats_and_leaves_the_trainer_alone(
    images, service, function, caplog
):
    pipeline = images.map(function).batch(4)
    before = torch.get_rng_state()
    first, second = expected = two_epochs(pipeline, processes=2)
    assert torch.equal(torch.get_rng_state(), before)
    assert not set(first) & set(second)
    assert two_epochs(pipeline, service=service) == expected
    if function is not vision.crop:
        assert two_epochs(pipeline) == expected
    assert not caplog.records


def test_torchvision_in_the_trainers_process_is_reported_once(images, caplog):
    two_epochs(images.map(vision.crop).batch(4))
    [warning] = caplog.records
    assert "support.vision:crop gave two different results" in warning.message
    assert "pass processes=" in warning.message


@pytest.mark.parametrize("function", [vision.crop, vision.noise])
def test_no_augmentation_is_frozen_by_a_cache(images, service, function):
    for options in ({}, {"processes": 1}, {"service": service}):
        with pytest.raises(fb.PipelineError, match="is random"):
            list(fb.Loader(images.map(function).cache().batch(4), **options))


def test_albumentations_keeps_a_seed_that_the_user_gives(images):
    transform, image = A.Compose([A.RandomCrop(8, 8)], seed=5), images[0]["image"]
    transform.set_random_seed(7)
    expected = transform(image=image)["image"]

    def seeded(record):
        transform.set_random_seed(7)
        return transform(image=record["image"])

    np.testing.assert_array_equal(images.map(seeded)[0]["image"], expected)
    transform.set_random_seed(7)
    np.testing.assert_array_equal(transform(image=image)["image"], expected)


def test_a_library_that_a_function_imports_late_is_seeded_too():
    script = """
import forebay as fb

def draw(record):
    import torch
    return {"x": torch.rand(())}

for _ in range(2):
    print(*fb.Loader(fb.from_arrays({"x": [0]}).map(draw).batch(1), processes=1, prefetch=1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    first, second = done.stdout.splitlines()
    assert (first, done.stderr) == (second, b"")


def test_collate_fn_gets_tensors_and_the_device_gets_all_that_it_returns():
    def collate(records):
        rows = [record["data"] for record in records]
        encoding = BatchEncoding({"ids": pad_sequence(rows, batch_first=True)})
        packed = pack_sequence(rows, enforce_sorted=False)
        return encoding, {"rows": rows, "names": ["a"], "count": np.ones(2)}, packed

    pipeline = fb.from_dataset([torch.arange(length) for length in (1, 3)]).batch(2)
    [(encoding, others, packed)] = fb.Loader(
        pipeline, output="torch", collate_fn=collate, device="meta"
    )
    assert (type(encoding), encoding["ids"].shape) == (BatchEncoding, (2, 3))
    assert all(
        own.is_meta for own in [encoding["ids"], *others["rows"], others["count"], packed.data]
    )
    assert (others["names"], packed.batch_sizes.tolist()) == (["a"], [2, 1, 1])

    pairs = fb.from_dataset([(np.ones(2), "a")] * 2).batch(2)
    [batch] = fb.Loader(pairs, collate_fn=default_collate, device="meta")
    assert (batch["0"].is_meta, batch["1"]) == (True, ["a", "a"])


def test_collate_fn_gets_a_data_sets_own_tensors():
    grid = torch.arange(6).view(2, 3)
    tensors = [grid.T, grid[:, 1], grid.bfloat16(), torch.tensor(True), torch.zeros(0, 4)]
    [[record]] = fb.Loader(fb.from_dataset([{"all": tensors}]).batch(1), collate_fn=list)
    torch.testing.assert_close(record["all"], tensors)


def test_collate_fn_has_its_own_draws_from_torch():
    def masks():
        numbers = fb.from_dataset(range(8)).batch(4)
        return [own.item() for own in fb.Loader(numbers, collate_fn=lambda _: torch.rand(()))]

    before = torch.get_rng_state()
    assert masks() == masks()
    assert len(set(masks())) == 2
    assert torch.equal(torch.get_rng_state(), before)
