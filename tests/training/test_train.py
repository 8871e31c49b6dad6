"""Training finds what is there and nothing else, and its figures can be reproduced."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import torch
from tiny import T0, World, clubs, event, random_model, table, training_step, world

import deeptimestream as dts
from deeptimestream.evaluation.metrics import auc, calibration
from deeptimestream.nn.bases import BASES
from deeptimestream.nn.stream.stream import DYNAMICS
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TEST, TRAIN
from deeptimestream.scoring.scores import score_rows
from deeptimestream.training.start import spec_for
from deeptimestream.units import DAY, SECOND, YEAR

CLICK_PROTOCOLS = [{}, {"negatives": "concurrent"}, {"protocol": "paper"}]


def train(log, **settings):
    return dts.train(
        log, progress=False, **{"epochs": 1, "max_history": 20, "refit": False} | settings
    )


def scores_of(model):
    return model.test_predictions["score"].to_numpy()


@cache
def trained(rich, **settings):
    return train(world(rich).log, **settings)


@cache
def on_impressions(dynamics):
    """Each user has a topic by day and another by night, and items rise and fade."""
    log = dts.simulate(60, 60, events=16_000, days=20, drift=0, impressions=True).log
    return train(log, dynamics=dynamics, epochs=2, batch_size=256)


@pytest.mark.parametrize("protocol", CLICK_PROTOCOLS, ids=str)
def test_a_planted_taste_is_found(protocol):
    assert train(clubs(), epochs=2, **protocol).metrics["test"]["gauc"] > 0.75


@pytest.mark.parametrize("base", BASES)
def test_every_base_finds_it_alone(base):
    assert train(clubs(), base=base, dynamics="none", epochs=4).metrics["test"]["gauc"] > 0.7


@pytest.mark.parametrize("dynamics", ["neural", "simple"])
def test_the_papers_module_does_not_hide_it_from_dien(dynamics):
    assert train(clubs(), base="dien", dynamics=dynamics, epochs=4).metrics["test"]["gauc"] > 0.7


def test_time_pays_on_impressions_with_a_planted_rhythm():
    alone, jump = (on_impressions(dynamics).metrics["test"] for dynamics in ("none", "jump"))
    assert jump["auc"] > max(0.8, alone["auc"] + 0.05)
    assert jump["log_loss"] < alone["log_loss"]


@pytest.mark.parametrize("protocol", [*CLICK_PROTOCOLS, {"split": "last"}, "impressions"], ids=str)
def test_a_log_with_no_signal_scores_at_chance(protocol):
    """Events come in baskets, so that anything read from a row's own moment would show."""
    labelled = protocol == "impressions"
    log = dts.simulate(
        600, 600, events=4000, rhythm=0, drift=0, trends=0, impressions=labelled, seed=1
    ).log
    log = replace(log, time=log.time // (4 * DAY) * (4 * DAY))
    test = train(log, **({} if labelled else protocol)).metrics["test"]
    rarer = test["rows"] * (0.09 if labelled else 0.25)
    assert abs(test["auc"] - 0.5) < 4 / np.sqrt(12 * rarer)  # four standard errors


@pytest.mark.parametrize("silence", [DAY, 30 * DAY, YEAR], ids=["day", "month", "year"])
def test_after_the_feed_stops_scores_stay_calibrated_and_rank_no_worse_than_the_base(silence):
    found = {}
    for dynamics in ("none", "jump"):
        model = on_impressions(dynamics)
        rows, label, *_ = model.dataset.held_out(TEST)
        stopped = np.full(len(label), model.record.held_out_from)
        rows = rows._replace(time=rows.time + silence, as_of=stopped)
        found[dynamics] = score_rows(model.network, model.feature_store, rows)
    assert 0.75 < calibration(label, found["jump"]) < 1.3
    assert auc(label, found["jump"]) > auc(label, found["none"])


@pytest.mark.parametrize("rich", [False, True])
def test_a_seed_reproduces_a_run(rich):
    first, again, other = trained(rich), train(world(rich).log), train(world(rich).log, seed=1)
    assert again.test_predictions.equals(first.test_predictions)
    assert not np.allclose(scores_of(other), scores_of(first))
    assert other.test_predictions.drop("score").equals(first.test_predictions.drop("score"))


@pytest.mark.parametrize("settings", [*CLICK_PROTOCOLS[:2], "impressions"], ids=str)
def test_no_training_step_owes_anything_to_the_validation_and_test_periods(settings):
    rich = settings == "impressions"
    log, settings = world(rich).log, dts.Settings.of(**({} if rich else settings))

    def steps(log):
        dataset = Dataset(log, settings)
        sampler = BatchSampler(
            dataset, settings, spec_for(dataset, settings), dataset.events(TRAIN)
        )
        made = [
            sampler.sample(),
            *(sampler.step(runs, n) for n, runs in enumerate(sampler.epoch(1))),
        ]
        return [
            step._replace(batch=step.batch._replace(history=step.batch.history.layout))
            for step in made
        ]

    later = log.time >= np.sort(log.time)[int(0.8 * len(log))]
    other = replace(
        log,
        item=np.where(later, log.item[::-1], log.item),
        time=np.where(later, log.time + YEAR, log.time),
        label=np.where(later, 1 - log.label, log.label) if rich else None,
    )
    torch.testing.assert_close(steps(other), steps(log), rtol=0, atol=1e-5)


def test_a_step_whose_clicks_have_no_possible_negative_is_passed_over():
    rows = [event("early", "i1", T0 - n * SECOND) for n in range(1, 9)] + world().events[:60]
    model = train(World(rows).log, batch_size=2, train_negatives=1)
    assert 0 < model.metrics["train"]["samples"] <= 2 * (len(model.dataset.events(TRAIN)) - 7)


@pytest.mark.parametrize("dynamics", DYNAMICS)
@pytest.mark.parametrize("base", BASES)
def test_the_safe_start_scores_as_its_base_does(base, dynamics):
    rich = (list(BASES).index(base) + list(DYNAMICS).index(dynamics)) % 2 == 1
    log, fusion = world(rich).log, "concat" if rich else "add"
    alone = random_model(log, base=base, dynamics="none")
    wrapped = dts.train(
        log, init_from=alone, dynamics=dynamics, fusion=fusion, epochs=0, progress=False
    )
    expected = score_rows(alone.network, alone.feature_store, alone.dataset.held_out(TEST).rows)
    assert wrapped.network.stream is not None
    np.testing.assert_allclose(scores_of(wrapped), expected, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [{}, {"split": "last"}, {"negatives": "concurrent"}, {"feedback_delay": "1d"}],
    ids=str,
)
def test_predict_reproduces_the_test_predictions(settings):
    model = trained(False, **settings)
    fresh = dts.Model(model.network, model.vocabularies, model.log, model.record)
    rows = model.test_predictions.select(["user_id", "item_id", "timestamp"])
    np.testing.assert_allclose(fresh.predict(rows), scores_of(model), atol=1e-5)


def test_so_it_does_for_impressions_with_context():
    model = trained(True)
    rows = model.test_predictions.set_column(
        2, "timestamp", model.test_predictions["timestamp"].cast(pa.int64())
    )
    rows = [world(True).row(*list(row.values())[:3]) for row in rows.to_pylist()]
    np.testing.assert_allclose(model.predict(table(rows)), scores_of(model), atol=1e-5)


@pytest.mark.parametrize("settings", [*CLICK_PROTOCOLS, {"split": "last"}, "impressions"], ids=str)
def test_evaluate_reproduces_the_test_metrics(settings):
    rich = settings == "impressions"
    model = trained(rich, **({} if rich else settings))
    assert model.evaluate(table(world(rich).events)) == pytest.approx(model.metrics["test"])


def test_refit_keeps_the_honest_metrics_and_learns_the_newest_items():
    made, held_back = world(), trained(False)
    model = train(made.log, refit=True)
    assert model.metrics["test"] == held_back.metrics["test"]
    assert held_back.record.learned_until < model.record.learned_until == made.log.time.max()
    before, after = (m.vocabularies["item_id"].fields[0].values for m in (held_back, model))
    assert "i29" in set(after.to_pylist()) - set(before.to_pylist())
    with pytest.raises(dts.InputError, match="honestly"):
        model.evaluate(table(made.events))
    with pytest.raises(dts.InputError, match="flatter"):
        train(made.log, init_from=model)


@pytest.mark.parametrize("seed", range(60))
def test_an_odd_little_log_trains_or_is_refused_in_words(seed):
    rng = random.Random(seed)
    users, items, moments = rng.choice([1, 3, 12]), rng.choice([2, 3, 12]), rng.choice([2, 12, 999])
    labelled, rate = rng.random() < 0.4, rng.choice([0.05, 0.5])
    rows = [
        event(f"u{rng.randrange(users)}", f"i{rng.randrange(items)}", T0 + rng.randrange(moments))
        | ({"label": int(rng.random() < rate)} if labelled else {})
        for _ in range(rng.choice([3, 15, 40, 40]))
    ]
    settings = {
        "base": rng.choice(list(BASES)),
        "dynamics": rng.choice([*DYNAMICS, "jump"]),
        "max_history": rng.choice([1, 100]),
        "batch_size": rng.choice([2, None]),
        "embedding_size": rng.choice([1, 18]),
        "refit": rng.random() < 0.5,
    } | ({} if labelled else rng.choice([*CLICK_PROTOCOLS, {"split": "last"}]))
    try:
        model = train(World(rows).log, **settings)
    except dts.InputError as error:
        assert "finite" not in str(error)
    else:
        assert np.isfinite(scores_of(model)).all()
        assert 0 <= model.rank("u0")[0].score <= 1


@pytest.mark.parametrize("base", ["dien", "transformer"])
def test_a_streams_shift_does_not_give_away_the_positives_of_a_bases_own_loss(base):
    """Were they shifted, and the negatives not, a shift alone would drive that loss to zero."""
    model = random_model(world().log, base=base, dynamics="none")
    network, step, seen = model.network.train(), training_step(model), []
    network.base.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    loss = network(step.batch).loss
    shifted = network.base(seen[0]._replace(target=seen[0].target + 5)).loss
    assert shifted == loss
    auxiliary = seen[0].auxiliary._replace(next_events=seen[0].history[1:] + 5)
    assert (network.base(seen[0]._replace(auxiliary=auxiliary)).loss != loss) == (base == "dien")


def test_the_papers_guide_loss_leaves_the_embeddings_alone():
    model = random_model(world().log, base="dnn", dynamics="neural")
    model.network.train()(training_step(model).batch).loss.backward()
    assert model.network.stream.dynamics.guide[0].weight.grad.any()
    gradient = model.network.embeddings.tables["item_id"].weight.grad
    assert gradient is None or not gradient.to_dense().any()


def test_a_refit_and_an_update_fit_click_rates_to_the_rows_that_they_learn():
    events = dts.simulate(200, 100, events=30_000, impressions=True, trends=0, drift=0).table()

    def predicted_over_actual(model, rows):
        return model.predict(rows).sum() / rows["label"].to_numpy().sum()

    model = train(events[:20_000], base="dnn", refit=True)
    assert predicted_over_actual(model, events[16_000:20_000]) == pytest.approx(1, abs=0.07)
    model.network.calibration.shift += 1
    updated = dts.update(model, events[20_000:], progress=False)
    assert predicted_over_actual(model, events[16_000:20_000]) > 1.5
    assert predicted_over_actual(updated, events[20_000:]) == pytest.approx(1, abs=0.2)
