"""The exported folder: the graph, its description, vocabularies and the items' counts."""

import json
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from deeptimestream.errors import missing_extra
from deeptimestream.exporting.counts import snapshot
from deeptimestream.exporting.graph import Graph
from deeptimestream.exporting.inputs import describe_inputs, describe_marks, describe_outputs
from deeptimestream.exporting.items import ItemCodes
from deeptimestream.model.model import Model, load
from deeptimestream.storage.folders import replacing

FORMAT = 2
MARKER = "dts-export.json"


def export(model: Model | str | PathLike[str], out: str | PathLike[str]) -> dict[str, Any]:
    """Write `model` for onnxruntime, and return the description that is written with it.

    The folder appears all at once, and only if the graph's scores are the model's.
    """
    if not all(map(find_spec, ["onnx", "onnxruntime", "onnxscript"])):
        raise missing_extra("Exporting", "onnx")
    from deeptimestream.exporting.check import check
    from deeptimestream.exporting.convert import convert

    model = model if isinstance(model, Model) else load(model)
    settings, inputs = model.settings, describe_inputs(model)
    with replacing(Path(out), MARKER, optional=["model.onnx.data"]) as folder:
        counts = snapshot(model)
        convert(Graph(model), inputs, folder / "model.onnx")
        description = {
            "format": FORMAT,
            **settings.model_dump(
                include={"base", "dynamics", "history", "max_history", "feedback_delay"}
            ),
            "newest_event": model.newest_event,
            "score": "a click rate" if model.schema.labelled else "a rank order, not a click rate",
            "largest_difference": check(folder / "model.onnx", model, counts),
            "inputs": {name: kind._asdict() for name, kind in inputs.items()},
            "outputs": list(describe_outputs(model)),
            "marks": describe_marks(model),
        }
        np.savez(folder / "item_counts.npz", allow_pickle=False, **counts)
        (folder / "vocabularies.json").write_text(json.dumps(_vocabularies(model)))
        (folder / MARKER).write_text(json.dumps(description, indent=2))
    return description


def _vocabularies(model: Model) -> dict[str, list[Any]]:
    """A field's `first_row` stands for unknown, and its values follow."""
    items = model.feature_store.entities.items
    vocabularies: dict[str, list[Any]] = {"items": items.names(np.arange(len(items)))}
    codes = ItemCodes.of(model)
    vocabularies["versions"] = list(zip(items.names(codes.item), codes.times.tolist(), strict=True))
    for table in ("profile", "context"):
        if vocabulary := model.vocabularies.get(table):
            vocabularies[table] = [
                {"name": f.name, "kind": f.kind, "first_row": row, "values": f.values.to_pylist()}
                for f, row in zip(vocabulary.fields, vocabulary.starts.tolist(), strict=False)
            ]
    return vocabularies
