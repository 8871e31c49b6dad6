"""Random numbers for a step that is replayed, and so cannot draw its own."""

import numpy as np
import torch
from torch import Tensor


class Noise:
    """Uniform numbers from 0 to 1 in named tensors, which are drawn anew in place."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._tensors = device, dict[str, Tensor]()
        self._generator = torch.Generator(device if device.type == "cuda" else "cpu")

    def __call__(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:  # float64, to reach every row of a long log
            self._tensors[name] = torch.empty(shape, dtype=torch.float64, device=self._device)
            self._tensors[name].uniform_(generator=self._generator)
        return self._tensors[name]

    def below(self, name: str, limit: Tensor | int, *shape: int) -> Tensor:
        """Whole numbers, and 0 where the `limit` is."""
        return (self(name, *shape) * limit).long()

    def draw(self, *seed: int) -> None:
        self._generator.manual_seed(int(np.random.default_rng(seed).integers(2**63)))
        for tensor in self._tensors.values():
            tensor.uniform_(generator=self._generator)
