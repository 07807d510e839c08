"""What `loader.keras()` has to do on every backend. Keras picks one for a whole process."""

from itertools import islice
from unittest import mock

import keras
import numpy as np

import forebay as fb

ROWS = fb.from_arrays({"x": np.arange(14, dtype="float32")[:, None], "y": np.ones((14, 1))})
TRAIN = ROWS.shuffle().batch(4)


class Steps(keras.callbacks.Callback):
    """Notes the sum of each epoch's inputs so far, which tells the batches apart."""

    def __init__(self):
        self.epochs = []

    def on_epoch_begin(self, epoch, logs):
        self.epochs.append([])

    def on_train_batch_end(self, step, logs):
        self.epochs[-1].append(round(float(logs["total"])))


class Total(keras.metrics.Sum):
    def update_state(self, target, prediction, sample_weight=None):
        super().update_state(prediction)


def make_model(**options):
    """It passes its input on, and learns nothing."""
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mae", metrics=[Total(name="total")], **options)
    return model


def fit(inputs, **options):
    steps = Steps()
    history = make_model().fit(inputs, callbacks=[steps], shuffle=False, verbose=0, **options)
    return steps, history.history


def totals(batches):
    return np.cumsum([batch["x"].sum() for batch in batches]).tolist()


def check_fit_reads_whole_epochs_in_the_loaders_order():
    validation = fb.Loader(ROWS.batch(4)).keras("x", "y")
    inputs, plain = fb.Loader(TRAIN).keras("x", "y"), fb.Loader(TRAIN)
    steps, history = fit(inputs, epochs=3, validation_data=validation)
    assert len(inputs) == steps.params["steps"] == 4
    assert steps.epochs == [totals(plain) for _ in range(3)]
    assert history["val_total"] == [91] * 3


def check_fit_resumes_within_an_epoch():
    plain, resumed = fb.Loader(TRAIN), fb.Loader(TRAIN)
    inputs = resumed.keras("x", "y")
    plain.set_epoch(1)
    next(batches := iter(plain))
    resumed.load_state_dict(plain.state_dict())
    steps, _ = fit(inputs, initial_epoch=1, epochs=3)
    assert [epoch[:n] for epoch, n in zip(steps.epochs, (3, 4), strict=True)] == [
        totals(batches),
        totals(plain),
    ]


def saved_positions(first_batch, **options):
    """Resume a fit at a batch of an epoch of six. Returns the batches left after each step."""
    loader, left = fb.Loader(ROWS.take(12).batch(2)), []
    loader.load_state_dict(loader.state_dict() | {"position": 2 * first_batch})

    def note(*_, **__):
        left.append(loader.remaining if loader.epoch == 0 else 0)

    callback = keras.callbacks.LambdaCallback(on_train_begin=note, on_train_batch_end=note)
    model = make_model(**options)
    steps = 6 - first_batch
    inputs = loader.keras("x", "y")
    model.fit(inputs, callbacks=[callback], steps_per_epoch=steps, shuffle=False, verbose=0)
    return left


def check_the_state_counts_the_batches_that_were_trained_on():
    assert saved_positions(2) == [4, 3, 2, 1, 0]
    assert saved_positions(2, steps_per_execution=2) == [4, 2, 0]
    if keras.backend.backend() == "jax":
        # On an accelerator, Keras reads one step ahead.
        with mock.patch("jax.default_backend", return_value="gpu"):
            assert saved_positions(2) == [4, 3, 2, 1, 0]
            assert saved_positions(2, steps_per_execution=2) == [4, 2, 0]


def check_an_endless_loader_goes_on_from_epoch_to_epoch():
    endless = ROWS.shuffle().repeat().batch(4)
    steps, _ = fit(fb.Loader(endless).keras("x", "y"), epochs=2, steps_per_epoch=3)
    batches = iter(fb.Loader(endless))
    assert steps.epochs == [totals(islice(batches, 3)) for _ in range(2)]


def check_predict_keeps_order_and_the_mask_weighs_the_loss():
    model = make_model()
    predicted = model.predict(fb.Loader(ROWS.batch(4)).keras("x"), verbose=0)
    assert predicted[:, 0].tolist() == list(range(14))
    masked = fb.Loader(ROWS.batch(16, mask="valid")).keras("x", "y")
    [(_, _, weights)] = masked
    assert keras.ops.convert_to_numpy(weights).tolist() == [1] * 14 + [0] * 2
    assert np.isclose(model.evaluate(masked, verbose=0)[0], np.abs(np.arange(14) - 1).sum() / 16)


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]

if __name__ == "__main__":
    for check in CHECKS:
        check()
    print(f"{len(CHECKS)} checks passed on {keras.backend.backend()}")
