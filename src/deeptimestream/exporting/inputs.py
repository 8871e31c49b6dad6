"""The inputs and outputs of the exported graph. An axis with a name may have any size."""

from typing import NamedTuple

from deeptimestream.exporting.counts import STATE, item_counters
from deeptimestream.model.model import Model
from deeptimestream.reading.passthrough import score_columns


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
            "An item's code is its place in `items`, and the codes of any `versions` follow. "
            "Give each new item its own higher code.",
        ),
        "history_item": Input(
            "int64",
            ["history"],
            "The user's last `max_history` clicks strictly before `time` less `feedback_delay`, "
            "by time and then by item id.",
        ),
        "history_time": Input("int64", ["history"], "The time of each of those."),
    }
    if model.spec.history == "shown":
        meaning = (
            "The user's last `max_history` impressions and clicks strictly before `time` less "
            "`feedback_delay`, by time, item id and type. A clicked impression is two events."
        )
        inputs["history_item"] = inputs["history_item"]._replace(meaning=meaning)
    if model.spec.reads_history_marks:
        inputs["history_marks"] = _marks("history", model.spec.history_marks)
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
    if model.schema.has_label_column:
        inputs["event_label"] = Input("int64", ["events"], "1 if it was clicked, or else 0.")
    if model.spec.marks.names:
        inputs["event_marks"] = _marks("events", model.spec.marks.names)
    if any(c.is_personal and c.keys[-1].startswith("context:") for c in model.spec.counters):
        shape = ["events", len(model.spec.fields["context"])]
        inputs["event_context"] = Input("int64", shape, "Each context field's first row.")
    inputs["pulse"] = Input("int64", [1], "From the snapshot: the time of its counts.")
    if counters := item_counters(model):
        inputs["item_counts"] = Input(
            "float32",
            ["candidates", len(counters), STATE],
            "From the snapshot: the row at each candidate's place in `items`, or else the last.",
        )
    return inputs


def _marks(axis: str, names: tuple[str, ...]) -> Input:
    meaning = f"Each event's {', '.join(names)}. A missing weight is 1, and any other mark NaN."
    return Input("float32", [axis, len(names)], meaning)


def describe_marks(model: Model) -> dict[str, object]:
    """The columns of the two inputs of marks, the codes in them, and their columns in the log."""
    schema = model.schema
    columns = {name: schema.columns.get(name, name.partition(":")[2]) for name in schema.marks}
    return {
        "event_marks": list(schema.marks),
        "history_marks": list(model.spec.history_marks),
        "types": list(schema.types),
        "impression_type": schema.impression_type,
        "positions": list(schema.positions),
        "columns": {name: column for name, column in columns.items() if name != "type"},
    }


def describe_outputs(model: Model) -> dict[str, int]:
    """The objective that each output scores. They are named as the columns of `dts predict`."""
    return score_columns({name: n for n, name in enumerate(model.schema.objectives)})
