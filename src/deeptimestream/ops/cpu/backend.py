"""The CPU back end, as `dispatch` sees it."""

from deeptimestream.ops.cpu.adagrad import adagrad_step
from deeptimestream.ops.cpu.attention import attention
from deeptimestream.ops.cpu.embeddings import embedding_bags
from deeptimestream.ops.cpu.match import decayed_history_match
from deeptimestream.ops.cpu.perceptron import linear, perceptron
from deeptimestream.ops.cpu.pooling import pool
from deeptimestream.ops.cpu.recurrent import augru, gru
from deeptimestream.ops.cpu.softmax_loss import sampled_softmax_loss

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
