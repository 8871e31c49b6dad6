"""Scores for held-out samples, with the work shared among the processes."""

import numpy as np
import pyarrow as pa

from deeptimestream.arrays import Array
from deeptimestream.data.dataset import Samples
from deeptimestream.data.feed import Feed
from deeptimestream.data.log import EventLog
from deeptimestream.disk import keeper_for, on_disk
from deeptimestream.network import Network
from deeptimestream.scoring import score_rows
from deeptimestream.training.team import Team


def score_samples(network: Network, feed: Feed, samples: Samples, team: Team) -> Array:
    """Every process gets every score, so metrics are exact and all decide alike."""

    def score(block: slice) -> Array:
        own = np.array_split(np.arange(block.start, block.stop), team.size)[team.rank]
        scores = np.zeros(block.stop - block.start)
        scores[own - block.start] = score_rows(network, feed, samples.rows.take(own))
        return team.sum(scores)

    size = len(samples.label)  # the blocks are the same for all, whatever memory each has
    return keeper_for(size).join([score(block)] for block in on_disk().blocks(size))[0]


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

    keep = keeper_for(len(scores))
    return keep.table(batch(slice(0)).schema, map(batch, keep.blocks(len(scores))))
