"""Forebay's telemetry as a real Prometheus, a real collector and grpcurl see it."""

import json
import re
import socket
import ssl
import subprocess
from urllib.parse import quote

import pytest

import forebay as fb
from support.cluster import eventually, free_port
from support.data import numbered, write_numbered
from support.operations import (
    HTTP,
    certificate,
    documented_metrics,
    get,
    http_address,
    rotel_agent,
    training,
)

CALLER = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture
def pipeline(tmp_path):
    return numbered(write_numbered(tmp_path / "shards", [300, 200])).repeat().batch(10)


def is_open(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0


def test_prometheus_scrapes_every_documented_metric(cluster, tmp_path):
    servers = [cluster.start_dispatcher(*HTTP), cluster.start_worker(*HTTP)]
    targets, address = list(map(http_address, servers)), f"127.0.0.1:{free_port()}"
    scrapes = [{"job_name": "forebay", "static_configs": [{"targets": targets}]}]
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": scrapes}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    # Debian's build defaults to the system's own configuration and storage.
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/tsdb"]
    cluster.spawn(f"--web.listen-address={address}", *flags, command=["prometheus"])
    eventually(lambda: is_open(address) and get(address, "/-/ready")[0] == 200)

    def query(text):
        return json.loads(get(address, f"/api/v1/query?query={quote(text)}")[1])["data"]["result"]

    # One metric exists only for a pipeline with inputs.
    joined = fb.concat([numbered(write_numbered(tmp_path / "shards", [500]))]).repeat().batch(10)
    with training(joined, cluster.address, step_seconds=0.02):
        eventually(lambda: query("rate(forebay_trainer_records_total[30s]) > 0"))
        for name in set(documented_metrics()) - {"forebay_fleet_set_aside"}:
            eventually(lambda name=name: query(f"{name} or {name}_bucket"), name)
        eventually(lambda: query("forebay_desired_workers == 1"))
        for target in targets:
            text = get(target, "/metrics")[1]
            subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


# The spec compares without case, and has a protocol that is not supported ignored.
@pytest.mark.parametrize("protocol", ["GRPC", "http/json"])
def test_a_collector_gets_metrics_and_whole_traces(cluster, pipeline, protocol, monkeypatch):
    grpc, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    flags = ["--otlp-grpc-endpoint", grpc, "--otlp-http-endpoint", http, "--exporter", "blackhole"]
    flags += ["--debug-log", "traces", "--debug-log", "metrics"]
    flags += ["--debug-log-verbosity", "detailed", "--pid-file", cluster.folder / "pid"]
    collector = cluster.spawn("start", *flags, command=[rotel_agent()])
    eventually(lambda: is_open(grpc) and is_open(http))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": grpc if protocol == "GRPC" else f"http://{http}",
        "OTEL_EXPORTER_OTLP_INSECURE": "true",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_METRIC_EXPORT_INTERVAL": "500",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
        "OTEL_TRACES_SAMPLER": "always_on",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment=dress%20rehearsal,service.name=loses",
    }
    cluster.start_dispatcher(env=env)
    cluster.start_worker(env=env | {"OTEL_SERVICE_NAME": "wins"})
    monkeypatch.setenv("TRACEPARENT", f"00-{CALLER}-b7ad6b7169203331-01")

    def traces():
        found = {}
        for trace, name in re.findall(
            r"Span #\d+\s+Trace ID *: (\w+).*?Name *: ([\w ]+)", collector.log(), re.DOTALL
        ):
            found.setdefault(trace, set()).add(name)
        return found

    with training(pipeline, cluster.address, step_seconds=0.05):
        whole = {
            "lease split",
            "make batch",
            "receive batch",
            "read storage",
            "stage parse_example",
        }
        eventually(lambda: any(whole <= own for own in traces().values()), "a split's trace")
        eventually(lambda: traces().get(CALLER) == {"open job", "load job"}, "the caller's trace")
        for text in (
            "forebay.desired_workers",
            "forebay.worker.stage",
            "wins",
            "dress rehearsal",
        ):
            eventually(lambda text=text: text in collector.log(), text)


def test_a_grpc_endpoint_without_a_scheme_is_verified_by_the_given_authority(cluster, tmp_path):
    authority = certificate(tmp_path, "authority")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate(tmp_path, "collector", authority))
    context.set_alpn_protocols(["h2"])
    with socket.create_server(("127.0.0.1", 0)) as collector:
        collector.settimeout(30)
        settings = {"ENDPOINT": f"127.0.0.1:{collector.getsockname()[1]}", "PROTOCOL": "grpc"}
        settings["CERTIFICATE"] = str(authority[0])
        env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()}
        cluster.start_dispatcher(env=env | {"OTEL_METRIC_EXPORT_INTERVAL": "100"})
        with context.wrap_socket(collector.accept()[0], server_side=True) as link:
            assert link.recv(14) == b"PRI * HTTP/2.0"


def test_grpcurl_finds_the_services_by_reflection(cluster):
    secured = {"FOREBAY_TOKEN": "secret"}
    cluster.start_dispatcher(env=secured)
    cluster.start_worker(env=secured)

    def grpcurl(*arguments):
        command = ["grpcurl", "-plaintext", "-H", "authorization: Bearer secret", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "forebay.v1.DispatcherService" in grpcurl(cluster.address, "list")
    status = json.loads(grpcurl(cluster.address, "forebay.v1.DispatcherService/GetStatus"))
    worker = status["workers"][0]["address"]
    assert "rpc Fetch" in grpcurl(worker, "describe", "forebay.v1.WorkerService")
    assert json.loads(grpcurl(worker, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
