"""The entry point of each operation: it checks its arguments, then calls a back end.

Nothing is checked while a graph is traced, where comparing a size would fix a free axis.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from deeptimestream.errors import InputError
from deeptimestream.ops.checks import (
    FLOAT,
    TIME,
    expect,
    expect_history,
    expect_offsets,
    expect_rows,
)
from deeptimestream.ops.dispatch import backend_for, is_traced
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.ops.modes import check_mode_count
from deeptimestream.ops.parameters import Gate, Layer
from deeptimestream.ops.reference.perceptron import dice as reference_dice

_trusted = ContextVar("trusted", default=False)


@contextmanager
def trusting(trusted: bool = True) -> Iterator[None]:
    """For the package's own layers, on a batch that it built: a request would feel the checks."""
    token = _trusted.set(trusted)
    try:
        yield
    finally:
        _trusted.reset(token)


def _checks() -> bool:
    return not (is_traced() or _trusted.get())


def embedding_bags(tables: Sequence[Tensor], bags: Sequence[Sequence[Tensor]]) -> Tensor:
    """The weighted sum of each bag's rows, with the tables side by side. Gradients are sparse.

    `bags` has, for each table, offsets [bags + 1], and the rows and weights [tokens] that they cut.
    """
    if _checks():
        if len(tables) != len(bags) or not tables:
            raise InputError(
                f"Give bags for each of the {len(tables)} tables, not for {len(bags)}."
            )
        for table, (offsets, rows, weights) in zip(tables, bags, strict=True):
            expect("table", table, (None, None), tables[0])
            expect("weights", weights, (expect_rows(rows, table),), table, FLOAT)
            expect_offsets(offsets, bags[0][0].numel() - 1, rows)
            if weights.requires_grad:
                raise InputError("A bag's `weights` get no gradient. Detach them.")
    return backend_for(tables[0]).embedding_bags(tables, bags)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`x @ weight.T + bias`, from [rows, inputs] to [rows, outputs]."""
    if _checks():
        outputs, width = expect("weight", weight, (None, None), weight)
        expect("bias", bias, (outputs,), weight)
        expect("x", x, (None, width), weight)
    return backend_for(x).linear(x, weight, bias)


def dice(x: Tensor, gate: Gate, adapting: bool) -> Tensor:
    """Dice over the last axis. If `adapting`, the gradient allows for the mean following `x`."""
    if _checks():
        size = expect("alpha", gate[0], (None,), gate[0])
        expect("x", x, (*x.shape[:-1], *size), gate[0])
        for vector in gate[1:]:
            expect("a mean or a variance", vector, size, gate[0])
    return reference_dice(x, gate, adapting)  # kernels have it only within a perceptron


def perceptron(
    x: Tensor, layers: Sequence[Layer], gates: Sequence[Gate], adapting: bool
) -> tuple[Tensor, list[Tensor]]:
    """Linear layers with `dice` between them. Returns the output and each Dice's detached input."""
    if _checks():
        if len(layers) != len(gates) + 1:
            raise InputError(f"{len(layers)} layers cannot have {len(gates)} Dice between them.")
        first = layers[0][0]
        _, width = expect("weight", first, (None, None), first)
        expect("x", x, (None, width), first)
        for (weight, bias), gate in zip(layers, [*gates, ()], strict=True):
            width, _ = expect("weight", weight, (None, width), first)
            for vector in (bias, *gate):
                expect("a bias or a Dice", vector, (width,), first)
    return backend_for(x).perceptron(x, layers, gates, adapting)


def pool(events: Tensor, history: JaggedHistory, weights: Tensor | None = None) -> Tensor:
    """The sum of each window, [events, size] to [queries, size], with a weight for each pair."""
    if _checks():
        expect("events", events, (None, None), events)
        expect_history(history, events)
        if weights is not None:
            expect("weights", weights, (history.query_pairs,), events)
    return backend_for(events).pool(events, history, weights)


