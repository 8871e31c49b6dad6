"""From rows to scores."""

import copy
from dataclasses import replace

import numpy as np
import torch

from deeptimestream.features.store import FeatureStore
from deeptimestream.features.vocabulary import Bags, Vocabulary
from deeptimestream.log.event_log import EventLog
from deeptimestream.nn.network import Network
from deeptimestream.sampling.batches import assemble
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.sampling.prefetch import prefetch
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import store_for

BATCH = 8192
MOST_PAIRS = 1_000_000  # of a row and an event, which bound memory


@torch.inference_mode()
def score_rows(network: Network, store: FeatureStore, rows: Candidates) -> Array:
    """A score for each row. Fastest if sorted by user and time, so that rows share histories."""
    size, most = len(rows.user), min(BATCH, MOST_PAIRS // network.spec.max_history)
    if size <= most:
        logits = (
            network(assemble(store, rows).to(network.device)).logits if size else torch.empty(0)
        )
    else:
        starts, logits = range(0, size, most), torch.empty(size, device=network.device)
        chunks = (np.arange(low, min(low + most, size)) for low in starts)
        batches = prefetch(lambda chunk: assemble(store, rows.take(chunk)), chunks, network.device)
        for low, batch in zip(starts, batches, strict=True):
            logits[low : low + most] = network(batch.to(network.device)).logits
    return logits.cpu().double().sigmoid_().numpy()


def score_candidates(
    network: Network, store: FeatureStore, context: Vocabulary | None, log: EventLog
) -> Array:
    """A score for each row of `log`, in order. Its users and items may be new to the model."""
    entities = copy.deepcopy(store.entities)  # new users and items last for this call only
    columns = store_for(len(log))
    users = entities.add_users(log.user_ids, log.user_attributes)
    items = entities.add_items(log.item_ids, log.item_attributes)
    store = replace(store, entities=entities)
    bags = None if context is None else context.encode_all(log.context, columns)
    rows = Candidates(log.user, log.item, log.time, bags)
    order, scores = columns.order(log.user, log.time), columns.zeros(len(log), np.float64)
    for block in columns.blocks(len(log)):
        some = rows.take(order[block])
        some = some._replace(user=users[some.user], item=items[some.item])
        scores[order[block]] = score_rows(network, store, some)
    return scores


def score_items(
    network: Network,
    store: FeatureStore,
    user: int,
    items: Array,
    time: int,
    context: Bags | None,
) -> Array:
    """A score for each item, for one user at one time. `context` is one bag, shared by all."""
    same = np.zeros(len(items), dtype=np.int64)
    context = None if context is None else context.take(same)
    return score_rows(network, store, Candidates(same + user, items, same + time, context))


def best_first(scores: Array, top: int) -> Array:
    """The positions of the `top` highest scores."""
    chosen = np.argpartition(-scores, top)[:top] if top < len(scores) else np.arange(len(scores))
    return chosen[np.lexsort([chosen, -scores[chosen]])]
