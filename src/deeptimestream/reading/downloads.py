"""The public data sets, and downloads of the open ones from their publishers."""

import os
import tarfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pooch
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from deeptimestream.errors import InputError


@dataclass(frozen=True)
class PublicDataset:
    summary: str
    terms: str
    files: Mapping[str, str | None] = field(default_factory=dict)  # address: published checksum
    by_hand: str | None = None  # how to get a data set that has no open download


def _amazon(summary: str, *addresses: str) -> PublicDataset:
    return PublicDataset(summary, "McAuley et al., UCSD; cite", dict.fromkeys(addresses))


def _movielens(summary: str, name: str) -> PublicDataset:
    address = f"https://files.grouplens.org/datasets/movielens/{name}.zip"
    return PublicDataset(summary, "GroupLens; research use", {address: None})


def _kuairand(summary: str, name: str, md5: str) -> PublicDataset:
    address = f"https://zenodo.org/records/10439422/files/{name}.tar.gz"
    return PublicDataset(summary, "Kuaishou; CC BY-SA 4.0", {address: f"md5:{md5}"})


_2014 = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles"
_2018 = "https://mcauleylab.ucsd.edu/public_datasets/data/amazon_v2"
_2023 = "https://mcauleylab.ucsd.edu/public_datasets/data/amazon_2023/raw"

DATASETS = {
    "amazon-electronics": _amazon(
        "Reviews of 2014, 5-core: the paper's data set",
        f"{_2014}/reviews_Electronics_5.json.gz",
        f"{_2014}/meta_Electronics.json.gz",
    ),
    "amazon-beauty": _amazon(
        "Reviews of 2014, 5-core",
        f"{_2014}/reviews_Beauty_5.json.gz",
        f"{_2014}/meta_Beauty.json.gz",
    ),
    "amazon-2018-electronics": _amazon(
        "Reviews of 2018, 5-core",
        f"{_2018}/categoryFilesSmall/Electronics_5.json.gz",
        f"{_2018}/metaFiles2/meta_Electronics.json.gz",
    ),
    "amazon-2023-beauty": _amazon(
        "Reviews of 2023, with times in milliseconds",
        f"{_2023}/review_categories/All_Beauty.jsonl.gz",
        f"{_2023}/meta_categories/meta_All_Beauty.jsonl.gz",
    ),
    "ml-100k": _movielens("100,000 film ratings, with profiles", "ml-100k"),
    "ml-1m": _movielens("A million film ratings, with profiles", "ml-1m"),
    "ml-latest-small": _movielens("Recent film ratings", "ml-latest-small"),
    "kuairand-pure": _kuairand(
        "Short-video impressions", "KuaiRand-Pure", "0820331067a3784d9691136f772b35a7"
    ),
    "kuairand-1k": _kuairand(
        "Every impression of 1,000 users", "KuaiRand-1K", "6b0b9c8222d67fcd4c676218edca3f1f"
    ),
    "ebnerd": PublicDataset(
        "News impressions",
        "Ekstra Bladet; research use",
        by_hand="Accept the licence at https://recsys.eb.dk and unpack a bundle",
    ),
    "taobao": PublicDataset(
        "Shopping events of nine days",
        "Alibaba; needs a login",
        by_hand="Get UserBehavior.csv from https://tianchi.aliyun.com/dataset/649",
    ),
    "recbole": PublicDataset(
        "Any data set as RecBole's atomic files",
        "Those of its source",
        by_hand="Get its atomic files through https://github.com/RUCAIBox/RecSysDatasets",
    ),
}


def cache_folder() -> Path:
    return Path(os.environ.get("DTS_CACHE") or pooch.os_cache("deep-time-stream"))


def download(name: str, folder: Path | None = None) -> Path:
    """Fetch what the folder lacks, and return it, ready for `read_events`."""
    if name not in DATASETS:
        raise InputError(f"There is no data set {name!r}. Choose from {', '.join(DATASETS)}.")
    dataset = DATASETS[name]
    if dataset.by_hand:
        raise InputError(f"{name} has no open download. {dataset.by_hand}, then train on that.")
    folder = folder or cache_folder() / name
    pooch.get_logger().setLevel("WARNING")
    for address, checksum in dataset.files.items():
        file = address.rpartition("/")[2]
        try:
            with _Bar(file) as bar:
                downloader = _downloader(file, bar)
                pooch.retrieve(address, checksum, file, folder, _unpacker(file), downloader)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, tarfile.TarError) as error:
            if not isinstance(error, OSError):  # a damaged archive must not stay in the cache
                (folder / file).unlink(missing_ok=True)
            raise InputError(
                f"Could not download {address}: {error}. Try again, or put the file in {folder} "
                "by hand and repeat this command."
            ) from None
    return folder


def _downloader(file: str, bar: "_Bar") -> pooch.HTTPDownloader:
    def keep_packed(response: Any, **_: object) -> None:
        """Some servers call a .gz file's own compression an encoding, which would be undone."""
        if file.endswith(".gz"):
            response.raw.headers.pop("Content-Encoding", None)

    agent = f"deep-time-stream/{version('deep-time-stream')}"  # some hosts refuse the default
    headers = {"User-Agent": agent, "Accept-Encoding": "identity"}
    return pooch.HTTPDownloader(bar, 1 << 16, headers=headers, hooks={"response": keep_packed})


def _unpacker(file: str) -> pooch.Unzip | pooch.Untar | None:
    if file.endswith(".zip"):
        return pooch.Unzip(extract_dir="unpacked")
    return pooch.Untar(extract_dir="unpacked") if file.endswith(".tar.gz") else None


class _Bar:
    """A Rich progress bar behind the methods of tqdm that pooch calls."""

    def __init__(self, title: str) -> None:
        columns = (*Progress.get_default_columns(), DownloadColumn())
        self._progress = Progress(*columns, console=Console(stderr=True), transient=True)
        self._task = self._progress.add_task(title, total=None)
        self.total = 0

    def __enter__(self) -> "_Bar":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, size: int) -> None:
        self._progress.update(self._task, total=self.total or None, advance=size)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.stop()
