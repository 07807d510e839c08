"""Which of the clouds' own hosts are asked, and what they are sent.

Each test runs in a network namespace with no way out, where a mock is the HTTPS proxy and answers
for every host.
"""

import base64
import json
import ssl
import subprocess
from urllib.parse import quote, urlencode

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import forebay as fb
from support.clouds import bucket, in_seconds, lines, read_ids, refusal
from support.namespaces import two_hosts
from support.operations import certificate

FILES = {"d/a-0.jsonl": lines(2), "d/a-1.jsonl": lines(1, 2), "d/b.jsonl": lines(1, 3)}
EXPRESS = "data--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com"
HOSTS = [
    *(EXPRESS, "data.s3.us-east-1.amazonaws.com", "sts.eu-west-1.amazonaws.com"),
    *("objects.store.test", "data.objects.store.test"),
    *(f"{name}.googleapis.com" for name in ("storage", "oauth2", "iamcredentials")),
    *("prod.blob.core.usgovcloudapi.net", "login.microsoftonline.us"),
]
KEYS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
LOGIN = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}


@pytest.fixture(scope="module")
def host():
    with two_hosts() as (near, _):
        yield near


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = certificate(folder, "authority")
    return authority[0], certificate(folder, "cloud", authority, "DNS:" + ",DNS:".join(HOSTS))


@pytest.fixture(scope="module")
def service_account():
    command = ["openssl", "genpkey", "-algorithm", "rsa"]
    key = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    account = {"type": "service_account", "client_email": "own@p.iam.gserviceaccount.com"}
    return account | {"private_key": key, "private_key_id": "1"}


@pytest.fixture
def cloud(host, certificates, serve, setenv):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificates[1])
    with host.entered():
        cloud = serve(lambda request: bucket(FILES, request, has_name_in_path=False), tls)
        setenv(HTTPS_PROXY=cloud.url, SSL_CERT_FILE=certificates[0], FOREBAY_STORAGE_TIMEOUT=2)
        yield cloud


def sent_to(cloud, host):
    return {request.authorization for request in cloud.requests if request.host == host}


def test_a_bucket_on_aws_has_a_host_of_its_own(cloud):
    assert read_ids("s3://data/d") == [0, 1, 2, 3]
    assert {request.host for request in cloud.requests} == {"data.s3.us-east-1.amazonaws.com"}


