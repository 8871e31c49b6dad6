"""The logs and protocols that the benchmarks run on, by name.

The data folder holds `amazon-beauty/events.csv.gz`, `ebnerd/impressions.parquet`,
`tmall/events.csv.gz`, `yoochoose/`, `ml-100k/`, and `kuairand/` with KuaiRand-Pure's log, user
table and video table. Simulated logs need no folder.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import deeptimestream as dts
from deeptimestream.sampling.dataset import Dataset


@dataclass(frozen=True)
class NamedLog:
    path: str | None  # within the data folder; None if the log is simulated
    options: dict[str, Any] = field(default_factory=dict)  # of `read_events`, or of `simulate`
    protocol: dict[str, Any] = field(default_factory=dict)  # fields of `Settings`

    def read(self, data: Path | None = None) -> dts.EventLog:
        if self.path is None:
            return dts.simulate(**self.options).log
        if data is None or not (data / self.path).exists():
            raise SystemExit(f"This log is read from DIR/{self.path}. Name DIR with --data.")
        return dts.read_events(data / self.path, **self.options)

    def dataset(self, data: Path | None = None, **settings: Any) -> Dataset:
        return Dataset(self.read(data), dts.Settings.of(**self.protocol | settings))


_BEAUTY = "amazon-beauty/events.csv.gz"
_TINY = {"users": 100, "items": 60, "events": 3_000}

LOGS = {
    "beauty-paper": NamedLog(_BEAUTY, protocol={"protocol": "paper"}),
    "beauty": NamedLog(_BEAUTY),
    "beauty-concurrent": NamedLog(_BEAUTY, protocol={"negatives": "concurrent"}),
    "ebnerd": NamedLog("ebnerd/impressions.parquet", {"context": ["device"]}),
    "ebnerd-slate": NamedLog(
        "ebnerd/impressions.parquet", {"context": ["device"]}, {"slate": True}
    ),
    "kuairand": NamedLog("kuairand", {"context": ["tab"]}),
    "tmall": NamedLog("tmall/events.csv.gz", {"event_col": "event", "target": "buy"}),
    "yoochoose": NamedLog("yoochoose"),
    "movielens": NamedLog("ml-100k"),
    "simulated-rhythm": NamedLog(None, {"drift": 0, "trends": 0}),
    # These two only show that a script runs.
    "simulated-tiny": NamedLog(None, _TINY),
    "simulated-tiny-impressions": NamedLog(None, _TINY | {"impressions": True}),
}


def add_log_arguments(parser: argparse.ArgumentParser, default: str = "beauty") -> None:
    """Adds `log` and `--data`, for `LOGS[arguments.log].dataset(arguments.data)`."""
    parser.add_argument("log", nargs="?", choices=LOGS, default=default, help="log and protocol")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of real logs")
