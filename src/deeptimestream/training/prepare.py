"""The work on a log that does not have to be repeated for each model."""

from dataclasses import replace
from pathlib import Path

from deeptimestream.log.event_log import EventLog
from deeptimestream.log.prepared import MARKER, save_prepared
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.settings import Settings
from deeptimestream.storage.disk import on_disk
from deeptimestream.storage.folders import replacing
from deeptimestream.training.run import Folder
from deeptimestream.training.start import spec_for


def prepare(log: EventLog, out: Folder) -> None:
    """Write a folder that `read_events` opens as this log, with the index of a default run."""
    with replacing(Path(out), MARKER) as folder:
        settings = Settings.of()
        dataset = Dataset(log, settings, store=replace(on_disk(), index=log.index))
        spec = spec_for(dataset, settings)
        BatchSampler(dataset, settings, spec, dataset.events(TRAIN)).sample()  # builds the counters
        save_prepared(log, folder)
