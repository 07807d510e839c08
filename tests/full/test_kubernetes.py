"""The Helm chart once it is installed, with the real controllers and with pods that run."""

import base64
import gzip
import itertools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import forebay as fb
from support import data
from support.cluster import eventually
from support.kubelet import Adapter, Node, fetch
from support.kubernetes import ControlPlane, certificate, encoded
from support.paced import Trainer

LEAST = {"allow": ["s3://bucket"]}
IDLE = {"mode": "none", "minWorkers": 0}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture(scope="module")
def adapter(plane):
    with Adapter(plane) as adapter:
        yield adapter
        adapter.shutdown()


@pytest.fixture
def node(plane, adapter, tmp_path):
    with Node(plane, tmp_path) as node:
        adapter.node, adapter.serves_external = node, True
        yield node
        adapter.node = None


def token_of(plane, namespace):
    secret = plane.get(f"/api/v1/namespaces/{namespace}/secrets/forebay-token")
    return base64.b64decode(secret["data"]["token"]).decode()


def test_an_upgrade_keeps_the_token_and_the_autoscaler_s_count(plane):
    namespace = plane.namespace()
    plane.helm("install", "forebay", namespace, LEAST)
    token = token_of(plane, namespace)
    path = f"/apis/apps/v1/namespaces/{namespace}/deployments/forebay-worker"
    plane.request(path, "PATCH", {"spec": {"replicas": 3}})
    plane.helm("upgrade", "forebay", namespace, LEAST | {"logFormat": "text"})
    assert token_of(plane, namespace) == token
    assert len(token) >= 32
    assert plane.get(path)["spec"]["replicas"] == 3
    plane.run("helm", "uninstall", "forebay", f"--namespace={namespace}")


def ready(node, component):
    return node.deployment(f"forebay-{component}")["status"].get("readyReplicas", 0)


def create_tls_secret(node, folder):
    # Only the Service's name is in the certificate, as no pod's address is known beforehand.
    cert, key = certificate(folder, "forebay", f"IP:{node.service_address}")
    files = {"tls.crt": encoded(cert), "tls.key": encoded(key), "ca.crt": encoded(cert)}
    node.plane.request(f"{node.path}/secrets", "POST", {"metadata": {"name": "tls"}, "data": files})
    return cert, key


def test_the_example_job_trains_with_tls_and_client_certificates(plane, node, tmp_path):
    folder = data.write_images(tmp_path / "photos", data.photos(10), shards=2)
    cert, _ = create_tls_secret(node, tmp_path)
    job = {"enabled": True, "data": f"{folder}/*.tfrecord", "epochs": 1, "batchSize": 2}
    values = {
        "allow": [str(folder)],
        "tls": {"existingSecret": "tls", "clientCertificates": True},
        "autoscaling": {"mode": "none"},
        "worker": {"resources": {"requests": {"cpu": "1500m"}}},
        "exampleJob": job,
    }
    plane.helm("install", "forebay", node.namespace, values)
    path = f"/apis/batch/v1/namespaces/{node.namespace}/jobs/forebay-example-1"

    def completed():
        assert not any(pod.process.poll() for pod in node.all("example"))
        return "completionTime" in plane.get(path)["status"]

    eventually(completed, "the Job", timeout=90)
    logs = [pod.process.log() for pod in node.all("example")]
    assert [re.findall(r"epoch 0: (\d+) records", log) for log in logs] == [["5"], ["5"]]

    plane.run("helm", "test", "forebay", f"--namespace={node.namespace}", "--timeout=60s")
    (worker,), (dispatcher,), (test,) = map(node.all, ("worker", "dispatcher", "test"))
    assert f"{worker.address}:5051" in test.process.log()
    assert "2 threads" in worker.process.log()
    assert (ready(node, "dispatcher"), ready(node, "worker")) == (1, 1)
    assert dispatcher.passes("livenessProbe")
    assert worker.passes("livenessProbe")
    assert all(map(json.loads, worker.process.log().splitlines()))
    with pytest.raises(fb.AccessError, match="certificate"):
        len(connect(node, data.decoded(folder), tls_ca=cert))

    # Losing the dispatcher must not get the workers restarted.
    dispatcher.process.end()
    eventually(lambda: not worker.passes("readinessProbe"), "the worker to be unready")
    assert worker.passes("livenessProbe")


def connect(node, pipeline, **options):
    service, token = f"{node.service_address}:5050", token_of(node.plane, node.namespace)
    return fb.Loader(pipeline, service=service, token=token, timeout=60, **options)


