from deeptimestream.log.schema import Schema
from deeptimestream.reading.live import Event
from deeptimestream.serving.journal import Journal
from deeptimestream.serving.ledger import Entry


def steps_for(work, stored):
    """SQLite's count of its own instructions, which is the same on any machine."""
    journal, steps = Journal(None, Schema()), []
    events = [Event("u", "i", n, 1, f"e{n}" if n % 2 else None, {}, "", {}) for n in range(stored)]
    journal.append([Entry(*event, 1, 1) for event in events])
    journal._db.set_progress_handler(lambda: steps.append(1), 10)
    work(journal, events)
    journal.close()
    return len(steps)


def test_finding_repeats_costs_the_same_however_many_events_are_stored():
    def find(journal, events):
        assert [entry.time for entry in journal.related_to(events[:4] * 2)] == [0, 1, 2, 3]

    assert steps_for(find, 2_000) < 1.1 * steps_for(find, 20)


def test_an_export_costs_in_proportion_to_the_events():
    def export(journal, events):
        assert len(journal.table()) == len(events)

    assert steps_for(export, 2_000) < 11 * steps_for(export, 200)
