"""A table gives the rows and the NaNs that pandas gives a script, and numbers that stay text do not pass."""

import datetime
from decimal import Decimal

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from whynan.commands.inspect import inspect_file
from whynan.commands.scan import scan
from whynan.errors import UsageError

NAN = float("nan")
CLEAN = "city,price,rooms\nOslo,1.5,2\nBern,,3\nRiga,2.25,4\nGraz,3.5,1\n"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


def check(path, **options):
    return scan(path, workers=0, progress=False, **options)


def inspect(path, key=None):
    return inspect_file(path, key, "auto", everything=False, ascii_only=True)


def nan_rows(path):
    """The rows by field, once `inspect` is known to count as many NaNs."""
    rows = {each.field[4:]: each.indices for each in check(path).findings if each.kind == "non-finite"}
    assert sum(tensor["nans"] for tensor in inspect(path).document["tensors"]) == sum(map(len, rows.values()))
    return rows


AS_SAVED = {
    "clean": CLEAN,
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "bars": CLEAN.replace(",", "|"),
    "blank lines": "\n" + CLEAN.replace("Riga", "\n\nRiga") + "\n",
    "empty rows above the header": "\n,,\n" + CLEAN,
    "NA": CLEAN.replace(",,", ",NA,"),
    "spaces": CLEAN.replace(",", ", "),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(saved, form):
    path = saved(AS_SAVED[form])
    result = check(path)
    assert (result.scanned, nan_rows(path), result.unread) == (4, {'["price"]': (1,)}, ())
    assert result.notes == ("These columns hold no numbers and were left out: city.",)
    assert inspect(path).document["tensors"][0]["finite_range"] == (1.5, 3.5)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,2\n,\n3.5,4\n4.5,\n",
        "a,b\n1.5,2\n3.5,4\n,\n,\n",
        "a,b,\n1.5,2,\n3.5,4,\n",
        "x,x ,y\n,1,2\n2,2,3\n",
        'y\n1.5\n""\n2.5\n',
        '0\n1.5\n""\n2.5\n',
        ",y\n0,1.5\n1,\n2,2.5\n3,3.5\n",
        ",0\n0,1.5\n1,\n2,2.5\n3,3.5\n",
        ",0,1\n7,1.5,2.5\n9,3.5,\n",
        "0,1\n1.5,2.5\n3.5,\n",
        ",2019,2020\n0,1.5,2.5\n1,3.5,\n",
        "country,2019,2020\nPeru,15,25\nChad,35,\n",
        ",city,x\n0,Oslo,\n1,Bern,1.5\n",
        "flag,x\nTrue,1\n,2\nFalse,3\n",
    ],
)
def test_rows_and_columns_are_those_of_read_csv(saved, text):
    path = saved(text)
    table = pandas.read_csv(path)
    expected = {f'["{name}"]': tuple(np.flatnonzero(cells.isna())) for name, cells in table.items() if cells.hasnans}
    assert (check(path).scanned, nan_rows(path)) == (len(table), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("nan,1\n2,3\n", {'["0"]': (0,)}),
        (",1,2\n3,4,5\n6,7,8\n", {'["0"]': (0,)}),
        ("1.5,nan,2.5\n3.5,nan,4.5\n", {'["1"]': (0, 1)}),
        ("1.5,,\n2.5,1,2\n3.5,3,4\n4.5,5,6\n", {'["1"]': (0,), '["2"]': (0,)}),
        (",\n1,2\n", {'["0"]': (0,), '["1"]': (0,)}),
        ('""\n1.5\n', {'["0"]': (0,)}),
        ("0\n1\n1\n", {}),
        ("nan,0\n1.5,1\n", {'["0"]': (0,)}),
        ("NA,1.5e-03\n1.5,2.5e-03\n", {'["0"]': (0,)}),
        (",setosa\n4.9,setosa\n", {'["0"]': (0,)}),
        ("nan,missing\n1.5,2\n2.5,3\n", {'["0"]': (0,)}),
        ("Oslo,nan,2\nBern,1.5,3\n", {'["1"]': (0,)}),
        ("5.1,3.5,setosa\n4.9,,setosa\n", {'["1"]': (1,)}),
    ],
)
def test_the_first_row_of_a_table_without_names_is_data(saved, text, expected):
    path = saved(text)
    assert (check(path).scanned, nan_rows(path)) == (text.count("\n"), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(CLEAN.replace("\n", ",\n"), "Each line ends with a separator"), (CLEAN + ",,\n,,\n", "2 rows, first in row 4")],
)
def test_nans_that_come_from_saving_get_their_cause(saved, text, cause):
    path = saved(text)
    assert cause in check(path).notes[0] and cause in inspect(path).document["notes"][0]
    assert cause in check(path.parent).notes[0]


@pytest.mark.parametrize(
    "cell", ["#DIV/0!", "?", "missing", "1,234.5", "\uff11\uff12", "12 kg", "$3", "40%", "2,25", "tensor(nan)"]
)
def test_text_among_numbers_is_unread_and_hides_no_nan(saved, cell):
    path = saved(f'x,y\n0.5,1\n"{cell}",2\n,3\n0.7,4\n')
    result = check(path)
    assert [(finding.kind, finding.indices) for finding in result.findings] == [("non-finite", (2,))]
    assert f"has {cell!r} in row 1" in result.unread[0]
    assert inspect(path).document["unread"] == ["x"] and nan_rows(path) == {'["x"]': (2,)}


