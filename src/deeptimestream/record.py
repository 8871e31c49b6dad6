"""What a model remembers of its training."""

from typing import Any

from pydantic import BaseModel, ConfigDict

Metrics = dict[str, Any]


class Epoch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    epoch: int  # 0 is the model before its first step
    loss: float | None  # the target loss, over the epoch
    valid: Metrics
    seconds: float  # of training, so far


class Record(BaseModel):
    """Times are microseconds."""

    model_config = ConfigDict(extra="forbid")

    learned_until: int  # the newest event that the weights have seen
    held_out_from: int | None  # the oldest test event; None once the test part is learned
    best_epoch: int
    curve: list[Epoch]
    metrics: dict[str, Metrics]
