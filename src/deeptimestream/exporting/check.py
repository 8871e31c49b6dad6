"""Checks on random requests that onnxruntime's scores equal the model's."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.exporting.inputs import describe_inputs, describe_outputs
from deeptimestream.exporting.items import ItemCodes
from deeptimestream.features.store import Queries
from deeptimestream.features.timelines import EventColumns, Segment
from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.attributes import AFTER, ticks
from deeptimestream.log.event_log import EventLog
from deeptimestream.model.model import Model
from deeptimestream.scoring.scores import score_items
from deeptimestream.storage.arrays import Array
from deeptimestream.units import DAY, HOUR, MINUTE, SECOND, YEAR

TOLERANCE = 1e-4
_MARKS_SAMPLED = 100_000


class CheckCase(NamedTuple):
    request: dict[str, Array]
    scores: Array  # the model's, [outputs, candidates]


def check_case(
    model: Model,
    counts: dict[str, Array],
    item_codes: ItemCodes,
    candidates: int,
    clicks: int,
    wait: int,
) -> CheckCase:
    """A request with random events, `wait` after the log's end plus the feedback delay."""
    random, schema = np.random.default_rng(clicks), model.schema
    entities = copy.deepcopy(model.feature_store.entities)
    time = np.array([model.newest_event + model.spec.feedback_delay + wait])
    (name,) = entities.users.names(random.integers(len(entities.users), size=1))
    user = entities.register_users(pa.array([name or "someone"]))  # the anonymous have no events
    # Few items, so that the user has earlier events on the candidates.
    items = random.integers(len(entities.items), size=8)
    if len(item_codes.item):
        items[::2] = random.choice(item_codes.item, 4)
    size = clicks * (1 + schema.labelled)
    item, event_item = random.choice(items, candidates), random.choice(items, size)
    event_time = model.newest_event - np.geomspace(90 * DAY, SECOND, size).astype(np.int64)
    is_click, marks = np.arange(size) % 2 if schema.labelled else None, None
    if schema.marks:
        marks = _random_marks(model.log, size, random)
    if marks is not None and schema.impression_type is not None:
        marks[::2, 0] = schema.impression_type
        is_click = marks[:, 0] != schema.impression_type

    request: dict[str, Any] = {"event_label": is_click}
    context = codes = None
    if vocabulary := model.vocabularies.get("context"):
        bags = vocabulary.encode(model.log.context.take(random.integers(len(model.log), size=3)))
        context = bags.take(np.arange(candidates) % 3)
        codes = vocabulary.codes(bags)[np.arange(size) % 3]
        request["context_rows"], request["context_weights"] = _padded(context)
        request["event_context"] = codes + vocabulary.starts[:-1] + 1
    events = EventColumns(user.repeat(size), event_item, event_time, codes, marks)
    segment = Segment.of_sorted(events, is_click, entities)
    store = replace(model.feature_store, personal=[segment], entities=entities)
    query = Queries(user, time, time)
    timelines, (low,), (high,) = store.histories(query)
    history = timelines.columns.take(slice(low, high))

    request |= {"time": time, "item": item_codes.at(item, query.tick)}
    for part, each in ("event", events), ("history", history):
        request[f"{part}_item"] = item_codes.at(each.item, ticks(each.time, AFTER))
        request |= {f"{part}_time": each.time, f"{part}_marks": each.marks}
    request |= {name: rows if name == "pulse" else rows[item] for name, rows in counts.items()}
    if profiles := entities.bags.get("profile"):
        _, request["profile_rows"], request["profile_weights"] = profiles.take(user, query.tick)
    scores = score_items(model.network, store, user[0], item, time[0], context)
    return CheckCase(
        {name: request[name].astype(kind.dtype) for name, kind in describe_inputs(model).items()},
        scores.T[list(describe_outputs(model).values())],
    )


def _random_marks(log: EventLog, size: int, random: np.random.Generator) -> Array:
    """Each column is drawn from its distinct values, so that rare types and outcomes occur."""
    assert log.marks is not None
    some = log.marks[:: max(len(log) // _MARKS_SAMPLED, 1)]
    marks = np.column_stack([random.choice(np.unique(column), size) for column in some.T])
    may_be_missing = [name not in ("type", "weight") for name in log.schema.marks]
    marks[(random.random(marks.shape) < 1 / 4) & may_be_missing] = np.nan
    return marks


def _padded(bags: Bags) -> tuple[Array, Array]:
    """Rows and weights as [bags, tokens]."""
    lengths = np.diff(bags.offsets)
    is_token = np.arange(lengths.max()) < lengths[:, None]
    rows, weights = np.zeros((2, *is_token.shape))
    rows[is_token], weights[is_token] = bags.rows, bags.weights
    return rows, weights


def check(graph: Path, model: Model, counts: dict[str, Array]) -> float:
    """The largest difference between the graph's scores and the model's. Raises if too large."""
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    longest, item_codes, worst = model.settings.max_history, ItemCodes.of(model), 0.0
    cases = (1, 0, 1), (9, 0, DAY), (1, 1, MINUTE), (6, 1, YEAR), (2, 4, 3 * DAY)
    for candidates, clicks, wait in (*cases, (33, longest + 3, HOUR)):
        request, expected = check_case(model, counts, item_codes, candidates, clicks, wait)
        try:
            difference = float(np.abs(np.array(session.run(None, request)) - expected).max())
            fault = None if difference <= TOLERANCE else f"is off by {difference:.2g}"
        except Exception as error:  # onnxruntime's errors have no base class of their own
            fault = f"fails ({error})"
        if fault:
            raise InputError(
                f"With {candidates} candidates and {clicks} clicks, the exported graph {fault}, so "
                "nothing was written. Upgrade onnxscript and onnxruntime, and see that no module "
                "of your own branches on a shape."
            )
        worst = max(worst, difference)
    return worst
