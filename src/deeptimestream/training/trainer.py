"""One step of training, and the running average of the weights that becomes the model."""

import copy
from collections.abc import Generator

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from deeptimestream.nn.network import Network
from deeptimestream.sampling.sampler import Step
from deeptimestream.training.optimisers import RowAdagrad

WARM_UP = 16  # steps
FULL_RATE = 128  # steps, after which the learning rate falls with the square root of their number
AVERAGE_OVER = 0.25  # of the steps so far
AVERAGINGS_AN_EPOCH = 32  # each is a pass over the whole of every table

Gradients = Generator[tuple[Tensor, int | Tensor], None, None]  # each step's loss and samples


class Trainer:
    def __init__(
        self,
        network: Network,
        steps_an_epoch: int,
        batch_size: int,
        rate: float | None = None,
        earlier: int = 0,
    ) -> None:
        """`rate` overrides the learning rate in the network's settings.

        The rate's decay and the average go on from `earlier` steps, which made the network.
        """
        settings = network.settings
        self.network, self.average = network.train(), copy.deepcopy(network).eval()
        decay = settings.embedding_decay / batch_size  # as the loss is a mean
        self.sparse = RowAdagrad(network.embeddings.tables.values(), settings.embedding_rate, decay)
        self._rate = rate or settings.learning_rate
        self.dense = torch.optim.Adam(network.dense_parameters(), self._rate, fused=True)
        self.steps, self._earlier = 0, earlier
        self._steps_an_epoch, self._averaged_at = steps_an_epoch, 0

    def step(self, step: Step) -> Tensor:
        """Learn from one batch. The target loss that comes back stays on the device."""
        loss = self.backward(step)
        self.update()
        return loss

    def backward(self, step: Step) -> Tensor:
        batch, label, weight, offset, position = step.to(self.network.device)
        logits, auxiliary_loss = self.network(batch)
        logits = logits.view(label.shape) if offset is None else logits.view(label.shape) + offset
        if self.network.position_bias is not None:
            logits = logits + self.network.position_bias(position)
        loss = binary_cross_entropy_with_logits(logits, label, weight, reduction="sum") / len(label)
        (loss + auxiliary_loss).backward()
        return loss.detach()

    def update(self) -> None:
        step = self.steps + 1
        pace = min(step / WARM_UP, 1, (FULL_RATE / (self._earlier + step)) ** 0.5)
        self.dense.param_groups[0]["lr"] = self._rate * pace
        self.dense.step()
        self.sparse.step()
        self.dense.zero_grad()
        self.steps += 1
        if self.steps - self._averaged_at >= max(self._steps_an_epoch / AVERAGINGS_AN_EPOCH, 2):
            self.fold_into_average()

    def tensors(self) -> dict[str, Tensor]:
        """All that `load` needs to carry on exactly. They are views, not copies."""
        tensors = {"steps": torch.tensor([self.steps, self._averaged_at])}
        for number, moments in self.dense.state_dict()["state"].items():
            tensors |= prefixed(f"adam.{number}", moments)
        tensors |= prefixed("network", self.network.state_dict())
        return tensors | prefixed("average", self.average.state_dict())

    def load(self, tensors: dict[str, Tensor]) -> None:
        self.steps, self._averaged_at = tensors["steps"].tolist()
        self.network.load_state_dict(under("network", tensors))
        self.average.load_state_dict(under("average", tensors))
        adam = self.dense.state_dict()
        for name, tensor in under("adam", tensors).items():
            number, moment = name.split(".")
            adam["state"].setdefault(int(number), {})[moment] = tensor.clone()  # off the file
        self.dense.load_state_dict(adam)

    @torch.no_grad()
    def fold_into_average(self) -> None:
        window = max(AVERAGE_OVER * (self._earlier + self.steps), 1)
        share = min((self.steps - self._averaged_at) / window, 1)
        self._averaged_at = self.steps
        ours, theirs = self.average.state_dict(), self.network.state_dict()
        for name, average in ours.items():
            if average.is_floating_point():
                average.lerp_(theirs[name], share)


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `prefixed`, leaving out the other tensors."""
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
