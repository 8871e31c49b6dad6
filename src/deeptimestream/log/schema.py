"""How a log's files are read, and what their columns turned out to be."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Kind = Literal["categorical", "numeric", "multi", "vector"]
DateOrder = Literal["day-first", "month-first"]
TimeUnit = Literal[
    "s", "ms", "us", "ns", "spreadsheet-days",
    "yyyymm", "yyyymmdd", "yyyymmddhh", "yyyymmddhhmm", "yyyymmddhhmmss",
    "yymmdd", "yymmddhh", "yymmddhhmm", "yymmddhhmmss",
]  # fmt: skip
DecimalMark = Literal["point", "comma"]
ANONYMOUS = ""  # the user id of rows that have none


class Schema(BaseModel):
    """What was understood of a log. A model keeps it, to read later files the same way."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    labelled: bool = False  # it has impressions, so scores are click rates
    context: dict[str, Kind] = {}
    user_attributes: dict[str, Kind] = {}
    item_attributes: dict[str, Kind] = {}
    timezone: str = "UTC"

    columns: dict[str, str] = {}  # the file's header for each role: "user", "time", "weight", ...
    no_user: bool = False
    no_label: bool = False
    click_if: str | None = None
    keep_if: str | None = None
    date_order: DateOrder | None = None
    time_unit: TimeUnit | None = None  # None: told from the size of each number
    decimal: DecimalMark | None = None  # None: told from each column's values

    # A row with several labels is read as typed events: an impression, and one for each 1.
    types: tuple[str, ...] = ()  # by code: the targets, any impression, and then the others
    targets: tuple[str, ...] = ()  # as the user spelled them, the main one first
    attribution_window: int = 0  # microseconds
    positions: tuple[str, ...] = ()  # by code
    outcomes: tuple[str, ...] = ()
    vector_sizes: dict[str, int] = {}  # as for "item:embedding"

    likely_types: dict[str, list[str]] = {}  # an unused column that seems to hold event types
    ignored: dict[str, list[str]] = {}  # unused columns of "events", "users" and "items"
    repeated_rows: int = 0  # left out, as another of several overlapping files had them
    filtered_rows: int = 0  # rows that `keep_if` left out

    count_copies: bool = False  # identical rows of one file are separate events: see `repeats`
    ignores_event_id: bool = False  # that column named something else, such as a page view
    overruled: tuple[str, ...] = ()  # attributes, as "item:price", that events' columns do not set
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

    @property
    def namesakes(self) -> set[str]:
        """The attributes whose name, as a column of the events, means something else."""
        taken = {*self.context, *self.outcomes}
        named = {f"{owner}:{name}" for owner in ("user", "item") for name in taken}
        return named | {*self.overruled} - {"item:category"}

    @property
    def has_label_column(self) -> bool:
        """Whether each event has one label, as against a type."""
        return self.labelled and not self.types

    @property
    def has_several_labels(self) -> bool:
        return bool(self.targets) and "event" not in self.columns

    @property
    def impression_type(self) -> int | None:
        return len(self.targets) if self.labelled and self.types else None

    @property
    def objectives(self) -> tuple[str, ...]:
        return self.targets or (self.columns.get("label", "click"),)

    @property
    def marks(self) -> tuple[str, ...]:
        """The columns of `EventLog.marks`."""
        named = [role for role in ("weight", "position") if role in self.columns]
        return (*["type"] * bool(self.types), *named, *(f"outcome:{n}" for n in self.outcomes))

    @property
    def mark_columns(self) -> dict[str, str]:
        """The column of each mark but the type."""
        return {m: self.columns.get(m) or m.partition(":")[2] for m in self.marks if m != "type"}

    def for_candidates(self) -> "Schema":
        """For rows to score, of which only what is known beforehand is read."""
        roles = "user", "item", "time", "request"
        columns = {role: name for role, name in self.columns.items() if role in roles}
        unread = {"types": (), "targets": (), "outcomes": (), "click_if": None, "keep_if": None}
        return self.model_copy(
            update=unread | {"columns": columns, "labelled": False, "no_label": True}
        )

    def decimal_of(self, feature: str) -> DecimalMark | None:
        return self.decimal_marks.get(feature, self.decimal)
