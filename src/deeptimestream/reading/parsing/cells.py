"""What one cell means. Files and live requests share these functions, so they cannot disagree.

Each raises ValueError with the end of a sentence that starts with the cell's place and value.
"""

import decimal as exact
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize
from uuid import UUID

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.log.attributes import ARROW_TYPES
from deeptimestream.log.schema import ANONYMOUS, DecimalMark, Kind
from deeptimestream.reading.limits import (
    MAX_CELL_VALUES,
    MAX_ID_LENGTH,
    MAX_VECTOR_SIZE,
    MAX_WEIGHT,
)
from deeptimestream.reading.parsing.names import key

_SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
MISSING = frozenset({"", "na", "n/a", "nan", "null", "none", "<na>", "\\n", "-", "?"}).union(
    map(str.lower, _SPREADSHEET_ERRORS)
)
# Only as programs spell them: NA, Nan and Null are somebody's name.
NO_IDS = frozenset(
    {"", "NULL", "null", "(null)", "\\N", "nan", "NaN", "None", "<NA>", "N/A", "n/a", "undefined"}
).union(_SPREADSHEET_ERRORS)
DECIMAL_PADDING = r"^(0)E-\d+$|(\.\d*[1-9])0+$|\.0+$"  # replaced by its groups
THREE_DECIMALS = r"(\.\d{3})$"
LABELS = {"0": 0, "false": 0, "no": 0, "n": 0, "f": 0, "1": 1, "true": 1, "yes": 1, "y": 1, "t": 1}

_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}|(-?\d+)\.0+")
# Exactly three zeros may be a group of thousands, so 1.000 is left as it is.
_PLAIN_IDS = re.compile(r"[\w:/-]+", re.ASCII)
_WHOLE_ID = re.compile(r"(-?[0-9]+)(?:[.,]00?|\.0{4,})")
_ROUNDED_ID = re.compile(r"-?[0-9](?:[.,][0-9]+[eE]\+?|[eE]\+)[0-9]+")
_JSON_COLLECTION = re.compile(r"""(?:\[[-0-9"'].*\]|\[\]|\{".*\})$""")
_LOST_DIGITS = "is a float that has lost digits. Export the ids again, as text or integers"
_ASCII_FORMS = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)} | {0xFFE5: "¥", 0x2212: "-"}
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]+)?")
_DECORATION = re.compile(r"^[$€£¥]\s*|\s*[$€£¥%]$|(?<=\d)[\s'’](?=\d{3}\b)")  # noqa: RUF001
_NUMBER = {
    "point": re.compile(r"[-+]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"),
    "comma": re.compile(r"[-+]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?|,\d+)([eE][-+]?\d+)?"),
}
_NUMPY_TYPE = re.compile(r"np\.float\d+")  # as in [np.float32(0.5), np.float32(0.25)]
LIST_ENTRY = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"]+)""")


class NoIdError(ValueError):
    """An empty id, or a placeholder for one."""


def text(value: object) -> str | None:
    """A Python value as a text file would hold it, or None if it is missing."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, bytes):
        value = _spelled(value)
    if value is None or (value != value) is not False:  # NaN, NaT and pandas.NA
        return None
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, exact.Decimal):
        return re.sub(DECIMAL_PADDING, r"\1\2", str(value))
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, default=_plain, ensure_ascii=False)
    return str(value).strip() or None


def _plain(value: object) -> object:
    """For JSON, which NumPy's numbers are unknown to."""
    return float(str(value)) if isinstance(value, np.floating) else str(value)


def number_text(value: object) -> str | None:
    """`text` for a number. One that is typed, such as 1.234, cannot be taken for thousands."""
    cell = text(value)
    if cell is None or isinstance(value, str) or cell[-4:-3] != ".":
        return cell
    return re.sub(THREE_DECIMALS, r"\g<1>0", cell)


