"""Tables of user or item attributes, with a row for each id, or for each id and time."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Kind, Schema
from deeptimestream.reading.formats.sheet import Sheet, listed
from deeptimestream.reading.limits import MAX_SIDE_COLUMN_BYTES
from deeptimestream.reading.parsing.cells import quoted
from deeptimestream.reading.parsing.columns import (
    as_feature,
    as_ids,
    as_number_text,
    as_text,
    where_given,
)
from deeptimestream.reading.parsing.names import feature_name, key, spellings
from deeptimestream.reading.parsing.time_units import settle_time_unit
from deeptimestream.reading.parsing.times import DateOrderNeededError, read_times, settle_date_order
from deeptimestream.storage.arrays import Array

_VALID_FROM = ("valid_from", "effective_from")
# Of a dated row, these tell what happened later.
_HINDSIGHT = {"validto", "validuntil", "effectiveto", "effectiveuntil", "iscurrent"}
_SINCE = ":since"  # no feature can have this name
_ALWAYS = -(1 << 60)  # from when a row with no date holds
_NAMELESS = ("unnamed_", "index_level_")  # a data frame's index, or an empty margin


@dataclass(frozen=True)
class SideTable:
    name: str
    ids: pa.Array
    texts: dict[str, pa.Array]  # by feature name
    kinds: Mapping[str, Kind]  # where the layout knows them
    ignored: list[str]
    chosen: bool  # by the user or a layout, so none of the columns is to be dropped
    since: Array | None = None  # from when each row holds, if the table has a history of values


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
        if dated_by := _time_column(sheet, id_column, schema):
            headers = _without_dates(sheet, headers, dated_by, wanted or ())
            read_since = _since_reader(sheet, dated_by, schema)
        used = [id_column, *headers.values(), *filter(None, [dated_by])]
        ignored += [column for column in sheet.columns if column not in used]
        for rows in sheet.batches(used):
            texts = {
                name: rows.read(header, as_number_text if name in numbers else as_feature)
                for name, header in headers.items()
            }
            sizes.update(
                {n: cells.nbytes for n, cells in texts.items() if cells.type == pa.string()}
            )
            if huge := [name for name in texts if sizes[name] > MAX_SIDE_COLUMN_BYTES]:
                raise InputError(
                    f"{sheet.name} has more than {MAX_SIDE_COLUMN_BYTES >> 20:,} MiB of text in "
                    f"{listed(huge)}, the limit. Name the other columns with --{owner}-columns."
                )
            if dated_by:
                texts[_SINCE] = rows.read(dated_by, read_since)
            parts.append(pa.table({"": rows.read(id_column, as_ids), **texts}))
    name = sheets[0].name
    if not parts:
        raise InputError(f"{name} has no rows. Fill it, or leave out --{owner}s.")
    try:
        table = pa.concat_tables(parts, promote_options="default")
    except pa.ArrowTypeError:
        raise InputError(f"Give the vectors of --{owner}s in files of one format.") from None
    ids, *columns = (column.combine_chunks() for column in table.columns)
    texts = dict(zip(table.column_names[1:], columns, strict=True))
    since = texts.pop(_SINCE).fill_null(_ALWAYS).to_numpy() if _SINCE in texts else None
    _refuse_repeats(name, owner, ids, since)
    kinds = {**sheets[0].kinds, **(sheets[0].allowed or {})}
    ignored = list(dict.fromkeys(ignored))
    return SideTable(name, ids, texts, kinds, ignored, wanted is not None, since)


def _without_dates(
    sheet: Sheet, headers: Mapping[str, str], dated_by: str, wanted: Sequence[str]
) -> dict[str, str]:
    kept = {n: h for n, h in headers.items() if h != dated_by and key(h) not in _HINDSIGHT}
    if unread := [name for name in wanted if name in headers and name not in kept]:
        raise InputError(f"{unread[0]!r} dates the rows of {sheet.name}, so it is no attribute.")
    return kept


def _since_reader(sheet: Sheet, column: str, schema: Schema) -> Callable[[pa.Array], pa.Array]:
    """The table shows its own unit of time and order of dates, where the schema has none."""
    texts = [rows.read(column, as_text) for rows in sheet.batches([column])]
    schema = schema.model_copy(update={"time_unit": schema.time_unit or settle_time_unit(texts)})

    def read(times: pa.Array) -> pa.Array:
        try:
            return read_times(times, schema)
        except DateOrderNeededError as date:
            order = settle_date_order(texts, str(date))
            return read_times(times, schema.model_copy(update={"date_order": order}))

    return lambda times: where_given(times, as_text(times).is_valid(), read)


def _time_column(sheet: Sheet, id_column: str, schema: Schema) -> str | None:
    """The column that says from when a row holds. Other times are attributes, unless ids repeat."""
    if column := next(filter(None, map(sheet.find, _VALID_FROM)), None):
        return column
    if not (column := next(filter(None, map(sheet.find, _times(schema))), None)):
        return None
    ids = [rows.read(id_column, as_ids) for rows in sheet.batches([id_column])]
    ids = pa.chunked_array(ids, pa.string())
    return column if len(ids.unique()) < len(ids) else None


def _times(schema: Schema) -> list[str]:
    usual = [name for level in spellings("time") for name in sorted(level)]
    return [schema.columns.get("time", "timestamp"), "updated_at", *usual]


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


def _refuse_repeats(name: str, owner: str, ids: pa.Array, since: Array | None) -> None:
    rows = pa.table(
        {"id": ids, "since": pa.nulls(len(ids), pa.int64()) if since is None else since}
    )
    counts = rows.group_by(["id", "since"], use_threads=False).aggregate([([], "count_all")])
    if len(counts) < len(ids):
        repeated = counts.filter(pc.greater(counts["count_all"], 1))[:1].to_pylist()[0]
        fix = (
            ", or say from when each holds in a column `valid_from`"
            if since is None
            else " and time"
        )
        raise InputError(
            f"{name} has {repeated['count_all']} rows for {owner} {quoted(repeated['id'])}. "
            f"Keep one row for each {owner}{fix}."
        )
