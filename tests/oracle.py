"""A model's logit for one sample, from the raw events, slowly and in float64.

It takes the spec, constants, weights and the lists of known values from the product.
"""

import copy
import itertools
import math

import numpy as np
import torch

from deeptimestream.features.store import USER_GRACE, WATERMARK_EVENTS
from deeptimestream.nn.batch import Timing
from deeptimestream.nn.inputs import Inputs
from deeptimestream.nn.stream.trajectory import DECODER_SCALE
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.ops.modes import DEFAULT_MODES

TIME_SCALES, PERIODS = DEFAULT_MODES.time_scales, DEFAULT_MODES.periods
RHYTHM_MEMORY = DEFAULT_MODES.rhythm_memory

MINUTE = 60_000_000
DAY = 24 * 60 * MINUTE


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def modes(then, now, time, scales=DEFAULT_MODES):
    """What one event adds to each mode: decayed until `now`, and turned until `time`."""
    age = max(now - then, 0)
    turns = [2 * math.pi * ((time - then) % period) / period for period in scales.periods]
    waves = [wave(turn) for turn in turns for wave in (math.cos, math.sin)]
    decays = [math.exp(-age / scale) for scale in scales.time_scales]
    return np.array(decays + [math.exp(-age / scales.rhythm_memory) * wave for wave in waves])


