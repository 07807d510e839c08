"""Every promise, on seeded random pipelines of views, concats and mixtures, against a model."""

import json
import random
from itertools import islice

import pytest

import forebay as fb
from support import data, functions
from support.cluster import Cluster
from support.composed import Builder, first_ids, write_sources

EPOCHS = 3


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster.start(2, *functions.FLAGS, env=functions.ENV).address


def random_pipeline(seed, sources):
    """Not yet batched. Some have buckets, and some random draws."""
    builder = Builder(seed, sources)
    pipeline, _ = builder.pipeline()
    if not builder.window and builder.chance(0.3):
        pipeline = pipeline.bucket("size", builder.rng.choice([4, 10]))
    return pipeline.map(functions.draw_globally) if builder.chance(0.15) else pipeline


def ranks(pipeline, size, world_size, **options):
    layouts = ({"rank": rank, "world_size": world_size} for rank in range(world_size))
    return [fb.Loader(pipeline.batch(size), timeout=60, **own, **options) for own in layouts]


def steps(loaders, count=None):
    """Each step's batches. All ranks have to take equally many steps."""
    return list(zip(*[list(islice(loader, count)) for loader in loaders], strict=True))


def in_order(steps):
    return first_ids(batch for step in steps for batch in step)


@pytest.mark.parametrize("seed", range(90))
def test_ranks_get_what_the_model_has_in_full_and_equal_steps(seed, sources):
    rng, (pipeline, model) = random.Random(seed), Builder(seed, sources).pipeline()
    size, world_size = rng.randint(2, 20), rng.randint(1, 3)
    loaders, stream = ranks(pipeline, size, world_size, seed=seed), []
    assert len(pipeline) == len(model)
    for _ in range(EPOCHS):
        epoch = steps(loaders)
        assert len(epoch) == len(loaders[0]) == -(-len(model) // (size * world_size))
        assert all(len(batch["id"]) == size for step in epoch[:-2] for batch in step)
        assert len(in_order(epoch)) == len(model)
        stream += in_order(epoch)
    model.check(stream)


@pytest.mark.parametrize("seed", range(200, 215))
def test_buckets_only_reorder_an_epoch(seed, sources):
    builder = Builder(seed, sources)
    builder.window = None
    pipeline, _ = builder.pipeline()
    plain, bucketed = (fb.Loader(own.batch(5)) for own in (pipeline, pipeline.bucket("size", 10)))
    for _ in range(EPOCHS):
        assert sorted(data.ids(bucketed)) == sorted(data.ids(plain))


@pytest.mark.parametrize("seed", range(300, 335))
def test_a_small_state_seeks_under_another_layout(seed, sources):
    rng, pipeline = random.Random(seed), random_pipeline(seed, sources)
    unbroken = ranks(pipeline, 7, 1)
    epochs = [in_order(steps(unbroken)) for _ in range(EPOCHS)]
    before = ranks(pipeline, rng.randint(2, 9), rng.randint(1, 3))
    for loader in before:
        loader.set_epoch(1)
    seen = in_order(steps(before, rng.randint(0, len(before[0]))))
    (state,) = {json.dumps(loader.state_dict()) for loader in before}
    assert len(state) < 1000

    after = ranks(pipeline, rng.randint(2, 9), rng.randint(1, 3))
    for loader in after:
        loader.load_state_dict(json.loads(state))
    assert seen + in_order(steps(after)) == epochs[1]
    assert in_order(steps(after)) == epochs[2]


@pytest.mark.parametrize("seed", range(400, 425))
def test_a_service_gives_the_same_bytes_and_states(seed, sources, service, tmp_path):
    rng, pipeline = random.Random(seed), random_pipeline(seed, sources)
    layout = rng.randint(2, 20), rng.randint(1, 3)
    remote = ranks(pipeline, *layout, service=service)
    embedded = ranks(pipeline, *layout, index=tmp_path, threads=rng.randint(1, 3))
    for _ in range(2):
        for one, other in zip(remote, embedded, strict=True):
            assert data.digests(one) == data.digests(other)
            assert one.state_dict() == other.state_dict()


@pytest.mark.parametrize("seed", range(500, 510))
def test_a_pipeline_file_gives_the_same_bytes(seed, sources, tmp_path):
    pipeline = random_pipeline(seed, sources).batch(6)
    pipeline.save(tmp_path / "saved.toml")
    assert data.digests(fb.load(tmp_path / "saved.toml")) == data.digests(pipeline)


def test_faults_change_no_byte(sources, cluster, tmp_path):
    """One fault a pipeline. A new dispatcher has lost every index and measurement."""

    def start_worker():
        return cluster.start_worker(*functions.FLAGS, env=functions.ENV)

    def replace_worker(seed):
        cluster.workers.pop(0).end()
        start_worker()

    def replace_dispatcher(seed):
        cluster.dispatcher.end()
        cluster.start_dispatcher("--index", tmp_path / str(seed))

    def replace_all(seed):
        replace_dispatcher(seed)
        replace_worker(seed)
        replace_worker(seed)

    cluster.start(2, *functions.FLAGS, env=functions.ENV)
    for seed, fault in enumerate([replace_worker, replace_dispatcher, replace_all] * 2, 600):
        pipeline = random_pipeline(seed, sources).batch(3)
        undisturbed, stream = fb.Loader(pipeline), []
        with fb.Loader(pipeline, service=cluster.address, timeout=60, prefetch=1) as loader:
            for epoch in range(EPOCHS):
                for step, batch in enumerate(loader):
                    stream.append(data.digest(batch))
                    if (epoch, step) == (0, len(loader) // 2):
                        fault(seed)
        assert stream == [own for _ in range(EPOCHS) for own in data.digests(undisturbed)], seed
