"""Installed as users install it, outside the checkout, Forebay runs the main job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import data
from support.cluster import ROOT

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
# Taken before the tests clear the proxy variables, which installers may need.
INSTALLING = dict(os.environ)
# Builds give way to the tests that run beside them.
NICE = ("nice", "-n", "19")
MAIN_JOB = """
import sys
import forebay as fb

train = (
    fb.read_tfrecord("train-*.tfrecord")
    .shuffle()
    .parse_example({"image": fb.FixedLen([], "bytes"), "label": fb.FixedLen([], "int64")})
    .decode_image("image")
    .random_resized_crop("image", 224)
    .random_flip("image")
    .batch(4)
)
print([batch["image"].shape for batch in fb.Loader(train, service=sys.argv[1], timeout=60)])
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_main_job(python, command, folder, cluster):
    data.write_images(folder, data.photos(6), shards=2)
    cluster.spawn("serve", "--listen", cluster.address, command=[command], cwd=folder)
    shapes = run(python, "-c", MAIN_JOB, cluster.address, cwd=folder)
    assert shapes == "[(4, 224, 224, 3), (2, 224, 224, 3)]\n"


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install(source, tmp_path, cluster):
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment)
    if source == "wheel":
        (package,) = (TARGET / "tests/wheels").glob("forebay-*-abi3-*.whl")
    else:
        package = f"git+file://{ROOT}"
    # The dev profile reuses the dependencies that the tests have already compiled.
    build = {"CARGO_TARGET_DIR": str(TARGET), "MATURIN_PEP517_ARGS": "--profile dev"}
    run(*NICE, environment / "bin/pip", "install", package, env=INSTALLING | build, cwd=tmp_path)
    installed = run(environment / "bin/pip", "freeze")
    assert [line.replace("==", " ").split()[0] for line in installed.splitlines()] == [
        "forebay",
        "numpy",
    ]
    check_main_job(environment / "bin/python", environment / "bin/forebay", tmp_path, cluster)


@pytest.mark.timeout(2400)
def test_cargo_install(tmp_path, cluster):
    flags = ["--debug", "--locked", "--root", tmp_path, "--target-dir", TARGET]
    # Installing moves the command out of the target folder, where other tests look for it.
    shutil.copy2(TARGET / "debug/forebay", tmp_path / "kept")
    try:
        run(
            *NICE,
            "cargo",
            "install",
            "--git",
            f"file://{ROOT}",
            *flags,
            env=INSTALLING,
            cwd=tmp_path,
        )
    finally:
        (TARGET / "debug/forebay").unlink(missing_ok=True)
        shutil.move(tmp_path / "kept", TARGET / "debug/forebay")
    check_main_job(sys.executable, tmp_path / "bin/forebay", tmp_path, cluster)
