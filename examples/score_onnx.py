"""Score from a folder that `dts export` wrote, with onnxruntime and NumPy alone.

python examples/score_onnx.py exported
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

SECOND = 1_000_000


class Scorer:
    def __init__(self, folder):
        folder = Path(folder)
        self.about = json.loads((folder / "dts-export.json").read_text())
        self.vocabularies = json.loads((folder / "vocabularies.json").read_text())
        self.codes = {item: code for code, item in enumerate(self.vocabularies["items"])}
        self.snapshot = dict(np.load(folder / "item_counts.npz"))
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")

    def score(self, items, time, events=(), profile=None, context=None):
        """`events` holds the user's (time, item, label), with times in Unix seconds.

        If the model counts by user and context, an event's context comes fourth.
        """
        new = {}  # items that are not in the export get the next codes

        def code(item):
            if item in self.codes:
                return self.codes[item]
            return new.setdefault(item, len(self.codes) + len(new))

        time = round(time * SECOND)
        events = sorted(events, key=lambda event: event[:3])
        contexts = [event[3] if len(event) > 3 else {} for event in events]
        events = [(round(then * SECOND), code(item), label) for then, item, label, *_ in events]
        events = np.array(events, dtype=np.int64).reshape(-1, 3)
        known = events[:, 0] < time - round(self.about["feedback_delay"] * SECOND)
        history = events[known & (events[:, 2] == 1)][-self.about["max_history"] :]

        feed = {"time": [time], "item": [code(item) for item in items], **self.snapshot}
        feed["event_time"], feed["event_item"], feed["event_label"] = events.T
        feed["history_time"], feed["history_item"], _ = history.T
        if "item_counts" in feed:
            feed["item_counts"] = feed["item_counts"].take(feed["item"], axis=0, mode="clip")
        feed["profile_rows"], feed["profile_weights"] = self.encode("profile", profile or {})
        shared = self.encode("context", context or {})
        feed["context_rows"], feed["context_weights"] = (
            np.tile(x, (len(items), 1)) for x in shared
        )
        inputs = self.about["inputs"].items()
        if "event_context" in self.about["inputs"]:
            fields = self.vocabularies["context"]
            first = [self.tokens(f, each.get(f["name"]))[0][0] for each in contexts for f in fields]
            feed["event_context"] = np.reshape(first, (-1, len(fields)))
        return self.session.run(None, {k: np.array(feed[k], v["dtype"]) for k, v in inputs})[0]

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
        each = value if isinstance(value, list) and value else [value]
        return [(first + (known.index(v) + 1 if v in known else 0), 1 / len(each)) for v in each]


if __name__ == "__main__":
    scorer = Scorer(sys.argv[1])
    items, now = scorer.vocabularies["items"][:5], scorer.about["newest_event"] / SECOND + 60
    for item, score in zip(
        items, scorer.score(items, now, [(now - 600, items[0], 1)]), strict=True
    ):
        print(f"{item}\t{score:.6f}")
