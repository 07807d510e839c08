"""Servers that listen on every address, in a network namespace of their own."""

import json
import os
import socket
import subprocess

import pytest

from support.cluster import COMMAND, eventually

OWN = "192.0.2.7"


@pytest.fixture
def command():
    """The `forebay` command, on a machine whose one outward address is `OWN`."""
    name = f"forebay-addresses-{os.getpid()}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for step in ("link set lo up", f"address add {OWN}/32 dev lo"):
            subprocess.run(["ip", "-n", name, *step.split()], check=True)
        yield ["ip", "netns", "exec", name, *COMMAND]
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def worker_hosts(command):
    arguments = ["status", "--json", "--service", f"{OWN}:5050"]
    status = subprocess.run([*command, *arguments], capture_output=True, check=True).stdout
    return [worker["address"].rsplit(":", 1)[0] for worker in json.loads(status)["workers"]]


def test_a_worker_finds_its_address_on_the_route(cluster, command, monkeypatch):
    monkeypatch.setenv("FOREBAY_TOKEN", "secret")
    cluster.spawn("dispatcher", "--listen", "0.0.0.0:5050", command=command)
    cluster.address = f"{OWN}:5050"
    cluster.start_worker("--listen", "0.0.0.0:0", command=command)
    assert worker_hosts(command) == [OWN]


def test_serve_gives_out_the_machines_name(cluster, command):
    server = cluster.spawn("serve", "--listen", "0.0.0.0:5050", "--insecure", command=command)
    eventually(lambda: "registered" in server.log())
    assert worker_hosts(command) == [socket.gethostname()]
