import functools
import json
import shutil
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import typer
from reading.helpers import HEADER, T0, events
from typer.testing import CliRunner

from deeptimestream.cli.reading import datasets, inspect
from deeptimestream.errors import InputError
from deeptimestream.reading import describe, read_events
from deeptimestream.reading.downloads import DATASETS, PublicDataset, download


def run(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_description_counts_what_is_there():
    table = events(
        user_id=["a", "a", "a", "a", "b"],
        item_id=[1, 1, 2, 1, 1],
        timestamp=[T0, T0, T0, T0 + 120, T0 + 60],
        label=[1, 0, 1, 1, 0],
    )
    log = read_events(table, users={"id": ["a", "idle"], "age": [1, 2]})
    found = describe(log)
    assert (found.events, found.users, found.items, found.click_rate) == (4, 2, 2, 0.75)
    assert (found.start.timestamp(), found.end.timestamp()) == (T0, T0 + 120)
    assert found.split.test_from.timestamp() == T0 + 120
    assert found.details.model_dump() == {
        "resolution": "minute",
        "ties": 1,
        "duplicates": 1,
        "histories": {"mean": 1.5, "median": 0, "p90": 3, "max": 3},
    }
    assert describe(log, short=True) == found.model_copy(update={"details": None})


def test_inspect_takes_the_reading_options(write):
    path = write(f"who,item,ts,stars,a,b,c,note\nu,i,{T0},5,x,y,z,-\nu,i,{T0},1,x,y,z,-\n")
    options = ["--user-col", "who", "--click-if", "stars>3", "--context", "a,b", "--context", "c"]
    understood = json.loads(run(inspect, path, *options, "--json"))["understood"]
    assert list(understood["context"]) == ["a", "b", "c"]
    assert understood["ignored"] == {"events": ["note"]}
    assert "1 (50.0%), where stars>3" in run(inspect, path, *options)


def test_the_options_load_no_heavy_library():
    code = "import sys, deeptimestream.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"duckdb", "pyarrow", "numpy", "torch"} & set(loaded)


class FussyHandler(SimpleHTTPRequestHandler):
    """Turns away the default agent of `requests`, and calls a .gz file gzip-encoded."""

    def do_GET(self):
        if "python-requests" in self.headers["User-Agent"]:
            return self.send_error(403)
        return super().do_GET()

    def end_headers(self):
        if self.path.endswith(".gz"):
            self.send_header("Content-Encoding", "gzip")
        super().end_headers()


@pytest.fixture
def publisher(write, tmp_path, monkeypatch):
    """Offer an archive from a local server as the data set `tiny`."""
    write(f"1\t2\t5\t{T0}\n", "source/tiny/u.data")
    for form in ("zip", "gztar"):
        shutil.make_archive(tmp_path / "site/tiny", form, tmp_path / "source")
    write("<html>Please log in</html>", "site/page.zip")
    write(f"{HEADER}\nu,i,{T0}\n", "site/events.csv.gz")
    handler = functools.partial(FussyHandler, directory=tmp_path / "site")
    monkeypatch.setenv("DTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def publish(file, checksum=None):
            address = f"http://127.0.0.1:{server.server_port}/{file}"
            monkeypatch.setitem(DATASETS, "tiny", PublicDataset("", "", {address: checksum}))

        yield publish
        server.shutdown()


@pytest.mark.parametrize("file", ["tiny.zip", "tiny.tar.gz", "events.csv.gz"])
def test_a_download_is_ready_to_read_and_cached(file, publisher, tmp_path):
    publisher(file)
    folder = run(datasets, "tiny").strip()
    assert len(read_events(folder)) == 1
    (tmp_path / "site" / file).unlink()
    assert json.loads(run(datasets, "tiny", "--json"))["folder"] == folder


@pytest.mark.parametrize(
    ("file", "checksum", "cause"),
    [("gone.zip", None, "404"), ("tiny.zip", "md5:" + "0" * 32, "MD5"), ("page.zip", None, "zip")],
)
def test_a_failed_download_leaves_nothing_in_the_cache(file, checksum, cause, publisher, tmp_path):
    publisher(file, checksum)
    with pytest.raises(InputError, match=cause):
        download("tiny")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_every_download_is_encrypted():
    assert all(url.startswith("https://") for each in DATASETS.values() for url in each.files)


def test_data_sets_are_listed_and_closed_ones_explained():
    assert [each["name"] for each in json.loads(run(datasets, "--json"))] == list(DATASETS)
    with pytest.raises(InputError, match=r"no open download.*UserBehavior"):
        download("taobao")
