"""Embedded loaders on one host divide its CPUs and memory."""

import logging
import os
import re

import numpy as np
import pytest

import forebay as fb
from support import data

ROWS = fb.from_arrays({"id": np.arange(8)}).batch(2)
MANY = 256


@pytest.fixture
def resources(monkeypatch, caplog):
    """The threads of a loader under some variables, and the line in which it tells its share."""
    for name in list(os.environ):
        if name.startswith(("LOCAL_", "SLURM_", "OMPI_", "MPI_", "MV2_", "TORCHELASTIC_")):
            monkeypatch.delenv(name)

    def read(variables, **options):
        caplog.clear()
        with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "forebay"):
            for name, value in variables.items():
                patch.setenv(name, str(value))
            with fb.Loader(ROWS, **options) as loader:
                assert len(list(loader)) == 4
        return loader.stats()["threads"], "".join(caplog.messages)

    return read


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_WORLD_SIZE": MANY},
        {"SLURM_STEP_TASKS_PER_NODE": f"1(x2),{MANY}", "SLURM_NODEID": 2, "SLURM_CPUS_ON_NODE": 2},
        {"OMPI_COMM_WORLD_LOCAL_SIZE": MANY},
    ],
    ids=["torchrun", "srun", "mpirun"],
)
def test_the_ranks_together_take_no_more_than_the_host_has(variables, resources):
    threads, line = resources(variables)
    assert threads <= max(1, os.cpu_count() // MANY)
    number, unit = re.search(rf"one of {MANY} ranks .* memory=([\d.]+) (\w)iB", line).groups()
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert MANY * float(number) * 1024 ** ("KMG".index(unit) + 1) < 0.65 * ram


def test_a_batch_scripts_own_process_and_a_bound_task_keep_their_cpus(resources):
    alone, _ = resources({})
    script = {"SLURM_TASKS_PER_NODE": 8, "SLURM_NODEID": 0, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    assert resources(script) == (alone, "")
    bound = script | {"SLURM_STEP_TASKS_PER_NODE": 8, "SLURM_CPUS_ON_NODE": 8 * alone}
    assert resources(bound)[0] == alone


def test_threads_and_memory_that_are_given_are_not_divided(resources):
    threads, line = resources({"LOCAL_WORLD_SIZE": MANY}, threads=3, memory="700MiB")
    assert threads == 3
    assert "threads=3 and memory=700 MiB" in line


def test_a_window_that_one_rank_has_room_for_is_not_refused_on_many(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000000")
    folder = data.write_numbered(tmp_path, [2000], 4000)
    pipeline = data.numbered(folder).shuffle(2000).batch(100)
    roomy = fb.Loader(pipeline, memory="1GiB")
    assert data.digests(fb.Loader(pipeline)) == data.digests(roomy)
