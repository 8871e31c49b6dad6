"""Results go to standard output, and everything else to standard error."""

import sys
from collections.abc import Mapping

from deeptimestream.evaluation.tables import NOT_CLICK_RATES, metrics_table
from deeptimestream.record import Metrics


def note(text: str) -> None:
    print(text, file=sys.stderr)


def format_metrics(parts: Mapping[str, Metrics], labelled: bool) -> str:
    table = str(metrics_table(parts, labelled))
    return table if labelled else f"{table}\n{NOT_CLICK_RATES}"
