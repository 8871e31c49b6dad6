"""The report in a model's folder."""

import numpy as np
import pyarrow as pa

from deeptimestream.evaluation.held_out import staleness
from deeptimestream.evaluation.record import Metrics, TrainingRecord
from deeptimestream.evaluation.slices import sample_rows
from deeptimestream.evaluation.staleness import NO_TEST_PERIOD
from deeptimestream.evaluation.tables import left_out_note, metrics_table, model_name
from deeptimestream.nn.network import Network
from deeptimestream.reports import page
from deeptimestream.reports.interests import trace_interests
from deeptimestream.reports.page import Section
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.storage.arrow import plain, positions_in
from deeptimestream.units import format_time


def model_report(
    network: Network, dataset: Dataset, record: TrainingRecord, predictions: pa.Table | None
) -> str:
    settings, labelled = network.settings, dataset.label is not None
    name = model_name(settings.base, settings.dynamics)
    summary = (
        f"It has learned from events up to {format_time(record.learned_until)}. To see what time "
        "adds over the base model alone, and over popularity, run “dts compare”."
    )
    sections = [
        _results(record, labelled),
        *page.ranking_sections(_parts(record), labelled, marked="test"),
        page.interests_section(name, trace_interests(network, dataset)),
        _frozen(name, network, dataset, record),
        page.curves_section("Learning curves", {name: [record.curve]}, dataset, settings),
        *_diagnoses(name, network, dataset, record, predictions),
    ]
    return page.render(f"Model: {name}", summary, dataset, settings.model_dump(), sections)


def _parts(record: TrainingRecord) -> dict[str, Metrics]:
    return {"validation": record.metrics["valid"], "test": record.metrics["test"]}


def _results(record: TrainingRecord, labelled: bool) -> Section:
    parts = _parts(record)
    table = metrics_table(parts, labelled, marked="test")
    left_out = left_out_note("test", parts["test"])
    if "update" in record.metrics:
        text = (
            "This model has been updated. The test figures are from before it learned their rows. "
            "The validation figures and the learning curves are those of its first training."
        )
        return Section("Results", f"{text} {left_out}", table)
    train = record.metrics["train"]
    text = (
        f"Epoch {record.best_epoch} of {train['epochs']} was chosen on validation. Training took "
        f"{train['seconds']:,.1f} s for {train['samples']:,} samples."
    )
    if record.held_out_from is None:
        text += " The test figures are from before the model went on to learn the test part."
    return Section("Results", f"{text} {left_out}", table)


def _frozen(name: str, network: Network, dataset: Dataset, record: TrainingRecord) -> Section:
    advice = "“dts evaluate --frozen” measures it on newer events."
    if not network.settings.has_test_period:
        return Section(page.FROZEN, f"Not measured. {NO_TEST_PERIOD} {advice}")
    found = record.staleness
    if record.held_out_from is not None:
        found = staleness(network, dataset, record.held_out_from)
    if found is None:
        return Section(page.FROZEN, f"Not measured: the model has learned its test part. {advice}")
    note = ""
    if found.events < found.of_events:
        note = f" From a sample of {found.events:,} of the {found.of_events:,} events since then."
    return page.frozen_section({name: (found.live, found.frozen)}, found.since, note)


def _diagnoses(
    name: str,
    network: Network,
    dataset: Dataset,
    record: TrainingRecord,
    predictions: pa.Table | None,
) -> list[Section]:
    if predictions is None:
        text = "Not shown: the model's folder had no test_predictions.parquet."
        return [Section("Calibration, and accuracy by kind of row", text)]
    some, log = predictions.take(sample_rows(len(predictions), page.ROWS_DRAWN)), dataset.log
    label = some["label"].to_numpy()
    event = np.cumsum(label) if dataset.label is None else np.arange(len(label))
    time = some["timestamp"].cast(pa.int64()).to_numpy()
    user = dataset.visitors(positions_in(log.user_ids, plain(some["user_id"])), event)
    rows = Candidates(user, positions_in(log.item_ids, plain(some["item_id"])), time)
    weight = some["weight"].to_numpy() if "weight" in some.column_names else None
    new_after = None
    if record.held_out_from is None:  # every item has an embedding by now, so go by their ages
        new_after = int(rows.time.min()) - 1 if "update" in record.metrics else network.span[1]
    return page.diagnosis_sections(
        dataset,
        Samples(rows, label, weight),
        {name: [some["score"].to_numpy()]},
        page.sampling_note(len(some), len(predictions)),
        new_after,
    )
