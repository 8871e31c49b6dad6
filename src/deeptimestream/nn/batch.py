"""What the network takes: tensors on one device, and the sizes that they were built with.

Histories are jagged. Events are stored once, in runs of one user's consecutive clicks. A query is
one user at one time, and sees a window on a run. Each candidate belongs to one query.

No shape depends on a tensor's values, so a device can build a batch without reporting to the host.
For the same shapes at every step, see `FixedCapacity` and `Kept`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deeptimestream.ops.devices import to_device
from deeptimestream.ops.history import JaggedHistory


class TokenBags(NamedTuple):
    """Weighted embedding rows. Bag `i` has the tokens from `offsets[i]` to `offsets[i + 1]`.

    With no offsets, bags are of one size, and the other two are [bags, tokens].
    """

    offsets: Tensor | None  # [bags + 1]
    rows: Tensor  # [tokens]
    weights: Tensor  # [tokens]


class Timing(NamedTuple):
    """Times are int64 microseconds."""

    event_time: Tensor  # [events]
    event_run: Tensor  # [events]
    time: Tensor  # [queries]
    run: Tensor  # [queries]
    now: Tensor  # [queries], to when the state decays: `time`, unless the feed has stopped
    query_counts: Tensor | None = None  # [queries, features]
    candidate_counts: Tensor | None = None  # [candidates, features]


class Kept(NamedTuple):
    """What counts for the auxiliary losses, in a batch whose shapes are fixed."""

    clicks: Tensor  # [clicks], whether each is one
    candidates: Tensor  # [], how many are samples


class Batch(NamedTuple):
    """The item tables' bags are for the events, then the candidates, then any sampled negatives.

    The profile's are for the runs, and the context's for the candidates. Where fields are
    separate, each of those has a bag for each field.
    """

    bags: Mapping[str, TokenBags]  # by embedding table
    history: JaggedHistory
    timing: Timing
    clicked: Tensor | None = None  # [clicks], of the candidates; it turns the auxiliary losses on
    marks: Tensor | None = None  # [events, marks], as `FeatureSpec.history_marks` names them
    slate: Tensor | None = None  # [candidates], the first candidate of each one's request
    kept: Kept | None = None

    def to(self, device: torch.device) -> "Batch":
        return self if self.timing.time.device == device else _moved(self, device)


def _moved(part: Any, device: torch.device) -> Any:
    if isinstance(part, Tensor):
        return to_device(part, device)
    if isinstance(part, Mapping):
        return {name: _moved(each, device) for name, each in part.items()}
    if isinstance(part, JaggedHistory):
        tensors = {name: getattr(part, name) for name in ("start", "length", "query")}
        return replace(part, **_moved(tensors, device))
    return part and type(part)(*(_moved(each, device) for each in part))
