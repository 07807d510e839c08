"""Documents in packed rows stay apart in transformers' models, and the examples for text run."""

import json
import math
import os
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

import forebay as fb
from forebay import _frameworks
from support import hf
from support.hf import VOCABULARY, arguments, llama
from support.trainers import example

# Fetching a tokenizer is part of installing, so it needs the proxies that the tests run without.
INSTALL_ENVIRONMENT = dict(os.environ)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW = 16
OFFSETS = np.cumsum([0, 5, 9, 2, 16, 1, 7, 3, 12, 6, 4, 8])
TOKENS = np.random.default_rng(0).integers(1, VOCABULARY, OFFSETS[-1], np.int32)
DOCUMENTS = fb.from_arrays({"tokens": fb.Ragged(TOKENS, OFFSETS)})
PACKED = DOCUMENTS.pack_sequences("tokens", ROW, mode="best_fit").causal_lm()


@pytest.fixture(autouse=True)
def quickly():
    with hf.quickly():
        yield


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, initializer_range=0.3, **sizes)
    return transformers.GPT2LMHeadModel(config)


def loss_one_by_one(model, offsets=OFFSETS):
    """The mean over all labels, with each document in a call of its own."""
    documents = [torch.tensor(TOKENS[None, a:b]).long() for a, b in pairwise(offsets) if b - a > 1]
    losses = [model.eval()(input_ids=ids, labels=ids).loss.item() for ids in documents]
    return np.average(losses, weights=[ids.numel() - 1 for ids in documents])


def one_batch(pipeline, output="torch"):
    [batch] = fb.Loader(pipeline.batch(100), output=output)
    return batch


def evaluate(folder, model, pipeline, collator=None, **options):
    args = arguments(folder, per_device_eval_batch_size=2, **options)
    return fb.hf.Trainer(model, args, collator).evaluate(pipeline)["eval_loss"]


@pytest.mark.parametrize("make_model", [llama, gpt2])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("mode", ["best_fit", "concat"])
def test_the_loss_on_packed_rows_is_that_on_their_documents(make_model, attention, mode):
    model = make_model().eval()
    model.set_attn_implementation(attention)
    cuts = np.arange(0, len(TOKENS), ROW) if mode == "concat" else OFFSETS
    expected = pytest.approx(loss_one_by_one(model, np.union1d(OFFSETS, cuts)), rel=1e-5)
    batch = one_batch(DOCUMENTS.pack_sequences("tokens", ROW, mode=mode).causal_lm())
    assert model(**batch, use_cache=False).loss.item() == expected
    assert model(**fb.hf.flatten(batch), use_cache=False).loss.item() == expected
    assert model(**batch, use_cache=True).loss.item() != expected


