"""Embedding tables with sparse gradients."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from deeptimestream.features.entities import Vocabularies
from deeptimestream.features.spec import FeatureSpec
from deeptimestream.features.vocabulary import Vocabulary
from deeptimestream.nn.batch import TokenBags
from deeptimestream.nn.inputs import Embedded
from deeptimestream.ops.functional import embedding_bags

_SETTLED = (
    1.0  # Adagrad's sum for rows that start with a meaning, which its first steps would erase
)
INITIAL_SPREAD = 0.01  # small, so that a row that is seldom trained says little


class EmbeddingTable(nn.Module):
    """`squares` is Adagrad's sum for each row. It is saved, so that training can carry on."""

    squares: Tensor
    quantiles: Tensor | None  # [rows, 1], what each row of a numeric field stands for

    def __init__(self, rows: int, size: int, quantiles: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, size).normal_(std=INITIAL_SPREAD))
        self.register_buffer("squares", torch.zeros(rows))
        self.register_buffer("quantiles", quantiles, persistent=False)

    @torch.no_grad()
    def start_as_identity(self, rows: slice, fields: int) -> None:
        """For a vector's components: from the first step, like items have like embeddings."""
        self.weight[rows] = torch.eye(*self.weight[rows].shape) * fields**0.5
        self.squares[rows] = _SETTLED

    @torch.no_grad()
    def start_numbers(self, vocabulary: Vocabulary) -> None:
        """Each number starts as its quantile. Were it small, the stream would drown it."""
        levels, size = torch.tensor(vocabulary.quantiles()[:, 0]), self.weight.shape[1]
        rows = levels.nonzero()[:, 0]
        column = size - 1 - torch.tensor(vocabulary.field_of(rows.numpy())) % size
        self.weight[rows, column] = levels[rows] * len(vocabulary.fields) ** 0.5
        self.squares[rows] = _SETTLED

    def rearrange(self, source: Tensor) -> None:
        """Make row `i` a copy of row `source[i]`. Second copies start Adagrad afresh."""
        is_new = source <= torch.cat([source.new_full((1,), -1), source.cummax(0).values[:-1]])
        self.weight = nn.Parameter(self.weight.detach()[source])
        self.squares = self.squares[source].masked_fill(is_new, 0)
        self.quantiles = None if self.quantiles is None else self.quantiles[source]


class Embeddings(nn.Module):
    """A table each for item ids, item attributes, profiles and context, laid out by the spec."""

    def __init__(self, spec: FeatureSpec, vocabularies: Vocabularies, size: int) -> None:
        super().__init__()
        self.tables: dict[str, EmbeddingTable] = {}
        self._vectors = {name: spec.vectors_in(name) for name in spec.fields}
        self._numeric = {
            name: [place for place, field in enumerate(fields) if field.kind == "numeric"]
            for name, fields in spec.fields.items()
            if spec.separate_fields
        }
        for name, vocabulary in vocabularies.items():
            is_summed_profile = name == "profile" and not spec.separate_fields
            width = 2 * size if is_summed_profile else size  # as in the paper
            quantiles = torch.tensor(vocabulary.quantiles()) if self._numeric.get(name) else None
            self.tables[name] = EmbeddingTable(len(vocabulary), width, quantiles)
            for rows in vocabulary.vector_rows():
                self.tables[name].start_as_identity(rows, len(vocabulary.fields))
            if name == "item_attributes":
                self.tables[name].start_numbers(vocabulary)
            self.add_module(name, self.tables[name])

    def width(self, *names: str) -> int:
        return sum(
            self._vectors[n] * t.weight.shape[1] for n, t in self.tables.items() if n in names
        )

    @property
    def dense_width(self) -> int:
        return sum(map(len, self._numeric.values()))

    def forward(self, bags: Mapping[str, TokenBags], *names: str) -> Embedded | None:
        """The embeddings from these tables side by side, or None if the model has none of them."""
        if not (tables := {name: self.tables[name] for name in names if name in self.tables}):
            return None
        if all(self._vectors[name] == 1 for name in tables):  # one pass fills every column
            vectors = _sums([table.weight for table in tables.values()], [bags[n] for n in tables])
        else:
            vectors = torch.cat([self._by_field(n, t.weight, bags) for n, t in tables.items()], 1)
        dense = []
        for name, table in tables.items():
            if table.quantiles is not None:
                fields = self._by_field(name, table.quantiles, bags).unbind(1)
                dense += [fields[place] for place in self._numeric[name]]
        return Embedded(vectors, torch.stack(dense, dim=1) if dense else None)

    def _by_field(self, name: str, table: Tensor, bags: Mapping[str, TokenBags]) -> Tensor:
        return _sums([table], [bags[name]]).reshape(-1, self._vectors[name] * table.shape[1])


def _sums(tables: Sequence[Tensor], bags: Sequence[TokenBags]) -> Tensor:
    if bags[0].offsets is not None:
        return embedding_bags(tables, bags)  # type: ignore[arg-type]
    pairs = zip(tables, bags, strict=True)
    return torch.cat([(t[b.rows] * b.weights.unsqueeze(2)).sum(1) for t, b in pairs], dim=1)
