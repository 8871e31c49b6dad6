import base64
import html
import re
from dataclasses import replace
from datetime import datetime
from itertools import combinations
from types import SimpleNamespace
from xml.etree import ElementTree
from zoneinfo import ZoneInfo

import matplotlib
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from tiny import random_model

import deeptimestream as dts
from deeptimestream.reports import figures, model_report, page
from deeptimestream.reports.interests import trace_interests
from deeptimestream.units import SECOND

# Saving turns a failed report into a warning.
pytestmark = pytest.mark.filterwarnings("error")

AWKWARD = r"_<script>$\frac{$ & 日本 {{ 1 }}"
QUICK = {"base": "dnn", "epochs": 1, "refit": False, "progress": False}


def report_of(model, folder):
    model.save(folder)
    return (folder / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def world():
    return dts.simulate(users=100, items=40, events=5_000, drift=0, trends=0.3)


@pytest.fixture(scope="module")
def model(world):
    log = world.log

    def awkward(names):
        return pc.binary_join_element_wise(AWKWARD, names, "")

    attributes = pa.table({"category": awkward(log.item_attributes["category"])})
    log = replace(log, user_ids=awkward(log.user_ids), item_attributes=attributes)
    return dts.train(log, **QUICK | {"epochs": 3})


@pytest.fixture(scope="module")
def report(model, tmp_path_factory):
    return report_of(model, tmp_path_factory.mktemp("model"))


def test_the_report_is_whole_and_self_contained(report):
    assert re.findall("<h2>(.*)</h2>", html.unescape(report)) == [
        "Results",
        "The top of the list",
        "One user's interests",
        "Live against frozen counts",
        "Learning curves",
        "Calibration",
        "Accuracy by history length",
        "Accuracy by time since the last event",
        "Known against new items",
    ]
    sources = re.findall('(?:src|href)="([^"]*)"', report)
    assert len(sources) == 6
    for source in sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(svg).tag.endswith("svg")


def test_ids_and_names_are_text(report):
    assert "<script" not in report
    assert f"“{html.escape(AWKWARD)}u" in report
    assert f"<bdi>{html.escape(AWKWARD)}" in report


def test_sampled_negatives_are_not_called_click_rates(report):
    assert "are not click rates" in report
    assert "true click rates" not in report and "actual clicks" not in report


def test_the_report_and_evaluate_agree_live_and_frozen(model, report):
    live, frozen = model.evaluate(model.log), model.evaluate(model.log, frozen=True)
    assert live == pytest.approx(model.metrics["test"])
    assert frozen["clicks"] + frozen["clicks_left_out"] == live["clicks"] + live["clicks_left_out"]
    assert frozen["log_loss"] != live["log_loss"]
    assert f"<td>{live['gauc']:.4f}</td>" in report and f"<td>{frozen['gauc']:.4f}</td>" in report


def test_interests_follow_the_planted_day_and_night(world, model):
    traced = trace_interests(model.network, model.dataset)
    hours = np.array(traced.hours)
    user = np.full(len(hours), model.log.user_ids.to_pylist().index(traced.user))
    planted = world.catalogue.topic_names.take(world.people.habit(user, hours)).to_pylist()
    shares = np.array([topic.by_hour for topic in traced.topics])
    found = [traced.topics[best].name.removeprefix(AWKWARD) for best in shares.argmax(axis=0)]
    np.testing.assert_allclose(shares.sum(axis=0), 1)
    assert np.mean(np.array(found) == planted) > 0.7


def drawn(picture, *arguments):
    with matplotlib.rc_context(figures._STYLE):
        figure = picture.__wrapped__(*arguments)
        figure.draw_without_rendering()
    return figure


@pytest.mark.parametrize(
    ("timezone", "day", "hours"),
    [
        ("America/New_York", "2026-03-08", 23),
        ("America/New_York", "2026-11-01", 25),
        ("America/Santiago", "2026-09-06", 23),  # a day with no midnight
        ("Asia/Kathmandu", "2026-06-01", 24),
        ("Pacific/Kiritimati", "2026-06-01", 24),
    ],
)
def test_interests_are_drawn_on_the_logs_own_clock(timezone, day, hours):
    dates = np.datetime64(day) + np.arange(-20, 2)
    clicks = [
        {"user_id": "u", "item_id": item, "timestamp": f"{date} {clock}"}
        for date in dates
        for item, clock in (("news", "07:30"), ("film", "22:00"))
    ]
    log = dts.read_events(pa.Table.from_pylist(clicks), timezone=timezone)
    model = random_model(log)
    traced = trace_interests(model.network, model.dataset)
    local = [datetime.fromtimestamp(time / SECOND, ZoneInfo(timezone)) for time in traced.hours]
    assert [str(moment.date()) for moment in local[:-1]] == [day] * 2 * hours
    assert not traced.whole_days

    by_hour, by_day = drawn(figures.interests, traced).axes
    assert by_hour.get_title("left").endswith(day) and by_hour.get_xlabel().endswith(timezone)
    clock = {moment.hour + moment.minute / 60 for moment in local[:-1]}
    assert list(by_hour.lines[0].get_xdata()) == [*sorted(clock), 24]
    assert {hour for ticks in by_hour.lines[1::2] for hour in ticks.get_xdata()} == {7.5, 22}
    for line in by_day.lines:
        np.testing.assert_array_equal(line.get_xdata().astype("M8[D]"), dates[1:-1])


@pytest.mark.parametrize("suffix", ["", "T00:00:00Z"])
def test_dates_alone_are_known_in_any_zone(suffix):
    days = [f"2026-03-{day:02}{suffix}" for day in range(1, 31)]
    events = {"user_id": ["u"] * 30, "item_id": ["a", "b"] * 15, "timestamp": days}
    log = dts.read_events(events, timezone="Europe/Paris")
    model = random_model(log)
    assert trace_interests(model.network, model.dataset).whole_days


@pytest.mark.parametrize("step", [0.01, 1e-7])
def test_the_labels_of_learning_curves_stay_apart_and_in_the_picture(step):
    curve = [
        SimpleNamespace(
            epoch=n, loss=0.6 - n * step, valid={"gauc": 0.5 + n * step, "auc": n * step}
        )
        for n in (1, 2, 3)
    ]
    figure = drawn(figures.learning_curves, [[curve]], "auc")
    boxes = [axes.get_tightbbox() for axes in figure.axes]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_sampling_is_declared(model, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "ROWS_DRAWN", 256)
    monkeypatch.setattr("deeptimestream.evaluation.held_out._EVENTS_RESCORED", 128)
    report = report_of(model, tmp_path)
    assert report.count("From a sample of 256 of the") == 4
    assert "From a sample of 128 of the" in report


def test_a_degenerate_log_gets_a_report_that_says_what_is_missing(tmp_path):
    """No user has both a click and a non-click, and all happens within two minutes."""
    events = {
        "user_id": [f"u{n}" for n in range(100)],
        "item_id": ["a", "b"] * 50,
        "timestamp": list(range(1_700_000_000, 1_700_000_100)),
        "label": [1, 0] * 50,
    }
    report = report_of(dts.train(events, **QUICK), tmp_path)
    assert "<td>n/a</td>" in report and "true click rates" in report
    assert "Not shown: the busiest user" in report


def test_frozen_counts_need_a_test_period(world, tmp_path):
    model = dts.train(world.log, protocol="paper", **QUICK)
    assert "Not measured. Each user" in report_of(model, tmp_path)
    with pytest.raises(dts.InputError, match="newer than the model's log"):
        model.evaluate(world.log, frozen=True)


def test_a_refitted_model_is_not_measured_on_what_it_learned(world, tmp_path):
    tested, refitted = (dts.train(world.log, **QUICK | {"refit": refit}) for refit in (False, True))
    frozen, report = tested.evaluate(world.log, frozen=True), report_of(refitted, tmp_path / "one")
    assert f"<td>{frozen['log_loss']:.4f}</td>" in report
    updated = dts.update(refitted, world.log, progress=False)
    assert "Not measured: the model has learned its test" in report_of(updated, tmp_path / "two")
    assert "A new item was first seen after" in report


def test_a_failing_report_does_not_lose_the_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model_report, "trace_interests", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="report could not be made"):
        assert "ZeroDivisionError" in report_of(model, tmp_path)
    assert dts.load(tmp_path).metrics == model.metrics