@pytest.mark.parametrize("told_by", ["profile", "variable", "endpoint", "server"])
def test_a_store_may_want_the_bucket_in_the_host(told_by, cloud, setenv, tmp_path):
    def answer(request):
        if request.host == "objects.store.test":
            return refusal(400, "PathStyleRequestNotAllowed")
        return bucket(FILES, request, has_name_in_path=False)

    cloud.answer = answer
    setenv(AWS_ENDPOINT_URL="https://objects.store.test", **KEYS)
    if told_by == "profile":
        (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
        setenv(AWS_CONFIG_FILE=tmp_path / "config")
    elif told_by != "server":
        setenv(AWS_VIRTUAL_HOSTED_STYLE_REQUEST="true")
    if told_by == "endpoint":
        setenv(AWS_ENDPOINT_URL="https://data.objects.store.test")
    assert read_ids("s3://data/d/b.jsonl") == [3]
    assert bool(sent_to(cloud, "objects.store.test")) == (told_by == "server")


def test_s3_express_has_sessions_and_lists_only_whole_folders(cloud, setenv):
    def answer(request):
        if "session" in request.query:
            fields = "<AccessKeyId>zonal</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
            fields += f"<SessionToken>t</SessionToken><Expiration>{in_seconds(300)}</Expiration>"
            return 200, f"<Result><Credentials>{fields}</Credentials></Result>".encode()
        if request.headers.get("x-amz-s3session-token") != "t":
            return refusal(403, "AccessDenied")
        if not request.query.get("prefix", "/").endswith("/"):
            return refusal(400, "InvalidRequest")
        return bucket(FILES, request, has_name_in_path=False)

    cloud.answer = answer
    setenv(**KEYS)
    with pytest.raises(fb.PipelineError, match="set AWS_REGION"):
        read_ids("s3://data--usw2-az1--x-s3/d/a-*")
    setenv(AWS_REGION="us-west-2")
    assert read_ids("s3://data--usw2-az1--x-s3/d/a-*") == [0, 1, 2]
    assert {request.host for request in cloud.requests} == {EXPRESS}


def test_roles_are_assumed_at_aws_even_if_buckets_are_elsewhere(cloud, setenv, tmp_path):
    cloud.answer = lambda request: refusal(403, "AccessDenied")
    (tmp_path / "token").write_text("token")
    setenv(AWS_ENDPOINT_URL="https://objects.store.test", AWS_REGION="eu-west-1")
    setenv(AWS_WEB_IDENTITY_TOKEN_FILE=tmp_path / "token", AWS_ROLE_ARN="role")
    setenv(FOREBAY_STORAGE_TIMEOUT=0)
    with pytest.raises(fb.AccessError, match=r"sts\.eu-west-1\.amazonaws\.com answered 403"):
        read_ids("s3://data/d/")


def test_the_request_for_a_role_is_signed_as_botocore_signs_it(cloud, setenv, tmp_path):
    cloud.answer = lambda request: refusal(403, "AccessDenied")
    role = "role_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = default\n"
    keys = "".join(f"{name} = {value}\n" for name, value in KEYS.items())
    (tmp_path / "config").write_text(f"[default]\nregion = eu-west-1\n{role}{keys}")
    setenv(AWS_CONFIG_FILE=tmp_path / "config", FOREBAY_STORAGE_TIMEOUT=0)
    with pytest.raises(fb.AccessError, match=r"who may assume .*role/reader"):
        read_ids("s3://data/d/")
    sent = cloud.requests[0]
    fields = dict(field.strip().split("=") for field in sent.authorization.split(","))
    headers = {name: sent.headers[name] for name in fields["SignedHeaders"].split(";")}
    url = f"https://{sent.host}/?{urlencode(sent.query, quote_via=quote)}"
    request = AWSRequest(sent.method, url, headers, sent.body)
    request.context["timestamp"] = sent.headers["x-amz-date"]
    signer = SigV4Auth(Credentials(*KEYS.values()), "sts", "eu-west-1")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert fields["Signature"] == signer.signature(text, request)


@pytest.mark.parametrize("is_impersonated", [False, True])
@pytest.mark.parametrize("source", ["login", "service account"])
def test_google_credentials(source, is_impersonated, cloud, service_account, setenv, tmp_path):
    def answer(request):
        if request.host == "oauth2.googleapis.com":
            return 200, {"access_token": "own", "expires_in": 3600}
        if request.path.endswith("/reader@p.iam.gserviceaccount.com:generateAccessToken"):
            return 200, {"accessToken": "borrowed", "expireTime": in_seconds(3600)}
        return bucket(FILES, request)

    file = LOGIN if source == "login" else service_account
    if is_impersonated:
        url = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/"
        url += "reader@p.iam.gserviceaccount.com:generateAccessToken"
        file = {"source_credentials": file, "service_account_impersonation_url": url}
        file |= {"type": "impersonated_service_account", "delegates": []}
    (tmp_path / "key.json").write_text(json.dumps(file))
    setenv(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "key.json")
    cloud.answer = answer
    assert read_ids("gs://data/d") == [0, 1, 2, 3]
    (token,) = sent_to(cloud, "storage.googleapis.com")
    if is_impersonated:
        assert token == "Bearer borrowed"
        assert sent_to(cloud, "iamcredentials.googleapis.com") == {"Bearer own"}
    elif source == "login":
        assert token == "Bearer own"
    else:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        assert claims["iss"] == service_account["client_email"]
    if is_impersonated and source == "service account":
        signed, _, signature = cloud.requests[0].form["assertion"].rpartition(".")
        (tmp_path / "key.pem").write_text(service_account["private_key"])
        command = ["openssl", "dgst", "-sha256", "-sign", tmp_path / "key.pem"]
        expected = subprocess.check_output(command, input=signed.encode())
        assert base64.urlsafe_b64decode(signature + "==") == expected


def test_another_cloud_of_azure_has_its_own_hosts(cloud, setenv):
    def answer(request):
        if request.host == "login.microsoftonline.us":
            return 200, {"access_token": "government", "expires_in": 3600}
        return bucket(FILES, request)

    cloud.answer = answer
    setenv(AZURE_CLIENT_ID="a", AZURE_TENANT_ID="b", AZURE_CLIENT_SECRET="c")
    other = "AccountName=dev;BlobEndpoint=https://objects.store.test;SharedAccessSignature=sig=1"
    setenv(AZURE_STORAGE_CONNECTION_STRING=other)
    assert read_ids("abfss://data@prod.dfs.core.usgovcloudapi.net/d") == [0, 1, 2, 3]
    assert sent_to(cloud, "prod.blob.core.usgovcloudapi.net") == {"Bearer government"}
    assert not sent_to(cloud, "objects.store.test")
