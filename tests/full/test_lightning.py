"""A loader passed to Lightning's `fit`."""

import json

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import forebay as fb
from forebay import _frameworks, _lightning
from support.cluster import ROOT
from support.data import ids
from support.trainers import ON_LOOPBACK, python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")
WORDS = fb.Ragged(np.arange(16), np.arange(17))
ROWS = fb.from_arrays({"id": np.arange(16), "name": list("abcd") * 4, "words": WORDS})
TRAIN = ROWS.shuffle().batch(4)


@pytest.fixture(autouse=True)
def forget_warnings():
    _frameworks.warn_once.cache_clear()


def forebay_warnings(caplog):
    records = [record for record in caplog.records if record.name == "forebay"]
    return [record.message for record in records if record.levelname == "WARNING"]


class Model(lightning.LightningModule):
    def __init__(self, sizes_schedule=False):
        super().__init__()
        self.sizes_schedule = sizes_schedule
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.validated = [], []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["id"].tolist()))
        return (self.weight - batch["id"].float().mean()) ** 2

    def validation_step(self, batch):
        self.validated += batch["id"].tolist()

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        if self.sizes_schedule:
            assert self.trainer.estimated_stepping_batches == 12
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def fit(
    train=TRAIN, resume=None, save=None, validate=False, device=None, schedule=False, **options
):
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(save),
        callbacks=[ModelCheckpoint(save_top_k=-1, **save)] if save else [],
        **{"max_epochs": 3, "limit_val_batches": None if validate else 0} | options,
    )
    model, loader = Model(schedule), fb.Loader(train, output="torch", device=device)
    trainer.fit(model, loader, fb.Loader(ROWS.batch(4), output="torch"), ckpt_path=resume)
    return model


@pytest.mark.parametrize("steps", [4, 3])
def test_each_epoch_is_reshuffled_even_if_lightning_cuts_it_short(steps, caplog):
    model, loader = fit(limit_train_batches=steps, validate=True), fb.Loader(TRAIN)
    expected = [(epoch, ids([batch])) for epoch in range(3) for batch in list(loader)[:steps]]
    assert model.seen == expected
    assert model.validated == list(range(8)) + list(range(16)) * 3  # a sanity check comes first
    assert "from its start again" not in caplog.text


@pytest.mark.parametrize(
    ("save", "options"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"device": "cpu", "validate": True}),
        ({"every_n_train_steps": 1}, {"limit_train_batches": 3}),
        ({"every_n_train_steps": 1}, {"schedule": True}),
        ({"every_n_train_steps": 1}, {"max_epochs": None, "max_steps": 12}),
        ({}, {}),
        ({}, {"schedule": True}),
        ({}, {"max_epochs": None, "max_steps": 12}),
        ({}, {"max_epochs": None, "max_steps": 12, "validate": True}),
        ({}, {"validate": True}),
        ({}, {"validate": True, "val_check_interval": 2}),
        ({"save_on_train_epoch_end": False}, {"validate": True}),
    ],
    ids=str,
)
def test_training_resumes_from_each_of_lightnings_checkpoints(tmp_path, save, options, caplog):
    whole = fit(save={"dirpath": tmp_path, "filename": "{step}", **save}, **options)
    saved = {int(path.stem.removeprefix("step=")): path for path in tmp_path.iterdir()}
    assert len(saved) >= 3
    for step in sorted(saved)[:5]:
        resumed = fit(resume=saved[step], **options)
        assert resumed.seen == whole.seen[step:], step
        assert torch.equal(resumed.weight, whole.weight)
    assert forebay_warnings(caplog) == []


def test_an_endless_loader_trains_and_resumes_when_it_is_given_a_length(tmp_path):
    endless = ROWS.shuffle().repeat().batch(4)
    unlimited = fit(endless, max_steps=9)
    assert [batch for _, batch in unlimited.seen] == [ids([b]) for b in fb.Loader(endless.take(9))]

    save = {"dirpath": tmp_path, "filename": "{step}", "every_n_train_steps": 5}
    assert fit(endless.take(9), save=save, max_epochs=1).seen == unlimited.seen
    resumed = fit(endless.take(9), resume=tmp_path / "step=5.ckpt", max_epochs=1)
    assert resumed.seen == unlimited.seen[5:]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_batch_that_lightning_reads_ahead_of_an_endless_loader_is_not_skipped(tmp_path, device):
    options = {"train": ROWS.shuffle().repeat().batch(4), "max_steps": 6, "device": device}
    save = {"dirpath": tmp_path, "filename": "{step}", "every_n_train_steps": 1}
    whole = fit(save=save, **options)
    for step in (1, 4):
        assert fit(resume=tmp_path / f"step={step}.ckpt", **options).seen == whole.seen[step:]


def test_an_unknown_lightning_warns_once(monkeypatch, caplog):
    monkeypatch.setattr(lightning, "__version__", "2.60.1")
    assert len(list(fb.Loader(TRAIN))) == 4
    assert forebay_warnings(caplog) == []
    assert len(fit().seen) == 12
    [warning] = forebay_warnings(caplog)
    assert "this is Lightning 2.60.1; install 2.6" in warning


def test_a_resume_without_lightnings_private_hooks_warns(tmp_path, monkeypatch, caplog):
    # Lightning needs its own hooks, so the one that is missing has to be made up.
    monkeypatch.setattr(_lightning, "RESUME_HOOKS", ("_renamed",))
    fit(save={"dirpath": tmp_path, "filename": "{step}", "every_n_train_steps": 5})
    assert forebay_warnings(caplog) == []
    fit(resume=tmp_path / "step=5.ckpt", schedule=True)
    [warning] = forebay_warnings(caplog)
    assert "may not resume where" in warning


def test_a_resume_that_loses_a_cycling_loaders_position_warns(tmp_path, caplog):
    class Paired(Model):
        def training_step(self, batch):
            return super().training_step(batch[0])

    def run(**options):
        save = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3)
        trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=[save], max_epochs=1)
        loaders = [fb.Loader(pipeline, output="torch") for pipeline in (TRAIN, TRAIN.take(2))]
        trainer.fit(Paired(), loaders, **options)

    run()
    assert forebay_warnings(caplog) == []
    run(ckpt_path=tmp_path / "step=3.ckpt")
    assert "saved position in epoch 1 is lost" in forebay_warnings(caplog)[0]


def test_predict_sees_each_record_once():
    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    loader = fb.Loader(ROWS.batch(5), output="torch")
    for _ in range(2):
        assert torch.cat(trainer.predict(Model(), loader)).tolist() == list(range(16))


@pytest.mark.parametrize("launcher", ["ddp", "ddp_fork", "fabric"])
def test_ranks_share_an_epoch_and_the_host_from_a_loader_made_before_them(tmp_path, launcher):
    python(ROOT / "tests/support/lightning_ddp.py", tmp_path, launcher, **ON_LOOPBACK)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert sorted(first["seen"] + second["seen"]) == list(range(15))
    with fb.Loader(TRAIN) as alone:
        list(alone)
    assert first["threads"] == second["threads"] == max(1, alone.stats()["threads"] // 2)
