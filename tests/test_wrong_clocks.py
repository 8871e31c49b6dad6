"""One wrong clock harms only its own row."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

import deeptimestream as dts
from deeptimestream.log.period import Period
from deeptimestream.reading import describe
from deeptimestream.units import DAY, HOUR, SECOND, YEAR

QUICK = {"base": "dnn", "epochs": 1, "progress": False}
T0 = 1_790_000_000 * SECOND


def feeds(random):
    """Times of honest logs."""
    steady = random.integers(30 * DAY, size=5_000)
    yield steady
    yield steady // DAY * DAY
    yield steady[(steady % DAY < 8 * HOUR) & (steady // DAY % 7 < 5)]  # office hours
    yield (random.random(5_000) ** 0.3 * 10 * YEAR).astype(np.int64)  # years of growth
    yield np.append(steady, 40 * DAY + random.integers(DAY // 4, size=45))  # back after an outage
    yield random.integers(2 * DAY, size=200_000)


@pytest.mark.parametrize("seed", range(5))
def test_the_period_is_that_of_the_log_without_its_strays(seed):
    random = np.random.default_rng(seed)
    for times in feeds(random):
        times = times + T0
        assert Period.of(times)[1:] == (times.min(), times.max())
        ahead = times.max() + random.integers(30 * DAY, 10 * YEAR, size=random.integers(1, 4))
        strays = [*ahead, 0, -60 * YEAR]
        assert Period.of(random.permutation(np.append(times, strays)))[1:] == Period.of(times)[1:]


def test_a_thin_trail_of_late_rows_does_not_carry_the_end_with_it():
    random = np.random.default_rng(0)
    times = T0 + random.integers(16 * DAY, size=300_000)
    trail = times.max() + random.integers(HOUR, 28 * DAY, size=400)
    assert 0 <= Period.of(np.append(times, trail)).end - times.max() < 6 * HOUR


@pytest.fixture(scope="module", params=[False, True], ids=["clicks", "impressions"])
def days(request):
    rows = dts.simulate(users=80, items=100, events=6_000, impressions=request.param).table()
    return dts.train(rows[:5_000], refit=True, **QUICK), rows[:5_000], rows[5_000:]


def misdated(rows, times):
    column = pa.array(times, rows["timestamp"].type)
    return rows[: len(times)].set_column(
        rows.schema.get_field_index("timestamp"), "timestamp", [column]
    )


def test_rows_from_the_future_do_not_become_now(days):
    model, old, new = days
    end = int(new["timestamp"][-1].value)
    strays = misdated(old, [end + 9 * DAY, end + 200 * DAY, end + 201 * DAY])
    with_strays = pa.concat_tables([new, strays])
    clean = model.with_events(new)
    assert dict(model.with_events(with_strays).rank("u1")) == pytest.approx(dict(clean.rank("u1")))
    assert dts.update(model, with_strays, progress=False).learned_until == end
    with dts.LiveScorer(model) as scorer:
        scorer.add(with_strays.to_pylist())
        assert scorer.newest_event == end

    trained = dts.train(pa.concat_tables([old, strays]), refit=True, **QUICK)
    assert trained.newest_event == model.newest_event
    assert trained.evaluate(new)["clicks"] == model.evaluate(new)["clicks"]
    assert trained.network.span[1] <= model.newest_event


def test_strays_are_counted_and_named(days):
    model, old, _ = days
    strays = misdated(old, [0, model.newest_event + YEAR, model.newest_event + 2 * YEAR])
    description = describe(dts.read_events(pa.concat_tables([old, strays])), short=True)
    assert (description.strays.early, description.strays.late) == (1, 2)
    line = dict(description.lines())["Wrong clocks"]
    assert f"user '{old['user_id'][0]}'" in line
    assert "1970-01-01" in line
    assert describe(model.log).strays is None


@pytest.mark.parametrize("when", ["in 1970", "at the start of the log"])
def test_a_row_from_the_past_does_not_age_its_item(days, when):
    model = days[0]
    log, first_seen = model.log, model.dataset.first_seen
    events = np.bincount(log.item, minlength=len(first_seen))
    young = log.item_ids[np.where(events >= 16, first_seen, 0).argmax()].as_py()
    time = 0 if when == "in 1970" else log.period.start / SECOND
    stray = {"user_id": "lost", "item_id": young, "timestamp": time}
    stray |= {"label": 0} if model.schema.labelled else {}
    at = model.newest_event / SECOND + 1
    with dts.LiveScorer(model) as scorer:
        before = scorer.score("u1", [young], at)
        scorer.add([stray])
        after = scorer.score("u1", [young], at)
    assert after == pytest.approx(before, rel=0.05)  # it does count, as one more event
    row = [{"user_id": "u1", "item_id": young, "timestamp": at}]
    assert model.predict(row, events=[stray]) == pytest.approx(after, abs=1e-5)


def test_a_users_own_events_count_in_their_ranking_even_after_a_long_lull(days):
    model, old, _ = days
    late = misdated(old, model.newest_event + 3 * DAY + SECOND * np.arange(1, 13))
    late = late.set_column(late.schema.get_field_index("user_id"), "user_id", [["u1"] * 12])
    newer, last = model.with_events(late), late["timestamp"][-1].as_py()
    assert dict(newer.rank("u1")) == pytest.approx(
        dict(newer.rank("u1", last + timedelta(microseconds=1)))
    )
    assert dict(newer.rank("u2")) == pytest.approx(dict(model.rank("u2")))


def test_strays_that_were_learned_are_not_tested_once_the_feed_has_reached_them(days):
    model, old, new = days
    end = int(new["timestamp"][-1].value)
    strays = misdated(old, end - HOUR + SECOND * np.arange(16))
    updated = dts.update(model, strays, progress=False)
    assert updated.learned_until == model.learned_until
    with pytest.raises(dts.InputError, match="scored honestly"):
        updated.with_events(new).evaluate(strays)
