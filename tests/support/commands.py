"""Data and checks for the tests of the data commands."""

import json

from support.cluster import run
from support.data import picture


def write_classes(root, classes=("cat", "dog"), each=4, size=None):
    """An image folder. Returns each file's bytes and label, by path."""
    files = {}
    for label, name in enumerate(sorted(classes)):
        (root / name).mkdir(parents=True)
        for number in range(each):
            path = root / name / f"{number:03}.jpg"
            path.write_bytes(picture(label * each + number, size))
            files[str(path)] = (path.read_bytes(), label)
    return files


def suggested(*arguments):
    """Run the Python that `forebay inspect` prints, and return its pipeline."""
    output, names = run("inspect", *arguments).stdout, {}
    exec(output[output.index("\nimport forebay") :], names)  # noqa: S102
    return names["pipeline"]


def refusal(*arguments, **options):
    """The message of a command that has to fail cleanly."""
    done = run(*arguments, check=False, **options)
    assert done.returncode in (1, 2), done
    assert "panicked" not in done.stderr
    return done.stderr


def ledger(folder):
    return json.loads((folder / "forebay-pack.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
