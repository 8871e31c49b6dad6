"""Small logs that use types, weights, positions, outcomes and changing values, and their models."""

from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import torch

import deeptimestream as dts

T0 = 1_790_000_000  # seconds
HOUR, DAY = 3600, 86_400
USERS, ITEMS, DAYS = 30, 24, 12
CUT = T0 + 10 * DAY  # a model's log ends here, and newer events follow
QUICK = {"epochs": 1, "refit": False, "progress": False}
KEY = ("user_id", "item_id", "timestamp")


def table(rows):
    """With a column for every field that any row has."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in names})


def shuffled(rows, seed=0):
    return [rows[n] for n in np.random.default_rng(seed).permutation(len(rows))]


def price(item, time):
    """It passes 10, where text and numbers sort differently."""
    return 7.5 + int(item[1:]) % 3 + (time - T0) // DAY % 4


def visits(random, size):
    """Distinct rows with ties, anonymous users, and users and items that come only after `CUT`."""
    found = {}
    for time in np.sort(T0 + 60 * random.integers(DAYS * 24 * 60, size=size)).tolist():
        new = 3 * (time >= CUT)
        user = f"u{random.integers(USERS + new)}" if random.random() > 0.1 else None
        for item in random.integers(ITEMS + new, size=random.integers(1, 3)):
            found[user, f"i{item}", time] = None
    return [dict(zip(KEY, key, strict=True)) for key in found]


def item_values(row):
    item, time = row["item_id"], row["timestamp"]
    return {"price": price(item, time), "category": f"c{(int(item[1:]) + time // (5 * DAY)) % 4}"}


def item_table():
    vectors = np.random.default_rng(0).normal(size=(ITEMS + 1, 4)).round(4).tolist()
    return [{"item_id": f"i{n}", "price": 1.5, "title": v} for n, v in enumerate(vectors)]


def ads(random):
    """Impressions, with clicks and purchases as rows of their own."""
    rows = []
    for row in visits(random, 900):
        row |= {"bid": round(random.random(), 6), "w": int(random.integers(1, 4))}
        rows.append(row | {"event": "shown", "slot": int(random.integers(3))})
        if random.random() < 0.4:
            row |= {"timestamp": row["timestamp"] + int(random.choice([0, 7, 900]))}
            rows.append(row | {"event": "click"})
            if random.random() < 0.5:
                rows.append(row | {"event": "Buy", "amount": round(90 * random.random(), 2)})
    rows = list({(*map(row.get, KEY), row["event"]): row for row in rows}.values())
    options = {"event_col": "event", "target": ["click", "buy"], "impression": "shown"}
    options |= {"outcome": ["amount"], "weight_col": "w", "position_col": "slot"}
    options |= {"context": ["bid"], "items": item_table()}
    return [row | item_values(row) for row in rows], options, {"base": "din"}


def shop(random):
    """Views, carts and purchases, with no impressions."""
    rows = [
        row | item_values(row) | {"event": str(random.choice(["view", "view", "cart", "buy"]))}
        for row in visits(random, 900)
    ]
    options = {"event_col": "event", "target": ["buy", "cart"], "item_columns": ["price"]}
    return rows, options, {"base": "dnn"}


def feed(random):
    """Several labels on a row. Some rows are sent again later, with a like."""
    rows = []
    for number, row in enumerate(visits(random, 900)):
        row |= {"event_id": f"e{number}", "watch": round(random.random(), 2)}
        row |= {"played": bool(random.random() < 0.4), "liked": bool(random.random() < 0.2)}
        rows.append(row)
        if random.random() < 0.1:
            rows.append(row | {"timestamp": row["timestamp"] + 1000, "liked": True})
    for row in rows:
        row["tier"] = row["user_id"] and f"t{row['timestamp'] // (4 * DAY) % 3}"
    options = {"label_col": ["played", "liked"], "outcome": ["watch"], "user_columns": ["tier"]}
    return rows, options, {"base": "dcn", "history": "shown", "feedback_delay": "5m"}


def late_clicks(random):
    """One label. A click is a second row, with another weight and outcome, and with no position."""
    rows = []
    for number, row in enumerate(visits(random, 900)):
        has_id = row["user_id"] is None or random.random() < 0.7
        row |= {"event_id": f"e{number}" if has_id else None}
        rows.append(row | {"label": 0, "w": 5, "slot": int(random.integers(3)), "watch": 0})
        if random.random() < 0.4:
            time = row["timestamp"] + has_id * int(random.choice([0, 7, 8 * HOUR]))
            rows.append(row | {"timestamp": time, "label": 1, "watch": round(random.random(), 2)})
    rows = [row | {"price": price(row["item_id"], row["timestamp"])} for row in rows]
    options = {"outcome": ["watch"], "weight_col": "w", "position_col": "slot"}
    return rows, options | {"item_columns": ["price"]}, {"base": "dnn"}


KINDS = {kind.__name__: kind for kind in (ads, shop, feed, late_clicks)}


class World:
    def __init__(self, kind):
        rows, self.options, self.settings = KINDS[kind](np.random.default_rng(0))
        self.kind, self.rows = kind, sorted(rows, key=lambda row: row["timestamp"])
        self.old = [row for row in self.rows if row["timestamp"] < CUT]
        self.new = self.rows[len(self.old) :]
        self.fields = (*KEY, *self.options.get("context", ()))
        self.candidates = [self.candidate(row) for row in self.old[-12::3] + self.new[::8]]

    def candidate(self, row):
        return {name: row[name] for name in self.fields}

    def read(self, rows):
        return dts.read_events(table(rows), **self.options)

    @cached_property
    def trained(self):
        return dts.train(self.read(self.old), **QUICK | self.settings)

    @cached_property
    def model(self):
        """With noise on its weights, so that every input moves its scores."""
        model = dts.train(self.read(self.old), **QUICK | self.settings | {"epochs": 0})
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for weights in model.network.parameters():
                weights += 0.1 * torch.randn(weights.shape, generator=generator)
        return model

    @cached_property
    def expected(self):
        return self.predict(table(self.new))

    def predict(self, events, candidates=None, model=None):
        """[candidates, objectives]"""
        scores = (model or self.model).predict_all(table(candidates or self.candidates), events)
        return np.column_stack(list(scores.values()))

    def live(self, scorer, candidates=None, history=lambda user: None):
        rows = []
        for row in candidates or self.candidates:
            item = {name: row[name] for name in row.keys() - {"user_id", "timestamp"}}
            user, time = row["user_id"], row["timestamp"]
            scores = scorer.score_all(user, [item], time, history=history(user))
            rows.append(np.concatenate(list(scores.values())))
        return np.array(rows)


world_of = cache(World)


def assert_same(scores, expected):
    np.testing.assert_allclose(scores, expected, atol=5e-6, rtol=0)
