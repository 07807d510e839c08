"""Trains a ResNet on ImageNet-style TFRecords, fed by the service, and resumes if run again.

    forebay serve &
    torchrun --nproc-per-node 8 imagenet_ddp.py 'data/train-*.tfrecord' --service localhost:5050

Each record is a tf.train.Example with an encoded `image` and a `label` from 0.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision

import forebay as fb

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("shards")
parser.add_argument("--service", help="the dispatcher; without one, each rank reads for itself")
parser.add_argument("--model", default="resnet50")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt")
parser.add_argument("--save-every", type=int, default=1000, help="steps")
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device = "cuda" if on_gpu else "cpu"
dist.init_process_group("nccl" if on_gpu else "gloo")

train = (
    fb.read_tfrecord(args.shards)
    .shuffle()
    .parse_example({"image": fb.FixedLen([], "bytes"), "label": fb.FixedLen([], "int64")})
    .decode_image("image")
    .random_resized_crop("image", args.size)
    .random_flip("image")
    .normalize("image", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    .channels_first("image")
    .batch(args.batch_size, drop_remainder=True)
)
loader = fb.Loader(train, service=args.service, output="torch", device=device, progress=True)

model = torch.nn.parallel.DistributedDataParallel(
    torchvision.models.get_model(args.model).to(device)
)
rate = 0.1 * args.batch_size * loader.world_size / 256
optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=1e-4)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30 * len(loader))

# The loader's state is the same on all ranks, so rank 0's copy serves them all.
parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint, map_location=device).items():
        parts[name].load_state_dict(state)

for epoch in range(loader.epoch, args.epochs):
    loader.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        schedule.step()
        if loader.rank == 0 and loader.remaining % args.save_every == 0:
            unfinished = args.checkpoint.with_suffix(".tmp")
            torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
            unfinished.replace(args.checkpoint)

dist.destroy_process_group()
