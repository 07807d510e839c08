"""`tokenize` gives the ids that transformers gives."""

import functools
import json
import random
import shutil
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import forebay as fb
from support.cluster import ROOT

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"
XLM_R = "FacebookAI/xlm-roberta-base"

REAL = (ROOT / "docs/concepts/architecture.md").read_text().split("\n\n")
REAL += (ROOT / "LICENSE").read_text().split("\n\n")
REAL += [(ROOT / "python/forebay/_batch.py").read_text()]
AWKWARD = [
    "",
    " ",
    "\n",
    " leading and trailing ",
    "I'm sure they'LL say it's 1234567.89, or  12 ½ ² ٣",
    "a<|endoftext|>b <|im_start|> <s> c</s>d <unk> [SEP] [mask] <mask> <extra_id_7>x <|im_",
    "<s>",
    "nul\0in\0\0side \x01\x04\x1b\x7f\x85\xad\ufffd\ufeff",
    "cafe\u0301 café Å A\u030a ﬁ ǅ İı ΟΔΟΣ ß Z\u0351\u036b\u0343a\u0300\u0316 \u0301",
    "👩‍👩‍👧‍👦 🇳🇴 👍🏽 ❤️ \U0010ffff \U000e0041",
    "日本語のテキスト、中文文本。한국어 텍스트 \uff21\uff42 ﾊﾝｶｸ 𠮷",
    "Привет, мир! مرحبا بالعالم שלום สวัสดีครับ नमस्ते",
    "tabs\t\tand\r\nlines\n\n\n \u00a0\u2003\u2028\u3000\u200b end",
    "▁already ▁▁marked Ġhere ##too <0x41>",
    "a" + " " * 5000 + "b" + "\n" * 3000 + " \t" * 1000,
    "x" * 99 + " " + "y" * 101,
]


def shuffled_fragments(count):
    """Texts in which the awkward cases meet each other."""
    rng = random.Random(0)
    source = "".join(text[:100] for text in AWKWARD)
    starts = [[rng.randrange(len(source)) for _ in range(8)] for _ in range(count)]
    return ["".join(source[at : at + rng.randrange(1, 20)] for at in row) for row in starts]


TEXTS = REAL + AWKWARD + shuffled_fragments(300)
MEGABYTE = "".join(random.Random(0).choices("etaoinshr", k=1 << 20))


@functools.cache
def download(name):
    return Path(snapshot_download(name, allow_patterns=["*token*.json", "config.json"]))


def tokenize(texts, tokenizer, **options):
    pipeline = fb.from_arrays({"text": texts}).tokenize("text", tokenizer, **options)
    [batch] = fb.Loader(pipeline.batch(len(texts)))
    assert batch["tokens"].values.dtype == "int32"
    return batch["tokens"].to_list()


def assert_same_ids(texts, tokenizer, reference, **options):
    expected = reference(texts, truncation="max_length" in options, **options)["input_ids"]
    actual = tokenize(texts, tokenizer, **options)
    assert [text[:200] for text, a, b in zip(texts, actual, expected, strict=True) if a != b] == []


def write_json(path, value):
    path.write_text(json.dumps(value))


