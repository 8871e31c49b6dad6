"""The `dts` command: arguments in, text out. Each command imports what it needs when it runs."""

import errno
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
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        fix = ". Free some beside the output, or in TMPDIR, and try again." if is_full else ""
        print(f"Error: {error}{fix}", file=sys.stderr)
        sys.exit(2)
