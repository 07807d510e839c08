"""Language-model workloads. A record is one row of 1,024 tokens, and a batch has 32.

    text.py make --texts DIR --tokenizer tokenizer.json --data DIR
    text.py WORKLOAD LOADER --data DIR [--seconds N]

    text     JSON Lines documents, shuffled, tokenised, joined by an end token and cut into rows
    tokens   the same rows, shuffled, from a flat file of uint16

It prints what loaders.py prints, and uses its `measure`. The tokenizer is GPT-2's.
`compare.py text LOADER...` runs several in turn, and `text.py measuring` times the measuring pass.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from loaders import CORES, Batches, cpu_s, exit_with_children, measure, start_forebay

LENGTH, BATCH, END, SHARDS = 1024, 32, 50256, 8


def documents(texts: Path) -> Iterator[str]:
    """Cut the files at blank lines into documents with a web corpus's spread of sizes."""
    rng = random.Random(0)
    for path in sorted(texts.rglob("*.txt")):
        document, size = "", rng.lognormvariate(7.7, 1.0)
        for paragraph in path.read_text(errors="replace").split("\n\n"):
            document += paragraph + "\n\n"
            if len(document) >= size:
                yield document
                document, size = "", rng.lognormvariate(7.7, 1.0)
        if document:
            yield document


def make(texts: Path, tokenizer: Path, data: Path) -> None:
    corpus = list(documents(texts))
    (data / "text").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(tokenizer, data / "tokenizer.json")
    for shard in range(SHARDS):
        lines = (json.dumps({"text": text}) + "\n" for text in corpus[shard::SHARDS])
        (data / f"text/{shard:02}.jsonl").write_text("".join(lines))
    rows = load_tokenizer(data).encode_batch_fast(corpus)
    np.concatenate([[*row.ids, END] for row in rows]).astype("<u2").tofile(data / "tokens.bin")


def load_tokenizer(data: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(data / "tokenizer.json"))


def shards(data: Path) -> list[str]:
    return sorted(map(str, data.glob("text/*.jsonl")))


def read_lines(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from file


def cut(runs: Iterable[np.ndarray]) -> Batches:
    """Join runs of tokens and cut them into batches."""
    rest = np.empty(0, np.int32)
    for run in runs:
        rest = np.concatenate([rest, run])
        whole = len(rest) // (BATCH * LENGTH) * BATCH * LENGTH
        yield from rest[:whole].reshape(-1, BATCH, LENGTH)
        rest = rest[whole:]


def encoder(data: Path) -> Callable[[list[str]], np.ndarray]:
    tokenizer = load_tokenizer(data)

    def encode(texts: list[str]) -> np.ndarray:
        rows = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return np.fromiter(itertools.chain(*((*row.ids, END) for row in rows)), np.int32)

    return encode


def newest_encoder(data: Path) -> Callable[[list[str]], np.ndarray]:
    """tokenizers 1.0, which transformers refuses: install it with `--target DATA/tokenizers-1`."""
    sys.path.insert(0, str(data / "tokenizers-1"))
    tokenizer, end = load_tokenizer(data).compile(), np.array([END], np.uint32)

    def encode(texts: list[str]) -> np.ndarray:
        rows = tokenizer.encode_batch(texts, add_special_tokens=False)
        return np.concatenate(
            [part for row in rows for part in (np.from_dlpack(row.ids_dlpack), end)]
        ).view(np.int32)

    return encode


def by_hand(data: Path) -> Batches:
    """The least that Python can do, on the fastest tokenizers: no shuffle, ranks or resume."""
    lines = (line for path in itertools.cycle(shards(data)) for line in read_lines(path))
    texts, encode = (json.loads(line)["text"] for line in lines), newest_encoder(data)
    yield from cut(encode(list(itertools.islice(texts, 256))) for _ in itertools.count())


def datasets_stream(data: Path) -> Batches:
    import datasets

    rows = datasets.load_dataset("json", data_files=shards(data), split="train", streaming=True)
    encode = encoder(data)
    yield from cut(encode(batch["text"]) for batch in rows.shuffle(0).repeat(None).iter(256))


def grain_dataset(data: Path) -> Batches:
    """Grain has no JSON Lines source, so it is given the lines in memory."""
    import grain

    lines = [line for path in shards(data) for line in read_lines(path)]
    encode = encoder(data)
    rows = grain.MapDataset.source(lines).shuffle(seed=0).repeat().batch(256, batch_fn=list)
    rows = rows.map(lambda batch: encode([json.loads(line)["text"] for line in batch]))
    yield from cut(rows.to_iter_dataset(grain.ReadOptions(CORES, CORES)))


def zephon_pipeline(data: Path) -> Batches:
    from transformers import PreTrainedTokenizerFast
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(data / "tokenizer.json"), eos_token="<|endoftext|>"
    )
    work = StaticMixtureWorkSource(
        [Dataset.from_path("text", str(data / "text"))], {"text": 1.0},
        chunk_size=1024, shuffle_within_shard=True, exhausted_policy="repeat",
        stop_after_passes=None,
    )  # fmt: skip
    rows = Pipeline(work).decode_text()
    rows = rows.tokenize(tokenizer, field="text", special_tokens="eos", add_attention_mask=False)
    for batch in rows.pack_flat(LENGTH, algorithm="wrap", emit_positions=False).batch(BATCH):
        yield np.asarray(batch.to_training(dtype=np.int32)["input_ids"])