def attention(
    query: Tensor, keys: Tensor, history: JaggedHistory, first: Layer, second: Layer, third: Tensor
) -> Tensor:
    """A weight for each pair: the softmax, in each window, of a ReLU network on [q, k, q − k, q k].

    `query` is [queries, size] and `keys` is [events, size]. The `third` layer has no bias.
    """
    if _checks():
        _, size = expect("keys", keys, (None, None), keys)
        expect_history(history, keys)
        expect("query", query, (history.start.shape[0], size), keys)
        width = 4 * size
        for weight, bias in (first, second):
            width, _ = expect("weight", weight, (None, width), keys)
            expect("bias", bias, (width,), keys)
        expect("third", third, (1, width), keys)
    backend = backend_for(query)
    # Only the product's share of the first layer has to be worked out for every pair.
    on_query, on_key, on_difference, on_product = first[0].chunk(4, dim=1)
    from_query = backend.linear(query, on_query + on_difference, first[1])
    from_key = backend.linear(keys, on_key - on_difference, keys.new_zeros(first[1].shape))
    return backend.attention(query, from_query, keys, from_key, on_product, *second, third, history)


def gru(inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory) -> Tensor:
    """The state after each pair, [pairs, size], of a GRU that starts from zero in each window.

    `inputs` [events, 3 size] is the events' share of the reset gate, the update gate and the
    proposal. `weight` [3 size, size] and `bias` give the state's share.
    """
    if _checks():
        _check_recurrence(inputs, weight, bias, history)
    return backend_for(inputs).gru(inputs, weight, bias, history)


def augru(
    inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory, attention: Tensor
) -> Tensor:
    """Each window's last state, [queries, size], of a `gru` with its update gate scaled."""
    if _checks():
        _check_recurrence(inputs, weight, bias, history)
        expect("attention", attention, (history.query_pairs,), inputs)
    return backend_for(inputs).augru(inputs, weight, bias, history, attention)


def _check_recurrence(inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory) -> None:
    _, size = expect("weight", weight, (None, None), inputs)
    expect("weight", weight, (3 * size, size), inputs)
    expect("bias", bias, (3 * size,), inputs)
    expect("inputs", inputs, (None, 3 * size), inputs)
    expect_history(history, inputs)


def decayed_history_match(
    events: Tensor,  # [events, size]
    target: Tensor,  # [candidates, size]
    history: JaggedHistory,
    event_time: Tensor,  # [events]
    time: Tensor,  # [queries], which sets the phase
    now: Tensor,  # [queries], to when the state decays
    table: Tensor,  # `Modes.table`
    mixture: Tensor,  # [modes]
) -> tuple[Tensor, Tensor]:
    """Each candidate's product with each mode's state, and each pair's `mixture` of its weights.

    A mode's state is the sum of a window's events, each weighted by decay × wave / √length. The
    results are [candidates, modes] and [pairs]. Neither has a gradient.
    """
    if _checks():
        count, size = expect("events", events, (None, None), events)
        expect_history(history, events)
        expect("target", target, (history.query.shape[0], size), events)
        expect("event_time", event_time, (count,), events, TIME)
        expect("time", time, history.start.shape, events, TIME)
        expect("now", now, history.start.shape, events, TIME)
        _, modes = expect("table", table, (3, None), events)
        expect("mixture", mixture, (modes,), events)
        check_mode_count(modes)
    return backend_for(events).decayed_history_match(
        events.detach(), target.detach(), history, event_time, time, now, table, mixture
    )


def sampled_softmax_loss(vector: Tensor, positive: Tensor, negatives: Tensor) -> Tensor:
    """The summed cross-entropy of picking each row's positive from among the shared negatives."""
    if _checks():
        rows, size = expect("vector", vector, (None, None), vector)
        expect("positive", positive, (rows, size), vector)
        expect("negatives", negatives, (None, size), vector)
    return backend_for(vector).sampled_softmax_loss(vector, positive, negatives)


def adagrad_step(
    weight: Tensor, squares: Tensor, rows: Tensor, values: Tensor, rate: float, decay: float
) -> None:
    """One step of row-wise Adagrad, in place. The gradient `values` may name a row many times.

    `squares` has a sum for each row of `weight`, and `decay` shrinks only the `rows` given.
    """
    if _checks():
        count, size = expect("weight", weight, (None, None), weight)
        expect("squares", squares, (count,), weight, (weight.dtype,))
        expect("values", values, (expect_rows(rows, weight), size), weight, (weight.dtype,))
        if not (weight.is_contiguous() and squares.is_contiguous()):
            raise InputError("`weight` and `squares` are changed in place: make them contiguous.")
    backend_for(weight).adagrad_step(weight.detach(), squares, rows, values.detach(), rate, decay)
