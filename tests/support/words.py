"""A tokenizer that needs no download: each word is a token, and `w7` has the id 7."""

import json
import random

END, SPECIAL = 1, ["[UNK]", "<end>", "<user>", "<assistant>"]
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant> {% endif %}"


def write_tokenizer(folder, size=5000):
    words = [*SPECIAL, *(f"w{id}" for id in range(len(SPECIAL), size))]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": word, "special": True} | flags for id, word in enumerate(SPECIAL)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "unk_token": "[UNK]",
            "vocab": {word: id for id, word in enumerate(words)},
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    config = {"chat_template": TEMPLATE, "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def text_of(ids):
    return " ".join(f"w{id}" for id in ids)


def documents(count, median=12, seed=0):
    """Lists of ids with log-normal lengths. Each repeats one id, which no other has."""
    rng = random.Random(seed)
    return [[10 + number] * int(median * rng.lognormvariate(0, 1)) for number in range(count)]
