"""A loader's arguments, checked."""

from __future__ import annotations

import numbers
import os
from dataclasses import dataclass

from forebay._errors import PipelineError


@dataclass(frozen=True, repr=False)
class Settings:
    """The arguments that the native module reads."""

    service: str | None
    seed: int
    deterministic: bool
    prefetch: int | None
    threads: int | None
    memory: str | None
    spill: str | None
    spill_size: str | None
    timeout: float
    token: str | None
    tls_ca: str | None
    index: str | None
    processes: int | None = None
    finishes_on_device: bool = False
    run: str | None = None
    local_threads: int = 0
    listing: str | None = None
    """The `listing` of a state, as JSON, to open its files and none that were added since."""
    resumed: str | None = None
    """Where a resumed mixture's inputs stand, as an earlier native loader has given it."""
    refreshed_epoch: int | None = None
    """The epoch before which a loader is opened again to take in new files."""

    def address(self) -> str:
        """The service, or "" if there is none."""
        return os.environ.get("FOREBAY_SERVICE", "") if self.service is None else self.service


def timeout_seconds(timeout: object) -> float:
    if timeout is None:
        return float("inf")
    if not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise PipelineError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return float(timeout)


def service_address(service: object) -> str | None:
    if not isinstance(service, str | None):
        raise PipelineError(f"service must be an address like 'host:5050', not {service!r}")
    return service


def run_name(run: object) -> str | None:
    if not isinstance(run, str | None):
        raise PipelineError(f"run must be a name like 'vit-lr3e-4', not {run!r}")
    return run
