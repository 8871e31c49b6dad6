"""Scores for held-out samples, with the work shared among the processes."""

import numpy as np
import pyarrow as pa

from deeptimestream.features.store import FeatureStore
from deeptimestream.log.event_log import EventLog
from deeptimestream.nn.network import Network
from deeptimestream.sampling.candidates import Samples
from deeptimestream.scoring.scores import score_rows
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import on_disk, store_for
from deeptimestream.training.distributed.group import ProcessGroup


def score_samples(
    network: Network, store: FeatureStore, samples: Samples, group: ProcessGroup
) -> Array:
    """A score for each sample. Every process gets them all, so that all decide alike."""

    def score(block: slice) -> Array:
        local = np.array_split(np.arange(block.start, block.stop), group.size)[group.rank]
        scores = np.zeros(block.stop - block.start)
        scores[local - block.start] = score_rows(network, store, samples.rows.take(local))
        return group.sum(scores)

    size = len(samples.label)  # the blocks are the same for all, whatever memory each has
    return store_for(size).join([score(block)] for block in on_disk().blocks(size))[0]


def prediction_table(log: EventLog, samples: Samples, scores: Array) -> pa.Table:
    def batch(block: slice) -> pa.RecordBatch:
        rows = samples.rows
        columns = {
            "user_id": log.user_ids.take(rows.user[block]),
            "item_id": log.item_ids.take(rows.item[block]),
            "timestamp": pa.array(rows.time[block], pa.timestamp("us", tz="UTC")),
            "label": samples.label[block],
            "score": scores[block],
        }
        return pa.record_batch(columns)

    store = store_for(len(scores))
    return store.table(batch(slice(0)).schema, map(batch, store.blocks(len(scores))))
