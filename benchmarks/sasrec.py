"""SASRec with a softmax over the whole catalogue, as a rival. `rivals.py` runs it.

After Kang and McAuley, *Self-Attentive Sequential Recommendation*. It learns from our training
events, and each row's history is its user's earlier clicks, as ours is.
"""

import copy
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from deeptimestream.evaluation.catalogue import CatalogueRanking
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.storage.arrays import Array, changes

LENGTH, SIZE, LAYERS, HEADS = 50, 64, 2, 2
CLICKS_A_STEP, LEARNING_RATE = 1024, 0.002
EPOCHS, CHECK_EVERY, PATIENCE = 100, 2, 3  # the last in checks
UNTRAINED = -1e4  # the score of an item with no training event

# From histories that are padded on the right, and their mask, to a logit for every item.
NextItem = Callable[[Array, Array], Tensor]


class Tuning(NamedTuple):
    dropout: float
    recency: float  # the newest clicks weigh exp(recency) times the oldest


GRID = [Tuning(0.2, 0), Tuning(0.2, 3), Tuning(0.5, 3)]


class SASRec(nn.Module):
    def __init__(self, items: int, dropout: float) -> None:
        super().__init__()
        self.items, self.places = nn.Embedding(items, SIZE), nn.Embedding(LENGTH, SIZE)
        for table in self.items, self.places:
            nn.init.normal_(table.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(
            SIZE, HEADS, 2 * SIZE, dropout, "gelu", batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, LAYERS, nn.LayerNorm(SIZE), False)
        self.entry = nn.Sequential(nn.LayerNorm(SIZE), nn.Dropout(dropout))

    def forward(self, history: Tensor) -> Tensor:
        """The state after each event. Histories are padded on the right."""
        x = self.entry(self.items(history) + self.places.weight[: history.shape[1]])
        mask = nn.Transformer.generate_square_subsequent_mask(history.shape[1])
        return self.layers(x, mask, is_causal=True)

    def next_item(self, histories: Array, mask: Array) -> Tensor:
        states = self.eval()(torch.tensor(histories).long())
        return states[np.arange(len(mask)), mask.sum(1) - 1] @ self.items.weight.T


def padded(low: Array, high: Array) -> tuple[Array, Array]:
    """The positions in each slice, and their mask."""
    place = low[:, None] + np.arange(max((high - low).max(), 1))
    return np.where(place < high[:, None], place, 0), place < high[:, None]


def scorer(next_item: NextItem, dataset: Dataset, hide_seen: bool) -> Callable[[Candidates], Array]:
    clicks, items = dataset.segment.clicks, len(dataset.log.item_ids)
    is_trained = np.bincount(dataset.item[dataset.part == TRAIN], minlength=items) > 0

    @torch.no_grad()
    def score(rows: Candidates) -> Array:
        is_first = changes(rows.user, rows.time)
        first, scores = np.flatnonzero(is_first), np.empty(len(rows.user))
        query, ends = np.cumsum(is_first) - 1, np.append(first, len(is_first))
        for start in range(0, len(first), 512):
            some = first[start : start + 512]
            low, high = clicks.windows(rows.user[some], rows.time[some])
            place, mask = padded(np.maximum(low, high - LENGTH), high)
            logits = next_item(clicks.item[place], mask).numpy()
            logits[:, ~is_trained] = UNTRAINED
            if hide_seen:
                place, mask = padded(low, high)
                logits[np.nonzero(mask)[0], clicks.item[place[mask]]] = UNTRAINED
            own = slice(ends[start], ends[start + len(some)])
            scores[own] = logits[query[own] - start, rows.item[own]]
        return 1 / (1 + np.exp(-scores.clip(-30, 30)))

    return score


def train(dataset: Dataset, valid: CatalogueRanking, tuning: Tuning, seed: int) -> dict[str, Any]:
    """The epoch with the best validation NDCG@10, with a user's own items hidden if that helps."""
    torch.manual_seed(seed)
    random, events = np.random.default_rng(seed), np.flatnonzero(dataset.part == TRAIN)
    item, user = torch.tensor(dataset.item[events]).long(), dataset.user[events]
    age = dataset.time[events].argsort().argsort() / len(events)
    weight = torch.tensor(np.exp(tuning.recency * age)).float()
    starts = np.flatnonzero(changes(user))
    users = zip(starts, [*starts[1:], len(user)], strict=True)
    low, high = np.array(
        [(max(end - LENGTH - 1, a), end) for a, b in users for end in range(b, a + 1, -LENGTH)]
    ).T
    network = SASRec(len(dataset.log.item_ids), tuning.dropout)
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    best: dict[str, Any] = {"ndcg": -1, "epoch": 0}
    seconds = 0.0
    for epoch in range(1, EPOCHS + 1):
        started, order = time.perf_counter(), np.argsort(high - low + 3 * random.random(len(low)))
        step = np.cumsum((high - low - 1)[order]) // CLICKS_A_STEP  # of like lengths, to pad little
        batches = np.split(order, np.flatnonzero(changes(step))[1:])
        for number in random.permutation(len(batches)):
            place, mask = padded(low[batches[number]], high[batches[number]] - 1)
            logits = network.train()(item[place])[torch.tensor(mask)] @ network.items.weight.T
            losses = cross_entropy(logits, item[place[mask] + 1], reduction="none")
            optimiser.zero_grad()
            (losses @ weight[place[mask] + 1] / weight.mean() / CLICKS_A_STEP).backward()
            optimiser.step()
        seconds += time.perf_counter() - started
        for hide in (False, True) if epoch % CHECK_EVERY == 0 else ():
            ndcg = valid.metrics(scorer(network.next_item, dataset, hide))["ndcg_at_10"]
            if ndcg > best["ndcg"]:
                score = scorer(copy.deepcopy(network).next_item, dataset, hide)
                best = {"ndcg": ndcg, "epoch": epoch, "seconds": seconds, "hide_seen": hide}
        if converged := epoch - best["epoch"] >= PATIENCE * CHECK_EVERY:
            break
    print(f"SASRec, {tuning}: validation", best, file=sys.stderr)
    return best | tuning._asdict() | {"converged": converged, "score": score}
