"""All that commands print. Results go to standard output, and the rest to standard error."""

import json
import sys
from collections.abc import Mapping

from pydantic import BaseModel

from deeptimestream.evaluation.record import Metrics
from deeptimestream.evaluation.tables import (
    NOT_CLICK_RATES,
    left_out_note,
    metrics_table,
    ranking_table,
)
from deeptimestream.terminal import printable


def show(text: object) -> None:
    print(printable(str(text), keep="\n\t"))


def show_json(value: object, indent: int | None = None) -> None:
    """Exact, and safe all the same: JSON spells out whatever is not printable ASCII."""
    plain = json.loads(value.model_dump_json()) if isinstance(value, BaseModel) else value
    print(json.dumps(plain, indent=indent))


def note(text: object) -> None:
    print(printable(str(text), keep="\n\t"), file=sys.stderr)


def format_metrics(parts: Mapping[str, Metrics], labelled: bool) -> str:
    tables = filter(None, [ranking_table(parts, labelled), metrics_table(parts, labelled)])
    lines = ["\n\n".join(map(str, tables))]
    if not labelled:
        lines += [left_out_note(*list(parts.items())[-1]), NOT_CLICK_RATES]
    return "\n".join(filter(None, lines))
