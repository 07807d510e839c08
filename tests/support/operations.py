"""Certificates, scrapes, a simulated trainer and generated messages."""

import contextlib
import importlib.util
import re
import subprocess
import threading
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

import forebay as fb
from support.cluster import ROOT, eventually

HTTP = ("--http", "127.0.0.1:0")


def certificate(folder, name, authority=None, names="IP:127.0.0.1"):
    """Makes an authority, or with one a certificate for `names`. Returns it and its key."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-days", "2", "-subj", f"/CN={name}", "-out", cert, "-keyout", key]
    if authority:
        command += ["-CA", authority[0], "-CAkey", authority[1]]
        command += ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def http_address(server):
    return eventually(lambda: re.search(r"checks are at http://([\d.:]+)", server.log()))[1]


def get(address, path):
    """The status and text of an HTTP answer."""
    try:
        with urllib.request.urlopen(f"http://{address}{path}", timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def scrape(server):
    """Each series of a server that was started with `HTTP`, by its name and labels."""
    lines = get(http_address(server), "/metrics")[1].splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {series: float(value) for series, value in pairs}


def documented_metrics():
    text = (ROOT / "docs/reference/monitoring.md").read_text()
    return re.findall(r"^\| `(forebay_\w+)` \|", text, re.MULTILINE)


@contextlib.contextmanager
def training(pipeline, address, step_seconds, **options):
    """Takes a batch every `step_seconds`, in the background."""
    stop, failures = threading.Event(), []

    def train():
        try:
            for _ in loader:
                if stop.is_set():
                    return
                time.sleep(step_seconds)
        except fb.ForebayError as error:
            failures.append(error)

    with fb.Loader(pipeline, service=address, timeout=60, **options) as loader:
        thread = threading.Thread(target=train)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
    assert not failures


def messages(folder):
    """The message classes of `proto/`, compiled by Google's protoc."""
    files = ["forebay/v1/dispatcher.proto", "forebay/v1/worker.proto"]
    flags = [f"-I{ROOT / 'proto'}", "--include_imports", f"-o{folder / 'api.binpb'}"]
    assert protoc.main(["protoc", *flags, *files]) == 0
    found = descriptor_pb2.FileDescriptorSet.FromString((folder / "api.binpb").read_bytes())
    classes = message_factory.GetMessages(found.file, descriptor_pool.DescriptorPool())
    return SimpleNamespace(**{name.rsplit(".")[-1]: cls for name, cls in classes.items()})


def rotel_agent():
    return f"{importlib.util.find_spec('rotel').submodule_search_locations[0]}/rotel-agent"
