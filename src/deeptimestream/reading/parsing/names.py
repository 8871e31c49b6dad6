"""Column names: the spellings that are recognised, and how names are compared."""

import re
from collections.abc import Iterable
from functools import lru_cache

# For each role, levels of spellings. A better level wins; two matches in one level are ambiguous.
_SPELLINGS = {
    "user": (
        "user_id",
        "user uid customer_id visitor_id reviewer_id member_id",
        "session_id session visit_id visit",
    ),
    "item": (
        "item_id",
        "item iid video_id movie_id article_id product_id ad_id track_id parent_asin",
        "asin sku business_id",
    ),
    "time": (
        "timestamp",
        "time ts time_ms timestamp_ms datetime event_time impression_time unix_review_time",
        "date created_at",
    ),
    "label": ("label", "click clicked is_click is_clicked clk"),
    "event": ("event_type", "event event_name behavior behaviour behavior_type action action_type"),
    "category": ("category", "category_id cate_id cat_id cate cat item_category product_category"),
}


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """`User ID`, `userId` and `user_id` have the same key."""
    return re.sub(r"[\W_]+", "", name).casefold() or name.strip()


def feature_name(header: str) -> str:
    """`Author ID` and `authorId` become `author_id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)
    return re.sub(r"\W+", "_", spaced.casefold()).strip("_") or header.strip()


def words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", feature_name(name)))


def spellings(role: str) -> list[set[str]]:
    return [{key(name) for name in level.split()} for level in _SPELLINGS[role]]


def known_keys(more: Iterable[str] = ()) -> set[str]:
    """The keys by which a header is told from the title lines above it."""
    recognised = (level for role in _SPELLINGS if role != "event" for level in spellings(role))
    return {"id", *map(key, more)}.union(*recognised)
