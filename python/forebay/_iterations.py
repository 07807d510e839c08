"""Ways to take one iteration's batches from the native loader.

The native loader owns the position, and the rules are in `crates/client/src/epochs.rs`. Whatever
reads ahead of the training loop *peeks* at a batch, and *commits* it when the loop receives it.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple, Protocol

from forebay._base_output import Output
from forebay._batch import Batch, keep_bfloat16_bits, own_bfloat16
from forebay._errors import ForebayError

if TYPE_CHECKING:
    from collections.abc import Callable
    from concurrent.futures import Executor, Future

    from forebay import _native


class Peeked(NamedTuple):
    """An item that the position does not count yet."""

    item: Batch | Future[Callable[[], Batch]] | BaseException | None
    """A batch, a batch that is being converted, an error, or None at the end."""
    ticket: _native.Ticket | None


class Iteration(Protocol):
    """One loop over a loader."""

    def is_current(self) -> bool:
        """Whether nothing has ended it, such as a later iteration or `set_epoch`."""

    def next(self) -> Batch | None:
        """The next batch, or None if the epoch or the iteration has ended."""


class Direct:
    """Takes and converts each batch when it is asked for."""

    def __init__(self, native: _native.Loader, number: int, output: Output) -> None:
        self._native = native
        self._number = number
        self._output = output
        self._uncollated: Peeked | None = None

    def is_current(self) -> bool:
        return self._native.is_current(self._number)

    def next(self) -> Batch | None:
        if self._output.collate:
            return self._peek_and_commit()
        # The plain loop's hot path, so it peeks and commits in one native call.
        token = keep_bfloat16_bits.set(self._output.has_own_bfloat16)
        try:
            batch = self._native.next(self._number)
        finally:
            keep_bfloat16_bits.reset(token)
        return None if batch is None else self._output.send(batch)()

    def peek(self) -> Peeked:
        if self._output.collate is None:
            return self._peek_native()
        # It is kept until it has been collated, so that Ctrl-C loses nothing.
        if self._uncollated is None or not self.is_current():
            self._uncollated = self._peek_native()
        item, ticket = self._uncollated
        if isinstance(item, dict):
            try:
                item = self._output.collate(item, self._native.last_span())
            except Exception as error:  # noqa: BLE001 - it is raised at the batch's own step
                item = error
        self._uncollated = None
        return Peeked(item, ticket)

    def _peek_and_commit(self) -> Batch | None:
        peeked = self.peek()
        self.commit(peeked.ticket)
        return self.unwrap(peeked)

    def _peek_native(self) -> Peeked:
        with own_bfloat16(self._output.has_own_bfloat16):
            return Peeked(*self._native.peek(self._number))

    def commit(self, ticket: _native.Ticket | None) -> None:
        if ticket is not None:
            self._native.commit(ticket)

    def unwrap(self, peeked: Peeked) -> Batch | None:
        """Finish converting an item, or raise it if it is an error."""
        item = peeked.item
        if item is None:
            return None
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, dict):
            return self._output.send(item)()
        return item.result()()


class DevicePrefetch(Direct):
    """Converts the next batch on a thread, during the step on this one."""

    def __init__(
        self, native: _native.Loader, number: int, output: Output, thread: Executor
    ) -> None:
        super().__init__(native, number, output)
        self._thread = thread
        self._ahead: deque[Peeked] = deque()

    def next(self) -> Batch | None:
        return self._peek_and_commit()

    def peek(self) -> Peeked:
        if not self.is_current():
            self._ahead.clear()
            return Peeked(None, None)
        while len(self._ahead) < 2 and not self._has_reached_end():
            peeked = super().peek()
            if isinstance(peeked.item, dict):
                peeked = Peeked(self._thread.submit(self._output.send, peeked.item), peeked.ticket)
            self._ahead.append(peeked)
        first = self._ahead[0].item
        if not isinstance(first, dict | BaseException | None):
            first.exception()  # wait while the batch is still queued, so that Ctrl-C loses nothing
        return self._ahead.popleft()

    def _has_reached_end(self) -> bool:
        return bool(self._ahead) and isinstance(self._ahead[-1].item, BaseException | None)


class CommitLate:
    """For a framework that asks for batch `n + lag` just before it trains on batch `n`."""

    def __init__(self, iteration: Direct, lag: int) -> None:
        self._iteration = iteration
        self._lag = lag
        self._uncommitted: deque[_native.Ticket | None] = deque()

    def is_current(self) -> bool:
        return self._iteration.is_current()

    def next(self) -> Batch | None:
        peeked = self._iteration.peek()
        try:
            batch = self._iteration.unwrap(peeked)
        except ForebayError:
            self._iteration.commit(peeked.ticket)
            self._uncommitted.clear()
            raise
        self._uncommitted.append(peeked.ticket)
        lag = 0 if batch is None else self._lag
        while len(self._uncommitted) > lag:
            self._iteration.commit(self._uncommitted.popleft())
        return batch


class PeekOnly:
    """For looking at batches that the next iteration has to yield all the same."""

    def __init__(self, iteration: Direct) -> None:
        self._iteration = iteration

    def is_current(self) -> bool:
        return self._iteration.is_current()

    def next(self) -> Batch | None:
        return self._iteration.unwrap(self._iteration.peek())


def commit_late(iteration: Iteration, lag: int) -> Iteration:
    # A synthetic loader has no position to keep right.
    return CommitLate(iteration, lag) if isinstance(iteration, Direct) else iteration


def peek_only(iteration: Iteration) -> Iteration:
    return PeekOnly(iteration) if isinstance(iteration, Direct) else iteration
