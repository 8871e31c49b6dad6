"""Accuracy with frozen counts and histories, as when a model gets no new events."""

from typing import NamedTuple

import numpy as np

from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TEST
from deeptimestream.storage.arrays import Array

NO_TEST_PERIOD = (
    "Each user's last event is held out, so the test rows overlap the training period in time and "
    "there is no one moment at which to freeze the counts."
)


class FrozenTest(NamedTuple):
    """The same samples, with live counts and histories and with those frozen at one time.

    Where negatives are sampled, they and the clicks come from the catalogue at that time.
    Otherwise an item with no events would nearly always be the click.
    """

    live: Samples
    frozen: Samples

    @classmethod
    def of(cls, dataset: Dataset, events: Array, since: int) -> "FrozenTest":
        live = dataset.samples(
            dataset.of_objective(events), TEST, store=dataset.store, catalogue_at=since
        )
        return cls(live, live._replace(rows=frozen_at(live.rows, since)))


def frozen_at(rows: Candidates, time: int) -> Candidates:
    """The same rows, with every event from `time` on hidden from their counts and histories."""
    return rows._replace(as_of=np.minimum(rows.time, time))
