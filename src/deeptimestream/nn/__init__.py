"""Tensors in, tensors out. Nothing here reads a file or owns a loop."""

from deeptimestream.nn.inputs import Needs, Sizes
from deeptimestream.nn.perceptron import Dice, Perceptron
from deeptimestream.nn.stream.dynamics import SigmoidField
from deeptimestream.nn.stream.padded import Enhanced, TimeStream
from deeptimestream.nn.stream.solver import Field

__all__ = [
    "Dice",
    "Enhanced",
    "Field",
    "Needs",
    "Perceptron",
    "SigmoidField",
    "Sizes",
    "TimeStream",
]
