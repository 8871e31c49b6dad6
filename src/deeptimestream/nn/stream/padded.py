"""The stream for a model of one's own: padded tensors in, padded tensors out."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deeptimestream.errors import InputError
from deeptimestream.nn.batch import Timing
from deeptimestream.nn.inputs import Embedded, Inputs
from deeptimestream.nn.stream.solver import Field
from deeptimestream.nn.stream.stream import DYNAMICS, Shape, Stream, check_takes_f
from deeptimestream.nn.stream.whitening import Whitening
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.units import SECOND

NEGATIVES = 64  # the guide loss takes this many from the batch
LATEST = 10**11  # Unix seconds in the year 5138, and milliseconds in 1973


class Enhanced(NamedTuple):
    history: Tensor
    target: Tensor
    guide_loss: Tensor  # zero in eval mode


class TimeStream(nn.Module):
    """Adds time to a CTR model's embeddings. Until it is trained, it changes nothing.

    Args:
        size: The width of an embedding.
        dynamics: jump, neural, simple or fixed-step.
        f: One's own dz/dt = f(z, t), for neural and fixed-step.
        fusion: add or concat.
        span: The training period's first and last Unix second, for neural and simple.
        max_history: The events over which the clock of fixed-step runs.
        profile_size: The width of `profile`, from which all but jump take their initial state.
        count_size: The width of `counts`, which jump reads beside its own state.
    """

    def __init__(
        self,
        size: int,
        dynamics: str = "jump",
        *,
        f: Field | None = None,
        fusion: str = "add",
        span: tuple[float, float] | None = None,
        max_history: int = 100,
        profile_size: int = 0,
        count_size: int = 0,
    ) -> None:
        super().__init__()
        if dynamics not in DYNAMICS:
            raise InputError(f"There is no dynamics {dynamics!r}. Choose: {', '.join(DYNAMICS)}.")
        if fusion not in ("add", "concat"):
            raise InputError(f"There is no fusion {fusion!r}. Choose: add, concat.")
        if f is not None:
            check_takes_f(dynamics)
        if count_size and not DYNAMICS[dynamics].needs.counts:
            raise InputError(f"Only jump reads counts, not {dynamics}. Leave out `count_size`.")
        first, last = _microseconds("span", torch.tensor(span or (0, 0), dtype=torch.float64))
        if DYNAMICS[dynamics].takes_span and first >= last:
            raise InputError(
                f"The clock of {dynamics} runs over the training period. Give its first and last "
                "time in Unix seconds: span=(first, last)."
            )
        self.size, self.profile_size, self.count_size = size, profile_size, count_size
        shape = Shape(size, profile_size, (int(first), int(last)), max_history, (0, count_size), f)
        self.stream = Stream(DYNAMICS[dynamics].build(shape), size, fusion)
        self.item_length, self.profile_length = _TypicalLength(), _TypicalLength()

    def fit_counts(self, sample: Tensor) -> None:
        """Before training, standardise and decorrelate `counts` from many rows of them."""
        _expect("sample", sample, (*sample.shape[:-1], self.count_size))
        for module in self.modules():
            if isinstance(module, Whitening):
                module.fit(sample.reshape(-1, self.count_size))

    def forward(
        self,
        history: Tensor,  # [users, slots, size], in any order
        history_time: Tensor,  # [users, slots], Unix seconds
        mask: Tensor,  # [users, slots], true for real events
        target: Tensor,  # [users, size] or [users, targets, size]
        target_time: Tensor,  # [users] or [users, targets]
        *,
        profile: Tensor | None = None,  # [users, profile_size]
        counts: Tensor | None = None,  # [users, count_size] or [users, targets, count_size]
        clicked: Tensor | None = None,  # each target's label, for the guide loss of jump
    ) -> Enhanced:
        """A target sees the real events strictly before its time. Padding comes back as it was."""
        if history.dim() != 3 or target.dim() not in (2, 3):
            raise InputError(
                f"`history` is {list(history.shape)} and `target` is {list(target.shape)}. Give "
                "[users, slots, size], and [users, size] or [users, targets, size]."
            )
        (users, slots), each = history.shape[:2], target.shape[:-1]
        _expect("history", history, (users, slots, self.size))
        _expect("history_time", history_time, (users, slots))
        _expect("mask", mask, (users, slots))
        _expect("target", target, (users, *each[1:], self.size))
        _expect("target_time", target_time, (users,), each)
        _expect("profile", profile, (users, self.profile_size) if self.profile_size else None)
        _expect("counts", counts, (*each, self.count_size) if self.count_size else None)
        _expect("clicked", clicked, each, None)
        if not target.numel():
            return Enhanced(history, target, history.new_zeros(()))

        slot, candidate, windows, timing = _pack(history_time, mask.bool(), target_time, each)
        dtype = self.item_length.value.dtype
        padded, targets = history.flatten(0, 1), target.flatten(0, -2)
        items = torch.cat([padded.index_select(0, slot), targets.index_select(0, candidate)])
        # The stream works on vectors of about unit length, whatever the model's own scale.
        length = self.item_length(items)
        items = items.to(dtype) / length
        if counts is not None:
            timing = timing._replace(candidate_counts=counts.flatten(0, -2)[candidate].to(dtype))
        profiles = positives = None
        if profile is not None:
            profiles = Embedded(profile.to(dtype) / self.profile_length(profile))
        if self.training:
            label = candidate[:0] if clicked is None else clicked.flatten()[candidate]
            positives = label.nonzero()[:, 0]
            spread = torch.arange(NEGATIVES, device=items.device) * len(items) // NEGATIVES
            items = torch.cat([items, items[spread]])
        inputs = Inputs.of(Embedded(items), profiles, None, windows, timing, positives)
        with torch.autocast(items.device.type, enabled=False):  # or concat would round its input
            enhanced, guide_loss = self.stream(inputs)

        def shifted(rows: Tensor, index: Tensor, change: Tensor) -> Tensor:
            return rows.index_add(0, index, (change * length).to(rows.dtype))

        return Enhanced(
            shifted(padded, slot, enhanced.history - inputs.history).view_as(history),
            shifted(targets, candidate, enhanced.target - inputs.target).view_as(target),
            guide_loss + items.new_zeros(()),
        )


class _TypicalLength(nn.Module):
    """The running root mean square of vectors' lengths.

    A batch changes it only for the next, so no row depends on its batch mates. The exception is
    the very first, when the stream still changes nothing.
    """

    MOMENTUM = 0.05

    value: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros(()))

    def forward(self, vectors: Tensor) -> Tensor:
        seen = vectors.detach().to(self.value.dtype).square().sum(1).mean().sqrt()
        length = torch.where(self.value > 0, self.value, seen)
        if self.training or torch.is_grad_enabled():  # fine-tuning is often done in eval mode
            self.value.copy_(length.lerp(seen, self.MOMENTUM * self.training))
        return torch.where(length > 0, length, 1)


def _pack(
    history_time: Tensor, mask: Tensor, target_time: Tensor, targets: torch.Size
) -> tuple[Tensor, Tensor, JaggedHistory, Timing]:
    """The flat places of the real events, user by user and oldest first, and of the candidates."""
    (users, slots), device = mask.shape, mask.device
    then = _microseconds("history_time", history_time.masked_fill(~mask, 0))
    then, order = then.masked_fill(~mask, LATEST * SECOND).sort(stable=True)
    user = torch.arange(users, device=device)
    run, place = mask.gather(1, order).nonzero(as_tuple=True)
    events = mask.sum(1)

    # Every user's first query comes first, because `FixedStep` finds run `r` at window `r`.
    time = _microseconds("target_time", target_time).reshape(users, -1).contiguous()
    length, times = torch.searchsorted(then.contiguous(), time).T.flatten(), time.shape[1]
    candidate = torch.arange(targets.numel(), device=device).view(users, times, -1).transpose(0, 1)
    query = torch.arange(times * users, device=device).repeat_interleave(candidate.shape[2])
    windows = JaggedHistory.of((events.cumsum(0) - events).repeat(times), length, query)
    timing = Timing(then[run, place], run, time.T.flatten(), user.repeat(times), time.T.flatten())
    return run * slots + order[run, place], candidate.flatten(), windows, timing


def _microseconds(name: str, seconds: Tensor) -> Tensor:
    if seconds.is_floating_point() and seconds.dtype != torch.float64:
        raise InputError(
            f"`{name}` is {seconds.dtype}, and float32 holds today's Unix time only to 128 "
            "seconds. Keep times as int64 or float64 from the start."
        )
    if not (seconds.double().abs() < LATEST).all():
        raise InputError(f"`{name}` has a value that is missing or too large. Give Unix seconds.")
    if seconds.is_floating_point():
        return (seconds * SECOND).round().long()
    return seconds.long() * SECOND


def _expect(name: str, tensor: Tensor | None, *allowed: tuple[int, ...] | None) -> None:
    given = None if tensor is None else tuple(tensor.shape)
    if given not in allowed:
        shapes = dict.fromkeys(str(list(shape)) for shape in allowed if shape is not None)
        fix = f"Give the shape {' or '.join(shapes)}" if shapes else "Give the constructor its size"
        raise InputError(f"`{name}` is {'missing' if given is None else list(given)}. {fix}.")
