"""Scores for held-out samples, with the work shared among the processes."""

import numpy as np

from deeptimestream.evaluation.held_out import Score
from deeptimestream.features.store import FeatureStore
from deeptimestream.nn.network import Network
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.scoring.scores import score_objectives
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import on_disk, store_for
from deeptimestream.training.distributed.group import ProcessGroup


def shared_scorer(network: Network, store: FeatureStore, group: ProcessGroup) -> Score:
    """Every process gets all the scores, so that all decide alike."""

    slate = network.spec.slate

    def score_block(rows: Candidates) -> Array:
        size = len(rows.user)
        shares = rows.blocks([size * rank // group.size for rank in range(group.size)], slate)
        scores = np.zeros((size, network.spec.marks.objectives))
        for share in shares[group.rank : group.rank + 1]:
            local = rows if group.size == 1 else rows.take(np.arange(share.start, share.stop))
            scores[share] = score_objectives(network, store, local)
        return group.sum(scores)

    def score(rows: Candidates) -> Array:
        size = len(rows.user)  # the blocks are the same for all, whatever memory each has
        blocks = rows.blocks([block.start for block in on_disk().blocks(size)], slate)
        parts = (rows.take(np.arange(block.start, block.stop)) for block in blocks)
        return store_for(size).join([score_block(part)] for part in parts)[0]

    return score
