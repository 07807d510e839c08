"""`tokenize`, `tokenize_chat` and `causal_lm`, and tokenizers as assets.

`tests/full` compares the ids of real tokenizers with transformers'.
"""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from support import data, functions
from support.cluster import run
from support.composed import write_rows
from support.words import END, text_of, write_tokenizer

CHATS = [
    [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}],
    [{"role": "user", "content": "w8"}, {"role": "assistant", "content": "w9 w10"}],
]


@pytest.fixture
def tokenizer(tmp_path):
    return write_tokenizer(tmp_path / "tokenizer", 100)


@pytest.fixture
def texts(tmp_path):
    rows = [{"text": text_of(ids), "n": n} for n, ids in enumerate([[5, 6, 7], [], [8]])]
    return fb.read_jsonl(write_rows(tmp_path / "a.jsonl", rows))


def lists(pipeline, make_loader=fb.Loader):
    (batch,) = make_loader(pipeline)
    listed = {
        name: own.to_list() if isinstance(own, fb.Ragged) else own for name, own in batch.items()
    }
    return {name: [np.asarray(row).tolist() for row in rows] for name, rows in listed.items()}


def test_text_becomes_ragged_ids(texts, tokenizer, make_loader):
    plain = texts.tokenize("text", tokenizer).batch(3)
    assert lists(plain, make_loader) == {"n": [0, 1, 2], "tokens": [[5, 6, 7], [], [8]]}
    assert plain[0]["tokens"].values.dtype == np.int32
    for eos in (END, "<end>"):
        cut = texts.tokenize("text", tokenizer / "tokenizer.json", into="x", eos=eos, max_length=3)
        assert lists(cut.batch(3), make_loader)["x"] == [[5, 6, END], [END], [8, END]]


def test_a_missing_or_undecodable_text_is_a_bad_record(tmp_path, tokenizer, make_loader):
    pq.write_table(pa.table({"text": [b"w5", None, b"w6 \xff", b"w7"]}), tmp_path / "a.parquet")
    tokens = fb.read_parquet(tmp_path / "a.parquet").tokenize("text", tokenizer)
    with pytest.raises(fb.DataError, match=r"a\.parquet, record 1.*missing"):
        list(make_loader(tokens.batch(4)))
    loader = make_loader(tokens.skip_errors().batch(4))
    assert next(iter(loader))["tokens"].values.tolist() == [5, 7]
    assert "save the text as UTF-8" in str(loader.errors[1])


def test_mistakes_name_their_remedy(texts, tokenizer, tmp_path, make_loader):
    (tmp_path / "cut.json").write_text((tokenizer / "tokenizer.json").read_text()[:200])
    for pipeline, message in [
        (texts.tokenize("text", tmp_path / "gpt2"), "there is no .*gpt2/tokenizer.json.*hf://"),
        (texts.tokenize("text", tmp_path / "cut.json"), r"tokenize \(stage 1\).*tokenizer"),
        (texts.tokenize("text", tokenizer, eos=100), "ids are from 0 to 99"),
        (texts.tokenize("text", tokenizer, eos="</s>"), "no token of this tokenizer"),
        (texts.tokenize("n", tokenizer), "needs text"),
        (texts.tokenize_chat("text", tokenizer, template="{% if %}"), "template"),
        (texts.pack_sequences("text", 8), "add tokenize first"),
        (texts.causal_lm("text"), "add tokenize first"),
    ]:
        with pytest.raises(fb.PipelineError, match=message):
            len(make_loader(pipeline.batch(1)))
    with pytest.raises(fb.PipelineError, match="save_pretrained"):
        texts.tokenize("text", object())


def test_a_state_knows_its_tokenizer_by_content(texts, tokenizer, tmp_path, make_loader):
    def loader(path, mixed):
        tokens = texts.tokenize("text", path)
        return make_loader((fb.mix({"a": tokens}, {"a": 1}) if mixed else tokens).batch(1))

    states = [loader(tokenizer, mixed).state_dict() for mixed in (False, True)]
    moved = shutil.copytree(tokenizer, tmp_path / "moved")
    (moved / "config.json").write_text('{"use_cache": false}')
    write_tokenizer(tokenizer, 101)
    for mixed, state in enumerate(states):
        loader(moved, mixed).load_state_dict(state)
        with pytest.raises(fb.StateError, match="tokenizer"):
            loader(tokenizer, mixed).load_state_dict(state)


def test_a_changed_tokenizer_is_not_served_from_a_cache_or_a_running_job(
    texts, tokenizer, tmp_path, make_loader
):
    pipeline = texts.tokenize("text", tokenizer).cache(tmp_path / "cache")
    pipeline = pipeline.pack_sequences("tokens", 4).batch(1)
    running = make_loader(pipeline)
    assert data.ids(running, "tokens") == [[5, 6, 7, 8]]
    write_tokenizer(tokenizer, 7)
    assert data.ids(make_loader(pipeline), "tokens") == [[5, 6, 0, 0]]
    assert data.ids(running, "tokens") == [[5, 6, 7, 8]]


