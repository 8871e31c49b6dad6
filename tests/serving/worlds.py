"""A small log cut in two: the part that a model holds, and the part that arrives live."""

import random
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

import deeptimestream as dts
from deeptimestream.nn.network import Network
from deeptimestream.training.start import spec_for
from deeptimestream.units import SECOND

LOGGED = 1_200


class World:
    def __init__(self, impressions):
        simulation = dts.simulate(30, 40, events=2_000, days=10, impressions=impressions)
        log, topics = simulation.log, simulation.log.item_attributes["category"].to_pylist()
        users, items = log.user_ids.to_pylist(), log.item_ids.to_pylist()
        rows = {}
        for event in np.argsort(log.time, kind="stable"):
            user, item, time = log.user[event], log.item[event], int(log.time[event]) // SECOND
            is_live = len(rows) >= LOGGED
            row = {
                "user_id": ("new-" if is_live and user % 7 == 0 else "") + users[user],
                "item_id": ("new-" if is_live and item % 5 == 0 else "") + items[item],
                "timestamp": time - time % 3600,  # so that some are tied
                "category": topics[item],
            }
            if impressions:
                row |= {"label": int(log.label[event] or event % 4 == 0)}
                row |= {"device": "ab"[event % 2], "age": 20 + int(user), "tags": f"x|t{item % 3}"}
            rows[row["user_id"], row["item_id"], row["timestamp"]] = row
        rows = list(rows.values())
        self.logged = rows[:LOGGED]
        self.live = [row | {"event_id": f"e{n}"} for n, row in enumerate(rows[LOGGED:])]
        self.end, self.context = rows[-1]["timestamp"], {"device": "a"} if impressions else {}
        self.items = [*sorted({row["item_id"] for row in rows}), "never-met"]
        self.users = [*sorted({row["user_id"] for row in rows})[::9], "nobody"]

    @cached_property
    def trained(self):
        options = {}
        if self.context:
            options["context"] = list(self.context)
            options["users"] = self._side_table("user_id", "age")
            options["items"] = self._side_table("item_id", "tags")
        log = dts.read_events(pa.Table.from_pylist(self.logged), **options)
        return dts.train(log, epochs=1, progress=False)

    @cached_property
    def model(self):
        return self.model_with()

    def model_with(self, **changes):
        """Random weights, so that every input moves the score, as it would not near the start."""
        trained = self.trained
        settings = trained.settings.model_copy(update={"max_history": 12} | changes)
        torch.manual_seed(0)
        network = Network(
            settings,
            spec_for(trained.dataset, settings),
            trained.vocabularies,
            trained.network.span,
        )
        for weight in network.parameters():
            weight.data += torch.randn_like(weight) * 0.1
        return dts.Model(network.eval(), trained.vocabularies, trained.log, trained.record)

    def shuffled(self, seed=0):
        return random.Random(seed).sample(self.live, len(self.live))

    @property
    def questions(self):
        times = self.live[len(self.live) // 2]["timestamp"], self.end + 60
        return [(user, time) for user in self.users for time in times]

    def predicted(self, model, events=None):
        rows = [
            {"user_id": user, "item_id": item, "timestamp": time, **self.context}
            for user, time in self.questions
            for item in self.items
        ]
        return model.predict(table(rows), table(events) if isinstance(events, list) else events)

    def scored(self, scorer):
        return np.concatenate(
            [scorer.score(user, self.items, time, self.context) for user, time in self.questions]
        )

    def _side_table(self, *columns):
        rows = {row[columns[0]]: {name: row[name] for name in columns} for row in self.logged}
        return table(list(rows.values()))


def table(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in names})


def assert_same(scores, expected):
    np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)
