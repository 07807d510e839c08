"""Two hosts on one machine: network namespaces joined by a link, with no route anywhere else."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

CLONE_NEWNET = 0x40000000


def sh(command, **options):
    subprocess.run(command.split(), check=True, text=True, **options)


class Host:
    def __init__(self, name, address):
        self.name, self.address = f"forebay-{os.getpid()}-{name}", address

    @contextmanager
    def entered(self):
        """This thread, and the threads and processes that it starts, run on the host."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as there:
            assert libc.setns(there.fileno(), CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
            try:
                yield
            finally:
                assert libc.setns(home.fileno(), CLONE_NEWNET) == 0

    def drop(self, match="iifname link0"):
        """Silently drop the arriving packets that match, until `heal`."""
        chain = f"chain input {{ type filter hook input priority 0; {match} drop; }}"
        sh(f"ip netns exec {self.name} nft -f -", input=f"table inet cut {{\n{chain}\n}}\n")

    def heal(self):
        sh(f"ip netns exec {self.name} nft flush ruleset")


@contextmanager
def two_hosts():
    near, far = hosts = Host("near", "10.77.0.1"), Host("far", "10.77.0.2")
    try:
        for host in hosts:
            sh(f"ip netns add {host.name}")
        sh(f"ip -n {near.name} link add link0 type veth peer name link0 netns {far.name}")
        for host in hosts:
            sh(f"ip -n {host.name} address add {host.address}/24 dev link0")
            sh(f"ip -n {host.name} link set link0 up")
            sh(f"ip -n {host.name} link set lo up")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host.name], check=False)
