"""The data commands, on pipelines that filter, split, join, mix, balance and bucket."""

import gzip
import json
import os
import resource

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from support import functions
from support.cluster import run
from support.commands import contents, ledger, refusal, suggested, write_classes
from support.data import example, ids, numbered, write_numbered, write_tfrecord

FORMATS = ["jsonl", "gzip", "parquet"]
PIPELINES = {
    "filter": lambda a, _: a.filter("score >= 3 AND lang != 'de'"),
    "split": lambda a, _: a.shuffle().random_split([0.7, 0.3], seed=4)[1].skip(5).take(50),
    "split by": lambda a, _: a.random_split([0.5, 0.5], by="user")[0],
    "windows": lambda a, _: a.select("id", "user").sliding_window(3, stride=2, by="user"),
    "concat": lambda a, b: fb.concat([b.take(20).repeat(2), a.filter("score = 1")]).with_index(),
    "shuffled concat": lambda a, b: fb.concat([a, b]).filter("score < 5").shuffle(),
    "mix": lambda a, b: fb.mix(
        {"a": a.shuffle(), "b": b.take(9).repeat()}, {"a": 3, "b": 1}, length=160, source="input"
    ),
    "balance": lambda a, _: a.balance("lang").shuffle(),
    "bucket": lambda a, _: a.shuffle().bucket("tokens", 16),
}


def table(folder, kind, first=0, records=300):
    """Two shards of records with a running `id`, and the pipeline that reads them."""
    folder.mkdir(exist_ok=True)
    for shard, numbers in enumerate(np.array_split(np.arange(first, first + records), 2)):
        rows = [
            {
                "id": n,
                "score": n % 7,
                "user": n // 10,
                "lang": "de" if n % 5 == 0 else "en",
                "tokens": list(range(1 + n * 7 % 13)),
            }
            for n in numbers.tolist()
        ]
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{shard}.pq", row_group_size=64)
        elif kind == "gzip":
            (folder / f"{shard}.jsonl.gz").write_bytes(gzip.compress(lines))
        else:
            (folder / f"{shard}.jsonl").write_bytes(lines)
    return fb.read_parquet(folder) if kind == "parquet" else fb.read_jsonl(folder)


def tables(tmp_path, kind="jsonl"):
    """One data set in the format `kind`, and a smaller one in the next format."""
    other = FORMATS[FORMATS.index(kind) - 1]
    return table(tmp_path / "a", kind), table(tmp_path / "b", other, 1000, 100)


def saved(pipeline, tmp_path):
    pipeline.save(tmp_path / "p.toml")
    return tmp_path / "p.toml"


def records(pipeline, **options):
    """An epoch's records as plain values, with strings as the bytes that an Example holds."""

    def plain(value):
        return value.encode() if isinstance(value, str) else np.asarray(value).tolist()

    rows = []
    for batch in fb.Loader(pipeline.batch(64), **options):
        columns = [own.to_list() if isinstance(own, fb.Ragged) else own for own in batch.values()]
        for values in zip(*columns, strict=True):
            rows.append(dict(zip(batch, map(plain, values), strict=True)))
    return rows


def unpacked(folder):
    features = {}
    for field in ledger(folder)["fields"]:
        name = field["name"]
        features[name] = fb.VarLen("bytes" if name == "lang" else "int64")
    rows = records(fb.read_tfrecord(folder).parse_example(features))
    return [{name: flat(value) for name, value in row.items()} for row in rows]


def flat(value):
    return np.ravel(value).tolist()


def expected(pipeline, **options):
    return [{name: flat(own) for name, own in row.items()} for row in records(pipeline, **options)]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.iterdir()}


def python_module(tmp_path, threshold):
    """The environment of a command that can import `rules:keep`, which logs its calls."""
    (tmp_path / "rules.py").write_text(
        "def keep(record):\n"
        f"    with open({str(tmp_path / 'calls')!r}, 'a') as log:\n"
        "        log.write('.')\n"
        f"    return record['score'] >= {threshold}\n"
    )
    path = os.pathsep.join([str(tmp_path), functions.ENV["PYTHONPATH"]])
    return os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", PIPELINES)
