"""The protocol as `docs/protocol.md` gives it, spoken by a client that grpcio generates."""

import importlib
import queue
import sys
import threading
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_tools import protoc

import forebay as fb
from support import data
from support.cluster import ROOT


@pytest.fixture(scope="module")
def pb(tmp_path_factory):
    """The generated modules, under a package name that does not hide the real `forebay`."""
    sources, out = tmp_path_factory.mktemp("proto"), tmp_path_factory.mktemp("generated")
    (sources / "wire").mkdir()
    for file in (ROOT / "proto/forebay/v1").iterdir():
        text = file.read_text().replace('import "forebay/v1/', 'import "wire/')
        (sources / "wire" / file.name).write_text(text)
    flags = [f"-I{sources}", f"--python_out={out}", f"--grpc_python_out={out}"]
    assert protoc.main(["protoc", *flags, *map(str, (sources / "wire").iterdir())]) == 0
    sys.path.append(str(out))
    names = [f"{file}_pb2{kind}" for file in ("dispatcher", "worker") for kind in ("", "_grpc")]
    modules = [importlib.import_module(f"wire.{name}") for name in ["common_pb2", *names]]
    return SimpleNamespace(**{k: v for module in modules for k, v in vars(module).items()})


class Call:
    """A bidirectional call whose responses can be waited for with a timeout."""

    def __init__(self, stub, method, request, address):
        self.channel, self.request = grpc.insecure_channel(address), request
        self.requests, self.responses = queue.Queue(), queue.Queue()
        call = getattr(stub(self.channel), method)(iter(self.requests.get, None))
        threading.Thread(target=self._listen, args=[call], daemon=True).start()

    def _listen(self, call):
        try:
            for response in call:
                self.responses.put(response)
        except grpc.RpcError as error:
            self.responses.put(error)

    def send(self, **fields):
        self.requests.put(self.request(**fields))

    def receive(self, timeout=30):
        response = self.responses.get(timeout=timeout)
        if isinstance(response, grpc.RpcError):
            raise response
        return self.receive(timeout) if response.WhichOneof("kind") == "progress" else response

    def receive_batch(self):
        header, body, arrays = self.receive().batch, b"", {}
        while len(body) < sum(column.values_size for column in header.columns):
            body += self.receive().chunk
        for column in header.columns:
            values, body = body[: column.values_size], body[column.values_size :]
            arrays[column.name] = np.frombuffer(values, column.dtype).reshape(column.shape)
        return header.id, arrays

    def is_silent(self):
        with pytest.raises(queue.Empty):
            self.receive(timeout=1.5)
        return True

    def close(self):
        self.requests.put(None)
        self.channel.close()


@pytest.fixture
def calls(pb):
    """Starts calls to the dispatcher with `read`, and to a worker with `fetch`."""
    started = []

    def start(*arguments):
        return lambda address: started.append(Call(*arguments, address)) or started[-1]

    yield SimpleNamespace(
        read=start(pb.DispatcherServiceStub, "Read", pb.ReadRequest),
        fetch=start(pb.WorkerServiceStub, "Fetch", pb.FetchRequest),
    )
    for call in started:
        call.close()


@pytest.fixture
def job(tmp_path, service, calls):
    """An open job whose batches take several chunks, and a call to its first split's worker."""
    records = data.numbered(data.write_numbered(tmp_path, [40], 200_000)).shuffle()
    pipeline = records.cast("blob", "float32", scale=0.5).batch(4)
    pipeline.save(tmp_path / "pipeline.toml")
    read, text = calls.read(service), (tmp_path / "pipeline.toml").read_text()
    read.send(open={"protocol_version": 1, "pipeline": text, "seed": 9})
    opened = read.receive().opened
    assert opened.records == 40
    read.send(locate={"batches": [span(0)]})
    address = read.receive().leases.leases[0].address
    fetch = calls.fetch(address)
    fetch.send(hello={"protocol_version": 1, "job_id": opened.job_id})
    assert fetch.receive().HasField("ready")
    expected = data.digests(fb.Loader(pipeline, seed=9))
    return SimpleNamespace(fetch=fetch, expected=expected, address=address, text=text)


def span(step):
    return {"epoch": 0, "start": 4 * step, "end": 4 * step + 4}


def wants(steps, credit):
    return {"wants": [{"id": step, "span": span(step), "credit": credit} for step in steps]}


def test_a_worker_sends_exactly_what_has_credit(job):
    job.fetch.send(wants=wants(range(10), credit=False))
    assert job.fetch.is_silent()
    job.fetch.send(wants=wants([0, 1, 7], credit=True))
    received = dict(job.fetch.receive_batch() for _ in range(3))
    assert {i: data.digest(b) for i, b in received.items()} == {
        i: job.expected[i] for i in (0, 1, 7)
    }
    assert job.fetch.is_silent()
    job.fetch.send(revoke={"ids": [2]})
    job.fetch.send(ping={})
    assert job.fetch.receive().HasField("pong")
    job.fetch.send(wants=wants([3], credit=True))
    assert job.fetch.receive_batch()[0] == 3


@pytest.mark.parametrize(
    "bad", [{"start": 0, "end": 5}, {"start": 9, "end": 2}, {"end": 2**64 - 1}]
)
def test_a_span_that_is_no_batch_is_refused(bad, job):
    job.fetch.send(wants={"wants": [{"id": 0, "span": bad, "credit": True}]})
    with pytest.raises(grpc.RpcError) as caught:
        job.fetch.receive()
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_another_protocol_version_and_an_unknown_job_are_refused_by_name(job, service, calls):
    read, newer, unknown = calls.read(service), calls.fetch(job.address), calls.fetch(job.address)
    read.send(open={"protocol_version": 2, "pipeline": job.text})
    newer.send(hello={"protocol_version": 2})
    unknown.send(hello={"protocol_version": 1, "job_id": "made up"})
    for call, words in [(read, "version 2"), (newer, "version 2"), (unknown, "no such job")]:
        with pytest.raises(grpc.RpcError, match=words):
            call.receive()
