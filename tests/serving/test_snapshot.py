import shutil

from serving.worlds import assert_same

import deeptimestream as dts


def test_a_zeroed_page_in_any_file_is_never_served(clicks, tmp_path, caplog):
    for part in clicks.live[:500], clicks.live[500:]:
        with dts.LiveScorer(clicks.model, tmp_path / "state") as scorer:
            scorer.add(part)
    expected = clicks.predicted(clicks.model, clicks.live)
    for file in (tmp_path / "state/snapshot").iterdir():
        state, data = shutil.copytree(tmp_path / "state", tmp_path / file.stem), file.read_bytes()
        start, size = len(data) // 2, min(4096, len(data) // 8)
        (state / "snapshot" / file.name).write_bytes(
            data[:start] + bytes(size) + data[start + size :]
        )
        caplog.clear()
        with dts.LiveScorer(clicks.model, state) as scorer:
            assert_same(clicks.scored(scorer), expected)
        assert f"{file.name} is not as it was saved" in caplog.text
