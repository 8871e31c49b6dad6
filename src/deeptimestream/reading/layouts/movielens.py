"""MovieLens 100K, 1M and latest. Every rating counts as a click."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path

from deeptimestream.errors import InputError
from deeptimestream.reading.formats.delimited import headless_sheet
from deeptimestream.reading.formats.records import Record, record_sheet
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.formats.text import lines
from deeptimestream.reading.parsing.cells import quoted

_RATINGS = ["user_id", "item_id", "rating", "timestamp"]
_GENRES = (  # noqa: SIM905
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
).split()


def ratings_100k(path: Path) -> Sheet:
    return headless_sheet(path, _RATINGS, "\t")


def ratings_1m(path: Path) -> Sheet:
    """`::` is two delimiters around an empty column."""
    padded = ["user_id", "gap 1", "item_id", "gap 2", "rating", "gap 3", "timestamp"]
    return replace(headless_sheet(path, padded, ":"), columns=_RATINGS)


def ratings_latest(path: Path) -> Sheet:
    return headless_sheet(path, ["userId", "movieId", "rating", "timestamp"], ",", skip=1)


def users_100k(path: Path) -> Sheet:
    return _users(path, "|", ["user_id", "age", "gender", "occupation", "zip"])


def users_1m(path: Path) -> Sheet:
    return _users(path, "::", ["user_id", "gender", "age", "occupation", "zip"])


def movies_100k(path: Path) -> Sheet:
    def rows() -> Iterator[list[str]]:
        for row in _split(path, "|", 5 + len(_GENRES)):
            yield [*row[:2], "|".join(compress(_GENRES, (flag == "1" for flag in row[5:])))]

    return _movies(path, rows)


def movies_1m(path: Path) -> Sheet:
    return _movies(path, lambda: _split(path, "::", 3))


def movies_latest(path: Path) -> Sheet:
    return _movies(path, lambda: _fitting(path, islice(csv.reader(lines(path)), 1, None), 3))


def _users(path: Path, delimiter: str, columns: Sequence[str]) -> Sheet:
    def users() -> Iterator[Record]:
        return (dict(zip(columns, row, strict=True)) for row in _split(path, delimiter, 5))

    return replace(
        record_sheet(str(path), users, columns),
        allowed={"age": "numeric", "gender": "categorical", "occupation": "categorical"},
    )


def _movies(path: Path, rows: Callable[[], Iterable[list[str]]]) -> Sheet:
    def movies() -> Iterator[Record]:
        # MovieTweetings, which shares the layout, repeats some lines.
        for item, title, genres in dict.fromkeys(map(tuple, rows())):
            year = re.search(r"\((\d{4})\)", title[-12:])
            yield {
                "item_id": item,
                "title": title,
                "year": year and year[1],
                "genres": genres,
                "category": genres.partition("|")[0],
            }

    return replace(
        record_sheet(str(path), movies),
        allowed={"category": "categorical", "genres": "multi", "year": "numeric"},
    )


def _split(path: Path, delimiter: str, width: int) -> Iterator[list[str]]:
    return _fitting(path, (line.split(delimiter) for line in lines(path) if line), width)


def _fitting(path: Path, rows: Iterable[list[str]], width: int) -> Iterator[list[str]]:
    for row in filter(None, rows):
        if len(row) != width:
            raise InputError(
                f"{path}: the row for {quoted(row[0])} has {len(row)} cells, where MovieLens "
                f"has {width}. Download the file again."
            )
        yield row
