"""Pipelines and loaders passed to `forebay.hf.Trainer`, and a loop with Accelerate."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import forebay as fb
from support import hf
from support.hf import Trainer, arguments, llama, records, run_ranks, weights

TRAIN = records(13).shuffle()
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture(autouse=True)
def quickly():
    with hf.quickly():
        yield


def train(folder, data=TRAIN, resume=None, given=None, **options):
    trainer = Trainer(llama(), arguments(folder, **options), train_dataset=data, **given or {})
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return trainer


def batches(pipeline, epochs, seed=42):
    with fb.Loader(pipeline, seed=seed) as loader:
        return [batch["input_ids"][:, 0].tolist() for _ in range(epochs) for batch in loader]


def joined(lists):
    return [number for numbers in lists for number in numbers]


def loss_in_one_batch(count):
    data = hf.arrays(count)
    inputs = {name: torch.tensor(data[name]).long() for name in ("input_ids", "labels")}
    return llama().eval()(**inputs).loss.item()


def as_dataset(count):
    data = hf.arrays(count)
    return [
        {name: data[name][i].tolist() for name in ("input_ids", "labels")} for i in range(count)
    ]


# Training


def test_the_arguments_batch_and_seed_a_pipeline(tmp_path):
    trainer = train(tmp_path)
    assert trainer.seen == batches(TRAIN.batch(2), 3)
    assert trainer.state.global_step == 12
    assert trainer.train_loader.stats()["records"] == 39
    options = {"data_seed": 7, "dataloader_drop_last": True, "num_train_epochs": 1}
    assert train(tmp_path, **options).seen == batches(TRAIN.batch(2), 1, seed=7)[:6]


def test_a_pipelines_batch_sets_the_size_and_the_logged_figures(tmp_path):
    trainer = train(tmp_path, TRAIN.batch(5, mask="valid"), num_train_epochs=2)
    assert trainer.seen == batches(TRAIN.batch(5), 2)
    assert trainer.state.train_batch_size == trainer.args.per_device_train_batch_size == 5
    assert trainer.get_total_train_batch_size(trainer.args) == 10
    assert trainer.num_examples(trainer.get_train_dataloader()) == 13


def test_a_pipeline_trains_as_a_dataset_of_the_same_records_does(tmp_path):
    def run(data):
        args = arguments(tmp_path, train_sampling_strategy="sequential")
        trainer = Trainer(llama(attention_dropout=0.0), args, train_dataset=data)
        trainer.train()
        return weights(trainer.model)

    assert run(records(13)) == run(as_dataset(13))


def test_an_ordinary_dataset_resumes_and_evaluates_as_in_transformers(tmp_path):
    def run(kind, resume=None):
        args = arguments(tmp_path, num_train_epochs=1, **EVERY_STEP)
        trainer = kind(llama(), args, None, as_dataset(9), as_dataset(5))
        trainer.train(resume)
        return weights(trainer.model), trainer.evaluate()["eval_loss"]

    assert run(fb.hf.Trainer) == run(transformers.Trainer)
    checkpoint = str(tmp_path / "checkpoint-1")
    assert run(fb.hf.Trainer, checkpoint) == run(transformers.Trainer, checkpoint)


@pytest.fixture
def parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(as_dataset(13)), tmp_path / "tokens.parquet")
    return fb.read_parquet(tmp_path / "tokens.parquet").shuffle()


def test_a_loader_or_the_environment_names_the_service(tmp_path, parquet, service, monkeypatch):
    expected = train(tmp_path, parquet, num_train_epochs=1)
    assert sorted(joined(expected.seen)) == list(range(13))
    batched = fb.Loader(parquet.batch(2), service=service, seed=42)
    unbatched = fb.Loader(parquet, service=service, seed=42, output="torch")
    trainers = [train(tmp_path, loader, num_train_epochs=1) for loader in (batched, unbatched)]
    assert trainers[0].train_loader is batched
    monkeypatch.setenv("FOREBAY_SERVICE", service)
    for trainer in [*trainers, train(tmp_path, parquet, num_train_epochs=1)]:
        assert trainer.train_loader.stats()["workers"]
        assert weights(trainer.model) == weights(expected.model)


def test_making_a_trainer_opens_no_data(tmp_path):
    trainer = Trainer(llama(), arguments(tmp_path), train_dataset=fb.read_parquet(tmp_path / "no"))
    with pytest.raises(fb.ForebayError, match="/no"):
        trainer.train()


def test_a_classifier_gets_its_label_and_ragged_rows_are_padded_by_the_collator(tmp_path):
    def pad(rows):
        width = max(len(row["input_ids"]) for row in rows)
        tokens = [row["input_ids"] + [0] * (width - len(row["input_ids"])) for row in rows]
        return {
            "input_ids": torch.tensor(tokens),
            "labels": torch.tensor([r["label"] for r in rows]),
        }

    tokens = fb.Ragged(np.arange(1, 11), np.array([0, 1, 3, 6, 10]))
    rows = fb.from_arrays({"input_ids": tokens, "label": np.array([0, 1, 1, 0], np.int32)})
    model = transformers.LlamaForSequenceClassification(llama(pad_token_id=0).config)
    by_collator = Trainer(model, arguments(tmp_path), pad).predict(rows)
    by_batch = Trainer(model, arguments(tmp_path)).predict(rows.batch(3, pad={"input_ids": 0}))
    assert by_batch.label_ids.tolist() == by_collator.label_ids.tolist() == [0, 1, 1, 0]
    assert by_batch.metrics["test_loss"] == pytest.approx(by_collator.metrics["test_loss"])
    with pytest.raises(fb.PipelineError, match=r"'input_ids' have from 1 to 4 values; pad"):
        Trainer(model, arguments(tmp_path)).predict(rows)


def test_mistakes_are_named(tmp_path, caplog):
    with pytest.raises(fb.PipelineError, match="without end, so set max_steps"):
        train(tmp_path, TRAIN.repeat())
    with pytest.raises(fb.PipelineError, match="has no batches"):
        train(tmp_path, TRAIN.batch(14, drop_remainder=True))
    with pytest.raises(fb.PipelineError, match=r"none of the pipeline's fields \['note'\]"):
        train(tmp_path, TRAIN.select("note"))
    with pytest.raises(fb.PipelineError, match=r"rank 1 of 2, but .* rank 0 of 1"):
        train(tmp_path, fb.Loader(TRAIN.batch(2), rank=1, world_size=2))
    with pytest.raises(fb.PipelineError, match="remove the batch stage"):
        train(tmp_path, TRAIN.batch(2), auto_find_batch_size=True)
    loader = fb.Loader(TRAIN.batch(2))
    with pytest.raises(fb.PipelineError, match="cannot share it"):
        train(tmp_path, loader, given={"eval_dataset": loader}, eval_on_start=True)
    with pytest.raises(fb.PipelineError, match=r"add take\(n\)"):
        Trainer(llama(), arguments(tmp_path)).evaluate(TRAIN.repeat())
    assert "no shuffle" not in caplog.text
    train(tmp_path, records(2), max_steps=1)
    assert "train_dataset has no shuffle" in caplog.text


# Resuming


def drop_labels_at_random(rows):
    batch = transformers.default_data_collator(rows)
    batch["labels"][:, :-1][torch.rand(len(rows), 5) < 0.5] = -100
    return batch


@pytest.mark.parametrize(
    ("data", "options", "steps"),
    [
        (TRAIN, {}, [1, 4, 6, 12]),
        (TRAIN, {"save_strategy": "epoch"}, [8]),
        (TRAIN, {"max_steps": 7}, [5, 7]),
        (TRAIN.repeat(), {"max_steps": 6}, [4, 6]),
        (TRAIN, {"max_steps": 3, "given": {"data_collator": drop_labels_at_random}}, [1]),
    ],
    ids=["epochs", "saved by epoch", "max_steps", "endless", "random collator"],
)
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, data, options, steps):
    whole = train(tmp_path, data, **EVERY_STEP | options)
    for step in steps:
        resumed = train(tmp_path, data, step, **options)
        done = 2 * step - (step // 4 if data is TRAIN else 0)  # an epoch's last step has one batch
        assert resumed.seen == whole.seen[done:], step
        assert weights(resumed.model) == weights(whole.model), step
        assert resumed.state.epoch == whole.state.epoch
        assert resumed.train_loader.stats()["batches"] == len(resumed.seen)


@pytest.mark.parametrize(("size", "accumulation"), [(1, 3), (5, 2)])
def test_a_run_resumes_under_another_batch_size_and_finishes_its_epochs(
    tmp_path, size, accumulation
):
    whole = train(tmp_path, **EVERY_STEP)
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    resumed = train(tmp_path, resume=5, **options)
    assert joined(resumed.seen) == joined(whole.seen)[17:]
    assert resumed.state.epoch == 3
    assert resumed.state.global_step == resumed.state.max_steps
    assert resumed.lr_scheduler.get_last_lr()[0] == 0
    assert train(tmp_path, resume=5, max_steps=11, **options).state.global_step == 11


def test_a_mixture_resumes_under_other_weights(tmp_path):
    inputs = {"a": records(40), "b": records(40, 50)}

    def mixture(weights):
        return fb.mix(inputs, weights, length=32).shuffle()

    before = train(tmp_path, mixture({"a": 3, "b": 1}), max_steps=4, **EVERY_STEP)
    after = train(tmp_path, mixture({"a": 1, "b": 3}), resume=4, max_steps=12)
    assert sum(number >= 50 for number in joined(after.seen)) == 24
    assert len(set(joined(before.seen + after.seen))) == 48

    # The saved position lies beyond the end of this mixture's epoch.
    shorter = fb.mix(inputs, {"a": 1, "b": 1}, length=8).shuffle()
    after = train(tmp_path, shorter, resume=4, max_steps=8)
    assert len(set(joined(before.seen + after.seen))) == 32


def test_a_checkpoint_in_the_middle_of_a_step_does_not_count_its_batches(tmp_path):
    class Preempt(transformers.TrainerCallback):
        """Saves where `enable_jit_checkpoint` does after a SIGTERM."""

        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                whole._save_checkpoint(whole.model, trial=None)

    whole = Trainer(llama(), arguments(tmp_path, max_steps=4), None, TRAIN, callbacks=[Preempt])
    whole.train()
    assert weights(train(tmp_path, resume=2, max_steps=4).model) == weights(whole.model)


def test_an_unordered_loader_resumes_from_its_own_file(tmp_path):
    def loader():
        return fb.Loader(TRAIN.batch(2), deterministic=False)

    whole = train(tmp_path, loader(), num_train_epochs=1, **EVERY_STEP)
    assert (tmp_path / "checkpoint-2/forebay_state_0.json").exists()
    resumed = train(tmp_path, loader(), resume=2, num_train_epochs=1)
    assert sorted(joined(whole.seen[:4] + resumed.seen)) == list(range(13))


def test_a_checkpoint_without_the_position_is_refused_unless_it_is_waived(tmp_path, caplog):
    whole = train(tmp_path, max_steps=2, **EVERY_STEP)
    with pytest.raises(fb.StateError, match=r"forebay_state\.json: .*seed.*ignore_data_skip"):
        train(tmp_path, resume=1, data_seed=1)
    state = tmp_path / "checkpoint-1/forebay_state.json"
    assert json.loads(state.read_text())["position"] == 4
    state.write_text("{")
    with pytest.raises(fb.StateError, match="cannot resume from"):
        train(tmp_path, resume=1)
    state.unlink()
    with pytest.raises(fb.StateError, match=r"has no forebay_state\.json.*ignore_data_skip"):
        train(tmp_path, resume=1)
    assert train(tmp_path, resume=1, max_steps=2, ignore_data_skip=True).seen == whole.seen[:2]
    assert "read from its start again" in caplog.text


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, ranks):
    options = {"count": 13 * ranks + 1, "save_steps": 3}
    whole = run_ranks(ranks, hf.train, tmp_path / "whole", **options)
    run_ranks(ranks, hf.train, tmp_path / "broken", kill_at=7, killed=True, **options)
    resumed = run_ranks(ranks, hf.train, tmp_path / "broken", resume=True, **options)
    for rank in range(ranks):
        assert resumed[rank]["seen"] == whole[rank]["seen"][11:]
        assert resumed[rank]["weights"] == whole[0]["weights"]
        assert resumed[rank]["eval_losses"] == whole[0]["eval_losses"]
    assert len(set(whole[0]["eval_losses"])) == 4
    everything = joined(joined(result["seen"]) for result in whole)
    assert sorted(everything) == sorted(list(range(options["count"])) * 3)


def test_two_ranks_take_over_from_one_and_an_empty_batch_adds_nothing(tmp_path):
    options = {"num_train_epochs": 1, "save_steps": 1, "optim": "sgd", "dropout": 0.0}
    alone = hf.train(tmp_path, 13, **options)
    checkpoint = str(tmp_path / "checkpoint-1")
    options["per_device_train_batch_size"] = 1
    first, second = run_ranks(2, hf.train, tmp_path / "two", 13, checkpoint, **options)
    assert second["seen"][-1] == []
    assert [a + b for a, b in zip(first["seen"], second["seen"], strict=True)] == alone["seen"][2:]
    assert first["weights"] == pytest.approx(alone["weights"], abs=1e-6)


# Evaluation


@pytest.mark.parametrize("ranks", [1, 2])
def test_evaluation_counts_each_record_once(tmp_path, ranks):
    cases = [(11, 4), (9, 4), (5, 1), (1, 2)]
    for outputs in run_ranks(ranks, hf.evaluate, tmp_path, cases):
        for (count, _), output in zip(cases, outputs, strict=True):
            assert output.metrics["test_numbers"] == list(range(count))
            assert output.metrics["test_lengths"] == [count]
            assert output.metrics["test_loss"] == pytest.approx(loss_in_one_batch(count), rel=1e-5)
            assert output.label_ids.tolist() == hf.arrays(count)["labels"].tolist()


def test_each_of_a_dict_is_evaluated_with_its_own_batch_size_and_the_same_records(tmp_path):
    sets = {
        "masked": records(7).batch(4, mask="valid"),
        "loader": fb.Loader(records(9).batch(2)),
        "sample": records(20).shuffle().take(5),
        "list": as_dataset(1),
    }
    trainer = Trainer(llama(), arguments(tmp_path), eval_dataset=sets)
    first, again, given = trainer.evaluate(), trainer.evaluate(), trainer.evaluate(sets)
    for name, count in [("masked", 7), ("loader", 9), ("list", 1)]:
        assert first[f"eval_{name}_loss"] == pytest.approx(loss_in_one_batch(count), rel=1e-5)
    for name in sets:
        assert (
            first[f"eval_{name}_loss"] == again[f"eval_{name}_loss"] == given[f"eval_{name}_loss"]
        )
    per_step = first["eval_masked_samples_per_second"] / first["eval_masked_steps_per_second"]
    assert per_step == pytest.approx(7 / 2, rel=0.05)
    assert trainer.args.per_device_eval_batch_size == 8


def test_metrics_by_batch_are_told_of_the_last_one(tmp_path):
    calls = []

    def compute_metrics(prediction, compute_result):
        calls.append((len(prediction.label_ids), compute_result))
        return {}

    args = arguments(tmp_path, batch_eval_metrics=True)
    Trainer(llama(), args, compute_metrics=compute_metrics).evaluate(records(18))
    assert calls == [(8, False), (8, False), (2, True)]


# Accelerate


def test_the_documented_accelerate_loop_resumes_in_a_later_epoch(tmp_path):
    whole = run_ranks(2, hf.accelerate_loop, tmp_path / "whole")
    run_ranks(2, hf.accelerate_loop, tmp_path / "broken", kill_at=9, killed=True)
    resumed = run_ranks(2, hf.accelerate_loop, tmp_path / "broken", resume=True)
    steps = [a + b for a, b in zip(whole[0]["seen"], whole[1]["seen"], strict=True)]
    assert steps == batches(records(20).shuffle().batch(4), 3, seed=0)
    for rank in range(2):
        assert resumed[rank]["seen"] == whole[rank]["seen"][8:]
        assert resumed[rank]["weights"] == whole[0]["weights"]
