"""`output="jax"`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import forebay as fb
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
