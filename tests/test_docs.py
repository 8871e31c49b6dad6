"""The manual is true: its examples run, its links resolve, and its reference is whole."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import typer

import deeptimestream as dts
from deeptimestream.cli import app
from deeptimestream.model.folder import FORMAT
from deeptimestream.reading import write_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Servers, downloads and full-size data: only their options are checked.
NOT_RUN = re.compile(r"dts (serve|demo|datasets \w|train electronics)")


def examples(page):
    """Each Python block, and each `dts` line of a shell block: not pip, make or torchrun."""
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield language, code
        elif language == "sh":
            lines = code.replace("\\\n", "").splitlines()
            yield from ((language, line) for line in lines if line.startswith("dts "))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples take for granted."""
    folder = tmp_path_factory.mktemp("docs")
    world = dts.simulate(users=50, items=30, events=700).table()
    log = world.drop_columns("category").append_column("device", [["phone", "desk"] * 350])
    old, new = log[:600], log[600:]
    items = world.group_by(["item_id", "category"]).aggregate([])
    in_2027 = pc.add(old["timestamp"], pa.scalar(365 * 86_400, pa.duration("s")))
    tables = {
        "events.csv": old,
        "events/part.parquet": old,
        "items.csv": items,
        "items.parquet": items,
        "candidates.csv": new,
        "newer.csv": new,
        "today.parquet": new,
        "ratings.csv": old.append_column("rating", [[1, 4, 5] * 200]),
        "shop.csv": old.drop_columns("timestamp")
        .append_column("timestamp", in_2027)
        .append_column("event", [["view", "buy"] * 300]),
    }
    for name, table in tables.items():
        write_table(table, folder / name)
    log = dts.read_events(folder / "events.csv", items=items)
    dts.train(log, epochs=1, progress=False).save(folder / "model")
    return folder


@pytest.fixture
def quickly(monkeypatch):
    """One epoch, a small simulation and no pictures. Other tests look at what comes out."""
    of, simulate = dts.Settings.of, dts.simulate
    monkeypatch.setattr(dts.Settings, "of", lambda **values: of(**values | {"epochs": 1}))
    monkeypatch.setattr(
        dts, "simulate", lambda **more: simulate(50, 30, events=2_500, **more), raising=False
    )
    monkeypatch.setattr("deeptimestream.reports.model_report.model_report", lambda *_: "")


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_the_examples_of_a_page_run_in_order(page, files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])
    names = {"__name__": "example", "dts": dts, "model": dts.load("model")}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            words = shlex.split(code, comments=True)[1:] + ["--help"] * bool(NOT_RUN.match(code))
            assert not app(words, standalone_mode=False), code


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_relative_links_resolve(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_lists_the_settings_as_they_are():
    table = re.search(r"^\| Setting \|.*?\n.*?\n(.*?)\n\n", REFERENCE, re.MULTILINE | re.DOTALL)[1]
    listed = [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()]
    expected = []
    for name, field in dts.Settings.model_fields.items():
        default = "" if field.default is None else f"`{field.default}`".lower()
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        choices = " ".join(f"`{choice}`" for choice in choices)
        expected.append([f"`{name}`", default, choices, field.description])
    assert listed == expected


def test_the_reference_names_every_command_option_and_file(files):
    text = REFERENCE + (ROOT / "docs/serving.md").read_text(encoding="utf-8")  # has the limits
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`dts {name}" in REFERENCE
        options = {p.opts[0] for p in command.params if p.name not in dts.Settings.model_fields}
        assert [o for o in options if o.startswith("--") and f"`{o}" not in text] == []
    assert [name for name in dts.__all__ if name not in REFERENCE] == []
    assert [f.name for f in (files / "model").iterdir() if f"| `{f.name}" not in REFERENCE] == []
    assert f"The format version is {FORMAT}." in REFERENCE