def identifier(value: object) -> str:
    """The id that a cell or a Python value stands for: 7, 7.0, "7.0" and " 7 " are all "7"."""
    cell = value.strip() if isinstance(value, str) else _id_text(value)
    if cell in NO_IDS:
        raise NoIdError("stands for a missing id. Fill it in, or leave the row out")
    if len(cell) > MAX_ID_LENGTH:
        raise ValueError(f"is over the limit of {MAX_ID_LENGTH:,} characters for an id. Shorten it")
    if cell.isascii() and cell.isalnum():
        return cell
    if whole := _WHOLE_ID.fullmatch(cell):
        if abs(int(whole[1])) >= 2**53:
            raise ValueError(_LOST_DIGITS)
        return whole[1]
    if _ROUNDED_ID.fullmatch(cell):  # 1.23457E+15 is what a spreadsheet makes of many ids
        raise ValueError(_LOST_DIGITS)
    if _JSON_COLLECTION.match(cell):  # as `text` writes the lists of a JSON Lines file
        raise ValueError("is not one id. Give each id a row of its own")
    if not cell.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in cell):
        raise ValueError("holds a NUL or half a surrogate pair. Write it as valid Unicode")
    return normalize("NFC", cell)


def plain_identifiers(values: list[Any]) -> list[str] | None:
    """`identifier` for each, many times faster, or None if any of them needs a closer look."""
    if not (kinds := set(map(type, values))) <= {str, int}:
        return None
    try:
        ids = list(map(str, values)) if int in kinds else values
    except ValueError:  # a number of thousands of digits
        return None
    is_plain = _PLAIN_IDS.fullmatch("".join(ids)) and max(map(len, ids)) <= MAX_ID_LENGTH
    return ids if is_plain and NO_IDS.isdisjoint(ids) else None


def user_identifier(value: object) -> str:
    """`identifier`, but a row with no id is anonymous."""
    try:
        return identifier(value)
    except NoIdError:
        return ANONYMOUS


def exact_below(kind: type) -> int:
    """The size from which a float of this type stands for several whole numbers."""
    return 2 ** (np.finfo(kind).nmant + 1)


def _id_text(value: object) -> str:
    if isinstance(value, float | np.floating):
        if abs(float(value)) >= exact_below(type(value)):
            raise ValueError(_LOST_DIGITS)
    elif isinstance(value, bool | np.bool_) or not (
        value is None or isinstance(value, int | np.integer | bytes | UUID | exact.Decimal)
    ):
        raise ValueError(f"is a {type(value).__name__}, not one id. Give text or a whole number")
    return text(value) or ""


def _spelled(data: bytes) -> str:
    """Bytes as the text that they encode, or else as a UUID or in hexadecimal."""
    with suppress(UnicodeDecodeError):
        if (decoded := data.decode()).isprintable():
            return decoded
    return str(UUID(bytes=data)) if len(data) == 16 else data.hex()


def category(cell: str) -> str:
    if whole := _WHOLE.fullmatch(cell):
        return whole[1] or whole[2]
    return cell.lower() if cell.lower() in ("true", "false") else normalize("NFC", cell)


def label(cell: str) -> int:
    try:
        return LABELS[category(cell).lower()]
    except KeyError:
        raise ValueError(
            "is not 0/1, true/false or yes/no. Say which rows are clicks with --click-if, as in "
            "--click-if 'rating >= 4', or that all are with --no-label"
        ) from None


def event_type(cell: str, known: Sequence[str] = ()) -> str:
    name = category(normalize("NFKC", cell).strip()).casefold()
    if known and name not in known:
        raise ValueError(
            f"is not one of the model's event types: {', '.join(known)}. Correct it, leave such "
            "rows out, or train anew on a log that has it"
        )
    return name


def position(cell: str) -> str | None:
    return None if cell.lower() in MISSING else category(cell)


def weight(cell: str, decimal: DecimalMark | None = None) -> float | None:
    value = number(cell, decimal) if _is_number_or_missing(cell) else -1
    if value is not None and not 0 <= value <= MAX_WEIGHT:
        raise ValueError(
            f"is not a weight. Give the number of rows that this one stands for, from 0 to "
            f"{MAX_WEIGHT:,}, and never a negative one"
        )
    return value


def outcome(cell: str, decimal: DecimalMark | None = None) -> float | None:
    if cell.lower() in LABELS:
        return LABELS[cell.lower()]
    if not _is_number_or_missing(cell):
        raise ValueError("is not a number, as an outcome must be. Correct it")
    return number(cell, decimal)


def _is_number_or_missing(cell: str) -> bool:
    return bool(_PLAIN_NUMBER.fullmatch(cell) or cell.lower() in MISSING or readings(cell))


