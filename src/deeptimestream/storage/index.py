"""What was worked out from a large log, saved beside it so that it is worked out only once."""

import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from deeptimestream.errors import InputError
from deeptimestream.storage.arrays import Array, save_array

FORMAT = 1  # goes up whenever a column changes its meaning; other formats are then passed over
_MANIFEST = "index.json"


class Index:
    """A cache of named groups of columns. A missing one is built again from the log."""

    def __init__(self) -> None:
        self._used: dict[str, Sequence[Array]] = {}
        self._saved: dict[str, tuple[Sequence[Array], list[int]]] = {}  # with their checksums
        self._folder = Path()

    def __bool__(self) -> bool:
        return bool(self._used or self._saved)

    def get(self, name: str, build: Callable[[], Sequence[Array]]) -> Sequence[Array]:
        if name not in self._used:
            self._used[name] = self._checked(name) if name in self._saved else build()
        return self._used[name]

    def save(self, folder: Path, source: dict[str, int]) -> None:
        """Write the columns that have been used. `source` has the checksums of the log."""
        if not self._used:
            return
        folder.mkdir()
        checksums: dict[str, list[int]] = {name: [] for name in self._used}
        for group, (name, columns) in enumerate(self._used.items()):
            for number, column in enumerate(columns):
                save_array(folder / f"{group}-{number}.npy", column)
                checksums[name].append(_checksum(column))
        manifest = {"format": FORMAT, "source": source, "groups": list(checksums.items())}
        (folder / _MANIFEST).write_text(json.dumps(manifest))

    def open(self, folder: Path, source: dict[str, int]) -> None:
        """Map every file now, as the folder may be replaced later. Each is checked when used."""
        if not folder.exists():
            return
        self._folder = folder
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            if manifest["format"] != FORMAT or manifest["source"] != source:
                return  # such as one that stayed behind when another model was copied over its own
            for group, (name, checksums) in enumerate(manifest["groups"]):
                files = (folder / f"{group}-{number}.npy" for number in range(len(checksums)))
                self._saved[name] = [np.asarray(np.load(f, "r")) for f in files], checksums
        except PermissionError:
            self._saved.clear()
        except (OSError, ValueError, LookupError, TypeError, EOFError) as error:
            raise self._damage() from error

    def _checked(self, name: str) -> Sequence[Array]:
        columns, checksums = self._saved[name]
        if list(map(_checksum, columns)) != checksums:
            raise self._damage()
        return columns

    def _damage(self) -> InputError:
        return InputError(
            f"{self._folder} is damaged. Delete it: it only saves time, and nothing is lost."
        )


def _checksum(column: Array) -> int:
    return zlib.crc32(column.data, zlib.crc32(f"{column.dtype}{column.shape}".encode()))
