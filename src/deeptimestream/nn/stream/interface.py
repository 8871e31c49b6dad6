"""What a stream is given beside the base model's inputs, and what it gives back."""

from typing import NamedTuple

from torch import Tensor


class Timing(NamedTuple):
    """Times are int64 microseconds. A run is one user's consecutive events."""

    event_time: Tensor  # [events]
    event_run: Tensor  # [events]
    time: Tensor  # [queries]
    run: Tensor  # [queries]
    now: Tensor  # [queries], to when the state decays: `time`, unless the feed has stopped
    profile: Tensor | None = None  # [runs, profile]
    query_counts: Tensor | None = None  # [queries, features]
    candidate_counts: Tensor | None = None  # [candidates, features]


class Decoded(NamedTuple):
    """φ(z) at the time of each event and each candidate."""

    history: Tensor | None  # [events, item], or None to leave the history as it is
    target: Tensor  # [candidates, item]
    guide_loss: Tensor | float = 0.0
