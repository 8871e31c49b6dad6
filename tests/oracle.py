"""A model's logit for one sample, from the raw events, slowly and in float64.

It takes constants, weights and the lists of known values from the product, and no code.
"""

import itertools
import math

import numpy as np

from deeptimestream.features.store import USER_GRACE, WATERMARK_EVENTS
from deeptimestream.nn.stream.trajectory import DECODER_SCALE
from deeptimestream.ops.modes import DEFAULT_MODES

TIME_SCALES, PERIODS = DEFAULT_MODES.time_scales, DEFAULT_MODES.periods
RHYTHM_MEMORY = DEFAULT_MODES.rhythm_memory

MINUTE = 60_000_000
DAY = 24 * 60 * MINUTE


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def modes(then, now, time):
    """What one event adds to each mode: decayed until `now`, and turned until `time`."""
    age = max(now - then, 0)
    turns = [2 * math.pi * ((time - then) % period) / period for period in PERIODS]
    waves = [wave(turn) for turn in turns for wave in (math.cos, math.sin)]
    decays = [math.exp(-age / scale) for scale in TIME_SCALES]
    return np.array(decays + [math.exp(-age / RHYTHM_MEMORY) * wave for wave in waves])


def count_features(times, now, time):
    if not times:
        return np.zeros(len(TIME_SCALES) + len(PERIODS) + 3)
    decays, waves = np.split(sum(modes(then, now, time) for then in times), [len(TIME_SCALES)])
    agreement = waves[::2] * 2 / (2 + decays[TIME_SCALES.index(RHYTHM_MEMORY)])
    ages = [max(now - then, 0) / MINUTE for then in (max(times), min(times))]
    return np.concatenate([np.log1p(decays) / 2, agreement, np.log1p(ages) / 5, [1]])


class Oracle:
    def __init__(self, model, world):
        self.settings, self.span, self.world = model.settings, model.network.span, world
        self.w = {name: t.double().numpy() for name, t in model.network.state_dict().items()}
        self.fields = {
            table: [(field.name, field.kind, field.values.to_pylist()) for field in known.fields]
            for table, known in model.vocabularies.items()
        }

    def logit(self, row):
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
        base = getattr(self, self.settings.base.replace("-", "_"))
        return base(history, target, np.concatenate([profile, self.embed("context", row)])).item()

    def embed(self, table, cells):
        if table not in self.fields:
            return np.zeros(0)
        rows, total = self.w[f"embeddings.{table}.weight"], 0
        for name, kind, values in self.fields[table]:
            own, rows = np.split(rows, [len(values) + 1])
            cell = cells.get(name)
            if cell is None:
                total += own[0]
            elif kind == "numeric":
                total += np.array([np.interp(cell, values, column) for column in own[1:].T])
            else:
                tokens = cell if kind == "multi" else [cell]
                total += own[[values.index(t) + 1 if t in values else 0 for t in tokens]].mean(0)
        return total / math.sqrt(len(self.fields[table]))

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

        def category(event):
            return self.world.items.get(event["item_id"], {}).get("category")

        def count(events, now=now):
            return count_features([event["timestamp"] for event in events], now, time)

        def same(column, events):
            return [event for event in events if event[column] == row[column]]

        counts = [count(same("user_id", events)) for events in kinds]
        silence, hour = (time - watermark) / MINUTE, 2 * math.pi * (time % DAY) / DAY
        counts.append([silence / (silence + 120), silence / (silence + 2880)])
        counts.append([math.cos(hour), math.sin(hour)])
        for events in kinds:
            own = same("user_id", events)
            counts.append(count(same("item_id", own)))
            if self.world.items:
                counts.append(count([e for e in own if category(e) == category(row) is not None]))
            if self.settings.item_stream:
                counts.append(count(same("item_id", events), watermark))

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
