"""Each window or block is read by one worker, which hands the others their records."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import forebay as fb
from support import data, shards
from support.cluster import eventually, free_port
from support.operations import HTTP, certificate, scrape

SIZE, SHARD, SHARDS = 1000, 2000, 8
RECORDS = SHARD * SHARDS


def total(cluster, name):
    return sum(scrape(worker)[name] for worker in cluster.workers if worker.poll() is None)


def indexed(folder):
    assert len(fb.Loader(fb.read_jsonl(folder).batch(RECORDS))) == 1
    return folder


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    return indexed(shards.write_shards(tmp_path_factory.mktemp("zst"), [SHARD] * SHARDS, SIZE))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return indexed(shards.write_shards(folder, [SHARD] * SHARDS, SIZE, "jsonl"))


def test_more_workers_and_ranks_do_not_multiply_reads(compressed, plain, cluster):
    cluster.start(6, *HTTP)
    for folder, shuffle in [
        (compressed, {"buffer_size": SHARD}),
        (compressed, {"buffer_size": 1000, "block_size": 20, "interleave": 4}),
        (compressed, {}),
        (plain, {"buffer_size": SHARD, "block_size": 20}),
        (plain, {}),
    ]:
        before = total(cluster, "forebay_storage_read_bytes_total")
        pipeline = fb.read_jsonl(folder).shuffle(**shuffle).batch(50)

        def read(rank, pipeline=pipeline):
            options = {"rank": rank, "world_size": 4, "prefetch": 4}
            with fb.Loader(pipeline, service=cluster.address, **options) as loader:
                return [shards.checked_ids([batch], SIZE) for _ in range(2) for batch in loader]

        with ThreadPoolExecutor(4) as pool:
            steps = zip(*pool.map(read, range(4)), strict=True)
        embedded = fb.Loader(pipeline)
        ids = [number for step in steps for batch in step for number in batch]
        assert ids == data.ids(embedded) + data.ids(embedded)
        read_bytes = total(cluster, "forebay_storage_read_bytes_total") - before
        assert read_bytes <= 2 * 1.5 * shards.stored_bytes(folder), (folder, shuffle)
    assert total(cluster, "forebay_worker_peer_sent_bytes_total") > RECORDS * SIZE


def test_a_cache_folder_is_filled_from_the_owners(compressed, tmp_path, cluster):
    cluster.start(3, *HTTP)
    records = fb.read_jsonl(compressed)
    pipeline = records.cache(tmp_path).shuffle(SHARD).batch(200)
    ids = shards.checked_ids(fb.Loader(pipeline, service=cluster.address), SIZE)
    assert ids == data.ids(fb.Loader(records.shuffle(SHARD).batch(200)))
    read_bytes = total(cluster, "forebay_storage_read_bytes_total")
    assert read_bytes <= 1.5 * shards.stored_bytes(compressed)


@pytest.mark.parametrize("fault", ["end", "freeze", "terminate"])
@pytest.mark.parametrize("interleave", [None, 8])
def test_losing_an_owner_changes_no_byte(compressed, cluster, fault, interleave):
    cluster.start(3, *HTTP)
    pipeline = fb.read_jsonl(compressed).shuffle(RECORDS // 2, interleave=interleave).batch(100)
    batches = iter(fb.Loader(pipeline, service=cluster.address, prefetch=2))
    received = data.digests(islice(batches, 3))
    owner = eventually(
        lambda: [w for w in cluster.workers if scrape(w)["forebay_worker_peer_sent_bytes_total"]]
    )[0]
    getattr(owner, fault)()
    assert received + data.digests(batches) == data.digests(fb.Loader(pipeline))


def test_a_worker_that_the_others_cannot_reach_costs_only_reads(compressed, cluster):
    cluster.start(2, *HTTP)
    cluster.start_worker("--advertise", f"127.0.0.1:{free_port()}", *HTTP)
    pipeline = fb.read_jsonl(compressed).shuffle(1000, interleave=8).batch(100)
    assert data.digests(fb.Loader(pipeline, service=cluster.address)) == data.digests(
        fb.Loader(pipeline)
    )
    assert total(cluster, "forebay_worker_lost_owners_total") > 0
    assert any("cannot get records from worker" in worker.log() for worker in cluster.workers)


def test_workers_show_each_other_the_token_and_their_certificates(
    compressed, tmp_path, cluster, monkeypatch
):
    authority = certificate(tmp_path, "ca")
    cert, key = certificate(tmp_path, "service", authority, "DNS:localhost")
    for name, value in {"TOKEN": "secret", "TLS_CERT": cert, "TLS_KEY": key}.items():
        monkeypatch.setenv(f"FOREBAY_{name}", str(value))
    monkeypatch.setenv("FOREBAY_TLS_CA", str(authority[0]))
    cluster.start_dispatcher("--tls-client-certs")
    cluster.address = cluster.address.replace("127.0.0.1", "localhost")
    for _ in range(2):
        cluster.start_worker("--tls-client-certs", *HTTP)
    pipeline = fb.read_jsonl(compressed).shuffle().batch(100)
    ids = shards.checked_ids(fb.Loader(pipeline, service=cluster.address), SIZE)
    assert sorted(ids) == list(range(RECORDS))
    assert total(cluster, "forebay_worker_peer_sent_bytes_total") > RECORDS * SIZE / 10
    assert total(cluster, "forebay_refused_calls_total") == 0
