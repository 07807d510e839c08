"""With `local_threads`, the trainer makes batches beside the service."""

from itertools import islice

import pytest

import forebay as fb
from support import data, datasets, functions
from support.cluster import eventually


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = data.write_numbered(tmp_path_factory.mktemp("records"), [1000] * 4)
    return data.numbered(folder).shuffle(200)


def made_locally(cluster):
    return sum(own["local_records"] for job in cluster.status()["jobs"] for own in job["readers"])


@pytest.mark.parametrize("kind", ["images", "filtered", "data set"])
def test_both_make_batches_and_the_bytes_are_the_same(kind, records, tmp_path, cluster):
    if kind == "images":
        images = data.decoded(data.write_images(tmp_path, data.photos(10))).shuffle().repeat(30)
        pipeline = images.random_resized_crop("image", 32).normalize("image", 0.5, 0.2).batch(2)
    elif kind == "filtered":
        pipeline = records.filter("id % 3 = 0").batch(5)
    else:
        pipeline = fb.from_dataset(datasets.Noisy, kwargs={"length": 1500}).shuffle().batch(5)
    cluster.start(1, *datasets.FLAGS, env=functions.ENV)
    options = {"rank": 1, "world_size": 2, "seed": 3}
    embedded = fb.Loader(pipeline, **options)
    with fb.Loader(pipeline, service=cluster.address, local_threads=1, **options) as loader:

        def compare_an_epoch():
            assert data.digests(loader) == data.digests(embedded)
            return made_locally(cluster)

        eventually(compare_an_epoch, "the trainer to report its share")
        eventually(lambda: sum(cluster.records_made()) > 0, "the worker to report its share")


@pytest.mark.parametrize("fault", ["end", "freeze"])
def test_training_goes_on_through_an_outage_of_the_whole_service(records, cluster, fault):
    pipeline = records.repeat().batch(10)
    loader = fb.Loader(pipeline, service=cluster.start(2).address, local_threads=1, timeout=30)
    batches, stream = iter(loader), []
    eventually(lambda: stream.append(data.digest(next(batches))) or made_locally(cluster))
    for server in cluster.servers:
        getattr(server, fault)()
    stream += data.digests(islice(batches, 1000))
    assert stream == data.digests(islice(fb.Loader(pipeline), len(stream)))


def test_a_trainer_that_misses_the_files_skips_no_record(cluster, tmp_path, caplog):
    (tmp_path / "only-there").write_text("a")
    cluster.allow = "/"
    cluster.start(1, cwd=tmp_path)
    # This path leads each process to its own working folder.
    (tmp_path / "paths.csv").write_text("path\n" + "/proc/self/cwd/only-there\n" * 400)
    loaded = fb.read_csv(tmp_path / "paths.csv").load_file("path").skip_errors(400).batch(10)
    with fb.Loader(loaded, service=cluster.address, local_threads=1) as loader:

        def has_given_up():
            assert sum(len(batch["path"]) for batch in loader) == 400
            return "no such file" in caplog.text

        eventually(has_given_up)
