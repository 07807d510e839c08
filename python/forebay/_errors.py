"""Forebay's exceptions, grouped by the caller's next move."""


class ForebayError(Exception):
    """The base of all of Forebay's errors."""

    __module__ = "forebay"


class PipelineError(ForebayError):
    """The pipeline or the loader's arguments need changing."""

    __module__ = "forebay"


class DataError(ForebayError):
    """A file or a record needs mending.

    `path` is the file, and `record` counts from 0 in it. Either is None if it does not apply.
    """

    __module__ = "forebay"

    def __init__(self, message: str, path: str | None = None, record: int | None = None) -> None:
        super().__init__(message)
        self.path = path
        self.record = record


class UnavailableError(ForebayError):
    """A server or a store did not answer in time. Iterating again continues where it stopped."""

    __module__ = "forebay"


class AccessError(ForebayError):
    """A token, a certificate or a permission is missing."""

    __module__ = "forebay"


class StateError(ForebayError):
    """A saved state does not fit this loader."""

    __module__ = "forebay"


class CancelledError(ForebayError):
    """Somebody has ended the run with `forebay cancel`. The message gives their reason."""

    __module__ = "forebay"
