"""The trainer's side of a pipeline's Python, as the native module calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from forebay._dataset import LazyDataset
from forebay._errors import PipelineError
from forebay._faults import Unusable
from forebay._functions import Function

if TYPE_CHECKING:  # the servers import this package too, and have no use for NumPy
    from forebay._calls import Calls


class Hosted:
    """A pipeline's callables by stage, and its data sets by branch."""

    def __init__(
        self, functions: Mapping[int, Function], datasets: Mapping[int, LazyDataset]
    ) -> None:
        self._functions = functions
        self._datasets = datasets
        self._calls: Calls | None = None

    def answer(self, packet: bytearray, progress: Callable[[int], bool]) -> Any:
        if self._calls is None:
            self._calls = self._new_calls(is_beside_trainer=True)
        return self._calls.answer(packet, progress)

    def make_datasets(self) -> list[Any]:
        """Runs the factories here, once, so that all forked processes share what they make."""
        try:
            return [dataset.get() for dataset in self._datasets.values()]
        except Unusable as error:
            raise PipelineError(f"from_dataset: {error}") from None

    def fork(self, descriptor: int) -> int:
        from forebay import _fork_server

        with suppress(PipelineError):  # asking for the length reports it
            self.make_datasets()
        return _fork_server.start(descriptor, self._new_calls(is_beside_trainer=False))

    def digests(self, modules: list[str]) -> dict[str, str]:
        from forebay import _modules

        return _modules.of_trainer(modules)

    def _new_calls(self, *, is_beside_trainer: bool) -> Calls:
        from forebay._calls import Calls
        from forebay._generators import Generators

        generators = Generators(is_beside_trainer=is_beside_trainer)
        return Calls(generators, self._functions, self._datasets)
