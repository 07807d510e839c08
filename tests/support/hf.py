"""Tiny models and runs of Hugging Face's Trainer, in this process or as ranks of their own."""

import gc
import multiprocessing
import os
import pickle
import re
import signal
from contextlib import contextmanager

import numpy as np
import torch
import transformers

import forebay as fb
from forebay import _frameworks
from support.cluster import ROOT, free_port
from support.trainers import ON_LOOPBACK

VOCABULARY = 128


@contextmanager
def quickly():
    """On one thread, and without the Trainer's garbage collections walking all that is imported."""
    _frameworks.warn_once.cache_clear()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        torch.set_num_threads(threads)


def llama(**options):
    """The same weights each time. Dropout makes a run depend on the generators' states too."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    options = {"attention_dropout": 0.1, "initializer_range": 0.3} | options
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, **sizes, **options
    )
    return transformers.LlamaForCausalLM(config)


def arrays(count, first=0):
    """Each record's first token is its number, and records differ in how many labels count."""
    tokens = np.random.default_rng(first).integers(0, VOCABULARY, (count, 6), np.int32)
    tokens[:, 0] = np.arange(first, first + count)
    labels = np.where(np.arange(6) <= np.arange(count)[:, None] % 4, -100, tokens)
    return {"input_ids": tokens, "labels": labels, "note": ["not for the model"] * count}


def records(count, first=0):
    return fb.from_arrays(arrays(count, first))


def arguments(folder, **options):
    defaults = {
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "save_strategy": "no",
    }
    return transformers.TrainingArguments(str(folder), **defaults | options)


class Trainer(fb.hf.Trainer):
    """Notes the records of each batch that it trains on."""

    def train(self, *args, **kwargs):
        self.seen = []
        return super().train(*args, **kwargs)

    def training_step(self, model, inputs, *args):
        numbers = inputs["input_ids"][:, 0].tolist()
        self.seen.append(numbers[: getattr(inputs, "records", None)])
        return super().training_step(model, inputs, *args)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


# What ranks run


class Kill(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, count, resume=None, kill_at=None, dropout=0.1, **options):
    args = arguments(folder, save_strategy="steps", eval_strategy="steps", eval_steps=3, **options)
    data = {"train_dataset": records(count).shuffle(), "eval_dataset": records(5, 100)}
    trainer = Trainer(llama(attention_dropout=dropout), args, callbacks=[Kill(kill_at)], **data)
    trainer.train(resume)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return {"weights": weights(trainer.model), "seen": trainer.seen, "eval_losses": losses}


def evaluate(folder, cases):
    """For each count and batch size: the metrics, and the records in the order predicted."""

    def compute_metrics(prediction):
        lengths = {len(part) for part in prediction}
        return {"numbers": prediction.inputs[:, 0].tolist(), "lengths": sorted(lengths)}

    results = []
    for count, size in cases:
        options = {"per_device_eval_batch_size": size, "include_for_metrics": ["inputs", "loss"]}
        trainer = Trainer(llama(), arguments(folder, **options), compute_metrics=compute_metrics)
        results.append(trainer.predict(records(count)))
    return results


def accelerate_loop(folder, resume=False, kill_at=None):
    """Runs the loop in the docs."""
    page = (ROOT / "docs/guides/hugging-face.md").read_text()
    [code] = re.findall(r"```python.*\n(from accelerate (?:.*\n)*?)```", page)
    model, seen = llama(), []

    def note(module, args, inputs):
        if len(seen) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        seen.append(inputs["input_ids"][:, 0].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    os.chdir(folder)
    train = records(20).cast("labels", "int64").select("input_ids", "labels").shuffle().batch(2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    given = {"fb": fb, "model": model, "optimizer": optimizer, "train": train, "epochs": 3}
    exec(code, given | {"resume": resume, "time_to_save": lambda: True})  # noqa: S102
    return {"weights": weights(model), "seen": seen}


def run_ranks(count, function, folder, /, *args, killed=False, **kwargs):
    """Calls the function in `count` new processes, and returns each one's result."""
    # They are forked from a server, so that transformers is imported once for them all.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["transformers.trainer", "transformers.models.llama.modeling_llama"]
    )
    folder.mkdir(exist_ok=True)
    port, call = free_port(), (function, (folder, *args), kwargs)
    results = [folder / f"result-{rank}" for rank in range(count)]
    ranks = [
        context.Process(target=_run_rank, args=(rank, count, port, call, results[rank]))
        for rank in range(count)
    ]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
    exit_codes = {process.exitcode for process in ranks}
    if killed:  # a rank may fail on its dead peer before it reaches its own end
        assert -signal.SIGKILL in exit_codes
        return None
    assert exit_codes == {0}
    return [pickle.loads(path.read_bytes()) for path in results]


def _run_rank(rank, count, port, call, result):
    os.environ |= ON_LOOPBACK | {"ACCELERATE_USE_CPU": "true"}
    if count > 1:
        launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ |= {name: str(value) for name, value in (launch | {"MASTER_PORT": port}).items()}
    function, args, kwargs = call
    with quickly():
        result.write_bytes(pickle.dumps(function(*args, **kwargs)))
    if count > 1:
        torch.distributed.barrier()