def memmap(data: Path) -> Batches:
    """One vectorised gather for each batch."""
    tokens = np.memmap(data / "tokens.bin", "<u2", "r")
    rows = np.asarray(tokens[: len(tokens) // LENGTH * LENGTH]).reshape(-1, LENGTH)
    while True:
        order = np.random.permutation(len(rows))[: len(rows) // BATCH * BATCH]
        for picks in order.reshape(-1, BATCH):
            yield rows[picks].astype(np.int32)


def forebay_pipeline(workload: str, data: Path) -> Any:
    import forebay as fb

    if workload == "tokens":
        rows = fb.read_tokens(data / "tokens.bin", dtype="uint16", length=LENGTH)
    else:
        rows = fb.read_jsonl(shards(data)).tokenize("text", data / "tokenizer.json", eos=END)
        rows = rows.pack_sequences("tokens", LENGTH)
    return rows.shuffle().repeat().select("tokens").batch(BATCH)


def forebay_embedded(workload: str, data: Path) -> Batches:
    import forebay as fb

    yield from (batch["tokens"] for batch in fb.Loader(forebay_pipeline(workload, data)))


def forebay_service(workload: str, data: Path) -> Batches:
    import forebay as fb

    loader = fb.Loader(forebay_pipeline(workload, data), service=start_forebay(data))
    yield from (batch["tokens"] for batch in loader)


def measuring_pass(data: Path) -> dict[str, float]:
    """The CPU time that opening takes for each GB of text, after the scan and with nothing kept."""
    import forebay as fb

    with tempfile.TemporaryDirectory() as index:
        len(fb.Loader(fb.read_jsonl(shards(data)).batch(1), index=index))
        started = cpu_s()
        fb.Loader(forebay_pipeline("text", data), index=index).state_dict()
        spent = cpu_s() - started
    return {"cpu_s_per_gb": round(spent / sum(map(os.path.getsize, shards(data))) * 1e9, 1)}


FOREBAY = {"forebay": forebay_embedded, "forebay-service": forebay_service}
PEERS = {
    "text": {
        "by-hand": by_hand,
        "datasets": datasets_stream,
        "grain": grain_dataset,
        "zephon": zephon_pipeline,
    },
    "tokens": {"memmap": memmap},
}


def checked(batches: Batches) -> Batches:
    for batch in batches:
        if batch.shape != (BATCH, LENGTH) or batch.dtype != np.int32:
            raise ValueError(f"want int32 {(BATCH, LENGTH)}, got {batch.dtype} {batch.shape}")
        yield batch


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=["make", "measuring", *PEERS])
    parser.add_argument("loader", nargs="?")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--texts", type=Path, help="a folder of .txt files")
    parser.add_argument("--tokenizer", type=Path)
    parser.add_argument("--seconds", type=float, default=6.0)
    args = parser.parse_args()
    data = args.data.resolve()
    if args.workload == "make":
        return make(args.texts, args.tokenizer, data)
    if args.workload == "measuring":
        return print(json.dumps(measuring_pass(data)))
    if args.loader in FOREBAY:
        batches = FOREBAY[args.loader](args.workload, data)
    else:
        batches = PEERS[args.workload][args.loader](data)
    print(json.dumps(measure(checked(batches), args.seconds)), flush=True)
    exit_with_children()


if __name__ == "__main__":
    main()
