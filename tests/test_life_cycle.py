"""Waits say what they wait for and end, and a loader leaves nothing behind."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import forebay as fb
from support import data
from support.cluster import Cluster, eventually, free_port


@pytest.fixture
def pipeline(tmp_path):
    return data.numbered(data.write_numbered(tmp_path, [64])).batch(4)


@pytest.fixture
def script(pipeline, tmp_path):
    """Starts Python on some code, with `pipeline` and `service` defined."""
    processes = []

    def start(code, service=""):
        pipeline.save(tmp_path / "pipeline.toml")
        head = "import forebay as fb, os, sys, time\npipeline = fb.load(sys.argv[1])\n"
        code = f"{head}service = sys.argv[2]\n{textwrap.dedent(code)}"
        command = [sys.executable, "-c", code, tmp_path / "pipeline.toml", service]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def own_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        try:
            names.append((task / "comm").read_text())
        except OSError:
            continue
    return sum(name.startswith("forebay") for name in names)


def test_each_kind_of_wait_is_logged_and_ends_with_its_cause(pipeline, cluster, tmp_path, caplog):
    cluster.start_dispatcher()
    (tmp_path / "logs").mkdir()
    with Cluster(tmp_path / "logs", tmp_path) as misadvertised:
        nobody, nowhere = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        misadvertised.start(1, "--advertise", nowhere)
        causes = {
            nobody: f"the dispatcher at {nobody}: connection refused",
            cluster.address: f"a worker: the dispatcher at {cluster.address} has none",
            misadvertised.address: f"worker {nowhere}: connection refused",
        }

        def wait(service):
            with pytest.raises(fb.UnavailableError, match=causes[service]):
                list(fb.Loader(pipeline, service=service, timeout=6))

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(wait, causes))
    for cause in causes.values():
        assert f"waiting for {cause}" in caplog.text


def test_the_epoch_goes_on_after_an_unavailable_error(pipeline, cluster):
    loader = fb.Loader(pipeline, service=cluster.start().address, timeout=3, prefetch=1)
    batches = iter(loader)
    seen = next(batches)["id"].tolist()
    cluster.workers[0].end()
    with pytest.raises(fb.UnavailableError):
        seen.extend(i for batch in batches for i in batch["id"].tolist())
    cluster.start_worker()
    assert seen + data.ids(loader) == list(range(64))


@pytest.mark.parametrize("stage", ["opening", "reading"])
def test_ctrl_c_ends_a_wait(stage, script, cluster):
    if stage == "reading":
        cluster.start(fault="wedge=0")
    code = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        list(fb.Loader(pipeline, service=service))
    """
    process = script(code, cluster.address)
    assert "KeyboardInterrupt" in process.communicate(timeout=30)[0]
    assert process.returncode == -signal.SIGINT


@pytest.mark.parametrize("ending", ["close", "garbage"])
def test_a_loader_leaves_no_thread_or_socket(ending, pipeline, make_loader):
    gc.collect()
    threads, files = own_threads(), len(os.listdir("/proc/self/fd"))
    loader = make_loader(pipeline.repeat())
    batch = next(iter(loader))
    assert own_threads() > threads
    if ending == "close":
        loader.close()
        with pytest.raises(fb.PipelineError, match="closed"):
            iter(loader)
    del loader
    eventually(lambda: own_threads() <= threads and len(os.listdir("/proc/self/fd")) <= files)
    assert batch["id"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("stage", ["opening", "reading"])
def test_closing_from_another_thread_ends_a_wait(stage, pipeline, cluster):
    if stage == "reading":
        cluster.start(fault="wedge=0")
    loader = fb.Loader(pipeline, service=cluster.address)
    threading.Timer(1, loader.close).start()
    with pytest.raises(fb.PipelineError, match="closed"):
        list(loader)


@pytest.mark.parametrize("mode", ["embedded", "remote"])
def test_the_interpreter_exits_mid_epoch(mode, script, service):
    code = """
        import threading
        batches = iter(fb.Loader(pipeline.repeat(), service=service))
        print(next(batches)["id"].tolist())
    """
    process = script(code, service if mode == "remote" else "")
    assert (process.communicate(timeout=30)[0], process.returncode) == ("[0, 1, 2, 3]\n", 0)


@pytest.mark.parametrize("mode", ["embedded", "remote"])
def test_after_a_fork_new_loaders_work_and_the_inherited_one_says_why_not(mode, script, service):
    code = """
        import warnings
        warnings.simplefilter("ignore")
        unused = fb.Loader(pipeline, service=service)
        batches = iter(fb.Loader(pipeline, service=service))
        next(batches)
        if os.fork() == 0:
            try:
                next(batches)
            except fb.PipelineError as error:
                print("fork" in str(error), len(list(unused)), flush=True)
            sys.exit(0)
        print(os.wait()[1], len(list(batches)))
    """
    process = script(code, service if mode == "remote" else "")
    assert process.communicate(timeout=30)[0] == "True 16\n0 15\n"


def test_a_loader_pickles_until_it_has_moved(pipeline):
    loader = fb.Loader(pipeline)
    assert (loader.classes, len(loader), loader.epoch) == ([], 16, 0)
    twin = pickle.loads(pickle.dumps(loader))
    assert data.digests(twin) == data.digests(loader)
    for move in (
        iter,
        lambda own: own.set_epoch(1),
        lambda own: own.load_state_dict(twin.state_dict()),
    ):
        move(loader := fb.Loader(pipeline))
        with pytest.raises(TypeError, match="state_dict"):
            pickle.dumps(loader)


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_a_copy_after_len_has_its_own_position(pipeline, make_copy):
    loader = fb.Loader(pipeline)
    assert len(loader) == 16
    other = make_copy(loader)
    assert len(list(loader)) == 16
    loader.close()
    assert (other.epoch, len(list(other))) == (0, 16)


def test_a_closed_loader_still_tells_how_it_went(pipeline):
    with fb.Loader(pipeline) as loader:
        assert len(list(loader)) == 16
        state = loader.state_dict()
    assert (loader.stats()["batches"], loader.state_dict()) == (16, state)
    assert "limit" in loader.report()


def test_closing_in_the_middle_of_a_window_is_clean(script, tmp_path):
    data.write_numbered(tmp_path / "large", [20_000] * 2, 512)
    code = """
        records = fb.read_tfrecord(os.path.dirname(sys.argv[1]) + "/large")
        records = records.shuffle(8000, block_size=4)
        for steps in list(range(1, 5)) * 10:
            with fb.Loader(records.batch(2000), threads=4) as loader:
                list(zip(range(steps), loader))
        print("done")
    """
    assert script(code).communicate(timeout=120)[0] == "done\n"
