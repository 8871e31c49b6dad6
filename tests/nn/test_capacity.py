"""A batch filled up to fixed capacities gives what the batch itself gives."""

import pytest
import torch
from tiny import LIMIT, random_model, training_step, world
from torch.nn.functional import pad
from torch.testing import assert_close

from deeptimestream.errors import InputError
from deeptimestream.features.entities import ITEM_TABLES
from deeptimestream.nn.bases import BASES
from deeptimestream.nn.batch import Batch, Timing, TokenBags
from deeptimestream.ops.dispatch import reference_forms
from deeptimestream.ops.history import FixedCapacity

SPARE = 7  # events, queries, runs, candidates and tokens


def more(tensor, value=0):
    return (
        None
        if tensor is None
        else pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, SPARE), value=value)
    )


def filled(batch, spec):
    """Each filler is a run, with one event, one query and one candidate. Their bags are empty."""
    history, timing, new = batch.history, batch.timing, torch.arange(SPARE)
    events, runs = len(timing.event_time), int(timing.run.max()) + 1
    bags = {}
    for name, (offsets, rows, weights) in batch.bags.items():
        sizes, vectors = offsets.diff(), spec.vectors_in(name)
        empty, split = sizes.new_zeros(SPARE * vectors), events * vectors
        parts = [sizes[:split], empty, sizes[split:]] if name in ITEM_TABLES else [sizes]
        offsets = pad(torch.cat([*parts, empty]).cumsum(0), (1, 0))
        offsets[-1] += SPARE
        bags[name] = TokenBags(offsets, more(rows), more(weights))
    return Batch(
        bags,
        FixedCapacity(
            torch.cat([history.start, events + new]),
            more(history.length, 1),
            torch.cat([history.query, len(history.start) + new]),
            LIMIT + 2,
            history.query_pairs + 5 * SPARE,
            history.candidate_pairs + 9 * SPARE,
        ),
        Timing(
            more(timing.event_time),
            torch.cat([timing.event_run, runs + new]),
            more(timing.time),
            torch.cat([timing.run, runs + new]),
            *map(more, timing[4:]),
        ),
    )


def plain_batch(model):
    """Of a training step, without the auxiliary losses' negatives."""
    batch, spec = training_step(model).batch, model.network.spec
    items, bags = len(batch.timing.event_time) + len(batch.history.query), dict(batch.bags)
    for name in ITEM_TABLES:
        offsets = bags[name].offsets[: items * spec.vectors_in(name) + 1]
        bags[name] = TokenBags(offsets, *(part[: offsets[-1]] for part in bags[name][1:]))
    return Batch(bags, batch.history, batch.timing)


def logits_and_gradients(network, batch, count):
    network.zero_grad()
    logits = network(batch).logits[:count]
    logits.square().mean().backward()
    weights = network.named_parameters()
    return {name: w.grad.to_dense() for name, w in weights if w.grad is not None} | {"": logits}


@pytest.mark.parametrize("base", BASES)
def test_fillers_change_no_score_and_no_gradient(base):
    model = random_model(world(rich=True).log, base=base)
    network, batch = model.network, plain_batch(model)
    count, full = len(batch.history.query), filled(batch, model.network.spec)
    with reference_forms():
        found, expected = (logits_and_gradients(network, b, count) for b in (full, batch))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    with pytest.raises(InputError, match="sizes do not match"):
        network(full)
