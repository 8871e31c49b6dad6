"""The model folder: its files, its format version, and the checks on reading one."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from deeptimestream.data.entities import Vocabularies
from deeptimestream.data.log import EventLog
from deeptimestream.data.storage import load_log, load_vocabularies, save_log, save_vocabularies
from deeptimestream.errors import InputError
from deeptimestream.network import Network
from deeptimestream.record import Record
from deeptimestream.settings import Settings

FORMAT = 1
MARKER = "dts-model.json"
PREDICTIONS = "test_predictions.parquet"


class Parts(NamedTuple):
    network: Network
    vocabularies: Vocabularies
    log: EventLog
    record: Record
    test_predictions: pa.Table | None


class _Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: int
    settings: Settings
    span: tuple[int, int]
    record: Record
    checksums: dict[str, int]  # CRC-32 of each file that scoring needs


def write_parts(parts: Parts, folder: Path) -> None:
    network = parts.network
    save_file(network.state_dict(), folder / "weights.safetensors")
    save_vocabularies(parts.vocabularies, folder / "vocabularies.parquet")
    save_log(parts.log, folder / "log")
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    manifest = _Manifest(
        format=FORMAT,
        settings=network.settings,
        span=network.span,
        record=parts.record,
        checksums={file.relative_to(folder).as_posix(): _checksum(file) for file in files},
    )
    (folder / MARKER).write_text(manifest.model_dump_json(indent=2))
    (folder / "metrics.json").write_text(json.dumps(parts.record.metrics, indent=2))
    if parts.test_predictions is not None:
        pq.write_table(parts.test_predictions, folder / PREDICTIONS)


def read_parts(folder: Path) -> Parts:
    if not (folder / MARKER).is_file():
        raise InputError(
            f"{folder} is not a model folder: it has no {MARKER}. `dts train` makes one."
        )
    try:
        return _read_parts(folder)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The model folder {folder} is damaged ({cause}). Copy it again, or train anew."
        ) from error


def _read_parts(folder: Path) -> Parts:
    stored = json.loads((folder / MARKER).read_bytes())
    if stored["format"] > FORMAT:
        raise InputError(
            f"{folder} has format {stored['format']}, newer than this version's {FORMAT}. "
            "Upgrade deep-time-stream."
        )
    manifest = _Manifest.model_validate(stored)
    present = {file.relative_to(folder).as_posix() for file in folder.rglob("*")}
    for name, checksum in manifest.checksums.items():
        if name not in present:
            raise ValueError(f"{name} is missing")
        if _checksum(folder / name) != checksum:
            raise ValueError(f"{name} is not as it was saved")
    log, vocabularies = load_log(folder / "log"), load_vocabularies(folder / "vocabularies.parquet")
    network = Network(manifest.settings, log.schema, vocabularies, manifest.span)
    network.load_state_dict(load_file(folder / "weights.safetensors"))
    predictions = pq.ParquetFile(folder / PREDICTIONS).read() if PREDICTIONS in present else None
    return Parts(network.eval(), vocabularies, log, manifest.record, predictions)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as handle:
        while block := handle.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
