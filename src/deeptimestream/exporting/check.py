"""Checks on random requests that onnxruntime's scores equal the model's."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from deeptimestream.errors import InputError
from deeptimestream.exporting.inputs import describe_inputs
from deeptimestream.features.store import Queries
from deeptimestream.features.timelines import EventColumns, Segment
from deeptimestream.model.model import Model
from deeptimestream.scoring.scores import score_items
from deeptimestream.storage.arrays import Array
from deeptimestream.units import DAY, HOUR, MINUTE, SECOND, YEAR

TOLERANCE = 1e-4


class CheckCase(NamedTuple):
    request: dict[str, Array]
    scores: Array  # the model's


def check_case(
    model: Model, counts: dict[str, Array], candidates: int, clicks: int, wait: int
) -> CheckCase:
    """A request with random events, `wait` after the log's end plus the feedback delay."""
    random, entities = np.random.default_rng(clicks), model.feature_store.entities
    settled = model.newest_event + model.spec.feedback_delay
    time, user = np.array([settled + wait]), random.integers(len(entities.users), size=1)
    # Few items, so that the user has earlier events on the candidates.
    items = random.integers(len(entities.items), size=8)
    events = clicks * (1 + model.schema.labelled)
    item, event_item = random.choice(items, candidates), random.choice(items, events)
    event_time = model.newest_event - np.geomspace(90 * DAY, SECOND, events).astype(np.int64)
    label = np.arange(events) % 2 if model.schema.labelled else None
    request, context, codes = dict[str, Array](), None, None
    if vocabulary := model.vocabularies.get("context"):
        bags = vocabulary.encode(model.log.context.take(random.integers(len(model.log), size=3)))
        context, codes = bags.take(np.array([0])), vocabulary.codes(bags)[np.arange(events) % 3]
        request["context_rows"] = np.tile(context.rows, (candidates, 1))
        request["context_weights"] = np.tile(context.weights, (candidates, 1))
        request["event_context"] = codes + vocabulary.starts[:-1] + 1
    segment = Segment.of_sorted(
        EventColumns(user.repeat(events), event_item, event_time, codes), label, entities
    )
    store = replace(model.feature_store, personal=[segment])
    timelines, (low,), (high,) = store.histories(Queries(user, time, time))

    request |= {"time": time, "item": item, "event_item": event_item, "event_time": event_time}
    request |= {"history_item": timelines.item[low:high], "history_time": timelines.time[low:high]}
    request |= {name: rows if name == "pulse" else rows[item] for name, rows in counts.items()}
    if label is not None:
        request["event_label"] = label
    if "profile" in entities.bags:
        _, request["profile_rows"], request["profile_weights"] = entities.bags["profile"].take(user)
    return CheckCase(
        {name: request[name].astype(kind.dtype) for name, kind in describe_inputs(model).items()},
        score_items(model.network, store, user[0], item, time[0], context)[:, 0],
    )


def check(graph: Path, model: Model, counts: dict[str, Array]) -> float:
    """The largest difference between the graph's scores and the model's. Raises if too large."""
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    longest, worst = model.settings.max_history, 0.0
    cases = (1, 0, 1), (9, 0, DAY), (1, 1, MINUTE), (6, 1, YEAR), (2, 4, 3 * DAY)
    for candidates, clicks, wait in (*cases, (33, longest + 3, HOUR)):
        request, expected = check_case(model, counts, candidates, clicks, wait)
        try:
            difference = float(np.abs(session.run(None, request)[0] - expected).max())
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
