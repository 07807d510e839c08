"""A torchrun script. Its first launch trains once unbroken, then again until it is killed. Its
second launch resumes. Each launch kills a worker along the way."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import forebay as fb

EPOCHS, SAVE_STEP, KILL_STEP = 3, 17, 20
shards, service, folder, worker = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
checkpoint = folder / "checkpoint"

pipeline = (
    fb.read_tfrecord(shards)
    .shuffle()
    .parse_example({"image": fb.FixedLen([], "bytes"), "label": fb.FixedLen([], "int64")})
    .decode_image("image")
    .random_resized_crop("image", 8)
    .normalize("image", 0.5, 0.25)
    .batch(4)
)


def train(name, loader, kill_worker_at=None, die_at=None):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8 * 8 * 3, 5))
    state = {"model": model, "loader": loader}
    if checkpoint.exists():
        dcp.load(state, checkpoint_id=checkpoint)
    step, seen = (loader.epoch + 1) * len(loader) - loader.remaining, []
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            model.zero_grad()
            scores = model(batch["image"].flatten(1))
            torch.nn.functional.cross_entropy(scores, batch["label"] % 5).backward()
            for weights in model.parameters():
                weights.data -= 0.05 * weights.grad
            seen.append(batch["label"].tolist())
            step += 1
            if die_at and step == SAVE_STEP:
                dcp.save(state, checkpoint_id=checkpoint)
            if step == kill_worker_at and loader.rank == 0:
                os.kill(worker, signal.SIGKILL)
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
    torch.save({"weights": model.state_dict(), "seen": seen}, folder / f"{name}-{loader.rank}.pt")


def load():
    return fb.Loader(pipeline, service=service, output="torch", device="cpu", prefetch=1)


# Asking about the data does not fix the rank, but asking for the length does.
environment = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
early, too_early = load(), load()
assert early.fingerprint
assert len(too_early)
os.environ.update(environment)
dist.init_process_group("gloo")
try:
    iter(too_early)
except fb.PipelineError as error:
    print(error, flush=True)

if checkpoint.exists():
    train("resumed", early, kill_worker_at=SAVE_STEP + 2)
else:
    train("unbroken", early)
    train("broken", load(), kill_worker_at=SAVE_STEP - 2, die_at=KILL_STEP)
dist.destroy_process_group()
