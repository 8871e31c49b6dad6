"""Public data sets in their publishers' layouts, known by a file's name and its first line."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from deeptimestream.errors import InputError
from deeptimestream.reading.formats.sheet import Sheet, reporting_damage
from deeptimestream.reading.formats.text import open_bytes, plain_name
from deeptimestream.reading.layouts import amazon, ebnerd, kuairand, movielens, recbole, taobao


@dataclass(frozen=True)
class Layout:
    part: str  # "event", "user" or "item"
    name: str
    first_line: str  # for Parquet, the column names joined by commas
    open: Callable[[Path], Sheet]


_ASIN, _REVIEWER, _RATED = r"[B\d][\dA-Z]{9}", r"A[\dA-Z]{8,}", r"\d(\.\d)?,\d+\s*$"
_JSON, _CSV = r".*\.jsonl?", r".*\.csv"
_LAYOUTS = (
    Layout("item", rf"meta{_JSON}", r"""['"](parent_)?asin['"]:""", amazon.metadata),
    Layout("event", _JSON, r'"reviewerID":', amazon.reviews),
    Layout("event", _JSON, r'"parent_asin":.*"verified_purchase":', amazon.reviews),
    Layout("event", _CSV, rf"^{_REVIEWER},{_ASIN},{_RATED}", amazon.ratings_2014),
    Layout("event", _CSV, rf"^{_ASIN},{_REVIEWER},{_RATED}", amazon.ratings_2018),
    Layout("event", r"u\.data|u.\.(base|test)", r"^\d+\t", movielens.ratings_100k),
    Layout("user", r"u\.user", r"^\d+\|", movielens.users_100k),
    Layout("item", r"u\.item", r"^\d+\|", movielens.movies_100k),
    Layout("event", r"ratings.*\.dat", r"^\d+::", movielens.ratings_1m),
    Layout("user", r"users\.dat", r"^\d+::[MF]::", movielens.users_1m),
    Layout("item", r"movies\.dat", r"^\d+::", movielens.movies_1m),
    Layout("event", _CSV, r"^userId,movieId,rating,timestamp\s*$", movielens.ratings_latest),
    Layout("item", _CSV, r"^movieId,title,genres\s*$", movielens.movies_latest),
    Layout("event", rf"log_{_CSV}", r"^user_id,video_id,date,hourmin", kuairand.log),
    Layout("user", rf"user_features{_CSV}", r"^user_id,user_active_degree", kuairand.table),
    Layout("item", rf"video_features_basic{_CSV}", r"^video_id,author_id", kuairand.videos),
    Layout("event", r".*\.parquet", r"article_ids_inview,article_ids_clicked", ebnerd.behaviors),
    Layout("item", r"articles\.parquet", r"^article_id,.*,category_str", ebnerd.articles),
    Layout("event", r".*\.inter", r":token", recbole.interactions),
    Layout("user", r".*\.user", r":token", recbole.attributes),
    Layout("item", r".*\.item", r":token", recbole.attributes),
    Layout("event", _CSV, r"^\d+,\d+,\d+,(pv|buy|cart|fav),-?\d+\s*$", taobao.behaviour),
)
_REPEATS_U_DATA = re.compile(r"u.\.(base|test)")


def layout_of(path: Path) -> Layout | None:
    named = [layout for layout in _LAYOUTS if re.fullmatch(layout.name, plain_name(path))]
    first = _first_line(path) if named else ""
    return next((layout for layout in named if re.search(layout.first_line, first)), None)


def public_files(folder: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """The files for each part, if the folder holds a public data set."""
    found: dict[Layout, list[Path]] = {}
    for file in files:
        if not _REPEATS_U_DATA.fullmatch(file.name) and (layout := layout_of(file)):
            found.setdefault(layout, []).append(file)
    parts = {layout.part: paths for layout, paths in found.items()}
    if "event" not in parts:
        return {}
    if len(parts) < len(found):
        names = ", ".join(paths[0].name for paths in found.values())
        raise InputError(f"{folder} mixes public data sets ({names}). Name the files to read.")
    return parts


def _first_line(path: Path) -> str:
    with reporting_damage(path):
        if path.suffix.lower() == ".parquet":
            return ",".join(pq.read_schema(path).names)
        with open_bytes(path) as file:
            return file.readline(1 << 16).decode("latin-1")
