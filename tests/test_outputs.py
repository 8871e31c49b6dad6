"""Replacing a folder or a file, under signals, other writers and other users."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from deeptimestream.errors import InputError
from deeptimestream.storage import outputs
from deeptimestream.storage.folders import check_output_file, is_marked, reading, replacing
from deeptimestream.storage.outputs import locked, replacing_file

OLD = {"marker": '{"format": 0}', "log/a": "old", "log/b": "old", "weights": "old", "extra": "old"}
NEW = {"marker": '{"format": 1}', "log/a": "new", "log/c/d": "new", "weights": "new"}
MINE = {"notes/today": "mine"}

# Sends itself a signal just before its n-th change to the disk.
STOPPED = f"""
import itertools, os, sys
from pathlib import Path
from deeptimestream.storage.folders import replacing

number, nth, changes = int(sys.argv[1]), int(sys.argv[2]), itertools.count()

def stop(event, _):
    if event in ("os.rename", "shutil.rmtree") and next(changes) == nth:
        os.kill(os.getpid(), number)

sys.addaudithook(stop)
with replacing(Path("out"), "marker", ["extra"]) as draft:
    for name, text in {NEW}.items():
        (draft / name).parent.mkdir(exist_ok=True)
        (draft / name).write_text(text)
"""


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fill(Path("out"), OLD | MINE)


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def save(folder):
    with replacing(folder, "marker", ["extra"]) as draft:
        fill(draft, NEW)


def visible(folder):
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return {str(f): (folder / f).read_text() for f in files if not str(f).startswith(".")}


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("exists", [True, False])
def test_a_signal_at_any_step_leaves_the_old_or_the_new_whole(out, number, exists):
    old, new = (OLD | MINE, NEW | MINE) if exists else ({}, NEW)
    seen = []
    for nth in count():
        shutil.rmtree(out)
        fill(out, old)
        status = subprocess.run([sys.executable, "-c", STOPPED, str(number.value), str(nth)])
        if not status.returncode:
            break
        assert status.returncode == -number
        assert number == signal.SIGKILL or not list(Path().rglob(".*"))
        assert visible(out) in (old, new) or not (out / "marker").exists()
        assert is_marked(out, "marker") == out.exists()
        seen.append(visible(out))
        save(out)
        assert (visible(out), list(Path().rglob(".*"))) == (new, [])
    assert seen == [old] * seen.count(old) + [new] * seen.count(new)
    assert (seen[0], seen[-1]) == (old, new)


def test_everything_is_synced_before_the_old_contents_go(out, monkeypatch):
    synced = []
    monkeypatch.setattr(
        outputs, "flush", lambda path: synced.append((path.name, any(out.rglob("extra"))))
    )
    save(out)
    assert {name for name, old_is_there in synced if old_is_there} >= {
        *("marker", "weights", "log", "a", "c", "d", "out")
    }


def test_each_entry_keeps_its_access_and_a_new_one_takes_after_its_neighbours(out):
    for name, mode in {".": 0o2750, "log": 0o710, "log/a": 0o600, "weights": 0o664}.items():
        if os.geteuid() == 0:
            os.chown(out / name, 1234, 5678)
        (out / name).chmod(mode)
    before = {name: access(out / name) for name in (".", "log", "log/a", "weights", "marker")}
    with replacing(out, "marker") as draft:
        assert any(access(folder)[2] & 0o077 == 0 for folder in draft.parents[:2])
        fill(draft, NEW)
    assert {name: access(out / name) for name in before} == before
    assert (access(out / "log/c"), access(out / "log/c/d")) == (before["log"], before["log/a"])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to change groups")
def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(out, monkeypatch):
    os.chown(out / "weights", -1, 5678)
    (out / "weights").chmod(0o664)
    monkeypatch.setattr(os, "chown", lambda *_: None)
    with replacing_file(out / "weights") as draft:
        draft.write_text("new")
    assert access(out / "weights")[2] == 0o644


def test_a_link_to_a_folder_stays_a_link_and_shares_its_lock(out):
    Path("link").symlink_to(out)
    lock = "from deeptimestream.storage.outputs import *\nwith locked(Path('out')): pass"
    with locked(Path("link")):
        other = subprocess.run([sys.executable, "-c", lock], capture_output=True, text=True)
        save(Path("link"))
    assert "in use by another writer" in other.stderr
    assert (Path("link").is_symlink(), visible(out)) == (True, NEW | MINE)


def test_what_other_ranks_of_a_killed_run_left_is_cleared(out):
    fill(Path(), {".out.dts-work-3/scratch/a": "", "out/.dts-work-1/scratch/a": ""})
    save(out)
    assert not list(Path().rglob(".*"))


def test_a_working_folder_that_is_a_link_is_not_followed(out):
    elsewhere = fill(Path("elsewhere"), {"scratch/a": "mine"})
    (out / outputs.WORK).symlink_to(elsewhere.resolve())
    with pytest.raises(InputError, match="symbolic link"):
        save(out)
    assert visible(elsewhere) == {"scratch/a": "mine"}


def test_a_pipe_is_never_replaced(out):
    os.mkfifo("pipe.csv")
    with pytest.raises(InputError, match="pipe"):
        check_output_file(Path("pipe.csv"))


def test_a_file_that_may_not_be_read_is_not_called_damaged(out):
    with pytest.raises(InputError, match="may not read out/weights"):  # noqa: SIM117
        with reading(out, "marker", 1, "folder", "make it anew"):
            raise PermissionError(13, "Permission denied", "out/weights")
