"""Tools for working with frameworks that have no public hook for what a loader needs to know."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

logger = logging.getLogger("forebay")

KNOWN_VERSIONS = {"Lightning": "2.6", "Keras": "3.16", "transformers": "5.27"}
"""The releases whose private parts Forebay is tested with, at any patch level."""


def check_version(framework: str, version: str) -> None:
    known = KNOWN_VERSIONS[framework]
    if version.split(".")[:2] != known.split("."):
        warn_once(
            f"Forebay relies on private parts of {framework} {known} to resume at the right batch, "
            f"and this is {framework} {version}; install {known}, or check loader.epoch and "
            "loader.remaining at the first step after a resume"
        )


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for a while. On a method, this wraps a subclass's override too."""
    missing = object()
    original = vars(owner).get(name, missing)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is missing:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def callers() -> Iterator[FrameType]:
    """The frames on this thread's stack that are not Forebay's, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if package_of(frame) != "forebay":
            yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
