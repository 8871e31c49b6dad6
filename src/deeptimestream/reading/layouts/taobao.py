"""Taobao UserBehavior. Views, purchases, carts and favourites all count as clicks."""

from dataclasses import replace
from pathlib import Path

from deeptimestream.reading.formats.delimited import headless_sheet
from deeptimestream.reading.formats.sheet import Sheet


def behaviour(path: Path) -> Sheet:
    """A few items change category. Each keeps its first."""
    sheet = headless_sheet(path, ["user_id", "item_id", "category", "behavior", "timestamp"], ",")
    return replace(sheet, allowed={"category": "categorical"})
