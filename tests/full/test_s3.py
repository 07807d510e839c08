"""Reading from a real MinIO, through a proxy that injects faults."""

import itertools
import uuid

import numpy as np
import pytest

import forebay as fb
from support import data
from support.cluster import Cluster, eventually, run
from support.s3 import KEYS, Minio, Proxy
from support.sources import SOURCES, parquet, read_columns

FILES, TFRECORD = SOURCES["files"], SOURCES["tfrecord"]


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as minio:
        yield minio


@pytest.fixture
def proxy(minio, monkeypatch, tmp_path_factory):
    """The only endpoint that a test knows, with dummy keys and none of the user's files."""
    home = tmp_path_factory.mktemp("home")
    with Proxy(minio.port) as proxy:
        for name, value in (KEYS | {"AWS_ENDPOINT_URL": proxy.url, "HOME": str(home)}).items():
            monkeypatch.setenv(name, value)
        proxy.home = home
        yield proxy


class Bucket:
    """A new bucket, which `upload` fills from `folder`."""

    def __init__(self, minio, folder):
        self.minio, self.folder, self.name = minio, folder, uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        minio.client.create_bucket(Bucket=self.name)

    def upload(self):
        return self.minio.upload(self.name, self.folder)

    def fill(self, source, counts, size=24):
        source.write(self.folder, counts, size)
        self.size = self.upload()
        return source.read(self.url)


@pytest.fixture
def bucket(minio, proxy, tmp_path):
    return Bucket(minio, tmp_path)


@pytest.fixture
def no_keys(proxy, monkeypatch):
    for name in KEYS:
        monkeypatch.delenv(name)


def fetched(proxy):
    return sum(request.sent for request in proxy.take_reads())


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_reads_as_from_a_disk(name, bucket):
    source = SOURCES[name]
    remote = bucket.fill(source, [21, 0, 12])
    local, remote = (
        data.digests(fb.Loader(rows.select(source.field).shuffle(16).batch(8)))
        for rows in (source.read(bucket.folder), remote)
    )
    assert (len(remote), remote) == (5, local)


def test_listings_are_paged_and_odd_keys_survive(minio, bucket, proxy, no_keys):
    names = [f"{label}/{i} +%41&é#?.JPG" for label in ("a b", "c=[d]") for i in range(9)]
    for name in [*names, "a b/.DS_Store", "a b/notes.txt"]:
        (bucket.folder / name).parent.mkdir(exist_ok=True)
        (bucket.folder / name).write_text(name)
    bucket.upload()
    minio.client.put_object(Bucket=bucket.name, Key="empty/", Body=b"")
    minio.publish(bucket.name)  # a signed request cannot be changed on its way
    proxy.rule = lambda request: setattr(request, "query", "&max-keys=4" * ("?" in request.path))
    assert read_columns(fb.read_image_folder(bucket.url)) == {
        "image": [name.encode() for name in names],
        "path": [f"{bucket.url}/{name}" for name in names],
        "label": [0] * 9 + [1] * 9,
    }
    minio.client.put_object(Bucket=bucket.name, Key="cache/0123.forebay/0/0-1", Body=b"")
    assert fb.Loader(fb.read_image_folder(f"{bucket.url}//")).classes == ["a b", "c=[d]", "empty"]
    assert sum("continuation-token" in request.path for request in proxy.requests) >= 4
    found = read_columns(fb.read_files(f"{bucket.url}/*/[0-6]*.JPG"))["data"]
    assert found == [name.encode() for name in names[:7] + names[9:16]]
    assert not any(request.signed for request in proxy.requests)


def test_a_public_bucket_reads_as_a_web_server(minio, bucket, proxy):
    bucket.fill(TFRECORD, [5, 6])
    minio.publish(bucket.name)
    rows = TFRECORD.read(f"{proxy.url}/{bucket.name}/{{00000..00001}}.tfrecord")
    assert read_columns(rows)["id"] == list(range(11))


def test_a_wrong_bucket_or_pattern_is_named(bucket):
    with pytest.raises(fb.PipelineError, match="no such bucket"):
        read_columns(fb.read_files(f"{bucket.url}-typo/*"))
    with pytest.raises(fb.ForebayError, match=r"nothing-\*"):
        read_columns(fb.read_files(f"{bucket.url}/nothing-*"))


