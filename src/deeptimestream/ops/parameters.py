"""How groups of tensors are passed to an operation."""

from typing import NamedTuple

from torch import Tensor

Layer = tuple[Tensor, Tensor]  # weight [outputs, inputs], bias [outputs]
Gate = tuple[Tensor, Tensor, Tensor]  # a Dice's alpha, mean and variance, each [size]


class CounterColumns(NamedTuple):
    """As in `features.counter.Counter`."""

    time: Tensor  # [events]
    weight: Tensor | None  # [events]
    table: Tensor  # `Modes.table`
    checkpoints: Tensor  # [events // stride, modes]
    stride: int


class Sources(NamedTuple):
    """As `features.pairs.Neighbourhoods`, with a row for each query. A spare source is -1."""

    user: Tensor  # [events]
    item: Tensor
    time: Tensor
    visit: Tensor
    source: Tensor  # [queries, sources]
    low: Tensor
    high: Tensor
    before: Tensor  # [queries]


class PairTables(NamedTuple):
    """The first of `features.pairs.PairWeights`."""

    by_source: Tensor
    by_visits: Tensor
    by_place: Tensor
    by_overlap: Tensor
    rates: Tensor
