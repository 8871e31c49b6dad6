"""EB-NeRD, where a row is a page of articles. Each article shown becomes an impression."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.log.schema import Kind
from deeptimestream.reading.formats.parquet import parquet_sheet
from deeptimestream.reading.formats.sheet import Sheet

_SHOWN, _CLICKED = "article_ids_inview", "article_ids_clicked"
_ALLOWED: dict[str, Kind] = {
    "category": "categorical",
    "subcategory": "multi",
    "topics": "multi",
    "article_type": "categorical",
    "premium": "categorical",
    "sentiment_label": "categorical",
}


def behaviors(path: Path) -> Sheet:
    pages = parquet_sheet(path, {})
    shared = [column for column in pages.columns if column not in (_SHOWN, _CLICKED)]

    def scan(wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        kept = [column for column in wanted if column in shared]
        for batch in pages.scan([*kept, _SHOWN, _CLICKED]):
            page = pc.list_parent_indices(batch[_SHOWN])
            clicked = pc.is_in(_pairs(batch[_SHOWN]), _pairs(batch[_CLICKED]))
            repeated = {column: batch[column].take(page) for column in kept}
            yield pa.record_batch(
                {**repeated, "item_id": batch[_SHOWN].flatten(), "label": clicked}
            )

    return Sheet(pages.name, ["item_id", "label", *shared], scan)


def articles(path: Path) -> Sheet:
    return replace(parquet_sheet(path, {}), allowed=_ALLOWED)


def _pairs(articles: pa.Array) -> pa.Array:
    """One number for each page and article."""
    return pc.add(pc.shift_left(pc.list_parent_indices(articles), 32), articles.flatten())
