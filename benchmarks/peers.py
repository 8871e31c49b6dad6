"""DeepCTR-Torch's and Torch-RecHub's models, with our layer sizes, on our rows.

    peer = PEERS["deepctr"]("din", Encoder(dataset), device="cpu", seed=0)
    batch = peer.batch(rows)
    peer.step(batch, peer.tensor(label))
    peer.scores(batch)

Both get fused Adam, no regularisation pass, and ReLU in attention, as we have: their default, Dice,
is slower. Histories are padded to the longest in their batch. Install the libraries as
requirements.txt says.
"""

import sys
from abc import ABC, abstractmethod
from itertools import accumulate, pairwise
from typing import Any, ClassVar
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy

from deeptimestream.features.store import Queries
from deeptimestream.features.vocabulary import Bags, Vocabulary
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.storage.arrays import Array
from deeptimestream.training.start import spec_for

EMBEDDING, HEAD, ATTENTION = 18, (200, 80), (80, 40)
EMBEDDING_STD = 0.01
PADDING = 0

Columns = dict[str, Array]
Spans = dict[str, tuple[int, int]]  # each field's columns in one matrix


class Encoder:
    """Our rows as the peers take them: an id for each field, and a padded history.

    Ids come from our vocabularies, so both sides know the same items and features. A list keeps
    one of its values, and a number becomes its nearest quantile.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.store = dataset.feature_store(spec_for(dataset, dataset.settings))
        self.limit = dataset.settings.max_history
        self.sizes = {
            f"{table}_{number}": len(field.values) + 2  # with padding and unknown
            for table, vocabulary in dataset.vocabularies.items()
            for number, field in enumerate(vocabulary.fields)
        }
        # A history holds each item's id and category. Every other field goes to the head.
        self.sequenced = [name for name in ("item_id_0", "item_attributes_0") if name in self.sizes]
        self.side = [name for name in self.sizes if name not in self.sequenced]
        items, users = len(dataset.log.item_ids), len(dataset.log.user_ids)
        self._items = self._of_all("item_id", items) | self._of_all("item_attributes", items)
        self._users = self._of_all("profile", users)

    def fields(self, rows: Candidates) -> Columns:
        """An id column of shape [rows] for each field."""
        columns = {name: ids[rows.item] for name, ids in self._items.items()}
        columns |= {name: ids[rows.user] for name, ids in self._users.items()}
        if rows.context is not None:
            columns |= _ids("context", self.dataset.vocabularies["context"], rows.context)
        return columns

    def histories(self, rows: Candidates, random: np.random.Generator | None = None) -> Columns:
        """`length`, and `hist_*` of [rows, longest]. With `random`, DIEN's `neg_hist_*` too."""
        queries = Queries(rows.user, rows.time, rows.time, 0 if rows.tie is None else rows.tie)
        clicks, low, high = self.store.histories(queries)
        events = low[:, None] + np.arange((high - low).max(initial=1))
        real = events < high[:, None]
        items = {"hist_": clicks.item.take(events, mode="clip")}
        if random is not None:
            items["neg_hist_"] = random.integers(len(self.dataset.first_seen), size=events.shape)
        return {"length": high - low} | {
            prefix + name: np.where(real, self._items[name][item], PADDING)
            for prefix, item in items.items()
            for name in self.sequenced
        }

    def _of_all(self, table: str, count: int) -> Columns:
        if table not in self.dataset.vocabularies:
            return {}
        bags = self.dataset.entities.bags[table].take(np.arange(count))
        return _ids(table, self.dataset.vocabularies[table], bags)


def _ids(table: str, vocabulary: Vocabulary, bags: Bags) -> Columns:
    """For each field, the heaviest token of each bag."""
    order = np.argsort(-bags.weights, kind="stable")
    owner = np.repeat(np.arange(len(bags.offsets) - 1), np.diff(bags.offsets))[order]
    row, count = bags.rows[order], len(vocabulary.fields)
    field = np.searchsorted(vocabulary.starts, row, side="right") - 1
    _, heaviest = np.unique(owner * count + field, return_index=True)
    ids = (row - vocabulary.starts[field] + 1)[heaviest].reshape(-1, count)
    return {f"{table}_{number}": ids[:, number].copy() for number in range(count)}


class Peer(ABC):
    """One model of one library, with its optimiser."""

    bases: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        base: str,
        encoder: Encoder,
        device: str = "cpu",
        seed: int = 0,
        learning_rate: float = 0.001,
    ) -> None:
        if base not in self.bases:
            raise ValueError(f"{type(self).__name__} has {', '.join(self.bases)}, but no {base}.")
        self.base, self.encoder, self.device = base, encoder, str(device)
        self._random = np.random.default_rng(seed) if base == "dien" else None
        self._prefixes = ("hist_", "neg_hist_") if base == "dien" else ("hist_",)
        torch.manual_seed(seed)
        self.model = self._build(seed).to(device)
        self.optimiser = torch.optim.Adam(self.model.parameters(), learning_rate, fused=True)

    def batch(self, rows: Candidates) -> Any:
        """The rows in this library's input format, on its device."""
        return self._pack(self.encoder.fields(rows) | self.encoder.histories(rows, self._random))

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def loss(self, batch: Any, label: Tensor) -> Tensor:
        probability, auxiliary = self._forward(batch)
        return binary_cross_entropy(probability, label.float()) + auxiliary

    def step(self, batch: Any, label: Tensor) -> Tensor:
        """One step of training. Returns the loss, without waiting for a GPU."""
        self._set_training(True)
        loss = self.loss(batch, label)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    @torch.inference_mode()
    def scores(self, batch: Any) -> Array:
        self._set_training(False)
        return self._forward(batch)[0].cpu().numpy()

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    @abstractmethod
    def _build(self, seed: int) -> Any: ...

    @abstractmethod
    def _pack(self, columns: Columns) -> Any: ...

    @abstractmethod
    def _forward(self, batch: Any) -> tuple[Tensor, Tensor | float]:
        """Probabilities, and the auxiliary loss."""