def test_a_service_at_zero_asks_for_a_worker_and_gets_another_release_s(plane, node, tmp_path):
    folder = data.write_numbered(tmp_path / "numbers", [20, 20])
    plane.helm("install", "forebay", node.namespace, {"allow": [str(folder)], "autoscaling": IDLE})
    more = {
        "join": {"release": "forebay"},
        "worker": {"enabled": False},
        "workerPools": {"spot": {"resources": {"requests": {"cpu": 1}}}},
        "autoscaling": {"mode": "none"},
    }
    eventually(lambda: node.metric("forebay_desired_workers") == 0, "the dispatcher", timeout=60)
    with ThreadPoolExecutor() as pool, connect(node, data.numbered(folder).batch(10)) as loader:
        ids = pool.submit(data.ids, loader)
        # This is what KEDA wakes on.
        eventually(lambda: node.metric("forebay_desired_workers"), "demand", timeout=60)
        plane.helm("install", "more", node.namespace, more)
        assert sorted(ids.result()) == list(range(40))
    assert (len(node.all("worker")), len(node.all("worker-spot"))) == (0, 1)


def has_spill_file(pod):
    """Spill files have no names, so only the process's descriptors show them."""
    paths = map(os.path.realpath, Path(f"/proc/{pod.process.pid}/fd").iterdir())
    return any(path.startswith(f"{pod.root}/spill/") for path in paths)


def test_workers_spill_to_their_volumes_and_call_each_other_over_tls(plane, node, tmp_path):
    (shard := tmp_path / "data/0.jsonl.gz").parent.mkdir()
    lines = (json.dumps({"id": number, "text": "x" * 4000}) for number in range(5000))
    shard.write_bytes(gzip.compress("\n".join(lines).encode()))
    cert, key = create_tls_secret(node, tmp_path)
    values = {
        "allow": [str(shard.parent)],
        "tls": {"existingSecret": "tls", "clientCertificates": True},
        "autoscaling": {"mode": "none", "minWorkers": 2},
        "worker": {"resources": {"requests": {"cpu": 1}}, "extraArgs": ["--memory=64MiB"]},
    }
    plane.helm("install", "forebay", node.namespace, values)
    eventually(lambda: ready(node, "worker") == 2, "both workers", timeout=60)
    pipeline = fb.read_jsonl(shard).shuffle().batch(10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOREBAY_TLS_CERT", str(cert))
        patch.setenv("FOREBAY_TLS_KEY", str(key))
        with connect(node, pipeline, tls_ca=cert) as loader:
            assert sorted(data.ids(loader)) == list(range(5000))
            pods = node.running("worker")
            assert any(map(has_spill_file, pods))
    metrics = "".join(fetch(pod.url("http", "/metrics")) for pod in pods)
    assert f"forebay_worker_spill_budget_bytes {9216 << 20}" in metrics
    assert re.search("^forebay_worker_peer_sent_bytes_total [1-9]", metrics, re.MULTILINE)


def test_a_starved_trainer_is_fed_and_then_its_workers_are_given_back(plane, node, tmp_path):
    folder = data.write_numbered(tmp_path / "numbers", [500] * 8)
    pipeline = data.numbered(folder).shuffle(100).repeat().batch(10)
    values = {
        "allow": [str(folder)],
        # A worker makes at most 100 records a second, and the trainer wants 250.
        "env": [{"name": "FOREBAY_FAULT", "value": "sleep=10000"}],
        "worker": {"resources": {"requests": {"cpu": 1}}},
        "autoscaling": {"mode": "external", "maxWorkers": 8, "scaleDownSeconds": 2},
    }
    plane.helm("install", "forebay", node.namespace, values)
    eventually(lambda: ready(node, "worker") == 1, "the first worker", timeout=60)
    with Trainer(connect(node, pipeline), step=0.04) as trainer:
        assert eventually(lambda: trainer.waiting(steps=10)) > 0.4
        eventually(lambda: ready(node, "worker") >= 3, "more workers", timeout=60)
        eventually(lambda: (trainer.waiting() or 1) < 0.03, "the trainer to be fed", timeout=60)
        assert len(node.running("worker")) <= 5

        trainer.step = 0.25
        eventually(lambda: len(node.running("worker")) == 1, "workers to go", timeout=60)
        steps = len(trainer.digests)
        eventually(lambda: len(trainer.digests) > steps + 4, "the trainer to go on")
    assert node.deployment("forebay-worker")["spec"]["replicas"] == 1
    assert {pod.process.poll() for pod in node.all("worker")} == {None, 0}
    expected = itertools.islice(fb.Loader(pipeline), len(trainer.digests))
    assert trainer.digests == data.digests(expected)


def test_cpu_use_adds_workers_when_the_dispatcher_s_number_is_missing(
    plane, node, adapter, tmp_path
):
    adapter.serves_external = False
    folder = data.write_images(tmp_path / "photos", data.photos(8))
    values = {
        "allow": [str(folder)],
        "worker": {"resources": {"requests": {"cpu": "50m"}}},
        "autoscaling": {"mode": "external", "maxWorkers": 2},
    }
    plane.helm("install", "forebay", node.namespace, values)
    eventually(lambda: ready(node, "worker"), "the first worker", timeout=60)
    pipeline = data.decoded(folder).resize("image", (8, 8)).repeat().batch(8)
    with Trainer(connect(node, pipeline), step=0):
        eventually(lambda: ready(node, "worker") == 2, "a second worker", timeout=60)