def test_pack_writes_what_a_loader_gives(tmp_path, name, kind):
    pipeline, out = PIPELINES[name](*tables(tmp_path, kind)), tmp_path / "out"
    path = saved(pipeline.batch(7).repeat(), tmp_path)
    done = run("pack", path, "-o", out, "--seed", 3, "--shard-size", "4KiB")
    wanted = expected(pipeline, seed=3)
    assert len(wanted) >= 50
    assert unpacked(out) == wanted
    assert "skipped" not in done.stdout
    assert ("only the first epoch" in done.stderr) == (name in ("mix", "balance"))


@pytest.mark.parametrize("name", [name for name in PIPELINES if name != "bucket"])
def test_shuffling_a_pack_changes_only_its_order(tmp_path, name):
    pipeline, out = PIPELINES[name](*tables(tmp_path, "gzip")), tmp_path / "out"
    run("pack", saved(pipeline, tmp_path), "-o", out, "--shuffle")
    packed, wanted = ([row["id"] for row in own] for own in (unpacked(out), expected(pipeline)))
    assert packed != wanted
    assert sorted(packed) == sorted(wanted)


@pytest.mark.parametrize("case", ["filter", "filter --shuffle", "mix", "balance", "bucket"])
def test_an_interrupted_pack_continues_to_the_same_bytes(tmp_path, case):
    stage, *flags = case.split()

    def write(size):
        blobs = (b"x" * size(n) for n in range(12_000))
        examples = [example(id=n, odd=n % 2, blob=blob) for n, blob in enumerate(blobs)]
        source = write_tfrecord(tmp_path / "a.tfrecord", examples)
        rows = fb.read_tfrecord(source).parse_example().filter("id % 10 != 3")
        halves = {"even": rows.filter("odd = 0"), "odd": rows.filter("odd = 1").shuffle()}
        return {
            "filter": rows,
            "mix": fb.mix(halves, {"even": 1, "odd": 1}),
            "balance": rows.balance("odd").shuffle(),
            "bucket": rows.shuffle().bucket("id", 50),
        }[stage]

    # The 9,000th record, which is past the first chunks, is made too large for the file size limit.
    command = ["pack", tmp_path / "p.toml", "--shard-size", "64KiB", *flags, "-o"]
    saved(write(lambda _: 10), tmp_path)
    run(*command, tmp_path / "trial")
    large = ids(fb.Loader(numbered(tmp_path / "trial").batch(1000)))[9000]
    saved(write(lambda n: 200_000 if n == large else 10), tmp_path)
    run(*command, tmp_path / "fresh")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000,) * 2)

    refusal(*command, tmp_path / "out", preexec_fn=limit)
    assert "continuing after" in run(*command, tmp_path / "out").stdout
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_changed_pipeline_does_not_continue_a_pack(tmp_path):
    a, b = tables(tmp_path)

    def command(condition="score > 2", weight=1, part=0):
        inputs = {"a": a.filter(condition), "b": b.random_split([0.5, 0.5])[part]}
        return "pack", saved(fb.mix(inputs, {"a": 1, "b": weight}), tmp_path), "-o", tmp_path / "o"

    run(*command())
    assert "nothing to do" in run(*command()).stdout
    for change in {"condition": "score < 4"}, {"weight": 2}, {"part": 1}:
        assert "other data" in refusal(*command(**change))
    assert "other data" in refusal(*command(), "--shuffle")
    table(tmp_path / "b", "parquet", 2000, 100)
    assert "other data" in refusal(*command())


def test_pack_runs_a_predicate_and_notices_a_change_of_its_code(tmp_path):
    path = saved(table(tmp_path / "a", "gzip").filter("rules:keep"), tmp_path)
    command = ["pack", path, "-o", tmp_path / "out"]
    run(*command, env=python_module(tmp_path, 5))
    assert [row["id"] for row in unpacked(tmp_path / "out")] == [
        [n] for n in range(300) if n % 7 >= 5
    ]
    assert "other data" in refusal(*command, env=python_module(tmp_path, 4))


