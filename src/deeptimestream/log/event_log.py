"""The event log: what every reader returns, and all that the rest of the product sees."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from deeptimestream.log.period import Period
from deeptimestream.log.schema import Schema
from deeptimestream.storage.index import Index
from deeptimestream.storage.lazy import lazy


@dataclass(frozen=True, eq=False)
class EventLog:
    """Events in file order, with ids replaced by their positions in `user_ids` and `item_ids`.

    Feature tables hold one column for each name in the schema: a string (plain or dictionary
    encoded) if categorical, float64 if numeric, a list of strings if multi-valued, null if missing.
    """

    user_ids: pa.Array  # distinct strings in byte order, from the events and the side table
    item_ids: pa.Array
    user: NDArray[np.int32]
    item: NDArray[np.int32]
    time: NDArray[np.int64]  # microseconds since 1970 UTC
    label: NDArray[np.int8] | None  # None in a log of clicks alone
    context: pa.Table  # a row for each event
    user_attributes: pa.Table  # a row for each of `user_ids`
    item_attributes: pa.Table  # a row for each of `item_ids`
    schema: Schema
    event_key: NDArray[np.int64] | None = None  # see `event_keys`; None if no event has an id
    with_repeats: "EventLog | None" = field(default=None, repr=False)  # as read, if it had any
    index: Index = field(default_factory=Index, init=False, repr=False)  # `replace` starts it anew

    def __len__(self) -> int:
        return len(self.time)

    @lazy
    def period(self) -> Period:
        return Period.of(self.time)
