"""`pack_sequences`: every token once, on any source, layout and service, and with a cache."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import forebay as fb
from support import data, functions
from support.cluster import Cluster, run
from support.composed import read_rows, write_rows
from support.words import END, documents, text_of, write_tokenizer

MODES = ["concat", "best_fit"]
DOCUMENTS = documents(1500)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster.start(2, *functions.FLAGS, env=functions.ENV).address


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """`DOCUMENTS` in three shards of a format. The Parquet files have many small row groups."""
    folder = tmp_path_factory.mktemp("corpus")
    rows = [{"text": text_of(ids), "id": id} for id, ids in enumerate(DOCUMENTS)]
    for format in ("jsonl", "jsonl.gz", "parquet"):
        for shard in range(3):
            write_rows(folder / format / f"{shard}.{format}", rows[500 * shard :][:500])
    return lambda format="jsonl": read_rows(folder / format, format)


def segments(batches, field="tokens"):
    """Each segment's tokens. It checks the rows' `segment_ids`, `positions` and padding."""
    found = []
    for batch in batches:
        assert batch["segment_ids"].dtype == batch["positions"].dtype == np.int32
        rows = (batch[name].tolist() for name in (field, "segment_ids", "positions"))
        for tokens, ids, positions in zip(*rows, strict=True):
            lens = [ids.count(id) for id in range(1, max(ids) + 1)]
            padding = [0] * (len(ids) - sum(lens))
            assert ids == [id for id, n in enumerate(lens, 1) for _ in range(n)] + padding
            assert positions == [position for n in lens for position in range(n)] + padding
            assert tokens[sum(lens) :] == padding
            found += [tokens[sum(lens[:index]) :][:n] for index, n in enumerate(lens)]
    return found


def tokens_of(lists):
    return Counter(token for tokens in lists for token in tokens)


def test_concat_keeps_the_order_and_cuts_at_the_ends_of_rows(make_loader, tmp_path, tokenizer):
    rows = [{"text": text_of(ids), "id": 0} for ids in [[5, 6], [7, 8, 9, 10, 11, 12, 13], [14]]]
    tokens = fb.read_jsonl(write_rows(tmp_path / "a.jsonl", rows)).tokenize(
        "text", tokenizer, eos=END
    )
    (batch,) = make_loader(tokens.pack_sequences("tokens", 5, pad=-1).batch(4))
    assert {name: values.tolist() for name, values in batch.items()} == {
        "tokens": [[5, 6, END, 7, 8], [9, 10, 11, 12, 13], [END, 14, END, -1, -1]],
        "segment_ids": [[1, 1, 1, 2, 2], [1, 1, 1, 1, 1], [1, 2, 2, 0, 0]],
        "positions": [[0, 1, 2, 0, 1], [0, 1, 2, 3, 4], [0, 0, 1, 0, 0]],
    }


@pytest.mark.parametrize("seed", range(24))
def test_every_token_comes_once_in_the_same_bytes_anywhere(
    seed, corpus, tokenizer, service, tmp_path
):
    rng, kept = random.Random(seed), DOCUMENTS
    length, mode = rng.choice([8, 33, 128]), MODES[seed % 2]
    pipeline = corpus(["jsonl", "jsonl.gz", "parquet"][seed % 3])
    if rng.random() < 0.4:
        pipeline, kept = pipeline.filter("id % 3 != 0"), [kept[id] for id in range(1500) if id % 3]
    pipeline = pipeline.tokenize("text", tokenizer)
    cache = rng.choice([None, None, "documents", "rows"])
    path = rng.choice([None, tmp_path / "cache"])
    pipeline = pipeline.cache(path) if cache == "documents" else pipeline
    pipeline = pipeline.pack_sequences("tokens", length, mode=mode)
    pipeline = pipeline.cache(path) if cache == "rows" else pipeline
    small = {"buffer_size": 100, "block_size": rng.choice([1, 7])}
    if sizes := rng.choice([None, {"buffer_size": None}, small, small | {"interleave": 2}]):
        pipeline = pipeline.shuffle(**sizes)

    def read(world_size, size, state=None, steps=None, **options):
        """The batches in the order of their positions, and the state after them."""
        layouts = [{"rank": rank, "world_size": world_size} for rank in range(world_size)]
        ranks = [fb.Loader(pipeline.batch(size), **own, **options) for own in layouts]
        for rank in ranks if state else []:
            rank.load_state_dict(state)
        streams = [list(islice(rank, steps)) for rank in ranks]
        return [batch for step in zip(*streams, strict=True) for batch in step], ranks[
            0
        ].state_dict()

    whole, _ = read(1, 50)
    found = segments(whole)
    assert tokens_of(found) == tokens_of(kept)
    assert all(len(set(segment)) == 1 for segment in found)
    if mode == "best_fit":
        assert len(found) == sum(-(-len(document) // length) for document in kept)

    before, state = read(rng.randint(1, 3), 9, steps=4, service=service)
    after, _ = read(rng.randint(2, 3), 40, state, service=rng.choice([None, service]))
    assert len(json.dumps(state)) < 1000
    assert segments(before + after) == found


@pytest.mark.parametrize("mode", MODES)
def test_rows_are_full_and_explain_says_so(mode, corpus, tokenizer):
    rows = corpus("parquet").tokenize("text", tokenizer).pack_sequences("tokens", 64, mode=mode)
    fill = tokens_of(DOCUMENTS).total() / (64 * len(rows))
    assert fill >= 0.99
    assert f"in {len(rows)} rows of 64, {fill:.2%} full" in rows.explain()


def test_golden_order(corpus, tokenizer):
    tokens = corpus("jsonl.gz").tokenize("text", tokenizer, eos=END)
    batches = [
        tokens.pack_sequences("tokens", 16, mode=mode).shuffle().batch(999) for mode in MODES
    ]
    assert data.digests(own[1] for own in batches) == ["2245b4cbd6f94728", "6f8aec786bf36b39"]


def test_lists_as_long_as_the_tokens_are_packed_with_them(tmp_path, make_loader, caplog):
    def record(ids):
        weights = [id / 2 for id in ids]
        return {"ids": ids, "weights": weights, "labels": ids, "tags": [1, 2], "url": "a"}

    path = write_rows(tmp_path / "a.parquet", [record([5, 6]), record([7, 8, 9])])
    rows = fb.read_parquet(path).pack_sequences("ids", 6)
    (batch,) = make_loader(rows.batch(1))
    assert (
        list(batch) == list(rows.schema) == ["ids", "weights", "labels", "segment_ids", "positions"]
    )
    assert batch["weights"].tolist() == [[2.5, 3, 3.5, 4, 4.5, 0]]
    assert batch["labels"].tolist() == [[5, 6, 7, 8, 9, -100]]
    assert '"tags" is left out, as it is not as long as "ids"' in caplog.text
    other = fb.read_parquet(path, ["ids", "weights", "labels"]).pack_sequences("ids", 6)
    assert len(make_loader(fb.concat([rows, other]).batch(1))) == 2


def test_ids_that_a_map_made_are_packed(corpus, make_loader):
    rows = corpus().take(200).map(functions.spell).pack_sequences("ids", 32).shuffle().batch(16)
    batches = list(make_loader(rows))
    assert tokens_of(segments(batches, "ids")) == tokens_of(DOCUMENTS[:200])
    assert batches[0]["ids"].dtype == np.int16
    assert all(np.array_equal(batch["double"], 2 * batch["ids"]) for batch in batches)
    assert "pair" not in batches[0]


def test_a_map_that_gives_other_lengths_is_an_error(corpus):
    tokens = [1]

    def growing(record):
        return {"ids": tokens}

    loader = fb.Loader(corpus().take(50).map(growing).pack_sequences("ids", 8).batch(2))
    assert len(loader) == 4
    tokens.append(1)
    with pytest.raises(
        fb.DataError, match=r"0\.jsonl.*had 1 tokens when it was measured, but has 2"
    ):
        list(loader)


@pytest.mark.parametrize("last", ["pack_sequences", "bucket"])
def test_measuring_fills_a_cache_so_that_text_is_tokenised_once(
    last, store, tmp_path, tokenizer, cluster
):
    lines = "".join(json.dumps({"text": text_of(ids)}) + "\n" for ids in DOCUMENTS).encode()
    text = fb.read_jsonl(store.add("a.jsonl", lines))
    cluster.start_dispatcher("--allow", store.url)
    for _ in range(2):
        cluster.start_worker()

    def loader(size):
        tokens = text.tokenize("text", tokenizer).cache(tmp_path / "cache")
        rows = (
            tokens.shuffle().bucket("tokens")
            if last == "bucket"
            else tokens.pack_sequences("tokens", size).shuffle()
        )
        return fb.Loader(rows.causal_lm().batch(size), service=cluster.address)

    assert len(loader(32)) > 0
    store.take_bytes()
    for size in (32, 64):
        given = Counter(
            np.concatenate([batch["input_ids"].ravel() for batch in loader(size)]).tolist()
        )
        del given[0]
        assert given == tokens_of(DOCUMENTS)
    assert not store.take_bytes()


def test_another_length_or_mode_needs_no_new_measuring(store, tokenizer):
    lines = "".join(json.dumps({"text": text_of(ids)}) + "\n" for ids in DOCUMENTS[:99]).encode()
    tokens = fb.read_jsonl(store.add("a.jsonl", lines)).tokenize("text", tokenizer)
    rows = len(tokens.pack_sequences("tokens", 16))
    store.take_bytes()
    assert len(tokens.pack_sequences("tokens", 64, mode="best_fit")) < rows
    assert not store.take_bytes()


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_long_document_goes_through_the_stages_once_an_epoch(shuffled):
    calls = []

    def spell(record):
        calls.append(None)
        return {"ids": np.arange(100_000 * record["n"], 100_000 * record["n"] + 100_000)}

    rows = fb.from_arrays({"n": np.arange(3)}).map(spell).pack_sequences("ids", 1000)
    batches = fb.Loader((rows.shuffle() if shuffled else rows).batch(2), prefetch=1)
    assert np.array_equal(np.sort(data.ids(batches, "ids"), axis=None), np.arange(300_000))
    # For measuring, for the epoch, and for whatever is made ahead of the next. Early calls are
    # made three times, to see that the function is repeatable.
    assert 6 <= len(calls) <= 3 * 9


def test_files_of_one_document_are_packed_together(tmp_path, tokenizer, make_loader):
    (tmp_path / "texts").mkdir()
    for number, ids in enumerate(DOCUMENTS[:60]):
        (tmp_path / f"texts/{number}.txt").write_text(text_of(ids))
    rows = (
        fb.read_files(tmp_path / "texts").tokenize("data", tokenizer).pack_sequences("tokens", 64)
    )
    assert len(rows) == -(-tokens_of(DOCUMENTS[:60]).total() // 64)
    assert tokens_of(segments(make_loader(rows.shuffle().batch(4)))) == tokens_of(DOCUMENTS[:60])


def test_small_shards_that_waste_rows_earn_a_warning(tmp_path, caplog):
    for shard in range(40):
        write_rows(tmp_path / f"{shard}.jsonl", [{"ids": [1, 2, 3]}])
    assert len(fb.Loader(fb.read_jsonl(tmp_path).pack_sequences("ids", 12).batch(1))) == 40
    assert "75% of the rows is padding" in caplog.text


def test_a_bad_document_is_named_or_left_out(tmp_path, tokenizer, make_loader, caplog):
    rows = [{"text": text} for text in ("w5 w6", None, "w7")]
    tokens = fb.read_jsonl(write_rows(tmp_path / "a.jsonl", rows)).tokenize("text", tokenizer)
    packed = tokens.pack_sequences("tokens", 3).batch(1)
    with pytest.raises(fb.DataError, match=r"a\.jsonl, record 1"):
        len(make_loader(packed))
    assert segments(make_loader(packed.skip_errors())) == [[5, 6], [7]]
    assert "leaves out 1 bad records" in caplog.text


def test_rows_are_records_for_later_stages(corpus, tokenizer, make_loader):
    rows = corpus("jsonl.gz").tokenize("text", tokenizer).pack_sequences("tokens", 8).with_index()
    (whole,) = rows.batch(10_000)
    assert whole["index"].tolist() == list(range(len(rows)))
    _, valid = rows.filter("contains(segment_ids, 2)").random_split([0.9, 0.1])
    (batch,) = make_loader(valid.shuffle().batch(10_000))
    assert np.array_equal(batch["tokens"], whole["tokens"][batch["index"]])
    assert len(batch["index"]) == (whole["segment_ids"].max(axis=1) > 1).sum() // 10
    draws = data.ids(rows.take(50).map(lambda _, rng: {"id": rng.random()}).batch(50))
    assert len(set(draws)) == 50


def test_a_mixture_of_packed_inputs_survives_faults(corpus, tokenizer, cluster, tmp_path):
    def rows(pipeline):
        tokens = pipeline.tokenize("text", tokenizer, eos=END)
        return tokens.pack_sequences("tokens", 32).shuffle(64, interleave=2)

    inputs = {"web": rows(corpus("parquet").filter("id >= 700")), "code": rows(corpus("jsonl.gz"))}
    pipeline = fb.mix(inputs, {"web": 0.7, "code": 0.3}).causal_lm().batch(8)
    first, second = cluster.start(2).workers
    stream = []
    for batch in fb.Loader(pipeline, service=cluster.address, prefetch=2, timeout=60):
        stream.append(data.digest(batch))
        if len(stream) == 10:
            first.end()
        if len(stream) == 30:
            cluster.dispatcher.end()
            cluster.start_dispatcher("--index", tmp_path / "empty")
            cluster.start_worker()
            second.end()
    assert stream == data.digests(pipeline)


def test_index_measures_ahead_and_pack_stores_the_rows(corpus, tokenizer, tmp_path):
    rows = corpus().tokenize("text", tokenizer).pack_sequences("tokens", 64).select("tokens")
    rows.save(tmp_path / "p.toml")
    said = run("index", tmp_path / "p.toml").stdout
    assert f"makes {len(rows)} rows from the {tokens_of(DOCUMENTS).total():,} tokens" in said
    run("pack", tmp_path / "p.toml", "-o", tmp_path / "packed")
    stored = fb.read_tfrecord(tmp_path / "packed").parse_example()
    assert data.ids(stored.batch(100), "tokens") == data.ids(rows.batch(100), "tokens")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.pack_sequences("x", 0), "length must be from 1"),
        (lambda p: p.pack_sequences("x", 4, mode="wrap"), "concat.*best_fit"),
        (lambda p: p.pack_sequences("x", 4, pad=-1), "pad: -1 is not a value of type uint16"),
        (lambda p: p.batch(2).pack_sequences("x", 4), "move it before batch"),
        (lambda p: p.pack_sequences("x", 4).pack_sequences("x", 8), "only one"),
        (lambda p: fb.mix({"a": p}, {"a": 1}).pack_sequences("x", 4), "add it to each input"),
        (lambda p: p.map(functions.draw).pack_sequences("x", 4), "random"),
    ],
)
def test_mistakes_are_refused_with_their_remedy(build, message):
    with pytest.raises(fb.PipelineError, match=message):
        len(build(fb.from_arrays({"x": np.ones((3, 2), np.uint16)})))
