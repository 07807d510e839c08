"""Lightning starts a second rank of this script, and each writes down what it trained on."""

import json
import sys
from pathlib import Path

import lightning
import numpy as np
import torch

import forebay as fb

folder, launcher = sys.argv[1:]


def write(rank, seen):
    result = {"seen": seen, "threads": loader.stats()["threads"]}
    Path(folder, f"{rank}.json").write_text(json.dumps(result))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        self.seen += batch["id"].tolist()
        return self.weight**2

    def on_train_end(self):
        write(self.global_rank, self.seen)
        self.trainer.strategy.barrier()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


loader = fb.Loader(fb.from_arrays({"id": np.arange(15)}).shuffle().batch(4), output="torch")
assert loader.classes == []  # as a script would ask, to size its model
if launcher == "fabric":
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    write(fabric.global_rank, [i for batch in loader for i in batch["id"].tolist()])
    fabric.barrier()
else:
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=launcher, max_epochs=1, barebones=True
    )
    trainer.fit(Model(), loader)
