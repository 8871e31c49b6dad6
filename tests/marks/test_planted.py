"""What the simulator plants, the model finds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import deeptimestream as dts

QUICK = {"base": "dnn", "epochs": 6, "refit": False, "progress": False}
ONLY_POPULARITY = {"rhythm": 0, "drift": 0, "trends": 0, "item_skew": 0.7, "impressions": True}


def read(shop, table=None, **options):
    table = shop.table() if table is None else table
    return dts.read_events(table, items=shop.items(), **(options or shop.options))


def test_the_shop_clicks_as_its_probabilities_say():
    base = dts.simulate(events=40_000, impressions=True)
    shop = dts.Shop(base, position_bias=1, price_effect=2, keep_negatives=0.5)
    rows = shop.table().to_pandas()
    user = pc.index_in(pa.array(rows.user_id), base.people.ids).to_numpy()
    item = pc.index_in(pa.array(rows.item_id), base.catalogue.ids).to_numpy()
    time = rows.timestamp.astype("int64").to_numpy()
    np.testing.assert_array_equal(rows.price, shop.price(item, time))
    expected = rows.weight * shop.probability(user, item, time) / rows.position
    assert rows.weight.sum() == pytest.approx(40_000, rel=0.02)
    for some in rows.position < 3, rows.position > 5, rows.price < 10, rows.price > 10:
        assert rows.label[some].sum() == pytest.approx(expected[some].sum(), rel=0.1)


@pytest.mark.parametrize("impressions", [False, True])
def test_each_step_of_the_funnel_follows_the_one_before(impressions):
    shop = dts.Shop(dts.simulate(events=5_000, impressions=impressions), funnel=True, anonymous=0.2)
    rows = shop.table().to_pandas()
    steps = ["impression", "click", "cart", "buy"] if impressions else ["view", "cart", "buy"]
    assert list(rows.event.value_counts().index) == steps
    assert rows.user_id.isna().mean() == pytest.approx(0.2, abs=0.03)
    first = rows.pivot_table("timestamp", ["user_id", "item_id"], "event", "min")
    assert (first.cart[first.buy.notna()] < first.buy.dropna()).all()
    assert shop.log.schema.objectives == (("click", "buy") if impressions else ("buy", "cart"))


@pytest.mark.parametrize(
    "options", [{"keep_negatives": 0}, {"vector_size": -1}, {"price_effect": 1}]
)
def test_a_shop_that_cannot_be_is_refused(options):
    with pytest.raises(dts.InputError):
        dts.Shop(dts.simulate(), **options)


def test_a_down_sampled_log_gives_true_click_rates_on_all_the_traffic():
    base = dts.simulate(300, 100, events=120_000, **ONLY_POPULARITY)
    sampled, newer = dts.Shop(base, keep_negatives=0.1), dts.Shop(base).table()[-20_000:]
    older = sampled.table().filter(pc.field("timestamp") < newer["timestamp"][0])
    ratios = [
        dts.train(read(sampled, older, **options), **QUICK).predict(newer, newer).sum()
        / pc.sum(newer["label"]).as_py()
        for options in (sampled.options, {"timezone": "UTC"})
    ]
    assert ratios[0] == pytest.approx(1, abs=0.07)
    assert ratios[1] > 3


def test_scores_recover_the_order_that_position_hides():
    base = dts.simulate(200, 40, events=60_000, **ONLY_POPULARITY)
    shop, agreement = dts.Shop(base, position_bias=1), []
    for options in shop.options, {"timezone": "UTC"}:
        model = dts.train(read(shop, **options), **QUICK)
        scores = [[score for _, score in sorted(model.rank(f"u{n}", top=40))] for n in range(20)]
        truth = base.probability(0, np.arange(40), model.newest_event)
        agreement.append(spearmanr(np.mean(scores, axis=0), truth).statistic)
    assert agreement[0] > max(0.75, agreement[1] + 0.2)


def test_vectors_rank_items_that_have_no_event():
    base = dts.simulate(200, 200, 8, events=10_000, trends=0)
    shop, new = dts.Shop(base, vector_size=48), np.arange(0, 200, 5)
    is_new = pc.is_in(shop.table()["item_id"], base.catalogue.ids.take(new))
    model = dts.train(read(shop, shop.table().filter(pc.invert(is_new))), **QUICK)
    user, item, time = np.repeat(np.arange(200), len(new)), np.tile(new, 200), model.newest_event
    rows = {"user_id": base.people.ids.take(user), "item_id": base.catalogue.ids.take(item)}
    scores = model.predict(rows | {"timestamp": np.full(len(user), time)})
    truth = base.probability(user, item, time)
    assert roc_auc_score(truth > truth.max() / 2, scores) > 0.85


def test_outcomes_and_prices_each_tell_of_later_clicks():
    base = dts.simulate(600, 60, events=20_000, trends=0, impressions=True)
    shop = dts.Shop(base, outcomes=True, price_effect=2)
    model, without = (dts.train(log, **QUICK) for log in (read(shop), read(shop, outcome=[])))
    assert model.metrics["test"]["log_loss"] < without.metrics["test"]["log_loss"] - 0.005
    rows = shop.table()[-500:].to_pandas()
    cheap, dear = (model.predict(rows.assign(price=price)).mean() for price in (5, 20))
    assert cheap > 2 * dear


def test_purchases_are_ranked_by_what_the_user_did_before():
    shop = dts.Shop(dts.simulate(200, 100, events=10_000), funnel=True)
    # Every simulated purchase is of the last item, which pairs would tell without any type.
    model = dts.train(shop.log, item_pairs=False, **QUICK)
    now, items = model.newest_event, ["i1", "i2", "i3"]
    rows = {"user_id": ["u1"] * 3, "item_id": items, "timestamp": [now + 300_000_000] * 3}
    events = {
        "user_id": ["u1"] * 3,
        "item_id": ["i1", "i1", "i2"],
        "event": ["view", "cart", "view"],
    }
    events["timestamp"] = [now + seconds * 1_000_000 for seconds in (10, 100, 100)]
    carted, viewed, neither = model.predict(rows, events, target="buy")
    assert carted > viewed and carted > 0.9 > neither


def test_a_good_slot_does_not_take_the_credit_for_its_items():
    random, appeal, requests = np.random.default_rng(0), np.linspace(0.15, 0.45, 10), 3_000
    item = np.tile(np.arange(10), (requests, 1))  # the worst on top
    item = np.where(random.random((requests, 1)) < 0.2, random.permuted(item, axis=1), item).ravel()
    position = np.tile(np.arange(1, 11), requests)
    rows = {
        "user_id": random.integers(200, size=requests).repeat(10),
        "item_id": item,
        "timestamp": 1_790_000_000 + 600 * np.arange(requests).repeat(10),
        "position": position,
        "label": random.random(len(item)) < appeal[item] / position,
    }
    model = dts.train(dts.read_events(rows, position_col="position"), progress=False, base="dnn")
    scores = np.mean([[s for _, s in sorted(model.rank(user))] for user in range(20)], axis=0)
    assert spearmanr(scores, appeal).statistic > 0.8
    first, last = model.network.position_bias(torch.tensor([0, 9])).exp().flatten().tolist()
    assert last / first == pytest.approx(0.1, abs=0.025)