def test_the_trainer_keeps_documents_apart_despite_a_cache_or_a_mask(tmp_path, caplog):
    def add_mask(rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    expected = pytest.approx(loss_one_by_one(llama()), rel=1e-5)
    stored = fb.from_arrays(one_batch(PACKED, "numpy"))
    for pipeline in (PACKED, stored):
        assert evaluate(tmp_path, llama(), pipeline, use_cache=True) == expected
        assert evaluate(tmp_path, llama(), pipeline, add_mask) == expected
    assert evaluate(tmp_path, llama(), DOCUMENTS.causal_lm()) == expected

    args = arguments(tmp_path, use_cache=True, max_steps=1, gradient_accumulation_steps=3)
    trainer = fb.hf.Trainer(llama(attention_dropout=0.0), args, train_dataset=PACKED.shuffle())
    assert trainer.train().training_loss == expected
    assert "see each other" not in caplog.text


def test_the_trainer_gives_flash_attention_its_boundaries(tmp_path):
    def attend(module, query, key, value, mask, cu_seq_lens_q, max_length_q, **kwargs):
        """What FlashAttention's kernel for variable lengths computes."""
        assert (cu_seq_lens_q.dtype, cu_seq_lens_q.diff().max()) == (torch.int32, max_length_q)
        rows, heads, tokens, width = query.shape
        flat = [part.transpose(0, 1).reshape(heads, -1, width) for part in (query, key, value)]
        attention = torch.nn.functional.scaled_dot_product_attention
        outputs = [
            attention(*(part[:, start:end] for part in flat), is_causal=True)
            for start, end in pairwise(cu_seq_lens_q)
        ]
        return torch.cat(outputs, 1).transpose(0, 1).reshape(rows, tokens, heads, width), None

    transformers.AttentionInterface.register("flash_on_the_cpu", attend)
    model = llama()
    expected = loss_one_by_one(model)
    model.config._attn_implementation = "flash_on_the_cpu"
    assert evaluate(tmp_path, model, PACKED) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "looks_across"),
    [
        ("opt", {"ffn_dim": 16, "init_std": 0.3}, False),
        ("falcon", {}, False),
        ("bloom", {}, True),  # takes no position_ids
        ("lfm2", {"layer_types": ["conv"], "num_key_value_heads": 2}, True),
    ],
)
def test_a_warning_tells_if_a_model_looks_across_documents(
    tmp_path, caplog, kind, options, looks_across
):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = sizes | options | {"vocab_size": VOCABULARY, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for pipeline in (PACKED, fb.from_arrays(one_batch(PACKED, "numpy"))):
        _frameworks.warn_once.cache_clear()
        caplog.clear()
        loss = evaluate(tmp_path, model, pipeline)
        assert (loss != pytest.approx(loss_one_by_one(model), rel=1e-5)) == looks_across
        assert ("see each other" in caplog.text) == looks_across


def test_labels_are_not_shifted_twice(tmp_path):
    with pytest.raises(fb.PipelineError, match="shifts its labels itself"):
        evaluate(tmp_path, llama(), DOCUMENTS.causal_lm(shift=True))


@pytest.mark.parametrize(("output", "kind"), [("numpy", "np"), ("torch", "pt")])
def test_flatten_gives_what_the_flattening_collator_does(output, kind):
    options = {"return_flash_attn_kwargs": True, "return_seq_idx": True, "return_tensors": kind}
    collate = transformers.DataCollatorWithFlattening(**options)
    expected = collate([{"input_ids": TOKENS[start:end]} for start, end in pairwise(OFFSETS)])
    one_row = DOCUMENTS.pack_sequences("tokens", len(TOKENS))
    for pipeline in (DOCUMENTS, one_row):
        flat = fb.hf.flatten(one_batch(pipeline.causal_lm(), output), seq_idx=True)
        assert flat.keys() == expected.keys()
        for name, value in expected.items():
            assert type(flat[name]) is type(value), name
            assert getattr(flat[name], "dtype", None) == getattr(value, "dtype", None), name
            assert np.array_equal(flat[name], value), name


# The examples


@pytest.fixture(scope="module")
def smollm2():
    """A folder with SmolLM2's tokenizer and settings, and no weights."""
    from huggingface_hub import hf_hub_download

    with pytest.MonkeyPatch.context() as patch:
        for name, value in INSTALL_ENVIRONMENT.items():
            if name.lower().endswith("_proxy"):
                patch.setenv(name, value)
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            path = hf_hub_download(SMOLLM2, name)
    return os.path.dirname(path)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def run_example(name, model, folder, *flags):
    flags = [*flags, "--model", model, "--tiny", "--length", 64, "--output", folder / "out"]
    return example(name).main([str(flag) for flag in [*flags, "--learning-rate", 0.05]])


def test_the_pretraining_example_learns_and_resumes(tmp_path, smollm2):
    web = [{"text": f"The river rose {n} feet, and the town moved uphill."} for n in range(100)]
    code = [{"text": f"def add(x):\n    return x + {n}\n"} for n in range(100)]
    inputs = [
        *("--input", write_jsonl(tmp_path / "web.jsonl", web), 0.7),
        *("--input", write_jsonl(tmp_path / "code.jsonl", code), 0.3),
    ]
    flags = [*inputs, "--held-out", 5, "--batch-size", 1]
    first = run_example("pretrain", smollm2, tmp_path, *flags, "--steps", 10)
    assert first.train_loader.stats()["shares"][str(tmp_path / "web.jsonl")] == pytest.approx(0.7)
    assert max(first.evaluate()[f"eval_{name}_loss"] for name in first.eval_dataset) < 9
    longer = run_example("pretrain", smollm2, tmp_path, *flags, "--steps", 12)
    assert (longer.state.global_step, longer.train_loader.stats()["batches"]) == (12, 2)


def test_the_chat_example_learns_what_the_assistant_says(tmp_path, smollm2):
    def chat(number):
        question = {"role": "user", "content": f"Is {number} a number?"}
        return {"messages": [question, {"role": "assistant", "content": "Yes, it is."}]}

    chats = write_jsonl(tmp_path / "chats.jsonl", map(chat, range(12)))
    trainer = run_example("chat_finetune", smollm2, tmp_path, chats, "--batch-size", 1)
    labels = next(iter(trainer.get_eval_dataloader()))["labels"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.decode(labels[labels != -100]).strip() == "Yes, it is.<|im_end|>"
    assert trainer.evaluate()["eval_loss"] < math.log(len(tokenizer)) / 2
