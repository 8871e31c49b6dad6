"""The figures of whole lists: over the catalogue, and within requests."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score
from tiny import chains

import deeptimestream as dts
from deeptimestream.evaluation.choice import deciding_metric, merit
from deeptimestream.evaluation.held_out import HeldOut
from deeptimestream.evaluation.metrics import rank_metrics, request_metrics
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TEST

QUICK = {"base": "dnn", "epochs": 1, "refit": False, "progress": False}


def figures(ranks):
    ranks = np.array(ranks)
    top = ranks <= 10
    return {
        "ndcg_at_10": np.mean(top / np.log2(1 + ranks)),
        "recall_at_10": top.mean(),
        "mrr": np.mean(1 / ranks),
    }


def test_the_test_figures_are_those_of_rank():
    log = dts.simulate(60, 50, events=2_000).log
    model = dts.train(log, **QUICK)
    clicks = model.test_predictions.to_pandas().query("label == 1")
    ranks = [
        1 + [each.item_id for each in model.rank(user, time, top=50)].index(item)
        for user, item, time in zip(clicks.user_id, clicks.item_id, clicks.timestamp, strict=True)
    ]
    test = model.metrics["test"]
    assert {name: test[name] for name in figures(ranks)} == pytest.approx(figures(ranks))
    assert test["ranked_clicks"] == len(clicks)
    assert model.metrics["valid"].keys() >= figures(ranks).keys()


def test_a_large_catalogue_gives_the_exact_top_ten_from_a_part_of_the_scores():
    dataset = Dataset(chains(items=4_000, users=2_000).log, dts.Settings())
    ranking, scored = HeldOut.of_part(dataset, TEST).rankings[0], []
    random, clicks = np.random.default_rng(0), ranking.clicks
    table = random.random((len(dataset.log.user_ids), len(dataset.log.item_ids)), np.float32)
    table[clicks.user, clicks.item] = 1 - 0.5 * random.random(len(clicks.user)) ** 3

    def score(rows):
        scored.append(len(rows.user))
        return table[rows.user, rows.item]

    is_known = dataset.first_seen < clicks.time[:, None]
    above = is_known & (table[clicks.user] > table[clicks.user, clicks.item][:, None])
    found, exact = ranking.metrics(score), figures(1 + above.sum(axis=1))
    assert found["ndcg_at_10"] == pytest.approx(exact["ndcg_at_10"]) and exact["ndcg_at_10"] > 0.05
    assert found["recall_at_10"] == pytest.approx(exact["recall_at_10"])
    assert found["mrr"] == pytest.approx(exact["mrr"], rel=0.03)
    assert sum(scored) < is_known.sum() / 2


def test_a_model_gains_nothing_by_favouring_what_is_not_on_the_shortlist():
    ranking = HeldOut.of_part(Dataset(chains().log, dts.Settings()), TEST).rankings[0]
    scores = iter([np.ones, np.zeros])  # the clicks, and then their rivals
    found = ranking.shortlist_metrics(lambda rows: next(scores)(len(rows.user)))["shortlist_ndcg"]
    clicked = np.arange(len(ranking.clicks.item)) * len(ranking.first_seen) + ranking.clicks.item
    assert 0.5 < found == pytest.approx(np.isin(clicked, ranking.shortlist).mean()) and found < 1


def test_the_ranked_clicks_do_not_depend_on_the_model():
    log = chains().log
    one, other = (
        HeldOut.of_part(Dataset(log, dts.Settings(**settings)), TEST).rankings[0]
        for settings in ({}, {"seed": 5, "base": "dien", "dynamics": "none", "max_history": 2})
    )
    np.testing.assert_array_equal(one.clicks[:3], other.clicks[:3])
    np.testing.assert_array_equal(one.shortlist, other.shortlist)


def test_tied_items_share_their_places():
    found = rank_metrics(np.array([8, 0]), np.array([3, 0]), np.array([1.0, 3.0]))
    assert found == pytest.approx(figures([9, 10, 11, 12, *[1] * 12]))


@pytest.mark.parametrize("seed", range(3))
def test_request_metrics_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(
        random.integers([40, 2, 4], size=(140, 3)), columns=["request", "label", "score"]
    )
    rows = rows.groupby("request").head(5)
    judged = [each for _, each in rows.groupby("request") if each.label.nunique() == 2]

    def mrr(each):
        orders = (
            each.iloc[list(order)].sort_values("score", ascending=False, kind="stable")
            for order in permutations(range(len(each)))
        )
        return np.mean([np.mean(1 / (1 + np.flatnonzero(order.label))) for order in orders])

    aucs = [roc_auc_score(each.label, each.score) for each in judged]
    assert request_metrics(*rows.to_numpy().T) == pytest.approx(
        {
            "request_auc": np.average(aucs, weights=list(map(len, judged))),
            "request_ndcg": np.mean(
                [ndcg_score([each.label], [each.score], k=10) for each in judged]
            ),
            "request_mrr": np.mean(list(map(mrr, judged))),
            "requests": len(judged),
        }
    )


@pytest.mark.parametrize(
    ("settings", "labelled", "name"),
    [
        ({}, False, "ndcg_at_10"),
        ({"protocol": "paper"}, False, "auc"),
        ({"negatives": "concurrent"}, False, "auc"),
        ({}, True, "log_loss"),
        ({"slate": True}, True, "request_auc"),
    ],
)
def test_models_are_chosen_by_the_measure_that_they_are_for(settings, labelled, name):
    assert deciding_metric(dts.Settings(**settings), labelled) == name


def test_an_epoch_that_wins_its_shortlist_and_loses_to_the_rest_is_not_kept():
    sound, overfitted = (
        merit({"shortlist_ndcg": ndcg, "auc": auc, "clicks": 9_000}, "shortlist_ndcg")
        for ndcg, auc in [(0.088, 0.876), (0.089, 0.862)]
    )
    assert sound > overfitted


def test_a_catalogue_that_is_too_large_gives_only_the_shortlists_figure(monkeypatch, tmp_path):
    monkeypatch.setattr("deeptimestream.evaluation.catalogue._ROWS_FOR_ANY_LOG", 0)
    found = dts.compare(
        chains().log, tmp_path, bases="dnn", dynamics="jump", seeds=1, epochs=1, progress=False
    )
    test = found.results[1].test
    assert test["ndcg_at_10"] is None and test["shortlist_ndcg"] > 0.5
    assert found.recommendation.chosen_by == "shortlist_ndcg"
    assert found.ranking_table().header[1:] == ["shortlist NDCG@10", "clicks ranked"]
