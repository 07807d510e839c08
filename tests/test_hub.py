"""The store hf://, against a mock of the hub and its CDN."""

import itertools
import json
from collections import Counter
from functools import partial

import pytest

import forebay as fb
from support import data
from support.cluster import run

REPO = "hf://datasets/acme/corpus"
TREE = [
    ".gitattributes",
    "README.md",
    "data/de/train-00.txt",
    "data/en/deep/train-07.txt",
    "data/en/test-00.txt",
    "data/en/train-00.txt",
    "data/en/train-01.txt",
    "data/en/train-02.txt",
    "odd/a b#c%20?é@[1].txt",
]


@pytest.fixture(autouse=True)
def no_indexes(monkeypatch, tmp_path):
    monkeypatch.setenv("FOREBAY_CACHE", str(tmp_path / "cache"))


@pytest.fixture(params=["embedded", "remote"])
def start(request, hub, cluster):
    """Gives `fb.Loader`, embedded or on a new service with the environment as it then is."""

    def start():
        if request.param == "embedded":
            return partial(fb.Loader, timeout=60)
        cluster.start_dispatcher("--allow", REPO)
        cluster.start_worker()
        cluster.start_worker()
        return partial(fb.Loader, service=cluster.address, timeout=60)

    return start


def shards(count=4, records=50, first=0):
    def line(number):
        return json.dumps({"id": first + number, "text": "a" * 200}) + "\n"

    return {
        f"data/part-{shard}.jsonl": "".join(
            map(line, range(shard * records, (shard + 1) * records))
        ).encode()
        for shard in range(count)
    }


def corpus(hub, files=None, **options):
    return hub.create("datasets/acme/corpus", files or shards(), **options)


def records(path="/data"):
    return fb.read_jsonl(REPO + path).batch(10)


def contents(url, make_loader=fb.Loader):
    """The text of each file that `url` names."""
    batches = make_loader(fb.read_files(url).batch(100))
    return [bytes(body).decode() for batch in batches for body in batch["data"]]


def named(paths):
    return {path: path.encode() for path in paths}


@pytest.mark.parametrize(
    ("pattern", "expected", "listed"),
    [
        ("", TREE[1:], [""]),
        ("/data/en/", TREE[3:8], ["/data%2Fen"]),
        ("/data/en", TREE[3:8], ["/data", "/data%2Fen"]),
        ("/.gitattributes", TREE[:1], [""]),
        ("/data/en/train-01.txt", TREE[6:7], ["/data%2Fen"]),
        ("/data/en/train-{00..02}.txt", TREE[5:8], ["/data%2Fen"]),
        ("/data/en/train-*", TREE[5:8], ["/data%2Fen"]),
        ("/data/*/train-00.txt", [TREE[2], TREE[5]], ["/data", "/data%2Fde", "/data%2Fen"]),
        ("/data/d?/*", TREE[2:3], ["/data", "/data%2Fde"]),
        ("/data/**/*7.txt", TREE[3:4], ["/data"]),
        ("/" + TREE[8], TREE[8:], ["/odd"]),
    ],
)
def test_a_pattern_lists_only_the_folders_that_it_needs(hub, pattern, expected, listed):
    commit = corpus(hub, named(TREE)).refs["main"]
    assert contents(REPO + pattern) == expected
    assert sorted(request.path.split(commit)[1] for request in hub.seen("tree")) == listed
    assert len(hub.seen("revision")) == 1


def test_the_files_of_a_model_take_two_requests_to_list(hub):
    names = ["tokenizer.json", "tokenizer_config.json"]
    hub.create("models/acme/tiny", named(names), serving="relative")
    assert contents([f"hf://acme/tiny/{name}" for name in names]) == names
    assert len(hub.seen("revision") + hub.seen("tree")) == 2
    assert contents("hf://acme/tiny") == contents("hf://models/acme/tiny") == names


def test_the_inputs_of_a_job_share_one_commit(hub):
    corpus(hub)
    inputs = [fb.read_jsonl(f"{REPO}/data/part-{number}.jsonl") for number in range(2)]
    assert data.ids(fb.Loader(fb.concat(inputs).batch(10))) == list(range(100))
    assert len(hub.seen("revision")) == 1


