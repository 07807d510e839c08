"""Getting and renewing credentials, from mocks of the servers that give them."""

import hashlib
import json
import re
import sys

import pytest

import forebay as fb
from support import data
from support.clouds import bucket, in_seconds, lines, read_ids, refusal
from support.cluster import eventually

FILES = {"a.jsonl": lines(100, width=500)}
IDS = list(range(100))
ROLE = "arn:aws:iam::123456789012:role/"


class Issuer:
    """Gives numbered keys in the manner of whichever server a request is meant for."""

    def __init__(self):
        self.count, self.life, self.fault = 0, 3600, None

    def __call__(self, request):
        if self.fault:
            return self.fault
        if request.path.endswith(("/api/token", "/security-credentials/")):
            return 200, b"name"
        self.count += 1
        # reqsign takes no shorter id from STS.
        id, expiry = f"key{self.count}".ljust(16, "X"), in_seconds(self.life)
        if action := request.form.get("Action") or request.query.get("Action"):
            fields = f"<AccessKeyId>{id}</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>"
            fields += f"<SessionToken>session</SessionToken><Expiration>{expiry}</Expiration>"
            result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
            return 200, f"<{action}Response>{result}</{action}Response>".encode()
        sso = {"accessKeyId": id, "secretAccessKey": "secret", "sessionToken": "session"}
        aws = {"AccessKeyId": id, "SecretAccessKey": "secret", "Token": "session"}
        aws |= {"Code": "Success", "Expiration": expiry}
        oauth = {"access_token": id, "expires_in": self.life, "expires_on": "4102444800"}
        return 200, aws | oauth | {"roleCredentials": sso | {"expiration": 4102444800000}}


@pytest.fixture
def issuer():
    return Issuer()


@pytest.fixture
def agent(serve, setenv, issuer):
    """Stands in for every server that gives credentials, the metadata servers included."""
    agent = serve(issuer)
    setenv(AWS_EC2_METADATA_SERVICE_ENDPOINT=agent.url, GCE_METADATA_HOST=agent.host)
    setenv(AWS_ENDPOINT_URL_STS=agent.url, AWS_SSO_ENDPOINT=f"{agent.url}/sso")
    setenv(IDENTITY_ENDPOINT=f"{agent.url}/identity", AZURE_AUTHORITY_HOST=agent.url)
    return agent


@pytest.fixture
def server(serve_bucket, agent):
    return serve_bucket(FILES)


@pytest.fixture
def configure(tmp_path):
    (tmp_path / ".aws").mkdir()
    return (tmp_path / ".aws/config").write_text


@pytest.fixture
def pod(agent, setenv):
    setenv(FOREBAY_INSTANCE_CREDENTIALS=1, AWS_CONTAINER_AUTHORIZATION_TOKEN="pod-token")
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{agent.url}/pod")


def key_of(request):
    found = re.search(r"(?:Credential=|Bearer )([a-z0-9]+)", request.authorization)
    return found and found[1]


def keys_seen(server):
    return {key_of(request) for request in server.requests}


def small_reads(root="s3://b"):
    rows = fb.read_jsonl(f"{root}/a.jsonl").shuffle(16, block_size=8).batch(4)
    return fb.Loader(rows, threads=1, prefetch=1)


def read_until(loader, condition):
    def read():
        assert sorted(data.ids(loader)) == IDS
        return condition()

    eventually(read)


# Sources


@pytest.mark.parametrize("root", ["s3://b", "gs://b", "az://b"])
def test_the_identity_of_the_machine_is_used_only_on_request(root, server, agent, setenv):
    assert (read_ids(root), keys_seen(server), agent.requests) == (IDS, {None}, [])
    server.requests.clear()
    setenv(FOREBAY_INSTANCE_CREDENTIALS=1)
    assert (read_ids(root), keys_seen(server)) == (IDS, {"key1"})


