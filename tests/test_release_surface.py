"""Every public name of an earlier release is still there, and means the same. Others may be added.

`rust/release.rs` does this for the Rust API.
"""

import contextlib
import json

import pytest

import forebay as fb
from support import surface
from support.cluster import ROOT, eventually
from support.data import numbered, write_numbered
from support.operations import HTTP, training


@pytest.fixture(
    params=sorted(ROOT.glob("tests/fixtures/release-*")), ids=lambda folder: folder.name
)
def released(request):
    return json.loads((request.param / "surface.json").read_text())


def lost(facts, present):
    return [fact for fact in facts if fact not in present]


def test_python_names_signatures_and_stats(released):
    assert lost(released["python"], surface.python()) == []


def test_no_call_needs_more_arguments(released):
    present = surface.required_arguments()
    for name, required in released["required_arguments"].items():
        assert set(present[name]) <= set(required), name


def test_a_data_error_has_its_file_and_record():
    error = fb.DataError("bad", "a.csv", 3)
    assert (str(error), error.path, error.record) == ("bad", "a.csv", 3)


def test_commands_flags_and_variables(released):
    assert lost(released["commands"], surface.commands()) == []


def test_rpcs_and_messages(released, tmp_path):
    assert lost(released["protocol"], surface.protocol(tmp_path)) == []


def test_metrics(released, cluster, tmp_path):
    servers = {"dispatcher": cluster.start_dispatcher(*HTTP), "worker": cluster.start_worker(*HTTP)}

    def missing():
        return [
            f"{name}: {fact}"
            for name, facts in released["metrics"].items()
            for fact in lost(facts, surface.metrics(servers[name]))
        ]

    pipeline = numbered(write_numbered(tmp_path, [100])).repeat().batch(4)
    with training(pipeline, cluster.address, step_seconds=0.01):
        # Some series wait for the first reports. If they never come, the assertion names them.
        with contextlib.suppress(AssertionError):
            eventually(lambda: not missing())
        assert missing() == []
