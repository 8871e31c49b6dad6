"""Amazon reviews of 2014, 2018 and 2023. Every review counts as a click."""

import ast
import html
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from deeptimestream.reading.formats.delimited import headless_sheet
from deeptimestream.reading.formats.records import Record, json_records, record_sheet
from deeptimestream.reading.formats.sheet import Sheet

_PRICE = re.compile(r"\$?(\d[\d,]*(?:\.\d+)?)")
_RELATED = re.compile(r"'related': \{[^{}]*\}")


def reviews(path: Path) -> Sheet:
    columns = list(next(json_records(path)))
    return replace(record_sheet(str(path), lambda: json_records(path), columns), clicks_alone=True)


def ratings_2014(path: Path) -> Sheet:
    return headless_sheet(path, ["user_id", "item_id", "rating", "timestamp"], ",")


def ratings_2018(path: Path) -> Sheet:
    return headless_sheet(path, ["item_id", "user_id", "rating", "timestamp"], ",")


def metadata(path: Path) -> Sheet:
    def products() -> Iterator[Record]:
        seen = set()  # the 2018 files repeat some products
        for product in map(_product, json_records(path, _parse)):
            if (item := product.get("parent_asin") or product.get("asin")) not in seen:
                seen.add(item)
                yield product

    sheet = record_sheet(str(path), products, list(next(products())))
    return replace(
        sheet, allowed={"category": "categorical", "brand": "categorical", "price": "numeric"}
    )


def _parse(line: str) -> Any:
    """The 2014 lines are Python literals, most of whose bulk is the unused `related`."""
    if line.startswith("{'"):
        return ast.literal_eval(_RELATED.sub("'related': None", line))
    return from_json(line)


def _product(record: Record) -> Record:
    category = record.get("categories") or record.get("category")
    while category and isinstance(category, list):
        category = category[-1]
    category = category or record.get("main_category") or record.get("main_cat")
    price = _PRICE.match(str(record.get("price")))
    return {
        **record,
        "category": category and html.unescape(category),
        "brand": record.get("brand") or record.get("store"),
        "price": price and price[1].replace(",", ""),
    }