@pytest.fixture(scope="module")
def sentencepiece_bpe():
    """A tokenizer.json laid out like Llama 2's: no pre-tokenizer, and bytes for unknown text."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, special_tokens=reserved)
    trained.train_from_iterator(REAL, trainer)
    model = json.loads(trained.to_str())["model"]
    vocabulary = model["vocab"] | {"▁▁": len(model["vocab"])}
    merges = [*map(tuple, model["merges"]), ("▁", "▁")]

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True
        )
    )
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(reserved[:3])
    return tokenizer.to_str()


@pytest.fixture
def small(tmp_path, sentencepiece_bpe):
    (tmp_path / "tokenizer.json").write_text(sentencepiece_bpe)
    return tmp_path


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, BERT, T5, XLM_R])
def test_ids_equal_those_of_transformers(name):
    folder = download(name)
    # The whole megabyte is slow in a dev build, so one tokenizer of each kind gets it.
    long_word = MEGABYTE[:50_000] if name in (SMOLLM2, XLM_R) else MEGABYTE
    assert_same_ids([*TEXTS, long_word], folder, AutoTokenizer.from_pretrained(folder))


def test_a_file_of_another_name_is_used_as_written(tmp_path):
    # Its class would drop the file's split at digits.
    path = str(shutil.copy(download(SMOLLM2) / "tokenizer.json", tmp_path / "smollm2.json"))
    assert_same_ids(TEXTS, path, PreTrainedTokenizerFast(tokenizer_file=path))


def test_sentencepiece_style_bpe(small):
    path = str(small / "tokenizer.json")
    assert_same_ids([*TEXTS, MEGABYTE], path, PreTrainedTokenizerFast(tokenizer_file=path))


@pytest.mark.parametrize(
    ("config", "model_type"),
    [
        ({"tokenizer_class": "LlamaTokenizer"}, "llama"),
        ({"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, "llama"),
        ({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, "llama"),
        ({"tokenizer_class": "LlamaTokenizer"}, "phi3"),
        ({"tokenizer_class": "LlamaTokenizer"}, "mistral"),
        ({"tokenizer_class": "GemmaTokenizer"}, "gemma"),
        ({"tokenizer_class": "LlamaTokenizer", "split_special_tokens": True}, "llama"),
    ],
)
def test_the_class_that_the_folder_names_applies(small, config, model_type):
    write_json(small / "tokenizer_config.json", config)
    write_json(small / "config.json", {"model_type": model_type})
    assert_same_ids(TEXTS, small, AutoTokenizer.from_pretrained(small))


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True},
    ],
)
def test_classes_for_byte_level_vocabularies(tmp_path, config):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(REAL + AWKWARD, vocab_size=1500, min_frequency=1)
    trained.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", config)
    assert_same_ids(TEXTS, tmp_path, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("layout", ["old", "new"])
def test_tokens_that_only_the_other_files_add(small, layout):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[SEP]"}
    if layout == "old":
        write_json(small / "added_tokens.json", {"already": 1501})
        mask = {"content": "<mask>", "lstrip": True, "normalized": False}
        special = {"mask_token": mask, "additional_special_tokens": ["<|im_start|>"]}
        write_json(small / "special_tokens_map.json", special)
    else:
        config["added_tokens_decoder"] = {
            "1": {"content": "<s>", "special": True, "rstrip": True, "normalized": False},
            "1501": {"content": "<mask>", "special": True, "lstrip": True, "normalized": False},
        }
        config["extra_special_tokens"] = ["<|im_start|>"]
    write_json(small / "tokenizer_config.json", config)
    assert_same_ids(TEXTS, small, AutoTokenizer.from_pretrained(small))


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_keeps_the_special_tokens(tmp_path, side):
    shutil.copy(download(BERT) / "tokenizer.json", tmp_path)
    config = {"tokenizer_class": "BertTokenizer", "truncation_side": side}
    write_json(tmp_path / "tokenizer_config.json", config)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(AWKWARD, tmp_path, reference, max_length=7)
    assert_same_ids(AWKWARD, tmp_path, reference, max_length=7, add_special_tokens=False)
    with pytest.raises(fb.ForebayError, match="less than the 2 special tokens"):
        tokenize(["text"], tmp_path, max_length=1)


def test_saved_padding_and_truncation_do_not_apply(small):
    path = str(small / "tokenizer.json")
    expected = tokenize(AWKWARD, path)
    saved = tokenizers.Tokenizer.from_file(path)
    saved.enable_padding(length=16)
    saved.enable_truncation(16)
    saved.save(str(small / "padded.json"))
    assert tokenize(AWKWARD, small / "padded.json") == expected


def test_eos_may_be_a_token_or_an_id(small):
    [plain] = tokenize(["some text"], small)
    assert tokenize(["some text"], small, eos="</s>") == [[*plain, 2]]
    assert tokenize(["some text"], small, eos=2) == [[*plain, 2]]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("model", {"vocab": {"a": 4_000_000_000}}, "has the id 4000000000"),
        ("model", {"vocab": {}}, "cannot be used"),
        ("model", {"merges": [["no", "such"]]}, "cannot be used"),
        ("model", {"type": "Novel"}, "cannot be used"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "AAAA"}, "cannot be used"),
        ("normalizer", {"type": "Replace", "pattern": {"Regex": "("}, "content": ""}, "be used"),
    ],
)
def test_a_broken_tokenizer_is_refused(small, sentencepiece_bpe, part, change, message):
    definition = json.loads(sentencepiece_bpe)
    definition[part] |= change
    write_json(small / "tokenizer.json", definition)
    with pytest.raises(fb.ForebayError, match=message):
        tokenize(["text"], small)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_file_that_is_cut_short_is_named(small, name):
    (small / name).write_text('{"model": {')
    with pytest.raises(fb.ForebayError, match=f"{name} is not a JSON object"):
        tokenize(["text"], small)