def test_subfolders_are_classes(hub):
    picture = data.picture(0)
    files = {"train/ant/0.jpg": picture, "train/bee/notes.md": b"-", "train/cat/0.jpg": picture}
    corpus(hub, {"README.md": b"-"}).commit(files, "refs/pr/1")
    loader = fb.Loader(fb.read_image_folder(f"{REPO}@refs/pr/1/train").batch(2))
    assert data.ids(loader, "label") == [0, 2]


def test_revisions(hub):
    repository = corpus(hub, {"x/a": b"main"})
    for ref in ["v1.0", "team/draft", "refs/pr/1", "refs/convert/parquet"]:
        commit = repository.commit({"x/a": ref.encode()}, ref)
    for spelling, ref in [
        ("main", "main"),
        ("v1.0", "v1.0"),
        ("team%2Fdraft", "team/draft"),
        ("refs/pr/1", "refs/pr/1"),
        ("refs%2Fpr%2F1", "refs/pr/1"),
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("~parquet", "refs/convert/parquet"),
        (commit, "refs/convert/parquet"),
    ]:
        assert contents(f"{REPO}@{spelling}/x/*") == [ref], spelling


def test_a_listing_is_paged_but_never_to_another_host(hub):
    corpus(hub, named(TREE))
    hub.page_size = 2
    assert contents(REPO) == TREE[1:]
    assert len(hub.seen("tree")) == 7
    hub.pages_at, hub.cdn.requests = hub.cdn.url, []
    with pytest.raises(fb.AccessError, match="the listing continues on another host"):
        contents(REPO)
    assert not hub.cdn.requests


def test_a_job_stays_at_its_commit(hub, start):
    repository, make_loader = corpus(hub), start()
    first = repository.refs["main"]
    # The branch moves as soon as it has been looked up, before any file is listed or read.
    hub.events[2] = lambda: repository.commit(shards(first=1000))
    assert data.ids(make_loader(records())) == list(range(200))
    downloads = [request for request in hub.seen("resolve") if request.path.endswith(".jsonl")]
    assert len(downloads) >= 4
    assert all(first in request.path for request in downloads)
    assert data.ids(make_loader(records())) == list(range(1000, 1200))


def test_a_commit_that_leaves_the_files_alone_keeps_states_indexes_and_caches(hub, tmp_path):
    repository = corpus(hub)
    kept = fb.read_jsonl(f"{REPO}/data").filter("id >= 20").cache(tmp_path / "kept")
    pipeline = kept.shuffle().batch(10)
    with fb.Loader(pipeline, seed=1) as loader:
        whole = data.ids(loader)
    with fb.Loader(pipeline, seed=1) as loader:
        head = data.ids(itertools.islice(loader, 3))
        state = loader.state_dict()
    stored = set(tmp_path.rglob("*.forebay"))
    assert {path.relative_to(tmp_path).parts[0] for path in stored} == {"cache", "kept"}

    repository.commit({"README.md": b"news"})
    with fb.Loader(pipeline, seed=1) as loader:
        loader.load_state_dict(state)
        assert head + data.ids(loader) == whole
    assert set(tmp_path.rglob("*.forebay")) == stored

    # The same names and sizes, with other records.
    repository.commit({"data/part-2.jsonl": shards(first=400)["data/part-2.jsonl"]})
    assert max(data.ids(fb.Loader(pipeline))) == 549


def test_a_job_outlives_its_dispatcher_after_such_a_commit(hub, cluster):
    repository = corpus(hub)
    cluster.start_dispatcher("--allow", REPO)
    worker = cluster.start_worker()
    loader = fb.Loader(records(), service=cluster.address, timeout=60)
    assert len(loader) == 20
    repository.commit({"README.md": b"news"})
    cluster.dispatcher.end()
    worker.end()
    cluster.start_dispatcher("--allow", REPO)
    cluster.start_worker()
    for _ in range(20):
        assert data.ids(loader) == list(range(200))
    assert len(hub.seen("revision")) > 1


def test_a_commit_that_is_removed_mid_job_is_an_error(hub):
    repository = corpus(hub)
    hub.events[3] = repository.commits.clear
    with pytest.raises(fb.DataError, match="removed after the job began"):
        contents(f"{REPO}/data/*")


@pytest.mark.parametrize(("serving", "server"), [("cdn", "cdn"), ("relative", "resolve-cache")])
def test_concurrent_reads_resolve_a_file_once(hub, serving, server):
    body = bytes(range(256)) * (100 << 10)
    corpus(hub, {"large": body}, serving=serving)
    (batch,) = fb.Loader(fb.read_files(REPO).batch(1))
    assert bytes(batch["data"][0]) == body
    assert len(hub.seen("resolve")) == 1
    assert len(hub.seen(server)) >= 4


