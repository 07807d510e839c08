"""The Slurm script and the Compose file. Neither Slurm nor Docker runs: their commands do."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from support import data
from support.cluster import COMMAND, ROOT
from support.trainers import ON_LOOPBACK

DEPLOY = ROOT / "deploy"
TRAIN = [sys.executable, DEPLOY / "helm/forebay/files/train.py", "--epochs=1", "--batch-size=2"]
# Runs two tasks, and passes SIGTERM on to them.
SRUN = """
echo srun "$1" "$2"
while [[ $1 == --* ]]; do shift; done
trap 'kill $(jobs -p); wait; exit' TERM
SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_LOCALID=0 "$@" & first=$!
SLURM_NTASKS=2 SLURM_PROCID=1 SLURM_LOCALID=1 "$@" & second=$!
wait $first; status=$?
wait $second && exit $status
"""


@pytest.fixture
def photos(tmp_path):
    return data.write_images(tmp_path / "photos", data.photos(10), shards=2)


def isolated(script, *arguments, env):
    """Run a script where every address is loopback, and where nothing can outlive it."""
    namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*namespaces, "bash", "-ec", f"ip link set lo up\n{script}", "-", *arguments]
    options = {"capture_output": True, "text": True, "timeout": 120, "env": os.environ | env}
    return subprocess.run(command, check=False, **options)


def sbatch(tmp_path, *arguments):
    for name, script in {"srun": SRUN, "forebay": f'exec {shlex.join(COMMAND)} "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_ID": "4321987", "SLURMD_NODENAME": "localhost"}
    env["SLURM_TMPDIR"] = str(tmp_path / "scratch")
    env["SLURM_CPUS_PER_TASK_HET_GROUP_0"] = "6"
    env |= {name: value for name, value in ON_LOOPBACK.items() if name != "MASTER_ADDR"}
    env["PYTHONDONTWRITEBYTECODE"] = ""  # or each rank spends its time compiling PyTorch
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    script = '"$@" || echo "status $?"; echo left: $(cat /proc/[0-9]*/comm)'
    return isolated(script, DEPLOY / "slurm/train.sbatch", *arguments, env=env)


def test_the_slurm_script_feeds_each_rank_and_cleans_up(tmp_path, photos):
    done = sbatch(tmp_path, photos, *TRAIN, photos / "*.tfrecord")
    assert re.findall(r"epoch 0: (\d+) records", done.stdout) == ["5", "5"], done.stderr
    assert "status" not in done.stdout
    assert "python" not in done.stdout.split("left:")[1]


def test_the_slurm_script_starts_the_ddp_example(tmp_path, photos):
    train = [sys.executable, ROOT / "examples/imagenet_ddp.py", photos / "*.tfrecord", "--epochs=1"]
    train += ["--model=shufflenet_v2_x0_5", "--size=32", "--batch-size=2"]
    train += ["--checkpoint", tmp_path / "last.pt"]
    # The example reads LOCAL_RANK only on a GPU.
    show = 'echo "rank $RANK is local rank $LOCAL_RANK"; exec "$@"'
    done = sbatch(tmp_path, photos, "bash", "-c", show, "-", *train)
    assert "status" not in done.stdout, done.stderr
    assert re.search(r"epoch 0 \S+ 2/2", done.stderr)
    assert (tmp_path / "last.pt").exists()
    assert "rank 1 is local rank 1" in done.stdout
    assert "srun --het-group=0 --cpus-per-task=6" in done.stdout


def test_the_slurm_script_ends_as_the_training_does(tmp_path, photos):
    done = sbatch(tmp_path, photos, "bash", "-c", "until forebay status; do :; done; exit 7")
    assert "status 7" in done.stdout, done.stderr
    assert "python" not in done.stdout.split("left:")[1]


def test_the_slurm_script_s_workers_spill_to_the_node_s_scratch(tmp_path, photos, monkeypatch):
    monkeypatch.delenv("FOREBAY_SPILL", raising=False)
    find = f"until grep -qsxz FOREBAY_SPILL={tmp_path}/scratch /proc/*/environ; do sleep 0.1; done"
    done = sbatch(tmp_path, photos, "timeout", "30", "bash", "-c", find)
    assert "left:" in done.stdout, done.stderr
    assert "status" not in done.stdout


@pytest.fixture
def services():
    return yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def test_the_compose_file_s_commands_make_a_service(photos, services):
    def command(words):
        line = shlex.join([*COMMAND, *words]).replace("=/data", f"={photos}")
        return line.replace("dispatcher:", "localhost:")

    # They share a network here, so the worker's HTTP port has to move.
    script = f"""
        {command(services["dispatcher"]["command"])} &
        {command(services["worker"]["command"]).replace(":9464", ":9465")} &
        "$@"
        {command(services["dispatcher"]["healthcheck"]["test"][2:])}
    """
    env = services["trainer"]["environment"] | {"FOREBAY_TOKEN": "a token for this test"}
    env = {
        name: re.sub("(collector|dispatcher):", "localhost:", value) for name, value in env.items()
    }
    done = isolated(script, *TRAIN, photos / "*.tfrecord", env=env)
    assert done.returncode == 0, done.stderr
    assert "epoch 0: 10 records" in done.stdout


def test_the_compose_file_s_workers_spill_to_a_volume(services):
    worker = services["worker"]
    folder = os.path.dirname(worker["environment"]["FOREBAY_SPILL"])
    assert {"type": "volume", "target": folder} in worker["volumes"]
    assert services["dispatcher"]["environment"].items() <= worker["environment"].items()


def test_the_compose_file_mounts_files_that_exist_and_publishes_only_on_loopback(services):
    volumes = [volume for service in services.values() for volume in service.get("volumes", [])]
    files = [DEPLOY / volume.split(":")[0] for volume in volumes if isinstance(volume, str)]
    assert files
    assert [file for file in files if not file.is_file()] == []
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}