def count_features(times, now, time, scales=DEFAULT_MODES, strays=0):
    if not times:
        return np.zeros(len(scales.time_scales) + len(scales.periods) + 3)
    sums = sum(modes(then, now, time, scales) for then in times)
    decays, waves = np.split(sums, [len(scales.time_scales)])
    if len(waves):
        waves = waves[::2] * 2 / (2 + decays[scales.time_scales.index(scales.rhythm_memory)])
    first = sorted(times)[min(strays, (len(times) - 1) // 4)]
    ages = [max(now - then, 0) / MINUTE for then in (max(times), first)]
    return np.concatenate([np.log1p(decays) / 2, waves, np.log1p(ages) / 5, [1]])


def pair_features(spec, clicks, row, now, history):
    """`clicks` are all that the row may see, and `history` is the length of its own."""
    timelines, visits = {}, {}
    for click in sorted(clicks, key=lambda e: (e["timestamp"], e["item_id"])):
        if user := click["user_id"]:
            own = timelines.setdefault(user, [])
            visits.setdefault(click["item_id"], []).append((click["timestamp"], user, len(own)))
            own.append(click)
    sources = [e["item_id"] for e in timelines.get(row["user_id"], [])][::-1]
    sources, sums = sources[: min(spec.sources, history)], np.zeros(len(spec.features))
    for back, source in enumerate(sources):
        newest = sorted(visits[source])[-spec.visits :]
        for then, user, place in newest:
            steps = [step for step in range(-spec.reach, spec.reach + 1) if step]
            near = {
                s: timelines[user][place + s]
                for s in steps
                if 0 <= place + s < len(timelines[user])
            }
            overlap = sum(e["item_id"] in set(sources) - {source} for e in near.values())
            for step, event in near.items():
                for number, f in enumerate(
                    spec.features if event["item_id"] == row["item_id"] else ()
                ):
                    side = f.after if step > 0 else f.before
                    age = max(now - max(then, event["timestamp"]), 0)
                    sums[number] += (
                        f.memory**back
                        * (side and side ** (abs(step) - 1))
                        * math.exp(-age / f.time_scale)
                        * (overlap if f.overlap else 1)
                        / len(newest) ** f.power
                    )
    again = [back for back, source in enumerate(sources) if source == row["item_id"]]
    repeats = [sum(memory**back for back in again) for memory in spec.repeats]
    return np.log1p(spec.scale * np.append(sums, repeats))


class Oracle:
    def __init__(self, model, world):
        self.settings, self.span, self.world = model.settings, model.network.span, world
        self.spec, self.base = model.spec, copy.deepcopy(model.network.base).double()
        self.w = {name: t.double().numpy() for name, t in model.network.state_dict().items()}
        self.fields = {
            table: [(field.name, field.kind, field.values.to_pylist()) for field in known.fields]
            for table, known in model.vocabularies.items()
        }

    def logit(self, row):
        return self.uncalibrated(row) + self.w["calibration.shift"].item()

    def uncalibrated(self, row):
        user, item, time = row["user_id"], row["item_id"], row["timestamp"]
        shown = [event for event in self.world.events if event["timestamp"] < time]
        as_of = time - self.settings.feedback_delay * 1e6
        clicks = [e for e in shown if e.get("label", 1) and e["timestamp"] < as_of]
        own = sorted((e["timestamp"], e["item_id"]) for e in clicks if e["user_id"] == user)
        own = own[-self.settings.max_history :]
        times, history = [then for then, _ in own], [self.item(each) for _, each in own]
        target, profile = self.item(item), self.embed("profile", self.world.users.get(user, {}))

        dynamics = self.settings.dynamics
        if dynamics == "jump":
            target = self.fuse(target, self.jump(row, shown, clicks, times, history, target))
        elif dynamics != "none":
            clock = [(t - self.span[0]) / (self.span[1] - self.span[0]) for t in [*times, time]]
            if dynamics == "fixed-step":
                clock = [place / self.settings.max_history for place in range(len(clock))]
            shifts = [self.trajectory(profile, min(max(t, 0), 1)) for t in clock]
            *history, target = map(self.fuse, [*history, target], shifts)
        side, name = np.concatenate([profile, self.embed("context", row)]), self.settings.base
        if name == "dcn":
            return self.dcn(history, target, side, self.dense(row)).item()
        if formula := getattr(self, name.replace("-", "_"), None):
            return formula(history, target, side).item()
        return self.any_base(history, target, side, self.dense(row), times, time)

    def any_base(self, history, target, side, dense, times, time):
        """For a base with no formula here: its own module, on these inputs, in float64."""
        zero, now, then = torch.tensor([0]), torch.tensor([time]), torch.tensor(times).long()
        rows = (torch.tensor(np.array(each, float))[None] for each in (target, side, dense))
        inputs = Inputs(
            torch.tensor(np.reshape(history, (-1, len(target)))),
            *rows,
            JaggedHistory.of(zero, zero + len(history), zero),
            Timing(then, 0 * then, now, zero, now),
        )
        return self.base(inputs).logits.item()

    def embed(self, table, cells):
        if table not in self.fields:
            return np.zeros(0)
        rows, vectors = self.w[f"embeddings.{table}.weight"], []
        for name, kind, values in self.fields[table]:
            own, rows = np.split(rows, [len(values) + 1])
            cell = cells.get(name)
            if cell is None:
                vectors.append(own[0])
            elif kind == "numeric":
                vectors.append([np.interp(cell, values, column) for column in own[1:].T])
            else:
                tokens = cell if kind == "multi" else [cell]
                vectors.append(
                    own[[values.index(t) + 1 if t in values else 0 for t in tokens]].mean(0)
                )
        if self.spec.separate_fields:
            return np.concatenate(vectors)
        return np.sum(vectors, axis=0) / math.sqrt(len(vectors))

    def cells(self, row):
        return {
            "item_attributes": self.world.items.get(row["item_id"], {}),
            "profile": self.world.users.get(row["user_id"], {}),
            "context": row,
        }

    def dense(self, row):
        return [
            0
            if name not in cells
            else np.interp(cells[name], values, np.linspace(-1, 1, len(values)))
            for table, cells in self.cells(row).items()
            for name, kind, values in self.fields.get(table, ())
            if kind == "numeric" and self.spec.separate_fields
        ]

    def key(self, key, event):
        """The value that a counter goes by, or None."""
        if key in ("user", "item"):
            return event[f"{key}_id"]
        if key == "category":
            return self.cells(event)["item_attributes"].get("category")
        owner, name = key.split(":")
        table = {"item": "item_attributes", "user": "profile"}.get(owner, owner)
        kind, values = next(field[1:] for field in self.fields[table] if field[0] == name)
        cell = self.cells(event)[table].get(name)
        if cell is not None and kind == "numeric":
            return max((value for value in values if value <= cell), default=values[0])
        cell = cell[0] if isinstance(cell, list) else cell
        return cell if cell in values else None

    def item(self, item):
        attributes = self.embed("item_attributes", self.world.items.get(item, {}))
        return np.concatenate([self.embed("item_id", {"id": item}), attributes])

    def linear(self, name, x):
        return self.w[f"{name}.weight"] @ x + self.w.get(f"{name}.bias", 0)

    def perceptron(self, name, *parts):
        x, layer = self.linear(f"{name}.layers.0", np.concatenate(parts)), 0
        while f"{(dice := f'{name}.activations.{layer}')}.alpha" in self.w:
            on = sigmoid((x - self.w[f"{dice}.mean"]) / np.sqrt(self.w[f"{dice}.variance"] + 1e-3))
            layer += 1
            x = on * x + (1 - on) * self.w[f"{dice}.alpha"] * x
            x = self.linear(f"{name}.layers.{layer}", x)
        return x

    def fuse(self, embedding, decoded):
        if self.settings.fusion == "add":
            return embedding + decoded
        return np.concatenate([embedding, decoded]) @ self.w["stream.fuse.projection"]

    def trajectory(self, profile, until, steps=6):
        def f(z):
            hidden = sigmoid(self.linear("stream.dynamics.dynamics.f.hidden", z))
            return sigmoid(self.linear("stream.dynamics.dynamics.f.output", hidden))

        z, h = self.w["stream.dynamics.initial"][0], until / steps
        if len(profile):
            z = z + self.linear("stream.dynamics.encoder", profile)
        if self.settings.dynamics == "simple":
            z = z + until * self.w["stream.dynamics.dynamics.alpha"]
        else:
            for _ in range(steps):  # Kutta's third-order rule, straight to the time asked for
                k1 = f(z)
                k2 = f(z + h / 2 * k1)
                z = z + h / 6 * (k1 + 4 * k2 + f(z - h * k1 + 2 * h * k2))
        hidden = self.linear("stream.dynamics.decoder.0", z)
        hidden = np.where(hidden > 0, hidden, self.w["stream.dynamics.decoder.1.weight"] * hidden)
        return DECODER_SCALE * self.linear("stream.dynamics.decoder.2", hidden)

    def jump(self, row, shown, clicks, times, history, target):
        time, kinds = row["timestamp"], [clicks, shown] if self.world.labelled else [clicks]
        watermark = min(
            sorted(event["timestamp"] for event in kinds[-1])[-WATERMARK_EVENTS:], default=None
        )
        if watermark is None:
            delay = 0 if self.world.labelled else round(self.settings.feedback_delay * 1e6)
            watermark = time - delay
        now = min(time, max([watermark, *times]) + USER_GRACE)

        def count(counter):
            def keys(event):
                return [self.key(key, event) for key in counter.keys]

            events = clicks if counter.events == "clicks" else shown
            times = [
                e["timestamp"] for e in events if keys(e) == keys(row) and None not in keys(row)
            ]
            until = now if "user" in counter.keys else watermark
            return count_features(times, until, time, counter.modes, counter.strays)

        counts = [count(counter) for counter in self.spec.counters if counter.keys == ("user",)]
        silence, hour = (time - watermark) / MINUTE, 2 * math.pi * (time % DAY) / DAY
        counts.append([silence / (silence + 120), silence / (silence + 2880)])
        counts.append([math.cos(hour), math.sin(hour)])
        counts += [count(counter) for counter in self.spec.counters if counter.keys != ("user",)]

        if self.spec.pairs:
            counts.append(pair_features(self.spec.pairs, clicks, row, watermark, len(history)))

        match = 0 * modes(0, 0, 0)
        for then, event in zip(times, history, strict=True):
            match += modes(then, now, time) * (event @ target) / math.sqrt(len(history))
        counts = self.linear("stream.dynamics.whitening", np.concatenate(counts))
        return self.perceptron("stream.dynamics.decoder", match, counts)

    def attention(self, query, keys):
        odds = []
        for key in keys:
            x = np.concatenate([query, key, query - key, query * key])
            for layer in ("first", "second"):
                x = np.maximum(self.linear(f"base.attention.{layer}", x), 0)
            odds.append(math.exp(self.linear("base.attention.third", x)[0]))
        return [each / sum(odds) for each in odds]

    def gru(self, name, state, x, attention=1.0):
        reset, update, proposal = np.split(self.linear(f"base.{name}.from_input", x), 3)
        own = np.split(self.linear(f"base.{name}.from_state", state), 3)
        update = attention * sigmoid(update + own[1])
        return (1 - update) * state + update * np.tanh(proposal + sigmoid(reset + own[0]) * own[2])

    def dnn(self, history, target, side):
        return self.perceptron("base.head", sum(history, 0 * target), target, side)

    def wide_deep(self, history, target, side):
        pooled = sum(history, 0 * target)
        wide = self.linear("base.wide", np.concatenate([pooled, target, side, pooled * target]))
        return wide + self.perceptron("base.deep", pooled, target, side)

    def pnn(self, history, target, side):
        flat = np.concatenate([sum(history, 0 * target), target, side])
        pairs = itertools.combinations(flat.reshape(-1, self.settings.embedding_size), 2)
        return self.perceptron("base.head", flat, [a @ b for a, b in pairs])

    def din(self, history, target, side):
        interest = sum(map(np.multiply, self.attention(target, history), history), 0 * target)
        return self.perceptron("base.head", interest, target, interest * target, side)

    def dien(self, history, target, side):
        state, evolved, interests = 0 * target, 0 * target, []
        for event in history:
            interests.append(state := self.gru("extractor", state, event))
        for interest, weight in zip(interests, self.attention(target, interests), strict=True):
            evolved = self.gru("evolver", evolved, interest, weight)
        pooled = sum(history, 0 * target)
        return self.perceptron("base.head", evolved, pooled, target, pooled * target, side)

    def dcn(self, history, target, side, dense):
        pooled = sum(history, 0 * target) / math.sqrt(max(len(history), 1))
        x = first = np.concatenate([pooled, target, side, dense])
        for layer in ("base.crosses.0", "base.crosses.1"):
            low = 0.2 * np.tanh(self.linear(f"{layer}.down", x))
            x = first * self.linear(f"{layer}.up", low) + x
        return 0.05 * self.linear("base.crossed", x) + self.perceptron("base.deep", first)