def test_an_expired_link_is_resolved_once_more(hub):
    corpus(hub, shards(count=1, records=2000))
    hub.cdn.events[2] = hub.cdn.expire
    assert data.ids(fb.Loader(records())) == list(range(2000))
    assert 403 in {request.status for request in hub.cdn.requests}
    assert sum(request.status == 302 for request in hub.seen("resolve")) == 2


@pytest.mark.parametrize("serving", ["relative", "direct"])
def test_small_files_of_a_private_repository_that_was_renamed(hub, monkeypatch, serving):
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    hub.create("datasets/acme/renamed", shards(), serving=serving, access="private")
    hub.renamed["acme/corpus"] = "acme/renamed"
    assert data.ids(fb.Loader(records())) == list(range(200))


def test_the_token_goes_only_to_the_hub_and_no_secret_is_shown(
    hub, start, cluster, monkeypatch, caplog
):
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    corpus(hub, access="private")
    make_loader = start()
    assert sorted(data.ids(make_loader(fb.read_jsonl(REPO).shuffle().batch(10)))) == [*range(200)]
    resolves = Counter(request.path for request in hub.seen("resolve") if request.status == 302)
    assert max(resolves.values()) <= max(len(cluster.workers), 1)

    hub.cdn.is_blocked = True
    with pytest.raises(fb.AccessError, match="answered 403, even to a new link") as failure:
        contents(REPO, make_loader)
    assert {request.authorization for request in hub.cdn.requests} == {None}
    shown = str(failure.value) + caplog.text + "".join(server.log() for server in cluster.servers)
    assert hub.TOKEN not in shown
    assert not any(signature in shown for signature in hub.cdn.signed)


@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [
        ("HF_TOKEN_PATH", "mine", "mine"),
        ("HF_HOME", "", "token"),
        ("XDG_CACHE_HOME", "", "huggingface/token"),
        ("HOME", "", ".cache/huggingface/token"),
    ],
)
def test_token_files(hub, monkeypatch, tmp_path, variable, value, file):
    corpus(hub, named("a"), access="private")
    for name in ("HF_TOKEN_PATH", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path / value))
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(hub.TOKEN + "\n")
    assert contents(REPO) == ["a"]
    monkeypatch.setenv("FOREBAY_ANONYMOUS", "1")
    with pytest.raises(fb.AccessError, match="private"):
        contents(REPO)


