import shutil
import sqlite3
from contextlib import closing

import pytest
from serving.worlds import assert_same, table

import deeptimestream as dts
from deeptimestream.reading import write_table
from deeptimestream.serving import snapshot
from deeptimestream.serving.journal import DATABASE, Journal, stored_events


@pytest.fixture
def replayed(monkeypatch):
    """The events that starting scorers have read back from the journal."""
    seen, after = [], Journal.after

    def spy(journal, position):
        for page in after(journal, position):
            seen.extend(page)
            yield page

    monkeypatch.setattr(Journal, "after", spy)
    return seen


def fill(world, state):
    with dts.LiveScorer(world.model, state) as scorer:
        scorer.add(world.shuffled())


def test_a_restart_replays_nothing_and_carries_on(world, tmp_path, replayed):
    events = world.shuffled()
    for part in events[:400], events[300:]:
        with dts.LiveScorer(world.model, tmp_path) as scorer:
            scorer.add(part)
    with dts.LiveScorer(world.model, tmp_path) as scorer:
        assert_same(world.scored(scorer), world.predicted(world.model, world.live))
        assert (scorer.stored, scorer.newest_event) == (len(events), world.end * 10**6)
    assert replayed == []


def test_a_crash_replays_only_what_followed_the_snapshot(world, tmp_path, replayed, monkeypatch):
    monkeypatch.setattr(snapshot, "INTERVAL", 500)
    with dts.LiveScorer(world.model, tmp_path / "state") as scorer:
        scorer.add(world.live[:600])
        scorer._snapshots._writing.result()
        scorer.add(world.live[600:])
        shutil.copytree(tmp_path / "state", tmp_path / "crashed")
    with dts.LiveScorer(world.model, tmp_path / "crashed") as scorer:
        assert_same(world.scored(scorer), world.predicted(world.model, world.live))
    assert len(replayed) == len(world.live) - 600


def test_a_damaged_snapshot_costs_only_a_replay(clicks, tmp_path, replayed):
    fill(clicks, tmp_path)
    for file in (tmp_path / "snapshot").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    with dts.LiveScorer(clicks.model, tmp_path) as scorer:
        assert_same(clicks.scored(scorer), clicks.predicted(clicks.model, clicks.live))
    assert len(replayed) == len(clicks.live)


def test_a_newer_model_does_not_count_its_own_events_twice(world, tmp_path):
    fill(world, tmp_path)
    newer = world.model.with_events(table(world.live[:500]))
    with dts.LiveScorer(newer, tmp_path) as scorer:
        assert_same(world.scored(scorer), world.predicted(world.model, world.live))


@pytest.mark.parametrize("name", ["events.csv", "events.parquet"])
def test_stored_events_read_back_as_a_log(world, tmp_path, name):
    odd = [
        world.live[0] | {"event_id": None, "user_id": user, "timestamp": world.end + 0.000123}
        for user in ("007", "=1+1", "'); DROP TABLE events; --", 'é😀"\\,\n.', "[1")
    ]
    with dts.LiveScorer(world.model, tmp_path / "state") as scorer:
        scorer.add(world.live + odd)
        write_table(stored_events(tmp_path / "state"), tmp_path / name)
    log = world.model.read(tmp_path / name)
    assert log.user_ids.take(log.user).to_pylist() == [r["user_id"] for r in world.live + odd]
    assert log.time[-1] == world.end * 10**6 + 123
    assert_same(world.predicted(world.model, log), world.predicted(world.model, world.live + odd))


def test_a_state_folder_has_one_writer(clicks, tmp_path):
    with dts.LiveScorer(clicks.model, tmp_path), pytest.raises(dts.InputError, match="in use"):
        dts.LiveScorer(clicks.model, tmp_path)


def test_an_unsuitable_state_is_refused_and_left_alone(clicks, impressions, tmp_path):
    fill(clicks, tmp_path)
    with pytest.raises(dts.InputError, match="holds clicks alone"):
        dts.LiveScorer(impressions.model, tmp_path)
    assert len(stored_events(tmp_path)) == len(clicks.live)
    with closing(sqlite3.connect(tmp_path / DATABASE)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(dts.InputError, match="format 99"):
        dts.LiveScorer(clicks.model, tmp_path)
    (tmp_path / DATABASE).write_bytes(b"not a database" * 100)
    with pytest.raises(dts.InputError, match="Cannot use"):
        dts.LiveScorer(clicks.model, tmp_path)
    assert (tmp_path / DATABASE).read_bytes() == b"not a database" * 100
