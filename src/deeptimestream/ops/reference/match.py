"""Each candidate's product with its decayed history."""

from torch import Tensor

from deeptimestream.ops.history import JaggedHistory
from deeptimestream.ops.reference.modes import decay, wave


def decayed_history_match(
    events: Tensor,
    target: Tensor,
    history: JaggedHistory,
    event_time: Tensor,
    time: Tensor,
    now: Tensor,
    table: Tensor,
    mixture: Tensor,
) -> tuple[Tensor, Tensor]:
    window, event = history.pairs
    then = event_time[event]
    response = decay(table, now[window] - then) * wave(table, time[window] - then)
    response = response * history.length[window].to(events.dtype).clamp(min=1).rsqrt()[:, None]
    state = history.sum(response[:, :, None] * events[event][:, None])  # [queries, modes, size]
    return (state[history.query] * target[:, None]).sum(2), (response * mixture).sum(1)
