"""The counters that `--counts` adds to the usual ones."""

import re

from deeptimestream.errors import InputError
from deeptimestream.features.entities import Vocabularies, grouping_column
from deeptimestream.features.spec import key_meanings

Keys = tuple[str, ...]

MOST_CROSSES = 16
_ITEMS_A_VALUE = 2  # at the least, or an attribute is only another name for the item


def crosses_for(text: str, vocabularies: Vocabularies, new_items: bool) -> list[Keys]:
    """From a list such as "author, user+device". The entry "auto" is for logs of `new_items`."""
    found: list[Keys] = []
    for entry in map(str.strip, text.split(",")):
        if entry == "auto":
            found += _automatic(vocabularies) if new_items else []
        elif entry not in ("none", ""):
            found.append(_keys(entry, vocabularies))
    if len(found := list(dict.fromkeys(found))) > MOST_CROSSES:
        raise InputError(f"--counts names {len(found)} counters, and the limit is {MOST_CROSSES}.")
    return found


def _automatic(vocabularies: Vocabularies) -> list[Keys]:
    """The finest attribute that items share, such as the author, alone and by user."""
    fields = vocabularies["item_attributes"].fields if "item_attributes" in vocabularies else []
    most = len(vocabularies["item_id"]) // _ITEMS_A_VALUE
    shared = [f for f in fields if f.kind == "categorical" and 1 < len(f.values) <= most]
    if not shared:
        return []
    name = max(shared, key=lambda field: len(field.values)).name
    by_user = [] if name == grouping_column(vocabularies) else [("user", f"item:{name}")]
    return [(f"item:{name}",), *by_user]


def _keys(entry: str, vocabularies: Vocabularies) -> Keys:
    known = [key for key in key_meanings(vocabularies) if key != "context"]

    def key_of(name: str) -> str:
        wanted = {"userid": "user", "itemid": "item"}.get(_plain(name), _plain(name))
        found = [key for key in known if _plain(key) == wanted]
        found = found or [key for key in known if _plain(key.partition(":")[2]) == wanted != ""]
        if len(found) > 1:
            raise InputError(f"--counts {name} could be {' or '.join(found)}. Write one of those.")
        if not found:
            raise InputError(
                f"--counts names {name.strip()!r}, which the model does not read. It has: "
                f"{', '.join(known)}. A column of the events needs --context."
            )
        return found[0]

    keys = {key_of(name) for name in entry.split("+")}
    if len(keys) > 2:
        raise InputError(f"--counts {entry} has {len(keys)} keys, and a counter has one or two.")
    return tuple(sorted(keys, key=known.index))


def _plain(name: str) -> str:
    """So that `Author ID` is `author_id`, as when the log was read."""
    return re.sub(r"[^\w:]|_", "", name.casefold())
