"""The options for typed events, and the advice for a log that seems to need them."""

import re
from collections.abc import Sequence

from deeptimestream.errors import InputError
from deeptimestream.reading.limits import MAX_TARGETS
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.columns import as_text
from deeptimestream.reading.parsing.names import key, spellings, words
from deeptimestream.reading.roles import Roles
from deeptimestream.units import HOUR, SECOND, YEAR, seconds_in

IMPRESSION = "impression"  # the type of a row that has several labels
_MOST_LIKELY_TYPES = 12
_SHOWN = {"impression", "imp", "impr", "show", "shown", "display", "exposure"}
_WANTED = ("buy", "purchase", "transaction", "order", "conversion", "click", "cart", "addtocart")
_USUAL = {*_SHOWN, *_WANTED, "view", "pv", "pageview", "fav", "favourite", "favorite", "like"}


def typed_options(
    event_col: str | None,
    targets: Sequence[str],
    impression: str | None,
    window: str | float | None,
    labels: Sequence[str],
) -> dict[str, object]:
    """Fields of the schema. The types of a log with --event-col are found as it is read."""
    if window is not None and impression is None:
        raise InputError("--attribution-window joins targets to impressions. Add --impression.")
    if event_col is None and (targets or impression is not None):
        raise InputError("--target and --impression are values of a column. Add --event-col.")
    if event_col is not None and not targets:
        raise InputError("--event-col needs the type to predict, as in --target buy.")
    if event_col is None and len(labels) < 2:
        return {}
    if event_col is None:
        targets, impression = labels, IMPRESSION
    types = [cells.event_type(name) for name in [*targets, *filter(None, [impression])]]
    if len(set(types)) < len(types) or "" in (*types, impression):
        raise InputError(f"Give each target and the impression a name of its own, not {types}.")
    if len(targets) > MAX_TARGETS:
        raise InputError(f"There are {len(targets)} objectives, and the limit is {MAX_TARGETS}.")
    fields = {"targets": tuple(targets), "labelled": impression is not None}
    if event_col is None:
        return fields | {"types": tuple(types)}
    return fields | {"attribution_window": _window(window) if impression else 0}


def _window(given: str | float | None) -> int:
    try:
        window = HOUR if given is None else float(seconds_in(given)) * SECOND  # type: ignore[arg-type]
    except (TypeError, ValueError):
        window = -1
    if not 0 <= window <= YEAR:
        raise InputError(
            f"--attribution-window is {given!r}. Give seconds, or 30m, 1h or 7d, up to a year."
        )
    return round(window)


def likely_types(roles: Roles) -> dict[str, list[str]]:
    """An unused column that seems to hold event types, with those in the file's first rows."""
    names = {"type"}.union(*spellings("event"))
    for rows in roles.sheet.batches(roles.ignored) if roles.ignored else ():
        for name in sorted(roles.ignored, key=lambda name: key(name) not in names):
            if re.search("list|struct|map|binary|float|double", str(rows.batch[name].type)):
                continue
            found = rows.read(name, as_text).drop_null().unique()[: _MOST_LIKELY_TYPES + 1]
            types = sorted({cells.event_type(cell) for cell in found.to_pylist()})
            usual = sum(bool(words(each) & _USUAL) for each in types)
            if 1 < len(types) <= _MOST_LIKELY_TYPES and (key(name) in names or usual > 1):
                return {name: types}
        break
    return {}


def suggested_options(column: str, types: Sequence[str]) -> list[str]:
    shown = [name for name in types if words(name) & _SHOWN][:1]
    wanted = [name for word in _WANTED for name in types if word in words(name)]
    if shown:  # where impressions are logged, the click comes first
        wanted.sort(key=lambda name: "click" not in words(name))
    target = [name for name in wanted if name not in shown] or ["TYPE"]
    return ["--event-col", column, "--target", target[0], *["--impression"] * len(shown), *shown]
