"""Columns of Polars' and pandas' own types, as the Arrow types that every kernel takes."""

import json
import re

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError

_PERIOD_UNITS = {"Y-DEC": "Y", "M": "M", "D": "D", "h": "h", "H": "h", "min": "m", "T": "m"}
_PERIOD_UNITS |= {unit: unit for unit in ("s", "ms", "us", "ns")}


def plain_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    for place, field in enumerate(batch.schema):
        if frequency := _period_frequency(field):
            starts = _period_starts(batch[place], field.name, frequency)
            batch = batch.set_column(place, field.name, starts)
        elif (kind := _without_views(field.type)) != field.type:
            batch = batch.set_column(place, field.name, batch[place].cast(kind))
    return batch


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if "_view" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if hasattr(kind, "value_type"):
        return pa.large_list(_without_views(kind.value_type))
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return views.get(kind, kind)


def _period_frequency(field: pa.Field) -> str | None:
    """Until pandas has registered its type, Arrow leaves a period's description in the metadata."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return field.type.freq
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    return None


def _period_starts(column: pa.Array, name: str, frequency: str) -> pa.Array:
    """A period is stored as a count of its unit since 1970, as NumPy's times are."""
    if not (unit := _PERIOD_UNITS.get(re.sub(r"^\d+", "", frequency))):
        raise InputError(
            f"Column {name!r} holds pandas periods of {frequency!r}. Make them times with "
            ".dt.to_timestamp()."
        )
    counts = getattr(column, "storage", column).fill_null(np.iinfo(np.int64).min)  # NaT
    return pa.array(counts.to_numpy().view(f"M8[{unit}]").astype("M8[us]"), from_pandas=True)
