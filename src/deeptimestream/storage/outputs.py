"""One writer to an output, which changes all at once or not at all.

A writer works in a hidden folder: inside the output if that is a folder already, and otherwise
beside it. It holds the lock there, and first clears what a killed writer left.

An existing folder is never renamed, as it may be a mount point or someone's working directory.
Its new contents are drafted, one rename marks the draft as committed, and then its entries are
moved into place. If the writer dies among those moves, the next to open the folder finishes them.
"""

import glob
import os
import shutil
import time
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from deeptimestream.errors import InputError
from deeptimestream.storage.files import copy_access, copy_access_within, flush
from deeptimestream.storage.signals import signals_deferred, unwinding_on_sigterm

WORK = ".dts-work"
SCRATCH = "scratch"
_LOCK, _DRAFT, _COMMITTED = "lock", "draft", "committed"
# Within a draft: the entries, the marker, empty namesakes of what is to go, and what has gone.
_PARTS = _NEW, _LAST, _OBSOLETE, _OLD = "new", "last", "obsolete", "old"
_READER_TIMEOUT = 10  # seconds that a reader waits for the moves of a writer

_held: ContextVar[frozenset[Path]] = ContextVar("held", default=frozenset())


@contextmanager
def locked(out: Path, rank: int = 0) -> Iterator[Path]:
    """Refuse other writers to the file or folder `out`, and yield the working folder.

    Calls may nest. Each `rank` of a run has a folder of its own, and rank 0 is the writer.
    """
    path, name = Path(os.path.realpath(out)), f"{WORK}-{rank}" if rank else WORK
    beside = path.parent / f".{path.name}{name}"
    with unwinding_on_sigterm(), ExitStack() as stack:
        try:
            if not path.is_dir() or beside.exists():  # its writer may have made `out` since
                work = stack.enter_context(_holding(beside))
            if path.is_dir():
                work = stack.enter_context(_holding(path / name))
        except Timeout:
            raise InputError(
                f"{out} is in use by another writer. Wait for it to finish, or write elsewhere."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write {out}: {error.strerror}. Choose another place."
            ) from None
        yield work
        if not rank:  # those of a killed run that had more processes
            others = path.parent.glob(f"{glob.escape(beside.name)}-*")
            for other in (*others, *path.glob(f"{WORK}-*")):
                with suppress(OSError), _holding(other):
                    pass


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A path to write, which then takes the place and the permissions of the file at `path`."""
    with locked(path) as work, _drafting(work) as draft:
        new, path = draft / path.name, path.resolve()
        yield new
        flush(new)
        if path.exists():
            copy_access(path, new)
        new.replace(path)
        flush(path.parent)


@contextmanager
def replacing_entries(path: Path, marker: str, optional: Container[str]) -> Iterator[Path]:
    """A folder to fill, whose entries then replace their namesakes and the `optional` in `path`."""
    with locked(path) as work, _drafting(work) as draft:
        new, path = draft / _NEW, path.resolve()
        for part in _PARTS:
            (draft / part).mkdir()
        yield new
        for entry in (*new.rglob("*"), new):
            flush(entry)
        if work.parent != path:
            new.rename(path)
            flush(path.parent)
            return
        for entry in path.iterdir():
            if not (new / entry.name).exists():
                if entry.name in optional:
                    (draft / _OBSOLETE / entry.name).touch()
            elif entry.is_dir() and not os.access(entry, os.W_OK):
                raise InputError(f"Cannot write {entry}: it is read-only. Choose another place.")
        copy_access_within(path, new)
        (new / marker).rename(draft / _LAST / marker)
        for folder in (*draft.iterdir(), draft):
            flush(folder)
        with signals_deferred():
            draft.rename(work / _COMMITTED)
            flush(work)
            _move_into_place(work)


def settle(folder: Path) -> None:
    """Before reading `folder`: wait for the moves of a committed draft, or finish them."""
    deadline = time.monotonic() + _READER_TIMEOUT
    while os.path.lexists(folder / WORK / _COMMITTED):  # false, too, if we may not look
        try:
            with locked(folder):
                _move_into_place(folder.resolve() / WORK)
        except (InputError, OSError) as error:
            if time.monotonic() > deadline:
                raise InputError(
                    f"A save to {folder} was cut short. Nothing is lost: open it once as the user "
                    "who saved it, and the save is finished."
                ) from error
            time.sleep(0.02)


@contextmanager
def _holding(work: Path) -> Iterator[Path]:
    if work in _held.get():
        yield work
        return
    _refuse_links(work)
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / _LOCK, blocking=False)
    lock.acquire()
    token = _held.set(_held.get() | {work})
    try:
        _move_into_place(work)
        _clear(work)
        yield work
    finally:
        _held.reset(token)
        with signals_deferred():
            _clear(work)
            with suppress(OSError):
                (work / _LOCK).unlink()  # safe: filelock takes no lock on a file without a name
            lock.release()
            with suppress(OSError):  # the next writer may be in it already
                work.rmdir()


@contextmanager
def _drafting(work: Path) -> Iterator[Path]:
    (work / _DRAFT).mkdir(mode=0o700)
    try:
        yield work / _DRAFT
    finally:
        shutil.rmtree(work / _DRAFT, ignore_errors=True)


def _move_into_place(work: Path) -> None:
    """May be cut short and run again. The marker goes first and comes last, so it marks no mix."""
    folder, committed = work.parent, work / _COMMITTED
    if work.name != WORK or not os.path.lexists(committed):
        return
    _refuse_links(*(committed / part for part in _PARTS))
    new, last, obsolete = (list((committed / p).iterdir()) for p in (_NEW, _LAST, _OBSOLETE))
    for entry in (*last, *obsolete, *new):
        with suppress(FileNotFoundError):
            (folder / entry.name).rename(committed / _OLD / entry.name)
    for entry in (*new, *last):
        entry.rename(folder / entry.name)
    flush(folder)
    committed.rename(work / _DRAFT)  # to be deleted
    flush(work)


def _clear(work: Path) -> None:
    for name in (_DRAFT, SCRATCH):
        shutil.rmtree(work / name, ignore_errors=True)


def _refuse_links(*paths: Path) -> None:
    """A folder may come from anyone, and must not get files outside it moved or deleted."""
    for path in paths:
        if path.resolve() != path:
            raise OSError(0, f"{path} is a symbolic link")
