"""What only a real GPU can show, on the photos of make_data.py.

    gpu.py check --data DIR            checksums on the device, while its stream is kept busy
    gpu.py train LOADER --data DIR     a ResNet-50's waiting time, and the trainer's own CPU

For `train`, CPU covers the trainer and the processes that it forks, but not a service.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import own_dataset
import psutil
import torch
import torchvision
from loaders import CORES, cpu_s, free_port
from own_dataset import MEAN, STD
from torch.utils.data import DataLoader

import forebay as fb
from forebay import _outputs, _pinned

BATCH, WORKERS = 256, max(1, CORES - 2)
Pairs = Iterable[tuple[Any, Any]]


@contextmanager
def service(data: Path) -> Iterator[tuple[str, psutil.Process]]:
    address = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "forebay", "serve", "--listen", address, "--allow", str(data)]
    command += ["--allow-python", "own_dataset", "--threads", str(WORKERS)]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=sys.stderr) as server:
        try:
            yield address, psutil.Process(server.pid)
        finally:
            server.terminate()


def floats(data: Path, dtype: str = "float32") -> fb.Pipeline:
    crops = own_dataset.crops(fb.read_image_folder(data / "files"))
    return crops.normalize("image", MEAN, STD, dtype=dtype).channels_first("image")


def checksum(images: Any) -> Any:
    """It depends on every bit, and on where that lies."""
    words = images.view(torch.int16).view(len(images), -1, 1024).sum(2, dtype=torch.int64)
    return (words * torch.arange(1, words.numel() + 1, device=words.device).view(words.shape)).sum()


def check_torch(pipeline: fb.Pipeline, batches: int, **options: Any) -> dict[str, Any]:
    """The loop never waits for the GPU, so a buffer that is reused too early would show."""
    weights, sums = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), []
    with fb.Loader(pipeline, output="torch", device="cuda", **options) as loader:
        for batch in itertools.islice(loader, batches):
            for _ in range(20):
                weights @ weights
            sums.append(checksum(batch["image"]))
        pinned = len(_pinned.PINNED._sizes)
    with fb.Loader(pipeline, output="torch", **options) as loader:
        expected = [checksum(own["image"].cuda()) for own in itertools.islice(loader, batches)]
    wrong = int((torch.stack(sums) != torch.stack(expected)).sum())
    return {"batches": len(sums), "wrong": wrong, "pinned_buffers": pinned}


def check_jax(pipeline: fb.Pipeline, batches: int, sharded: bool) -> dict[str, Any]:
    import jax

    device: Any = jax.devices("gpu")[0]
    if sharded:
        mesh = jax.sharding.Mesh([device], ("rows",))
        device = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    loaders = fb.Loader(pipeline, output="jax", device=device), fb.Loader(pipeline)
    pairs = itertools.islice(zip(*loaders, strict=False), batches)
    same = [np.asarray(ours["image"]).tobytes() == own["image"].tobytes() for ours, own in pairs]
    return {"batches": len(same), "wrong": same.count(False)}


def check(data: Path) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    def stacked(records: list[dict[str, Any]]) -> dict[str, Any]:
        return {"image": torch.stack([record["image"] for record in records])}

    photos, masked = floats(data).batch(32), floats(data).take(50).batch(32, mask="valid")
    with service(data) as (address, _):
        cases: dict[str, Callable[[], dict[str, Any]]] = {
            "embedded": lambda: check_torch(photos, 3000),
            "service": lambda: check_torch(photos, 3000, service=address),
            "bfloat16": lambda: check_torch(floats(data, "bfloat16").batch(32), 300),
            "mask": lambda: check_torch(masked, 2),
            "from_dataset": lambda: check_torch(wrapped(data).batch(32), 200),
            "collate_fn": lambda: check_torch(photos, 200, collate_fn=stacked),
            "jax": lambda: check_jax(photos, 300, sharded=False),
            "jax, sharded and masked": lambda: check_jax(masked, 2, sharded=True),
        }
        wrong = 0
        for name, case in cases.items():
            print(name, result := case(), flush=True)
            wrong += result["wrong"]
    sys.exit(1 if wrong else 0)


def wrapped(data: Path) -> fb.Pipeline:
    kwargs = {"workload": "dataset", "data": data}
    records = fb.from_dataset("own_dataset:make", fields=["image", "label"], kwargs=kwargs)
    return records.shuffle().repeat()


def data_loader(data: Path) -> Pairs:
    dataset = own_dataset.make("dataset", data)
    sampler = own_dataset.endless_sampler(len(dataset))
    for batch in DataLoader(dataset, BATCH, sampler=sampler, num_workers=WORKERS, pin_memory=True):
        yield tuple(tensor.cuda(non_blocking=True) for tensor in batch)


def forebay(pipeline: fb.Pipeline, address: str) -> Pairs:
    options: dict[str, Any] = {"service": address, "threads": WORKERS}
    for batch in fb.Loader(pipeline.batch(BATCH), output="torch", device="cuda", **options):
        yield batch["image"], batch["label"]


def no_input() -> Pairs:
    images = torch.randn(BATCH, 3, 224, 224, device="cuda")
    return itertools.repeat((images, torch.zeros(BATCH, dtype=torch.int64, device="cuda")))


def train(pairs: Pairs, steps: int, server: psutil.Process | None) -> dict[str, float]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimizer, stream = torch.optim.SGD(model.parameters(), 0.01, 0.9), iter(pairs)

    def run(steps: int) -> float:
        waited = 0.0
        for _ in range(steps):
            asked = time.perf_counter()
            images, labels = next(stream)
            waited += time.perf_counter() - asked
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            # A blocking event, as spinning would count as the trainer's CPU.
            done = torch.cuda.Event(blocking=True)
            done.record()
            done.synchronize()
        return waited

    def own_cpu() -> float:
        servers = [server, *server.children(recursive=True)] if server else []
        return cpu_s() - sum(sum(process.cpu_times()[:4]) for process in servers)

    run(60)  # past the tuning of kernels, and the batches that were made meanwhile
    cpu, start = own_cpu(), time.perf_counter()
    waited = run(steps)
    seconds = time.perf_counter() - start
    return {
        "images_per_s": round(steps * BATCH / seconds),
        "wait_share": round(waited / seconds, 4),
        "cpu_ms_per_step": round((own_cpu() - cpu) / steps * 1000, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["check", "train"])
    parser.add_argument("loader", nargs="?", choices=["none", "torch", "dataset", "built-in"])
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    parser.add_argument("--service", action="store_true", help="read through a service")
    parser.add_argument("--finish-on-cpu", action="store_true", help="to show what that costs")
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    data = args.data.resolve()
    if args.command == "check":
        return check(data)
    if args.finish_on_cpu:
        _outputs.ACCELERATORS.clear()
    with service(data) if args.service else nullcontext(("", None)) as (address, server):
        loaders: dict[str, Callable[[], Pairs]] = {
            "none": no_input,
            "torch": lambda: data_loader(data),
            "dataset": lambda: forebay(wrapped(data), address),
            "built-in": lambda: forebay(floats(data), address),
        }
        print(json.dumps(train(loaders[args.loader](), args.steps, server)), flush=True)


if __name__ == "__main__":
    main()
