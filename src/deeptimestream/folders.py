"""Writing a folder all at once, over nothing but an earlier folder of the same kind."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deeptimestream.errors import InputError


def check_replaceable(path: Path, marker: str) -> None:
    """`marker` is the file by which the product knows its own folders of this kind."""
    if path.exists() and not (path / marker).is_file() and (path.is_file() or any(path.iterdir())):
        raise InputError(
            f"{path} already exists and has no {marker}, so it is not ours to replace. "
            "Choose a new or empty folder."
        )
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {parent} is not a folder that can be written to.")


@contextmanager
def replacing(path: Path, marker: str) -> Iterator[Path]:
    """A scratch folder that takes the place of `path` once it is whole and on disk.

    Files that the user has put in the old folder are carried over.
    """
    check_replaceable(path, marker)
    path = path.resolve()
    new, old = (
        path.with_name(f".{path.name}.{age}-{uuid.uuid4().hex[:8]}") for age in ("new", "old")
    )
    new.mkdir(parents=True)
    try:
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if path.exists():
            path.rename(old)
        new.rename(path)
    except BaseException:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(new, ignore_errors=True)
        raise
    if old.exists():
        for entry in old.iterdir():
            if not (path / entry.name).exists():
                entry.rename(path / entry.name)
        shutil.rmtree(old)