# Faults


def test_a_cut_connection_resumes_at_the_missing_byte(bucket, proxy):
    rows = bucket.fill(FILES, [1], size=1_000_000)
    proxy.rule = lambda request: setattr(request, "cut_after", request.range and 300_000)
    assert read_columns(rows)["data"] == [next(bucket.folder.iterdir()).read_bytes()]
    starts = {request.range[0] for request in proxy.take_reads()}
    assert starts == {0, 300_000, 600_000, 900_000}


def test_scattered_faults_change_no_byte(bucket, proxy):
    rows = bucket.fill(TFRECORD, [100] * 4, size=4000).shuffle().batch(16)
    faults = [("status", 500), ("cut_after", 0), ("delay", 0), ("status", 503), ("cut_after", 99)]
    faults = itertools.cycle([*faults, *[("delay", 0)] * 4])
    proxy.rule = lambda request: setattr(request, *next(faults))
    expected = fb.Loader(TFRECORD.read(bucket.folder).shuffle().batch(16))
    assert data.digests(fb.Loader(rows)) == data.digests(expected)


def test_overload_is_backed_away_from_and_speed_returns(bucket, proxy):
    def serve(capacity):
        def rule(request):
            is_over = request.in_flight > capacity
            # Ever slower answers let even a starved loader fill its limit.
            delay = 0.1 + len(proxy.requests) / 400 * (capacity > 64)
            request.status, request.delay = (503, 0) if is_over else (None, delay)

        proxy.rule = rule

    def read_until(condition):
        proxy.take_reads()
        # Up to 64 of these were prefetched, and cause no request.
        for batch in itertools.islice(batches, 300):
            assert sorted(FILES.ids([batch])) == list(range(32))
            if condition(list(proxy.requests)):
                return
        pytest.fail(f"{condition.__name__} never held")

    def is_wide(requests):
        return any(request.in_flight >= 48 for request in requests)

    def is_calm(requests):
        statuses = [request.status for request in requests]
        return len(statuses) > 100 and any(statuses) and statuses[-100:].count(503) < 20

    # Each batch fetches its own records, where one window of them would be fetched only once.
    records = bucket.fill(FILES, [32]).shuffle(block_size=1)
    with fb.Loader(records.repeat().batch(32), threads=2) as loader:
        batches = iter(loader)
        serve(1000)
        read_until(is_wide)
        serve(16)
        read_until(is_calm)
        serve(1000)
        read_until(is_wide)


def test_a_stalled_request_is_sent_again(bucket, proxy):
    rows, stalled = bucket.fill(FILES, [24]), set()

    def rule(request):
        if request.range and request.path.endswith("7.bin") and request.path not in stalled:
            stalled.add(request.path)
            request.delay = 3600

    proxy.rule = rule
    # A request that is merely given up on takes 30 s.
    assert FILES.ids(fb.Loader(rows.batch(8), timeout=25)) == list(range(24))
    assert len(stalled) == 2


def test_an_outage_is_no_bad_record_and_reading_goes_on_after_it(bucket, proxy, monkeypatch):
    monkeypatch.setenv("FOREBAY_STORAGE_TIMEOUT", "0.5")
    loader, seen = fb.Loader(bucket.fill(FILES, [24]).skip_errors().batch(4)), []
    proxy.rule = lambda request: setattr(request, "status", 502 * ("13.bin" in request.path))
    with pytest.raises(fb.UnavailableError, match=r"13\.bin.*502"):
        seen.extend(loader)
    proxy.rule = lambda request: None
    assert FILES.ids([*seen, *loader]) == list(range(24))
    assert loader.errors == []


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_an_object_that_changes_mid_job_is_an_error(change, minio, bucket):
    loader = fb.Loader(bucket.fill(SOURCES["csv"], [20, 20]).skip_errors().batch(8))
    assert len(loader) == 5
    shard = bucket.folder / "00001.csv"
    if change == "replaced":
        shard.write_text(shard.read_text().replace("39,", "93,"))
        bucket.upload()
    else:
        minio.client.delete_object(Bucket=bucket.name, Key=shard.name)
    with pytest.raises(fb.DataError, match="changed or removed") as caught:
        list(loader)
    assert caught.value.path == f"{bucket.url}/{shard.name}"
    last = read_columns(fb.read_csv(bucket.url))["id"][-1]
    assert last == (93 if change == "replaced" else 19)


