"""Finding the header below any title lines."""

from collections.abc import Collection, Sequence

from deeptimestream.errors import InputError
from deeptimestream.reading.parsing.names import key


def find_header(name: str, rows: Sequence[Sequence[str]], known: Collection[str]) -> int:
    """The first row with the most known column names.

    A sniffer goes by the widths of rows, and so may take a data row for a title.
    """
    filled = [{key(cell) for cell in row if cell.strip()} for row in rows]
    if not any(filled):
        raise InputError(f"{name} is empty. It needs a header and at least one row.")
    ranks = [
        (len(cells) > 1, sum(cell in known for cell in cells), bool(cells)) for cells in filled
    ]
    return ranks.index(max(ranks))


def column_names(header: Sequence[str]) -> list[str]:
    return [cell.strip() or f"unnamed {place}" for place, cell in enumerate(header, 1)]
