"""Each stage and source is declared in `crates/plan`. Python and Rust follow it."""

import inspect
import re
import tomllib

import pytest

import forebay as fb
from forebay import _native
from forebay._foreign import ADVICE
from support.cluster import ROOT

DECLARED = _native.declarations()
SOURCES = [kind for kind in DECLARED if hasattr(fb, kind)]
STAGES = [kind for kind in DECLARED if kind not in SOURCES]
COMBINERS = {"concat", "mix"}
# The package works these out: from a function, a collate_fn, a split's part or a loaded state.
DERIVED = {
    "map": {"local", "rng"},
    "filter": {"local", "code", "rng"},
    "batch": {"stack"},
    "from_dataset": {"factory", "local", "whole"},
    "random_split": {"part"},
    "mix": {"resumed"},
}
# Methods of a pipeline that add no stage.
OTHER_METHODS = {"describe", "explain", "head", "interleave", "prefetch", "save", "schema"}


def python_signature(kind):
    """The parameters after `self`, or after a source's data."""
    function = getattr(fb if kind in SOURCES else fb.Pipeline, kind)
    return list(inspect.signature(function).parameters.values())[1:]


def plain(value):
    """A default as a pipeline file would spell it."""
    return list(value) if isinstance(value, tuple) else value


def test_python_has_exactly_the_declared_stages_and_sources():
    methods = {name for name in dir(fb.Pipeline) if not name.startswith("_")} - set(ADVICE)
    assert methods - OTHER_METHODS == set(STAGES)
    readers = {name for name in fb.__all__ if name.startswith(("read_", "from_"))}
    assert readers | COMBINERS == set(SOURCES)


@pytest.mark.parametrize("kind", DECLARED)
def test_python_takes_the_declared_arguments_with_their_defaults(kind):
    required, optional, defaults = DECLARED[kind]
    parameters = python_signature(kind)
    required, optional = (
        [name for name in names if name not in DERIVED.get(kind, ())]
        for names in (required, optional)
    )
    assert [p.name for p in parameters if p.default is p.empty] == required
    assert [p.name for p in parameters if p.default is not p.empty] == optional
    for parameter in parameters:
        # None is never sent, so it means the declared default.
        if parameter.default not in (parameter.empty, None):
            default = defaults[parameter.name]
            assert plain(parameter.default) == default or [parameter.default] * 4 == default


def rust_methods():
    """The body of each method of the Rust builder, by name."""
    text = (ROOT / "crates/client/src/stages.rs").read_text().partition("impl Pipeline {")[2]
    return dict(re.findall(r"\n    pub fn (\w+)(.*?)\n    }\n", text, re.DOTALL))


def test_rust_has_exactly_the_declared_stages_and_sources():
    assert set(rust_methods()) == set(STAGES)
    text = (ROOT / "crates/client/src/sources.rs").read_text()
    names = re.findall(r"^pub fn (\w+)|^    (read_\w+);", text, re.MULTILINE)
    assert {"".join(name) for name in names} == set(SOURCES)


@pytest.mark.parametrize("kind", STAGES)
def test_rust_sends_the_required_arguments_and_only_declared_ones(kind):
    required, optional, _ = DECLARED[kind]
    body = rust_methods()[kind]
    assert re.findall(r"stages::(\w+)::KIND", body) == [kind.title().replace("_", "")]
    sent = set(re.findall(r'\.with\("(\w+)"', body)) | ({"field"} if ".on(" in body else set())
    assert set(required) <= sent <= {*required, *optional}


def test_python_and_a_bare_pipeline_file_normalise_to_the_same(tmp_path):
    """Python sends most defaults, and the Rust builder and people leave them out."""
    built = (
        fb.read_files(tmp_path)
        .with_index()
        .skip_errors()
        .decode_image("data")
        .random_resized_crop("data", (8, 8))
        .random_crop("data", 4)
        .random_flip("data")
        .color_jitter("data")
        .rand_augment("data")
        .normalize("data", 0, [1])
        .random_erasing("data")
    )
    image = 'field = "data"'
    (tmp_path / "bare.toml").write_text(f"""
        source = {{ kind = "read_files", paths = "{tmp_path}" }}
        stage = [
            {{ kind = "with_index" }},
            {{ kind = "skip_errors" }},
            {{ kind = "decode_image", {image} }},
            {{ kind = "random_resized_crop", size = 8, {image} }},
            {{ kind = "random_crop", size = 4, {image} }},
            {{ kind = "random_flip", {image} }},
            {{ kind = "color_jitter", {image} }},
            {{ kind = "rand_augment", {image} }},
            {{ kind = "normalize", std = 1.0, mean = [0.0], {image} }},
            {{ kind = "random_erasing", {image} }},
        ]""")
    normalized = built._native.normalized()
    assert normalized == fb.load(tmp_path / "bare.toml")._native.normalized()
    assert tomllib.loads(normalized)["stage"][5] == {"kind": "random_flip", "field": "data"}
