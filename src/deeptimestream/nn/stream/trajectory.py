"""The paper's stream: a latent trajectory that starts from the profile and never sees a click."""

import torch
from torch import Tensor, nn

from deeptimestream.nn.inputs import Decoded, Inputs
from deeptimestream.nn.losses import word2vec_loss

GUIDE_NEGATIVES = 32
# Adam's steps are as large as a new embedding, which a shift that all items share would drown.
DECODER_SCALE = 0.01


class Trajectory(nn.Module):
    """Encoder g, dynamics f, decoder φ and the guide loss.

    The clock is a calendar that runs from 0 to 1 over `span`, and stands still outside it.
    """

    span: Tensor

    def __init__(self, dynamics: nn.Module, size: int, profile: int, span: tuple[int, int]) -> None:
        super().__init__()
        self.register_buffer("span", torch.tensor(span))
        self.initial = nn.Parameter(torch.zeros(1, size))  # g's bias, and all of g with no profile
        self.encoder = nn.Linear(profile, size, bias=False) if profile else None
        self.dynamics = dynamics
        last = nn.Linear(2 * size, size)
        nn.init.zeros_(last.weight)  # the safe start
        nn.init.zeros_(last.bias)
        self.decoder = nn.Sequential(nn.Linear(size, 2 * size), nn.PReLU(), last)
        self.guide = nn.Sequential(nn.Linear(size, max(size // 2, 1)), nn.PReLU())

    def clock(self, inputs: Inputs) -> Tensor:
        """The time of each event, then of each query, in [0, 1]."""
        elapsed = torch.cat([inputs.timing.event_time, inputs.timing.time]) - self.span[0]
        return (elapsed.double() / (self.span[1] - self.span[0]).double().clamp(min=1)).float()

    def forward(self, inputs: Inputs) -> Decoded:
        timing = inputs.timing
        initial, run = self.initial, torch.cat([timing.event_run, timing.run])
        if self.encoder is None:
            run = torch.zeros_like(run)
        else:
            initial = initial + self.encoder(inputs.profile)
        decoded = self.decoder(self.dynamics(initial, run, self.clock(inputs)))
        decoded = decoded * DECODER_SCALE
        history, queries = decoded.split([inputs.history.shape[0], timing.time.shape[0]])
        target = queries.index_select(0, inputs.windows.query)
        if (auxiliary := inputs.auxiliary) is None:
            return Decoded(history, target)
        # The state has seen no click, so embeddings that followed it would unlearn who likes what.
        items = auxiliary.next_events, auxiliary.sampled_negatives[:GUIDE_NEGATIVES]
        vector, positive, negatives = map(self.guide, [history[:-1], *map(Tensor.detach, items)])
        return Decoded(
            history, target, word2vec_loss(vector, positive, negatives, auxiliary.continues)
        )


class FixedStep(Trajectory):
    """The paper's ablation: one tick an event, whatever the interval. Windows may not overlap."""

    def clock(self, inputs: Inputs) -> Tensor:
        windows, run = inputs.windows, inputs.timing.event_run
        place = torch.arange(run.shape[0], device=run.device) - windows.start[run]
        return torch.cat([place, windows.length]) / self.span[1]
