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

    def score_block(rows: Candidates, block: slice) -> Array:
        local = np.array_split(np.arange(block.start, block.stop), group.size)[group.rank]
        scores = np.zeros((block.stop - block.start, network.spec.marks.objectives))
        scores[local - block.start] = score_objectives(network, store, rows.take(local))
        return group.sum(scores)

    def score(rows: Candidates) -> Array:
        size = len(rows.user)  # the blocks are the same for all, whatever memory each has
        return store_for(size).join([score_block(rows, b)] for b in on_disk().blocks(size))[0]

    return score
