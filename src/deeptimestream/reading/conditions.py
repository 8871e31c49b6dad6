"""The grammar of --click-if and --keep-if: comparisons, joined by `and` and `or`."""

import copy
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Schema
from deeptimestream.reading.formats.sheet import Sheet, SheetBatch
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.columns import as_number_text, as_text, map_cells
from deeptimestream.reading.parsing.names import key
from deeptimestream.reading.parsing.times import parse_time, read_times

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_QUOTED = r"""'[^']*'|"[^"]*"|`[^`]*`"""
_VALUE = rf"""{_QUOTED}|[^\s,()\[\]<>=!'"`;]+"""
_VALUES = rf"(?:{_VALUE})(?:\s*,\s*(?:{_VALUE}))*"
_COMPARISON = re.compile(
    rf"""\s*(?P<column>{_QUOTED}|[^<>=!'"`()]+?)\s*
    (?: (?P<sign><=|>=|==|!=|<>|<|>|=) \s* (?P<value>{_VALUE})
      | \s(?P<member>in|not\s+in)\b \s* [(\[]? \s* (?P<values>{_VALUES}) \s* [)\]]? )
    (?: \s+(?P<joint>and|or)\s+(?=\S) | \s*$ )""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Predicate:
    column: str
    sign: str  # an order, "in" or "not in"
    values: tuple[str, ...]

    def holds(self, column: pa.Array, schema: Schema) -> pa.Array:
        """An empty cell equals only '', and is neither less nor more than anything."""
        if self._compares_times(schema):
            times = read_times(column, schema).to_numpy()
            return pa.array(_ORDERS[self.sign](times, parse_time(self.values[0], schema)))
        texts = as_number_text(column) if self.sign in _ORDERS else as_text(column)
        results = map_cells(texts, lambda cell: self._test(cell, schema), pa.bool_())
        return results.fill_null(self._holds_if_empty)

    def holds_for(self, value: Any, schema: Schema) -> bool:
        """`holds` for one cell."""
        if self._compares_times(schema):
            return _ORDERS[self.sign](*(parse_time(v, schema) for v in (value, self.values[0])))
        cell = cells.number_text(value) if self.sign in _ORDERS else cells.text(value)
        try:
            return self._holds_if_empty if cell is None else self._test(cell, schema)
        except ValueError as error:
            raise InputError(f"{self.column}: {cells.quoted(cell)} {error}.") from None

    def _compares_times(self, schema: Schema) -> bool:
        is_the_time = key(self.column) == key(schema.columns.get("time", ""))
        return self.sign in _ORDERS and (is_the_time or not cells.readings(self.values[0]))

    def _test(self, cell: str, schema: Schema) -> bool:
        if self.sign not in _ORDERS:
            placeholder = cell in cells.NO_IDS and cell in self._members
            is_member = placeholder or _plain(cell) in self._members - cells.NO_IDS
            return is_member == (self.sign == "in")
        if cell.lower() not in cells.MISSING and not cells.readings(cell):
            raise ValueError(f"is not a number, so {self.sign} cannot compare it. Use = or in")
        number = cells.number(cell, schema.decimal)
        return number is not None and _ORDERS[self.sign](number, self._bound)

    @property
    def _holds_if_empty(self) -> bool:
        return self.sign == ("in" if "" in self.values else "not in")

    @cached_property
    def _members(self) -> set[str]:
        """A placeholder matches only as it is spelled, since Nan and Null are names."""
        return {value if value in cells.NO_IDS else _plain(value) for value in self.values}

    @cached_property
    def _bound(self) -> float:
        return next(iter(cells.readings(self.values[0]).values()))


class Condition:
    """A parsed row test, never run as code or as SQL. `and` binds more tightly than `or`."""

    def __init__(self, source: str, option: str) -> None:
        self.option = option
        self.alternatives: list[list[Predicate]] = [[]]
        at = 0
        while at < len(source) or not at:
            if not (match := _COMPARISON.match(source, at)):
                raise InputError(
                    f"Cannot read {option} {source!r}. Write comparisons such as 'rating >= 4' or "
                    "'event in (click, buy)', joined by 'and' or 'or', with quotes around any "
                    "value that has spaces."
                )
            self.alternatives[-1].append(_predicate(match))
            if (match["joint"] or "").lower() == "or":
                self.alternatives.append([])
            at = match.end()

    @property
    def names(self) -> list[str]:
        return [each.column for group in self.alternatives for each in group]

    def within(self, sheet: Sheet) -> "Condition | None":
        """This condition without tests of columns that `sheet` lacks. None if all rows pass."""
        rest = copy.copy(self)
        rest.alternatives = [
            [c for c in group if sheet.find(c.column)] for group in self.alternatives
        ]
        return rest if all(rest.alternatives) else None

    def columns(self, sheet: Sheet) -> list[str]:
        return [sheet.require(name, f"named by {self.option}") for name in self.names]

    def holds(self, rows: SheetBatch, schema: Schema) -> pa.Array:
        headers = {key(name): name for name in rows.batch.column_names}

        def test(each: Predicate) -> pa.Array:
            return rows.read(headers[key(each.column)], lambda column: each.holds(column, schema))

        return reduce(pc.or_, (reduce(pc.and_, map(test, group)) for group in self.alternatives))

    def holds_for(self, record: Mapping[str, Any], sheet: Sheet, schema: Schema) -> bool:
        """`holds` for one record, whose fields are the columns of `sheet`."""

        def test(each: Predicate) -> bool:
            return each.holds_for(record[sheet.find(each.column) or ""], schema)

        return any([all(list(map(test, group))) for group in self.alternatives])  # noqa: C419


def _predicate(match: re.Match[str]) -> Predicate:
    sign = " ".join((match["sign"] or match["member"]).lower().split())
    sign = {"=": "in", "==": "in", "!=": "not in", "<>": "not in"}.get(sign, sign)
    values = re.findall(_VALUE, match["value"] or match["values"])
    return Predicate(_unquoted(match["column"]), sign, tuple(map(_unquoted, values)))


def _unquoted(token: str) -> str:
    return token[1:-1] if token[0] in "'\"`" else token


def _plain(cell: str) -> str:
    """Equal for spellings of one value: `Click` and `click`, `4,5` and `4.5`, `yes` and `1`."""
    cell = cells.category(cell).casefold()
    if re.fullmatch(r"-?\d+[.,]\d+", cell):
        return cell.replace(",", ".").rstrip("0").rstrip(".")
    return {"true": "1", "yes": "1", "false": "0", "no": "0"}.get(cell, cell)
