"""How a log's files are read, and what their columns turned out to be."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Kind = Literal["categorical", "numeric", "multi"]
DateOrder = Literal["day-first", "month-first"]
TimeUnit = Literal[
    "s", "ms", "us", "ns", "spreadsheet-days",
    "yyyymm", "yyyymmdd", "yyyymmddhh", "yyyymmddhhmm", "yyyymmddhhmmss",
    "yymmdd", "yymmddhh", "yymmddhhmm", "yymmddhhmmss",
]  # fmt: skip
DecimalMark = Literal["point", "comma"]


class Schema(BaseModel):
    """What was understood of a log. A model keeps it, to read later files the same way."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    labelled: bool = False
    context: dict[str, Kind] = {}
    user_attributes: dict[str, Kind] = {}
    item_attributes: dict[str, Kind] = {}
    timezone: str = "UTC"

    columns: dict[str, str] = {}  # the file's own header for "user", "item", "time" and "label"
    no_label: bool = False
    click_if: str | None = None
    keep_if: str | None = None
    date_order: DateOrder | None = None
    time_unit: TimeUnit | None = None  # None: told from the size of each number
    decimal: DecimalMark | None = None  # None: told from each column's values

    ignored: dict[str, list[str]] = {}  # unused columns of "events", "users" and "items"
    repeated_rows: int = 0  # left out, as another of several overlapping files had them
    filtered_rows: int = 0  # rows that `keep_if` left out

    count_copies: bool = False  # identical rows of one file are separate events: see `repeats`
    ignores_event_id: bool = False  # that column named something else, such as a page view
    overruled: tuple[str, ...] = ()  # as "item:category", where a side table overruled the events
    decimal_marks: dict[str, DecimalMark] = {}  # that training found, as for "item:price"

    @property
    def feature_kinds(self) -> dict[str, Kind]:
        """By owner and name, as in "context:device" and "item:price"."""
        owners = {
            "context": self.context,
            "user": self.user_attributes,
            "item": self.item_attributes,
        }
        return {f"{o}:{name}": kind for o, kinds in owners.items() for name, kind in kinds.items()}

    def mark_of(self, feature: str) -> DecimalMark | None:
        return self.decimal_marks.get(feature, self.decimal)
