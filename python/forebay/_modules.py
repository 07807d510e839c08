"""Digests of the source files behind a module, so that a worker with other code can be told.

A module's code is its own file and those that it imports from its package. Unless it is installed,
that takes in all other modules that are not installed either. Nothing is imported to find them.
"""

import ast
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

Digests = dict[str, str]
"""By the module's name."""

INSTALLED = {"site-packages", "dist-packages"}


class CodeChanged(Exception):
    """This process has loaded other code than its worker has registered."""


def of_trainer(modules: Iterable[str]) -> Digests:
    return {name: digest for module in set(modules) for name, digest in _follow([module]).items()}


def of_worker(module: str) -> Digests:
    """Everything that a name in `--allow-python` covers, which for a package is all its modules."""
    file = _source_file(module)
    files = {} if file is None else {module: file}
    for folder in _package_folders(module):
        for path in folder.rglob("*.py"):
            parts = path.relative_to(folder).with_suffix("").parts
            if all(map(str.isidentifier, parts)):
                files[".".join([module, *parts]).removesuffix(".__init__")] = path
    if "." not in module and all(map(_is_installed, files.values())):
        # No import leads out of it, so a large library need not be parsed.
        return {name: _digest(path) for name, path in files.items()}
    return _follow(files)


class ExpectedCode:
    """What a worker has registered. A process that imports a module later may find it changed."""

    def __init__(self, by_allowed_name: Mapping[str, Digests]) -> None:
        self._unchecked = {
            name: own for all_ in by_allowed_name.values() for name, own in all_.items()
        }

    def check_loaded(self) -> None:
        for name in [name for name in self._unchecked if name in sys.modules]:
            path = _source_file(name)
            if path is not None and _digest(path) != self._unchecked[name]:
                raise CodeChanged(
                    f"{path} has changed since this worker started; restart the worker"
                )
            del self._unchecked[name]


def _follow(modules: Iterable[str]) -> Digests:
    digests: Digests = {}
    pending = list(modules)
    seen = set(pending)
    while pending:
        name = pending.pop()
        path = _source_file(name)
        imported = [name.rpartition(".")[0]] if "." in name else []
        if path is not None:
            digests[name] = _digest(path)
            imported += [other for other in _imports(name, path) if _is_near(other, name, path)]
        pending.extend(set(imported) - seen)
        seen.update(imported)
    return digests


def _is_near(other: str, module: str, path: Path) -> bool:
    top, others_top = module.partition(".")[0], other.partition(".")[0]
    if top == others_top:
        return True
    if _is_installed(path) or {top, others_top} & {__package__, *sys.stdlib_module_names}:
        return False
    files, folders = _find_top(others_top)
    return any(not _is_installed(Path(own)) for own in (*files, *folders))


def _is_installed(path: Path) -> bool:
    return not INSTALLED.isdisjoint(path.parts)


def _imports(module: str, path: Path) -> Iterator[str]:
    """The names that may be modules among those that a file imports, in functions too."""
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for name in _imported_names(path.read_bytes()):
        try:
            yield importlib.util.resolve_name(name, package)
        except ImportError:  # it leads out of the top package
            continue


@functools.lru_cache(1024)
def _imported_names(source: bytes) -> list[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it will say so
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            prefix = f"{base}." if node.module else base
            names += [base, *(prefix + alias.name for alias in node.names)]
    return names


def _source_file(module: str) -> Path | None:
    parent, _, name = module.rpartition(".")
    if parent:
        folders = _package_folders(parent)
        paths = [own for at in folders for own in (at / name / "__init__.py", at / f"{name}.py")]
    else:
        paths = [Path(origin) for origin in _find_top(module)[0] if origin.endswith(".py")]
    return next((path for path in paths if path.is_file()), None)


def _package_folders(package: str) -> list[Path]:
    top, *rest = package.split(".")
    return [Path(folder, *rest) for folder in _find_top(top)[1]]


def _find_top(name: str) -> tuple[list[str], list[str]]:
    """A top-level module's file if it has one, and its folders if it is a package."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return [], []
    return [spec.origin] if spec.origin else [], list(spec.submodule_search_locations or ())


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
