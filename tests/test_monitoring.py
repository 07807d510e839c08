"""Health checks, metrics, logs, `forebay status` and `desired_workers`, with real servers."""

import functools
import json
import socket
import threading
import time

import grpc
import pytest

import forebay as fb
from support.bottlenecks import slow_link, slow_store
from support.calls import DISPATCHER, refusal
from support.cluster import eventually, free_port, run
from support.data import ids, numbered, write_numbered, write_tfrecord
from support.operations import HTTP, documented_metrics, get, http_address, scrape, training

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def grpc_health(address):
    with grpc.insecure_channel(address) as channel:
        return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=20)


def test_a_worker_is_ready_while_registered_and_not_draining(cluster):
    secured, address = {"FOREBAY_TOKEN": "secret"}, f"127.0.0.1:{free_port()}"
    flags = ("--listen", address, "--advertise", "localhost", *HTTP)
    worker = cluster.start_worker(*flags, wait=False, env=secured)
    probe = http_address(worker)

    def is_ready(expected):
        eventually(lambda: get(probe, "/readyz")[0] == (200 if expected else 503))
        eventually(lambda: grpc_health(address) == (SERVING if expected else NOT_SERVING))
        assert get(probe, "/healthz")[0] == 200

    is_ready(False)
    cluster.start_dispatcher(*HTTP, env=secured)
    is_ready(True)
    assert f"worker {address.replace('127.0.0.1', 'localhost')} registered" in worker.log()
    assert get(http_address(cluster.dispatcher), "/readyz")[0] == 200
    assert get(probe, "/other")[0] == 404
    cluster.dispatcher.end()
    is_ready(False)
    cluster.start_dispatcher(env=secured)
    is_ready(True)
    # An open call keeps it draining.
    with grpc.insecure_channel(address) as held:
        done = threading.Event()
        fetch = held.stream_stream("/forebay.v1.WorkerService/Fetch")
        call = fetch(iter(done.wait, True), metadata=[("authorization", "Bearer secret")])
        eventually(lambda: scrape(worker)["forebay_worker_streams"] == 1)
        worker.terminate()
        is_ready(False)
        call.cancel()
        done.set()
    assert worker.wait(30) == 0


def test_metrics_count_what_happened_and_are_all_documented(cluster, tmp_path):
    dispatcher = cluster.start_dispatcher(*HTTP)
    worker = cluster.start_worker(*HTTP)
    pipeline = fb.concat([numbered(write_numbered(tmp_path, [300, 200], payload=800))]).batch(10)
    with fb.Loader(pipeline, service=cluster.address) as loader:
        assert len(ids(loader)) == 500
        eventually(lambda: scrape(dispatcher)["forebay_trainer_records_total"] == 500)
        ours, theirs = scrape(dispatcher), scrape(worker)
        job = cluster.status()["jobs"][0]["id"]
        texts = "".join(get(http_address(server), "/metrics")[1] for server in cluster.servers)
    assert ours['forebay_workers{state="serving"}'] == ours["forebay_trainers"] == 1
    assert ours["forebay_trainer_received_bytes_total"] >= 500 * 800
    assert (
        0 < ours["forebay_trainer_wait_seconds_total"] < ours["forebay_trainer_open_seconds_total"]
    )
    assert f'forebay_rank_wait_ratio{{job_id="{job}",rank="0"}}' in ours
    assert theirs["forebay_worker_records_total"] >= 500
    assert theirs["forebay_worker_sent_bytes_total"] >= 500 * 808
    assert theirs["forebay_storage_read_bytes_total"] >= 500 * 800
    assert theirs['forebay_worker_stage_seconds_total{stage="parse_example"}'] > 0

    names = {line.split()[2] for line in texts.splitlines() if line.startswith("# TYPE")}
    assert sorted([*names, "forebay_fleet_set_aside"]) == sorted(documented_metrics())

    worker.end()
    eventually(lambda: not any(job in series for series in scrape(dispatcher)), "its series to go")
    assert scrape(dispatcher)["forebay_workers_lost_total"] == 1
    assert scrape(dispatcher)["forebay_trainer_records_total"] == 500


