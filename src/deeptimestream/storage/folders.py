"""The product's own folders: written all at once, over nothing else, and checked when read."""

import json
import os
import zlib
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deeptimestream.errors import InputError
from deeptimestream.storage.outputs import WORK, replacing_entries, settle

RUN_INSIDE = "dts.run"  # the folder for checkpoints, where it cannot lie beside the output

# For each marker file, the other entries that the product writes. The rest is the user's.
_MANAGED = {
    "dts-model.json": (
        *("weights.safetensors", "vocabularies.parquet", "log", "metrics.json"),
        *("test_predictions.parquet", "curves.csv", "report.html"),
    ),
    "dts-prepared.json": ("log",),
    "events.sqlite": ("events.sqlite-wal", "events.sqlite-shm", "lock", "snapshot"),
}


class ReplacedError(InputError):
    """A folder was replaced while it was being read."""


def is_marked(folder: Path, marker: str) -> bool:
    """Whether `folder` holds `marker`, the file that identifies one kind of product folder."""
    return _stamp(folder, marker) is not None


def _stamp(folder: Path, marker: str) -> tuple[int, int] | None:
    """The marker's inode and time, which differ after each save. None if it is not there."""
    for _ in range(2):  # a save may take the marker away just after `settle`
        settle(folder)
        try:
            status = (folder / marker).stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError as error:
            raise _forbidden(folder) from error
        return status.st_ino, status.st_mtime_ns
    return None


def _forbidden(path: Path) -> InputError:
    return InputError(f"This user may not read {path}. Ask its owner for permission.")


def check_replaceable(path: Path, marker: str, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output folder if writing it would harm the `inputs`, or any other file."""
    if path.exists() and not is_marked(path, marker) and not _is_empty_folder(path):
        raise InputError(
            f"{path} already exists and has no {marker}, so it is not ours to replace. "
            "Choose a new or empty folder."
        )
    _check_place(path)
    for source in inputs:
        if _owner(source) == path.resolve():
            raise InputError(f"Writing {path} would replace {source}, an input. Choose another.")


def check_output_file(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output file that is one of the `inputs` or their files, under any name."""
    _check_place(path)
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"Cannot write {path}: it is a folder, pipe or device. Name a file.")
    for source in map(Path.expanduser, inputs):
        for entry in _managed_entries(source) or [source]:
            for file in filter(Path.is_file, (entry, *entry.rglob("*"))):
                if file.samefile(path):
                    raise InputError(
                        f"Writing {path} would replace {file}, an input. Choose another name."
                    )


def _check_place(path: Path) -> None:
    if owner := _owner(path):
        raise InputError(f"{path} lies among the files of {owner}. Choose another place.")
    real = Path(os.path.realpath(path))
    place = real if real.is_dir() else next(filter(Path.exists, real.parents))
    if real.is_symlink():
        raise InputError(f"Cannot write {path}: it is a symbolic link that leads to itself.")
    if not place.is_dir() or not os.access(place, os.W_OK):
        raise InputError(f"Cannot write {path}: {place} is not a folder that can be written to.")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(
        entry.name.startswith(WORK) or entry.name == RUN_INSIDE for entry in path.iterdir()
    )


def _managed_entries(folder: Path) -> list[Path]:
    markers = [marker for marker in _MANAGED if os.path.isfile(folder / marker)]  # noqa: PTH113
    return [folder / name for marker in markers for name in (marker, *_MANAGED[marker])]


def _owner(path: Path) -> Path | None:
    """The product's folder among whose own files `path` lies, by its name or through links."""
    for form in (os.path.realpath(path), os.path.abspath(path)):  # noqa: PTH100
        for entry in (Path(form), *Path(form).parents):
            if entry in _managed_entries(entry.parent):
                return entry.parent.resolve()
    return None


@contextmanager
def replacing(path: Path, marker: str, optional: Container[str] = ()) -> Iterator[Path]:
    """A draft folder whose contents take the place of those of `path` once they are on disk.

    Permissions, and files that the user has put in the folder, are kept. The product's `optional`
    files are not, since they would describe what is gone.
    """
    check_replaceable(path, marker)
    with replacing_entries(path, marker, optional) as draft:
        yield draft


def version_of(folder: Path, marker: str) -> int | None:
    """A number that changes when the folder's contents are replaced. None if it has none."""
    return checksum_of(folder / marker) if is_marked(folder, marker) else None


@contextmanager
def reading(folder: Path, marker: str, newest: int, kind: str, fix: str) -> Iterator[Any]:
    """The JSON in `marker`. Whatever goes wrong within is reported as damage to the folder."""
    try:
        with _unchanged(folder, marker):
            manifest = json.loads((folder / marker).read_bytes())
            if manifest["format"] > newest:
                raise InputError(
                    f"{folder} has format {manifest['format']}, newer than this version's "
                    f"{newest}. Upgrade deep-time-stream."
                )
            yield manifest
    except InputError:
        raise
    except PermissionError as error:
        raise _forbidden(error.filename or folder) from error
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The {kind} {folder} is damaged ({cause}). Copy it again, or {fix}."
        ) from error


@contextmanager
def _unchanged(folder: Path, marker: str) -> Iterator[None]:
    before = _stamp(folder, marker)
    try:
        yield
    finally:
        if _stamp(folder, marker) != before:
            raise ReplacedError(f"{folder} was replaced while it was being read. Try again.")


def checksums(folder: Path) -> dict[str, int]:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): checksum_of(file) for file in files}


def verify(folder: Path, expected: dict[str, int]) -> None:
    for name, checksum in expected.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
            raise ValueError(f"{name} is missing")
        if checksum_of(folder / name) != checksum:
            raise ValueError(f"{name} is not as it was saved")


def checksum_of(file: Path) -> int:
    checksum = 0
    with file.open("rb") as handle:
        while block := handle.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
