import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

import forebay as fb
from support.clouds import Mock, bucket
from support.cluster import Cluster
from support.hub import Hub
from support.web import Store


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Keeps the user's settings, caches and cloud credentials out of the tests."""
    prefixes = ("FOREBAY_", "OTEL_", "AWS_", "GOOGLE_", "AZURE_", "RANK", "WORLD_SIZE")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            is_proxy = name.lower().endswith("_proxy")
            if (name.startswith(prefixes) and name != "FOREBAY_TEST_DATA") or is_proxy:
                patch.delenv(name)
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks PyPI for news
        patch.setenv("FOREBAY_CACHE", str(tmp_path_factory.mktemp("cache")))
        # The other HF_ variables stay, since tests/full downloads public models with them.
        patch.delenv("HF_TOKEN", raising=False)
        patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        patch.setenv("HF_TOKEN_PATH", str(tmp_path_factory.mktemp("hub") / "token"))
        yield


@pytest.fixture
def cluster(tmp_path_factory):
    """A cluster with nothing started yet, for a test to start and break as it likes."""
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """The address of a dispatcher with two workers, shared by tests that leave it running."""
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        yield cluster.start(workers=2).address


@pytest.fixture(params=["embedded", "remote"])
def make_loader(request):
    """`fb.Loader`, once embedded and once on the shared service."""
    address = request.getfixturevalue("service") if request.param == "remote" else None
    return partial(fb.Loader, service=address, timeout=60)


@pytest.fixture
def store():
    with Store() as store:
        yield store


@pytest.fixture
def hub(monkeypatch):
    """A mock of the Hugging Face Hub, which loaders and servers that start from now on use."""
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", raising=False)
        yield hub


@pytest.fixture
def in_background(store):
    """Runs a function on a thread. The store's gates open at the end, so that it finishes."""
    with ThreadPoolExecutor() as pool:
        yield pool.submit
        store.opened.set()


@pytest.fixture
def serve():
    """Starts a `Mock`, which ends with the test."""
    with ExitStack() as mocks:
        yield lambda *arguments: mocks.enter_context(Mock(*arguments))


@pytest.fixture
def setenv(monkeypatch, tmp_path):
    """Sets variables. The home folder is `tmp_path`, so that no login of the user's is found."""

    def setenv(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    for name in ("CLOUDSDK_CONFIG", "IDENTITY_ENDPOINT", "STORAGE_EMULATOR_HOST"):
        monkeypatch.delenv(name, raising=False)
    setenv(HOME=tmp_path)
    return setenv


@pytest.fixture
def seeded_torch():
    """PyTorch on one thread. More spin, which on a busy machine is many times slower."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield torch
    torch.set_num_threads(threads)


@pytest.fixture
def serve_bucket(serve, setenv):
    """Starts a mock of a bucket with these files, which stands in for S3, GCS and Azure."""

    def serve_bucket(files):
        server = serve(lambda request: bucket(files, request))
        setenv(AWS_ENDPOINT_URL=server.url, GOOGLE_BASE_URL=server.url)
        setenv(AZURE_STORAGE_ENDPOINT=server.url, AZURE_STORAGE_ACCOUNT_NAME="account")
        return server

    return serve_bucket