# Credentials


def test_missing_credentials_say_how_to_give_some(bucket, no_keys):
    words = "AWS_ACCESS_KEY_ID.*AWS_PROFILE.*FOREBAY_INSTANCE_CREDENTIALS=1"
    with pytest.raises(fb.AccessError, match=words):
        read_columns(bucket.fill(FILES, [1]))


def test_wrong_keys_are_not_shown_and_can_be_put_right(bucket, monkeypatch):
    rows = bucket.fill(FILES, [1])
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
        with pytest.raises(fb.AccessError, match="SignatureDoesNotMatch") as caught:
            read_columns(rows)
    assert "wrong-secret" not in str(caught.value)
    assert len(read_columns(rows)["data"]) == 1


def test_keys_can_be_held_back(minio, bucket, proxy, monkeypatch):
    monkeypatch.setenv("FOREBAY_ANONYMOUS", "1")
    rows = bucket.fill(FILES, [1])
    with pytest.raises(fb.AccessError, match="unset FOREBAY_ANONYMOUS"):
        read_columns(rows)
    minio.publish(bucket.name)
    assert len(read_columns(rows)["data"]) == 1
    assert not any(request.signed for request in proxy.requests)


@pytest.mark.parametrize("profile", ["default", "team"])
def test_profiles(profile, bucket, proxy, no_keys, monkeypatch):
    keys = "".join(f"{name.lower()} = {value}\r\n" for name, value in KEYS.items())
    wrong = "aws_access_key_id = other\naws_secret_access_key = other\n"
    (proxy.home / ".aws").mkdir()
    (proxy.home / ".aws/credentials").write_text(f"[{profile}]\r\n# mine\r\n{keys}[z]\n{wrong}")
    (proxy.home / ".aws/config").write_text("[profile sso]\nsso_session = work\n")
    rows = bucket.fill(FILES, [1])
    for name, words in [("absent", "no AWS profile"), ("sso", "aws sso login")]:
        with monkeypatch.context() as patch:
            patch.setenv("AWS_PROFILE", name)
            with pytest.raises(fb.AccessError, match=words):
                read_columns(rows)
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
    assert len(read_columns(rows)["data"]) == 1


# What is fetched