def test_running_servers_pick_up_a_login(hub, start, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    corpus(hub, named("a"), access="private")
    make_loader = start()
    with pytest.raises(fb.AccessError, match="hf auth login"):
        contents(REPO, make_loader)
    (tmp_path / "token").write_text(hub.TOKEN)
    assert contents(REPO, make_loader) == ["a"]


@pytest.mark.parametrize(
    ("url", "token", "error", "message"),
    [
        ("datasets/acme/gated", None, fb.AccessError, "gated, and no token was sent; ask for"),
        ("datasets/acme/gated", "STRANGER", fb.AccessError, "gated; ask for access"),
        ("datasets/acme/private", None, fb.AccessError, "or is private; .* set HF_TOKEN"),
        ("datasets/acme/private", "STRANGER", fb.AccessError, "that the token may read it"),
        ("datasets/acme/public", "hf_revoked", fb.AccessError, "does not accept the token"),
        ("datasets/acme/public", "hf_two\nlines", fb.AccessError, "HF_TOKEN: .* one line"),
        ("acme/public", None, fb.AccessError, "a data set's begins hf://datasets/"),
        ("datasets/acme/public@v9", None, fb.PipelineError, 'no branch, tag or commit "v9"'),
        ("datasets/acme/public@" + "0" * 40, None, fb.PipelineError, "no branch, tag or commit"),
        ("datasets/acme/public/b", None, fb.PipelineError, "no files match"),
        ("datasets/acme/public/b/*", None, fb.PipelineError, "no files match"),
        ("datasets/acme/public/../private", None, fb.PipelineError, "must not hold"),
        ("datasets/acme/public@/a", None, fb.PipelineError, "the revision is not"),
        ("datasets/acme/*/a", None, fb.PipelineError, "not a plain name"),
        ("datasets/acme", None, fb.PipelineError, "write hf://datasets/OWNER/NAME"),
        ("", None, fb.PipelineError, "write hf://datasets/OWNER/NAME"),
    ],
)
def test_errors_give_the_remedy(hub, monkeypatch, url, token, error, message):
    for access in ("public", "gated", "private"):
        hub.create(f"datasets/acme/{access}", named("a"), access=access)
    if token:
        monkeypatch.setenv("HF_TOKEN", getattr(hub, token, token))
    with pytest.raises(error, match=message) as failure:
        contents(f"hf://{url}")
    assert f"hf://{url}" in str(failure.value)
    assert "hf_" not in str(failure.value)


def test_an_endpoint_that_is_no_url(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.removeprefix("http://"))
    with pytest.raises(fb.PipelineError, match="HF_ENDPOINT must be a URL"):
        contents(REPO)


@pytest.mark.parametrize(("quota", "header"), [("api", "Retry-After"), ("resolvers", "RateLimit")])
def test_a_rate_limit_is_waited_out(hub, monkeypatch, caplog, quota, header):
    monkeypatch.setenv("FOREBAY_STORAGE_TIMEOUT", "0.5")
    corpus(hub)
    hub.limit(quota, 1, header)
    assert data.ids(fb.Loader(records())) == list(range(200))
    refused = Counter(request.path for request in hub.requests if request.status == 429)
    assert set(refused.values()) == {1}
    assert "waiting for the Hugging Face Hub's rate limit" in caplog.text


def test_a_loader_says_that_it_waits_for_the_rate_limit(hub, start):
    corpus(hub, named("abc"))
    hub.limit("resolvers", 200)
    with pytest.raises(fb.UnavailableError, match="waiting for the Hugging Face Hub's rate limit"):
        contents(REPO, partial(start(), timeout=4))


def test_a_limit_that_lasts_for_hours_is_an_error(hub):
    corpus(hub)
    hub.limit("api", 10**15, "Retry-After")
    with pytest.raises(fb.UnavailableError, match=r"gave up waiting for .* rate limit"):
        len(fb.Loader(records()))
    assert len(hub.requests) == 1


def test_allow_covers_every_revision_and_no_other_repository(hub, cluster):
    for name in ("acme/corpus", "acme/corpus2", "lab/any"):
        hub.create(f"datasets/{name}", named("a")).commit(named("b"), "refs/pr/1")
    cluster.start_dispatcher("--allow", REPO, "--allow", "hf://datasets/lab")
    cluster.start_worker()
    make_loader = partial(fb.Loader, service=cluster.address, timeout=60)
    for url in (f"{REPO}2", f"{REPO}2@main/a", "hf://acme/corpus", "hf://datasets/lab2/any"):
        with pytest.raises(fb.AccessError, match="--allow"):
            contents(url, make_loader)
    assert not hub.requests
    for url in (f"{REPO}@refs/pr/1", f"{REPO}@refs%2Fpr%2F1/*", "hf://datasets/lab/any@refs/pr/1"):
        assert contents(url, make_loader) == ["b"]


def test_nothing_is_written_to_the_hub(hub):
    corpus(hub)
    with pytest.raises(fb.PipelineError, match="hf:// is read-only"):
        len(fb.Loader(fb.read_jsonl(REPO).cache(f"{REPO}/cache").batch(1)))
    with pytest.raises(fb.PipelineError, match="hf:// is read-only"):
        len(fb.Loader(records(), index=f"{REPO}/indexes"))
    for command in [
        ("pack", f"{REPO}/data", "-o", f"{REPO}/packed"),
        ("index", f"{REPO}/data", "-o", f"{REPO}/indexes"),
        ("dispatcher", "--listen", "127.0.0.1:0", "--index", f"{REPO}/indexes"),
    ]:
        done = run(*command, check=False)
        assert done.returncode != 0
        assert "hf:// is read-only" in done.stderr


def test_commands_read_from_the_hub(hub, tmp_path):
    corpus(hub)
    run("pack", f"{REPO}/data", "-o", tmp_path / "packed")
    packed = {f"packed/{path.name}": path.read_bytes() for path in (tmp_path / "packed").iterdir()}
    hub.repositories["datasets/acme/corpus"].commit(packed)
    pipeline = fb.read_tfrecord(f"{REPO}/packed").parse_example().batch(10)
    assert sorted(data.ids(fb.Loader(pipeline))) == list(range(200))
