"""`dts demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from deeptimestream.cli.output import format_metrics, note, show, show_json
from deeptimestream.cli.reading import JsonFlag
from deeptimestream.errors import InputError
from deeptimestream.storage.folders import check_replaceable, checksum_of
from deeptimestream.storage.outputs import locked
from deeptimestream.units import HOUR, format_time

_LOG, _MODEL = "simulated_events.csv", "model"
# On the CPU, which has finished before a GPU has compiled its kernels.
_BRIEFLY: dict[str, Any] = {"epochs": 4, "refit": False, "device": "cpu"}
_CHECKSUMS = ".dts-demo"  # of the demo's files, so that a later demo replaces no others


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("demo"),
    as_json: JsonFlag = False,
) -> None:
    """Simulate a log, train on it with and without time, and rank for one user by day and night."""
    from deeptimestream.evaluation.metrics import rela_impr
    from deeptimestream.model.folder import MARKER
    from deeptimestream.reading import read_events, write_table
    from deeptimestream.simulation.simulator import END, simulate
    from deeptimestream.training.train import train

    files, checksums = [out / _LOG, out / _MODEL / MARKER], out / _CHECKSUMS
    check_replaceable(out / _MODEL, MARKER)
    with locked(out / _MODEL), locked(out / _LOG):
        _check_written_by_demo(files, checksums)
        events = simulate(drift=0, trends=0.3).table()
        log = read_events(events)
        note(f"Simulated {len(log):,} clicks. Each user has one topic by day and another by night.")
        note("Training DIN alone")
        base = train(log, dynamics="none", **_BRIEFLY)
        note("Training DIN with the time stream")
        model = train(log, **_BRIEFLY)
        model.save(out / _MODEL)
        write_table(events, out / _LOG)
        checksums.write_text(" ".join(str(checksum_of(file)) for file in files))

    results = {"DIN": base.metrics["test"], "DIN + time stream": model.metrics["test"]}
    if as_json:
        show_json(results, indent=2)
    else:
        user, categories = log.user_ids[0].as_py(), log.item_attributes["category"].to_pylist()
        topic = dict(zip(log.item_ids.to_pylist(), categories, strict=True))
        for time in (END + 9 * HOUR, END + 21 * HOUR):
            best = (f"{item} ({topic[item]})" for item, _ in model.rank(user, time / 1e6, top=4))
            show(f"{user} at {format_time(time)}: {', '.join(best)}")
        show(f"\n{format_metrics(results, labelled=False)}")
        gain = rela_impr(model.metrics["test"]["gauc"], base.metrics["test"]["gauc"])
        show(f"\nTime adds {gain:+.1f}% GAUC over the base model on this simulated log.")
    note(f"The report is {out / _MODEL / 'report.html'}")


def _check_written_by_demo(files: list[Path], checksums: Path) -> None:
    written = checksums.read_text().split() if checksums.is_file() else []
    for file in files:
        if file.exists() and str(checksum_of(file)) not in written:
            raise InputError(
                f"{file} is not as a demo left it, so it is not ours to replace. "
                "Give --out another folder."
            )
