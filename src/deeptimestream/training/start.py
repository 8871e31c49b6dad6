"""The network that training starts from: a new one, a trained base, or one with more rows."""

import copy
from typing import Any

import numpy as np
import torch

from deeptimestream.errors import InputError
from deeptimestream.features.entities import Vocabularies, fit_vocabularies
from deeptimestream.features.spec import FeatureSpec
from deeptimestream.log.event_log import EventLog
from deeptimestream.model.model import Model
from deeptimestream.nn.custom import BUILT_IN, CustomModules, MakeField
from deeptimestream.nn.network import Network, feature_spec
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array
from deeptimestream.units import format_time

_FIXED = ("base", "embedding_size", "fields", "history", "slate", "split", "protocol")
_INHERITED = (
    *_FIXED,
    "item_pairs",
    "counts",
    "max_history",
    "feedback_delay",
    "leak_check",
)
_DATES = ("valid_from", "test_from")  # inherited together, unless either is given


def custom_modules(
    given: dict[str, Any], f: MakeField | None
) -> tuple[CustomModules, dict[str, Any]]:
    """The custom classes, and the settings with "own" in place of a custom base class."""
    if callable(base := given.get("base")):
        return CustomModules(base, f), given | {"base": "own"}
    return CustomModules(None, f), given


def inherit_custom(base: Model, given: CustomModules) -> CustomModules:
    inherited = base.network.custom
    for role, name in given.names.items():
        is_new_stream = role == "f" and base.network.stream is None
        if not is_new_stream and inherited.names.get(role) != name:
            raise InputError(f"`init_from` was not trained with {name}. Leave out `{role}`.")
    return CustomModules(given.base or inherited.base, given.f or inherited.f)


def inherit_settings(base: Model, given: dict[str, Any]) -> Settings:
    names = [*_INHERITED, *(() if given.keys() & _DATES else _DATES)]
    settings = Settings.of(**{name: getattr(base.settings, name) for name in names} | given)
    for name in _FIXED:
        if (ours := getattr(settings, name)) != (theirs := getattr(base.settings, name)):
            raise InputError(
                f"--init-from has {name} = {theirs}, and this run asks for {ours}. "
                f"Leave out --{name.replace('_', '-')}."
            )
    return settings


def spec_for(
    dataset: Dataset,
    settings: Settings,
    custom: CustomModules = BUILT_IN,
    base: Model | None = None,
    format_1: bool = False,
) -> FeatureSpec:
    """The features of a new model. It keeps those that the weights of a `base` were trained on."""
    labelled, marks = dataset.label is not None, base.spec.marks if base else dataset.mark_spec
    new_items = base is None and dataset.items_turn_over
    spec = feature_spec(
        settings, dataset.vocabularies, labelled, custom, format_1, marks, new_items
    )
    if base is None:
        return spec
    kept = [
        "separate_fields",
        *["counters", "pairs", "history_modes"] * (base.network.stream is not None),
    ]
    return spec.changed(**{name: getattr(base.spec, name) for name in kept})


def new_network(sampler: BatchSampler, custom: CustomModules = BUILT_IN) -> Network:
    settings, vocabularies = sampler.settings, sampler.dataset.vocabularies
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return Network(settings, sampler.spec, vocabularies, sampler.span, custom)


def start_from(base: Model, network: Network, dataset: Dataset) -> None:
    """Copy in the weights of `base`. A new stream's last layer is zero, so no score changes."""
    _check_held_out(base, dataset)
    theirs = base.network
    for name in "embeddings", "base", "history_marks", "position_bias", "calibration":
        if (part := getattr(theirs, name)) is not None:
            getattr(network, name).load_state_dict(part.state_dict())
    if theirs.slate is not None and network.slate is not None:
        if theirs.spec.count_widths != network.spec.count_widths:
            raise InputError(
                "A --slate model reads its stream's counts, so one cannot be added. Keep the "
                "--dynamics of --init-from, or train anew."
            )
        network.slate.load_state_dict(theirs.slate.state_dict())
    if theirs.stream is None:
        return
    shaping = ("dynamics", "fusion", "item_stream", "item_pairs", "counts")
    for name in shaping:
        if (value := getattr(base.settings, name)) != getattr(network.settings, name):
            raise InputError(
                f"--init-from already has a {base.settings.dynamics} stream, with {name} = "
                f"{value}, which this run would change. Keep that, or start from a model trained "
                "with --dynamics none."
            )
    assert network.stream is not None
    network.stream.load_state_dict(theirs.stream.state_dict())


def _check_held_out(base: Model, dataset: Dataset) -> None:
    held_out = dataset.time[dataset.part != TRAIN]
    if dataset.settings.has_test_period:
        has_seen = (held_out <= base.learned_until).any()
    else:
        has_seen = base.record.held_out_from is None and (held_out <= base.newest_event).any()
    if has_seen:
        raise InputError(
            f"--init-from has learned from events up to {format_time(base.learned_until)}, "
            "so this log's validation and test figures would flatter it. Start from a model that "
            "was trained with --no-refit, or use `dts update`."
        )


def grown(model: Model, log: EventLog, learned: Array) -> tuple[Network, Vocabularies]:
    """A copy with rows for the values in the events that the mask `learned` marks.

    New rows begin as the unknown row, so no score changes until they are trained.
    """
    fitted = fit_vocabularies(log, np.asarray(learned))
    vocabularies = {name: old.joined(fitted[name]) for name, old in model.vocabularies.items()}
    network = copy.deepcopy(model.network)
    for name, table in network.embeddings.tables.items():
        source = vocabularies[name].rows_in(model.vocabularies[name])
        table.rearrange(torch.tensor(source, device=network.device))
    return network, vocabularies
