"""What stores do with odd keys, headers and settings, as mocks show it."""

import gzip

import pytest

import forebay as fb
from support.clouds import bucket, lines, read_ids, refusal
from support.sources import read_columns

every_store = pytest.mark.parametrize("root", ["s3://b", "gs://b", "az://b"])


@pytest.fixture
def files():
    return {}


@pytest.fixture
def server(serve_bucket, files):
    return serve_bucket(files)


@every_store
def test_a_pattern_matches_the_name_that_is_its_stem(root, server, files):
    files |= {"d/train.jsonl": lines(2), "d/train.jsonl.1": lines(1, 2), "d/test": lines(9)}
    assert read_ids(f"{root}/d/train.jsonl*") == [0, 1, 2]


@every_store
def test_an_odd_key_matters_only_if_it_is_wanted(root, server, files):
    files |= {"d/a.jsonl": lines(2), "d/logs//x.log": b"x", "d/./y.log": b"y", "d//z.log": b"z"}
    assert read_ids(f"{root}/d") == read_ids(f"{root}/d/*.jsonl") == [0, 1]
    files["d/more//b.jsonl"] = lines(1)
    with pytest.raises(fb.PipelineError, match="rename it") as caught:
        read_ids(f"{root}/d")
    assert f"{root}/d/more//b.jsonl" in str(caught.value)


@every_store
def test_the_marker_of_a_folder_is_no_file_but_an_empty_file_is(root, server, files):
    files |= {"d/": b"", "d/sub/": b"placeholder", "d/sub/a": b"a", "d/sub/b": b"", "d/c ": b"c"}
    assert read_columns(fb.read_files(f"{root}/d/"))["data"] == [b"c", b"a", b""]


@every_store
def test_headers_need_not_be_ascii(root, server):
    name = "café".encode().decode("latin-1")
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    headers |= {f"x-{store}-meta-title": name for store in ("amz", "goog", "ms")}
    server.answer = lambda request: request.serve(lines(2), headers)
    assert read_ids(f"{root}/a.jsonl") == [0, 1]


def test_an_object_that_gcs_would_decompress_is_read_as_stored(server, files):
    def answer(request):
        accepts_gzip = "gzip" in request.headers.get("accept-encoding", "")
        if not request.path.endswith(".jsonl"):
            return (200, gzip.compress(b"")) if accepts_gzip else bucket(files, request)
        if accepts_gzip:
            return request.serve(files["d/a.jsonl"], {"Content-Encoding": "gzip"})
        return 200, lines(5)

    files["d/a.jsonl"], server.answer = gzip.compress(lines(5)), answer
    assert read_ids("gs://b/d/") == read_ids("gs://b/d/a.jsonl") == list(range(5))


def test_the_reason_for_a_refused_head_is_found_out(server):
    server.answer = lambda request: refusal(400, "ExpiredToken")
    with pytest.raises(fb.AccessError, match="ExpiredToken"):
        read_ids("s3://b/a.jsonl")


@pytest.mark.parametrize(
    "config",
    [
        "[default]\nendpoint_url = {right}\nsts =\n  endpoint_url = {wrong}\n",
        "[default]\ns3 =\n  endpoint_url = {right}\nsqs =\n  endpoint_url = {wrong}\n",
        "[default]\nservices=own\nendpoint_url={wrong}\n[services own]\ns3=\n endpoint_url={right}",
        "[profile  default]\n  region =\n  endpoint_url = {right}\n  # endpoint_url = {wrong}\n",
    ],
)
def test_only_the_endpoint_of_s3_is_taken_from_a_profile(config, serve, setenv, tmp_path):
    right, wrong = (serve(lambda request: request.serve(lines(1))) for _ in range(2))
    (tmp_path / "config").write_text(config.format(right=right.url, wrong=wrong.url))
    # Were no endpoint found, the request would still stay on this machine.
    setenv(AWS_CONFIG_FILE=tmp_path / "config", HTTPS_PROXY=wrong.url)
    assert (read_ids("s3://b/a.jsonl"), wrong.connections) == ([0], 0)


def test_a_connection_string_cannot_stand_in_for_the_account_in_a_url(serve, setenv):
    dev = serve(lambda request: request.serve(lines(1)))
    connection = f"BlobEndpoint={dev.url}/;SharedAccessSignature=sv=1&sig=secret"
    setenv(AZURE_STORAGE_CONNECTION_STRING=connection)
    with pytest.raises(fb.AccessError, match="add AccountName=prod"):
        read_ids("abfss://data@prod.dfs.core.windows.net/a.jsonl")
    assert not dev.requests
    setenv(AZURE_STORAGE_CONNECTION_STRING=f"{connection};AccountName=dev")
    assert read_ids("abfss://data@dev.dfs.core.windows.net/a.jsonl") == [0]
