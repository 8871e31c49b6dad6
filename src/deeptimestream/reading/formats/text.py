"""Text files: decompression, decoding and lines of bounded length."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.reading.limits import MAX_LINE_BYTES

_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(pa.input_stream(path, compression="zstd")),
    ".zip": lambda path: _open_zipped(path),
}
_SAMPLE_BYTES = 8 << 20


def plain_name(path: Path) -> str:
    """The file's name in lower case, without the ending of its compression."""
    return (path.stem if path.suffix.lower() in _OPENERS else path.name).lower()


def open_bytes(path: Path) -> BinaryIO:
    opener = _OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def zipped_name(path: Path) -> str:
    """The name of the one file in a zip archive."""
    with zipfile.ZipFile(path) as archive:
        # macOS adds a hidden file for each.
        names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in "."]
    if len(names) != 1:
        raise InputError(
            f"{path} is an archive of {len(names)} files. Unpack it, and name the folder or files."
        )
    return names[0]


def _open_zipped(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # the file stays open until its member is closed
        try:
            return archive.open(zipped_name(path))
        except RuntimeError as error:  # a password, or a compression that Python lacks
            raise InputError(f"{path} cannot be opened: {error}. Unpack it first.") from None


def encoding_of(path: Path) -> str:
    with open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        for _ in range(1000):  # end on a whole character
            if sample[-1:].isascii():
                break
            sample += file.read(2)
    match = charset_normalizer.from_bytes(
        sample,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        threshold=100,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return match.encoding


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    with io.TextIOWrapper(open_bytes(path), encoding or encoding_of(path)) as file:
        while line := file.readline(MAX_LINE_BYTES + 1):
            if len(line) > MAX_LINE_BYTES:
                raise too_long(path)
            yield line.removeprefix("\ufeff").rstrip("\n")


def too_long(path: Path) -> InputError:
    return InputError(
        f"{path} has a line longer than {MAX_LINE_BYTES >> 20} MiB, the limit. Put each row on "
        "a line of its own, and check for a quote that is never closed."
    )
