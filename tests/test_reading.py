"""Tables as people save them, and the errors for those that are wrong or ambiguous."""

import datetime
import io
import re

import jax
import numpy as np
import pandas as pd
import pytest

import jaxpkpd as pk

CLEAN = """ID,TIME,AMT,DV,WT,unit
007,0,100,.,70.5,µg
007,0.5,0,8.25,70.5,µg
007,2,0,.,70.5,µg
NA,0,50,.,81,µg
NA,1.5,0,3.5,81,µg
7,0,25,.,64,µg
7,1,0,1e-2,64,µg
"""
LINES = CLEAN.splitlines()
MODEL = "d/dt(central) = -0.1 * central"


def read(tmp_path, text, **options):
    path = tmp_path / "study.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return pk.read_data(path, **options)


def assert_same(data, clean):
    assert data.ids == clean.ids
    jax.tree.map(
        np.testing.assert_array_equal, *((d.time, d.kind, d.doses, d.observed, d.columns) for d in (data, clean))
    )
    assert [column.labels for column in data.layout.columns] == [column.labels for column in clean.layout.columns]


def commas(text):
    return re.sub(r"(\d)\.(\d)", r"\1,\2", text)


SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": commas(CLEAN.replace(",", ";")),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned spaces": "\n".join("".join(f"{cell:>7}" for cell in line.split(",")) for line in LINES),
    "padded cells": CLEAN.replace(",", " , "),
    "all quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in LINES),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "letter case": "id,Time,amt,Dv,wt,UNIT\n" + "\n".join(LINES[1:]),
    "empty rows": "\n\n" + CLEAN.replace("\nNA,0", "\n,,,,,\n\n  \nNA,0") + ",,,,,\n\n",
    "title": "Concentration time data, study 4\nTime: 14:02\n\n" + CLEAN,
    "comments": "# time is in hours\n" + CLEAN.replace("\nNA,0", '\n# dropped, "see notes\nNA,0'),
    "hidden header": "#" + CLEAN,
    "comment column": "\n".join(["C," + LINES[0], "C,9,oops", *(".," + line for line in LINES[1:])]),
    "trailing separators": LINES[0] + "\n" + "".join(line + ",\n" for line in LINES[1:]),
    "row names": "\n".join(f"{i or ''},{line}" for i, line in enumerate(LINES)),
    "other missing marks": CLEAN.replace(",.,70", ",,70").replace(",.,", ",NA,"),
    "units": "\n".join([LINES[0], "-,h,mg,mg/L,kg,", *LINES[1:]]),
    "fortran exponent": CLEAN.replace("1e-2", "1D-2"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_saved_forms_give_the_clean_result(form, tmp_path):
    clean = read(tmp_path, CLEAN)
    assert clean.ids == ["007", "NA", "7"]
    assert_same(read(tmp_path, SAVED_AS[form]), clean)


@pytest.mark.parametrize("cell", ['"−1,234.5"', '"−1.234,5"', '"−1\u00a0234,5"', "−1 234.5"])
def test_numbers_as_a_spreadsheet_formats_them(cell, tmp_path):
    assert read(tmp_path, f"TIME,DV\n1,{cell}").observed.value[0, 0] == -1234.5


def test_workbooks_and_frames_give_the_clean_result(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"ID": str}, keep_default_na=False, na_values=["."])
    with pd.ExcelWriter(tmp_path / "study.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    for source in (tmp_path / "study.xlsx", frame, frame.set_index(["ID", "TIME"]), frame.convert_dtypes()):
        assert_same(pk.read_data(source), read(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("ID,hours\n1,2", 'no header row has a column named "TIME"'),
        ("ID,TIME\n", "it has no rows"),
        ("ID,TIME,DV\n1,0,1\n\n1,2,high", 'study.csv, row 4, column DV: "high" is not a number'),
        ("ID,TIME,DV\n1,0,BLQ", "row 2, column DV: .* lloq"),
        ("ID,TIME,DV\n1,0,inf", "row 2, column DV: .* finite"),
        ("ID,TIME,DV\n1,,1", "row 2, column TIME: the time is missing"),
        ("ID,TIME,DV\n1,1,2\n1,2,3\nTotal,3,5", "row 4, column ID: .* summary"),
        ("ID,TIME\n1,0\n,1", "row 3, column ID: the ID is missing"),
        ("Subject,TIME\n1,0\n2,1", 'columns = { ID = "Subject" }'),
        ("ID,TIME,DV\n1,0,1,5\n1,1,2", "row 2: it has 4 cells but the header has 3"),
        ("ID TIME AMT DV\n1 0 100 .\n1 1 2.5", "row 3: it has 3 cells"),
        ('ID,TIME,DV\n1,0,"1\n1,1,2', "quotes"),
        ("ID,TIME,DV,dv\n1,0,1,2", 'two columns are named "dv"'),
        ('ID,TIME,AMT\n1,0,"1,250"', "row 2, column AMT: .* ambiguous"),
        ("ID;TIME;AMT\n1;0,5;1.250", "row 2, column AMT: .* one decimal mark"),
        ("ID,TIME,AMT\n1,0,-5", "row 2, column AMT: .* negative"),
        ("ID,TIME,AMT,EVID\n1,0,5,0", "row 2, column AMT: .* EVID"),
        ("ID,TIME,AMT,EVID\n1,0,5,101", 'row 2, column EVID: "101" is not one of'),
        ("ID,TIME,AMT,ADDL\n1,0,5,3", "row 2, column ADDL: repeats need an interval"),
        ("ID,TIME,AMT,II,ADDL\n1,0,5,1,1e12", "above the limit"),
        ("ID,TIME,AMT,SS\n1,0,5,1", "row 2, column SS: a steady state needs II"),
        ("ID,TIME,AMT,RATE,DUR\n1,0,10,5,4", "row 2, column DUR: .* does not agree"),
        ("ID,TIME,AMT,TINF\n1,0,10,2", 'columns = { DUR = "TINF" }'),
        ("ID,TIME,AMT\n1,0,10\n1,5,0\n1,0,10\n1,5,0", "row 4, column TIME: the time runs backwards"),
        ("ID,TIME,AMT\n1,0,10\n1,12,10\n1,6,0\n1,12,0", "row 4, column TIME: .* unclear"),
        ("ID,TIME\n1,22:00\n1,2:00", "row 3, column TIME: .* DATE"),
        ("ID,DATE,TIME\n1,01/02/2024,8:00\n1,02/02/2024,8:00", "row 3, column DATE: .* date_order"),
        ("ID,DATE,TIME\n1,2024-01-31,8:00\n1,2024-02-31,8:00", "row 3, column DATE: .* not a date"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(text, message, tmp_path):
    with pytest.raises(pk.DataError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"TIME": ["8:00", "9:30", "32:00"]}, {}),
        ({"TIME": ["8:00 AM", "9:30 AM", "8:00 AM"], "DATE": ["12/31/23", "12/31/23", "1/1/24"]}, {}),
        ({"TIME": [8, 9.5, 8], "DATE": [1, 1, 2]}, {}),
        ({"TIME": [8, 9.5, 8], "DATE": ["31JAN2024", "31JAN2024", "01FEB2024"]}, {}),
        ({"TIME": [8, 9.5, 8], "DATE": [20240131, 20240131, 20240201]}, {}),
        ({"TIME": ["08:00", "09:30", "08:00"], "DATE": ["1.2.2024", "1.2.2024", "2.2.2024"]}, {"date_order": "dmy"}),
        (
            {
                "TIME": [datetime.time(8), datetime.time(9, 30), datetime.time(8)],
                "DATE": pd.to_datetime(["2024-02-28"] * 2 + ["2024-02-29"]),
            },
            {},
        ),
        ({"TIME": pd.to_datetime(["2024-02-29 23:00", "2024-03-01 00:30", "2024-03-01 23:00"])}, {}),
    ],
)
def test_clock_times_become_hours_from_the_first_record(columns, options):
    np.testing.assert_array_equal(pk.read_data(columns, **options).time, [[0, 1.5, 24]])


def test_a_table_sorted_by_time_or_output_keeps_its_subjects_and_its_row_order():
    table = pd.DataFrame(
        {"ID": [*"ababab"], "TIME": [0, 0, 9, 9, 3, 3], "AMT": [1, 2, 0, 0, 0, 0], "DVID": [1, 1, 1, 1, 2, 2]}
    )
    frame = pk.simulate(pk.from_equations(MODEL), pk.read_data(table)).to_frame()
    assert list(frame["id"]) == [*"abab"]
    np.testing.assert_allclose(frame["central"], [1, 2, 1, 2] * np.exp(-0.1 * frame["time"]))


def test_an_id_that_returns_with_its_own_doses_and_clock_is_a_new_subject():
    data = pk.read_data({"ID": [1, 1, 2, 2, 1, 1], "TIME": [0, 4] * 3, "AMT": [10, 0] * 3})
    assert data.ids == ["1", "2", "1 (2)"] and "new subject" in data.layout.notices[0]


BENCH = """study,subject,route,dose_mg,time_h,conc
A,1,IV,100,1,9
A,1,PO,200,1,5
A,1,IV,100,2,8
A,1,PO,200,2,0.01
B,1,IV,50,1,BLQ
X,1,IV,50,1,4
"""


def test_a_bench_table_is_used_as_it_stands(tmp_path):
    data = read(
        tmp_path,
        BENCH,
        columns={"ID": ["study", "subject"], "TIME": "time_h", "DV": "conc"},
        restart="route",
        where='study != "X"',
        lloq=0.05,
        doses=[
            pk.Dose("dose_mg", where='route == "IV"', duration=0.5),
            {"amount": "dose_mg", "where": 'route == "PO"', "time": 0.25},
        ],
    )
    frame = pk.simulate(pk.from_equations(MODEL + '; oral = route == "PO"'), data).to_frame()
    assert list(frame["id"]) == ["A/1"] * 4 + ["B/1"] and list(frame["oral"]) == [0, 1, 0, 1, 0]
    infused = 20 * (1 - np.exp(-0.05)) * np.exp(0.05)
    size = np.array([100 * infused, 200 * np.exp(0.025), 100 * infused, 200 * np.exp(0.025), 50 * infused])
    np.testing.assert_allclose(frame["central"], size * np.exp(-0.1 * frame["time"]))
    np.testing.assert_array_equal(data.observed.value[data.observed.censoring == 1], [0.05, 0.05])


def test_two_doses_in_one_period_need_restart(tmp_path):
    with pytest.raises(pk.DataError, match=r"row 3, column dose_mg: .* restart"):
        read(tmp_path, BENCH, columns={"ID": "study", "TIME": "time_h"}, doses=[pk.Dose("dose_mg")])


def test_covariates_are_filled_within_a_subject_and_text_is_compared():
    table = {
        "ID": [1, 1, 2, 2],
        "TIME": [1, 2, 1, 2],
        "wt": [None, 70, 80, None],
        "sex": ["male", None, "female", "female"],
    }
    result = pk.simulate(pk.from_equations('y = WT * ifelse(sex == "male", 1, 2)'), pk.read_data(table))
    np.testing.assert_array_equal(result["y"], [[70, 70], [160, 160]])


@pytest.mark.parametrize(
    ("text", "parameters", "message"),
    [
        ("y = gap", {}, 'row 2, column gap: .* subject "b"'),
        ("y = sex", {}, 'row 0, column sex: "male" is not a number'),
        ('y = sex == "Male"', {}, 'the data spell it "male"'),
        ("y = conc", {}, r"linear\(conc\)"),
        ("y = weihgt", {}, 'no state, definition or parameter, nor a column .* did you mean "weight"'),
        ("y = WEIGHT", {"WEIGHT": 1.0}, "both a parameter and a column"),
    ],
)
def test_a_column_that_cannot_serve_the_model_is_refused(text, parameters, message):
    table = {"ID": [*"aab"], "TIME": [1, 2, 1], "gap": [1, 1, None], "sex": "male", "conc": [1, 2, 3], "weight": 70}
    with pytest.raises(pk.DataError, match=message):
        pk.simulate(pk.from_equations(text, **parameters), pk.read_data(table))


def test_a_dose_needs_its_compartment_and_its_modelled_duration():
    for columns, message in (({"CMT": 3}, "compartments are 1 .central."), ({"RATE": -2}, "duration")):
        with pytest.raises(pk.DataError, match=message):
            pk.simulate(pk.from_equations(MODEL), pk.read_data({"TIME": [0, 1], "AMT": [1, 0]} | columns))


TWO = MODEL + "; d/dt(effect) = central; cp = central / 10"
OBSERVE = {"cp": pk.Normal(additive=1), "effect": pk.Normal(additive=5)}
LONG = {"TIME": [0, 1, 1, 2, 2], "AMT": [100, 0, 0, 0, 0], "DV": [0, 9, 90, None, 170]}


@pytest.mark.parametrize(
    "table",
    [
        LONG | {"DVID": ["", "CP", "effect", "cp", "effect"]},
        LONG | {"DVID": [0, 1, 2, 1, 2], "DV": [0, 9, 90, 55, 170], "MDV": [1, 0, 0, 1, 0]},
        LONG | {"CMT": [1, 1, 2, 1, 2]},
        LONG | {"CMT": [1, 3, 4, 3, 4]},
        {"TIME": [0, 1, 2], "AMT": [100, 0, 0], "cp": [0, 9, None], "Effect": [None, 90, 170]},
    ],
)
def test_every_way_to_say_which_output_gives_the_same_likelihood(table):
    z = np.array([9 - 10 * np.exp(-0.1), (90 + 1000 * np.expm1(-0.1)) / 5, (170 + 1000 * np.expm1(-0.2)) / 5])
    expected = z @ z / 2 + 2 * np.log(5) + 1.5 * np.log(2 * np.pi)
    assert pk.objective(pk.from_equations(TWO), pk.read_data(table), observe=OBSERVE) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("table", "observe", "message"),
    [
        (LONG, OBSERVE, "a column DVID must say"),
        (LONG | {"DVID": [0, 1, 2, 1, 2]}, {"cp": OBSERVE["cp"]}, 'has "2", which does not pick'),
        (LONG | {"DV": [0, 9, 0, 1, 1]}, {"cp": pk.LogNormal(0.1)}, "row 2, cp: a log-normal value"),
        ({"TIME": [1], "conc": [1]}, OBSERVE, 'neither a column DV nor one named "cp"'),
    ],
)
def test_observations_that_match_no_output_are_refused(table, observe, message):
    with pytest.raises(pk.DataError, match=message):
        pk.fit(pk.from_equations(TWO), pk.read_data(table), observe=observe)


