"""Lightning starts a second rank of this script, and each writes down what it trained on."""

import json
import sys
from pathlib import Path

import lightning
import numpy as np
import torch

import forebay as fb


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        self.seen += batch["id"].tolist()
        return self.weight**2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


loader = fb.Loader(fb.from_arrays({"id": np.arange(15)}).shuffle().batch(4), output="torch")
assert loader.classes == []  # as a script would ask, to size its model
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
)
trainer.fit(model := Model(), loader)
Path(sys.argv[1], f"{trainer.global_rank}.json").write_text(json.dumps(model.seen))
trainer.strategy.barrier()