def test_only_the_dispatcher_reads_a_tokenizer_and_only_where_allowed(
    texts, tokenizer, cluster, store
):
    url = store.add("t.json", (tokenizer / "tokenizer.json").read_bytes())
    pipeline = texts.tokenize("text", url).batch(3)
    cluster.start(2)
    with pytest.raises(fb.AccessError, match="--allow"):
        len(fb.Loader(pipeline, service=cluster.address))
    cluster.dispatcher.end()
    cluster.start_dispatcher("--allow", store.url)
    assert data.ids(fb.Loader(pipeline, service=cluster.address), "n") == [0, 1, 2]
    assert store.take_bytes().total() == (tokenizer / "tokenizer.json").stat().st_size


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_chats_come_from_any_format_with_the_assistant_s_tokens_marked(
    format, tmp_path, tokenizer, make_loader
):
    path = write_rows(tmp_path / f"a.{format}", [{"talk": chat} for chat in CHATS])
    chats = getattr(fb, f"read_{format}")(path).rename({"talk": "messages"})
    assert lists(chats.tokenize_chat("messages", tokenizer).batch(2), make_loader) == {
        "tokens": [[2, 5, 6, END, 3, 7, END], [2, 8, END, 3, 9, 10, END]],
        "loss_mask": [[0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1, 1]],
    }


def stored(**columns):
    def ragged(rows):
        return fb.Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))

    return fb.from_arrays({name: ragged(rows) for name, rows in columns.items()})


def test_packed_rows_get_labels_within_their_segments():
    mask = [[True, True, True], [False, False, True, True]]
    rows = stored(tokens=[[5, 6, 7], [8, 9, 10, 11]], loss_mask=mask)
    rows = rows.pack_sequences("tokens", 9, pad=1)
    assert lists(rows.causal_lm().batch(1)) == {
        "input_ids": [[5, 6, 7, 8, 9, 10, 11, 1, 1]],
        "labels": [[-100, 6, 7, -100, -100, 10, 11, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3, 0, 0]],
    }
    shifted = rows.causal_lm(shift=True).batch(1)[0]
    assert shifted["labels"].tolist() == [[6, 7, -100, -100, 10, 11, -100, -100, -100]]
    assert {values.dtype for values in shifted.values()} == {np.dtype(np.int64)}
    assert data.digests(rows.map(functions.same).causal_lm(shift=True).batch(1)) == data.digests(
        [shifted]
    )


@pytest.mark.parametrize("place", ["before batch", "after batch", "after map"])
def test_rows_that_are_not_packed_are_padded_and_masked(place):
    rows = stored(tokens=[[5, 6, 7], [8]])
    rows = rows.map(functions.same) if place == "after map" else rows
    if place == "after batch":
        pipeline = rows.batch(3, mask="valid").causal_lm()
    else:
        pipeline = rows.causal_lm().batch(3, mask="valid")
    assert lists(pipeline) == {
        "input_ids": [[5, 6, 7], [8, 0, 0], [0, 0, 0]],
        "labels": [[-100, 6, 7], [-100] * 3, [-100] * 3],
        "position_ids": [[0, 1, 2], [0, 0, 0], [0, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0], [0, 0, 0]],
        "valid": [True, True, False],
    }


def test_stored_labels_and_padding_are_respected():
    rows = stored(input_ids=[[5, 6, 7, 0]], labels=[[5, -100, 7, 0]], attention_mask=[[1, 1, 1, 0]])
    assert lists(rows.causal_lm("input_ids").batch(1))["labels"] == [[-100, -100, 7, -100]]
    with pytest.raises(fb.DataError, match='"loss_mask": it is not as long as "tokens"'):
        list(stored(tokens=[[5, 6]], loss_mask=[[True]]).causal_lm())


@pytest.mark.parametrize("stages", ["", "causal_lm", "shift"])
def test_preview_marks_documents_and_the_loss(stages, tmp_path, tokenizer):
    chats = fb.read_jsonl(write_rows(tmp_path / "a.jsonl", [{"messages": own} for own in CHATS]))
    rows = chats.tokenize_chat("messages", tokenizer).pack_sequences("tokens", 16)
    (rows.causal_lm(shift=stages == "shift") if stages else rows).save(tmp_path / "p.toml")
    assert run("preview", tmp_path / "p.toml", cwd=tmp_path).stdout.splitlines()[:3] == [
        "row 0: 14 tokens, 5 in the loss, and 2 of padding",
        "  │ <user> w5 w6 <end> <assistant>⟦w7 <end>⟧",
        "  │ <user> w8 <end> <assistant>⟦w9 w10 <end>⟧",
    ]
    assert not (tmp_path / "preview.png").exists()


def test_preview_prints_stored_ids_or_decodes_them(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text(json.dumps({"tokens": [5, 6]}))
    fb.read_jsonl(tmp_path / "a.jsonl").pack_sequences("tokens", 2).save(tmp_path / "p.toml")
    assert "│ 5 6\n" in run("preview", tmp_path / "p.toml").stdout
    assert "│ w5 w6\n" in run("preview", tmp_path / "p.toml", "--tokenizer", tokenizer).stdout
