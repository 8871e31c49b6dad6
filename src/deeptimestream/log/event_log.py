"""The event log: what every reader returns, and all that the rest of the product sees."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from deeptimestream.log.attributes import Changes
from deeptimestream.log.attribution import Events
from deeptimestream.log.labels import Labels
from deeptimestream.log.period import Period
from deeptimestream.log.schema import ANONYMOUS, Schema
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.index import Index
from deeptimestream.storage.lazy import lazy


@dataclass(frozen=True, eq=False)
class EventLog:
    """Events in file order, with ids replaced by their positions in `user_ids` and `item_ids`.

    Feature tables hold one column for each name in the schema: a string (plain or dictionary
    encoded) if categorical, float64 if numeric, a list of strings if multi-valued, a list of
    float32 if a vector, and null if missing.

    `marks` are the numbers that an event carries, as `schema.marks` names them: the codes of its
    type and position, its weight, and its outcomes. NaN is missing.
    """

    user_ids: pa.Array  # distinct strings in byte order, from the events and the side table
    item_ids: pa.Array
    user: NDArray[np.int32]
    item: NDArray[np.int32]
    time: NDArray[np.int64]  # microseconds since 1970 UTC
    label: NDArray[np.int8] | None  # None in a log of clicks alone, or of typed events
    context: pa.Table  # a row for each event
    user_attributes: pa.Table  # a row for each of `user_ids`, with the values before any change
    item_attributes: pa.Table  # a row for each of `item_ids`
    schema: Schema
    event_key: NDArray[np.int64] | None = None  # see `event_keys`; None if no event has an id
    request_key: NDArray[np.int64] | None = None  # likewise, of the request that showed it
    marks: NDArray[np.float32] | None = None  # [events, marks]
    changes: Changes = field(default_factory=dict)
    with_repeats: "EventLog | None" = field(default=None, repr=False)  # as read, if it had any
    index: Index = field(default_factory=Index, init=False, repr=False)  # `replace` starts it anew

    def __len__(self) -> int:
        return len(self.time)

    @lazy
    def period(self) -> Period:
        return Period.of(self.time)

    @lazy
    def labels(self) -> Labels:
        columns = self.user, self.item, self.time, self.label, self.mark("type"), self.event_key
        return Labels(Events(*columns, self.anonymous, self.schema))

    @lazy
    def anonymous(self) -> int | None:
        """The code of the rows with no user. Their id sorts first."""
        return 0 if len(self.user_ids) and self.user_ids[0].as_py() == ANONYMOUS else None

    def mark(self, name: str) -> Array | None:
        """One column of `marks`, if the log has it."""
        names = self.schema.marks
        return None if self.marks is None or name not in names else self.marks[:, names.index(name)]
