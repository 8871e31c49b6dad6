"""The GPU back end, as `dispatch` sees it. What PyTorch does well comes from the reference."""

from deeptimestream.ops.cuda import lookups
from deeptimestream.ops.cuda.adagrad import adagrad_step
from deeptimestream.ops.cuda.attention import attention
from deeptimestream.ops.cuda.match import decayed_history_match
from deeptimestream.ops.cuda.perceptron import perceptron
from deeptimestream.ops.cuda.pooling import pool
from deeptimestream.ops.cuda.recurrent import augru, gru
from deeptimestream.ops.reference.backend import embedding_bags, linear, sampled_softmax_loss

__all__ = [
    "adagrad_step",
    "attention",
    "augru",
    "decayed_history_match",
    "embedding_bags",
    "gru",
    "linear",
    "lookups",
    "perceptron",
    "pool",
    "sampled_softmax_loss",
]
