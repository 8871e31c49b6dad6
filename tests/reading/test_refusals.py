"""Bad or ambiguous input stops with its cause, and is never dropped or misread."""

import gzip

import pytest
import xlsxwriter
from reading.helpers import HEADER, T0, events

from deeptimestream.errors import InputError
from deeptimestream.reading import read_events
from deeptimestream.reading.limits import MAX_CELL_VALUES, MAX_COLUMNS, MAX_LINE_BYTES

ROW = f"u,i,{T0}"
FILES = {
    "is empty": "\n\n",
    "has no rows": f"{HEADER}\n",
    "no time column.*--time-col": "user,item,when\nu,i,1\n",
    "not a header": "just some words\n",
    "could be the time.*--time-col": "user,item,time,ts\nu,i,1,2\n",
    "repeats a column": f"{HEADER},User ID\n{ROW},v\n",
    "row 2, column 'item_id': the cell is empty": f"{HEADER}\n{ROW}\nu,,{T0}\n",
    "row 1, column 'item_id': the cell is empty": f"{HEADER},note\n,,,kept\n",
    "'2' is not 0/1.*--click-if": f"{HEADER},label\n{ROW},1\n{ROW},2\n",
    "'bought' holds only 0 and 1.*--no-label": f"{HEADER},bought\n{ROW},1\n{ROW},0\n",
    "line 4: .* has 5 cells for 3": f"{HEADER}\n{ROW}\n{ROW}\n" + f"{ROW},a,b\n" * 50,
    "line 2: .* has 2 cells for 3": f"{HEADER}\nu,i\n{ROW}\n",
    "quote .* is not closed": f'{HEADER},note\n{ROW},"5 inch\n{ROW},b\n{ROW},c\n',
    "lost digits": f"{HEADER}\n1.23457E+15,i,{T0}\n",
    "columns, and the limit": HEADER + "".join(f",c{i}" for i in range(MAX_COLUMNS)),
    "line longer than": f"{HEADER}\n" + "x" * (MAX_LINE_BYTES + 1),
    "longer than 4 MiB": f"{HEADER}\n" + f"{ROW}\n" * 200 + "x" * 3 * MAX_LINE_BYTES,
}


@pytest.mark.parametrize("message", FILES)
def test_bad_files(message, write):
    with pytest.raises(InputError, match=message):
        read_events(write(FILES[message]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user_col": "who"}, "no column 'who'.*'user_id'"),
        ({"user_col": "item_id"}, "two roles"),
        ({"context": ["Label"]}, "give the label away"),
        ({"context": ["stars"], "click_if": "stars > 3"}, "give the label away"),
        ({"context": ["timestamp"]}, "already the time"),
        ({"no_label": True, "click_if": "stars > 3"}, "only one of"),
        ({"click_if": "stars > 9"}, "holds for no row"),
        ({"keep_if": "stars > 9"}, "no row with --keep-if"),
        ({"keep_if": "user_id > 1"}, "'u0' is not a number"),
        ({"keep_if": "1=1; DROP TABLE events"}, "Cannot read --keep-if"),
        ({"keep_if": "stars > 3 and"}, "Cannot read --keep-if"),
        ({"keep_if": ""}, "Cannot read --keep-if"),
        ({"timezone": "Mars/Olympus"}, "Unknown time zone"),
        ({"date_order": "dmy"}, "day-first"),
        ({"memory_limit": "lots"}, "--memory-limit"),
        ({"numeric": ["price"]}, "'price', which is neither"),
        ({"item_columns": ["price"]}, "add --items"),
        ({"items": {"item_id": ["i0", "i0"], "size": [1, 2]}}, "2 rows for item 'i0'"),
        ({"items": {"item_id": ["0"], "size": [1]}}, "No id in .* matches"),
        ({"users": {"name": ["u0"], "age": [1]}}, "no user id column"),
        ({"items": {"id": ["i0"], "price": ["1,234"]}}, "--decimal"),
        ({"items": {"id": ["i0"], "tags": ["a|" * (MAX_CELL_VALUES + 1)]}}, "more than 1,000"),
        ({"items": {"id": ["i0"], "price": ["low"]}, "numeric": ["price"]}, "'low' is not a"),
        ({"items": 3}, "Cannot read the items table"),
        ({"items": "missing.csv"}, "does not exist"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        read_events(events(label=[0, 1], stars=[2, 5]), **options)


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.csv.bz2", "a.csv.zst", "a.jsonl"])
def test_a_file_that_is_not_what_its_name_says(name, write):
    with pytest.raises(InputError, match=name):
        read_events(write(f"{HEADER}\n{ROW}\n", name))


def test_a_download_cut_short(tmp_path):
    rows = "".join(f"u{i},i,{T0}\n" for i in range(600_000))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(f"{HEADER}\n{rows}".encode(), 1)[:-100])
    with pytest.raises(InputError, match="cannot be read"):
        read_events(tmp_path / "a.csv.gz")


def test_files_must_agree_on_labels(write):
    files = [write(f"{HEADER},click\n{ROW},0\n", "a.csv"), write(f"{HEADER}\n{ROW}\n", "b.csv")]
    with pytest.raises(InputError, match=r"a\.csv has a label and .*b\.csv has none"):
        read_events(files)
    with pytest.raises(InputError, match="given twice"):
        read_events([files[0], files[0]])


def test_a_hidden_label_is_found_across_files(write):
    files = [
        write(f"{HEADER},bought\n{word}{ROW},{word}\n", f"{word}.csv") for word in ("yes", "no")
    ]
    with pytest.raises(InputError, match="--label-col 'bought'"):
        read_events(files)
    assert read_events(files, label_col="bought").label.tolist() == [1, 0]
    assert read_events(files, no_label=True).label is None


def test_context_that_follows_the_item_needs_real_negatives():
    table = events(brand=[f"b{i % 5 // 2}" for i in range(60)], hour=[i % 7 for i in range(60)])
    with pytest.raises(InputError, match="brand is a property of the item"):
        read_events(table, context=["brand"])
    assert list(read_events(table, context=["hour"]).schema.context) == ["hour"]
    assert len(read_events(table | {"label": [0, 1] * 30}, context=["brand"])) == 60


def test_a_stray_cell_is_refused_before_the_sheet_is_loaded(tmp_path):
    for name, stray in ("formatted.xlsx", None), ("stray.xlsx", " "):
        with xlsxwriter.Workbook(tmp_path / name) as book:
            tab = book.add_worksheet()
            tab.write_row(0, 0, HEADER.split(","))
            tab.write_row(1, 0, ROW.split(","))
            tab.write("J1048576", stray, book.add_format({"bold": True}))
    assert len(read_events(tmp_path / "formatted.xlsx")) == 1
    with pytest.raises(InputError, match="column J and row 1,048,576"):
        read_events(tmp_path / "stray.xlsx")


def test_a_side_table_column_has_a_limit(monkeypatch):
    monkeypatch.setattr("deeptimestream.reading.side_tables.MAX_SIDE_COLUMN_BYTES", 100)
    with pytest.raises(InputError, match=r"'plot', the limit.*--item-columns"):
        read_events(events(), items={"id": ["i0"], "plot": ["x" * 200]})
