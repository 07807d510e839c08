"""Real libraries in `map`, embedded and on workers."""

import json

import pytest
from tokenizers import Tokenizer

import forebay as fb
from support.cluster import Cluster
from support.data import decoded, digests, photos, write_images
from support.functions import ENV

TEXTS = [f"{'the forebay feeds a turbine, ' * (i % 5)}naïvely {i} times" for i in range(40)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    pieces = ["[UNK]", "the", "fore", "##bay", "feed", "##s", "a", "turbine", ",", *"0123456789"]
    vocab = {piece: number for number, piece in enumerate([*pieces, "##0", "naïve", "##ly"])}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "vocab": vocab}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    definition = {"version": "1.0", "added_tokens": [], "model": model}
    path = tmp_path_factory.mktemp("model") / "tokenizer.json"
    path.write_text(json.dumps(definition | {"pre_tokenizer": {"type": "Whitespace"}}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENIZER_FILE", str(path))
        yield Tokenizer.from_file(str(path))


@pytest.fixture(scope="module")
def service(tmp_path_factory, tokenizer):
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster.start(1, "--allow-python", "support.recipes", threads=2, env=ENV).address


def test_a_tokenizer_gives_padded_ids(tmp_path, tokenizer, make_loader):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in TEXTS))
    tokens = fb.read_jsonl(tmp_path / "a.jsonl").map("support.recipes:tokenize")
    loader = make_loader(tokens.cache(tmp_path / "kept", version=1).batch(16, pad={"tokens": -1}))
    for _ in range(2):
        rows = [row[row >= 0].tolist() for batch in loader for row in batch["tokens"]]
        assert rows == [tokenizer.encode(text).ids for text in TEXTS]
        assert rows[1][:3] == [1, 2, 3]


def test_a_pillow_transform_gives_the_same_pixels_anywhere(tmp_path, service):
    images = decoded(write_images(tmp_path, photos(12))).resize("image", 96).cache()
    pipeline = images.map("support.recipes:tilt_and_blur").center_crop("image", 64).batch(5)
    embedded, remote = fb.Loader(pipeline, threads=3), fb.Loader(pipeline, service=service)
    first, second = digests(embedded), digests(embedded)
    assert [digests(remote), digests(remote)] == [first, second]
    assert not {*first} & {*second}
