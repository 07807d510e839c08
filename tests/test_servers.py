"""`forebay serve`, `forebay demo`, and how servers start."""

import os
import signal
import subprocess

import psutil
import pytest

import forebay as fb
from support import data
from support.cluster import COMMAND, eventually, free_port, run


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_serve_replaces_a_dead_worker_and_takes_its_workers_along(ending, tmp_path, cluster):
    pipeline = data.numbered(data.write_numbered(tmp_path / "data", [30])).batch(4)
    serve = cluster.spawn("serve", "--workers", 2, "--listen", cluster.address, cwd=tmp_path)
    eventually(lambda: serve.log().count("registered") == 2)
    psutil.Process(serve.pid).children()[0].kill()
    eventually(lambda: serve.log().count("registered") == 3)
    with fb.Loader(pipeline, service=cluster.address) as loader:
        assert data.ids(loader) == list(range(30))
    with pytest.raises(fb.AccessError, match="--allow"):  # the default is the working folder
        len(fb.Loader(fb.read_tfrecord(tmp_path.parent / "*"), service=cluster.address))
    workers = psutil.Process(serve.pid).children()
    addresses = {c.laddr.ip for p in workers for c in p.net_connections() if c.status == "LISTEN"}
    assert addresses == {"127.0.0.1"}
    serve.send_signal(ending)
    assert serve.wait(timeout=30) == (0 if ending == signal.SIGTERM else -ending)
    eventually(lambda: all_gone(workers))


def test_serve_takes_its_workers_ports_and_says_that_they_are_starting(tmp_path, cluster):
    gate = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"
    (tmp_path / "slow.py").write_text(gate)
    ports = {free_port(), free_port()}
    flags = ("--workers", len(ports), "--worker-ports", ",".join(map(str, ports)))
    flags += ("--listen", cluster.address, "--allow-python", "slow")
    serve = cluster.spawn("serve", *flags, cwd=tmp_path)
    eventually(lambda: f"starting {len(ports)} worker" in serve.log())
    pipeline = data.numbered(data.write_numbered(tmp_path / "data", [8])).batch(4)
    with pytest.raises(fb.UnavailableError, match=r"forebay serve.*which are starting"):
        len(fb.Loader(pipeline, service=cluster.address, timeout=1))
    (tmp_path / "go").touch()
    eventually(lambda: serve.log().count("registered") == len(ports))
    addresses = {worker["address"] for worker in cluster.status()["workers"]}
    assert addresses == {f"127.0.0.1:{port}" for port in ports}


@pytest.mark.parametrize("source", ["generated", "folder"])
def test_the_demo_runs_and_leaves_nothing(source, tmp_path):
    for folder in ("photos/cats", "scratch"):
        (tmp_path / folder).mkdir(parents=True)
    for number, photo in enumerate(data.photos(5)):
        (tmp_path / f"photos/cats/{number}.JPG").write_bytes(photo)
    arguments = [tmp_path / "photos"] if source == "folder" else []
    scratch = dict.fromkeys(["TMPDIR", "HOME", "FOREBAY_CACHE"], str(tmp_path / "scratch"))
    output = run("demo", *arguments, "--steps", 4, env=os.environ | scratch).stdout
    assert ("5 photos" if arguments else "generated photos") in output
    for words in ("step 4/4", "images/s (256 in", "Trainer waiting:"):
        assert words in output
    assert list((tmp_path / "scratch").iterdir()) == []


def test_ctrl_c_ends_the_demo_and_its_servers(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "photo.png").write_bytes(data.picture(0, kind="PNG"))
    command = [*COMMAND, "demo", tmp_path, "--steps", "100000"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        assert any("Training" in line for line in demo.stdout)
        servers = psutil.Process(demo.pid).children()
        demo.send_signal(signal.SIGINT)
        assert demo.wait(timeout=30) == 130
    assert len(servers) == 3
    assert all_gone(servers)
    assert list((tmp_path / "scratch").iterdir()) == []


def test_a_server_that_cannot_start_says_why(cluster, tmp_path):
    cluster.start_dispatcher()
    for arguments, words in [
        (["dispatcher", "--listen", cluster.address], "choose another --listen"),
        (["worker", "--dispatcher", "nowhere"], "host:port"),
        (["worker", "--memory", "2"], "as in 2GiB"),
        (["serve", "--workers", 3, "--worker-ports", "7-8"], "2 different ports for 3 workers"),
        (["serve", "--worker-ports", "9-8"], "such as 5051"),
        (["demo", tmp_path], "no JPEG or PNG"),
    ]:
        done = run(*arguments, check=False)
        assert (done.returncode != 0, words in done.stderr) == (True, True), done.stderr
