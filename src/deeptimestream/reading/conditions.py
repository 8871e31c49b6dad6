"""The grammar of --click-if and --keep-if: comparisons, joined by `and` and `or`."""

import operator
import re
from dataclasses import dataclass
from functools import cached_property, reduce

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.data.schema import Schema
from deeptimestream.errors import InputError
from deeptimestream.reading import cells
from deeptimestream.reading.columns import as_text, map_cells
from deeptimestream.reading.names import key
from deeptimestream.reading.sheet import Rows, Sheet
from deeptimestream.reading.times import parse_time, read_times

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
class Comparison:
    column: str
    sign: str  # an order, "in" or "not in"
    values: tuple[str, ...]

    def holds(self, column: pa.Array, schema: Schema) -> pa.Array:
        """An empty cell equals nothing, and is neither less nor more than anything."""
        if self.sign in _ORDERS and not cells.readings(self.values[0]):
            times = read_times(column, schema).to_numpy()
            return pa.array(_ORDERS[self.sign](times, parse_time(self.values[0], schema)))
        results = map_cells(as_text(column), lambda cell: self._test(cell, schema), pa.bool_())
        return results.fill_null(self.sign == "not in")

    def _test(self, cell: str, schema: Schema) -> bool:
        if self.sign not in _ORDERS:
            return (_plain(cell) in self._members) == (self.sign == "in")
        if cell.lower() not in cells.MISSING and not cells.readings(cell):
            raise ValueError(f"is not a number, so {self.sign} cannot compare it. Use = or in")
        number = cells.number(cell, schema.decimal)
        return number is not None and _ORDERS[self.sign](number, self._bound)

    @cached_property
    def _members(self) -> set[str]:
        return set(map(_plain, self.values))

    @cached_property
    def _bound(self) -> float:
        return next(iter(cells.readings(self.values[0]).values()))


class Condition:
    """`and` binds more tightly than `or`. Nothing here is ever run as code or as SQL."""

    def __init__(self, source: str, option: str) -> None:
        self.option = option
        self.alternatives: list[list[Comparison]] = [[]]
        at = 0
        while at < len(source) or not at:
            if not (match := _COMPARISON.match(source, at)):
                raise InputError(
                    f"Cannot read {option} {source!r}. Write comparisons such as 'rating >= 4' or "
                    "'event in (click, buy)', joined by 'and' or 'or', with quotes around any "
                    "value that has spaces."
                )
            self.alternatives[-1].append(_comparison(match))
            if (match["joint"] or "").lower() == "or":
                self.alternatives.append([])
            at = match.end()
        self.names = [each.column for group in self.alternatives for each in group]

    def columns(self, sheet: Sheet) -> list[str]:
        return [sheet.require(name, f"named by {self.option}") for name in self.names]

    def holds(self, rows: Rows, schema: Schema) -> pa.Array:
        headers = {key(name): name for name in rows.batch.column_names}

        def test(each: Comparison) -> pa.Array:
            return rows.read(headers[key(each.column)], lambda column: each.holds(column, schema))

        return reduce(pc.or_, (reduce(pc.and_, map(test, group)) for group in self.alternatives))


def _comparison(match: re.Match[str]) -> Comparison:
    sign = " ".join((match["sign"] or match["member"]).lower().split())
    sign = {"=": "in", "==": "in", "!=": "not in", "<>": "not in"}.get(sign, sign)
    values = re.findall(_VALUE, match["value"] or match["values"])
    return Comparison(_unquoted(match["column"]), sign, tuple(map(_unquoted, values)))


def _unquoted(token: str) -> str:
    return token[1:-1] if token[0] in "'\"`" else token


def _plain(cell: str) -> str:
    """Equal for spellings of one value: `Click` and `click`, `4,5` and `4.5`, `yes` and `1`."""
    cell = cells.category(cell).casefold()
    if re.fullmatch(r"-?\d+[.,]\d+", cell):
        return cell.replace(",", ".").rstrip("0").rstrip(".")
    return {"true": "1", "yes": "1", "false": "0", "no": "0"}.get(cell, cell)
