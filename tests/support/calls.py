"""Raw gRPC calls, as a client in another language makes them."""

import contextlib
import queue

import grpc
import pytest

DISPATCHER, FETCH = "/forebay.v1.DispatcherService/", "/forebay.v1.WorkerService/Fetch"


@contextlib.contextmanager
def call(address, method, *requests, token=None, closes=False):
    """A call that sends `requests`, as bytes or messages, and stays open unless it `closes`."""
    pending = queue.SimpleQueue()
    for request in requests:
        pending.put(request if isinstance(request, bytes) else request.SerializeToString())
    if closes:
        pending.put(None)
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(address) as channel:
        try:
            yield channel.stream_stream(method)(iter(pending.get, None), 30, metadata)
        finally:
            pending.put(None)


def refusal(address, method, *requests, **options):
    with call(address, method, *requests, **options) as responses:
        with pytest.raises(grpc.RpcError) as caught:
            list(responses)
        return caught.value.code().name, caught.value.details()
