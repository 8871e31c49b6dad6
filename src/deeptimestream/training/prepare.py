"""The work on a log that does not have to be repeated for each model."""

from pathlib import Path

from deeptimestream.data.dataset import Dataset
from deeptimestream.data.log import EventLog
from deeptimestream.data.prepared import MARKER, ORDERS, save_prepared
from deeptimestream.data.splits import TRAIN
from deeptimestream.disk import keeper_for
from deeptimestream.folders import replacing
from deeptimestream.settings import Settings
from deeptimestream.training.plan import Plan
from deeptimestream.training.run import Folder


def prepare(log: EventLog, out: Folder) -> None:
    """Write a folder that `read_events` opens as this log, with the sorts of a default run done."""
    with replacing(Path(out), MARKER) as folder:
        (folder / ORDERS).mkdir()
        settings = Settings.of()
        keep = keeper_for(len(log), folder / ORDERS, saves_orders=True)
        dataset = Dataset(log, settings, keep=keep)
        Plan(dataset, settings, dataset.events(TRAIN)).sample()  # builds the counters
        save_prepared(log, folder)
