"""Refusals of logs that can be read, but would train a model on something untrue."""

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.reading.parsing.columns import as_text

_SAMPLE_EVENTS = 500_000
_MIN_EXPECTED_CHANGES = 10  # of value within items, by chance, to judge a context column
_MAX_CHANGE_RATIO = 0.1  # of actual to expected changes, below which it follows the item


def check_training_log(log: EventLog) -> None:
    if vectors := [name for name, kind in log.schema.context.items() if kind == "vector"]:
        raise InputError(
            f"--context {vectors[0]} holds vectors, which belong in --items or --users. Pass "
            f"--multi {vectors[0]} if they are tags."
        )
    if (weight := log.mark("weight")) is not None and not weight.any():
        raise InputError(f"--weight-col {log.schema.columns['weight']} is 0 in every row.")
    for name in log.schema.outcomes:
        if (outcome := log.mark(f"outcome:{name}")) is not None and np.isnan(outcome).all():
            raise InputError(f"--outcome {name} is empty in every row. Leave it out.")
    if not log.schema.labelled:
        if log.schema.positions:
            raise InputError(
                "--position-col needs a log of impressions: a sampled negative has no position."
            )
        for name in log.schema.context:
            if name in log.schema.item_attributes or _is_item_property(log, name):
                raise InputError(
                    f"--context {name} is a property of the item. Sampled negatives inherit their "
                    "positive's context, so it would give the answer away. Put it in the --items "
                    "table, or name it in --item-columns instead."
                )
    elif log.schema.click_if and log.label is not None and log.label.min() == log.label.max():
        raise InputError(
            f"--click-if {log.schema.click_if!r} holds for {'every' if log.label[0] else 'no'} "
            "row. Check it against the column's values."
        )


def _is_item_property(log: EventLog, name: str) -> bool:
    """Whether two events of one item almost never differ, where two of any items often do."""
    column = log.context[name][:_SAMPLE_EVENTS].combine_chunks()
    column = as_text(column) if pa.types.is_nested(column.type) else column
    values = column.dictionary_encode(null_encoding="encode").indices.to_numpy()
    items = log.item[: len(values)]
    shuffled = np.random.default_rng(0).permutation(len(values))
    order = shuffled[np.argsort(items[shuffled], kind="stable")]
    same_item = np.diff(items[order]) == 0
    differing = np.count_nonzero(np.diff(values[order])[same_item])
    by_chance = same_item.sum() * (1 - np.square(np.bincount(values) / len(values)).sum())
    return bool(by_chance >= _MIN_EXPECTED_CHANGES and differing < _MAX_CHANGE_RATIO * by_chance)
