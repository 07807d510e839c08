"""Fits a logistic regression to CSV files with JAX: python tabular_jax.py CSV TARGET FEATURE...

TARGET is a column of class numbers from 0. The features are numeric columns, and may have gaps.
"""

import argparse

import jax
import jax.numpy as jnp

import forebay as fb


def predict(model, x):
    return jnp.nan_to_num(x) @ model["weights"] + model["bias"]


def loss(model, batch):
    scores = jax.nn.log_softmax(predict(model, batch["x"]))
    losses = -jnp.take_along_axis(scores, batch["y"][:, None], 1)[:, 0]
    return jnp.mean(losses, where=batch["valid"])


@jax.jit  # compiled once, as the mask gives the last batch the shape of the others
def step(model, batch):
    return jax.tree.map(lambda old, slope: old - 0.1 * slope, model, jax.grad(loss)(model, batch))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv")
    parser.add_argument("target")
    parser.add_argument("features", nargs="+")
    parser.add_argument("--held-out", type=int, default=200, help="the first rows, for testing")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(arguments)

    columns = dict.fromkeys(args.features, "float32") | {args.target: "int32"}
    rows = fb.read_csv(args.csv, columns).stack(args.features, "x").rename({args.target: "y"})
    train, test = rows.skip(args.held_out), rows.take(args.held_out)

    sample = next(iter(fb.Loader(train.shuffle().batch(10_000), output="jax")))
    mean, std = jnp.nanmean(sample["x"], 0), jnp.nanstd(sample["x"], 0) + 1e-6
    classes = int(sample["y"].max()) + 1

    def load(rows):
        return fb.Loader(rows.normalize("x", mean, std).batch(64, mask="valid"), output="jax")

    model = {"weights": jnp.zeros((len(args.features), classes)), "bias": jnp.zeros(classes)}
    loader = load(train.shuffle())
    for _ in range(args.epochs):
        for batch in loader:
            model = step(model, batch)

    hits = [(predict(model, b["x"]).argmax(1) == b["y"])[b["valid"]] for b in load(test)]
    accuracy = float(jnp.concatenate(hits).mean())
    print(f"test accuracy: {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