@pytest.mark.parametrize(
    "cells",
    [
        ["1,234", "12,345", "1,234,567"],
        ["\uff11\uff0e\uff15", "\uff12", "\uff13"],
        ["#DIV/0!", "#DIV/0!", "#VALUE!"],
        ["?", "?", "?", "?", "1.5", "2.5"],
        ["[0.5, nan]", "[1. 2.]", "[[1, 2]]"],
        ["70 80 82 72", "1 2 3 4", "5 6 7 8"],
    ],
)
def test_unread_numbers_fail_unless_the_user_leaves_them_out(tmp_path, cells):
    path = tmp_path / "table.csv"
    pandas.DataFrame({"x": cells, "y": range(len(cells))}).to_csv(path, index=False)
    result = check(path)
    assert not result.is_clean and not result.findings and not inspect(path).is_ok
    assert "some numbers went unread" in result.text().splitlines()[0] and "no NaN" not in inspect(path).lines[0]
    assert check(path, ignore='item["x"]').is_clean and inspect(path, key="y").is_ok


def test_a_limit_that_ends_before_the_unread_cell_passes(saved):
    assert check(saved("x\n1.5\n2.5\n?\n"), limit=2).is_clean


@pytest.mark.parametrize(("text", "cell"), [("x;y\n1.5;1\n2,25;2\n", "1.5"), ("x\ty\n1,234\t0.5\n12\t1.5\n", "1,234")])
def test_marks_that_can_be_read_two_ways_are_not_guessed(saved, text, cell):
    (sentence,) = check(saved(text)).unread
    assert f"has {cell!r} in row 0" in sentence


@pytest.mark.parametrize(
    "cells",
    [
        ["Oslo", "", "Riga"],
        ["2026-01-02", "2026-01-03", ""],
        ["01.02.2026", "02.02.26", "2026.02.03"],
        ["1/2/2026", "3 May", "4 Jun"],
        ["12:30", "9am", "10 PM"],
        ["1st", "2nd", "12C"],
        ["1.png", "2.png", "3.png"],
        ["10.0.0.1", "1.2.3", "18-24"],
        ["1984", "Dune", "Emma"],
        ["1" * 30, "2" * 30, "3" * 30],
    ],
)
def test_text_and_dates_pass(tmp_path, cells):
    path = tmp_path / "table.csv"
    pandas.DataFrame({"x": cells, "y": [1.5, 2.5, 3.5]}).to_csv(path, index=False)
    assert check(path).is_clean and inspect(path).is_ok


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Flats of 2026\n" + CLEAN, "starts with 'Flats of 2026', which is not its header"),
        ("Flats of 2026,,\n" + CLEAN, "starts with 'Flats of 2026', which is not its header"),
        (CLEAN.replace("Graz", "Zürich").encode("cp1252"), "is not UTF-8 text"),
        (CLEAN + "Pisa,1,2,3\n", "Expected 3 fields in line 6, saw 4"),
        ("a,b\n0,1.5,\n1,2.5,\n", "do the rows end with a separator"),
        ("a,b\n", "has no rows"),
        ("a\n$1\n$2\n", "has '\\$1' in row 0"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(saved, data, cause):
    for command in (check, inspect):
        with pytest.raises(UsageError, match=cause):
            command(saved(data))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([None, [1.0, NAN], [1.0, 2.0]], {'["x"]': (0, 1)}),
        ([Decimal("1.5"), None, Decimal("2.5")], {'["x"]': (1,)}),
        ([[Decimal(1)], [None], [Decimal(2)]], {'["x"]': (1,)}),
        ([True, False, None], {'["x"]': (2,)}),
        ([[[1.0], [2.0]], [[NAN], [2.0]], [[1.0], [2.0]]], {'["x"]': (1,)}),
        ([[[1.0], [2.0, NAN]], [[1.0], [2.0, 3.0]], []], {'["x"][1]': (0,)}),
        ([{"a": {"b": 1.0}, "c": "t"}, {"a": {"b": None}, "c": None}, None], {'["x.a.b"]': (1, 2)}),
        ([[{"a": 1.0, "b": "t"}], [{"a": None, "b": None}], []], {'["x"][0]["a"]': (1,)}),
        (pyarrow.array([[("k", 1.0)], [("k", NAN)], []], pyarrow.map_("string", "double")), {'["x"]["k"]': (1,)}),
        (pyarrow.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1.0], [NAN], [2.0]])), {'["x"]': (1,)}),
        (["1.5", "nan", None], {'["x"]': (1, 2)}),
        ([["a"], None, ["b", None]], {}),
        (["001", None, "003"], {}),
        (pyarrow.array(["a", None, "b"]).dictionary_encode(), {}),
        ([datetime.date(2026, 1, 2), None, datetime.date(2026, 1, 3)], {}),
        ([datetime.datetime(2026, 1, 2), None, datetime.datetime(2026, 1, 3)], {}),
    ],
)
def test_parquet_columns_of_every_type(tmp_path, cells, expected):
    path = tmp_path / "table.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"x": cells, "y": [1.5, 2.5, 3.5]}), path)
    assert (nan_rows(path), check(path).unread, inspect(path).is_ok) == (expected, (), not expected)


def test_a_parquet_index_is_read_and_packed_bytes_are_not(tmp_path):
    path = tmp_path / "table.parquet"
    packed = np.full(16, NAN).tobytes()
    pandas.DataFrame({"time": [0.5, NAN], "packed": [packed, packed]}).set_index("time").to_parquet(path)
    assert nan_rows(path) == {'["time"]': (1,)}
    assert check(path).unread == ('item["packed"], in item 0 and 1 more, holds raw bytes, which whynan cannot decode.',)
