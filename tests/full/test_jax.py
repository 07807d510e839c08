"""`output="jax"`."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import forebay as fb
from support.cluster import free_port
from support.trainers import python

WORDS = fb.Ragged(np.arange(20), np.arange(0, 21, 2))
ROWS = fb.from_arrays({"id": np.arange(10), "x": np.ones((10, 3), np.float32), "words": WORDS})


def test_a_mask_makes_one_compilation_serve_every_step():
    traces = []

    @jax.jit
    def total(batch):
        traces.append(batch["x"].dtype)
        return jnp.sum(batch["id"] + 1, where=batch["valid"])

    pipeline = ROWS.select("id", "x").cast("x", "bfloat16").shuffle().batch(4, mask="valid")
    batches = list(fb.Loader(pipeline, output="jax"))
    assert all(isinstance(array, jax.Array) for batch in batches for array in batch.values())
    assert sum(map(total, batches)) == 55
    assert traces == [jnp.bfloat16]


def test_a_ragged_field_passes_through_jit():
    [batch] = fb.Loader(ROWS.batch(10), output="jax", device=jax.devices()[0])
    doubled = jax.jit(lambda words: fb.Ragged(words.values * 2, words.offsets))(batch["words"])
    assert doubled.to_list() == [[4 * row, 4 * row + 2] for row in range(10)]


def test_an_integer_that_jax_would_wrap_around_is_refused():
    pipeline = fb.from_arrays({"hash": np.array([1, 2**40])}).batch(2)
    with pytest.raises(fb.PipelineError, match=r"'hash' holds 1099511627776.*JAX_ENABLE_X64"):
        list(fb.Loader(pipeline, output="jax"))
    with jax.enable_x64():
        assert next(iter(fb.Loader(pipeline, output="jax")))["hash"].tolist() == [1, 2**40]
    with pytest.raises(fb.PipelineError, match=r"jax\.Device"):
        iter(fb.Loader(pipeline, output="jax", device="cuda"))


SHARDED = """
import jax, numpy as np, forebay as fb
mesh = jax.sharding.Mesh(jax.devices(), "data")
sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
rows = fb.from_arrays({"id": np.arange(5)})
for batch in fb.Loader(rows.batch(4, mask="valid"), output="jax", device=sharding):
    print([shard.data.tolist() for shard in batch["id"].addressable_shards])
try:
    list(fb.Loader(rows.batch(4), output="jax", device=sharding))
except fb.PipelineError as error:
    print(error)
"""


def test_a_sharding_spreads_each_batch_over_devices():
    output = python("-c", SHARDED, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu").stdout
    assert "[[0, 1], [2, 3]]\n[[4, 0], [0, 0]]\n" in output
    assert "field 'id' of shape (1,) does not fit the sharding" in output


# Each process has two devices. `results` has the rank, the world size, and the first batch's global
# shape and local values.
PROCESS = """
import json, pathlib, sys, jax, numpy as np, forebay as fb
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from jax._src.distributed import global_state
process, address, service = int(sys.argv[1]), sys.argv[2], sys.argv[3]
jax.config.update("jax_num_cpu_devices", 2)
# Gloo would listen on the host's own address, and nothing here needs collectives.
jax.config.update("jax_cpu_collectives_implementation", None)
options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, process, **options)
devices = np.array(jax.devices())
mesh = Mesh(devices.reshape(2, 2), ("hosts", "own"))
grid = fb.from_arrays({"x": np.arange(16).reshape(8, 2)}).batch(2)

def first(spec, mesh=mesh, **options):
    try:
        with fb.Loader(grid, output="jax", device=NamedSharding(mesh, spec), **options) as loader:
            array = next(iter(loader))["x"]
            values = {int(x) for shard in array.addressable_shards for x in np.ravel(shard.data)}
            return [loader.rank, loader.world_size, array.shape, sorted(values)]
    except fb.PipelineError as error:
        return str(error)

def stack(records):
    return {"x": np.stack([record["x"] for record in records], axis=1)}

def epochs(**options):
    pipeline = fb.read_jsonl("data").shuffle().batch(2)
    with fb.Loader(pipeline, output="jax", device=NamedSharding(mesh, P()), **options) as loader:
        return [batch["id"].addressable_data(0).tolist() for _ in range(2) for batch in loader]

results = {
    "replicas": first(P()),
    "model axis": first(P("own")),
    "data axis": first(P("hosts")),
    "reversed": first(P("hosts"), Mesh(devices[::-1].reshape(2, 2), mesh.axis_names)),
    "columns": first(P("own", "hosts")),
    "collated": first(P(None, "hosts"), collate_fn=stack),
    "local": first(P("own"), Mesh(jax.local_devices(), "own")),
    "given": first(P(), rank=1, world_size=4),
    "unordered": first(P(), deterministic=False),
    "service": epochs(service=service, run="replicas", timeout=60),
}
# The second process finds a file that the first did not.
for turn in range(2):
    global_state.client.wait_at_barrier(f"turn{turn}", 60_000)
    if turn == process:
        pathlib.Path(f"data/late{turn}.jsonl").write_text('{"id": 99}\\n' * 2)
        results["embedded"] = epochs()
pathlib.Path(f"{process}.json").write_text(json.dumps(results))
"""


def test_processes_that_are_replicas_get_the_same_batches(tmp_path, service):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text("".join(f'{{"id": {id}}}\n' for id in range(40)))
    arguments = [f"127.0.0.1:{free_port()}", service]
    processes = [
        subprocess.Popen([sys.executable, "-c", PROCESS, str(number), *arguments], cwd=tmp_path)
        for number in range(2)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    results = [json.loads((tmp_path / f"{number}.json").read_text()) for number in range(2)]
    both = {case: [own[case] for own in results] for case in results[0]}

    low, high = [0, 1, 2, 3], [4, 5, 6, 7]
    assert both["replicas"] == both["model axis"] == [[0, 1, [2, 2], low]] * 2
    assert (
        both["data axis"] == both["reversed"][::-1] == [[0, 2, [4, 2], low], [1, 2, [4, 2], high]]
    )
    assert both["columns"] == [[0, 1, [2, 2], [0, 2]], [0, 1, [2, 2], [1, 3]]]
    assert both["collated"] == [[0, 2, [2, 4], low], [1, 2, [2, 4], high]]
    assert both["local"] == [[0, 2, [2, 2], low], [1, 2, [2, 2], high]]
    assert both["given"] == [[1, 4, [2, 2], high]] * 2
    assert all("leave out deterministic=False" in error for error in both["unordered"])
    for case, batches in {"service": 40, "embedded": 42}.items():
        first, second = both[case]
        assert first == second
        assert len(first) == batches
