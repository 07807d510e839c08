"""PyTorch, from tensors to torchrun."""

import contextlib
import sys
import threading
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, IterableDataset

import forebay as fb
from support import data
from support.cluster import ROOT
from support.data import ids
from support.trainers import torchrun

NUMBERS = fb.from_arrays({"id": np.arange(24)}).shuffle().batch(4)
DTYPES = ["bool", "float16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
WORDS = fb.Ragged(np.arange(6), np.array([0, 1, 1, 3, 6]))


def test_every_kind_of_field_arrives():
    arrays = {dtype: np.arange(8).reshape(4, 2).astype(dtype) for dtype in DTYPES}
    pipeline = fb.from_arrays(arrays | {"words": WORDS, "name": list("abcd")})
    [batch] = fb.Loader(pipeline.batch(4), output="torch")
    for dtype, array in arrays.items():
        assert (batch[dtype].dtype, batch[dtype].tolist()) == (
            getattr(torch, dtype),
            array.tolist(),
        )
    assert batch["name"] == list("abcd")
    assert batch["words"].to_list() == WORDS.to_list()
    moved = batch["words"].to("meta", torch.float32)
    assert (moved.values.dtype, moved.offsets.dtype) == (torch.float32, torch.int64)
    assert moved.offsets.is_meta

    *_, record = fb.Loader(pipeline, output="torch")
    assert torch.equal(record["words"], torch.tensor([3, 4, 5]))


def test_tensors_are_the_loaders_own_buffers_and_outlive_it(tmp_path, make_loader):
    pipeline = data.numbered(data.write_numbered(tmp_path, [12], payload=4096)).batch(4)
    with (
        mock.patch("torch.from_numpy", wraps=torch.from_numpy) as adopted,
        make_loader(pipeline, output="torch") as loader,
    ):
        batches = list(loader)
    arrays = [call.args[0] for call in adopted.call_args_list]
    assert {type(array.base).__name__ for array in arrays} == {"Owner"}
    addresses = [array.ctypes.data for array in arrays]
    assert addresses == [tensor.data_ptr() for batch in batches for tensor in batch.values()]
    del adopted, arrays, loader
    list(make_loader(pipeline))  # which would reuse any buffer that was let go
    blobs = torch.cat([batch["blob"].view(torch.int64) for batch in batches])
    assert torch.equal(blobs, torch.arange(12)[:, None].expand(12, 512))


def test_bfloat16_needs_no_other_package(monkeypatch):
    values = np.linspace(-3, 3, 12, dtype=np.float32).reshape(4, 3)
    pipeline = fb.from_arrays({"x": values}).cast("x", "bfloat16").batch(4)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    [batch] = fb.Loader(pipeline, output="torch")
    assert batch["x"].dtype == torch.bfloat16
    assert torch.equal(batch["x"], torch.from_numpy(values).bfloat16())
    with pytest.raises(fb.PipelineError, match="ml_dtypes"):
        list(fb.Loader(pipeline))


def test_a_device_is_used_or_refused(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert all(batch["id"].is_meta for batch in fb.Loader(NUMBERS, output="torch", device="meta"))
    for device, message in [("cuda", "no CUDA device"), ("gpu", "not one of PyTorch's")]:
        with pytest.raises(fb.PipelineError, match=message):
            iter(fb.Loader(NUMBERS, output="torch", device=device))
    assert ids(fb.Loader(NUMBERS, output="torch", pin_memory=True)) == ids(fb.Loader(NUMBERS))
    assert "pin_memory does nothing" in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_reading_ahead_to_a_device_cannot_be_told_from_not(seed):
    rng = np.random.default_rng(seed)
    loaders = [fb.Loader(NUMBERS, output="torch", device=device) for device in (None, "cpu")]
    states = [loaders[0].state_dict()]
    for _ in range(80):
        action, count = rng.integers(4), int(rng.integers(8))
        saved, seen = states[rng.integers(len(states))], []
        for loader in loaders:
            if action == 0:
                loader.set_epoch(count % 3)
            elif action == 1:
                loader.load_state_dict(saved)
            steps = [(ids([batch]), loader.state_dict()) for batch in islice(loader, count)]
            seen.append((steps, loader.state_dict(), loader.remaining, loader.epoch))
        assert seen[0] == seen[1]
        states.append(seen[0][1])


def test_an_error_read_ahead_comes_at_its_own_step(tmp_path):
    data.write_tfrecord(tmp_path / "a.tfrecord", [data.example(id=0), data.example(id=1), b"\xff"])
    pipeline = fb.read_tfrecord(tmp_path).parse_example({"id": data.INT}).batch(1)
    batches = iter(fb.Loader(pipeline, output="torch", device="cpu"))
    assert ids(islice(batches, 2)) == [0, 1]
    with pytest.raises(fb.DataError):
        next(batches)


def test_the_cuda_path_orders_its_calls_on_a_mock_gpu(monkeypatch):
    """This checks what is asked of CUDA, and on which thread. It runs nothing on a GPU."""
    calls, local, loop = [], threading.local(), threading.current_thread()

    def note(what):
        calls.append((threading.current_thread() is loop, what))

    class Stream:
        def __init__(self, gpu, name="copies"):
            self.name = f"{name} of {gpu}"

        def record_event(self):
            note(f"event on {self.name}")
            return "the event"

        def wait_event(self, event):
            note(f"{self.name} waits for {event}")

    class Event:
        def __init__(self, blocking):
            assert blocking

        def record(self, stream):
            note(f"copies done on {stream.name}")

        def synchronize(self):
            note("wait for the copies")

    def current_stream(gpu):
        return getattr(local, "stream", None) or Stream(gpu, "steps")

    @contextlib.contextmanager
    def use(stream):
        local.stream = stream
        yield
        local.stream = None

    def copy(tensor, gpu, non_blocking):
        note(f"copy on {current_stream(gpu).name}, non_blocking={non_blocking}")
        return tensor

    fakes = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.current_device": lambda: 3 if threading.current_thread() is loop else 0,
        "torch.cuda.device": lambda gpu: contextlib.nullcontext(note(f"select {gpu}")),
        "torch.cuda.Event": Event,
        "torch.cuda.Stream": Stream,
        "torch.cuda.stream": use,
        "torch.cuda.current_stream": current_stream,
        "torch.Tensor.pin_memory": lambda tensor: note("pin") or tensor,
        "torch.Tensor.cuda": copy,
        "torch.Tensor.record_stream": lambda _, stream: note(f"keep for {stream.name}"),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(name, fake)
    one = NUMBERS.take(1)
    assert ids(fb.Loader(one, output="torch", device="cuda")) == ids(fb.Loader(one))
    assert calls == [
        (False, "select 3"),
        (False, "select 3"),
        (False, "pin"),
        (False, "copy on copies of 3, non_blocking=True"),
        (False, "copies done on copies of 3"),
        (False, "event on copies of 3"),
        (False, "wait for the copies"),
        (True, "steps of 3 waits for the event"),
        (True, "keep for steps of 3"),
    ]


class Wrapped(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_with_worker_processes_is_refused():
    loader = fb.Loader(NUMBERS, output="torch")
    forked = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
    with pytest.raises(fb.PipelineError, match="would repeat the same data"):
        list(DataLoader(Wrapped(loader), **forked))
    assert ids(DataLoader(Wrapped(loader), batch_size=None)) == ids(fb.Loader(NUMBERS))
    with pytest.raises(fb.PipelineError, match="would repeat the same data"):
        list(DataLoader(Wrapped(loader), **forked))  # now open
    with pytest.raises(fb.PipelineError, match="do not wrap it in a DataLoader"):
        list(DataLoader(loader, **forked))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_loader_is_stateful_for_distributed_checkpoints(tmp_path, deterministic):
    first, second = (fb.Loader(NUMBERS, deterministic=deterministic) for _ in range(2))
    first.set_epoch(2)
    seen = ids(islice(first, 2))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert (second.epoch, second.remaining) == (2, 4)
    assert sorted(seen + ids(second)) == list(range(24))


@pytest.mark.timeout(360)
def test_killed_ranks_and_workers_end_with_the_weights_of_an_unbroken_run(tmp_path, cluster):
    data.write_images(tmp_path, [data.picture(i, (24, 24)) for i in range(99)], shards=3)
    cluster.start(workers=3)
    script = [ROOT / "tests/support/ddp_trainer.py", tmp_path / "*.tfrecord", cluster.address]

    killed = torchrun(*script, tmp_path, cluster.workers[0].pid, check=False)
    assert "SIGKILL" in killed.stdout, killed.stdout
    assert "first used as rank 0 of 1" in killed.stdout
    assert not list(tmp_path.glob("broken-*"))
    torchrun(*script, tmp_path, cluster.workers[1].pid)
    assert [worker.poll() for worker in cluster.workers] == [-9, -9, None]

    first_epoch = []
    for rank in range(2):
        unbroken = torch.load(tmp_path / f"unbroken-{rank}.pt")
        resumed = torch.load(tmp_path / f"resumed-{rank}.pt")
        assert len(unbroken["seen"]) == 3 * 13
        assert resumed["seen"] == unbroken["seen"][17:]
        torch.testing.assert_close(resumed["weights"], unbroken["weights"], rtol=0, atol=0)
        first_epoch += [label for labels in unbroken["seen"][:13] for label in labels]
    assert sorted(first_epoch) == list(range(99))