class DeepCTR(Peer):
    bases = ("dnn", "wide-deep", "pnn", "din", "dien")

    def _build(self, seed: int) -> Any:
        # This module's only job is to ask PyPI for the newest version at import.
        sys.modules.setdefault("deepctr_torch.utils", Mock())
        from deepctr_torch import models
        from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat

        sizes, sequenced, limit = self.encoder.sizes, self.encoder.sequenced, self.encoder.limit
        fields = [SparseFeat(name, size, EMBEDDING) for name, size in sizes.items()]
        columns = fields + [
            VarLenSparseFeat(
                SparseFeat(prefix + name, sizes[name], EMBEDDING, embedding_name=name),
                limit,
                length_name="length",
            )
            for prefix in self._prefixes
            for name in sequenced
        ]
        shared = {"dnn_hidden_units": HEAD, "seed": seed, "device": self.device}
        if self.base == "din":
            model = models.DIN(
                columns, sequenced, att_hidden_size=ATTENTION, att_activation="relu", **shared
            )
        elif self.base == "dien":
            model = models.DIEN(
                columns, sequenced, "AUGRU", True, att_hidden_units=ATTENTION, **shared
            )
        elif self.base == "pnn":
            model = models.PNN(columns, **shared)
        else:
            model = models.WDL(fields if self.base == "wide-deep" else [], columns, **shared)

        # Its default of N(0, 1e-4) for every layer starts with almost no gradient.
        for name, weight in model.named_parameters():
            if name.startswith("embedding_dict"):
                nn.init.normal_(weight, std=EMBEDDING_STD)
            elif weight.dim() == 2 and "weight" in name and not name.startswith("linear_model"):
                nn.init.xavier_uniform_(weight)
        return model

    def _pack(self, columns: Columns) -> tuple[Tensor, Spans]:
        # Its DIEN fails on a batch with no history, so an empty one is a single padding item.
        columns["length"] = np.maximum(columns["length"], 1)
        edges = pairwise(accumulate((column[0].size for column in columns.values()), initial=0))
        matrix = np.column_stack(list(columns.values())).astype(np.float32)
        return self.tensor(matrix), dict(zip(columns, edges, strict=True))

    def _forward(self, batch: tuple[Tensor, Spans]) -> tuple[Tensor, Tensor | float]:
        # It finds each field through this index, and no weight depends on a history's width.
        matrix, spans = batch
        self.model.feature_index.update(spans)
        probability = self.model(matrix).flatten()
        return probability, self.model.aux_loss.sum() if self.base == "dien" else 0.0

    def _set_training(self, training: bool) -> None:
        super()._set_training(training)
        if self.base == "dien":  # it would compute the auxiliary loss while scoring, too
            self.model.use_negsampling = training


class RecHub(Peer):
    """Its DIN and DIEN attend to ids and categories apart. Its DIEN's attention is bilinear.

    Its DIN's attention has batch normalisation, which counts padding, so the width moves its
    training a little. For given weights, no score depends on the width.
    """

    bases = ("wide-deep", "din", "dien")

    def _build(self, seed: int) -> Any:
        from torch_rechub.basic.features import SequenceFeature, SparseFeature
        from torch_rechub.basic.initializers import RandomNormal
        from torch_rechub.models.ranking import DIEN, DIN, WideDeep

        sizes, sequenced = self.encoder.sizes, self.encoder.sequenced
        shared = {"padding_idx": PADDING, "initializer": RandomNormal(0, EMBEDDING_STD)}
        target, side = (
            [SparseFeature(name, sizes[name], EMBEDDING, **shared) for name in names]
            for names in (sequenced, self.encoder.side)
        )
        pooling = "mean" if self.base == "wide-deep" else "concat"
        histories = [
            [
                SequenceFeature(prefix + name, sizes[name], EMBEDDING, pooling, name, **shared)
                for name in sequenced
            ]
            for prefix in self._prefixes
        ]
        head = {"dims": HEAD}
        if self.base == "wide-deep":
            return WideDeep(target + side, target + side + histories[0], head)
        side = side or [SparseFeature("constant", 1, 1)]  # it needs at least one
        if self.base == "din":
            return DIN(side, *histories, target, head, {"dims": ATTENTION, "activation": "relu"})
        return DIEN(side, *histories, target, head)

    def _pack(self, columns: Columns) -> dict[str, Tensor]:
        columns["constant"] = np.zeros_like(columns.pop("length"))
        return {name: self.tensor(column) for name, column in columns.items()}

    def _forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | float]:
        if self.base != "dien":
            return self.model(batch), 0.0
        if self.model.training:
            return self.model(batch)
        with patch.object(self.model, "auxiliary", lambda *_: 0.0):  # needless while scoring
            return self.model(batch)


PEERS: dict[str, type[Peer]] = {"deepctr": DeepCTR, "rechub": RecHub}