def mark(name: str, cell: str, decimal: DecimalMark | None = None) -> float | str | None:
    """The position, the weight or an outcome, by its name in `Schema.marks`."""
    if name == "position":
        return position(cell)
    return weight(cell, decimal) if name == "weight" else outcome(cell, decimal)


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number."""
    bare = _DECORATION.sub("", cell if cell.isascii() else cell.translate(_ASCII_FORMS))
    plain = {"point": bare.replace(",", ""), "comma": bare.replace(".", "").replace(",", ".")}
    return {mark: float(plain[mark]) for mark, form in _NUMBER.items() if form.fullmatch(bare)}


def number(cell: str, decimal: DecimalMark | None = None) -> float | None:
    if decimal != "comma" and _PLAIN_NUMBER.fullmatch(cell):  # the usual case, many times quicker
        return float(cell)
    if cell.lower() in MISSING:
        return None
    found = readings(cell)
    if decimal is None and "," in cell and len(set(found.values())) > 1:
        raise ValueError(
            f"could be {found['comma']:g} or {found['point']:g}. "
            "Pass --decimal comma or --decimal point"
        )
    value = found.get(decimal or "", next(iter(found.values()), None))
    if value is None or not math.isfinite(value):
        raise ValueError(
            "is not a finite number. Correct it, or train with --categorical for this column"
        )
    return value


def values(cell: str) -> list[str] | None:
    """The entries of `a|b`, `a,b`, `a;b`, or of a list as JSON, Python or NumPy prints it."""
    if cell[0] + cell[-1] == "[]":
        try:
            entries = json.loads(cell)
        except (ValueError, RecursionError):
            entries = ["".join(groups) for groups in LIST_ENTRY.findall(cell[1:-1])]
    else:
        entries = re.split(r"[|,;]", cell, maxsplit=MAX_CELL_VALUES)
    if len(entries) > MAX_CELL_VALUES:
        raise ValueError(f"holds more than {MAX_CELL_VALUES:,} values, the limit. Shorten it")
    return [category(entry) for entry in map(text, entries) if entry] or None


def vector_entries(cell: str) -> list[str]:
    return re.findall(r"[^\s,;|\[\](){}]+", _NUMPY_TYPE.sub("", cell) if "np." in cell else cell)


def vector(cell: str) -> list[float] | None:
    """The numbers of a list as JSON, Python or NumPy prints it, or with only separators."""
    if cell.lower() in MISSING:
        return None
    try:
        entries = np.array(vector_entries(cell), dtype=np.float64)
    except ValueError:
        entries = np.array([np.nan])
    if not (np.abs(entries) <= np.finfo(np.float32).max).all():
        raise ValueError("is not a vector of finite numbers. Write every entry out in full")
    if len(entries) > MAX_VECTOR_SIZE:
        raise ValueError(f"has more than {MAX_VECTOR_SIZE:,} entries, the limit for a vector")
    return entries.astype(np.float32).tolist() or None


READERS = {"categorical": category, "numeric": number, "multi": values, "vector": vector}


def quoted(cell: object) -> str:
    shown = str(cell)
    return repr(shown if len(shown) <= 60 else shown[:60] + "...")


def feature_table(records: Sequence[Mapping[str, object]], kinds: Mapping[str, Kind]) -> pa.Table:
    """Type Python or JSON values as the file reader does. Absent features are null."""
    rows = [{key(name): value for name, value in record.items()} for record in records]
    columns = {
        name: pa.array([_typed(row.get(key(name)), name, kind) for row in rows], ARROW_TYPES[kind])
        for name, kind in kinds.items()
    }
    return table_of(columns, len(rows))


def table_of(columns: Mapping[str, pa.Array | pa.ChunkedArray], rows: int) -> pa.Table:
    """A table that keeps its number of rows even if it has no columns."""
    return pa.table(columns) if columns else pa.table({"": pa.nulls(rows)}).select([])


def _typed(value: object, name: str, kind: Kind) -> object:
    cell = text(value)
    try:  # JSON can carry half a surrogate pair, which does not encode
        return cell and READERS[kind](cell.encode().decode())  # type: ignore[operator]
    except ValueError as error:
        raise InputError(f"{name}: {quoted(cell)} {error}.") from None
