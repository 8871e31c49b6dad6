"""A device reads from its copy of a log what the host reads, which `oracle` vouches for."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from device.stand_in import DEVICE, LOGS, model_of, sampler_of
from tiny import random_model, world
from torch.testing import assert_close

from deeptimestream.errors import SlowPathWarning
from deeptimestream.features.device.columns import NotResidentError
from deeptimestream.features.device.store import DeviceStore
from deeptimestream.features.pairs import PairSpec
from deeptimestream.nn.bases import BASES
from deeptimestream.ops import lookups
from deeptimestream.ops.dispatch import gpu_kernels
from deeptimestream.sampling import batches
from deeptimestream.sampling.device.batches import assemble
from deeptimestream.units import DAY


def rows_of(sampler, step=1):
    """Its samples, with some from unknown users, and some after the feed has stopped."""
    rows = sampler.dataset.samples(sampler.events[::step], sampler.part, 2).rows
    lag, later = np.array([[0, 0, 3, 0, 30], [0, 0, 0, 9, 0]])[:, rows.user % 5] * DAY
    user = np.where(rows.user % 7 == 6, -1, rows.user)
    return rows._replace(user=user, time=rows.time + later, as_of=rows.time - lag)


@torch.no_grad()
def assert_agree(model, store, rows, found):
    expected, network = batches.assemble(store, rows), copy.deepcopy(model.network)
    for name in "now", "query_counts", "candidate_counts":
        ours, theirs = getattr(found.timing, name), getattr(expected.timing, name)
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_device=False, msg=name)
    logits = network(expected).logits
    assert_close(network.to(DEVICE)(found).logits.cpu(), logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", LOGS)
def test_counts_and_scores_are_the_hosts(name):
    sampler = sampler_of(model := model_of(name))
    store, rows = sampler.feature_store, rows_of(sampler)
    assert_agree(model, store, rows, assemble(DeviceStore(store, DEVICE), rows))


@pytest.mark.parametrize("dynamics", ["jump", "neural"])
@pytest.mark.parametrize("base", BASES)
def test_spare_events_and_pairs_change_no_score_of_any_base(base, dynamics):
    sampler = sampler_of(model := random_model(world(True).log, base=base, dynamics=dynamics))
    store = sampler.feature_store
    resident, rows = DeviceStore(store, DEVICE), rows_of(sampler)
    for own in rows, rows.take(np.flatnonzero(rows.user < 0)[:2]):  # those have no events at all
        assert_agree(model, store, own, assemble(resident, own))


@pytest.mark.parametrize("name", ["clicks", "paper", "late_clicks"])
def test_the_kernels_read_the_same(name):
    pytest.importorskip("triton")
    sampler = sampler_of(model := model_of(name))
    store, rows = sampler.feature_store, rows_of(sampler, 40)
    with gpu_kernels():
        found = assemble(DeviceStore(store, DEVICE), rows)
    assert_agree(model, store, rows, found)


def test_the_kernel_for_pairs_goes_through_more_visits_than_a_tile_holds():
    pytest.importorskip("triton")
    sampler = sampler_of(random_model(world(size=1500).log))
    spec = sampler.spec.changed(pairs=PairSpec(sources=2, visits=70, reach=2))
    store, rows = replace(sampler.feature_store, spec=spec), rows_of(sampler, 150)
    with gpu_kernels():
        found = assemble(DeviceStore(store, DEVICE), rows).timing.candidate_counts
    expected = batches.assemble(store, rows).timing.candidate_counts
    assert expected[:, -spec.pair_width :].any()
    assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_the_kernel_for_searches_is_numpys():
    pytest.importorskip("triton")
    random = np.random.default_rng(0)
    values, wanted = np.sort(random.integers(300, size=1000)), random.integers(-5, 305, size=400)
    low, high = np.sort(random.integers(1001, size=(2, 400)), axis=0)
    with gpu_kernels():
        found = lookups.bisect(
            *(torch.tensor(x, device=DEVICE) for x in (values, wanted, low, high))
        )
    assert found.tolist() == np.searchsorted(values, wanted).clip(low, high).tolist()


def test_a_log_past_the_gpus_memory_stays_on_the_host(monkeypatch):
    monkeypatch.setattr("deeptimestream.features.device.store.free_memory", lambda device: 10_000)
    with pytest.raises(NotResidentError), pytest.warns(SlowPathWarning, match="GPU's memory"):
        DeviceStore(sampler_of(model_of("clicks")).feature_store, DEVICE)
