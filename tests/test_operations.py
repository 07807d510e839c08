"""What an autoscaler and a probe see when things go wrong around a dispatcher."""

import contextlib
import socket

import pytest

from support.cluster import eventually
from support.data import numbered, write_numbered
from support.operations import HTTP, get, http_address, scrape, training


def test_workers_tell_a_new_dispatcher_how_many_were_desired(cluster, tmp_path):
    def desired():
        return scrape(cluster.dispatcher)["forebay_desired_workers"]

    cluster.start_dispatcher(*HTTP)
    cluster.start_worker(fault="sleep=10000")
    pipeline = numbered(write_numbered(tmp_path, [200])).repeat().batch(10)
    with training(pipeline, cluster.address, step_seconds=0.01):
        eventually(lambda: desired() > 1)
        # The second heartbeat from now follows an answer that held the number.
        for _ in range(2):
            made = cluster.records_made()
            eventually(lambda made=made: cluster.records_made() != made)
    cluster.dispatcher.end()
    # With no trainer left, only the worker can know.
    cluster.start_dispatcher(*HTTP)
    eventually(lambda: desired() > 1)


def test_idle_connections_do_not_hold_up_a_probe(cluster):
    address = http_address(cluster.start_dispatcher(*HTTP))
    host, port = address.split(":")
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection((host, port))) for _ in range(520)]
        assert get(address, "/healthz")[0] == 200
        # The oldest made room, and the probe did not wait for the others to time out.
        assert idle[0].recv(1) == b""
        with pytest.raises(BlockingIOError):
            idle[400].recv(1, socket.MSG_DONTWAIT)