def test_a_pods_agent_gets_its_token_and_never_through_a_proxy(server, agent, pod, serve, setenv):
    proxy = serve(lambda request: bucket(FILES, request))
    setenv(HTTP_PROXY=proxy.url, AWS_ENDPOINT_URL="http://store.test")
    assert (read_ids("s3://b"), keys_seen(proxy)) == (IDS, {"key1"})
    assert [(own.path, own.authorization) for own in agent.requests] == [("/pod", "pod-token")]


def test_a_web_identity_reads_its_token_again_for_each_key(server, agent, issuer, setenv, tmp_path):
    issuer.life, token = 2, tmp_path / "token"
    token.write_text("first")
    setenv(AWS_WEB_IDENTITY_TOKEN_FILE=token, AWS_ROLE_ARN=f"{ROLE}reader")
    with small_reads() as loader:
        len(loader)
        token.write_text("second")
        read_until(loader, lambda: agent.requests[-1].form["WebIdentityToken"] == "second")
        read_until(loader, lambda: len(keys_seen(server)) > 1)
    assert agent.requests[0].form["WebIdentityToken"] == "first"


def test_a_chain_of_roles_may_begin_with_sso(server, agent, configure, tmp_path):
    configure(
        f"[default]\nrole_arn = {ROLE}reader\nsource_profile = team\nexternal_id = ours\n"
        f"[profile team]\nrole_arn = {ROLE}team\nsource_profile = me\n"
        "[profile me]\nsso_session = work\nsso_account_id = 123456789012\nsso_role_name = dev\n"
        "[sso-session work]\nsso_region = us-east-1\nsso_start_url = https://work.test/start\n"
    )
    with pytest.raises(fb.AccessError, match="aws sso login --profile me"):
        read_ids("s3://b")
    login = tmp_path / f".aws/sso/cache/{hashlib.sha1(b'work').hexdigest()}.json"
    login.parent.mkdir(parents=True)
    login.write_text(json.dumps({"accessToken": "login", "expiresAt": in_seconds(3600)}))
    assert (read_ids("s3://b"), keys_seen(server)) == (IDS, {"key3"})
    sso, team, reader = agent.requests
    assert sso.headers["x-amz-sso_bearer_token"] == "login"
    assert (key_of(team), key_of(reader)) == ("key1", "key2")
    assert (reader.form | reader.query)["ExternalId"] == "ours"


def test_a_credential_process_is_run_again_for_each_key(server, configure, tmp_path):
    def write(id):
        key = {"Version": 1, "AccessKeyId": id, "SecretAccessKey": "secret"}
        (tmp_path / "next").write_text(json.dumps(key | {"Expiration": in_seconds(2)}))
        (tmp_path / "next").replace(tmp_path / "my key")

    configure(f'[default]\ncredential_process = cat "{tmp_path}/my key"\n')
    write("first")
    with small_reads() as loader:
        len(loader)
        write("second")
        read_until(loader, lambda: keys_seen(server) == {"first", "second"})


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        (f"role_arn = {ROLE}a\nsource_profile = default", "leads back to itself"),
        (f"role_arn = {ROLE}a\nsource_profile = typo", 'no AWS profile "typo"'),
        (f"role_arn = {ROLE}a\nmfa_serial = 1", "MFA code"),
        (f"role_arn = {ROLE}a\ncredential_source = Ec2InstanceMetadata", "INSTANCE_CREDENTIALS=1"),
        ("credential_process = /no/such/program", "cannot run /no/such/program"),
        (f"credential_process = {sys.executable} -c \"exit('secret')\"", "status 1; run the"),
        (f'credential_process = {sys.executable} -c "print(12345)"', "parse"),
    ],
)
def test_a_profile_that_gives_no_key_says_why(profile, words, server, agent, configure, setenv):
    configure(f"[default]\n{profile}\n")
    setenv(FOREBAY_STORAGE_TIMEOUT=0)
    with pytest.raises(fb.AccessError, match=words) as caught:
        read_ids("s3://b/a.jsonl")
    assert not re.search("secret|12345", str(caught.value))
    assert agent.requests == server.requests == []


