"""The data set behind `from_dataset`: an object, or what a factory makes at first use."""

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from forebay import _functions
from forebay._faults import Unusable, report

FACTORY_SEED = 0
FACTORY_SECONDS = 600
"""How long a factory may keep other calls from the global generators."""


class LazyDataset:
    """`given` is the data set or its factory. Without it, `name` is imported."""

    def __init__(
        self,
        name: str,
        kwargs: Mapping[str, Any],
        given: Any = None,
        *,
        allowed: Sequence[str] | None = None,
    ) -> None:
        self._name = name
        self._kwargs = kwargs
        self.given = given
        self._allowed = allowed
        self._made = None if given is None or is_factory(given) else given
        self._making = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyDataset, (self._name, self._kwargs, self.given)

    def get(self) -> Any:
        if self._made is None:
            with self._making:
                if self._made is None:
                    self._made = self._make()
        return self._made

    def length(self) -> int:
        try:
            length = len(self.get())
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it is the user's __len__
            raise Unusable(f"len() of {self._name} raised {report(error)}") from None
        if length >= sys.maxsize:
            raise Unusable(f"{self._name} has no end; leave out its repeat, and use the pipeline's")
        return length

    def _make(self) -> Any:
        from forebay._generators import call_seeded  # it imports NumPy, which servers do without

        factory = self.given
        if factory is None:
            factory = _functions.find(self._name, self._kwargs, self._allowed)
        try:
            # Every process has to make the same data set, even if the factory shuffles or splits.
            dataset = call_seeded(factory, FACTORY_SEED, FACTORY_SECONDS)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a factory may raise anything
            raise Unusable(f"{self._name} raised {report(error)}") from None
        if problem := why_unusable(dataset):
            raise Unusable(f"{self._name} returned {problem}")
        return dataset


def is_factory(given: Any) -> bool:
    return isinstance(given, type) or (callable(given) and not hasattr(given, "__getitem__"))


def why_unusable(dataset: Any) -> str | None:
    """Says what an object is and what to do instead, unless it is a map-style data set."""
    kind = type(dataset)
    # By name, so that neither PyTorch nor Hugging Face's library has to be imported.
    ancestors = {ancestor.__name__ for ancestor in kind.__mro__}
    is_indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    if "DataLoader" in ancestors:
        return "a DataLoader; pass its .dataset, and add shuffle and batch to the pipeline"
    if "DatasetDict" in ancestors:
        return f"a DatasetDict; pick one of its splits, {list(dataset)}"
    if "DataFrame" in ancestors or (isinstance(dataset, dict) and 0 not in dataset):
        return f"a {kind.__name__}, which is indexed by name; from_arrays takes columns"
    if "IterableDataset" in ancestors or (not is_indexed and hasattr(kind, "__iter__")):
        return (
            f"a {kind.__name__}, which can only be iterated. It could not be resumed, or shared "
            "among workers, without reading all that comes before a record. Give it __len__ and "
            "__getitem__, or read its files with a source such as read_parquet"
        )
    if not is_indexed:
        return f"a {kind.__name__}, which lacks __len__ or __getitem__"
    return None