def test_pack_refuses_what_it_cannot_freeze(tmp_path):
    a, b = tables(tmp_path)
    write_classes(tmp_path / "photos")
    photos = fb.read_image_folder(tmp_path / "photos").decode_image("image")
    endless = fb.mix({"a": a.repeat(), "b": b.repeat()}, {"a": 1, "b": 1})
    for pipeline, words in [
        (fb.concat([photos, photos.random_flip("image")]), "input 1: random_flip (stage 2)"),
        (fb.mix({"x": fb.concat([a.map(functions.same)])}, {"x": 1}), 'input "x": input 0: map'),
        (endless, "give mix a length"),
    ]:
        assert words in refusal("pack", saved(pipeline, tmp_path), "-o", tmp_path / "out")
    path = saved(a.bucket("tokens"), tmp_path)
    assert "undo the buckets" in refusal("pack", path, "-o", tmp_path / "out", "--shuffle")
    assert not (tmp_path / "out").exists()
    done = run("pack", saved(endless.take(30), tmp_path), "-o", tmp_path / "out")
    assert "packed 30 records" in done.stdout


def test_pack_copies_tfrecords_and_spares_every_input(tmp_path):
    one, other = (write_numbered(tmp_path / name, [40, 20]) for name in ("one", "other"))
    both = fb.concat([fb.read_tfrecord(one), fb.read_tfrecord(other).skip(7)])
    part, out = both.random_split([0.5, 0.5])[1], tmp_path / "out"
    assert "inside the source" in refusal("pack", saved(part, tmp_path), "-o", other / "packed")
    run("pack", tmp_path / "p.toml", "-o", out)
    assert ledger(out)["fields"] == []
    copies, originals = (next(iter(fb.Loader(p.batch(999)))) for p in (fb.read_tfrecord(out), part))
    assert copies["record"] == originals["record"]

    path = saved(fb.concat([fb.read_tfrecord(one), fb.read_tfrecord(out)]), tmp_path)
    assert "holds the source" in refusal("pack", path, "-o", out, "--overwrite")
    (out / "forebay-pack.json").write_text(json.dumps(ledger(out) | {"complete": False}))
    assert "unfinished" in refusal("pack", path, "-o", tmp_path / "again")


def test_pack_keeps_the_shapes_and_classes_of_all_inputs(tmp_path):
    write_classes(tmp_path / "photos", each=2)
    photos = fb.read_image_folder(tmp_path / "photos").decode_image("image")
    both = fb.concat([photos.resize("image", (8, 9)), photos])
    run("pack", saved(both, tmp_path), "-o", tmp_path / "out")
    (batch,) = fb.Loader(fb.read_tfrecord(tmp_path / "out").parse_example().batch(8))
    images = [record["image"] for record in both]
    assert batch["image"] == [image.tobytes() for image in images]
    assert batch["image.shape"].tolist() == [list(image.shape) for image in images]
    assert ledger(tmp_path / "out")["classes"] == ["cat", "dog"]

    write_classes(tmp_path / "birds", ["emu", "owl"], each=2)
    clash = fb.concat([fb.read_image_folder(tmp_path / name) for name in ("photos", "birds")])
    done = run("pack", saved(clash, tmp_path), "-o", tmp_path / "clash")
    assert "different classes" in done.stderr
    assert ledger(tmp_path / "clash")["classes"] == []


def test_pack_reports_the_bad_records_of_any_input(tmp_path):
    (tmp_path / "a.csv").write_text("id,n\n0,5\n1,6\n")
    (tmp_path / "b.csv").write_text("id,n\n2,7\n3\n4,8\n")
    a, b = (fb.read_csv(tmp_path / name) for name in ("a.csv", "b.csv"))
    command = ["pack", tmp_path / "p.toml", "-o", tmp_path / "out"]
    saved(fb.concat([a, b]), tmp_path)
    assert "b.csv, record 1" in refusal(*command)
    saved(fb.concat([a, b.skip_errors()]), tmp_path)
    assert "skipped 1 bad record" in run(*command).stdout
    assert [row["id"] for row in unpacked(tmp_path / "out")] == [[0], [1], [2], [4]]


