"""Results go to standard output, and everything else to standard error."""

import sys
from collections.abc import Mapping
from typing import Any


def note(text: str) -> None:
    print(text, file=sys.stderr)


def format_metrics(rows: Mapping[str, Mapping[str, Any]], labelled: bool) -> str:
    columns = {"gauc": "GAUC", "auc": "AUC", "log_loss": "log loss"}
    if labelled:
        columns["calibration"] = "calibration"
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{title:>13}" for title in [*columns.values(), "rows"])]
    for name, metrics in rows.items():
        cells = ["n/a" if metrics[key] is None else f"{metrics[key]:.4f}" for key in columns]
        cells.append(f"{metrics['rows']:,}")
        lines.append(f"{name:<{width}}" + "".join(f"{cell:>13}" for cell in cells))
    if not labelled:
        lines.append("Negatives were sampled, so scores rank items but are not click rates.")
    return "\n".join(lines)
