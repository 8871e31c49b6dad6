"""Tiny logs as plain Python, and models with random weights to score them."""

import mmap
import random
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import torch

import deeptimestream as dts
from deeptimestream.evaluation.record import TrainingRecord
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.training.start import new_network, spec_for
from deeptimestream.units import DAY, HOUR, SECOND

T0 = 1_798_761_600 * SECOND  # 2027-01-01 00:00 UTC
LIMIT = 5  # on the history


def event(user, item, time, **more):
    return {"user_id": user, "item_id": item, "timestamp": time} | more


def table(rows):
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return pa.table(columns | {"timestamp": pa.array(columns["timestamp"], pa.timestamp("us"))})


@dataclass(eq=False)
class World:
    events: list
    items: dict = field(default_factory=dict)
    users: dict = field(default_factory=dict)

    @property
    def labelled(self):
        return "label" in self.events[0]

    @cached_property
    def log(self):
        if not self.items:
            return dts.read_events(table(self.events))
        return dts.read_events(
            table(self.events),
            items=pa.Table.from_pylist([{"item_id": i} | own for i, own in self.items.items()]),
            users=pa.Table.from_pylist([{"user_id": u} | own for u, own in self.users.items()]),
            context=["device"],
            numeric=["price", "age"],
        )

    def row(self, user, item, time, **more):
        """An event or a candidate, with whatever context this world has."""
        context = {"device": ["phone", "desk", "tv"][time // SECOND % 3]} if self.items else {}
        return event(user, item, time) | context | more

    def click(self, user, item, time):
        return self.row(user, item, time, **({"label": 1} if self.labelled else {}))


@cache
def world(rich=False, size=400, seed=0):
    """Events with many ties, in no order. If `rich`: impressions, side tables and context."""
    rng, made = random.Random(seed), World([])
    if rich:
        for i in range(30):
            made.items[f"i{i}"] = {
                "category": "late" if i == 29 else None if i == 3 else f"c{i % 4}",
                "tags": rng.sample(["red", "green", "blue", "grey"], 1 + i % 3),
                "price": 999.5 if i == 29 else rng.uniform(1, 50),
            }
        for u in range(12):
            made.users[f"u{u}"] = {"city": f"town{u % 3}", "age": rng.uniform(18, 80)}
    moments = sorted(T0 + rng.randrange(20 * DAY // SECOND) * SECOND for _ in range(size // 3))
    rows = []
    for time in rng.choices(moments, k=size):
        items = 30 if time > T0 + 19 * DAY else 12 + 17 * (time - T0) // (19 * DAY)
        rows.append((f"u{rng.randrange(12)}", f"i{rng.randrange(items)}", time))
    rows += [("u0", "i29", moments[-1]), ("once", "i1", T0 + HOUR)]
    for row in dict.fromkeys(rows):
        label = {"label": int(row[0] == "once" or rng.random() < 0.5)} if rich else {}
        made.events.append(made.row(*row, **label))
    return made


def random_model(log, **settings):
    """No weight is zero, so that every input reaches the score."""
    settings = dts.Settings.of(**{"embedding_size": 6, "max_history": LIMIT} | settings)
    dataset = Dataset(log, settings)
    sampler = BatchSampler(dataset, settings, spec_for(dataset, settings), dataset.events(TRAIN))
    network, generator = new_network(sampler), torch.Generator().manual_seed(0)
    for name, tensor in network.state_dict().items():
        if name.endswith("variance"):
            tensor.uniform_(0.5, 2, generator=generator)
        elif tensor.is_floating_point() and not name.endswith("squares"):
            is_layer = tensor.dim() == 2 and not name.startswith("embeddings")
            tensor.normal_(std=tensor.shape[1] ** -0.5 if is_layer else 0.4, generator=generator)
    record = TrainingRecord(
        learned_until=sampler.span[1], held_out_from=None, best_epoch=0, curve=[], metrics={}
    )
    return dts.Model(network.eval(), dataset.vocabularies, log, record)


def logits(model, rows, events=None):
    scores = model.predict(table(rows), events and table(events))
    return np.log(scores / (1 - scores))


def training_step(model):
    dataset = Dataset(model.log, model.settings)
    sampler = BatchSampler(
        dataset, model.settings, spec_for(dataset, model.settings), dataset.events(TRAIN)
    )
    return sampler.step(sampler.epoch(1)[0], 0)


def outputs_and_gradients(network, step):
    """Of one training step, auxiliary losses included, by name and on the CPU."""
    step = step.to(network.device)
    output, auxiliary = network.train()(step.batch)
    label = step.label.view_as(output)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(output, label) + auxiliary
    loss.backward()
    found = {
        name: p.grad.to_dense() for name, p in network.named_parameters() if p.grad is not None
    }
    return {
        name: t.detach().cpu() for name, t in (found | {"logits": output, "loss": loss}).items()
    }


@cache
def clubs():
    """Each user keeps to one category."""
    rng, rows = random.Random(0), []
    for user in [*range(300)] * 8:
        item, time = 4 * rng.randrange(30) + user % 4, T0 + rng.randrange(10**6) * SECOND
        rows.append(event(f"u{user}", f"i{item}", time, category=f"c{item % 4}"))
    return dts.read_events(table(rows))


@cache
def chains(again=0.0, items=300, users=500):
    """Each item is mostly followed by its own successor, or with chance `again` by a repeat."""
    rng, rows = random.Random(0), []
    successor = rng.sample(range(items), items)
    for user in range(users):
        item, time = rng.randrange(items), T0 + rng.randrange(10**6) * SECOND
        for _ in range(8):
            rows.append(event(f"u{user}", f"i{item}", time := time + rng.randrange(1, 9) * HOUR))
            if rng.random() >= again:
                item = successor[item] if rng.random() < 0.9 - again else rng.randrange(items)
    return World(rows)


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