def test_an_external_account_is_renewed(server, agent, issuer, setenv, tmp_path):
    issuer.life = 2
    (tmp_path / "token").write_text("workload")
    account = {
        "type": "external_account",
        "audience": "//iam.test/pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{agent.url}/exchange",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "application_default_credentials.json").write_text(json.dumps(account))
    setenv(CLOUDSDK_CONFIG=tmp_path)
    with small_reads("gs://b") as loader:
        read_until(loader, lambda: keys_seen(server) >= {"key1", "key2"})
    assert "workload" in agent.requests[0].body


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"type": "novel"}', 'type "novel"'), ('"secret', "as JSON"), (None, "cannot read")],
)
def test_an_unusable_google_file_is_named(text, words, server, setenv, tmp_path):
    if text:
        (tmp_path / "key.json").write_text(text)
    setenv(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "key.json")
    with pytest.raises(fb.AccessError, match=words) as caught:
        read_ids("gs://b")
    assert f"{tmp_path}/key.json" in str(caught.value)


def test_a_key_in_place_of_its_path_is_not_shown(server, setenv):
    setenv(GOOGLE_APPLICATION_CREDENTIALS="c2VjcmV0" * 300)
    with pytest.raises(fb.AccessError, match="cannot read the credentials file"):
        read_ids("gs://b")


# Faults


@pytest.mark.parametrize("root", ["s3://b", "gs://b", "az://b"])
def test_the_answer_of_the_issuer_is_not_taken_for_the_buckets(root, server, issuer, setenv):
    setenv(FOREBAY_INSTANCE_CREDENTIALS=1, FOREBAY_STORAGE_TIMEOUT=0)
    issuer.fault = 404, b"no account for the token secret"
    with pytest.raises(fb.AccessError, match=r"credentials: 127\.0\.0\.1 answered 404") as caught:
        read_ids(f"{root}/a.jsonl")
    assert "token secret" not in str(caught.value)
    issuer.fault = refusal(400, "Throttling")
    with pytest.raises(fb.UnavailableError, match="Throttling"):
        read_ids(f"{root}/a.jsonl")


def test_a_refusal_of_the_first_key_may_pass(server, agent, issuer, pod):
    faults = [refusal(400, "InvalidIdentityToken"), (404, b""), (403, b"")]
    agent.answer = lambda request: faults.pop() if faults else issuer(request)
    assert read_ids("s3://b") == IDS


def test_an_outage_of_the_issuer_loses_no_batch(server, agent, issuer, pod, setenv):
    setenv(FOREBAY_STORAGE_TIMEOUT=0.3)
    issuer.life, epochs, seen = 2, 0, []

    def read_on():
        try:
            seen.extend(loader)
        except fb.UnavailableError as error:
            return str(error)

    with small_reads() as loader:
        len(loader)
        issuer.fault = 403, b""
        while not (error := read_on()):
            epochs += 1
        assert "cannot get credentials" in error
        issuer.fault = None
        eventually(lambda: not read_on())
    assert sorted(data.ids(seen)) == sorted(IDS * (epochs + 1))


@pytest.mark.parametrize("denial", [refusal(400, "ExpiredToken"), refusal(403, "AccessDenied")])
def test_a_denial_in_the_middle_of_a_job_may_pass(denial, server, setenv):
    def answer(request):
        span = request.headers["range"]
        tries[span] = tries.get(span, 0) + 1
        return denial if tries[span] <= 5 else bucket(FILES, request)

    setenv(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")
    with small_reads() as loader:
        len(loader)
        tries, server.answer = {}, answer
        assert sorted(data.ids(loader)) == IDS


def test_keys_that_are_renewed_on_disk_are_taken_up(server, configure):
    def answer(request):
        is_current = key_of(request) == "new"
        return bucket(FILES, request) if is_current else refusal(400, "ExpiredToken")

    configure("[default]\naws_access_key_id = old\naws_secret_access_key = secret\n")
    with small_reads() as loader:
        len(loader)
        configure("[default]\naws_access_key_id = new\naws_secret_access_key = secret\n")
        server.answer = answer
        assert sorted(data.ids(loader)) == IDS
