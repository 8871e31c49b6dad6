import gzip

import pytest


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a file in the test's folder, compressed if the name says so."""

    def write(content, name="events.csv"):
        data = content.encode() if isinstance(content, str) else content
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return path

    return write
