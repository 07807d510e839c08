"""Trainers that see other files than each other, or than the service."""

import json
import os
import subprocess
import sys

import pytest

import forebay as fb
from support import data
from support.cluster import COMMAND, eventually, free_port

TRAINER = """
import sys, forebay as fb
loader = fb.Loader(fb.read_jsonl(sys.argv[1]).batch(1), service=sys.argv[2], local_threads=2)
print(sum(int(batch["id"][0]) for _ in range(3) for batch in loader))
"""


def test_a_trainer_that_cannot_reach_the_data_says_so_once(tmp_path, cluster):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.jsonl").write_text("".join(f'{{"id": {id}}}\n' for id in range(500)))
    hidden = ["unshare", "--mount", "bash", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder]
    command = [*hidden, sys.executable, "-c", TRAINER, folder / "a.jsonl", cluster.start().address]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert int(done.stdout) == 3 * sum(range(500))
    assert done.stderr.count("local_threads cannot make batches") == 1


def test_a_worker_that_lacks_the_mount_is_set_aside(tmp_path, cluster):
    folder = data.write_numbered(tmp_path / "data", [200] * 8)
    hidden = ["unshare", "--mount", "bash", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder]
    cluster.start().start_worker(command=[*hidden, *COMMAND])
    with fb.Loader(data.numbered(folder).batch(10), service=cluster.address, timeout=30) as loader:
        assert data.ids(loader) == list(range(1600))
        eventually(lambda: "is faulty" in cluster.status()["jobs"][0]["verdict"])


RANK = """
import json, pathlib, sys, forebay as fb
framework, rank, address, step = sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4]
if framework == "torch":
    import torch.distributed as group
    group.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2)
    barrier = lambda name: group.barrier()
else:
    import jax
    from jax._src.distributed import global_state
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, rank, **options)
    barrier = lambda name: global_state.client.wait_at_barrier(name, 60_000)

def in_turn(action, name):
    # Rank 1 acts after rank 0, and after a change to the files.
    result = None
    for turn in range(2):
        if turn == rank:
            path = pathlib.Path(f"data/{name}{turn}.jsonl")
            path.write_text('{"id": %d}\\n' % len(list(path.parent.iterdir())))
            if step == "remove" and turn:
                pathlib.Path("data/0.jsonl").unlink()
            try:
                result = action()
            except fb.DataError as error:
                result = str(error)
        barrier(f"{name}{turn}")
    return result

loader = fb.Loader(fb.read_jsonl("data").batch(10))
results = [in_turn(lambda: len(loader), "first")]
if step == "add":
    results = [[int(id) for batch in loader for id in batch["id"]]]
    if rank == 0:
        len(fb.Loader(fb.read_jsonl("data").batch(10)))  # no refresh may be paired with this
    in_turn(loader.refresh, "later")
    results.append([int(id) for batch in loader for id in batch["id"]])
barrier("end")
pathlib.Path(f"{rank}.json").write_text(json.dumps(results))
"""


def run_ranks(folder, framework, step):
    (folder / "data").mkdir()
    for id in range(2):
        (folder / f"data/{id}.jsonl").write_text(json.dumps({"id": id}) + "\n")
    address = f"127.0.0.1:{free_port()}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, framework, str(rank), address, step],
            cwd=folder,
            env=environment,
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_embedded_ranks_read_the_files_that_the_first_found(tmp_path, framework):
    first, second = run_ranks(tmp_path, framework, "add")
    assert sorted(first[0] + second[0]) == [0, 1, 2]
    assert sorted(first[1] + second[1]) == [0, 1, 2, 3, 4]


def test_a_rank_that_cannot_find_them_is_named(tmp_path):
    _, [error] = run_ranks(tmp_path, "torch", "remove")
    assert "rank 1 sees other files than rank 0" in error
