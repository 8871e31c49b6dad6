"""How dense layers' tensors are passed to an operation."""

from torch import Tensor

Layer = tuple[Tensor, Tensor]  # weight [outputs, inputs], bias [outputs]
Gate = tuple[Tensor, Tensor, Tensor]  # a Dice's alpha, mean and variance, each [size]
