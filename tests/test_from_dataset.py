"""`from_dataset`, embedded and on workers."""

import collections
import dataclasses
import datetime
import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import forebay as fb
from support import datasets
from support import functions as fn
from support.cluster import Cluster, eventually, run
from support.data import digests, ids


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Two workers that may make the data sets, and one that must be given none of them."""
    with Cluster(tmp_path_factory.mktemp("logs"), tmp_path_factory.getbasetemp()) as cluster:
        cluster.start(2, *datasets.FLAGS, *fn.FLAGS, env=fn.ENV).start_worker()
        yield cluster.address


def squares(factory=datasets.Squares, **kwargs):
    return fb.from_dataset(factory, fields=["grid", "id"], kwargs=kwargs)


def noisy(**kwargs):
    return fb.from_dataset(datasets.Noisy, kwargs=kwargs)


def first_batch(items, **options):
    return fb.from_dataset(items, **options).batch(len(items))[0]


def test_a_tuple_becomes_named_fields(make_loader):
    loader = make_loader(squares().with_index().batch(10))
    assert len(loader) == 3
    batches = list(loader)
    assert ids(batches) == ids(batches, "index") == list(range(24))
    assert batches[2]["grid"].tolist() == [[[i * i] * 3] * 2 for i in range(20, 24)]
    assert (batches[0]["grid"].dtype, batches[0]["id"].dtype) == (np.float32, np.int64)
    assert loader.stats()["stage_seconds"]["from_dataset"] > 0


def test_items_of_every_kind_become_fields():
    Pair = collections.namedtuple("Pair", ["left", "right"])

    @dataclasses.dataclass
    class Sample:
        name: str
        pair: Pair

    photo, grid = Image.new("RGB", (3, 2), (1, 2, 3)), np.ones((2, 2), np.uint8)
    target = {"boxes": [[0, 0, 1, 1]], "size": (3, 2), "weight": 0.5, "note": None}
    batch = first_batch([(photo, target, [grid, grid[:1]], Sample("é", Pair(True, b"\0")))] * 2)
    assert list(batch) == [
        *("0", "1.boxes", "1.size", "1.weight", "1.note", "2.0", "2.1"),
        *("3.name", "3.pair.left", "3.pair.right"),
    ]
    assert batch["0"].tolist() == [[[[1, 2, 3]] * 3] * 2] * 2
    assert batch["1.boxes"].to_list() == [[[0, 0, 1, 1]]] * 2
    assert batch["1.size"].to_list() == [[3, 2]] * 2
    assert (batch["1.weight"].tolist(), batch["1.note"]) == ([0.5] * 2, [None] * 2)
    assert (batch["2.0"].shape, batch["2.1"].shape) == ((2, 2, 2), (2, 1, 2))
    assert (batch["3.name"], batch["3.pair.right"]) == (["é"] * 2, [b"\0"] * 2)
    assert batch["3.pair.left"].dtype == bool

    other = {"path": Path("a/b"), "day": datetime.date(2020, 1, 2), "word": np.array("é")}
    assert first_batch([other]) == {"path": ["a/b"], "day": ["2020-01-02"], "word": ["é"]}
    assert first_batch(["a", "b"]) == {"data": ["a", "b"]}
    assert first_batch([[1], [2, 3]], fields="tokens")["tokens"].to_list() == [[1], [2, 3]]
    assert first_batch([[1, 2]], fields=["x", "y"])["y"].tolist() == [2]
    assert first_batch(np.arange(3, dtype=np.int8))["data"].dtype == np.int8


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([1, None], "record 1: index 1 of .* gave None"),
        ([(1, 2), (1,)], "record 1: .*return the same"),
        ([{"a": 1}, {"b": 1}], "record 1: .*return the same"),
        ([{"a": {"b": 1}}, {"a": 2}], "record 1: .*return the same"),
        ([1, 0.5], "record 1: .*float64.*int64"),
        ([1] * 4 + [0.5] * 4, "record 4: .*float64.*int64"),
        ([1, 2**70], "record 1: .*'data' that is a int"),
        ([np.zeros(2, "f4"), np.zeros(2, "f8")], "record 1: .*float64.*float32"),
        ([np.zeros(2), np.zeros(3)], "record 1: .*pad it"),
        ([{"a": object()}], "record 0: .*'a' that is a object"),
        ([{"a": [{"b": 1}]}], "record 0: .*'a' that is a list of dicts"),
        ([()], "record 0: .*at least one field"),
    ],
)
def test_an_item_that_fits_no_batch_is_named(items, words):
    with pytest.raises(fb.DataError, match=words):
        first_batch(items)


class OnlyIterable:
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: fb.from_dataset(OnlyIterable()), "only be iterated. It could not be resumed"),
        (lambda: fb.from_dataset(i for i in range(3)), "only be iterated"),
        (lambda: fb.from_dataset(3), "lacks __len__"),
        (lambda: fb.from_dataset({"x": [1]}), "from_arrays takes columns"),
        (lambda: fb.from_dataset([1], kwargs={"a": 1}), "kwargs are for a factory"),
        (lambda: fb.from_dataset("photos"), "module:function"),
        (lambda: fb.from_dataset([1], fields=["a", "a"]), "named twice"),
        (lambda: fb.from_dataset([(1, 2)], fields=["a"])[0], "1 names, but its items have 2"),
        (lambda: fb.from_dataset([{"a": 1}], fields=["b"])[0], "name their own fields"),
        (lambda: fb.from_dataset([1]).cache("kept"), "pass version="),
        (lambda: len(fb.from_dataset(range(sys.maxsize))), "has no end"),
    ],
)
def test_what_is_no_map_style_data_set_is_refused(make, words):
    with pytest.raises(fb.PipelineError, match=words):
        make()


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        ("failing", "failing raised OSError: the disk is gone"),
        ("stream", "stream returned a range_iterator, which can only be iterated"),
        ("lines", "missing 1 required positional argument"),
        ("nope", "has no function nope"),
    ],
)
def test_a_factory_that_fails_is_explained(make_loader, factory, words):
    with pytest.raises(fb.PipelineError, match=f"from_dataset: .*{words}"):
        len(make_loader(fb.from_dataset(f"support.datasets:{factory}").batch(2)))


@pytest.mark.parametrize("start", [0, 150])
def test_draws_are_the_same_anywhere_and_new_each_epoch(service, start, caplog):
    def draws(batch_size, **options):
        with fb.Loader(noisy(length=200, start=start).batch(batch_size), **options) as loader:
            return np.array([np.concatenate([own["draws"] for own in loader]) for _ in range(2)])

    expected = draws(50, processes=1)
    assert len(np.unique(expected[:, start:])) == 2 * 2 * (200 - start)
    assert (draws(7, processes=3) == expected).all()
    assert (draws(200, processes=0) == expected).all()
    assert (draws(16, service=service) == expected).all()
    assert (draws(50, seed=1) != expected)[:, start:].all()
    assert not caplog.records


def test_ranks_share_an_epoch_and_a_state_moves_from_an_object_to_a_service(service):
    as_object = fb.from_dataset(datasets.Noisy(100)).shuffle().batch(4)
    whole = list(fb.Loader(as_object))
    assert sorted(ids(whole)) == list(range(100)) != ids(whole)

    with fb.Loader(as_object) as loader:
        assert digests(islice(loader, 5)) == digests(whole[:5])
        state = loader.state_dict()
    rest = []
    for rank in range(2):
        pipeline = noisy(length=100).shuffle().batch(4)
        with fb.Loader(pipeline, service=service, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            rest += digests(loader)
    assert sorted(rest) == sorted(digests(whole[5:]))


def test_a_factory_that_shuffles_makes_the_same_data_set_everywhere(service):
    pipeline = fb.from_dataset(datasets.shuffled, kwargs={"length": 600}).batch(8)
    embedded = ids(fb.Loader(pipeline))
    assert ids(fb.Loader(pipeline, service=service)) == embedded != sorted(embedded)


@pytest.mark.parametrize("factory", [datasets.Squares, datasets.BulkSquares])
def test_an_exception_names_its_index_and_can_be_skipped(make_loader, factory):
    picky = squares(factory, bad=[4, 5, 6, 7, 13])
    with pytest.raises(fb.DataError, match=r"index 13 of .*Squares raised ValueError") as caught:
        list(make_loader(picky.skip(8).batch(4)))
    assert caught.value.record == 13
    assert 'datasets.py", line' in str(caught.value)

    loader = make_loader(picky.skip_errors().batch(4))
    batches = list(loader)
    assert ids(batches) == [i for i in range(24) if i not in (4, 5, 6, 7, 13)]
    assert batches[1]["grid"].shape == (0, 2, 3)
    assert [error.record for error in loader.errors] == [4, 5, 6, 7, 13]


@pytest.mark.parametrize("factory", [datasets.Squares, datasets.BulkSquares])
@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_record_that_takes_its_process_down_is_the_only_one_lost(factory, fault):
    pipeline = squares(factory, **{fault: [14]}).take(16).skip_errors().repeat(1).batch(16)
    with fb.Loader(pipeline, processes=2, timeout=3 if fault == "hang" else 60) as loader:
        assert ids(loader) == [i for i in range(16) if i != 14]
        [error] = loader.errors
    assert error.record == 14
    assert ("SIGKILL" if fault == "crash" else "did not finish") in str(error)


def test_getitems_gets_many_indices_at_once():
    class Bulk(datasets.Squares):
        def __getitems__(self, indices):
            return [{"id": index, "bulk": True} for index in indices]

        def __getitem__(self, index):
            raise AssertionError("a DataLoader would not call this")

    calls = []

    class Counted(datasets.BulkSquares):
        def __getitems__(self, indices):
            calls.append(len(indices))
            return super().__getitems__(indices)

    class Collating(datasets.Squares):
        def __getitems__(self, indices):
            return np.zeros((len(indices), 2, 3)), np.array(indices)

    assert all(ids(fb.Loader(fb.from_dataset(Bulk()).batch(5)), "bulk"))
    assert ids(fb.Loader(fb.from_dataset(Collating()).batch(2)), "1") == list(range(24))
    list(fb.Loader(fb.from_dataset(Counted(4096)).batch(64), processes=0))
    assert max(calls) > 8


def test_every_kind_of_stage_follows_a_data_set(make_loader):
    data = noisy(length=80)
    assert ids(make_loader(data.filter("id >= 75").batch(8))) == [75, 76, 77, 78, 79]
    thirds = data.filter(fn.is_multiple, kwargs={"of": 30})
    assert ids(make_loader(thirds.batch(8))) == [0, 30, 60]
    assert sum(ids(make_loader(data.balance("label").shuffle().batch(8)), "label")) == 40
    parts = [ids(make_loader(part.batch(8))) for part in data.random_split([0.25, 0.75])]
    assert (len(parts[0]), sorted(parts[0] + parts[1])) == (20, list(range(80)))

    inputs = {"noisy": data.select("id"), "squares": squares().select("id").map(fn.same)}
    mixed = fb.mix(inputs, {"noisy": 3, "squares": 1}, length=32, source="from")
    [batch] = make_loader(mixed.cast("id", "int8").batch(32))
    assert batch["id"][batch["from"] == 1].tolist() == list(range(8))

    [windows] = make_loader(squares(length=4).sliding_window(3).batch(2))
    assert windows["id"].tolist() == [[0, 1, 2], [1, 2, 3]]
    documents = fb.from_dataset(datasets.documents, kwargs={"count": 70})
    [rows] = make_loader(documents.pack_sequences("tokens", 20).batch(100))
    assert rows["tokens"].ravel().tolist() == [t for i in range(70) for t in range(1, i % 7 + 2)]
    cached = squares().cache().shuffle().batch(5)
    assert digests(make_loader(cached)) == digests(fb.Loader(squares().shuffle().batch(5)))


def test_random_records_are_not_frozen(make_loader):
    with pytest.raises(fb.PipelineError, match=r"Noisy is random.* cache"):
        list(make_loader(noisy().cache().batch(4)))
    with pytest.raises(fb.PipelineError, match="random in the data set"):
        list(make_loader(noisy().map(fn.first_draw).filter("draw < 0.5").batch(4)))


def test_a_data_set_with_its_own_generator_is_reported_once(caplog):
    class Own(datasets.Squares):
        def __getitem__(self, index):
            return np.random.default_rng().random()

    with fb.Loader(fb.from_dataset(Own()).batch(4)) as loader:
        assert len([*loader, *loader]) == 12
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "Own gave two different results" in warning.message


def test_every_process_of_a_fleet_sees_a_set_in_the_same_order(service):
    pipeline = fb.from_dataset(datasets.labelled_by_set, kwargs={"length": 4000}).batch(20)
    assert len({tuple(batch["label"]) for batch in fb.Loader(pipeline, service=service)}) == 1


def test_processes_with_different_data_sets_are_reported(cluster, caplog):
    cluster.start(1, *datasets.FLAGS, "--processes", 3, env=fn.ENV)
    pipeline = fb.from_dataset(datasets.shuffled_by_chance, kwargs={"length": 50_000}).batch(50)
    list(fb.Loader(pipeline, service=cluster.address))
    [warning] = caplog.messages
    assert "is another record in one process than in another" in warning


def test_records_that_depend_on_their_neighbours_are_looked_up_alone(make_loader, caplog):
    pipeline = fb.from_dataset(datasets.PaddedTogether, kwargs={"length": 3000}).batch(100)
    lengths = [len(row) for own in make_loader(pipeline) for row in own["tokens"].to_list()]
    assert lengths == [index % 5 for index in range(3000)]
    assert all("looked up alone" in message for message in caplog.messages)


def test_a_change_that_cannot_reach_the_processes_is_reported_once(caplog):
    dataset = datasets.Noisy()
    with fb.Loader(fb.from_dataset(dataset).batch(8)) as loader:
        for start, warnings in [(0, 0), (0, 0), (1, 1), (2, 1)]:
            dataset.start = start
            assert len(list(loader)) == 3
            assert len(caplog.messages) == warnings
    assert "Noisy.start has changed" in caplog.messages[0]


def test_each_process_has_its_own_position_in_an_open_file(tmp_path):
    class Seeking(datasets.Squares):
        def __getitem__(self, index):
            file.seek(index)
            time.sleep(0.001)
            return {"id": file.read(1)[0]}

    (tmp_path / "bytes").write_bytes(bytes(range(256)))
    with open(tmp_path / "bytes", "rb", buffering=0) as file:
        loader = fb.Loader(fb.from_dataset(Seeking(256)).batch(8), processes=4)
        assert ids(loader) == list(range(256))


def test_a_collate_fn_gets_items_as_they_are(make_loader):
    pipeline = fb.from_dataset(datasets.odd_items, fields=list("abcd")).skip_errors().batch(2)
    [records] = make_loader(pipeline, collate_fn=list)
    expected = [dict(zip("abcd", item, strict=True)) for item in datasets.odd_items()]
    image = records[0].pop("a")
    assert (image.mode, image.size, image.convert("RGB").getpixel((0, 0))) == (
        "P",
        (3, 2),
        (9, 8, 7),
    )
    del expected[0]["a"]
    assert repr(records) == repr(expected)

    with pytest.raises(fb.DataError, match=r"record 1: .* a object, which cannot leave"):
        list(fb.Loader(fb.from_dataset([1, object()]).batch(2), collate_fn=list))


def test_a_collate_fn_changes_no_draw_and_gets_lists_after_other_stages():
    pipeline = noisy().shuffle().batch(24)
    [plain], [records] = fb.Loader(pipeline), fb.Loader(pipeline, collate_fn=list)
    assert plain["draws"].tolist() == [record["draws"].tolist() for record in records]
    documents = fb.from_dataset(datasets.documents(2)).select("tokens").batch(2)
    assert list(fb.Loader(documents, collate_fn=list)) == [[{"tokens": [1]}, {"tokens": [1, 2]}]]


def test_data_sets_of_one_class_and_length_share_no_cache():
    both = fb.concat([fb.from_dataset([1, 2]).cache(), fb.from_dataset([3, 4]).cache()])
    with fb.Loader(both.batch(1), prefetch=1) as loader:
        assert [ids(loader, "data") for _ in range(2)] == [[1, 2, 3, 4]] * 2


@pytest.mark.parametrize("remote", [False, True])
def test_more_calls_than_cores_wait_together(tmp_path, cluster, remote):
    callers = 6
    if remote:
        cluster.start(1, *datasets.FLAGS, "--processes", callers, env=fn.ENV)
    meeting = fb.from_dataset(datasets.Meeting, kwargs={"folder": tmp_path, "callers": callers})
    options = {"service": cluster.address} if remote else {"threads": 1, "processes": callers}
    assert ids(fb.Loader(meeting.batch(callers), timeout=30, **options)) == list(range(4 * callers))


def test_objects_never_leave_the_trainer(service, tmp_path):
    local = fb.from_dataset(datasets.Squares()).batch(4)
    with pytest.raises(fb.PipelineError, match=r"cannot import .*Squares.*module:factory"):
        len(fb.Loader(local, service=service))
    with pytest.raises(fb.PipelineError, match="holds no objects"):
        local.save(tmp_path / "p.toml")
    assert digests(pickle.loads(pickle.dumps(local))) == digests(local)
    with pytest.raises(fb.UnavailableError, match=r"may make the data set.*--allow-python"):
        len(fb.Loader(fb.from_dataset("builtins:list").batch(4), service=service, timeout=2))


def test_a_factory_goes_into_a_pipeline_file_for_the_commands(tmp_path):
    pipeline = squares(length=10, bad=()).shuffle().batch(4)
    pipeline.save(tmp_path / "p.toml")
    assert fb.load(tmp_path / "p.toml") == pipeline
    assert digests(fb.load(tmp_path / "p.toml")) == digests(pipeline)
    assert repr(pipeline).startswith("from_dataset('support.datasets:Squares', fields=")
    assert "from_dataset: 10 records\n" in pipeline.explain()
    assert list(pipeline.schema) == ["grid", "id"]
    environment = os.environ | fn.ENV | {"FOREBAY_PYTHON": sys.executable}
    shown = run("inspect", tmp_path / "p.toml", env=environment).stdout
    script = {}
    exec(shown.partition("# The file's pipeline")[2], script)  # noqa: S102
    assert script["pipeline"] == pipeline
    assert "10 records" in run("index", tmp_path / "p.toml", env=environment).stdout
    timed = run("bench", tmp_path / "p.toml", "--duration", 0.3, env=environment)
    assert "from_dataset" in timed.stdout


def test_a_worker_with_other_data_is_an_error_and_not_a_shorter_epoch(cluster):
    cluster.start(1, *datasets.FLAGS, env=fn.ENV | {"LENGTH": "24"})
    pipeline = fb.from_dataset(datasets.counted_by_environment).batch(2)
    with fb.Loader(pipeline, service=cluster.address) as loader:
        assert len(loader) == 12
        cluster.workers[0].end()
        cluster.start_worker(*datasets.FLAGS, env=fn.ENV | {"LENGTH": "20"})
        with pytest.raises(fb.DataError, match="has 20 records in one process, but had 24"):
            list(loader)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_closing_ends_the_processes_even_in_a_call():
    before = set(psutil.Process().children(recursive=True))
    with fb.Loader(squares(hang=[8]).batch(4), processes=2) as loader:
        assert ids(islice(loader, 2)) == list(range(8))
        started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) == 3
    assert not any(process.is_running() for process in started)


def test_programs_that_a_data_set_has_started_end_with_it():
    class Decoding(datasets.Squares):
        def __getitem__(self, index):
            return subprocess.Popen(["sleep", "600"]).pid

    with fb.Loader(fb.from_dataset(Decoding(2)).batch(2)) as loader:
        started = [psutil.Process(pid) for pid in ids(loader, "data")]
    eventually(lambda: all(map(is_gone, started)), "the programs to end")


TRAINER = """
import ctypes, signal, time, forebay as fb

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

class Stuck:
    def __len__(self):
        return 64
    def __getitem__(self, index):
        if index == 40:
            ctypes.PyDLL(None).sleep(600)  # with the GIL held
        return scale(index)

scale = lambda index: index * 2
batches = iter(fb.Loader(fb.from_dataset(Stuck()).batch(8), processes=2))
try:
    print(next(batches)["data"].sum(), flush=True)
    time.sleep(600)
except KeyboardInterrupt:
    print(next(batches)["data"].sum(), flush=True)
"""


@pytest.mark.parametrize("ending", ["kill", "ctrl-c"])
def test_nothing_outlives_a_script(ending):
    trainer = subprocess.Popen(
        [sys.executable, "-c", TRAINER],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        assert trainer.stdout.readline() == "56\n"
        children = psutil.Process(trainer.pid).children(recursive=True)
        assert len(children) == 3
        if ending == "kill":
            trainer.kill()
        else:
            os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.communicate(timeout=30) == ("" if ending == "kill" else "184\n", "")
        eventually(lambda: all(map(is_gone, children)), "the processes to end with their trainer")
    finally:
        trainer.kill()
