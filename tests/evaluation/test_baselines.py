from dataclasses import replace

import numpy as np
import pytest
from tiny import chains

import deeptimestream as dts
from deeptimestream.evaluation.baselines import baselines, overall_popularity
from deeptimestream.evaluation.held_out import HeldOut
from deeptimestream.evaluation.metrics import gauc
from deeptimestream.evaluation.staleness import frozen_at
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TEST, VALID
from deeptimestream.units import DAY


def simulated(**options):
    return dts.simulate(users=100, items=80, events=4_000, **options).log


def rankers_of(dataset):
    return baselines(HeldOut.of_part(dataset, VALID))


@pytest.fixture(scope="module", params=[False, True], ids=["clicks", "impressions"])
def fitted(request):
    dataset = Dataset(simulated(impressions=request.param), dts.Settings())
    return dataset, rankers_of(dataset)


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("frozen", [False, True])
def test_overall_popularity_counts_the_clicks_known_strictly_before(delay, frozen):
    log = simulated(impressions=True)
    log = replace(log, time=log.time // DAY * DAY)  # many ties
    dataset = Dataset(log, dts.Settings(feedback_delay=f"{delay}d"))
    rows = dataset.held_out(TEST).rows
    known = rows.time - delay * DAY
    if frozen:
        rows, known = frozen_at(rows, rows.time.min()), np.minimum(known, rows.time.min())
    counted = (log.item == rows.item[:, None]) & (log.time < known[:, None]) & (log.label == 1)
    np.testing.assert_array_equal(overall_popularity(dataset).score(rows), counted.sum(axis=1))


def test_popularity_ignores_the_user(fitted):
    dataset, rankers = fitted
    rows = dataset.held_out(TEST).rows
    for ranker in rankers[:3]:
        swapped = rows._replace(user=rows.user[::-1])
        np.testing.assert_array_equal(ranker.score(rows), ranker.score(swapped))


def test_the_test_period_reaches_neither_the_fit_nor_a_frozen_score(fitted):
    dataset, rankers = fitted
    log, since = dataset.log, dataset.time[dataset.part == TEST].min()
    other = replace(log, item=np.where(log.time >= since, log.item[0], log.item))
    rows = frozen_at(dataset.held_out(TEST).rows, since)
    for ranker, twin in zip(rankers, rankers_of(Dataset(other, dataset.settings)), strict=True):
        assert twin.name == ranker.name
        np.testing.assert_allclose(twin.score(rows), ranker.score(rows), rtol=1e-4, atol=1e-6)


def test_recent_counts_find_a_planted_trend():
    dataset = Dataset(simulated(trends=2), dts.Settings())
    rows, label, *_ = dataset.held_out(TEST)
    overall, recent, learned, *_ = (
        gauc(rows.user, label, r.score(rows)) for r in rankers_of(dataset)
    )
    assert min(recent, learned) > max(overall + 0.15, 0.75)


def test_a_steady_catalogue_gets_a_long_time_scale():
    dataset = Dataset(simulated(trends=0, item_skew=0.7), dts.Settings())
    assert rankers_of(dataset)[1].name.endswith("days)")


@pytest.mark.parametrize(("again", "best"), [(0, "co-visitation"), (0.9, "own items")])
def test_the_baseline_that_suits_a_planted_habit_wins(again, best):
    dataset = Dataset(chains(again).log, dts.Settings())
    ranking = HeldOut.of_part(dataset, TEST).rankings[0]
    found = {each.name: ranking.metrics(each.score)["ndcg_at_10"] for each in rankers_of(dataset)}
    assert max(found, key=found.get).startswith(best)
    assert max(found.values()) > 0.7
