"""TFRecord and parse_example, value by value against TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import forebay as fb
from support import data
from support.sources import comparable, read_columns, shared

KINDS = {"int64_list": "int64", "float_list": "float32", "bytes_list": "bytes"}
DTYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}


def records_by_tensorflow(path):
    compression = "GZIP" if path.read_bytes()[:2] == b"\x1f\x8b" else ""
    batches = tf.data.TFRecordDataset(str(path), compression).batch(4096).as_numpy_iterator()
    return [record for batch in batches for record in batch]


def parsed_by_tensorflow(records, features):
    def translate(feature):
        if isinstance(feature, fb.VarLen):
            return tf.io.RaggedFeature(DTYPES[feature.dtype])
        return tf.io.FixedLenFeature(feature.shape, DTYPES[feature.dtype], feature.default)

    parsed = tf.io.parse_example(records, {name: translate(f) for name, f in features.items()})
    return {
        name: value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy().tolist()
        for name, value in parsed.items()
    }


def assert_parses_alike(path, records, features):
    found = read_columns(fb.read_tfrecord(path).parse_example(features))
    assert comparable(found) == comparable(parsed_by_tensorflow(records, features)), path


def features_of(records):
    """Every feature that has a kind in some record, as a VarLen."""
    maps = (tf.train.SequenceExample.FromString(record).context.feature for record in records)
    kinds = ((name, f.WhichOneof("kind")) for features in maps for name, f in features.items())
    return {name: fb.VarLen(KINDS[kind]) for name, kind in kinds if kind}


def feature_list(record, name):
    """The values of all its steps."""
    steps = tf.train.SequenceExample.FromString(record).feature_lists.feature_list[name].feature
    return [value for step in steps for value in getattr(step, step.WhichOneof("kind")).value]


def write(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def features(**lists):
    """Features named for their kind by their first letter. None leaves the kind unset."""
    names = {"i": "int64_list", "f": "float_list", "b": "bytes_list"}
    return {
        "feature": {
            name: {} if values is None else {names[name[0]]: {"value": values}}
            for name, values in lists.items()
        }
    }


def example(**lists):
    return tf.train.Example(features=features(**lists)).SerializeToString()


def random_examples(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        ints = (rng.integers(-(2**63), 2**63, 20) >> rng.integers(0, 64, 20)).tolist()
        floats = [*rng.normal(size=7).tolist(), np.nan, np.inf]
        length, blobs = rng.integers(0, 10), [rng.bytes(n) for n in rng.integers(0, 200, 9)]
        lists = {"i": ints[:1], "i6": ints[1:7], "f": floats[:1], "b": blobs[:1], "b2": blobs[1:3]}
        lists |= {"is": ints[:length], "fs": floats[:length], "bs": blobs[:length]}
        lists |= [{}, {"i?": None, "f?": None}, {"i?": [7], "f?": [1, 2], "b?": [b""]}][length % 3]
        yield example(**lists)


GIVEN = {
    "i": fb.FixedLen([], "int64"),
    "i6": fb.FixedLen([2, 3], "int64"),
    "f": fb.FixedLen([1], "float32"),
    "b": fb.FixedLen([], "bytes"),
    "b2": fb.FixedLen([2], "bytes"),
    "is": fb.VarLen("int64"),
    "fs": fb.VarLen("float32"),
    "bs": fb.VarLen("bytes"),
    "i?": fb.FixedLen([], "int64", -1),
    "f?": fb.FixedLen([2], "float32", [0.5, 0.25]),
    "b?": fb.FixedLen([], "bytes", b"\xff"),
    "never": fb.VarLen("int64"),
}


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_records_that_tensorflow_wrote(compression, tmp_path):
    records = [b"", b"not an Example", np.random.default_rng(0).bytes(700_000), b"\x1f\x8b"]
    for shard, part in enumerate([records, [], records[::-1]]):
        write(tmp_path / f"part-{shard}", part, compression)
    assert read_columns(fb.read_tfrecord(tmp_path)) == {"record": records + records[::-1]}


def test_lengths_that_look_like_compression(tmp_path):
    for length in (0x8B1F, 0x9C78, 0x0178, 0x088B1F):
        path = write(tmp_path / str(length), [bytes(length)])
        assert read_columns(fb.read_tfrecord(path)) == {"record": [bytes(length)]}


def test_given_features(tmp_path):
    records = list(random_examples(300))
    assert_parses_alike(write(tmp_path / "a", records), records, GIVEN)


def test_inferred_features(tmp_path):
    records = list(random_examples(300))
    found = read_columns(fb.read_tfrecord(write(tmp_path / "a", records)).parse_example())
    fixed = {"i6": fb.FixedLen([6], "int64"), "f": fb.FixedLen([], "float32")}
    expected = features_of(records) | fixed | {name: GIVEN[name] for name in "ib"}
    assert list(found) == sorted(expected)
    assert comparable(found) == comparable(parsed_by_tensorflow(records, expected))


def test_encodings_that_other_writers_use(tmp_path):
    def entry(name, feature):
        return data.field(1, data.field(1, name) + data.field(2, feature))

    ints = entry(b"is", data.field(3, b"".join(b"\x08" + data.varint(i) for i in (1, -2, 300))))
    floats = entry(
        b"fs", data.field(2, b"".join(b"\x0d" + np.float32(f).tobytes() for f in (1, 2)))
    )
    records = [data.field(1, ints + floats), data.field(1, floats + ints), b""]
    records.append(example(**{"is": [1], "fs": [3]}) + example(**{"is": [2, 3]}))
    assert_parses_alike(write(tmp_path / "a", records), records, features_of(records))


def test_the_context_of_a_sequence_example(tmp_path):
    steps = {"feature_list": {"i": {"feature": [{"int64_list": {"value": [9]}}] * 3}}}
    examples = (
        tf.train.SequenceExample(context=features(i=[i], fs=[0.5] * i), feature_lists=steps)
        for i in range(5)
    )
    records = [example.SerializeToString() for example in examples]
    specs = {"i": tf.io.FixedLenFeature([], tf.int64), "fs": tf.io.RaggedFeature(tf.float32)}
    context = tf.io.parse_sequence_example(records, specs)[0]
    found = read_columns(fb.read_tfrecord(write(tmp_path / "a", records)).parse_example())
    assert found == {"i": context["i"].numpy().tolist(), "fs": context["fs"].to_list()}


@pytest.mark.parametrize(
    "lists", [{}, {"i": None}, {"i": []}, {"i": [1, 2]}], ids=["absent", "no kind", "empty", "long"]
)
def test_what_tensorflow_refuses_is_a_bad_record(lists, tmp_path):
    records, given = [example(i=[1]), example(**lists)], {"i": GIVEN["i"]}
    with pytest.raises(tf.errors.InvalidArgumentError):
        parsed_by_tensorflow(records, given)
    with pytest.raises(fb.DataError, match=r'record 1: .*"i"'):
        read_columns(fb.read_tfrecord(write(tmp_path / "a", records)).parse_example(given))


def test_samples():
    for path in shared("tfrecord/**/*.*") + shared("cifar10/*.tfrecord"):
        records, rows = records_by_tensorflow(path), fb.read_tfrecord(path)
        assert read_columns(rows) == {"record": records}, path
        if "fastq" in path.name:
            with pytest.raises(fb.DataError, match="Example"):
                read_columns(rows.parse_example())
            continue
        given = features_of(records)
        assert_parses_alike(path, records, given)
        records, rows = records[:4096], rows.take(4096)  # as far as inference looks
        given = features_of(records)
        inferred = {
            name: [value if isinstance(value, list) else [value] for value in values]
            for name, values in read_columns(rows.parse_example()).items()
        }
        for name in inferred.keys() - given.keys():
            found = [np.ravel(steps).tolist() for steps in inferred.pop(name)]
            assert found == [feature_list(record, name) for record in records], path
        assert comparable(inferred) == comparable(parsed_by_tensorflow(records, given)), path


def test_feature_lists_are_those_of_parse_sequence_example(tmp_path):
    example = tf.train.SequenceExample()
    lists = example.feature_lists.feature_list
    for step in range(3):
        lists["n"].feature.add().int64_list.value.append(-step)
        lists["x"].feature.add().float_list.value.extend([step, 0.5])
        lists["s"].feature.add().bytes_list.value.append(b"a" * step)
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        writer.write(example.SerializeToString())
    kinds = {"n": ("int64", []), "x": ("float32", [2]), "s": ("bytes", [])}
    theirs = {
        name: tf.io.FixedLenSequenceFeature(shape, dtype.replace("bytes", "string"))
        for name, (dtype, shape) in kinds.items()
    }
    _, expected = tf.io.parse_single_sequence_example(example.SerializeToString(), None, theirs)
    ours = {name: fb.FeatureList(*kind) for name, kind in kinds.items()}
    [batch] = fb.read_tfrecord(tmp_path).parse_example(ours).batch(1).head()
    for name in kinds:
        assert batch[name].to_list() == [expected[name].numpy().tolist()]


@pytest.mark.parametrize("buckets", [1, 1000, 2**63 - 1])
def test_hash_is_tensorflows(buckets):
    rng = np.random.default_rng(0)
    # The hash has a case for each range of lengths, up to 64 bytes and past it.
    strings = [rng.bytes(length) for length in range(300)]
    numbers = rng.integers(-(2**63), 2**63, 300) >> rng.integers(0, 64, 300)
    rows = fb.from_arrays({"string": strings, "number": numbers})
    [batch] = rows.hash("string", buckets).hash("number", buckets).batch(300)
    for name, values in {"string": strings, "number": tf.strings.as_string(numbers)}.items():
        expected = tf.strings.to_hash_bucket_fast(values, buckets)
        assert batch[name].tolist() == expected.numpy().tolist()
