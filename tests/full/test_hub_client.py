"""hf:// beside the hub's own client: on the mock, and on the real hub."""

from pathlib import Path

import pytest
from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils import parse_ratelimit_headers

import forebay as fb

FILES = {"README.md": b"notes", "data/a b.txt": b"first", "data/deep/b.txt": b"second"}


def read(url):
    batches = fb.Loader(fb.read_files(url).batch(10))
    return [bytes(body) for batch in batches for body in batch["data"]]


@pytest.mark.parametrize("serving", ["cdn", "relative", "direct"])
@pytest.mark.parametrize("kind", ["dataset", "model"])
def test_the_client_lists_and_downloads_from_the_mock(hub, tmp_path, kind, serving):
    repository = hub.create(f"{kind}s/acme/corpus", {}, serving=serving, access="private")
    commit = repository.commit(FILES, "refs/pr/1")
    hub.page_size = 2
    api = HfApi(endpoint=hub.url, token=hub.TOKEN)
    where = {"repo_type": kind, "revision": "refs/pr/1"}
    assert api.repo_info("acme/corpus", expand=["sha"], **where).sha == commit
    assert api.list_repo_files("acme/corpus", **where) == list(FILES)
    (entry,) = api.list_repo_tree("acme/corpus", "data/deep", **where)
    assert (entry.path, entry.size) == ("data/deep/b.txt", 6)
    for path, body in FILES.items():
        saved = api.hf_hub_download("acme/corpus", path, cache_dir=tmp_path, **where)
        assert Path(saved).read_bytes() == body
        assert commit in saved


def test_the_client_understands_the_refusals_of_the_mock(hub, tmp_path):
    for access in ("public", "gated", "private"):
        hub.create(f"models/acme/{access}", FILES, access=access)
    for token in (False, hub.STRANGER):
        api = HfApi(endpoint=hub.url, token=token)
        # The client takes a bare 401 for a missing repository only over HTTPS.
        hidden = errors.RepositoryNotFoundError if token else errors.HfHubHTTPError
        for name, path, revision, error in [
            ("gated", "README.md", "main", errors.GatedRepoError),
            ("private", "README.md", "main", hidden),
            ("missing", "README.md", "main", hidden),
            ("public", "README.md", "v9", errors.RevisionNotFoundError),
            ("public", "missing", "main", errors.EntryNotFoundError),
        ]:
            with pytest.raises(error):
                api.hf_hub_download(f"acme/{name}", path, revision=revision, cache_dir=tmp_path)
    hub.limit("api", 55)
    limit = parse_ratelimit_headers(hub.exceeded("api"))
    assert (limit.resource_type, limit.remaining, limit.window_seconds) == ("api", 0, 300)
    assert limit.reset_in_seconds >= 55


def test_a_public_model_on_the_real_hub(tmp_path):
    model = "openai-community/gpt2"
    saved = hf_hub_download(model, "tokenizer.json", cache_dir=tmp_path, token=False)
    assert read(f"hf://{model}/tokenizer.json") == [Path(saved).read_bytes()]
    with pytest.raises(fb.PipelineError, match="no files match"):
        read(f"hf://{model}/chat_template.jinja")


def test_a_tokenizer_is_listed_once(tmp_path, hub):
    options = {"cache_dir": tmp_path, "token": False}
    saved = hf_hub_download("openai-community/gpt2", "tokenizer.json", **options)
    hub.create("models/acme/tiny", {"tokenizer.json": Path(saved).read_bytes()})
    (tmp_path / "a.jsonl").write_text('{"text": "Hello world"}\n')
    text = fb.read_jsonl(tmp_path / "a.jsonl")
    (batch,) = fb.Loader(text.tokenize("text", "hf://acme/tiny").batch(1))
    assert list(batch["tokens"][0]) == [15496, 995]
    assert len(hub.seen("revision")) == 1
    # The model's own folder, and that of further chat templates.
    assert len(hub.seen("tree")) == 2
    with pytest.raises(fb.PipelineError, match="no branch, tag or commit"):
        len(fb.Loader(text.tokenize("text", "hf://acme/tiny@v9").batch(1)))
