"""Embedding rows on a device. Every bag of a table gets room for its longest."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deeptimestream.features.attributes import Attributes
from deeptimestream.features.device.columns import NotResidentError, column
from deeptimestream.features.vocabulary import Bags, Vocabulary
from deeptimestream.ops.lookups import bisect
from deeptimestream.storage.arrays import offsets_of, ranges

MOST_TOKENS = 128  # of a bag: a few very long lists would make every bag that long


class Tokens(NamedTuple):
    """[bags, tokens]. A spare token repeats its field's first row, with no weight."""

    rows: Tensor
    weights: Tensor


class DeviceBags:
    def __init__(self, vocabulary: Vocabulary, bags: Bags, device: torch.device) -> None:
        self.fields = len(vocabulary.fields)
        offsets = vocabulary.by_field(bags).offsets
        widths = np.diff(offsets).reshape(-1, self.fields).max(axis=0, initial=1)
        if widths.sum() > MOST_TOKENS:
            raise NotResidentError(f"a row has more than {MOST_TOKENS} values")
        field = np.arange(self.fields).repeat(widths)
        is_id = np.array([each.kind != "vector" for each in vocabulary.fields])
        self._offsets, self._rows, self._weights = (
            column(each, device) for each in (offsets, bags.rows, bags.weights)
        )
        # For each token of a bag.
        self._field, self._place, self._unknown, self._is_id = (
            torch.tensor(each, device=device)
            for each in (field, ranges(0 * widths, widths), vocabulary.starts[field], is_id[field])
        )
        self.firsts = torch.tensor(offsets_of(widths)[:-1], device=device)  # of each field

    def take(self, index: Tensor) -> Tokens:
        at = index.long()[:, None] * self.fields + self._field
        first = self._offsets[at]
        is_real = first + self._place < self._offsets[at + 1]
        token = first + self._place * is_real
        return Tokens(self._rows[token].long(), self._weights[token] * is_real)

    def codes(self, tokens: Tokens, field: int) -> Tensor:
        """As a column of `Vocabulary.codes`."""
        return (tokens.rows - self._unknown - 1).index_select(1, self.firsts)[:, field]

    def without_ids(self, tokens: Tokens, is_dropped: Tensor) -> Tokens:
        """As `Vocabulary.drop_ids`."""
        return tokens._replace(
            rows=torch.where(is_dropped & self._is_id, self._unknown, tokens.rows)
        )


class DeviceAttributes:
    """As `Attributes` is now."""

    def __init__(self, attributes: Attributes, device: torch.device) -> None:
        bags, *columns = attributes.as_columns()
        self.bags, self.is_dated = (
            DeviceBags(attributes.vocabulary, bags, device),
            attributes.is_dated,
        )
        self._category, self._undated, self._offsets, self._since, self._slot = (
            column(each, device) for each in columns
        )

    def slots(self, codes: Tensor, tick: Tensor) -> Tensor:
        undated = self._undated[codes + 1]
        if not self.is_dated:
            return undated
        low = self._offsets[codes + 1]
        known = bisect(self._since, tick + 1, low, self._offsets[codes + 2])
        return torch.where(known > low, self._slot[(known - 1).clamp(min=0)], undated)

    def take(self, codes: Tensor, tick: Tensor) -> Tokens:
        return self.bags.take(self.slots(codes, tick))

    def category(self, codes: Tensor, tick: Tensor) -> Tensor:
        return self._category[self.slots(codes, tick)]
