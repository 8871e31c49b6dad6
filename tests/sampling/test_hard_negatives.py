import numpy as np
import pytest
from tiny import world

import deeptimestream as dts
from deeptimestream.sampling.batches import read_features
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.hard_negatives import NOTHING, HardNegatives
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.training.start import spec_for

DRAWS = 40_000


@pytest.mark.parametrize("dynamics", ["jump", "none"])
@pytest.mark.parametrize("place", [5, 70, 200])
def test_the_offset_is_the_log_of_how_often_an_item_is_drawn(dynamics, place):
    settings, random = (
        dts.Settings(dynamics=dynamics, feedback_delay="1h"),
        np.random.default_rng(0),
    )
    dataset = Dataset(world().log, settings)
    store, events = dataset.feature_store(spec_for(dataset, settings)), dataset.events(TRAIN)
    click = dataset.samples(events[[place]], TRAIN).rows.take(np.array([0]))
    catalogue = np.flatnonzero(dataset.first_seen < click.time[0])
    proposal = HardNegatives(dataset, store, events, draws=4).for_rows(click, click.time)

    drawn = proposal.draw(np.zeros(DRAWS, int), random.choice(catalogue, DRAWS), random)
    assert set(drawn) <= {*catalogue, NOTHING}
    same = np.zeros(len(catalogue), int)
    counts = read_features(store, click.take(same)._replace(item=catalogue)).counts
    expected = np.exp(-proposal.offsets(same, catalogue, counts and counts.pair_sums)[:, 0])
    expected *= DRAWS / 4 / len(catalogue)
    assert expected.max() > 2 * expected.min()
    errors = ((drawn == catalogue[:, None]).sum(axis=1) - expected) / np.sqrt(expected)
    assert np.abs(errors).max() < 4


def test_scores_mean_the_same_with_any_number_of_negatives():
    log = dts.simulate(200, 100, events=8_000, item_skew=1.0).log
    options = {"base": "dnn", "epochs": 3, "refit": False, "progress": False}
    one, many = (dts.train(log, train_negatives=n, **options).metrics["test"] for n in (1, 8))
    assert many["calibration"] == pytest.approx(1, abs=0.1)
    assert many["log_loss"] < one["log_loss"] + 0.02
