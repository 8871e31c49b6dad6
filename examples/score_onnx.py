"""Score from a folder that `dts export` wrote, with onnxruntime and NumPy alone.

python examples/score_onnx.py exported
"""

import json
import sys
from bisect import bisect_right
from collections import namedtuple
from pathlib import Path

import numpy as np
import onnxruntime

SECOND = 1_000_000
Event = namedtuple("Event", "time item what columns")  # `what` is a label, or a type's code


def in_order(events):
    return sorted(events, key=lambda event: event[:3])


class Scorer:
    def __init__(self, folder):
        folder = Path(folder)
        self.about = json.loads((folder / "dts-export.json").read_text())
        self.vocabularies = json.loads((folder / "vocabularies.json").read_text())
        self.codes = {item: code for code, item in enumerate(self.vocabularies["items"])}
        self.snapshot = dict(np.load(folder / "item_counts.npz"))
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")
        self.marks = self.about.get("marks", {})  # format 1 has no marks and no versions
        self.versions = {}  # by item: from when each holds, and its code
        versions = self.vocabularies.get("versions", [])
        for code, (item, since) in enumerate(versions, len(self.codes)):
            self.versions.setdefault(item, []).append((since, code))
        self.first_new = len(self.codes) + len(versions)

    def score(self, items, time, events=(), profile=None, context=None, target=None):
        """`events` holds the user's (time, item, what), with times in Unix seconds.

        `what` is the label, a list of several labels, or the type. A dictionary may come fourth,
        with the event's weight, position, outcomes and context, by their columns' names.
        `context` is one dictionary, or a list with one for each item.
        """
        new = {}  # items that are not in the export get the next codes

        def code(item, time):
            if item not in self.codes:
                return new.setdefault(item, self.first_new + len(new))
            versions = self.versions.get(item, [])
            place = bisect_right(versions, time, key=lambda version: version[0])
            return versions[place - 1][1] if place else self.codes[item]

        time, inputs = round(time * SECOND), self.about["inputs"]
        events = in_order(each for event in events for each in self.read(*event))
        feed = {"time": [time], "item": [code(item, time) for item in items], **self.snapshot}
        for part, rows in ("event", events), ("history", self.history(events, time)):
            feed[f"{part}_time"] = [row.time for row in rows]
            # An event has the values of its own moment, and a candidate those from before it.
            feed[f"{part}_item"] = [code(row.item, row.time + 1) for row in rows]
            if names := self.marks.get(f"{part}_marks"):
                marks = [self.mark(row, name) for row in rows for name in names]
                feed[f"{part}_marks"] = np.array(marks, np.float32).reshape(-1, len(names))
        feed["event_label"] = [row.what for row in events]
        if "item_counts" in feed:
            feed["item_counts"] = feed["item_counts"][[self.codes.get(i, -1) for i in items]]
        feed["profile_rows"], feed["profile_weights"] = self.encode("profile", profile or {})
        feed["context_rows"], feed["context_weights"] = self.contexts(context or {}, len(items))
        if "event_context" in inputs:
            fields = self.vocabularies["context"]
            first = [self.tokens(f, e.columns.get(f["name"]))[0][0] for e in events for f in fields]
            feed["event_context"] = np.reshape(first, (-1, len(fields)))
        feed = {name: np.array(feed[name], kind["dtype"]) for name, kind in inputs.items()}
        return self.session.run([f"score_{target}" if target else "score"], feed)[0]

    def read(self, time, item, what, columns=None):
        """A row with several labels is an impression, and an event for each label that is 1."""
        if not (types := self.marks.get("types")):
            codes = [what]
        elif not isinstance(what, str):
            codes = [*np.flatnonzero(what), self.marks["impression_type"]]
        elif what.casefold() in types:
            codes = [types.index(what.casefold())]
        else:
            raise ValueError(f"{what!r} is not one of the model's event types, {types}.")
        return [Event(round(time * SECOND), item, code, columns or {}) for code in codes]

    def history(self, events, time):
        is_shown = self.about.get("history") == "shown"
        if self.marks.get("types"):
            rows = [e for e in events if is_shown or e.what != self.marks["impression_type"]]
        else:  # a click gets the type 0, and an impression 1
            rows = [e._replace(what=0) for e in events if e.what == 1]
            rows = in_order(rows + [e._replace(what=1) for e in events if is_shown])
        known_until = time - round(self.about["feedback_delay"] * SECOND)
        return [row for row in rows if row.time < known_until][-self.about["max_history"] :]

    def mark(self, event, name):
        if name == "type":
            return event.what
        value = event.columns.get(self.marks["columns"][name])
        if name == "position":
            positions, value = self.marks["positions"], str(value).removesuffix(".0")
            return positions.index(value) if value in positions else np.nan
        if value is None or np.isnan(value):
            return 1 if name == "weight" else np.nan
        return value

    def contexts(self, context, size):
        """Rows and weights as [candidates, tokens], padded with weights of 0."""
        if isinstance(context, dict):
            return (np.tile(x, (size, 1)) for x in self.encode("context", context))
        if len(context) != size:
            raise ValueError(f"There are {len(context)} contexts for {size} items.")
        rows, weights = zip(*(self.encode("context", each) for each in context), strict=True)
        width = max(map(len, rows))
        return ([x + [0] * (width - len(x)) for x in part] for part in (rows, weights))

    def encode(self, table, values):
        """Embedding rows and their weights. A value that is left out counts as unknown."""
        fields = self.vocabularies.get(table, [])
        tokens = [token for f in fields for token in self.tokens(f, values.get(f["name"]))]
        return [row for row, _ in tokens], [weight / len(fields) ** 0.5 for _, weight in tokens]

    @staticmethod
    def tokens(field, value):
        """One field's (row, weight) pairs."""
        known, first = field["values"], field["first_row"]
        if field["kind"] == "numeric" and value is not None:  # between two quantiles
            place = first + np.interp(value, known, np.arange(1, len(known) + 1))
            return [(np.floor(place), 1 - place % 1), (np.ceil(place), place % 1)]
        if field["kind"] == "vector" and value is not None:  # a row for each component
            return list(enumerate(np.dot(known, [*value, 1]), first + 1))
        each = value if isinstance(value, list) and value else [value]
        return [(first + (known.index(v) + 1 if v in known else 0), 1 / len(each)) for v in each]


if __name__ == "__main__":
    scorer = Scorer(sys.argv[1])
    items, now = scorer.vocabularies["items"][:5], scorer.about["newest_event"] / SECOND + 60
    click = (scorer.marks.get("types") or [1])[0]
    scores = scorer.score(items, now, [(now - 600, items[0], click)])
    for item, score in zip(items, scores, strict=True):
        print(f"{item}\t{score:.6f}")
