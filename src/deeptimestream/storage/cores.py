"""How many cores this process may keep busy."""

from functools import cache

import joblib
import pyarrow as pa


@cache
def usable_cores() -> int:
    """Within its affinity and its container's CPU quota, which PyTorch and Arrow overlook."""
    return int(joblib.cpu_count())


def table_threads() -> int:
    """For DuckDB, which has no setting for the whole process, as Arrow has."""
    return min(int(pa.cpu_count()), usable_cores())
