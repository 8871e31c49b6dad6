"""From users' files and tables to an `EventLog`.

`sources` opens anything as sheets, `roles` finds their columns, `staging` reads the events in
one pass, and `assembly` numbers the ids and types the features.
"""

from deeptimestream.reading.description import Description, describe
from deeptimestream.reading.events import read_events
from deeptimestream.reading.formats.writing import write_table
from deeptimestream.reading.new_rows import read_candidates, read_more
from deeptimestream.reading.parsing.cells import feature_table
from deeptimestream.reading.parsing.times import parse_time
from deeptimestream.reading.sources import Source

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
