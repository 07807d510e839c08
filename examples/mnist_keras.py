"""Trains a small network on MNIST with Keras: python mnist_keras.py TRAIN.npz TEST.npz

Each file has the arrays `image` (uint8, N x 28 x 28) and `label`. To make them:

    train, test = keras.datasets.mnist.load_data()
    numpy.savez("train.npz", image=train[0], label=train[1])
    numpy.savez("test.npz", image=test[0], label=test[1])
"""

import argparse

import keras

import forebay as fb


def make_model():
    layers = keras.layers
    model = keras.Sequential(
        [layers.Flatten(), layers.Dense(128, activation="relu"), layers.Dense(10, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args(arguments)

    def digits(path):
        return fb.read_numpy(path).cast("image", "float32", scale=1 / 255)

    train = fb.Loader(digits(args.train).shuffle().batch(128))
    test = fb.Loader(digits(args.test).batch(512))

    model = make_model()
    model.fit(train.keras("image", "label"), epochs=args.epochs, shuffle=False, verbose=2)
    _, accuracy = model.evaluate(test.keras("image", "label"), verbose=0)
    print(f"test accuracy: {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
