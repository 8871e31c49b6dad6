"""A user or an item has one value for each attribute. Another value is refused, never ignored."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.storage.arrow import plain, positions_in

_TOLERANCE = 1e-6  # relative: a number may have passed through float32
_SHOWN = 60  # characters of a value in a message


def same_value(known: object, given: object) -> bool:
    """Whether two typed values are equal. The order of a list does not reach the model."""
    if isinstance(known, float) and isinstance(given, float):
        return math.isclose(known, given, rel_tol=_TOLERANCE)
    if isinstance(known, list) and isinstance(given, list):
        return sorted(known) == sorted(given)
    return known == given


def change_error(owner: str, id_: str, name: str, known: object, given: object) -> InputError:
    start = f"The {owner} {id_[:_SHOWN]!r} is given {name} = {repr(given)[:_SHOWN]}"
    if known is None:
        return InputError(
            f"{start}, which the model's log lacks for it. Only events and `dts update --{owner}s` "
            f"can add an attribute to a known {owner}. Send it that way, or leave out {name!r}."
        )
    return InputError(
        f"{start}, but already has {repr(known)[:_SHOWN]}. Attributes that change are not "
        f"supported. Leave out {name!r}, or train with the values that you want in --{owner}s."
    )


def refuse_changes(
    owner: str, name: str, ids: pa.Array, known: pa.Array, given: pa.Array, may_add: bool = True
) -> None:
    """Raise if `given` differs from `known`. Both have a row for each id; null is no value."""
    flat = [
        pc.binary_join(column, "\0") if pa.types.is_list(column.type) else column
        for column in (known, given)
    ]
    differs = pc.not_equal(*flat).fill_null(not may_add)
    for row in np.flatnonzero(pc.and_(differs, given.is_valid())):
        if not same_value(old := known[row].as_py(), new := given[row].as_py()):
            raise change_error(owner, ids[row].as_py(), name, old, new)


def looked_up(ids: pa.Array, known_ids: pa.Array, column: pa.ChunkedArray) -> pa.Array:
    """The cell of `column`, which has a row for each of `known_ids`, for each of `ids`."""
    rows = positions_in(known_ids, ids)
    return plain(column).take(pa.array(rows, mask=rows < 0))
