"""Text ids and their codes."""

import copy
from collections.abc import Sequence
from itertools import count, repeat
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from deeptimestream.storage.arrays import Array
from deeptimestream.storage.arrow import positions_in

UNKNOWN = -1  # the code of a user, item or category that the model does not know
Names: TypeAlias = Sequence[str] | pa.Array


class Ids:
    """New ids get the next codes."""

    def __init__(self, ids: pa.Array) -> None:
        self._first = ids.cast(pa.string())
        self.logged, self._starts_empty = len(ids), ids[:1].to_pylist() == [""]
        # Filled when a server first asks: for millions of ids it takes seconds and much memory.
        self._codes: dict[str, int] = {}
        self._later: list[str] = []
        self._later_codes: dict[str, int] = {}

    def __deepcopy__(self, memo: object) -> "Ids":
        twin = copy.copy(self)
        twin._later, twin._later_codes = self._later.copy(), self._later_codes.copy()
        return twin

    def __len__(self) -> int:
        return len(self._first) + len(self._later)

    @property
    def later(self) -> list[str]:
        """The ids that were added, in order."""
        return self._later.copy()

    def find(self, ids: Names) -> Array:
        """A list is looked up id by id, and a column in one pass over all that are known."""
        later = self._later_codes.get
        if not isinstance(ids, pa.Array):
            if not self._codes:
                self._codes.update(zip(self._first.to_pylist(), count()))
            found = map(self._codes.get, ids, map(later, ids, repeat(UNKNOWN)))
            return np.fromiter(found, np.int32, len(ids))
        codes = positions_in(self._first, ids).astype(np.int32)
        others = np.flatnonzero(codes == UNKNOWN)
        codes[others] = [later(name, UNKNOWN) for name in ids.take(others).to_pylist()]
        return codes

    def code_of_empty(self) -> int:
        """Of the id "", without a look-up: among a log's ids it sorts first."""
        return 0 if self._starts_empty else self._later_codes.get("", UNKNOWN)

    def code_of(self, name: str) -> int:
        return int(self.find(pa.array([name], pa.string()))[0])

    def add(self, ids: Names) -> Array:
        codes = self.find(ids)
        for place in np.flatnonzero(codes == UNKNOWN).tolist():
            name = str(ids[place])
            if name not in self._later_codes:
                self._later_codes[name] = len(self)
                self._later.append(name)
            codes[place] = self._later_codes[name]
        return codes

    def names(self, codes: Array) -> list[str]:
        first = len(self._first)
        names = self._first.take(pa.array(codes, mask=codes >= first)).to_pylist()
        for position in np.flatnonzero(codes >= first):
            names[position] = self._later[codes[position] - first]
        return names
