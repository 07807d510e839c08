"""What a `Loader` reads from: the native loader, or the stand-in of `Loader.synthetic`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from forebay import _native
from forebay._base_output import Output
from forebay._batch import Batch
from forebay._errors import PipelineError
from forebay._iterations import DevicePrefetch, Direct, Iteration, peek_only

if TYPE_CHECKING:
    from concurrent.futures import Executor


def has_rows(batch: Batch) -> bool:
    return all(map(len, batch.values()))


class Reader:
    """The native loader, with its batches converted to `output`."""

    def __init__(self, native: _native.Loader, output: Output) -> None:
        self.native = native
        self._output = output
        self.has_moved = False
        """Whether its position may be another than a new loader's."""
        self._thread: Executor | None = None
        if output.is_slow:
            from concurrent.futures import ThreadPoolExecutor

            self._thread = ThreadPoolExecutor(1, "forebay-output")

    def begin(self, *, for_keras: bool = False) -> Iteration:
        self.has_moved = True
        number = self.native.begin_for_keras() if for_keras else self.native.begin()
        if self._thread is None:
            return Direct(self.native, number, self._output)
        return DevicePrefetch(self.native, number, self._output, self._thread)

    def sample(self) -> Batch:
        """The next iteration's first batch that has rows. That iteration still yields it."""
        batches = peek_only(self.begin())
        for _ in range(2):  # the rest of a resumed epoch may have nothing to show
            while (batch := batches.next()) is not None:
                if has_rows(batch):
                    return batch
        raise PipelineError("this loader has no records, so there is no batch to take shapes from")

    def length(self) -> int | None:
        return self.native.length()

    def remaining(self) -> int | None:
        return self.native.remaining()

    def epoch(self) -> int:
        return self.native.epoch()

    def set_epoch(self, epoch: int) -> None:
        self.has_moved = True
        self.native.set_epoch(epoch)

    def announce_epoch(self, epoch: int) -> None:
        """As `set_epoch`, but an iteration that has not asked for a batch goes on."""
        self.has_moved = True
        self.native.announce_epoch(epoch)

    def state(self) -> str:
        return self.native.state()

    def load_state(self, state: str) -> None:
        self.has_moved = True
        self.native.load_state(state)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False)
        self.native.close()


class SyntheticReader(Reader):
    """One batch over and over. It only counts steps, and never moves the real loader."""

    def __init__(self, real: Reader, length: int | None) -> None:
        super().__init__(real.native, Output())
        self._batch = real.sample()
        self._state = real.state()
        self._epoch = real.epoch()
        self._length = length
        self._remaining = length
        self._has_asked = False
        self.iteration = 0

    def begin(self, *, for_keras: bool = False) -> Iteration:
        self.set_epoch(self._epoch + 1 if self._remaining == 0 else self._epoch)
        self._has_asked = False
        return _SyntheticIteration(self)

    def next(self) -> Batch | None:
        self._has_asked = True
        if self._remaining == 0:
            self._start_epoch(self._epoch + 1)
            return None
        if self._remaining is not None:
            self._remaining -= 1
        return dict(self._batch)  # loops often pop or replace fields

    def sample(self) -> Batch:
        self.begin()
        return dict(self._batch)

    def length(self) -> int | None:
        return self._length

    def remaining(self) -> int | None:
        return self._remaining

    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        self._start_epoch(epoch)
        self.iteration += 1

    def announce_epoch(self, epoch: int) -> None:
        if self._length is None and epoch == self._epoch:
            return
        self._start_epoch(epoch)
        if self._has_asked:
            self.iteration += 1

    def state(self) -> str:
        return self._state

    def load_state(self, state: str) -> None:
        self.set_epoch(self._epoch)

    def _start_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._remaining = self._length


class _SyntheticIteration:
    def __init__(self, reader: SyntheticReader) -> None:
        self._reader = reader
        self._number = reader.iteration

    def is_current(self) -> bool:
        return self._reader.iteration == self._number

    def next(self) -> Batch | None:
        return self._reader.next() if self.is_current() else None
