"""What `Pipeline.schema` returns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from forebay import _html

FieldParts = tuple[str, str, list[int | None] | None, bool]
"""A field's name, dtype and dimensions, and whether it is ragged."""


@dataclass(frozen=True, repr=False)
class Field:
    """The type of one record's value."""

    dtype: str
    """NumPy's name for a type of number, or "bytes" or "str"."""
    shape: tuple[int | None, ...] | None
    """A dimension that may differ between records is None. So is a shape of unknown rank."""
    ragged: bool = False
    """Whether it is a list of any length, of which a batch holds a `Ragged`."""

    def __repr__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        dims = ["?" if dim is None else str(dim) for dim in self.shape]
        if self.ragged:
            dims[0] = "ragged"
        return f"{self.dtype}[{', '.join(dims)}]" if dims else self.dtype


class Schema(Mapping[str, Field]):
    """A record's fields by name, in the order in which a batch lists them."""

    def __init__(self, fields: Iterable[FieldParts]) -> None:
        self._fields = {
            name: Field(dtype, None if dims is None else tuple(dims), ragged)
            for name, dtype, dims, ragged in fields
        }

    def __getitem__(self, name: str) -> Field:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Schema({self._fields!r})"

    def _repr_html_(self) -> str:
        shown = list(self.items())[: _html.MAX_ROWS]
        rows = [[_html.text(name), _html.text(repr(field))] for name, field in shown]
        table = _html.table(["field", "type"], rows)
        return _html.block(table, _html.left_out(len(self) - len(shown), "fields"))
