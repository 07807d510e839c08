"""Files are added while a run reads, and it keeps to its own until it asks for the new ones."""

import json
import shutil
import time
from itertools import islice

import pytest

import forebay as fb
from support import data
from support.cluster import eventually


def add(folder, name, ids):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("".join(json.dumps({"id": id}) + "\n" for id in ids))


@pytest.fixture
def folder(tmp_path):
    for name, start in [("b", 0), ("d", 20), ("f", 40)]:
        add(tmp_path / "data", f"{name}.jsonl", range(start, start + 20))
    time.sleep(0.02)  # the clock of a file system is coarse
    return tmp_path / "data"


def shuffled(folder):
    return fb.read_jsonl(folder).shuffle().batch(5)


@pytest.mark.parametrize("names", ["g", "a", "aceg", ["new/b"]])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_state_resumes_on_its_own_files(folder, make_loader, names, is_open):
    whole = data.digests(fb.Loader(shuffled(folder)))
    stopped = make_loader(shuffled(folder))
    assert data.digests(islice(stopped, 5)) == whole[:5]
    for name in names:
        add(folder, f"{name}.jsonl", range(100, 110))

    resumed = make_loader(shuffled(folder))
    if is_open:
        assert len(resumed) == 12 + 2 * len(names)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert (len(resumed), data.digests(resumed)) == (12, whole[5:])
    assert resumed.refresh()
    assert (resumed.epoch, len(resumed)) == (1, 12 + 2 * len(names))


def test_what_is_left_out_is_logged_and_the_data_may_have_moved(folder, tmp_path, caplog):
    state = fb.Loader(shuffled(folder)).state_dict()
    moved = shutil.copytree(folder, tmp_path / "moved")
    add(moved, "g.jsonl", [100])
    resumed = fb.Loader(shuffled(moved / "*.jsonl"))
    resumed.load_state_dict(state)
    assert sorted(data.ids(resumed)) == list(range(60))
    [message] = caplog.messages
    assert f'left out (1, such as "{moved}/g.jsonl")' in message


def test_a_new_class_shifts_no_label_of_a_resumed_run(tmp_path, make_loader):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.jpg").write_bytes(data.picture(0))
    photos = fb.read_image_folder(tmp_path).batch(2)
    state = make_loader(photos).state_dict()
    shutil.copytree(tmp_path / "cat", tmp_path / "cow")
    resumed = make_loader(photos)
    resumed.load_state_dict(state)
    assert (resumed.classes, data.ids(resumed, "label")) == (["cat", "dog"], [0, 1])


def test_a_filtered_mixture_resumes_after_its_inputs_have_grown(folder, tmp_path, make_loader):
    add(tmp_path / "other", "a.jsonl", range(1000, 1040))
    inputs = {
        "odd": fb.read_jsonl(folder).filter("id % 2 = 1"),
        "other": fb.read_jsonl(tmp_path / "other"),
    }
    mixed = fb.mix(inputs, {"odd": 1, "other": 1}).shuffle().batch(4)
    whole = data.digests(fb.Loader(mixed))
    stopped = make_loader(mixed)
    assert len(list(islice(stopped, 3))) == 3
    time.sleep(0.02)
    add(folder, "a.jsonl", [101])
    add(tmp_path / "other", "b.jsonl", [2000])
    resumed = make_loader(mixed)
    resumed.load_state_dict(stopped.state_dict())
    assert data.digests(resumed) == whole[3:]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda folder: (folder / "d.jsonl").unlink(), "were 3 files and now are 2"),
        (lambda folder: add(folder, "d.jsonl", [1]), "3 files have changed in size"),
        (lambda folder: (folder / "d.jsonl").rename(folder / "e.jsonl"), "gone or renamed"),
    ],
)
def test_a_refused_state_says_what_differs(folder, make_loader, change, words):
    state = fb.Loader(shuffled(folder)).state_dict()
    change(folder)
    loader = make_loader(shuffled(folder))
    length = len(loader)
    with pytest.raises(fb.StateError, match=words):
        loader.load_state_dict(state)
    assert len(list(loader)) == length


def test_a_job_outlives_a_restart_of_every_server_after_files_are_added(folder, cluster):
    pipeline = fb.read_jsonl(folder).shuffle().repeat(20).batch(5)
    expected = data.digests(fb.Loader(pipeline))
    batches = iter(fb.Loader(pipeline, service=cluster.start().address, timeout=30, prefetch=2))
    first = data.digest(next(batches))
    for name in "aeg":
        add(folder, f"{name}.jsonl", [100])
    for server in cluster.servers:
        server.end()
    cluster.start()
    assert [first, *data.digests(batches)] == expected
    assert "a.jsonl" in cluster.dispatcher.log()


def test_refresh_takes_in_new_files_between_epochs_only(folder, make_loader):
    loader = make_loader(shuffled(folder))
    assert not loader.refresh()
    for step, _ in enumerate(loader):
        if step == 3:
            add(folder, "g.jsonl", range(60, 70))
            with pytest.raises(fb.PipelineError, match="between epochs"):
                loader.refresh()
        if step == 11:
            assert loader.refresh()
    fresh = fb.Loader(shuffled(folder))
    fresh.set_epoch(1)
    assert data.digests(loader) == data.digests(fresh)
    assert not fb.Loader(fb.from_dataset([1, 2]).batch(1)).refresh()


def test_ranks_on_a_service_take_in_the_files_that_the_first_found(folder, service):
    options = {"service": service, "world_size": 3, "run": "growing"}
    ranks = [fb.Loader(shuffled(folder), rank=rank, **options) for rank in range(3)]
    assert sorted(id for rank in ranks for id in data.ids(rank)) == list(range(60))
    for number, rank in enumerate(ranks):
        add(folder, f"new-{number}.jsonl", range(60 + 10 * number, 70 + 10 * number))
        assert rank.refresh()
    assert sorted(id for rank in ranks for id in data.ids(rank)) == list(range(70))


def test_refresh_leaves_a_resumed_mixture_where_it_stands(folder, tmp_path, make_loader):
    add(tmp_path / "large", "a.jsonl", range(1000, 1600))
    inputs = {"large": fb.read_jsonl(tmp_path / "large"), "small": fb.read_jsonl(folder)}
    first = fb.Loader(fb.mix(inputs, {"large": 1, "small": 1}).batch(4))
    list(islice(first, 6))
    epochs = []
    for refreshes in (False, True):
        loader = make_loader(fb.mix(inputs, {"large": 3, "small": 1}).batch(4))
        loader.load_state_dict(first.state_dict())
        list(loader)
        assert not (refreshes and loader.refresh())
        epochs.append(data.ids(loader))
    assert epochs[0] == epochs[1]


def test_a_runs_costs_go_on_through_a_refresh(folder, cluster):
    loader = fb.Loader(shuffled(folder), service=cluster.start(1).address, run="growing")

    def bytes_read():
        return sum(run["bytes_read"] for job in cluster.status()["jobs"] for run in job["runs"])

    list(loader)
    before = eventually(bytes_read)
    add(folder, "g.jsonl", [60])
    assert loader.refresh()
    eventually(lambda: bytes_read() >= before)
