"""The `dts` command: arguments in, text out. Each command imports what it needs when it runs."""

import errno
import sys
import warnings

import typer

from deeptimestream.cli import compare, demo, export, models, reading, serving, training
from deeptimestream.cli.output import note
from deeptimestream.errors import InputError
from deeptimestream.storage.signals import unwinding_on_sigterm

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
        with unwinding_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            app(prog_name="dts")
    except (InputError, OSError) as error:
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        fix = ". Free some beside the output, or in TMPDIR, and try again." if is_full else ""
        note(f"Error: {error}{fix}")
        sys.exit(2)
