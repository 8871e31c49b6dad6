"""Tables of user or item attributes, with one row for each id."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Kind, Schema
from deeptimestream.reading.formats.sheet import Sheet, listed
from deeptimestream.reading.limits import MAX_SIDE_COLUMN_BYTES
from deeptimestream.reading.parsing.cells import quoted
from deeptimestream.reading.parsing.columns import as_ids, as_number_text, as_text
from deeptimestream.reading.parsing.names import feature_name, key

_NAMELESS = ("unnamed_", "index_level_")  # a data frame's index, or an empty margin


@dataclass(frozen=True)
class SideTable:
    name: str
    ids: pa.Array
    texts: dict[str, pa.Array]  # by feature name
    kinds: Mapping[str, Kind]  # where the layout knows them
    ignored: list[str]
    chosen: bool  # by the user or a layout, so none of the columns is to be dropped


def read_side_table(
    sheets: Sequence[Sheet], owner: str, schema: Schema, wanted: Sequence[str] | None
) -> SideTable:
    """Read the wanted columns that the sheets have: by default, all that their layout allows."""
    if wanted is None and sheets[0].allowed is not None:
        wanted = list(sheets[0].allowed)
    parts, ignored, sizes = [], [], Counter[str]()
    numbers = {n for n, kind in getattr(schema, f"{owner}_attributes").items() if kind == "numeric"}
    for sheet in sheets:
        id_column = _id_column(sheet, owner, schema)
        headers = _features(sheet, owner, id_column, wanted)
        used = [id_column, *headers.values()]
        ignored += [column for column in sheet.columns if column not in used]
        for rows in sheet.batches(used):
            texts = {
                name: rows.read(header, as_number_text if name in numbers else as_text)
                for name, header in headers.items()
            }
            sizes.update({name: column.nbytes for name, column in texts.items()})
            if huge := [name for name in texts if sizes[name] > MAX_SIDE_COLUMN_BYTES]:
                raise InputError(
                    f"{sheet.name} has more than {MAX_SIDE_COLUMN_BYTES >> 20:,} MiB of text in "
                    f"{listed(huge)}, the limit. Name the other columns with --{owner}-columns."
                )
            parts.append(pa.table({"": rows.read(id_column, as_ids), **texts}))
    name = sheets[0].name
    if not parts:
        raise InputError(f"{name} has no rows. Fill it, or leave out --{owner}s.")
    table = pa.concat_tables(parts, promote_options="default")
    ids, *columns = (column.combine_chunks() for column in table.columns)
    _refuse_repeats(name, owner, ids)
    texts = dict(zip(table.column_names[1:], columns, strict=True))
    kinds = {**sheets[0].kinds, **(sheets[0].allowed or {})}
    return SideTable(name, ids, texts, kinds, list(dict.fromkeys(ignored)), wanted is not None)


def _id_column(sheet: Sheet, owner: str, schema: Schema) -> str:
    in_events = schema.columns.get(owner, f"{owner}_id")
    if column := sheet.find(in_events) or sheet.recognise(owner) or sheet.find("id"):
        return column
    raise InputError(
        f"{sheet.name} has no {owner} id column to join on. Its columns are "
        f"{listed(sheet.columns)}. Call it {in_events!r}, as in the events."
    )


def _features(
    sheet: Sheet, owner: str, id_column: str, wanted: Sequence[str] | None
) -> dict[str, str]:
    """The header for each feature name."""
    category = sheet.recognise("category") if owner == "item" else None
    names = {
        column: "category" if column == category else feature_name(column)
        for column in sheet.columns
        if column != id_column
    }
    if wanted is None:
        return {name: header for header, name in names.items() if not name.startswith(_NAMELESS)}
    spelled = {key(name): name for name in wanted}
    return {
        spelled.get(key(name), name): header
        for header, name in names.items()
        if key(name) in spelled or key(header) in spelled
    }


def _refuse_repeats(name: str, owner: str, ids: pa.Array) -> None:
    counts = pc.value_counts(ids)
    if len(counts) < len(ids):
        repeated = counts.filter(pc.greater(counts.field("counts"), 1))[0]
        raise InputError(
            f"{name} has {repeated['counts']} rows for {owner} {quoted(repeated['values'])}. "
            f"Keep one row for each {owner}."
        )
