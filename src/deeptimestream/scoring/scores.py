"""From rows to scores."""

import copy
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from deeptimestream.features.device.columns import NotResidentError
from deeptimestream.features.entities import OWNER_TABLES, Entities
from deeptimestream.features.overrides import Aliases, Overrides
from deeptimestream.features.store import FeatureStore
from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.event_log import EventLog
from deeptimestream.nn.batch import Batch
from deeptimestream.nn.network import Network
from deeptimestream.ops.functional import trusting
from deeptimestream.ops.threads import on_every_thread, using_threads
from deeptimestream.sampling.batches import assemble
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.sampling.prefetch import prefetch
from deeptimestream.sampling.slates import check_requests
from deeptimestream.scoring.device import device_store, logits_on_device
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import store_for

BATCH = 4096
MOST_PAIRS = 1_000_000  # of a row and an event, which bound memory


def score_rows(network: Network, store: FeatureStore, rows: Candidates) -> Array:
    """The main objective's score for each row."""
    return score_objectives(network, store, rows)[:, 0]


@torch.inference_mode()
def score_objectives(network: Network, store: FeatureStore, rows: Candidates) -> Array:
    """[rows, objectives]. Fastest if sorted by user and time, so that rows share histories."""
    if len(rows.user) > BATCH and (resident := device_store(network, store, rows)):
        with suppress(NotResidentError):
            return _scores(network, logits_on_device(network, resident, rows))
    return _scores(network, _logits_from_host(network, store, rows))


def _scores(network: Network, logits: Tensor) -> Array:
    return logits.cpu().double().sigmoid_().numpy().reshape(-1, network.spec.marks.objectives)


def _logits_from_host(network: Network, store: FeatureStore, rows: Candidates) -> Tensor:
    spec, device, size = network.spec, network.device, len(rows.user)
    if size <= (most := min(BATCH, MOST_PAIRS // spec.max_history)):
        return _logits(network, assemble(store, rows)) if size else torch.empty(0)

    def batch_of(block: slice) -> Batch:
        return assemble(store, rows.take(np.arange(block.start, block.stop)))

    blocks = rows.blocks(range(0, size, most), whole_requests=spec.slate)
    with using_threads(None):
        if device.type != "cpu" or network.custom.names:  # which may not be thread-safe
            return torch.cat([_logits(network, b) for b in prefetch(batch_of, blocks, device)])
        first = _logits(network, batch_of(blocks[0]))  # alone, as it builds the indexes
        rest = on_every_thread(lambda block: _logits(network, batch_of(block)), blocks[1:])
    return torch.cat([first, *rest])


def _logits(network: Network, batch: Batch) -> Tensor:
    with torch.inference_mode(), trusting(not network.custom.names):
        return network(batch.to(network.device)).logits


def score_candidates(network: Network, store: FeatureStore, log: EventLog) -> Array:
    """[rows, objectives] for a log from `read_candidates`, whose ids may be new to the model."""
    entities = copy.deepcopy(store.entities)  # new users and items last for this call only
    columns, context = store_for(len(log)), entities.vocabularies.get("context")
    codes = {"user": entities.users.find(log.user_ids), "item": entities.add_items(log.item_ids)}
    bags = None if context is None else context.encode_all(log.context, columns)
    rows = Candidates(log.user, log.item, log.time, bags, request=log.request_key)
    order = columns.order(log.user, log.time)
    scores = columns.zeros(len(log), np.float64, network.spec.marks.objectives)
    blocks = columns.blocks(len(log))
    if network.spec.slate:
        rows, blocks = _in_whole_requests(log, rows, order, blocks)
    for block in blocks:
        some = rows.take(index := order[block])
        user, users = _with_own_values(codes["user"][some.user], "user", log, index, entities)
        item, items = _with_own_values(codes["item"][some.item], "item", log, index, entities)
        view = Overrides(entities, users, items) if users or items else entities
        some = some._replace(user=user, item=item)
        scores[index] = score_objectives(network, replace(store, entities=view), some)
    return scores


def _in_whole_requests(
    log: EventLog, rows: Candidates, order: Array, blocks: list[slice]
) -> tuple[Candidates, list[slice]]:
    """`rows` with a key for every request, and blocks of `order` that split none."""
    check_requests(log, np.broadcast_to(True, len(log)))
    ordered = rows._replace(context=None).take(order)
    visitor = np.where(ordered.user == log.anonymous, -1 - order, ordered.user)
    ordered, keys = ordered._replace(user=visitor).with_request_keys(), np.empty(len(log), int)
    keys[order] = ordered.request
    starts = [block.start for block in blocks]
    return rows._replace(request=keys), ordered.blocks(starts, whole_requests=True)


def _with_own_values(
    codes: Array, owner: str, log: EventLog, rows: Array, entities: Entities
) -> tuple[Array, Aliases | None]:
    names = [name for name in log.context.column_names if name.startswith(f"{owner}:")]
    if not names or not len(rows):
        return codes, None
    table = entities.vocabularies[OWNER_TABLES[owner]].missing(len(rows))
    given = {name.partition(":")[2]: log.context[name].take(rows) for name in names}
    return Aliases.of(codes, pa.table({n: given.get(n, table[n]) for n in table.column_names}))


def score_items(
    network: Network,
    store: FeatureStore,
    user: int,
    items: Array,
    time: int,
    context: Bags | None,
) -> Array:
    """[items, objectives] for one user at one time. `context` has a bag each, or one for all."""
    same = np.zeros(len(items), dtype=np.int64)
    context = context.take(same) if context and len(context.offsets) == 2 else context
    rows = Candidates(same + user, items, same + time, context)
    return _scores(network, _logits_from_host(network, store, rows))


def best_first(scores: Array, top: int) -> Array:
    """The positions of the `top` highest scores."""
    chosen = np.argpartition(-scores, top)[:top] if top < len(scores) else np.arange(len(scores))
    return chosen[np.lexsort([chosen, -scores[chosen]])]
