"""Takes batches from the native loader, and knows the loop's place among them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from forebay import _native
from forebay._batch import Batch, keep_bfloat16_bits
from forebay._errors import ForebayError
from forebay._outputs import Output

if TYPE_CHECKING:
    from concurrent.futures import Future


class Reader:
    """Converts each batch when the loop asks for it."""

    def __init__(self, native: _native.Loader, output: Output) -> None:
        self.native, self._output = native, output

    def begin(self) -> None:
        self.native.begin()

    def next(self) -> Batch | None:
        batch = self._take()
        return None if batch is None else self._output.send(batch)()

    def length(self) -> int | None:
        return self.native.length()

    def remaining(self) -> int | None:
        return self.native.remaining()

    def epoch(self) -> int:
        return self.native.epoch()

    def set_epoch(self, epoch: int) -> None:
        self.native.set_epoch(epoch)

    def state(self) -> str:
        return self.native.state()

    def load_state(self, state: str) -> None:
        self.native.load_state(state)

    def close(self) -> None:
        self.native.close()

    def _take(self) -> Batch | None:
        token = keep_bfloat16_bits.set(self._output.has_own_bfloat16)
        try:
            return self.native.next()
        finally:
            keep_bfloat16_bits.reset(token)


class _Held(NamedTuple):
    """A batch that the loop has not received, or the error in its place, and the place before."""

    state: str
    remaining: int | None
    batch: Future[Callable[[], Batch]] | ForebayError


class ReadAhead(Reader):
    """Converts the next batch on a thread during the step, and hides that from the loop's place."""

    def __init__(self, native: _native.Loader, output: Output) -> None:
        from concurrent.futures import ThreadPoolExecutor

        super().__init__(native, output)
        self._thread = ThreadPoolExecutor(1, "forebay-output")
        self._held: deque[_Held] = deque()
        self._has_received = False

    def begin(self) -> None:
        self._give_back()
        super().begin()

    def next(self) -> Batch | None:
        while len(self._held) < 2 and not self._holds_the_end():
            place = self.native.state(), self.native.remaining()
            try:
                if (taken := self._take()) is None:
                    return None
                self._held.append(_Held(*place, self._thread.submit(self._output.send, taken)))
            except ForebayError as error:
                self._held.append(_Held(*place, error))
        batch = self._held[0].batch
        if isinstance(batch, ForebayError):
            self._held.popleft()
            raise batch
        batch.exception()  # waits while the batch is still held, so that Ctrl-C loses nothing
        self._held.popleft()
        self._has_received = True
        return batch.result()()

    def remaining(self) -> int | None:
        return self._held[0].remaining if self._held else super().remaining()

    def set_epoch(self, epoch: int) -> None:
        self._give_back()
        super().set_epoch(epoch)

    def state(self) -> str:
        return self._held[0].state if self._held else super().state()

    def load_state(self, state: str) -> None:
        super().load_state(state)
        self._held.clear()
        self._has_received = False

    def close(self) -> None:
        self._held.clear()
        self._thread.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _holds_the_end(self) -> bool:
        last = self._held[-1] if self._held else None
        return last is not None and (last.remaining == 1 or isinstance(last.batch, ForebayError))

    def _give_back(self) -> None:
        """Drop what is held, so that the native loader goes on as if it had never been taken."""
        if self._held and not self._has_received:
            self.native.load_state(self._held[0].state)
        elif self._holds_the_end():
            # The loop left early, but the native loader would not start the epoch again by itself.
            epoch = self.native.epoch()
            self.native.set_epoch(epoch ^ 1)
            self.native.set_epoch(epoch)
        self._held.clear()
        self._has_received = False


class Repeating(Reader):
    """One batch over and over, which leaves the real loader's place alone."""

    def __init__(self, real: Reader, batch: Batch, length: int | None) -> None:
        super().__init__(real.native, Output())
        self._batch, self._length, self._left = batch, length, length
        self._epoch, self._state = real.epoch(), real.state()

    def begin(self) -> None:
        self.set_epoch(self._epoch + (self._left == 0))

    def next(self) -> Batch | None:
        if self._left == 0:
            self.begin()
            return None
        if self._left:
            self._left -= 1
        return dict(self._batch)  # loops often pop or replace fields

    def length(self) -> int | None:
        return self._length

    def remaining(self) -> int | None:
        return self._left

    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._left = epoch, self._length

    def state(self) -> str:
        return self._state

    def load_state(self, state: str) -> None:
        self._left = self._length
