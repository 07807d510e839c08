"""The bar of `progress=True`."""

import shutil
import sys
import time

WIDTH = 20
REDRAW_SECONDS = 0.1
LOG_SECONDS = 30.0


class Bar:
    """One epoch's progress on stderr: redrawn in a terminal or a notebook, and lines in a log."""

    def __init__(self, epoch: int, total: int | None, remaining: int | None) -> None:
        self._epoch = epoch
        self._total = total
        self._first = self._done = max((total or 0) - (remaining or 0), 0)
        self._started = self._drawn = time.monotonic()
        self._waited = 0.0
        self._columns = 0
        self._redraws = sys.stderr.isatty() or "ipykernel" in sys.modules

    def advance(self, waited: float, is_last: bool) -> None:
        """Count a batch, for which the loop waited this many seconds."""
        self._done += 1
        self._waited += waited
        now = time.monotonic()
        if is_last or now - self._drawn >= (REDRAW_SECONDS if self._redraws else LOG_SECONDS):
            self._drawn = now
            self._draw(self._text(max(now - self._started, 1e-9)))
        if is_last:
            self.close()

    def close(self) -> None:
        """End the line, so that other output does not follow on it."""
        if self._columns:
            self._columns = 0
            print(file=sys.stderr, flush=True)

    def _draw(self, text: str) -> None:
        if self._redraws:
            text = text[: shutil.get_terminal_size((120, 24)).columns - 1]
            print("\r" + text.ljust(self._columns), end="", file=sys.stderr, flush=True)
            self._columns = len(text)
        else:
            print(text, file=sys.stderr, flush=True)

    def _text(self, elapsed: float) -> str:
        rate = (self._done - self._first) / elapsed
        speed = f"{rate:.1f} batches/s, {min(self._waited / elapsed, 1):.0%} waiting"
        if not self._total:
            return f"epoch {self._epoch} {self._done} batches, {speed}"
        bar = ("#" * min(WIDTH * self._done // self._total, WIDTH)).ljust(WIDTH, "-")
        minutes, seconds = divmod(round(max(self._total - self._done, 0) / rate), 60)
        count = f"{self._done}/{self._total}"
        return f"epoch {self._epoch} [{bar}] {count}, {speed}, {minutes}:{seconds:02} left"
