"""A device's sampler draws what the host's would, in batches that all have the same shapes."""

from collections import Counter

import numpy as np
import pytest
import torch
from device.stand_in import DEVICE, LOGS, model_of, sampler_of
from tiny import outputs_and_gradients
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from deeptimestream.features.device.store import DeviceQueries, DeviceStore
from deeptimestream.nn.bases import BASES
from deeptimestream.sampling.device import sampler as module
from deeptimestream.sampling.device.batches import Capacity
from deeptimestream.sampling.device.negatives import DeviceHardNegatives, DeviceNegatives
from deeptimestream.sampling.device.noise import Noise
from deeptimestream.sampling.device.sampler import DeviceSampler


def on_device(host, processes=1):
    return DeviceSampler(host, DeviceStore(host.feature_store, DEVICE), processes)


def epoch_of(sampler, host, epoch=1, processes=1):
    sampler.begin_epoch(host.epoch(epoch, processes))
    for number in range(host.rounds(processes) * processes):
        sampler.choose(number, 1000 * epoch + number)
        yield sampler.step()[0]


def moved(*arrays):
    return [torch.tensor(each, dtype=torch.int64, device=DEVICE) for each in arrays]


@pytest.mark.parametrize("processes", [1, 3])
def test_an_epoch_has_every_event_and_few_twice(processes, monkeypatch):
    monkeypatch.setattr("deeptimestream.sampling.sampler.STALE", 0)
    host = sampler_of(model_of("clicks"))
    steps = list(epoch_of(on_device(host, processes), host, processes=processes))
    times = Counter(torch.cat([step.batch.timing.time for step in steps]).tolist())
    expected = Counter(host.dataset.time[host.events].tolist())
    assert times >= expected
    assert times.total() - expected.total() < len(steps)


@pytest.mark.parametrize("name", LOGS)
def test_steps_have_one_shape_and_the_hosts_averages(name):
    def totals(steps):
        """Of the weights by label, and the weighted means of the offsets and the counts."""
        found = 0
        for batch, label, weight, offset, _ in steps:
            own = weight / (weight > 0).any(1).sum().clamp(min=1)
            own = own * (len(weight) > 0) / own.sum()
            counts = batch.timing.candidate_counts
            counts = torch.zeros_like(own) if counts is None else counts
            shift = 0 * own if offset is None else offset * own
            parts = (own * label).sum(0), shift.sum(0), (own.sum(1, keepdim=True) * counts).sum(0)
            found = found + torch.cat(parts).cpu() / len(steps)
        return found

    host = sampler_of(model_of(name))
    sampler, epochs = on_device(host), range(1, 1 + 160 // host.steps)
    steps = [step for epoch in epochs for step in epoch_of(sampler, host, epoch)]
    shapes = {str([getattr(x, "shape", None) for x in tree_leaves(step)]) for step in steps}
    assert len(shapes) == 1
    theirs = [host.step(runs, epoch) for epoch in epochs for runs in host.epoch(epoch)]
    assert_close(totals(steps), totals(theirs), rtol=0.08, atol=0.025)


def test_a_step_depends_on_its_number_alone():
    host = sampler_of(model_of("clicks"))
    first, second = on_device(host), on_device(host)
    list(epoch_of(first, host, 1))
    ours, theirs, other = (
        [step.offset for step in epoch_of(each, host, epoch)]
        for each, epoch in [(first, 2), (second, 2), (second, 3)]
    )
    assert_close(ours, theirs)
    assert not torch.equal(ours[0], other[0])


@pytest.mark.parametrize("name", ["clicks", "paper", "concurrent", "shop"])
def test_negatives_are_those_that_the_host_may_draw(name):
    host = sampler_of(model_of(name))
    dataset, events = host.dataset, host.events[::5]
    negatives = DeviceNegatives(
        dataset.negatives, host.part, DeviceStore(host.feature_store, DEVICE)
    )
    user = dataset.visitors(dataset.user[events], events).clip(-1)
    columns = moved(user, dataset.item[events], dataset.time[events])
    ours = negatives.draw(*columns, 600, Noise(DEVICE)).tolist()
    theirs = dataset.negatives.draw(events, 600, 0, host.part).tolist()
    known = [
        (set(a) - {-1}, set(b) - {-1}) for a, b, u in zip(ours, theirs, user, strict=True) if u >= 0
    ]
    assert any(found for found, _ in known)
    assert all(found == expected for found, expected in known)


def test_hard_negatives_are_drawn_as_often_as_their_offsets_say():
    host, draws = sampler_of(model_of("clicks")), 40_000
    store, rows = (
        DeviceStore(host.feature_store, DEVICE),
        host.dataset.samples(host.events[9::30], 0, 0).rows,
    )
    proposal, items = host.hard.for_rows(rows, rows.time), len(host.dataset.first_seen)
    queries, query = (
        DeviceQueries(*moved(rows.user, rows.time, rows.time), 0, 0),
        np.arange(len(rows.user)),
    )
    history = store.histories(queries)
    near, uniform = (
        store.neighbourhoods(queries, history),
        moved(np.full((len(query), draws), items))[0],
    )
    drawn, offsets = DeviceHardNegatives(host.hard, store).draw(
        queries, queries.time, near, uniform, Noise(DEVICE)
    )
    row = query.repeat(draws)
    theirs = proposal.draw(row, np.full(len(row), items), np.random.default_rng(0)).reshape(
        -1, draws
    )
    for ours, expected in zip(drawn.cpu().numpy(), theirs, strict=True):
        shares = [np.bincount(each + 1, minlength=items + 2) / draws for each in (ours, expected)]
        np.testing.assert_allclose(*shares, atol=0.012)

    row, item = query.repeat(items), np.tile(np.arange(items), len(query))
    sums = store.counts(queries, history, near, *moved(row, item), None).pair_sums
    found = offsets(moved(item)[0].view(-1, items), sums)
    np.testing.assert_allclose(
        found.cpu().view(-1, 1), proposal.offsets(row, item, sums.cpu().numpy()), atol=1e-5
    )


@pytest.mark.parametrize("dynamics", ["jump", "neural"])
@pytest.mark.parametrize("base", BASES)
def test_more_room_changes_no_loss_and_no_gradient(base, dynamics):
    host = sampler_of(model := model_of("clicks", base=base, dynamics=dynamics), id_dropout=0)
    found = []
    for more in 0, 37:
        sampler = on_device(host)
        events, pairs, candidate_pairs = sampler._capacity
        sampler._capacity = Capacity(events + more, pairs + more, candidate_pairs + 9 * more)
        sampler._without_ids = lambda features: features  # its noise has the shape of the events
        sampler.step()
        network = model_of.__wrapped__("clicks", base=base, dynamics=dynamics).network.to(DEVICE)
        found.append(outputs_and_gradients(network, next(epoch_of(sampler, host))))
    assert model.network.device.type == "cpu"
    assert_close(*found, rtol=1e-3, atol=1e-4)


def test_a_query_whose_history_has_no_room_has_no_weight(monkeypatch):
    monkeypatch.setattr(module, "_MARGIN", 0.5)
    monkeypatch.setattr(module, "_SPARE_HISTORIES", 0)
    host = sampler_of(model_of("crosses"))
    cramped = next(epoch_of(on_device(host), host))
    lost = cramped.weight[:, 0] == 0
    assert 0.2 < lost.float().mean() < 0.8
    assert not cramped.batch.history.length[lost].any()
    assert not cramped.batch.kept.clicks[lost].any()
    assert cramped.batch.history.length.sum() < cramped.batch.history.query_pairs
