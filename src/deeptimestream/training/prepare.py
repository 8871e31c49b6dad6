"""The work on a log that does not have to be repeated for each model."""

from dataclasses import replace
from pathlib import Path

from deeptimestream.data.dataset import Dataset
from deeptimestream.data.log import EventLog
from deeptimestream.data.prepared import MARKER, save_prepared
from deeptimestream.data.splits import TRAIN
from deeptimestream.disk import on_disk
from deeptimestream.folders import replacing
from deeptimestream.settings import Settings
from deeptimestream.training.plan import Plan
from deeptimestream.training.run import Folder


def prepare(log: EventLog, out: Folder) -> None:
    """Write a folder that `read_events` opens as this log, with the index of a default run."""
    with replacing(Path(out), MARKER) as folder:
        settings = Settings.of()
        dataset = Dataset(log, settings, keep=replace(on_disk(), index=log.index))
        Plan(dataset, settings, dataset.events(TRAIN)).sample()  # builds the counters
        save_prepared(log, folder)
