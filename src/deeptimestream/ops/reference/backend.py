"""The reference back end, as `dispatch` sees it."""

from deeptimestream.ops.reference.adagrad import adagrad_step
from deeptimestream.ops.reference.attention import attention
from deeptimestream.ops.reference.embeddings import embedding_bags
from deeptimestream.ops.reference.match import decayed_history_match
from deeptimestream.ops.reference.perceptron import linear, perceptron
from deeptimestream.ops.reference.pooling import pool
from deeptimestream.ops.reference.recurrent import augru, gru
from deeptimestream.ops.reference.softmax_loss import sampled_softmax_loss

__all__ = [
    "adagrad_step",
    "attention",
    "augru",
    "decayed_history_match",
    "embedding_bags",
    "gru",
    "linear",
    "perceptron",
    "pool",
    "sampled_softmax_loss",
]
