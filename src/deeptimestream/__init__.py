"""Deep Time-Stream: click-through prediction that knows what time it is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deeptimestream.errors import InputError

if TYPE_CHECKING:
    from deeptimestream import nn
    from deeptimestream.data.log import EventLog
    from deeptimestream.data.simulator import simulate
    from deeptimestream.model import Model, load
    from deeptimestream.reading import read_events
    from deeptimestream.settings import Settings
    from deeptimestream.training.train import train

__all__ = [
    "EventLog",
    "InputError",
    "Model",
    "Settings",
    "load",
    "nn",
    "read_events",
    "simulate",
    "train",
]

# Imported on first use, so that `dts --help` does not wait for PyTorch.
_HOMES = {
    "EventLog": "data.log",
    "Model": "model",
    "Settings": "settings",
    "load": "model",
    "read_events": "reading",
    "simulate": "data.simulator",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("deeptimestream.nn")
    if name in _HOMES:
        return getattr(import_module(f"deeptimestream.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'deeptimestream' has no attribute {name!r}")