@pytest.mark.parametrize(
    ("name", "count", "size"),
    [
        ("tfrecord", 40, 10_000),
        ("parquet", 48, 1000),
        ("jsonl", 1200, 100),
    ],
)
def test_an_epoch_fetches_the_data_once_and_a_second_open_nothing(name, count, size, bucket, proxy):
    source = SOURCES[name]
    # Shards are many and batches small, since the count takes in the start of the next epoch.
    rows = bucket.fill(source, [count] * 48, size).shuffle(count, block_size=count // 4)
    rows = rows.batch(count // 40)
    steps = len(fb.Loader(rows))
    assert fetched(proxy) < 1.1 * bucket.size
    loader = fb.Loader(rows, threads=1, prefetch=1)
    assert (len(loader), fetched(proxy)) == (steps, 0)
    assert sorted(source.ids(loader)) == list(range(48 * count))
    loader.close()
    assert 0 < fetched(proxy) < 1.1 * bucket.size


def test_only_the_needed_columns_are_fetched(bucket, proxy):
    noise = [np.random.default_rng(i).bytes(20_000) for i in range(100)]
    content = parquet({"id": range(100), "image": noise}, row_group_size=25, write_statistics=False)
    (bucket.folder / "a.parquet").write_bytes(content)
    size = bucket.upload()
    assert read_columns(fb.read_parquet(bucket.url).select("id")) == {"id": list(range(100))}
    assert fetched(proxy) < size / 20


def test_indexes_can_live_in_a_bucket(bucket, proxy, monkeypatch, tmp_path_factory):
    bucket.fill(TFRECORD, [5, 6])
    for scanned in (True, False):
        monkeypatch.setenv("FOREBAY_CACHE", str(tmp_path_factory.mktemp("cache")))
        loader = fb.Loader(TFRECORD.read(f"{bucket.url}/*.tfrecord"), index=f"{bucket.url}/index")
        assert (len(loader), fetched(proxy) > 0) == (11, scanned)


def test_packed_shards_and_a_cache_can_live_in_a_bucket(bucket, proxy):
    TFRECORD.write(bucket.folder, [300], 1000)
    run("pack", bucket.folder, "-o", f"{bucket.url}/packed", "--shard-size", "100KiB")
    kept = (
        TFRECORD.read(f"{bucket.url}/packed")
        .select("id")
        .cache(f"{bucket.url}/packed/kept")
        .batch(50)
    )
    for is_read in (True, False):
        proxy.take_reads()
        with fb.Loader(kept, threads=1, prefetch=1) as loader:
            assert data.ids(loader) == list(range(300))
        assert (fetched(proxy) > 0) == is_read


def test_a_cache_in_a_bucket_that_is_down_costs_only_time(bucket, proxy, monkeypatch, caplog):
    monkeypatch.setenv("FOREBAY_STORAGE_TIMEOUT", "0.5")
    proxy.rule = lambda request: setattr(request, "status", 503)
    rows = data.numbered(data.write_numbered(bucket.folder, [3000], payload=1000))
    assert data.ids(fb.Loader(rows.cache(bucket.url).batch(50))) == list(range(3000))
    assert "made anew" in caplog.text
    assert len({request.path for request in proxy.requests}) == 1


def test_the_main_job_through_a_service(bucket, proxy, tmp_path_factory):
    data.write_images(bucket.folder, data.photos(96), shards=3)
    size = bucket.upload()

    def train(root):
        return (
            fb.read_tfrecord(f"{root}/train-*.tfrecord")
            .shuffle()
            .parse_example({"image": fb.FixedLen([], "bytes"), "label": fb.FixedLen([], "int64")})
            .decode_image("image")
            .random_resized_crop("image", 224)
            .random_flip("image")
            .batch(16)
        )

    with Cluster(tmp_path_factory.mktemp("logs"), bucket.url) as cluster:
        address = cluster.start(workers=2).address
        with fb.Loader(train(bucket.url), service=address) as loader:
            assert (len(loader), fetched(proxy) < 1.1 * size) == (6, True)
            batches = list(loader)
        with pytest.raises(fb.AccessError, match="--allow"):
            len(fb.Loader(train(f"{bucket.url}-other"), service=address))
    assert batches[0]["image"].shape == (16, 224, 224, 3)
    assert data.digests(batches) == data.digests(fb.Loader(train(bucket.folder)))


def test_load_file_reads_the_objects_that_a_table_names(bucket, cluster):
    for number in range(40):
        (bucket.folder / f"a b+{number}.txt").write_text(str(number))
    names = [f"a b+{number}.txt" for number in range(40)]
    (bucket.folder / "table.csv").write_text("\n".join(["key", *names, "gone.txt"]))
    bucket.upload()
    cluster.allow = bucket.url
    cluster.start(2)
    listed = fb.read_csv(f"{bucket.url}/table.csv")
    pipeline = listed.load_file("key", root=bucket.url).skip_errors().batch(16)
    for service in ("", cluster.address):
        with fb.Loader(pipeline, service=service) as loader:
            assert [int(text) for batch in loader for text in batch["key"]] == list(range(40))
            assert [error.record for error in loader.errors] == [40]


def test_a_worker_with_a_wrong_key_harms_no_trainer(minio, proxy, cluster, tmp_path):
    bucket = Bucket(minio, data.write_numbered(tmp_path, [200] * 8))
    bucket.upload()
    cluster.allow = bucket.url
    cluster.start_dispatcher()
    cluster.start_worker(env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    good = cluster.start_worker()
    records = fb.read_tfrecord(f"{bucket.url}/*.tfrecord").parse_example({"id": data.INT})
    pipeline = records.filter("id >= 0").shuffle(100).batch(10)
    ranks = [fb.Loader(pipeline, service=cluster.address, rank=own, world_size=2) for own in (0, 1)]
    assert sorted(id for rank in ranks for id in data.ids(rank)) == list(range(1600))
    (reason,) = eventually(
        lambda: [*filter(None, (w["set_aside"] for w in cluster.status()["workers"]))]
    )
    assert "SignatureDoesNotMatch" in reason
    good.end()
    with pytest.raises(fb.AccessError, match="SignatureDoesNotMatch"):
        [list(ranks[0]) for _ in range(3)]
