"""Taobao UserBehavior. Views, purchases, carts and favourites all count as clicks."""

from pathlib import Path

from deeptimestream.reading.delimited import headless_sheet
from deeptimestream.reading.sheet import Sheet


def behaviour(path: Path) -> Sheet:
    return headless_sheet(path, ["user_id", "item_id", "category", "behavior", "timestamp"], ",")
