"""RecBole's atomic files: tab-separated, with header cells of the form `name:type`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from deeptimestream.data.schema import Kind
from deeptimestream.errors import InputError
from deeptimestream.reading.delimited import headless_sheet
from deeptimestream.reading.names import feature_name, words
from deeptimestream.reading.records import Record, record_sheet
from deeptimestream.reading.sheet import Sheet
from deeptimestream.reading.text import encoding_of, lines

_KINDS: dict[str, Kind] = {"token": "categorical", "token_seq": "multi", "float": "numeric"}
_GROUPINGS = ("category", "categories", "class", "genre", "genres")
_UNSAFE = {"title", "name", "url", "zip", "rank", "sales", "rating", "stars", "count", "average"}


def interactions(path: Path) -> Sheet:
    return headless_sheet(path, list(_types(path)), "\t", encoding_of(path), skip=1)


def attributes(path: Path) -> Sheet:
    types = _types(path)
    grouping = next((name for name in _GROUPINGS if name in types), None)
    kinds = {feature_name(name): _KINDS[kind] for name, kind in types.items() if kind in _KINDS}
    kinds |= {"category": "categorical"} if grouping else {}

    def records() -> Iterator[Record]:
        for number, line in enumerate(islice(lines(path), 1, None), 2):
            if not line.strip():
                continue
            if len(row := line.split("\t")) != len(types):
                raise InputError(
                    f"{path}, line {number:,}: {len(row)} cells for {len(types)} columns. "
                    "Correct or remove the line."
                )
            record = {
                name: _tokens(cell) if kind == "token_seq" else [cell]
                for (name, kind), cell in zip(types.items(), row, strict=True)
            }
            first = {"category": record[grouping][:1]} if grouping else {}
            yield {name: "|".join(tokens) for name, tokens in (record | first).items()}

    columns = list(types | ({"category": ""} if grouping else {}))
    allowed = {name: kind for name, kind in kinds.items() if not words(name) & _UNSAFE}
    return replace(record_sheet(str(path), records, columns), allowed=allowed, kinds=kinds)


def _types(path: Path) -> dict[str, str]:
    cells = (cell.strip().rpartition(":") for cell in next(lines(path)).split("\t"))
    return {name: kind for name, _, kind in cells}


def _tokens(cell: str) -> list[str]:
    """Spaces part the tokens, except in the converted Amazon files, which quote theirs."""
    return cell.strip("'").split("', '") if cell.startswith("'") else cell.split()
