"""The inputs of the exported graph. An axis with a name may have any size."""

from typing import NamedTuple

from deeptimestream.exporting.counts import STATE, item_counters
from deeptimestream.model.model import Model


class Input(NamedTuple):
    dtype: str
    shape: list[int | str]
    meaning: str


def describe_inputs(model: Model) -> dict[str, Input]:
    inputs = {
        "time": Input("int64", [1], "When to score. All times are microseconds since 1970 UTC."),
        "item": Input(
            "int64",
            ["candidates"],
            "An item's code is its place in `items`. Give each new item its own higher code.",
        ),
        "history_item": Input(
            "int64",
            ["history"],
            "The user's last `max_history` clicks strictly before `time` less `feedback_delay`, "
            "by time and then by item id.",
        ),
        "history_time": Input("int64", ["history"], "The time of each of those clicks."),
    }
    bags: dict[str, list[int | str]] = {
        "profile": ["profile_tokens"],
        "context": ["candidates", "context_tokens"],
    }
    for table, shape in bags.items():
        if table in model.vocabularies:
            inputs[f"{table}_rows"] = Input("int64", shape, f"The rows for the {table}'s values.")
            inputs[f"{table}_weights"] = Input("float32", shape, "Each row's weight; 0 pads.")
    if not model.spec.counters:
        return inputs
    inputs["event_item"] = Input("int64", ["events"], "All the user's events, in any order.")
    inputs["event_time"] = Input("int64", ["events"], "Events from `time` on are ignored.")
    if model.schema.labelled:
        inputs["event_label"] = Input("int64", ["events"], "1 if it was clicked, or else 0.")
    if any(c.is_personal and c.keys[-1].startswith("context:") for c in model.spec.counters):
        shape = ["events", len(model.spec.fields["context"])]
        inputs["event_context"] = Input("int64", shape, "Each context field's first row.")
    inputs["pulse"] = Input("int64", [1], "From the snapshot: the time of its counts.")
    if counters := item_counters(model):
        inputs["item_counts"] = Input(
            "float32",
            ["candidates", len(counters), STATE],
            "From the snapshot: the row at each candidate's code, or the last for a new item.",
        )
    return inputs