def everything(a, b):
    """A pipeline with each kind of measuring pass."""
    first = a.filter("score >= 3").random_split([0.5, 0.5], by="user")[1].balance("lang")
    windows = b.select("id", "user").sliding_window(4, by="user").select("user")
    inputs = {"first": first.select("tokens"), "second": b.select("tokens")}
    return fb.mix(inputs, {"first": 1, "second": 2}).shuffle().bucket("tokens", 8), windows


@pytest.mark.parametrize("kind", FORMATS)
def test_a_loader_opens_without_records_after_index(tmp_path, kind):
    place, pipelines, output = tmp_path / "indexes", everything(*tables(tmp_path, kind)), ""
    for pipeline in pipelines:
        output += run("index", saved(pipeline, tmp_path), "-o", place).stdout
    lengths, before = [len(pipeline) for pipeline in pipelines], stamps(place)
    kept = sum(n % 7 >= 3 for n in range(300))
    for line in [
        "indexed 400 records in 4 shards",
        f'input "first": filter keeps {kept} of 300 records',
        'input "first": balance finds "de" in',
        'input "second": bucket has the lengths of 100 records',
        f"an epoch has {lengths[0]} records",
        "sliding_window makes 70 windows from 100 records",
        f"the measurements are in {place}",
    ]:
        assert line in output

    # With the same size and time, a file passes for the one that was indexed.
    for path in [*(tmp_path / "a").iterdir(), *(tmp_path / "b").iterdir()]:
        status = path.stat()
        with open(path, "r+b") as file:
            file.write(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [len(fb.Loader(pipeline, index=place)) for pipeline in pipelines] == lengths
    assert stamps(place) == before


def test_index_keeps_a_predicates_result_only_with_a_version(tmp_path):
    rows, env = table(tmp_path / "a", "jsonl"), python_module(tmp_path, 6)
    done = run("index", saved(rows.filter("rules:keep"), tmp_path), env=env)
    assert "filter (stage 1): it depends on Python code with no version" in done.stderr
    assert "filter keeps 42 of 300 records" in done.stdout
    assert "the measurements are in" not in done.stdout

    path = saved(rows.filter("rules:keep", version=1), tmp_path)
    assert "no version" not in run("index", path, env=env).stderr
    (tmp_path / "calls").unlink()
    run("bench", path, "--duration", "0", env=env)
    assert not (tmp_path / "calls").exists()


def test_index_fails_if_measurements_cannot_be_stored(tmp_path):
    write_classes(tmp_path / "photos")
    path = saved(fb.read_image_folder(tmp_path / "photos").filter("label = 1"), tmp_path)
    assert "measurements could not be kept" in refusal("index", path, "-o", path / "x")
    output = run("index", path, "-o", tmp_path / "indexes").stdout
    assert "needs no index" in output
    assert "filter keeps 4 of 8 records" in output


def test_index_counts_shared_shards_once_and_warns_of_an_empty_view(tmp_path):
    rows = table(tmp_path / "a", "jsonl")
    done = run("index", saved(fb.concat([rows, rows.filter("score > 9")]), tmp_path))
    assert "indexed 300 records in 2 shards" in done.stdout
    assert "keeps none of the 300 records" in done.stderr


@pytest.mark.parametrize("name", PIPELINES)
def test_inspect_prints_the_same_pipeline_and_its_length(tmp_path, name):
    pipeline = PIPELINES[name](*tables(tmp_path, "parquet"))
    path = saved(pipeline, tmp_path)
    assert suggested(path) == pipeline
    assert f"an epoch has {len(records(pipeline))} records" in run("inspect", path).stdout


def test_inspect_describes_each_source_of_nested_inputs(tmp_path):
    a, b = tables(tmp_path, "gzip")
    features = {"id": fb.FixedLen([], "int64")}
    examples = fb.read_tfrecord(write_numbered(tmp_path / "c", [9])).parse_example(features)
    tabular = fb.concat([a.balance("score", dict.fromkeys(range(7), 1.5)), b]).select("id")
    odd = 'a "b"\n\x1b'
    schedule = [(0, {odd: 1, "c": 0}), (50, {odd: 1, "c": 2.5})]
    pipeline = fb.mix({odd: tabular, "c": examples}, schedule, length=90).batch(8)
    output = run("inspect", saved(pipeline, tmp_path), "-o", tmp_path / "copy.toml").stdout
    assert "\x1b" not in output
    assert ", input 1\nformat   jsonl\n" in output
    assert 'input "c"\nformat   tfrecord\n' in output
    assert output.count("fields, and the first record") == 3
    assert "12 steps of up to 8 records" in output
    assert suggested(tmp_path / "p.toml") == fb.load(tmp_path / "copy.toml") == pipeline


def test_inspect_runs_no_code_and_shows_the_fields_despite_a_mistake(tmp_path):
    rows = table(tmp_path / "a", "jsonl")
    path = saved(rows.filter("rules:keep", version="v1").map(functions.draw), tmp_path)
    assert "`forebay index`" in run("inspect", path, env=python_module(tmp_path, 1)).stdout
    assert not (tmp_path / "calls").exists()
    assert suggested(path) == rows.filter("rules:keep", version="v1").map("support.functions:draw")
    done = run("inspect", saved(rows.filter("scor > 1"), tmp_path), check=False)
    assert (done.returncode, "scor" in done.stderr, "tokens" in done.stdout) == (1, True, True)


def preview(tmp_path, pipeline, *flags):
    run("preview", saved(pipeline, tmp_path), "-o", tmp_path / "grid.png", *flags)
    with Image.open(tmp_path / "grid.png") as grid:
        return np.asarray(grid).astype(int), grid.text["Description"].split("\n")


def test_preview_undoes_the_conversions_of_inputs(tmp_path):
    write_classes(tmp_path / "photos")
    photos = fb.read_image_folder(tmp_path / "photos")
    cats, dogs = (
        photos.filter(f"label = {n}").decode_image("image").resize("image", (160, 160))
        for n in (0, 1)
    )

    def mixed(first, second):
        return fb.mix({"cats": first, "dogs": second}, {"cats": 1, "dogs": 3}).batch(2)

    def normalized(rows, std=0.25):
        return rows.normalize("image", 0.5, std).channels_first("image")

    batches = list(fb.Loader(mixed(cats, dogs)))
    grid, labels = preview(tmp_path, mixed(normalized(cats), normalized(dogs)))
    wanted = [f"label: {n} {['cat', 'dog'][n]}" for n in ids(batches, "label")]
    assert [label.split(";")[0] for label in labels] == wanted
    assert np.abs(grid[8:168, 8:168] - batches[0]["image"][0]).max() <= 1

    grid, _ = preview(tmp_path, mixed(normalized(cats), normalized(dogs, std=2)))
    picture = grid[8:168, 8:168]
    assert np.corrcoef(picture.ravel(), batches[0]["image"][0].ravel())[0, 1] > 0.99
    assert np.ptp(picture) > 200


def test_preview_draws_a_window_as_a_row_of_pictures(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (5, 160, 160), np.uint8)
    np.savez(tmp_path / "a.npz", frame=frames)
    grid, labels = preview(tmp_path, fb.read_numpy(tmp_path / "a.npz").sliding_window(3))
    assert len(labels) == 3
    np.testing.assert_array_equal(grid[8:168, 8:488, 0], np.hstack(frames[:3]))


@pytest.mark.parametrize("kind", FORMATS)
def test_bench_counts_records_and_shares(tmp_path, kind, service):
    a, b = tables(tmp_path, kind)
    pipeline = fb.mix({"a": a.filter("score > 2"), "b": b}, {"a": 3, "b": 1}, length=80).batch(8)
    command = ["bench", saved(pipeline, tmp_path), "--duration", "50ms"]
    result = json.loads(run(*command, "--json").stdout)
    assert result["records"] == 8 * result["batches"] > 0
    assert result["shares"] == {"a": 0.75, "b": 0.25}
    assert 'shares: 75.0% from "a", 25.0% from "b"' in run(*command, "--service", service).stdout
    assert "no batches" in refusal("bench", saved(a.filter("score > 9").batch(2), tmp_path))
