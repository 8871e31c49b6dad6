"""The product's own folders: written all at once, over nothing else, and checked when read."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
def replacing(path: Path, marker: str, optional: Container[str] = ()) -> Iterator[Path]:
    """A scratch folder that takes the place of `path` once it is whole and on disk.

    Files that the user has put in the old folder are carried over. The product's `optional`
    files are not, since they would describe the folder that is gone.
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
            flush(file)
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
            if entry.name not in optional and not (path / entry.name).exists():
                entry.rename(path / entry.name)
        shutil.rmtree(old)


def flush(file: Path) -> None:
    with file.open("r+b") as handle:
        os.fsync(handle.fileno())


@contextmanager
def reading(folder: Path, marker: str, newest: int, kind: str, fix: str) -> Iterator[Any]:
    """The JSON in `marker`. Whatever goes wrong within is reported as damage to the folder."""
    try:
        manifest = json.loads((folder / marker).read_bytes())
        if manifest["format"] > newest:
            raise InputError(
                f"{folder} has format {manifest['format']}, newer than this version's {newest}. "
                "Upgrade deep-time-stream."
            )
        yield manifest
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The {kind} {folder} is damaged ({cause}). Copy it again, or {fix}."
        ) from error


def checksums(folder: Path) -> dict[str, int]:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): checksum_of(file) for file in files}


def verify(folder: Path, expected: dict[str, int]) -> None:
    present = {file.relative_to(folder).as_posix() for file in folder.rglob("*")}
    for name, checksum in expected.items():
        if name not in present:
            raise ValueError(f"{name} is missing")
        if checksum_of(folder / name) != checksum:
            raise ValueError(f"{name} is not as it was saved")


def checksum_of(file: Path) -> int:
    checksum = 0
    with file.open("rb") as handle:
        while block := handle.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
