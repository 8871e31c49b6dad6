"""Deep Time-Stream: click-through prediction that knows what time it is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deeptimestream.errors import InputError

if TYPE_CHECKING:
    from deeptimestream import nn
    from deeptimestream.comparison.compare import compare
    from deeptimestream.exporting.folder import export
    from deeptimestream.log.event_log import EventLog
    from deeptimestream.model.model import Model, load
    from deeptimestream.reading import read_events
    from deeptimestream.serving.scorer import LiveScorer
    from deeptimestream.settings import Settings
    from deeptimestream.simulation.shop import Shop
    from deeptimestream.simulation.simulator import simulate
    from deeptimestream.training.prepare import prepare
    from deeptimestream.training.train import train
    from deeptimestream.training.update import update

__all__ = [
    "EventLog",
    "InputError",
    "LiveScorer",
    "Model",
    "Settings",
    "Shop",
    "compare",
    "export",
    "load",
    "nn",
    "prepare",
    "read_events",
    "simulate",
    "train",
    "update",
]

# Imported on first use, so that `dts --help` does not wait for PyTorch.
_MODULES = {
    "EventLog": "log.event_log",
    "LiveScorer": "serving.scorer",
    "Model": "model.model",
    "Settings": "settings",
    "Shop": "simulation.shop",
    "compare": "comparison.compare",
    "export": "exporting.folder",
    "load": "model.model",
    "prepare": "training.prepare",
    "read_events": "reading",
    "simulate": "simulation.simulator",
    "train": "training.train",
    "update": "training.update",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("deeptimestream.nn")
    if name in _MODULES:
        return getattr(import_module(f"deeptimestream.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'deeptimestream' has no attribute {name!r}")
