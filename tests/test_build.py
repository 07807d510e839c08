"""The README's commands share one build."""

import subprocess

import pytest

from support.cluster import ROOT


def features(*selection):
    """Each crate that cargo would compile, with its features."""
    flags = ["--locked", "--offline", "--prefix=none", "--format={p} [{f}]"]
    tree = subprocess.check_output(["cargo", "tree", *flags, *selection], cwd=ROOT, text=True)
    return {line.removesuffix(" (*)") for line in tree.splitlines() if line}


@pytest.mark.parametrize("first", ["--edges=no-dev", "--workspace"], ids=["command", "tests"])
def test_the_module_reuses_the_crates_that_are_built_before_it(first):
    module = features("--package=forebay-python", "--edges=no-dev")
    names = {crate.split()[0] for crate in module}
    differing = {crate for crate in features(first) - module if crate.split()[0] in names}
    assert differing == set()
