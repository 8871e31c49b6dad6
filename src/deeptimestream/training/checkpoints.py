"""Saving training as it goes, and taking it up again."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from deeptimestream.errors import InputError
from deeptimestream.model.folder import save_tensors
from deeptimestream.nn.network import Network
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import digest
from deeptimestream.storage.outputs import WORK, replacing_file
from deeptimestream.storage.signals import signals_deferred
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.state import Position, State

FORMAT = 2
_PAUSE = 50  # times as long as a checkpoint took, before the next: they cost 2% of the time
_SHORTEST_PAUSE = 2.0  # seconds


class Identity(NamedTuple):
    """What decides the outcome of a run."""

    options: dict[str, Any]
    data: str
    start: str | None  # the trained model that it began from
    steps: dict[str, int] | None = None  # as worked out for the device; older checkpoints lack it

    @classmethod
    def of(
        cls, sampler: BatchSampler, group: ProcessGroup, pretrained: Network | None
    ) -> "Identity":
        data, start = sampler.dataset.fingerprint(sampler.dataset.part, sampler.events), None
        if pretrained is not None:
            start = digest(
                *(t.weight.numpy(force=True) for t in pretrained.embeddings.tables.values())
            )
        options = sampler.settings.model_dump(mode="json") | {"processes": group.size}
        options["train_negatives"] = sampler.negatives
        options["features"] = digest(np.array(sampler.spec.model_dump_json().encode()))
        steps = {"batch_size": sampler.batch_size, "steps an epoch": sampler.steps}
        return cls(options, data, start, steps)

    def difference(self, earlier: "Identity") -> str | None:
        defaults = Settings.of().model_dump(mode="json", exclude_none=True)
        options = self.options | defaults | earlier.options
        for name, value in self.options.items():
            if (old := options.get(name)) != value and name not in (earlier.steps or ()):
                return f"had {name} = {old}, and this one has {value}"
        if self.data != earlier.data:
            return "had other data"
        for name, value in (self.steps or {}).items():
            if earlier.steps and (old := earlier.steps[name]) != value:
                why = " (by default it depends on --device)" * (name == "batch_size")
                return f"had {name} = {old}, and this one has {value}{why}"
        return None if self.start == earlier.start else "started from another model"


class Checkpoints:
    """A file for each stage of a run. The main process writes it whole, then puts it in place."""

    def __init__(
        self, folder: Path, group: ProcessGroup, resume: bool, every: int | None = None
    ) -> None:
        self.folder, self._group, self._resume, self._every = folder, group, resume, every
        self._stage_files: list[Path] = []  # the stages so far
        self._due = 0.0
        # A run keeps the format in which it began, and with it that format's data and features.
        self.format = int(group.sum(np.array([self._stored_format() if group.is_main else 0]))[0])

    def begin(self, stage: str, identity: Identity, state: State) -> None:
        """Bring `state` to where an earlier run left this stage, if resuming."""
        path, self._identity = self.folder / f"checkpoint-{stage}.safetensors", identity
        self._stage_files.append(path)
        with self._group.shared_file(path if self._resume and path.is_file() else None) as found:
            if found:
                self._load(found, state)
        self._due = time.monotonic() + _SHORTEST_PAUSE

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 if self._every else time.monotonic() >= self._due

    def save(self, state: State) -> None:
        if not self._group.is_main:
            return
        started, tensors = time.monotonic(), state.tensors()
        notes = {
            "format": str(self.format),
            "identity": json.dumps(self._identity),
            "position": state.position.model_dump_json(),
            "checksum": _checksum(tensors),
        }
        with signals_deferred(), replacing_file(self._stage_files[-1]) as draft:
            save_tensors(tensors, draft, notes)
            draft.chmod(draft.stat().st_mode & self.folder.stat().st_mode)
        for stale in set(checkpoints_in(self.folder)) - set(self._stage_files):
            stale.unlink()
        now = time.monotonic()
        self._due = now + max(_PAUSE * (now - started), _SHORTEST_PAUSE)

    def _stored_format(self) -> int:
        for path in checkpoints_in(self.folder) if self._resume else ():
            # Damage is reported when the checkpoint is loaded.
            with suppress(SafetensorError, LookupError, TypeError), safe_open(path, "pt") as file:
                return min(int(file.metadata()["format"]), FORMAT)
        return FORMAT

    def _load(self, path: Path, state: State) -> None:
        try:
            with safe_open(path, "pt") as file:
                notes = file.metadata()
            if int(notes["format"]) > FORMAT:
                raise ValueError("a newer format")
            difference = self._identity.difference(Identity(*json.loads(notes["identity"])))
            if not difference:
                tensors = load_file(path)
                if "checksum" in notes and notes["checksum"] != _checksum(tensors):
                    raise ValueError("not as it was saved")
                state.position = Position.model_validate_json(notes["position"])
                state.load(tensors)
        except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
            raise InputError(
                f"The checkpoint in {self.folder} is damaged, or from another version. "
                "Leave out --resume to start afresh."
            ) from error
        if difference:
            raise InputError(
                f"Cannot resume: the run in {self.folder} {difference}. Repeat it as it was, or "
                "leave out --resume to start afresh."
            )


def checkpoints_in(folder: Path) -> list[Path]:
    return list(folder.glob("checkpoint-*.safetensors"))


def remove_checkpoints(folder: Path) -> None:
    for path in checkpoints_in(folder):
        path.unlink()
    for draft in folder.glob(f".checkpoint-*{WORK}"):
        shutil.rmtree(draft, ignore_errors=True)


def _checksum(tensors: dict[str, Tensor]) -> str:
    return digest(*(tensors[name].numpy(force=True) for name in sorted(tensors)))
