"""From users' files and tables to an `EventLog`.

`sources` opens anything as sheets, `roles` finds their columns, `staging` reads the events in
one pass, and `assembly` numbers the ids and types the features.
"""

from deeptimestream.reading.cells import feature_table
from deeptimestream.reading.description import Description, describe
from deeptimestream.reading.events import read_events
from deeptimestream.reading.later import read_candidates, read_more
from deeptimestream.reading.sources import Source
from deeptimestream.reading.times import parse_time
from deeptimestream.reading.writing import write_table

__all__ = [
    "Description",
    "Source",
    "describe",
    "feature_table",
    "parse_time",
    "read_candidates",
    "read_events",
    "read_more",
    "write_table",
]
