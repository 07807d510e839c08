"""The dispatcher's status page, in a real browser."""

import socket

import pytest

import forebay as fb
from support.browser import Browser
from support.cluster import eventually
from support.data import ids, numbered, write_numbered, write_tfrecord
from support.operations import HTTP, certificate, get, http_address, scrape, training

MARKUP = "<img src=x onerror=alert(1)>&amp;é"
TOKEN = "s3cret+to/ken="


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    chromium.open("about:blank")
    chromium.events.clear()
    yield chromium
    assert chromium.reported("Runtime.exceptionThrown") == []
    logged = [event["entry"] for event in chromium.reported("Log.entryAdded")]
    assert [entry for entry in logged if entry["source"] in ("security", "rendering")] == []


def requested(browser):
    return [event["request"]["url"] for event in browser.reported("Network.requestWillBeSent")]


def heights(browser, line):
    """How far above its first point each point of a plot's line is drawn."""
    points = f"Array.from(document.querySelector('polyline.{line}').points, point => point.y)"
    *later, first = browser.evaluate(points)
    return [first - y for y in later]


def test_the_page_follows_a_run_and_keeps_text_as_text(browser, cluster, tmp_path):
    page = f"http://{http_address(cluster.start_dispatcher(*HTTP))}/"
    browser.open(page)
    browser.shows("No trainer is reading")
    browser.shows("None in the last hour")

    worker = cluster.start_worker(fault="sleep=10000")
    pipeline = numbered(write_numbered(tmp_path / MARKUP, [200])).repeat().batch(10)
    with training(pipeline, cluster.address, step_seconds=0.02, run=MARKUP):
        browser.shows(MARKUP, "#jobs")
        browser.shows(cluster.status()["workers"][0]["address"], "#workers")
        with pytest.raises(fb.ForebayError):
            ids(fb.Loader(numbered(tmp_path / MARKUP / "absent"), service=cluster.address))
        browser.shows("open failed", "#errors")
        assert f"{MARKUP}/absent" in browser.text("#errors")
        write_tfrecord(tmp_path / "bad/0.tfrecord", [b"\xff" * 20])
        bad = fb.Loader(numbered(tmp_path / "bad").batch(1), service=cluster.address)
        with bad, pytest.raises(fb.DataError):
            ids(bad)
        browser.shows("bad/0.tfrecord, record 0", "#errors")
        assert "batch failed" in browser.text("#errors")

        browser.shows("add workers", "#verdict")
        assert 0 < int(browser.text("#rate")) < 150  # the worker makes 100 a second
        assert int(browser.text("#wait").rstrip("%")) > 30
        assert 0 < max(heights(browser, "rate")) < max(heights(browser, "demand"))
        assert max(heights(browser, "wait")) > 0

        assert MARKUP in browser.text("#runs")
        assert socket.gethostname() in browser.text("#runs")
        phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
        browser.call("Emulation.setDeviceMetricsOverride", **phone)
        boxes = "[document.documentElement, ...document.querySelectorAll('section')]"
        fits = "box => box.scrollWidth <= Math.min(360, box.clientWidth)"
        assert browser.evaluate(f"{boxes}.every({fits})")
        browser.call("Emulation.clearDeviceMetricsOverride")
    worker.end()
    browser.shows("worker lost", "#errors")
    assert browser.text("#serving") == "0"
    assert browser.evaluate("document.images.length") == 0
    assert all(url.startswith((page, "data:")) for url in requested(browser))

    cluster.dispatcher.end()
    browser.shows("does not answer", "#notice")
    cluster.start_dispatcher("--http", page[len("http://") : -1])
    eventually(lambda: not browser.text("#notice"), "the page to recover")


def test_the_page_needs_the_token_and_gives_it_away_nowhere(browser, cluster):
    env = {"FOREBAY_TOKEN": TOKEN, "FOREBAY_LOG": "trace"}
    dispatcher = cluster.start_dispatcher(*HTTP, env=env)
    cluster.start_worker("--advertise", "localhost", env=env)
    address = http_address(dispatcher)
    assert get(address, "/page.json")[0] == 401
    browser.open(f"http://{address}/")
    browser.shows("needs its token")
    browser.enter("wröng…")
    browser.shows("token is wrong")
    assert "localhost:" not in browser.evaluate("document.body.textContent")
    browser.enter(TOKEN)
    browser.shows("localhost:", "#workers")

    browser.evaluate("sessionStorage.clear()")
    browser.open("about:blank")
    browser.open(f"http://{address}/#token={TOKEN}")
    browser.shows("localhost:", "#workers")
    assert browser.evaluate("location.href") == f"http://{address}/"
    assert scrape(dispatcher)["forebay_refused_calls_total"] == 1
    logs = [server.log() for server in cluster.servers]
    assert not any("s3cret" in text for text in requested(browser) + logs)


def test_the_page_is_no_way_around_client_certificates(browser, cluster, tmp_path):
    authority = certificate(tmp_path, "authority")
    cert, key = certificate(tmp_path, "server", authority)
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-ca", authority[0], "--tls-client-certs")
    browser.open(f"http://{http_address(cluster.start_dispatcher(*HTTP, *flags))}/")
    browser.shows("needs a client certificate", "#notice")
    assert not browser.text("main")
