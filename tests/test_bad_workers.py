"""One worker, dispatcher or proxy that is out of order harms nobody, and is named."""

import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import forebay as fb
from support import data, functions
from support.cluster import Cluster, eventually, run
from support.operations import HTTP, get, http_address, scrape, training
from support.proxy import FailingProxy


@pytest.fixture
def records(tmp_path):
    return data.numbered(data.write_numbered(tmp_path / "data", [500] * 2))


def states(cluster):
    return sorted(worker["state"] for worker in cluster.status()["workers"])


def test_a_worker_whose_python_alone_fails_is_set_aside(cluster, records):
    dispatcher = cluster.start_dispatcher(*HTTP)
    bad = cluster.start_worker(*functions.FLAGS, *HTTP, env=functions.ENV)
    good = cluster.start_worker(*functions.FLAGS, env=functions.ENV | {"TEST_KEY": "1"})
    pipeline = records.map(functions.needs_a_key).batch(10)
    with fb.Loader(pipeline, service=cluster.address, timeout=30) as loader:
        assert data.ids(loader) == list(range(1000))
        eventually(lambda: states(cluster) == ["faulty", "serving"])
        eventually(lambda: get(http_address(bad), "/readyz")[0] == 503)
        status = cluster.status()
        (worker,) = [own for own in status["workers"] if own["set_aside"]]
        assert "this worker has no key" in worker["set_aside"]
        assert f"worker {worker['address']} is faulty" in status["jobs"][0]["verdict"]
        assert f'forebay_fleet_set_aside{{cause="faulty",worker="{worker["address"]}"}}' in scrape(
            dispatcher
        )
        assert "batch failed" in bad.log()
        good.end()
        with pytest.raises(fb.DataError, match="this worker has no key"):
            [list(loader) for _ in range(3)]


def test_a_file_that_one_worker_misses_is_loaded_by_another(cluster, tmp_path):
    cluster.allow = "/"
    cluster.start_dispatcher()
    for name in ("mounted", "unmounted"):
        (tmp_path / name).mkdir()
        cluster.start_worker(cwd=tmp_path / name)
    (tmp_path / "mounted/a").write_text("a")
    # This path leads each process to its own working folder.
    (tmp_path / "paths.csv").write_text("path\n" + "/proc/self/cwd/a\n" * 400)
    loaded = fb.read_csv(tmp_path / "paths.csv").load_file("path")
    with fb.Loader(loaded.batch(10), service=cluster.address) as loader:
        assert [batch["path"] for batch in loader] == [[b"a"] * 10] * 40
    with fb.Loader(loaded.batch(10), service=cluster.address, seed=1) as loader:
        eventually(lambda: list(loader) and "faulty" in states(cluster))


def test_the_first_worker_to_find_a_restarted_dispatcher_ends_no_job(cluster, records):
    cluster.start_dispatcher()
    good = cluster.start_worker(*functions.FLAGS, env=functions.ENV | {"TEST_KEY": "1"})
    cluster.start_worker(*functions.FLAGS, env=functions.ENV)
    pipeline = records.map(functions.needs_a_key).repeat().batch(10)
    with fb.Loader(pipeline, service=cluster.address) as loader, ThreadPoolExecutor() as pool:
        batches = iter(loader)
        next(batches)
        cluster.dispatcher.end()
        good.end()
        cluster.start_dispatcher()
        later = pool.submit(lambda: data.ids(islice(batches, 299)))
        eventually(
            lambda: later.done() or any(own["count"] > 1 for own in cluster.status()["errors"])
        )
        cluster.start_worker(*functions.FLAGS, env=functions.ENV | {"TEST_KEY": "1"})
        assert later.result() == ([*range(1000)] * 3)[10:]


def test_a_straggler_is_named_and_gets_no_more_batches(cluster, records):
    dispatcher = cluster.start_dispatcher(*HTTP)
    for micros in (200, 200, 30_000):
        slow = cluster.start_worker(*HTTP, fault=f"sleep={micros}")
    with training(records.repeat().batch(10), cluster.address, 0.01, prefetch=4):
        eventually(lambda: "straggler" in states(cluster), timeout=60)
        (worker,) = [own for own in cluster.status()["workers"] if own["state"] == "straggler"]
        assert worker["address"] in slow.log()
        text = run("status", "--service", cluster.address).stdout
        assert f"worker {worker['address']} is a straggler" in text
        eventually(lambda: scrape(slow)["forebay_worker_batch_memory_bytes"] == 0)
        made, taken = scrape(slow), scrape(dispatcher)["forebay_trainer_records_total"]
        eventually(lambda: scrape(dispatcher)["forebay_trainer_records_total"] > taken + 1500)
        assert (
            scrape(slow)["forebay_worker_records_total"]
            <= made["forebay_worker_records_total"] + 10
        )


def test_a_dispatcher_without_workers_shows_its_opening_and_holds_up_nobody(
    cluster, records, tmp_path
):
    cluster.start_dispatcher()
    pipeline = records.batch(10)
    with ThreadPoolExecutor() as pool, Cluster(tmp_path, tmp_path) as healthy:
        waiting = pool.submit(
            len, fb.Loader(pipeline, service=cluster.address, run="stuck", timeout=60)
        )
        (found,) = eventually(
            lambda: [own for own in cluster.status()["runs"] if "no worker" in own["progress"]]
        )
        assert (found["name"], found["state"], found["host"]) == (
            "stuck",
            "opening",
            socket.gethostname(),
        )
        assert "opening for" in run("status", "--service", cluster.address).stdout
        assert len(fb.Loader(pipeline, service=healthy.start().address, timeout=8)) == 100
        run("cancel", "stuck", "--service", cluster.address)
        with pytest.raises(fb.CancelledError):
            waiting.result()
    assert cluster.status()["runs"] == []


@pytest.mark.parametrize("status", [404, 502])
def test_a_proxys_error_page_is_an_outage(cluster, records, status):
    cluster.start_dispatcher()
    with FailingProxy(status) as proxy:
        worker = cluster.spawn("worker", "--dispatcher", proxy.address, "--threads", "1")
        cluster.start_worker("--advertise", proxy.address)
        with pytest.raises(fb.UnavailableError, match=f"HTTP {status}"):
            next(iter(fb.Loader(records, service=cluster.address, timeout=2)))
        eventually(lambda: f"HTTP {status}" in worker.log())
        assert worker.poll() is None
