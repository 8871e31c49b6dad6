"""A comparison's folder. It keeps each finished run, so that an interrupted one carries on."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from deeptimestream.comparison.results import Outcome, SeedRun
from deeptimestream.errors import InputError
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import save_array
from deeptimestream.storage.folders import check_replaceable, replacing

MARKER = "dts-comparison.json"
RESULTS = "results.json"
_OUTCOME, _SCORES = "outcome.json", "test_scores.npy"


class _ComparisonManifest(BaseModel):
    settings: dict[str, Any]
    data: str


def shared_settings(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude={"base", "dynamics", "seed"})


class ComparisonFolder:
    def __init__(self, path: Path, settings: Settings) -> None:
        """Refuses a folder that holds anything but a comparison with these settings."""
        check_replaceable(path, MARKER)
        self.path, self._settings = path, shared_settings(settings)
        self._manifest = self._read_manifest()
        earlier = self._settings
        if self._manifest is not None:  # which lacks any setting that is newer than it
            earlier = shared_settings(Settings.of()) | self._manifest.settings
        if changed := [name for name, now in self._settings.items() if earlier.get(name) != now]:
            differences = ", ".join(
                f"{name} = {earlier.get(name)!r}, not {self._settings[name]!r}" for name in changed
            )
            raise InputError(
                f"The comparison in {path} was started with {differences}. Repeat its settings to "
                "carry on, or choose a new --out."
            )

    def bind_to(self, dataset: Dataset) -> None:
        """Record the dataset's fingerprint, or refuse it if the folder records another."""
        data = dataset.fingerprint(dataset.part)
        if self._manifest is None:
            manifest = _ComparisonManifest(settings=self._settings, data=data)
            with replacing(self.path, MARKER) as draft:
                (draft / MARKER).write_text(manifest.model_dump_json(indent=2))
        elif self._manifest.data != data:
            raise InputError(
                f"The comparison in {self.path} was started on other data, or with other options "
                "for reading it. Give the same log to carry on, or choose a new --out."
            )

    def load(self, settings: Settings) -> SeedRun | None:
        """The saved run with these settings, or None if it has not finished."""
        folder = self._folder_of(settings)
        if not folder.exists():
            return None
        try:
            outcome = Outcome.model_validate_json((folder / _OUTCOME).read_bytes())
            return SeedRun(outcome, np.load(folder / _SCORES, mmap_mode="r"))
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{folder} is damaged. Delete it, and it is trained again.") from error

    def save(self, settings: Settings, run: SeedRun) -> SeedRun:
        """Returns the run with its scores on disk, so that many runs need little memory."""
        folder = self._folder_of(settings)
        with replacing(folder, _OUTCOME) as scratch:
            (scratch / _OUTCOME).write_text(run.outcome.model_dump_json(), encoding="utf-8")
            save_array(scratch / _SCORES, run.scores)
        return SeedRun(run.outcome, np.load(folder / _SCORES, mmap_mode="r"))

    def _folder_of(self, settings: Settings) -> Path:
        return self.path / "runs" / f"{settings.base}_{settings.dynamics}_seed{settings.seed}"

    def _read_manifest(self) -> _ComparisonManifest | None:
        file = self.path / MARKER
        try:
            return (
                _ComparisonManifest.model_validate_json(file.read_bytes())
                if file.exists()
                else None
            )
        except ValueError as error:
            raise InputError(f"{file} is damaged. Choose a new --out.") from error