def test_json_logs_and_a_collector_that_never_answers(cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {
            "FOREBAY_LOG_FORMAT": "json",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600000",
            "OTEL_METRIC_EXPORT_INTERVAL": "10",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
            "OTEL_TRACES_SAMPLER": "always_on",
        }
        cluster.start_dispatcher(env=env)
        cluster.start_worker(env=env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
        # More spans than the exporters' queues hold.
        pipeline = numbered(write_numbered(tmp_path, [3000])).batch(1)
        with fb.Loader(pipeline, service=cluster.address, timeout=20) as loader:
            assert ids(loader) == list(range(3000))
        for server in reversed(cluster.servers):
            server.terminate()
            assert server.wait(30) == 0
            lines = [json.loads(line) for line in server.log().splitlines()]
            assert lines
            assert all({"timestamp", "level", "target"} <= set(line) for line in lines)


def test_faults_are_logged_with_their_ids_and_a_flood_is_cut_short(cluster, tmp_path):
    env = {"FOREBAY_LOG_FORMAT": "json", "FOREBAY_TOKEN": "secret"}
    dispatcher, worker = cluster.start_dispatcher(env=env), cluster.start_worker(env=env)
    write_tfrecord(tmp_path / "bad.tfrecord", [b"\xff" * 20])
    options = {"service": cluster.address, "token": "secret", "run": "a\nb"}
    with pytest.raises(fb.PipelineError):
        len(fb.Loader(numbered(tmp_path / "absent"), **options))
    with pytest.raises(fb.DataError):
        ids(fb.Loader(numbered(tmp_path).batch(1), **options))
    for _ in range(30):
        assert refusal(cluster.address, DISPATCHER + "GetStatus", b"")[0] == "UNAUTHENTICATED"

    def logged(server, start):
        lines = map(json.loads, server.log().splitlines())
        return [line for line in lines if line["message"].startswith(start)]

    (failed_open,), (opened,) = logged(dispatcher, "open failed"), logged(dispatcher, "job opened")
    assert failed_open["run"] == "a\nb"
    assert "absent" in failed_open["error"]
    batch = logged(worker, "batch failed")[0]
    assert (batch["job_id"], batch["start"], batch["end"]) == (opened["job_id"], 0, 1)
    refused = logged(dispatcher, "refused a call")
    assert 10 <= len(refused) < 20
    assert refused[0]["peer"].startswith("127.0.0.1:")


def test_storage_latency_is_that_of_each_request(cluster, tmp_path, store):
    shard = write_numbered(tmp_path, [400], payload=40_000) / "00000.tfrecord"
    store.files["/a.tfrecord"], cluster.allow = shard.read_bytes(), store.url
    cluster.start_dispatcher()
    worker = cluster.start_worker(*HTTP)
    records = fb.read_tfrecord(f"{store.url}/a.tfrecord").shuffle(block_size=1).take(16).batch(16)
    with fb.Loader(records, service=cluster.address) as loader:
        assert len(loader) == 1
        before, store.delay = scrape(worker), 0.25
        next(iter(loader))
    grown = {name: value - before.get(name, 0) for name, value in scrape(worker).items()}
    name = "forebay_storage_request_duration_seconds"
    assert grown[f"{name}_count"] >= 8
    assert grown[f'{name}_bucket{{le="0.2"}}'] == 0


def test_desired_workers_follows_a_trainer(cluster, tmp_path):
    dispatcher = cluster.start_dispatcher(*HTTP)
    # A worker makes 100 records a second, and the trainer wants 220.
    add_worker = functools.partial(cluster.start_worker, fault="sleep=10000")
    add_worker()
    pipeline = numbered(write_numbered(tmp_path, [200])).repeat().batch(11)

    def reaches(bottleneck, *numbers):
        def is_there():
            time.sleep(0.2)
            now = scrape(dispatcher)
            found = now[f'forebay_bottleneck{{resource="{bottleneck}"}}']
            return found and now["forebay_desired_workers"] in numbers

        eventually(is_there, f"{numbers} workers and the bottleneck {bottleneck}", timeout=60)

    with training(pipeline, cluster.address, step_seconds=0.05):
        reaches("cpu", 3, 4)
        assert "wait for the workers' CPUs" in run("status", "--service", cluster.address).stdout
        for _ in range(5):
            add_worker()
        reaches("none", 3, 4)
        status = cluster.status()
        assert 2 <= status["desired_workers"] < len(status["workers"])
        assert 100 < status["jobs"][0]["readers"][0]["records_per_second"] < 260
    reaches("none", 0)


def stays_at_one_worker_until(dispatcher, bottleneck):
    def is_found():
        time.sleep(0.2)
        now = scrape(dispatcher)
        assert now["forebay_desired_workers"] <= 1
        return now[f'forebay_bottleneck{{resource="{bottleneck}"}}']

    eventually(is_found, f"the bottleneck {bottleneck}")


def test_slow_storage_asks_for_no_more_workers(cluster, tmp_path):
    data = (write_numbered(tmp_path, [2000], payload=800) / "00000.tfrecord").read_bytes()
    with slow_store(data) as store:
        cluster.allow = f"http://{store}"
        dispatcher = cluster.start_dispatcher(*HTTP)
        cluster.start_worker()
        records = fb.read_tfrecord(f"{cluster.allow}/a.tfrecord").shuffle(block_size=1)
        with training(records.repeat().batch(2), cluster.address, step_seconds=0.001):
            stays_at_one_worker_until(dispatcher, "storage")
            assert "wait for storage" in run("status", "--service", cluster.address).stdout


def test_a_slow_link_asks_for_no_more_workers(cluster, tmp_path):
    port = free_port()
    with slow_link(port, bytes_per_second=1e6) as link:
        dispatcher = cluster.start_dispatcher(*HTTP)
        cluster.start_worker("--listen", f"127.0.0.1:{port}", "--advertise", link)
        pipeline = numbered(write_numbered(tmp_path, [100], payload=8000)).repeat().batch(8)
        with training(pipeline, cluster.address, step_seconds=0.001, prefetch=4):
            stays_at_one_worker_until(dispatcher, "network")
            assert "wait for the network" in run("status", "--service", cluster.address).stdout
