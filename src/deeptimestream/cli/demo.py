"""`dts demo`."""

from pathlib import Path
from typing import Annotated

import typer

from deeptimestream.cli.output import format_metrics, note
from deeptimestream.errors import InputError
from deeptimestream.units import HOUR, format_time

_LOG = "simulated_events.csv"
_USER = 0


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("demo"),
) -> None:
    """Simulate a log, train on it with and without time, and rank for one user by day and night."""
    from deeptimestream.data.simulator import END, simulate
    from deeptimestream.evaluation.metrics import rela_impr
    from deeptimestream.reading import read_events, write_table
    from deeptimestream.training.train import train

    if out.is_file():
        raise InputError(f"{out} is a file. Give --out a folder.")
    out.mkdir(parents=True, exist_ok=True)
    simulation = simulate(drift=0, trends=0.3)
    write_table(simulation.table(), out / _LOG)
    log = read_events(out / _LOG)
    note(f"Simulated {len(log):,} clicks. Each user has one topic by day and another by night.")
    note("Training DIN alone")
    base = train(log, dynamics="none", epochs=4)
    note("Training DIN with the time stream")
    model = train(log, epochs=4)
    model.save(out / "model")

    user = log.user_ids[_USER].as_py()
    topic = dict(
        zip(log.item_ids.to_pylist(), log.item_attributes["category"].to_pylist(), strict=True)
    )
    for time in (END + 9 * HOUR, END + 21 * HOUR):
        best = model.rank(user, at=time / 1e6, top=4)
        print(f"{user} at {format_time(time)}:", ", ".join(f"{i} ({topic[i]})" for i, _ in best))
    results = {"DIN": base.metrics["test"], "DIN + time stream": model.metrics["test"]}
    print(f"\n{format_metrics(results, labelled=False)}")
    gain = rela_impr(model.metrics["test"]["gauc"], base.metrics["test"]["gauc"])
    print(f"\nTime adds {gain:+.1f}% GAUC over the base model on this simulated log.")
    note(f"The report is {out / 'model' / 'report.html'}")
