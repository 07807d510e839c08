"""`loader.keras()` and `loader.as_tf_dataset()`."""

import sys
import tarfile
from itertools import islice

import keras
import numpy as np
import pytest
import tensorflow as tf

import forebay as fb
from support import data, keras_checks
from support.keras_checks import CHECKS, ROWS, TRAIN
from support.trainers import python


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_tensorflow(check):
    assert keras.backend.backend() == "tensorflow"
    check()


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_on_another_backend(backend):
    output = python(keras_checks.__file__, KERAS_BACKEND=backend).stdout
    assert f"{len(CHECKS)} checks passed on {backend}" in output
    assert "from its start again" not in output


def test_an_unknown_keras_warns_once(monkeypatch, caplog):
    fb.Loader(TRAIN).keras("x", "y")
    assert "private parts" not in caplog.text
    monkeypatch.setattr(keras, "__version__", "4.0.0")
    for _ in range(2):
        assert len(fb.Loader(TRAIN).keras("x", "y")) == 4
    assert caplog.text.count("this is Keras 4.0.0; install 3.16") == 1


def test_only_the_other_backends_need_keras_private_adapter(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras.src.trainers.data_adapters.data_adapter", None)
    monkeypatch.delitem(sys.modules, "forebay._keras_adapter", raising=False)
    assert len(fb.Loader(TRAIN).keras("x", "y")) == 4
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(fb.PipelineError, match=r"pip install 'keras==3\.16\.\*'"):
        fb.Loader(TRAIN).keras("x", "y")


def test_fields_are_arranged_as_named_and_mistakes_are_refused():
    loader = fb.Loader(ROWS.with_index().batch(4))
    x, y, weights = loader.keras({"a": "x"}, ["y", "index"], sample_weight="index").element_spec
    assert x == {"a": tf.TensorSpec([None, 1], tf.float32)}
    assert [spec.dtype for spec in (*y, weights)] == [tf.float64, tf.int64, tf.float32]
    assert len(list(loader.synthetic(steps=9).keras("x", "y"))) == 9
    with pytest.raises(fb.PipelineError, match="no field 'image'; the fields are 'x', 'y'"):
        loader.keras("image", "y")
    with pytest.raises(fb.PipelineError, match="add batch"):
        fb.Loader(ROWS).keras("x", "y")
    with pytest.raises(fb.PipelineError, match="leave out output="):
        fb.Loader(TRAIN, output="jax").keras("x", "y")


def test_a_data_set_has_a_length_and_a_new_epoch_each_time():
    loader, plain = fb.Loader(TRAIN), fb.Loader(TRAIN)
    dataset = loader.as_tf_dataset()
    assert len(dataset) == 4
    for _ in range(2):
        assert data.ids(dataset.as_numpy_iterator(), "x") == data.ids(plain, "x")
    next(batches := iter(dataset))
    next(iter(plain))
    assert loader.state_dict() == plain.state_dict()  # nothing was read ahead
    assert len(list(batches)) == 3

    endless = fb.Loader(ROWS.repeat().batch(4)).as_tf_dataset()
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
    assert len(list(islice(endless, 9))) == 9


def test_the_element_spec_fixes_what_the_pipeline_fixes(tmp_path):
    images = data.decoded(data.write_images(tmp_path, [data.picture(i) for i in range(5)]))
    cropped = images.random_resized_crop("image", (8, 6))
    cases = [
        (cropped.batch(2), [None, 8, 6, 3]),
        (cropped.batch(2, drop_remainder=True), [2, 8, 6, 3]),
        (cropped.skip_errors().batch(2, drop_remainder=True), [None, 8, 6, 3]),
        (cropped.channels_first("image").batch(2, mask="valid"), [2, 3, 8, 6]),
        (cropped, [8, 6, 3]),
        (images.batch(2, pad={"image": 0}), [None, None, None, 3]),
        (images.resize("image", 8).channels_first("image").batch(1), [None, 3, None, None]),
    ]
    for pipeline, shape in cases:
        dataset = fb.Loader(pipeline.rename({"image": "x"})).as_tf_dataset()
        assert dataset.element_spec["x"] == tf.TensorSpec(shape, tf.uint8)
        assert dataset.element_spec["label"] == tf.TensorSpec(shape[:-3], tf.int64)
        for got, expected in zip(dataset, fb.Loader(pipeline), strict=True):
            assert np.array_equal(got["x"], expected["image"])


def test_images_of_one_size_need_no_resize_to_have_a_shape(tmp_path):
    images = data.decoded(data.write_images(tmp_path, [data.picture(0, (8, 6))] * 4))
    assert fb.Loader(images.batch(2)).as_tf_dataset().element_spec["image"].shape == [None, 6, 8, 3]


def test_a_state_saved_after_a_loop_over_the_data_set_is_the_next_epochs():
    rows = fb.from_arrays({"id": np.arange(8)}).shuffle().batch(4)
    loader, resumed = fb.Loader(rows), fb.Loader(rows)
    assert len(list(loader.as_tf_dataset())) == 2
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.epoch, len(list(resumed.as_tf_dataset()))) == (1, 2)


def test_strings_ragged_fields_and_bfloat16_become_tensorflows_own():
    offsets = np.array([0, 1, 1, 3])
    words, tags = fb.Ragged(np.arange(3), offsets), fb.Ragged(["a", "b", "é"], offsets)
    fields = {"words": words, "tags": tags, "blob": [b"a\0", b"", b"\xff"], "x": np.ones(3)}
    rows = fb.from_arrays(fields).cast("x", "bfloat16")
    dataset = fb.Loader(rows.batch(3)).as_tf_dataset()
    assert dataset.element_spec == {
        "words": tf.RaggedTensorSpec([None, None], tf.int64),
        "tags": tf.RaggedTensorSpec([None, None], tf.string),
        "blob": tf.TensorSpec([None], tf.string),
        "x": tf.TensorSpec([None], tf.bfloat16),
    }
    [batch] = list(dataset)
    assert batch["words"].to_list() == [[0], [], [1, 2]]
    assert batch["tags"].to_list() == [[b"a"], [], [b"b", "é".encode()]]
    assert batch["blob"].numpy().tolist() == fields["blob"]

    padded = fb.Loader(rows.batch(2, pad={"words": -1}, mask="valid")).as_tf_dataset()
    assert padded.element_spec["words"] == tf.TensorSpec([2, None], tf.int64)
    assert [batch["words"].shape for batch in padded] == [(2, 1), (2, 2)]
    records = fb.Loader(rows).as_tf_dataset()
    assert [record["words"].numpy().tolist() for record in records] == words.to_list()


def test_a_shape_that_the_pipeline_does_not_show_can_be_given(tmp_path):
    for rows in (1, 2):
        np.save(tmp_path / f"{rows}.npy", np.ones((rows, 3)))
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        for rows in (1, 2):
            shard.add(tmp_path / f"{rows}.npy", f"{rows}.npy")
    loader = fb.Loader(fb.read_webdataset(tmp_path / "a.tar").batch(1))
    with pytest.raises(tf.errors.OpError, match=r"pass shapes=\{'npy'"):
        list(loader.as_tf_dataset())
    dataset = loader.as_tf_dataset(shapes={"npy": (None, 3)})
    assert [batch["npy"].shape for batch in dataset] == [(1, 1, 3), (1, 2, 3)]
