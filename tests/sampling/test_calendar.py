from datetime import UTC, date, datetime

import numpy as np
import pytest
from tiny import T0, table, world

import deeptimestream as dts
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.units import DAY, HOUR

QUICK = {"base": "dnn", "epochs": 1, "refit": False, "progress": False}


def parts(log, **settings):
    dataset = Dataset(log, dts.Settings.of(**settings))
    return [dataset.time[dataset.part == part] for part in range(3)]


@pytest.mark.parametrize(
    "day",
    ["2027-01-11", date(2027, 1, 11), datetime(2027, 1, 11, tzinfo=UTC), (T0 + 10 * DAY) // 10**6],
)
def test_parts_begin_on_the_given_dates(day):
    train, valid, test = parts(world().log, valid_from=day, test_from="2027-01-15 12:00")
    assert train.max() < T0 + 10 * DAY <= valid.min()
    assert valid.max() < T0 + 14 * DAY + 12 * HOUR <= test.min()


def test_a_date_is_in_the_logs_time_zone():
    log = dts.read_events(table(world().events), timezone="Asia/Tokyo")
    assert Dataset(log, dts.Settings(test_from="2027-01-15")).cuts[1] == T0 + 14 * DAY - 9 * HOUR


def test_a_date_that_is_left_out_keeps_the_usual_proportions():
    _, valid, test = parts(world().log, valid_from="2027-01-11")
    assert len(valid) == pytest.approx(len(test), abs=8)
    train, valid, _ = parts(world().log, test_from="2027-01-11")
    assert len(train) / 8 == pytest.approx(len(valid), abs=6)


def test_a_prepared_log_is_split_anew_and_a_saved_model_repeats_its_test(tmp_path):
    dts.prepare(world().log, tmp_path / "log")
    dts.train(tmp_path / "log", test_from="2027-01-15", **QUICK).save(tmp_path / "model")
    model = dts.load(tmp_path / "model")
    later = world().log.time >= T0 + 14 * DAY
    assert model.record.held_out_from == np.min(world().log.time[later])
    assert model.evaluate(world().log) == pytest.approx(model.metrics["test"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_from": "2030-01-01"}, "the log runs from 2027-01-01"),
        ({"valid_from": "2026-01-01"}, "--valid-from is 2026"),
        ({"valid_from": "2027-01-15", "test_from": "2027-01-10"}, "must be earlier"),
        ({"test_from": "soon"}, "--test-from: 'soon'"),
        ({"test_from": ""}, "--test-from"),
        ({"test_from": "2027-01-15", "split": "last"}, "need --split time"),
    ],
)
def test_dates_that_cannot_be_used_are_refused(settings, message):
    with pytest.raises(dts.InputError, match=message):
        dts.train(world().log, **QUICK | settings)
