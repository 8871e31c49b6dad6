"""The `dts` command: arguments in, text out. Each command imports what it needs when it runs."""

import sys

import typer

from deeptimestream.cli import compare, demo, export, models, reading, serving, training
from deeptimestream.errors import InputError

app = typer.Typer(
    help="Deep Time-Stream: click-through prediction that knows what time it is.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    reading.inspect,
    training.prepare,
    training.train,
    training.update,
    models.evaluate,
    models.predict,
    models.rank,
    export.export,
    serving.serve,
    serving.events,
    reading.datasets,
):
    app.command()(command)
app.command(cls=compare.SpacedLists)(compare.compare)


def main() -> None:
    try:
        app(prog_name="dts")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
