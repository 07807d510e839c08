"""Tokens, TLS, --allow and limits, with real servers."""

import functools
import http.server
import random
import socket
import ssl
import threading

import pytest

import forebay as fb
from support.calls import DISPATCHER, FETCH, call, refusal
from support.cluster import eventually, free_port, run
from support.data import decoded, ids, numbered, picture, write_images, write_numbered
from support.operations import HTTP, certificate, get, http_address, messages, scrape

TOKEN = "correct-horse-battery"
ALL = list(range(100))


@pytest.fixture
def pipeline(tmp_path):
    return numbered(write_numbered(tmp_path / "data", [60, 40])).batch(10)


@pytest.fixture(scope="module")
def pb(tmp_path_factory):
    return messages(tmp_path_factory.mktemp("proto"))


def read(pipeline, address, **options):
    # A refusal that were taken for an outage would end as an UnavailableError.
    with fb.Loader(pipeline, service=address, timeout=20, **options) as loader:
        return ids(loader)


def test_every_call_needs_the_token_and_nothing_shows_it(cluster, pipeline, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\nthe-old-one\r\n".encode())
    verbose, port = {"FOREBAY_LOG": "trace"}, free_port()
    cluster.start_dispatcher("--token-file", tmp_path / "token", *HTTP, env=verbose)
    flags = ("--listen", f"127.0.0.1:{port}", *HTTP)
    worker = cluster.start_worker(*flags, env=verbose | {"FOREBAY_TOKEN": TOKEN})

    assert read(pipeline, cluster.address, token=TOKEN) == ALL
    shown = []
    for token, problem in [(None, "needs a token"), (TOKEN + "x", "token is wrong")]:
        with pytest.raises(fb.AccessError, match=problem) as caught:
            read(pipeline, cluster.address, token=token)
        shown.append(str(caught.value))
    names = ("Read", "Work", "GetJob", "GetIndex", "FindOwner", "GetStatus")
    methods = [DISPATCHER + name for name in names]
    methods.append("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    for method in methods:
        assert refusal(cluster.address, method, b"")[0] == "UNAUTHENTICATED"
    for method in (FETCH, "/forebay.v1.PeerService/ReadRecords"):
        assert refusal(f"127.0.0.1:{port}", method, b"", token="no")[0] == "UNAUTHENTICATED"
    stranger = cluster.start_worker(wait=False, env={"FOREBAY_TOKEN": "no"})
    assert stranger.wait(30) == 1
    assert "token is wrong" in stranger.log()
    assert "needs a token" in run("status", "--service", cluster.address, check=False).stderr
    assert scrape(worker)["forebay_refused_calls_total"] == 2

    monkeypatch.setenv("FOREBAY_TOKEN", TOKEN)
    assert read(pipeline, cluster.address) == ALL
    shown += [str(cluster.status()), run("worker", "--help").stdout]
    for server in (cluster.dispatcher, worker):
        shown += [server.log(), get(http_address(server), "/metrics")[1]]
    assert not any(TOKEN in text for text in shown)
    monkeypatch.setenv("FOREBAY_TOKEN", "the-old-one")
    assert len(cluster.status()["workers"]) == 1


@pytest.mark.parametrize("command", ["dispatcher", "worker", "serve"])
def test_an_address_beyond_loopback_needs_a_token(cluster, command):
    flags = ("--dispatcher", cluster.address) if command == "worker" else ()
    server = cluster.spawn(command, "--listen", "0.0.0.0:0", *flags, env={"FOREBAY_INSECURE": "0"})
    assert server.wait(30) == 1
    assert "--insecure" in server.log()


def test_tls_verifies_workers_by_the_dispatchers_name(cluster, pipeline, tmp_path, service):
    authority, other = certificate(tmp_path, "ca"), certificate(tmp_path, "other")
    cert, key = certificate(tmp_path, "service", authority, "DNS:localhost")
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-ca", authority[0])
    cluster.start_dispatcher(*flags)
    by_ip, cluster.address = cluster.address, cluster.address.replace("127.0.0.1", "localhost")
    cluster.start_worker(*flags)

    assert read(pipeline, cluster.address, tls_ca=authority[0]) == ALL
    assert "127.0.0.1:" in run("status", "--service", cluster.address, *flags[4:]).stdout
    for address, trusted, problem in [
        (cluster.address, None, "needs TLS"),
        (cluster.address, other[0], "invalid peer certificate"),
        (by_ip, authority[0], "not valid for name"),
        (service, authority[0], "does not speak TLS"),
        (cluster.address, key, "holds no certificate"),
        (cluster.address, tmp_path / "absent", "cannot read"),
    ]:
        with pytest.raises(fb.AccessError, match=problem):
            read(pipeline, address, tls_ca=trusted)

    cluster.workers[0].end()
    cert, key = certificate(tmp_path, "stranger", authority, "DNS:elsewhere.test")
    cluster.start_worker("--tls-cert", cert, "--tls-key", key, *flags[4:])
    with pytest.raises(fb.AccessError, match="not valid for name"):
        read(pipeline, cluster.address, tls_ca=authority[0])
    mismatched = ("--listen", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", other[1])
    assert "cannot use the TLS files" in run("dispatcher", *mismatched, check=False).stderr


def test_client_certificates(cluster, pipeline, tmp_path, monkeypatch):
    authority, other = certificate(tmp_path, "ca"), certificate(tmp_path, "other")
    cert, key = certificate(tmp_path, "service", authority)
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-ca", authority[0], "--tls-client-certs")
    # `serve` has to hand all of this to its worker.
    server = cluster.spawn("serve", "--listen", cluster.address, "--allow", tmp_path, *flags)
    eventually(lambda: "registered" in server.log())
    monkeypatch.setenv("FOREBAY_TLS_CA", str(authority[0]))

    def identify(signer):
        cert, key = certificate(tmp_path, "trainer", signer, "DNS:trainer")
        monkeypatch.setenv("FOREBAY_TLS_CERT", str(cert))
        monkeypatch.setenv("FOREBAY_TLS_KEY", str(key))

    with pytest.raises(fb.AccessError, match="needs a client certificate"):
        read(pipeline, cluster.address)
    identify(other)
    with pytest.raises(fb.AccessError, match="refused the TLS handshake"):
        read(pipeline, cluster.address)
    identify(authority)
    assert read(pipeline, cluster.address) == ALL


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tokens_and_certificates_as_windows_saves_them(cluster, tmp_path, encoding):
    authority = certificate(tmp_path, "ca")
    cert, key = certificate(tmp_path, "service", authority)
    (token := tmp_path / "token").write_text(TOKEN + "\n")
    for path in token, cert, key, authority[0]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    cluster.start_dispatcher("--token-file", token, "--tls-cert", cert, "--tls-key", key)
    status = ("status", "--service", cluster.address, "--tls-ca", authority[0])
    assert "needs a token" in run(*status, check=False).stderr
    assert run(*status, "--token-file", token).returncode == 0


def test_a_web_server_with_an_unknown_authority_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate(tmp_path, "site", certificate(tmp_path, "ca")))
    handler = http.server.BaseHTTPRequestHandler
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        site.socket = context.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        with pytest.raises(fb.AccessError, match=r"invalid peer certificate.*SSL_CERT_FILE"):
            list(fb.Loader(fb.read_csv(f"https://127.0.0.1:{site.server_port}/a.csv").batch(1)))
        site.shutdown()


def test_allow_holds_for_files_and_for_urls(cluster, tmp_path):
    inside = write_numbered(tmp_path / "data", [100])
    outside = write_numbered(tmp_path / "data2", [5])
    (inside / "links").mkdir()
    (inside / "links/file.tfrecord").symlink_to(outside / "00000.tfrecord")
    (inside / "links/folder").symlink_to(outside)
    asked = []

    class Site(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            asked.append(self.path)
            if "moved" not in self.path:
                return super().send_head()
            self.send_response(302)
            self.send_header("Location", "/data2/00000.tfrecord")
            self.send_header("Content-Length", "0")
            return self.end_headers()

    handler = functools.partial(Site, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}"
        cluster.allow = inside
        cluster.start_dispatcher("--allow", f"{url}/data")
        cluster.start_worker()

        def count(path):
            with fb.Loader(fb.read_tfrecord(path).batch(10), service=cluster.address) as loader:
                return sum(1 for _ in loader)

        assert count(inside / "00000.tfrecord") == count(f"{url}/data/00000.tfrecord") == 10
        for path in [
            outside / "00000.tfrecord",
            outside / "absent.tfrecord",
            f"{inside}/../data2/00000.tfrecord",
            f"{inside}/{{..,links}}/data2/*.tfrecord",
            f"{tmp_path}/data*/*.tfrecord",
            inside / "links/file.tfrecord",
            inside / "links/folder/*.tfrecord",
            inside / "links/*.tfrecord",
            f"file://{inside}/%2e%2e/data2/00000.tfrecord",
            f"{url}/data2/00000.tfrecord",
            f"{url}/data/../data2/00000.tfrecord",
            f"{url}/data/%2e%2e/data2/00000.tfrecord",
            f"{url}/data/..%2fdata2/00000.tfrecord",
            f"{url}/data/moved.tfrecord",
        ]:
            with pytest.raises(fb.AccessError):
                print(path, count(path))
        site.shutdown()
    assert not any("data2" in path for path in asked)


def test_limits_are_refused_by_name(cluster, pipeline, tmp_path):
    cluster.start_dispatcher("--max-jobs", 1, "--max-readers", 2)
    cluster.start_worker("--max-streams", 1, "--memory", "64MiB")
    with fb.Loader(pipeline, service=cluster.address) as first:
        next(iter(first))
        with pytest.raises(fb.PipelineError, match="--max-jobs"):
            read(pipeline, cluster.address, seed=1)
        with fb.Loader(pipeline, service=cluster.address, timeout=2) as second:
            with pytest.raises(fb.UnavailableError, match="--max-streams"):
                ids(second)
            with pytest.raises(fb.PipelineError, match="--max-readers"):
                read(pipeline, cluster.address)
    eventually(lambda: not any(job["readers"] for job in cluster.status()["jobs"]))

    paths = [f"{tmp_path}/{'x' * 200}{number}" for number in range(20_000)]
    with pytest.raises(fb.PipelineError, match="size limit"):
        read(fb.read_tfrecord(paths).batch(1), cluster.address)
    images = decoded(write_images(tmp_path / "images", [picture(0)])).repeat()
    with pytest.raises(fb.PipelineError, match="lower the batch size"):
        read(images.center_crop("image", 128).batch(100_000), cluster.address)
    eventually(lambda: not any(job["readers"] for job in cluster.status()["jobs"]))
    assert read(pipeline, cluster.address) == ALL


def test_a_faulty_client_harms_nobody_else(cluster, pipeline, tmp_path, pb):
    cluster.start(1, "--memory", "64MiB")
    worker = cluster.status()["workers"][0]["address"]

    def hello(job):
        return pb.FetchRequest(hello=pb.Hello(protocol_version=1, job_id=job))

    assert "no such job" in refusal(worker, FETCH, hello("0" * 16))[1]
    assert "must be `hello`" in refusal(worker, FETCH, pb.FetchRequest(ping=pb.Ping()))[1]
    text = f"[source]\nkind='read_tfrecord'\npaths='{tmp_path}/data/*'\n"
    endless = text + "[[stage]]\nkind='shuffle'\n" * 300
    opening = pb.ReadRequest(open=pb.Open(protocol_version=1, pipeline=endless))
    assert "limit of 256" in refusal(cluster.address, DISPATCHER + "Read", opening)[1]
    opening.open.pipeline = text + "[[stage]]\nkind='batch'\nsize=1"
    flood = pb.ReadRequest(locate=pb.Locate(batches=[pb.Span(end=1)] * 5000))
    assert "4096 batches" in refusal(cluster.address, DISPATCHER + "Read", opening, flood)[1]
    for address, method in [(worker, FETCH), (cluster.address, DISPATCHER + "Work")]:
        for junk in (b"\xff" * 20, bytes(5 << 20)):
            assert refusal(address, method, junk)[0] != "DEADLINE_EXCEEDED"
        with socket.create_connection(tuple(address.split(":"))) as connection:
            connection.sendall(random.Random(0).randbytes(1000))

    large = numbered(write_numbered(tmp_path / "large", [8], 1 << 20)).repeat().batch(4)
    with fb.Loader(large, service=cluster.address) as loader:
        next(iter(loader))
        job = next(job["id"] for job in cluster.status()["jobs"] if "large" in job["source"])
        spans = [pb.Span(start=4 * step, end=4 * step + 4) for step in range(1000)]
        wants = [pb.Want(id=id, span=span, credit=True) for id, span in enumerate(spans)]
        greedy = pb.FetchRequest(wants=pb.Wants(wants=wants))
        # It asks for 4 GiB, and never reads a second response.
        with call(worker, FETCH, hello(job), greedy) as responses:
            next(responses)
            assert read(pipeline, cluster.address) == ALL
    assert cluster.workers[0].peak_memory() < 400 << 20
    assert not any("panicked" in server.log() for server in cluster.servers)
