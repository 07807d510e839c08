"""Signed URLs, redirects, mirrors and rate limits."""

import hashlib
import itertools
import json
import struct

import pytest

import forebay as fb
from support import data
from support.clouds import DATE, lines, read_ids
from support.cluster import run

CONTENT = lines(400, width=500)
IDS = list(range(400))


def in_small_reads(url):
    return fb.read_jsonl(url).shuffle(16, block_size=8).batch(8)


@pytest.fixture
def signing(serve):
    """A server that honours the signatures in its `valid`."""

    def answer(request):
        is_valid = request.query.get("X-Amz-Signature") in server.valid
        return request.serve(CONTENT) if is_valid else (403, b"")

    server = serve(answer)
    server.valid = {"secret/1", "secret/2"}
    server.sign = lambda n: f"{server.url}/a.jsonl?X-Amz-Date={n}&X-Amz-Signature=secret/{n}"
    return server


@pytest.fixture(params=["embedded", "remote"])
def address(request, signing, cluster):
    cluster.allow = signing.url
    return cluster.start().address if request.param == "remote" else ""


def test_a_state_outlasts_its_signature(signing, address):
    with fb.Loader(in_small_reads(signing.sign(1)), service=address) as first:
        seen = list(itertools.islice(first, 3))
        state = first.state_dict()
    signing.valid.remove("secret/1")
    with fb.Loader(in_small_reads(signing.sign(2)), service=address) as second:
        second.load_state_dict(state)
        assert sorted(data.ids([*seen, *second])) == IDS

        # Release 0.1.0 hashed all that follows the URL's last slash.
        facts = struct.pack("<Q", 1) + b"2" + struct.pack("<QQ", len(CONTENT), len(IDS))
        released = {key: state[key] for key in state if key not in ("blocks", "listing")}
        second.load_state_dict(released | {"fingerprint": hashlib.sha256(facts).hexdigest()[:32]})
        assert sorted(data.ids([*seen, *second])) == IDS

    other = in_small_reads(signing.sign(2) + "&versionId=7")
    with fb.Loader(other, service=address) as third, pytest.raises(fb.StateError):
        third.load_state_dict(state)


def test_a_new_signature_needs_no_new_scan(signing):
    for number in (1, 2):
        signing.requests.clear()
        run("index", signing.sign(number), "--format", "jsonl")
    assert {request.headers["range"] for request in signing.requests} == {"bytes=0-0"}


def test_no_signature_or_password_is_shown(signing, cluster, caplog):
    base = signing.url.replace("//", "//me:secret@")
    url = signing.sign(1).replace(signing.url, base)
    cluster.allow = base
    cluster.start()
    shown = []
    with fb.Loader(in_small_reads(url), service=cluster.address, prefetch=1) as loader:
        next(iter(loader))
        shown.append(json.dumps(cluster.status()))
        assert signing.url in shown[0]
    signing.valid.clear()
    for service in ("", cluster.address):
        with pytest.raises(fb.AccessError, match="sign it again") as caught:
            list(fb.Loader(fb.read_jsonl(url).batch(1), service=service))
        assert f"{signing.url}/a.jsonl: " in str(caught.value)
        shown.append(str(caught.value))
    signing.answer = lambda request: (404, b"")
    with pytest.raises(fb.PipelineError, match=r"no files match.*a\.jsonl") as caught:
        read_ids(url)
    shown += [str(caught.value), caplog.text, cluster.dispatcher.log(), cluster.workers[0].log()]
    assert [text for text in shown if "secret/" in text or "me:secret" in text] == []


def test_a_redirect_is_kept_until_its_target_refuses(serve):
    def download(request):
        is_current = int(request.query["sig"]) == links[-1]
        return request.serve(CONTENT) if is_current else (403, b"")

    def resolve(request):
        return 302, b"x" * 1000, {"Location": f"{cdn.url}/blob?sig={links[-1]}"}

    links, cdn, resolver = [0], serve(download), serve(resolve)
    with fb.Loader(in_small_reads(f"{resolver.url}/a.jsonl"), threads=1) as loader:
        assert sorted(data.ids(loader)) == IDS
        links.append(1)
        # Some epochs may have been read ahead.
        while cdn.requests[-1].query["sig"] == "0":
            assert sorted(data.ids(loader)) == IDS
        assert sorted(data.ids(loader)) == IDS
    # One to list the file and one for each link, unless a slow one was sent again.
    assert len(resolver.requests) < 10
    assert len(cdn.requests) > 50


def test_without_allow_a_redirect_may_begin_at_any_time(serve):
    mirror, origin = (serve(lambda request: request.serve(CONTENT)) for _ in range(2))
    with fb.Loader(in_small_reads(f"{origin.url}/a.jsonl"), threads=1) as loader:
        len(loader)
        origin.answer = lambda request: (302, b"", {"Location": f"{mirror.url}/a"})
        assert sorted(data.ids(loader)) == IDS


def test_mirrors_with_tags_of_their_own_can_be_read_on_request(serve, setenv):
    tags = itertools.count()
    server = serve(lambda request: request.serve(CONTENT, {"ETag": f'"{next(tags)}"'}))
    with pytest.raises(fb.DataError, match="FOREBAY_IGNORE_ETAGS=1"):
        read_ids(f"{server.url}/a.jsonl")
    setenv(FOREBAY_IGNORE_ETAGS=1)
    assert read_ids(f"{server.url}/a.jsonl") == IDS


def test_a_quota_is_waited_for_beyond_the_usual_patience(serve, setenv, caplog):
    setenv(FOREBAY_STORAGE_TIMEOUT=0)
    refusals = [(429, b"", {"RateLimit": '"resolvers";r=0;t=0'})]
    server = serve(lambda request: refusals.pop() if refusals else request.serve(CONTENT))
    assert read_ids(f"{server.url}/a.jsonl") == IDS
    assert f"{server.url}'s rate limit" in caplog.text


def test_retry_after_may_be_a_date(serve):
    headers = {"Date": DATE, "Retry-After": DATE.replace("07:28", "08:18")}
    server = serve(lambda request: (429, b"", headers))
    with pytest.raises(fb.UnavailableError, match=r"rate limit, which lifts in 300\d s"):
        read_ids(f"{server.url}/a.jsonl")
    assert len(server.requests) == 1
