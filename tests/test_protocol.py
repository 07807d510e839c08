"""The protocol of `docs/reference/protocol.md`, spoken by a client that grpcio generates."""

import gzip
import importlib
import json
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
from support.cluster import ROOT, eventually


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
    """Starts calls to the dispatcher with `read` or `work`, and to a worker with `fetch`."""
    started = []

    def start(*arguments):
        return lambda address: started.append(Call(*arguments, address)) or started[-1]

    yield SimpleNamespace(
        read=start(pb.DispatcherServiceStub, "Read", pb.ReadRequest),
        work=start(pb.DispatcherServiceStub, "Work", pb.WorkRequest),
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


def text_of(pipeline, folder):
    pipeline.save(folder / "pipeline.toml")
    return (folder / "pipeline.toml").read_text()


def test_a_locate_may_span_many_epochs_of_a_job_that_is_read_in_windows(tmp_path, service, calls):
    folder = data.write_numbered(tmp_path / "data", [50] * 4)
    for path in list(folder.iterdir()):
        path.write_bytes(gzip.compress(path.read_bytes()))
    read, pipeline = calls.read(service), data.numbered(folder).shuffle(50).batch(4)
    read.send(open={"protocol_version": 1, "pipeline": text_of(pipeline, tmp_path)})
    assert read.receive().opened.records == 200
    read.send(locate={"batches": [span(20) | {"epoch": epoch} for epoch in range(4096)]})
    splits = [lease.split for lease in read.receive().leases.leases]
    assert [split.epoch for split in splits] == list(range(4096))
    # Each compressed shard is a window, and no split crosses one.
    assert all(50 <= split.start <= 80 < split.end <= 100 for split in splits)


def test_ranks_that_spell_a_pipeline_differently_must_see_the_same_data(tmp_path, service, calls):
    folder = data.write_numbered(tmp_path, [10])

    def open_as(rank, batch_arguments):
        text = (
            f"source = {{ kind = 'read_tfrecord', paths = '{folder}' }}\n"
            f"stage = [{{ kind = 'batch', {batch_arguments} }}]"
        )
        read = calls.read(service)
        read.send(open={"protocol_version": 1, "pipeline": text, "rank": rank, "world_size": 3})
        return read.receive().opened.job_id

    assert open_as(0, "size = 2") == open_as(1, "drop_remainder = false, size = 2")
    data.write_tfrecord(folder / "new.tfrecord", [data.example(id=10, blob=bytes(8))])
    with pytest.raises(grpc.RpcError, match=r"rank 2 sees other data.*new\.tfrecord is new"):
        open_as(2, "size = 2, drop_remainder = false")


@pytest.fixture
def register(cluster, calls, tmp_path):
    """Registers a fake worker, once a real one has indexed `tmp_path / "data"` and gone."""
    folder = data.write_numbered(tmp_path / "data", [5] * 9)
    read = calls.read(cluster.start().address)
    text = text_of(fb.read_tfrecord(folder), tmp_path)
    read.send(open={"protocol_version": 1, "pipeline": text})
    kernel_version = read.receive().opened.kernel_version
    cluster.workers[0].end()

    def register(**fields):
        work = calls.work(cluster.address)
        work.send(register={"protocol_version": 1, "kernel_version": kernel_version, **fields})
        assert work.receive().HasField("ack")
        return work

    return register


def test_features_are_inferred_by_a_worker_from_four_shards(register, cluster, calls, tmp_path):
    read, pipeline = calls.read(cluster.address), fb.read_tfrecord(tmp_path / "data")
    read.send(open={"protocol_version": 1, "pipeline": text_of(pipeline.parse_example(), tmp_path)})
    work = register(task_kinds=["TASK_KIND_INFER_FEATURES"])

    def answer_to(**request):
        work.send(**request)
        return work.receive()

    task = eventually(lambda: (t := answer_to(heartbeat={}).task).id and t)
    assert 1 <= len(json.loads(task.infer_features.job)["manifest"]["shards"]) <= 4

    # Chunks are answered too, so a worker whose heartbeats are stuck behind them is kept.
    while not work.responses.empty():
        work.receive()
    for _ in range(2):
        eventually(lambda: work.send(scan_result={"id": task.id}) or not work.responses.empty())
        assert work.receive().HasField("ack")

    features = b"made_up = { dtype = 'int64' }"
    work.send(scan_result={"id": task.id, "chunk": features, "last": True})
    assert "made_up" in read.receive().opened.pipeline


def test_a_reader_is_told_when_no_worker_can_infer_features(register, cluster, calls, tmp_path):
    work = register()  # as in release 0.1.0, with no kinds of task
    read, pipeline = calls.read(cluster.address), fb.read_tfrecord(tmp_path / "data")
    read.send(open={"protocol_version": 1, "pipeline": text_of(pipeline.parse_example(), tmp_path)})

    def beat_and_listen():
        work.send(heartbeat={})
        assert work.receive().HasField("ack")
        return isinstance(response := read.responses.get(timeout=30), grpc.RpcError) and response

    assert "none of the 1 workers can infer features" in eventually(beat_and_listen).details()
