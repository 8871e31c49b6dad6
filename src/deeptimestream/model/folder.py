"""The model folder: its files, its format version, and the checks on reading one."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from deeptimestream.errors import InputError
from deeptimestream.evaluation.record import CURVES, Epoch, TrainingRecord, curves_csv
from deeptimestream.features.entities import Vocabularies
from deeptimestream.features.spec import FeatureSpec
from deeptimestream.features.vocabulary_file import load_vocabularies, save_vocabularies
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.files import load_log, load_table, save_index, save_log
from deeptimestream.nn.custom import BUILT_IN, CustomModules
from deeptimestream.nn.network import Network, feature_spec
from deeptimestream.settings import Settings
from deeptimestream.storage.disk import store_for
from deeptimestream.storage.folders import (
    ReplacedError,
    checksums,
    is_marked,
    reading,
    replacing,
    verify,
    version_of,
)
from deeptimestream.storage.outputs import locked

FORMAT = 2
MARKER = "dts-model.json"
PREDICTIONS = "test_predictions.parquet"


class Parts(NamedTuple):
    network: Network
    vocabularies: Vocabularies
    log: EventLog
    record: TrainingRecord
    test_predictions: pa.Table | pa.Buffer | None  # a table to write; when read, the mapped file


class _ModelManifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: int
    settings: Settings
    features: FeatureSpec | None = None  # format 1 has none
    span: tuple[int, int]
    own: dict[str, str] = {}  # the names of the user's own classes
    record: TrainingRecord
    checksums: dict[str, int]  # CRC-32 of each file that scoring needs


class _SavedRecord(TrainingRecord):
    """A record with the version of each folder that the model was loaded from or saved to.

    That is never stored. It is here because a record passes to every model made from this one.
    """

    versions: dict[Path, int | None]


def save_tensors(
    tensors: dict[str, Tensor], path: Path, notes: dict[str, str] | None = None
) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave 0600, whatever the umask
    try:
        save_file(tensors, path, notes)
    except SafetensorError as error:  # what it makes of a full disk
        raise OSError(f"Cannot write {path}: {error}") from None
    path.chmod(mode)


def save_parts(parts: Parts, path: Path, add_report: Callable[[Path], None]) -> TrainingRecord:
    """Write the model folder, and return the record that the model is to hold from now on."""
    with locked(path):
        now = version_of(path, MARKER)
        if now is not None and _versions(parts.record).get(path.resolve(), now) != now:
            raise InputError(
                f"{path} has been replaced since this model came from it, and saving would lose "
                "what was added. Load it again and repeat the update, or save to another folder."
            )
        with replacing(path, MARKER, optional=[PREDICTIONS]) as folder:
            write_parts(parts, folder)
            add_report(folder)
        return _with_version(parts.record, path, version_of(path, MARKER))


def _versions(record: TrainingRecord) -> dict[Path, int | None]:
    return record.versions if isinstance(record, _SavedRecord) else {}


def _with_version(record: TrainingRecord, folder: Path, version: int | None) -> TrainingRecord:
    versions = _versions(record) | {folder.resolve(): version}
    return _SavedRecord.model_construct(None, **dict(record) | {"versions": versions})


def write_parts(parts: Parts, folder: Path) -> None:
    network = parts.network
    save_tensors(network.state_dict(), folder / "weights.safetensors")
    save_vocabularies(parts.vocabularies, folder / "vocabularies.parquet")
    save_log(parts.log, folder / "log")
    manifest = _ModelManifest(
        format=FORMAT,
        settings=network.settings,
        features=network.spec,
        span=network.span,
        own=network.custom.names,
        record=parts.record,
        checksums=checksums(folder),
    )
    (folder / MARKER).write_text(manifest.model_dump_json(indent=2))
    save_index(parts.log, folder / "log", manifest.checksums)
    (folder / "metrics.json").write_text(json.dumps(parts.record.metrics, indent=2))
    (folder / CURVES).write_text(curves_csv(map(Epoch.figures, parts.record.curve)))
    if parts.test_predictions is not None:
        pq.write_table(parts.test_predictions, folder / PREDICTIONS)


def read_parts(folder: Path, custom: CustomModules = BUILT_IN) -> Parts:
    while True:
        with suppress(ReplacedError):
            return _read_version(folder, custom)


def _read_version(folder: Path, custom: CustomModules) -> Parts:
    if not is_marked(folder, MARKER):
        raise InputError(
            f"{folder} is not a model folder: it has no {MARKER}. `dts train` makes one."
        )
    with reading(folder, MARKER, FORMAT, "model folder", "train anew") as stored:
        try:
            parts = _read_parts(folder, _ModelManifest.model_validate(stored), custom)
        except SafetensorError as error:
            raise ValueError(error) from None
        record = _with_version(parts.record, folder, version_of(folder, MARKER))
        return parts._replace(record=record)


def _read_parts(folder: Path, manifest: _ModelManifest, custom: CustomModules) -> Parts:
    _check_custom(folder, manifest.own, custom)
    verify(folder, manifest.checksums)
    log = load_log(folder / "log", manifest.checksums)
    vocabularies = load_vocabularies(folder / "vocabularies.parquet")
    spec = manifest.features or feature_spec(
        manifest.settings, vocabularies, log.schema.labelled, format_1=True
    )
    network = Network(manifest.settings, spec, vocabularies, manifest.span, custom)
    try:
        network.load_state_dict(load_file(folder / "weights.safetensors"))
    except RuntimeError as error:
        if not custom.names:
            raise
        raise InputError(
            f"The weights in {folder} do not fit {' and '.join(custom.names.values())}. Pass "
            f"{' and '.join(manifest.own.values())} as at training. {' '.join(str(error).split())}"
        ) from None
    file = folder / PREDICTIONS
    predictions = pa.memory_map(str(file)).read_buffer() if file.is_file() else None
    record = _migrated(manifest.record, log) if manifest.format == 1 else manifest.record
    return Parts(network.eval(), vocabularies, log, record, predictions)


def _migrated(record: TrainingRecord, log: EventLog) -> TrainingRecord:
    """Format 1 did not count the events that `with_events` had appended."""
    if record.held_out_from is not None:  # they lie in the held-out period, and are known by that
        return record
    later = store_for(len(log)).where(lambda time: time > record.learned_until, log.time)
    return record.model_copy(update={"appended": len(log) - int(later[0]) if len(later) else 0})


def read_predictions(file: pa.Buffer) -> pa.Table:
    try:
        return load_table(file)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # the system's, such as a full disk
            raise
        raise InputError(
            f"The model's {PREDICTIONS} is damaged. Copy it again, or delete it."
        ) from error


def _check_custom(folder: Path, saved: dict[str, str], given: CustomModules) -> None:
    if saved.keys() != given.names.keys():
        arguments = "".join(f", {role}={name}" for role, name in saved.items())
        cause = "code of your own, which a folder never holds" if saved else "no code of your own"
        raise InputError(
            f"{folder} was trained with {cause}. Open it in Python: "
            f"dts.load({str(folder)!r}{arguments})."
        )
