"""Closing stages on the device, and pinned buffers. The CPU stands in for a GPU here, and
`bench/gpu.py check` runs the same on a real one."""

import gc
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import forebay as fb
from forebay import _outputs, _pinned
from support import data

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ENDINGS = {
    "normalize": lambda p: p.normalize("image", MEAN, STD),
    "then channels_first": lambda p: p.normalize("image", MEAN, STD).channels_first("image"),
    "channels_first before": lambda p: p.channels_first("image").normalize("image", MEAN, STD),
    "bfloat16": lambda p: p.normalize("image", MEAN, STD, dtype="bfloat16").channels_first("image"),
    "two steps": lambda p: p.cast("image", "float16", scale=1 / 255).normalize("image", MEAN, 0.3),
    "integers": lambda p: p.cast("image", "uint16").channels_first("image"),
}


@pytest.fixture(autouse=True)
def cpu_as_accelerator(monkeypatch):
    monkeypatch.setattr(_outputs, "ACCELERATORS", {"cpu"})


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    photos = data.decoded(data.write_images(tmp_path_factory.mktemp("photos"), data.photos(7)))
    return photos.center_crop("image", (21, 30))


def bits(array):
    if isinstance(array, torch.Tensor):
        assert array.is_contiguous()
        return str(array.dtype), tuple(array.shape), array.view(torch.uint8).numpy().tobytes()
    return str(array.dtype), array.shape, np.asarray(array).tobytes()


def check_same(make_loader, pipeline, output, field="image", finishes_on_device=True):
    device = "cpu" if output == "torch" else jax.devices()[0]
    with make_loader(pipeline, output=output, device=device) as loader:
        expected = fb.Loader(pipeline, output=output)
        assert [bits(own[field]) for own in loader] == [bits(own[field]) for own in expected]
        assert bool(loader._handle.native().lookups()) == finishes_on_device


@pytest.mark.parametrize("output", ["torch", "jax"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_device_gives_the_same_bits(crops, make_loader, output, ending):
    check_same(make_loader, ENDINGS[ending](crops).batch(4, mask="valid"), output)


@pytest.mark.parametrize("output", ["torch", "jax"])
def test_arrays_of_other_ranks_and_empty_batches(output):
    rng = np.random.default_rng(0)
    planes = fb.from_arrays({"x": rng.integers(0, 256, (3, 4, 5), np.uint8)})
    floats = planes.cast("x", "float32", scale=0.1).channels_first("x")
    check_same(fb.Loader, floats.batch(2), output, "x")
    rows = fb.from_arrays({"x": rng.integers(0, 256, (3, 3), np.uint8)}).normalize("x", MEAN, STD)
    check_same(fb.Loader, rows, output, "x")

    device = "cpu" if output == "torch" else jax.devices()[0]
    [empty] = fb.Loader(floats.take(1).batch(2), rank=1, world_size=2, output=output, device=device)
    assert empty["x"].shape == (0, 1, 4, 5)


@pytest.mark.parametrize("output", ["torch", "jax"])
@pytest.mark.parametrize("ending", ["normalize", "then channels_first", "channels_first before"])
def test_clips_and_mixed_batches(crops, output, ending):
    clips = np.random.default_rng(0).integers(0, 256, (3, 3, 4, 5, 3), np.uint8)
    check_same(fb.Loader, ENDINGS[ending](fb.from_arrays({"image": clips})).batch(2), output)
    mixed = crops.batch(4).mixup("image", "label", 7, cutmix_alpha=1)
    check_same(fb.Loader, ENDINGS[ending](mixed), output)


def test_what_draws_stays_on_the_cpu(crops, make_loader):
    erased = crops.normalize("image", MEAN, STD).random_erasing("image").batch(4)
    check_same(make_loader, erased, "torch", finishes_on_device=False)


def test_a_few_buffers_are_pinned_and_reused_until_the_last_user_goes(monkeypatch):
    cuda = mock.Mock(**{"cudaHostRegister.return_value": 0})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    pinned, user = _pinned.PinnedBuffers(), mock.Mock()
    pinned.add_user(user)
    pipeline = fb.from_arrays({"x": np.ones((4, 1 << 19), np.uint8), "y": range(4)})
    addresses = set()
    for _ in range(2):  # closing a loader frees all idle buffers, apart from those that are pinned
        with fb.Loader(pipeline.repeat(25).batch(2), threads=1, prefetch=1) as loader:
            for batch in loader:
                pinned.pin(batch["x"])
                pinned.pin(batch["y"])
                addresses.add(batch["x"].ctypes.data)
    pinned.pin(np.ones(2 << 20, np.uint8))
    registered = [call.args[:2] for call in cuda.cudaHostRegister.call_args_list]
    assert sorted(address for address, _ in registered) == sorted(addresses)
    assert len(addresses) <= 12
    assert all(size >= 1 << 20 for _, size in registered)

    cuda.cudaHostUnregister.assert_not_called()
    del user
    gc.collect()
    assert {call.args[0] for call in cuda.cudaHostUnregister.call_args_list} == addresses
