"""Saving training as it goes, and taking it up again."""

import json
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from deeptimestream.arrays import digest
from deeptimestream.errors import InputError
from deeptimestream.folders import flush
from deeptimestream.model_folder import save_tensors
from deeptimestream.network import Network
from deeptimestream.training.plan import Plan
from deeptimestream.training.state import Position, State
from deeptimestream.training.team import Team

FORMAT = 1
_PAUSE = 50  # times as long as a checkpoint took, before the next: they cost 2% of the time
_SHORTEST_PAUSE = 2.0  # seconds
_DRAFT = ".draft"


class Identity(NamedTuple):
    """What decides the outcome of a run."""

    options: dict[str, Any]
    data: str
    start: str | None  # the trained model that it began from

    @classmethod
    def of(cls, plan: Plan, team: Team, pretrained: Network | None) -> "Identity":
        dataset = plan.dataset
        entities, log = dataset.entities, dataset.log
        items, users = np.arange(len(log.item_ids)), np.arange(len(log.user_ids))
        columns = [dataset.user, dataset.item, dataset.time, dataset.label, dataset.part]
        columns += [plan.events, entities.category(items)]
        if dataset.context is not None:
            columns += [dataset.order, *dataset.context]
        for name, bags in entities.bags.items():
            columns += bags.take(users if name == "profile" else items)
        start = None
        if pretrained is not None:
            start = digest(*(t.weight.numpy(force=True) for t in pretrained.tables.values()))
        options = plan.settings.model_dump(mode="json") | {"processes": team.size}
        return cls(options, digest(*(c for c in columns if c is not None)), start)

    def difference(self, earlier: "Identity") -> str | None:
        for name, value in self.options.items():
            if (old := earlier.options.get(name)) != value:
                return f"had {name} = {old}, and this one has {value}"
        if self.data != earlier.data:
            return "had other data"
        return None if self.start == earlier.start else "started from another model"


class Checkpoints:
    """A file for each stage of a run. The leader writes it whole, then puts it in place."""

    def __init__(self, folder: Path, team: Team, resume: bool, every: int | None = None) -> None:
        self.folder, self._team, self._resume, self._every = folder, team, resume, every
        self._own: list[Path] = []  # the stages so far
        self._due = 0.0

    def begin(self, stage: str, identity: Identity, state: State) -> None:
        """Bring `state` to where an earlier run left this stage, if resuming."""
        path, self._identity = self.folder / f"checkpoint-{stage}.safetensors", identity
        self._own.append(path)
        with self._team.leaders_file(path if self._resume and path.is_file() else None) as found:
            if found:
                self._load(found, state)
        self._due = time.monotonic() + _SHORTEST_PAUSE

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 if self._every else time.monotonic() >= self._due

    def save(self, state: State) -> None:
        if not self._team.leads:
            return
        started, path = time.monotonic(), self._own[-1]
        draft = self.folder / _DRAFT / path.name
        notes = {
            "format": str(FORMAT),
            "identity": json.dumps(self._identity),
            "position": state.position.model_dump_json(),
        }
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            save_tensors(state.tensors(), draft, notes)
            flush(draft)
            draft.replace(path)
        finally:
            shutil.rmtree(draft.parent, ignore_errors=True)
        for stale in set(checkpoints_in(self.folder)) - set(self._own):
            stale.unlink()
        now = time.monotonic()
        self._due = now + max(_PAUSE * (now - started), _SHORTEST_PAUSE)

    def _load(self, path: Path, state: State) -> None:
        try:
            with safe_open(path, "pt") as file:
                notes = file.metadata()
            if int(notes["format"]) > FORMAT:
                raise ValueError("a newer format")
            difference = self._identity.difference(Identity(*json.loads(notes["identity"])))
            if not difference:
                state.position = Position.model_validate_json(notes["position"])
                state.load(load_file(path))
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
    shutil.rmtree(folder / _DRAFT, ignore_errors=True)


@contextmanager
def stops_put_off(active: bool) -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM until the block ends. The list fills when one has come."""
    caught: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if active and on_main_thread
        if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        restore()  # a second one does not wait

    for number in handlers:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
