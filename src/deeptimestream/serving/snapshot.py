"""Live segments on disk, counters and all, so a restart maps them and replays only what is newer.

A snapshot is a cache for one model. Where it does not fit, the journal is replayed in full.
"""

import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from deeptimestream.features.counter import Counter, Groups
from deeptimestream.features.timelines import Segment, Timelines, Visits
from deeptimestream.model.model import Model
from deeptimestream.serving.journal import Journal
from deeptimestream.serving.registry import Registry
from deeptimestream.serving.segments import LiveSegment, SegmentStore
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.files import flush
from deeptimestream.storage.folders import checksum_of, verify

INTERVAL = 50_000  # events between snapshots, unless there are more new ids to write than that

logger = logging.getLogger(__name__)


class Snapshots:
    """Saves and restores snapshots in `folder`. Callers hold the lock of `segments`."""

    def __init__(
        self,
        folder: Path,
        model: Model,
        journal: Journal,
        registry: Registry,
        segments: SegmentStore,
    ) -> None:
        self._folder, self._fingerprint = folder, _fingerprint(model)
        self._journal, self._registry, self._segments = journal, registry, segments
        self._writer = ThreadPoolExecutor(1, "snapshot")
        self._writing: Future[None] | None = None
        self._position = self._new_ids = 0
        self._written: dict[str, int] = {}  # the checksum of each file, by its name

    def restore(self) -> int:
        """Load the snapshot, if one fits. Returns the journal position that it reaches."""
        saved = self._journal.get_fact("snapshot")
        if saved is None or saved["fingerprint"] != self._fingerprint:
            return 0
        try:
            verify(self._folder, saved["checksums"])
            first_seen = _read(self._path(saved["first_seen"]))["first_seen"]
            levels = [LiveSegment(self._segment(each["name"]), **each) for each in saved["levels"]]
        except (OSError, KeyError, ValueError) as error:
            logger.warning("Replaying all events, since the snapshot is damaged: %s", error)
            return 0
        self._segments.outdate(self._registry.restore(saved["registry"], first_seen))
        self._segments.upgrade(dict(saved["upgraded"]))
        self._segments.restore(levels)
        self._position, self._written = saved["position"], saved["checksums"]
        return self._position

    def save_if_due(self, position: int) -> None:
        is_idle = self._writing is None or self._writing.done()
        if is_idle and position - self._position >= max(INTERVAL, self._new_ids):
            self.save(position)

    def save(self, position: int) -> None:
        """Note the state now, and write it on another thread."""
        if position == self._position:
            return
        levels, registry = self._segments.live(), self._registry.state()
        manifest = {
            "fingerprint": self._fingerprint,
            "position": position,
            "registry": registry,
            "upgraded": list(self._segments.upgraded.items()),
            "first_seen": f"first-seen-{self._fingerprint}-{position}",
            "levels": [
                {"name": s.name, "newest": s.newest, "outdated": s.outdated} for s in levels
            ],
        }
        self._position, self._new_ids = position, len(registry["users"]) + len(registry["items"])
        self._writing = self._writer.submit(
            self._save, manifest, levels, self._registry.first_seen.copy()
        )

    def close(self) -> None:
        self._writer.shutdown()

    def _save(self, manifest: dict[str, Any], levels: list[LiveSegment], first_seen: Array) -> None:
        try:
            self._folder.mkdir(exist_ok=True)
            first_seen_file = self._path(manifest["first_seen"])
            written = {first_seen_file.name: _write(first_seen_file, {"first_seen": first_seen})}
            for level in levels:
                file = self._path(level.name)
                if file.name in self._written:
                    written[file.name] = self._written[file.name]
                else:
                    arrays = {path: vars(at)[name] for path, at, name in _arrays(level.segment)}
                    written[file.name] = _write(file, arrays)
            flush(self._folder)
            self._journal.set_fact("snapshot", manifest | {"checksums": written})
            self._written = written
            for file in self._folder.glob("*.arrow"):
                if file.name not in written:
                    file.unlink()
        except Exception:
            logger.exception("Could not write a snapshot. No event is lost; a restart is slower.")

    def _segment(self, name: str) -> Segment:
        segment, saved = self._segments.empty_segment(), _read(self._path(name))
        for path, owner, attribute in _arrays(segment):
            shape = (-1, *getattr(owner, attribute).shape[1:])
            setattr(owner, attribute, saved[path].reshape(shape))
        return segment

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.arrow"


def _arrays(owner: object, prefix: str = "") -> Iterator[tuple[str, object, str]]:
    """Each array inside a segment: its path, the object that holds it, and its name there."""
    for name, value in vars(owner).items():
        if isinstance(value, np.ndarray):
            yield prefix + name, owner, name
        elif isinstance(value, Timelines | Counter | Visits | Groups):
            yield from _arrays(value, f"{prefix}{name}.")
        elif name == "counters":
            for number, counter in enumerate(value.values()):
                yield from _arrays(counter, f"{prefix}counter {number}.")


def _write(path: Path, arrays: Mapping[str, Array]) -> int:
    """Returns the file's checksum."""
    row = pa.record_batch(
        {name: pa.LargeListArray.from_arrays([0, a.size], a.ravel()) for name, a in arrays.items()}
    )
    with path.open("wb") as file, pa.ipc.new_file(file, row.schema) as writer:
        writer.write(row)
    flush(path)
    return checksum_of(path)


def _read(path: Path) -> dict[str, Array]:
    row = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
    return {name: row[name].values.to_numpy() for name in row.column_names}


def _fingerprint(model: Model) -> str:
    """A digest of all that decides the codes, and the contents of a live segment."""
    setup = pa.array([version("deep-time-stream"), model.spec.model_dump_json()])
    known = [field.values for each in model.vocabularies.values() for field in each.fields]
    categories = model.dataset.entities.categories
    names = pa.array(categories.names(np.arange(len(categories))), pa.string())
    return model.dataset.fingerprint(setup, model.log.user_ids, model.log.item_ids, names, *known)