def test_damaged_tables_give_data_or_a_clear_error(tmp_path):
    rng, refused = np.random.default_rng(0), 0
    pieces = [
        *',;."#\n\t -<:e',
        "NA",
        "1e999",
        "TIME",
        "\x00",
        "SS",
        "EVID",
        "CMT",
        "DATE",
        "II",
        "99999999999999999999",
    ]
    for _ in range(300):
        text = list(CLEAN)
        for position in rng.integers(len(text), size=rng.integers(1, 4)):
            text[position] = str(rng.choice(pieces))
        try:
            assert np.isfinite(read(tmp_path, "".join(text)).time).all()
        except pk.DataError as error:
            refused += 1
            assert "study.csv" in str(error)
    assert 50 < refused < 290


def test_a_limit_censors_only_measurements_of_its_own_output():
    rows = {"TIME": [0, 1, 1, 2, 3], "AMT": [5, 0, 0, 0, 0], "DV": [0, 0.2, 0.3, 4, "lost"], "DVID": [1, 1, 2, 1, 1]}
    data = pk.read_data(rows | {"MDV": [0, 0, 0, 0, 1]}, lloq={1: 0.5})
    np.testing.assert_array_equal(data.observed.value, [[np.nan, 0.5, 0.3, 4, np.nan]])
    np.testing.assert_array_equal(data.observed.censoring, [[0, 1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("TIME,DV,DVID\n1,1,cp\n1,1,pca", {"lloq": 2}, "give lloq by DVID"),
        ("TIME,DV,BLQ\n1,1,0\n2,0,1", {}, "row 3, column BLQ: .* not censored"),
        ("TIME,AMT,DV\n0,5,0\n1,0,2", {"where": "DV > 0"}, "row 2, column AMT: the condition drops this dose"),
        ("TIME,route\n1,IV\n1,PO", {"doses": [pk.Dose(1, where='route == "IV"')]}, "row 3, .* set restart"),
        ("TIME\n0:15\n0:30", {"doses": [pk.Dose(1)]}, "start = 0"),
        ("TIME,AMT,DVID\n0,5,1\n12,0,1\n12,5,1\n1,0,2\n12,0,2", {}, "row 5, .* unclear"),
        ("DATE,TIME\n24-01-14,8:00\n24-01-15,9:00", {}, "date_order"),
    ],
)
def test_settings_that_would_change_a_tables_meaning_are_refused(text, options, message, tmp_path):
    with pytest.raises(pk.DataError, match=message):
        read(tmp_path, text, **options)


def test_times_since_the_dose_and_periods_from_several_columns():
    for times, options in ((["0:15", "1:00"], {"start": 0}), (pd.to_timedelta(["15min", "1h"]), {})):
        np.testing.assert_array_equal(pk.read_data({"TIME": times}, doses=[pk.Dose(1)], **options).time, [[0, 0.25, 1]])
    data = pk.read_data(
        {"TIME": [1, 1, 1], "route": [*"iio"], "mg": [1, 2, 2]}, restart=["route", "mg"], doses=[pk.Dose("mg")]
    )
    np.testing.assert_allclose(
        pk.simulate(pk.from_equations(MODEL), data)["central"], np.exp(-0.1) * np.array([[1, 2, 2]])
    )


def test_a_spreadsheets_error_is_no_comment_and_a_zero_byte_ends_no_cell(tmp_path):
    for text, message in (("TIME,DV\n1,2\n#REF!,3\n", '"#REF!" is not a number'), ("TIME\n1\x005\n", "zero byte")):
        with pytest.raises(pk.DataError, match=message):
            read(tmp_path, text)


def test_a_workbooks_text_is_read_like_a_text_files(tmp_path):
    def from_workbook(*values):
        pd.DataFrame({"TIME": ["0,5", "1,5"], "DV": values}).to_excel(tmp_path / "study.xlsx", index=False)
        return pk.read_data(tmp_path / "study.xlsx").observed.value.tolist()

    assert from_workbook(1.255, "2,5") == [[1.255, 2.5]]
    for cell, message in (("1.250", "has a point"), ("#DIV/0!", "is not a number")):
        with pytest.raises(pk.DataError, match=f"row 2, column DV: .* {message}"):
            from_workbook(cell, "2,5")


def test_a_workbook_without_the_header_shows_the_columns_that_it_has(tmp_path):
    pd.DataFrame({"Subject": [1], "Time (h)": [0]}).to_excel(tmp_path / "study.xlsx", startrow=2, index=False)
    with pytest.raises(pk.DataError, match=re.escape('sheet "Sheet1" has Subject, Time (h)')):
        pk.read_data(tmp_path / "study.xlsx")


def test_odd_cells_are_text():
    data = pk.read_data({"ID": ["rat\xa01", "rat 1", 10**30], "TIME": [0, 1, 0], "tags": [[1], {}, "a"]})
    assert data.ids == ["rat 1", str(10**30)]
