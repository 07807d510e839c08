"""The same reads and writes on every kind of store, over HTTPS, against real servers.

Azure is Azurite. GCS is MinIO, whose XML API is the part of GCS's that is used here: the emulators
of GCS that can be installed have only its JSON API.
"""

import base64
import json
import time
import uuid

import boto3
import pytest

import forebay as fb
from support import azure, data
from support.clouds import in_seconds, lines, read_ids
from support.cluster import run
from support.operations import certificate
from support.s3 import KEYS, Minio
from support.sources import SOURCES, read_columns


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The authority's certificate, and the servers' certificate and key."""
    folder = tmp_path_factory.mktemp("tls")
    authority = certificate(folder, "authority")
    return authority[0], *certificate(folder, "store", authority)


@pytest.fixture(scope="module")
def minio(tmp_path_factory, tls):
    with Minio(tmp_path_factory.mktemp("minio"), tls) as minio:
        yield minio


@pytest.fixture(scope="module")
def azurite(tmp_path_factory, tls):
    with azure.Azurite(tmp_path_factory.mktemp("azurite"), *tls) as azurite:
        yield azurite


class Bucket:
    """A new bucket that loaders have access to. `put` writes to it without Forebay's help."""

    def __init__(self, scheme, request, setenv):
        name = uuid.uuid4().hex
        self.url = f"{scheme}://{name}"
        if scheme == "az":
            azurite = request.getfixturevalue("azurite")
            azurite.create(name)
            self.put = lambda key, content: azurite.put(name, key, content)
            connection = f"BlobEndpoint={azurite.url};AccountKey={azure.KEY}"
            setenv(AZURE_STORAGE_CONNECTION_STRING=connection)
            return
        minio = request.getfixturevalue("minio")
        minio.client.create_bucket(Bucket=name)
        self.put = lambda key, content: minio.client.put_object(Bucket=name, Key=key, Body=content)
        setenv(AWS_ENDPOINT_URL=minio.url, GOOGLE_BASE_URL=minio.url, **KEYS)
        if scheme == "gs":
            minio.publish(name, "s3:PutObject")

    def upload(self, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(path.relative_to(folder).as_posix(), path.read_bytes())


@pytest.fixture(params=["s3", "gs", "az"])
def bucket(request, setenv, tls):
    setenv(SSL_CERT_FILE=tls[0])
    return Bucket(request.param, request, setenv)


def only(scheme):
    return pytest.mark.parametrize("bucket", [scheme], indirect=True)


@pytest.mark.parametrize("name", ["tfrecord", "parquet", "files"])
def test_sources_read_as_from_a_disk(name, bucket, tmp_path):
    source = SOURCES[name]
    source.write(tmp_path, [9, 0, 4], 24)
    bucket.upload(tmp_path)
    local, remote = (
        data.digests(fb.Loader(source.read(root).select(source.field).shuffle(16).batch(8)))
        for root in (tmp_path, bucket.url)
    )
    assert (len(remote), remote) == (2, local)


def test_folders_patterns_and_odd_names(bucket):
    names = [f"{label}/{i} +%41&é#.JPG" for label in ("a b", "c=d") for i in range(2)]
    for name in [*names, "a b/.DS_Store", "train", "train.1"]:
        bucket.put(f"photos/{name}", name.encode())
    photos = read_columns(fb.read_image_folder(f"{bucket.url}/photos"))
    assert photos["image"] == [name.encode() for name in names]
    assert photos["label"] == [0, 0, 1, 1]
    for pattern, expected in [("*/1*", names[1::2]), ("train*", ["train", "train.1"])]:
        found = read_columns(fb.read_files(f"{bucket.url}/photos/{pattern}"))["data"]
        assert found == [name.encode() for name in expected]
    with pytest.raises(fb.PipelineError, match="no files match"):
        read_ids(f"{bucket.url}/nothing")


def test_an_object_that_is_replaced_is_an_error(bucket):
    bucket.put("a.jsonl", lines(5))
    with fb.Loader(fb.read_jsonl(bucket.url).batch(5)) as loader:
        len(loader)
        bucket.put("a.jsonl", lines(5, first=1))
        with pytest.raises(fb.DataError, match="changed or removed"):
            list(loader)


def test_packed_shards_are_written_and_read_through_a_service(bucket, cluster, tmp_path):
    SOURCES["tfrecord"].write(tmp_path, [100], 1000)
    run("pack", tmp_path, "-o", f"{bucket.url}/packed", "--shard-size", "50KiB")
    cluster.allow = bucket.url
    rows = SOURCES["tfrecord"].read(f"{bucket.url}/packed")
    assert read_columns(rows, service=cluster.start().address)["id"] == list(range(100))


@only("s3")
def test_an_authority_has_to_be_trusted(bucket, tls, setenv, monkeypatch):
    bucket.put("a.jsonl", lines(1))
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(fb.AccessError, match="SSL_CERT_FILE"):
        read_ids(bucket.url)
    setenv(AWS_CA_BUNDLE=tls[0])
    assert read_ids(bucket.url) == [0]


@only("s3")
def test_a_session_key_comes_from_a_credential_process(
    bucket, minio, setenv, monkeypatch, tmp_path
):
    bucket.put("a.jsonl", lines(1))
    session = boto3.Session(*KEYS.values(), region_name="us-east-1")
    sts = session.client("sts", endpoint_url=minio.url, verify=minio.authority)
    key = sts.assume_role(RoleArn="arn:aws:iam::123456789012:role/a", RoleSessionName="test")
    key = key["Credentials"] | {"Version": 1, "Expiration": in_seconds(3600)}
    (tmp_path / "key").write_text(json.dumps(key))
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/key\n")
    for name in KEYS:
        monkeypatch.delenv(name)
    setenv(AWS_CONFIG_FILE=tmp_path / "config")
    assert read_ids(bucket.url) == [0]


@only("s3")
def test_a_presigned_url_can_be_signed_again(bucket, minio):
    bucket.put("a.jsonl", lines(4))
    object = {"Bucket": bucket.url.removeprefix("s3://"), "Key": "a.jsonl"}
    urls = (minio.client.generate_presigned_url("get_object", object, life) for life in (600, 900))
    first, second = (fb.Loader(fb.read_jsonl(url).batch(2)) for url in urls)
    with first, second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert data.ids(second) == [2, 3]


@only("az")
def test_every_kind_of_azure_credentials(bucket, azurite, serve, setenv, monkeypatch, tmp_path):
    def encode(part):
        return base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=")

    bucket.put("a.jsonl", lines(1))
    now = int(time.time())
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/tenant/"}
    claims |= {"iat": now - 60, "nbf": now - 60, "exp": now + 3600}
    token = f"{encode({'alg': 'RS256', 'typ': 'JWT'})}.{encode(claims)}.unchecked"
    login = serve(lambda request: (200, {"access_token": token, "expires_in": 3600}))
    (tmp_path / "token").write_text("workload")
    setenv(AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint={azurite.url}")
    setenv(AZURE_AUTHORITY_HOST=login.url, AZURE_CLIENT_ID="client", AZURE_TENANT_ID="tenant")
    with pytest.raises(fb.AccessError, match="no credentials were sent"):
        read_ids(bucket.url)
    for name, value in {
        "AZURE_STORAGE_ACCOUNT_KEY": azure.KEY,
        "AZURE_STORAGE_SAS_TOKEN": azure.shared_access_signature(),
        "AZURE_CLIENT_SECRET": "secret",
        "AZURE_FEDERATED_TOKEN_FILE": tmp_path / "token",
    }.items():
        setenv(**{name: value})
        assert read_ids(bucket.url) == [0], name
        monkeypatch.delenv(name)
    assert len(login.requests) == 2

    setenv(AZURE_STORAGE_SAS_TOKEN=azure.shared_access_signature().replace("sig=", "sig=secret"))
    with pytest.raises(fb.AccessError, match="denied") as caught:
        read_ids(bucket.url)
    assert "secret" not in str(caught.value)
