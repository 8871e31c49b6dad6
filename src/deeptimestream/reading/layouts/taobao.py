"""Taobao UserBehavior. Its event types are pv, cart, fav and buy."""

from dataclasses import replace
from pathlib import Path

from deeptimestream.reading.formats.delimited import headless_sheet
from deeptimestream.reading.formats.sheet import Sheet


def behaviour(path: Path) -> Sheet:
    sheet = headless_sheet(path, ["user_id", "item_id", "category", "behavior", "timestamp"], ",")
    defaults = {"event_col": "behavior", "target": ["pv"]}
    return replace(sheet, allowed={"category": "categorical"}, defaults=defaults)
