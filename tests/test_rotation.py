"""Tokens and certificates are replaced while everything runs."""

import shutil
import ssl
from itertools import islice

import pytest

import forebay as fb
from support import data
from support.cluster import eventually
from support.operations import HTTP, certificate, scrape, training


@pytest.fixture
def pipeline(tmp_path):
    return data.numbered(data.write_numbered(tmp_path / "data", [100])).repeat().batch(10)


def replace(path, text):
    path.with_suffix(".next").write_text(text)
    path.with_suffix(".next").replace(path)


def made_by_a_new_worker(cluster, *flags):
    """A trainer has to call this worker, as the one before is gone."""
    cluster.workers[-1].end()
    worker = cluster.start_worker(*flags, *HTTP)
    eventually(lambda: scrape(worker)["forebay_worker_records_total"] > 100, "new records")


def test_a_token_is_replaced_and_a_metric_shows_who_lags(cluster, pipeline, tmp_path, monkeypatch):
    replace(servers := tmp_path / "servers", "old")
    replace(trainers := tmp_path / "trainers", "old")
    dispatcher = cluster.start_dispatcher("--token-file", servers, *HTTP)
    cluster.start_worker("--token-file", servers)
    monkeypatch.setenv("FOREBAY_TOKEN_FILE", str(trainers))

    def lagging():
        return scrape(dispatcher)['forebay_old_token_clients{team=""}']

    with training(pipeline, cluster.address, 0.01):
        eventually(lambda: scrape(dispatcher)["forebay_trainers"])
        assert lagging() == 0
        replace(servers, "new\nold")
        assert next(iter(fb.Loader(pipeline, service=cluster.address, token="new")))
        eventually(lambda: "reloaded" in cluster.workers[0].log() and lagging() == 1)
        assert cluster.status()["workers"]
        eventually(lambda: scrape(dispatcher)["forebay_old_token_calls_total"])
        replace(trainers, "new")
        eventually(lambda: lagging() == 0, "the trainer to have the new token")
        replace(servers, "new")
        made_by_a_new_worker(cluster, "--token-file", servers)
    eventually(lambda: dispatcher.log().count("reloaded") == 2)
    with pytest.raises(fb.AccessError, match="token is wrong"):
        len(fb.Loader(pipeline, service=cluster.address, token="old"))


def test_certificates_and_their_authority_are_replaced(cluster, pipeline, tmp_path):
    cert, key, trusted = (tmp_path / name for name in ("tls.crt", "tls.key", "trusted.crt"))
    old, new = certificate(tmp_path, "old"), certificate(tmp_path, "new")
    first, second = certificate(tmp_path, "first", old), certificate(tmp_path, "second", new)
    for source, target in zip((*first, old[0]), (cert, key, trusted), strict=True):
        shutil.copy(source, target)
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-ca", trusted)
    dispatcher = cluster.start_dispatcher(*flags)
    cluster.start_worker(*flags)

    def served():
        host, port = cluster.address.split(":")
        return ssl.get_server_certificate((host, int(port)))

    with training(pipeline, cluster.address, 0.01, tls_ca=trusted):
        replace(trusted, old[0].read_text() + new[0].read_text())
        replace(cert, second[0].read_text())
        eventually(lambda: "the key is the certificate's" in dispatcher.log())
        assert served() == first[0].read_text()
        replace(key, second[1].read_text())
        eventually(lambda: served() == second[0].read_text(), "the new certificate")
        eventually(lambda: "reloaded" in cluster.workers[0].log().rpartition("stay in use")[2])
        made_by_a_new_worker(cluster, *flags)
    loader = fb.Loader(pipeline, service=cluster.address, tls_ca=new[0])
    assert len(list(islice(loader, 20))) == 20
