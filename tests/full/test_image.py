"""deploy/Dockerfile, built by buildah on bases made from this machine, with no registry."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

import forebay as fb
from support import data
from support.cluster import DEBUG_BUILD, DEBUG_COMMAND, ROOT, eventually

BINARY = Path(DEBUG_COMMAND[0])
WHEELS = DEBUG_BUILD.parent / "tests/wheels"


class Images:
    def __init__(self, folder):
        self.folder = folder
        # Unlike overlay, vfs works inside a container too.
        store = [f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs"]
        self.command = ["buildah", *store]

    def __call__(self, *arguments):
        command = [*self.command, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def base(self, name, fill, *config):
        container = self("from", "scratch")
        fill(Path(self("mount", container)))
        if config:
            self("config", *config, container)
        self("commit", "--quiet", "--rm", container, f"localhost/{name}")
        return f"localhost/{name}"

    def build(self, target, *flags, **bases):
        """A container of the target."""
        flags += tuple(f"--build-arg={name}={image}" for name, image in bases.items())
        flags += ("--isolation=chroot", "--pull-never", f"--file={ROOT}/deploy/Dockerfile")
        self("build", *flags, f"--target={target}", f"--tag=localhost/{target}", ROOT)
        return self("from", "--pull-never", f"localhost/{target}")

    def run(self, container, *flags):
        """The command that runs the container's entry point."""
        config = json.loads(self("inspect", container))["OCIv1"]["config"]
        run = ["run", "--isolation=chroot", *flags, container, "--"]
        return [*self.command, *run, *config["Entrypoint"]]


@pytest.fixture
def images(tmp_path):
    yield Images(tmp_path)
    shutil.rmtree(tmp_path / "store")


def skeleton(root):
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)


def c_libraries(root):
    """What a distroless `cc` image has for a program: no shell, and only these libraries."""
    skeleton(root)
    listed = subprocess.check_output(["ldd", BINARY], text=True)
    for path in re.findall(r"/\S+", listed):
        assert re.match(r"(ld-linux|libc\.|libm\.|libgcc_s\.)", Path(path).name)
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])


def check_as_worker(command, cluster, folder):
    """Runs the image as the only worker of a job."""
    cluster.start_dispatcher()
    container = cluster.start_worker(command=command)
    try:
        (worker,) = [each for each in children(container) if each.name() == "forebay"]
        assert (worker.uids().effective, worker.gids().effective) == (65532, 65532)
        pipeline = data.decoded(folder).shuffle().random_resized_crop("image", 32).batch(4)
        with fb.Loader(pipeline, service=cluster.address, timeout=60) as loader:
            assert data.digests(loader) == data.digests(fb.Loader(pipeline))
        worker.terminate()
        eventually(lambda: container.poll() is not None, "the container to stop")
        assert container.returncode == 0
    finally:
        for process in children(container):
            process.kill()


def children(process):
    return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []


@pytest.fixture
def photos(tmp_path):
    """Data that the image's user may read, to be mounted at the same path."""
    return data.write_images(tmp_path / "photos", data.photos(12), shards=2)


def test_the_runtime_image_serves_a_job_without_root(images, cluster, photos):
    container = images.build(
        "runtime",
        f"--build-context=binary={BINARY.parent}",
        RUNTIME_IMAGE=images.base("cc", c_libraries),
    )
    check_as_worker(images.run(container, f"--volume={photos}:{photos}:ro"), cluster, photos)


def test_the_python_image_serves_a_job_without_root(images, cluster, photos):
    assert list(WHEELS.glob("*.whl")), "tests/run builds the wheel"
    # The base borrows this machine's Python and NumPy, and has an environment of its own.
    packages = Path(sysconfig.get_path("platlib"))
    borrowed = {"/usr/bin", "/usr/lib", "/usr/lib64", sys.base_prefix} - {"/usr"}
    mounts = [f"--volume={path}:{path}:ro" for path in borrowed if os.path.exists(path)]
    site = sysconfig.get_path("platlib", "venv", {"platbase": "/venv"})
    mounts += [f"--volume={path}:{site}/{path.name}:ro" for path in packages.glob("numpy*")]

    def python(root):
        skeleton(root)
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        subprocess.run([sys.executable, "-m", "venv", root / "venv"], check=True)

    container = images.build(
        "python",
        *mounts,
        f"--build-context=wheel={WHEELS}",
        PYTHON_IMAGE=images.base(
            "base", python, "--env=PATH=/venv/bin:/bin", "--env=PIP_NO_INDEX=1"
        ),
    )
    command = images.run(container, *mounts, f"--volume={photos}:{photos}:ro")
    check_as_worker(command, cluster, photos)


def test_the_build_context_has_the_sources_and_nothing_else(images):
    context = Path(images("mount", images.build("source"))) / "src"
    copied = {str(path.relative_to(context)) for path in context.rglob("*") if path.is_file()}
    assert {"README.md", "LICENSE", "pyproject.toml", ".cargo/config.toml"} <= copied
    assert {"proto/forebay/v1/worker.proto", "python/forebay/__init__.py"} <= copied
    assert not [path for path in copied if re.search(r"^(target|\.git)/|\.(so|pyc)$", path)]

    def targets(folder):
        command = ["cargo", "metadata", "--no-deps", "--format-version=1", "--offline"]
        packages = json.loads(subprocess.check_output(command, cwd=folder))["packages"]
        every = [target for package in packages for target in package["targets"]]
        built = [target for target in every if not {"test", "example", "bench"} & {*target["kind"]}]
        return {Path(target["src_path"]).relative_to(folder) for target in built}

    assert targets(context) == targets(ROOT)
