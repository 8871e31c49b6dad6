"""Accuracy when the feed of events has stopped."""

import numpy as np

from deeptimestream.data.batches import Rows

NO_TEST_PERIOD = (
    "Each user's last event tests, so the test rows overlap the training period in time and there "
    "is no one moment at which to freeze the counts."
)


def frozen_at(rows: Rows, time: int) -> Rows:
    """The same rows, with every event from `time` on hidden from their counts and histories."""
    return rows._replace(known_until=np.minimum(rows.time, time))
