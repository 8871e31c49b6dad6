"""RecBole's atomic files: tab-separated, with header cells of the form `name:type`."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Kind
from deeptimestream.reading.formats.delimited import headless_sheet
from deeptimestream.reading.formats.records import Record, record_sheet
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.formats.text import encoding_of, lines
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.names import feature_name, words

_KINDS: dict[str, Kind] = {"token": "categorical", "token_seq": "multi", "float": "numeric"}
_GROUPINGS = ("category", "categories", "class", "genre", "genres")
_UNSAFE = {"title", "name", "url", "zip", "rank", "sales", "rating", "stars", "count", "average"}
_UNSAFE |= {"elite", "friends", "address"}
# Most numbers in these files are totals up to the day of the export, so only these are used.
_LASTING = {"price", "age", "year", "duration", "length", "latitude", "longitude"}


def interactions(path: Path) -> Sheet:
    return headless_sheet(path, list(_types(path)), "\t", encoding_of(path), skip=1)


def attributes(path: Path) -> Sheet:
    types = _types(path)
    grouping = next((name for name in _GROUPINGS if name in types), None)
    kinds = {feature_name(name): _KINDS[kind] for name, kind in types.items() if kind in _KINDS}
    kinds |= {"category": "categorical"} if grouping else {}

    def records() -> Iterator[Record]:
        with_commas = {name for row in _rows(path, types) for name in row if ", " in row[name]}
        for row in _rows(path, types):
            record: dict[str, object] = dict(row)
            for name in (name for name in row if types[name] == "token_seq"):
                tokens = _tokens(row[name], name in with_commas)
                record[name] = tokens or None
                if name == grouping:  # a path ends in its category, and a list starts with it
                    record["category"] = (
                        tokens[-1 if _is_path(row[name]) else 0] if tokens else None
                    )
            if grouping:
                record.setdefault("category", row[grouping])
            yield record

    columns = list(types | ({"category": ""} if grouping else {}))
    allowed = {name: kind for name, kind in kinds.items() if _is_safe(name, kind)}
    return replace(record_sheet(str(path), records, columns), allowed=allowed, kinds=kinds)


def _is_safe(name: str, kind: Kind) -> bool:
    return not words(name) & _UNSAFE and (kind != "numeric" or bool(words(name) & _LASTING))


def _types(path: Path) -> dict[str, str]:
    header = (cell.strip().rpartition(":") for cell in next(lines(path)).split("\t"))
    return {name: kind for name, _, kind in header}


def _rows(path: Path, columns: Collection[str]) -> Iterator[dict[str, str]]:
    for number, line in enumerate(islice(lines(path), 1, None), 2):
        if not line.strip():
            continue
        if len(row := line.split("\t")) != len(columns):
            raise InputError(
                f"{path}, line {number:,}: {len(row)} cells for {len(columns)} columns. "
                "Correct or remove the line."
            )
        yield dict(zip(columns, map(_unquoted, row), strict=True))


def _unquoted(cell: str) -> str:
    """Some converters quote as CSV does, and others leave a title's lone quote as it is."""
    return cell[1:-1].replace('""', '"') if re.fullmatch('"([^"]|"")*"', cell) else cell


def _is_path(cell: str) -> bool:
    """Amazon's category paths are Python lists without their brackets."""
    return bool(re.fullmatch(r"""['"].*['"]""", cell))


def _tokens(cell: str, with_commas: bool) -> list[str]:
    """Spaces part the tokens, unless they are quoted, or their column uses commas as Yelp's do."""
    if _is_path(cell):
        return ["".join(groups) for groups in cells.LIST_ENTRY.findall(cell)]
    return cell.split(", ") if with_commas and cell else cell.split()
