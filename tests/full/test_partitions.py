"""A worker on another host is cut off mid-epoch, and the stream stays the same."""

import pytest

import forebay as fb
from support import data
from support.cluster import eventually
from support.namespaces import two_hosts

CUTS = {
    "both ways": lambda near, far: (near.drop(), far.drop()),
    "towards the worker": lambda near, far: far.drop(),
    "from the worker": lambda near, far: near.drop(),
    "from the trainer alone": lambda near, far: far.drop("tcp dport 6000"),
    "from the dispatcher alone": lambda near, far: far.drop("tcp sport 5050"),
}


@pytest.mark.parametrize("cut", CUTS)
def test_the_stream_survives_a_partition_and_its_healing(cut, tmp_path, cluster):
    pipeline = data.numbered(data.write_numbered(tmp_path, [800] * 3, 4096)).shuffle(200).batch(20)
    expected = data.digests(fb.Loader(pipeline))
    with two_hosts() as (near, far), near.entered():
        cluster.address = f"{near.address}:5050"
        cluster.start_dispatcher("--insecure")
        local = cluster.start_worker()
        with far.entered():
            cluster.start_worker("--insecure", "--listen", f"{far.address}:6000")
        with fb.Loader(pipeline, service=cluster.address, timeout=30, prefetch=2) as loader:
            stream = []
            for batch in loader:
                stream.append(data.digest(batch))
                if len(stream) == 30:
                    CUTS[cut](near, far)
                elif len(stream) == 90:
                    if cut != "from the trainer alone":
                        eventually(lambda: len(cluster.status()["workers"]) == 1)
                    near.heal()
                    far.heal()
                    local.end()  # so the rest has to come from the worker that was cut off
        assert stream == expected
