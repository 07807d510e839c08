"""Runs training scripts as users do."""

import importlib.util
import os
import subprocess
import sys

import psutil

from support.cluster import ROOT, free_port

ON_LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def example(name):
    """A script in examples/, as a module."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def python(*arguments, check=True, **variables):
    """Run Python to its end, and leave none of its children behind."""
    command = [sys.executable, *map(str, arguments)]
    # Without bytecode, each process spends most of its time compiling the framework.
    variables["PYTHONDONTWRITEBYTECODE"] = ""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # In a group of its own, as Lightning kills its whole group when a rank fails.
    options["process_group"] = 0
    with subprocess.Popen(command, env=os.environ | variables, **options) as process:
        try:
            output, _ = process.communicate(timeout=170)
        except BaseException:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
            raise
    assert not check or process.returncode == 0, output
    return subprocess.CompletedProcess(command, process.returncode, output)


def torchrun(*arguments, **options):
    """Run a script as two ranks on loopback."""
    flags = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    return python("-m", "torch.distributed.run", *flags, *arguments, **ON_LOOPBACK, **options)
