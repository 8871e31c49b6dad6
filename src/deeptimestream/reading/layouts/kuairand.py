"""KuaiRand. The statistics of videos average over the future, so only basic features are used."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.log.schema import Kind
from deeptimestream.reading.formats.delimited import delimited_sheet
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.parsing.names import known_keys

_ALLOWED: dict[str, Kind] = {
    "category": "categorical",
    "tag": "multi",
    "author_id": "categorical",
    "video_type": "categorical",
    "upload_type": "categorical",
    "music_type": "categorical",
    "video_duration": "numeric",
}
_OUTCOMES = ("play_time_ms", "long_view", "is_like")


def table(path: Path) -> Sheet:
    return delimited_sheet(path, known_keys())


def log(path: Path) -> Sheet:
    return replace(table(path), defaults={"outcome": _OUTCOMES})


def videos(path: Path) -> Sheet:
    """The first tag is the category."""
    plain = table(path)
    plain.require("tag", "which KuaiRand publishes")

    def scan(_: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in plain.scan(plain.columns):
            first_tag = pc.replace_substring_regex(batch["tag"], ",.*", "")
            yield batch.append_column("category", first_tag)

    return Sheet(plain.name, [*plain.columns, "category"], scan, allowed=_ALLOWED)
