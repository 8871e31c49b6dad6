"""Keeping compiled kernels on disk, for as long as the source that went into them is unchanged.

Numba's own cache watches one file, but a kernel also holds the helpers and constants that it
imports. Numba has no public way to name more files, so its cache class is extended here.
"""

import ast
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile

_PACKAGE = Path(__file__).parents[2]


def keep_on_disk(compiler: Any) -> Any:
    """`cache=True` for a Numba function. With no folder to write to, it is compiled in memory."""
    with suppress(RuntimeError, OSError):
        compiler._cache = _Cache(compiler.__wrapped__)
    return compiler


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        digest = _digest(Path(inspect.getfile(function)))
        # In the name too: Numba writes the index first, and a reader could meet the old code.
        name = f"{self._impl.filename_base}.{digest}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, digest)

    def _guard_against_spurious_io_errors(self) -> Any:
        return suppress(OSError)  # a full disk or an unreadable file only costs a compilation


@cache
def _digest(file: Path) -> str:
    """Of a source file, and of all that it imports from the package, however indirectly."""
    files = [file]
    for each in files:
        files += sorted(_imported_files(each).difference(files))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


@cache
def _imported_files(file: Path) -> set[Path]:
    names = (name.split(".") for name in _imported_names(file))
    stems = [_PACKAGE.joinpath(*rest) for first, *rest in names if first == _PACKAGE.name]
    files = (each for stem in stems for each in (stem.with_suffix(".py"), stem / "__init__.py"))
    return set(filter(Path.is_file, files))


def _imported_names(file: Path) -> Iterator[str]:
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
