"""Dose-response tables as people keep them, bad input, and the command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxpkpd as pk
from jaxpkpd.cli import main
from jaxpkpd.doseresponse.layouts import Columns
from jaxpkpd.doseresponse.reading import read_experiment
from jaxpkpd.doseresponse.settings import Settings
from jaxpkpd.report.csv import write_csv

ROOT = Path(__file__).parents[1]
CLEAN = "dose,n,dead\n0,20,0\n0.5,20,2\n1,20,7\n2,20,13\n4,20,19\n"
COUNTS = {0: 0, 0.5: 2, 1: 7, 2: 13, 4: 19}


@pytest.fixture
def fit(tmp_path):
    def of_text(text, *columns, **options):
        (tmp_path / "assay.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return pk.fit_dose_response(tmp_path / "assay.csv", *columns, **options)

    return of_text


@pytest.mark.parametrize(
    ("text", "columns", "options"),
    [
        (
            "Assay 7\r\n\r\nDose;N;Dead;Note\r\nµg;;;\r\n"
            "0;20;0;\r\n0,5;20;2;ok\r\n1;20;7;\r\n2;20;13;\r\n4;20;19;\r\n;;;\r\n".encode("cp1252"),
            "n",
            {},
        ),
        ("dose,n,dead\ncontrol,20,0\n500 nM,20,2\n1 uM,20,7\n2 µM,20,13\n4 uM,20,19\n8 uM,,\n", "n", {}),
        ("dose\tdead\n4\t95%\n2\t65%\n1\t35%\n0.5\t10%\n0\t0%\n", 20, {"percent": True}),
        (
            "dose,dead\ncontrol,alive\n"
            + "".join(f"{d},{'dead' if i < k else 'alive'}\n" for d, k in COUNTS.items() for i in range(20)),
            None,
            {},
        ),
        ("dose,n,dead\ncontrol,20,0\n-1,20,2\n0,20,7\n1,20,13\n2,20,19\n", "n", {"already_log": "log2"}),
        (CLEAN + "8,20,1\n#16,20,0\n", "n", {"where": "dose < 5"}),
    ],
)
def test_a_spreadsheet_gives_the_clean_files_result(fit, text, columns, options):
    expected = fit(CLEAN, "dose", "dead", "n").to_frame()
    pd.testing.assert_frame_equal(fit(text, "dose", "dead", columns, **options).to_frame(), expected, rtol=1e-6)


def test_a_column_for_each_dose(fit):
    wide = fit("plate 1\n,DMSO,1 nM,1 nM,10 nM,100 nM,1 uM,note\n007,99,95,92,60,18,,a\n7,101,98,99,91,55,9,\n")
    doses, responses = [0, 1, 1, 10, 100, 1000], [99, 95, 92, 60, 18, np.nan, 101, 98, 99, 91, 55, 9]
    long = pk.fit_dose_response({"c": ["007"] * 6 + ["7"] * 6, "x": doses * 2, "y": responses}, "x", "y", group="c")
    pd.testing.assert_frame_equal(wide.to_frame(), long.to_frame())
    assert wide.ids.tolist() == ["007", "7"] and "1 missing response is left out." in wide.notes


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("20,13", "20,65", 'row 5, column dead: "65" is above its total; if the responses are percentages'),
        ("20,7", "20,35%", 'row 4, column dead: "35%" is not a count'),
        ("20,7", "20,0.35", 'row 4, column dead: "0.35" is not a whole count'),
        ("20,7", "20,-7", 'row 4, column dead: "-7" is negative'),
        ("\n1,", "\n-1,", 'row 4, column dose: "-1" is negative'),
        ("\n1,", "\n,", "row 4, column dose: the dose is missing"),
        ("\n1,", "\n1 mg,", 'row 4, column dose: "1 mg" is in another unit'),
        ("1,20", "1,", "row 4, column n: the total is missing"),
        ("19\n", "19\nTotal,100,41\n", 'row 7, column dose: "Total" is not a number'),
        ("dead", "died", 'there is no column "dead"'),
        ("dose", "conc", 'no header row has a column named "DOSE"'),
    ],
)
def test_a_bad_cell_is_named(fit, old, new, message):
    with pytest.raises(pk.DataError, match=message):
        fit(CLEAN.replace(old, new), "dose", "dead", "n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": "probt"}, 'did you mean "probit"'),
        ({"model": "weibull"}, "model: this is for a continuous response"),
        ({"fixed": {"hill": 1}}, 'no parameter "hill"'),
        ({"bounds": {"slope": (3, 1)}}, "must be below"),
        ({"ed": 0.9}, "write 90"),
        ({"shared": "slope"}, "only one curve"),
        ({"natural_response": 5}, "proportion"),
    ],
)
def test_a_bad_option_is_named(fit, options, message):
    with pytest.raises(pk.InputError, match=message):
        fit(CLEAN, "dose", "dead", "n", **options)


def test_the_command_writes_what_python_returns(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxpkpd.cli.delivery.use_compile_cache", lambda: None)
    text = "drug," + CLEAN.replace("\n", "\n=<b>,")[:-5] + "B,1,20,1\nB,2,20,5\nB,4,20,12\nB,8,20,17\n"
    (path := tmp_path / "assay.csv").write_text(text)
    out = tmp_path / "out"
    command = ["dose-response", str(path), "--dose", "dose", "--response", "dead", "--total", "n", "--group", "drug"]
    assert (
        main(
            [
                *command,
                "--ed",
                "90",
                "--bounds",
                "slope=0:",
                "--monte-carlo",
                "50",
                "--out",
                str(out),
            ]
        )
        == 0
    )
    result = pk.fit_dose_response(path, "dose", "dead", "n", "drug", ed=90, bounds={"slope": (0, None)})
    written = pd.read_csv(out / "estimates.csv")
    pd.testing.assert_frame_equal(written.drop(columns="id"), result.to_frame().drop(columns="id"), check_exact=True)
    assert written["id"][0] == "'=<b>" and "<b>" not in (out / "report.html").read_text()
    summary = json.loads((out / "summary.json").read_text())
    assert summary["log_likelihood"] == result.totals()["log_likelihood"] and summary["settings"]["link"] == "logit"
    assert {"links.csv", "intervals.csv", "potency.csv", "estimators.csv", "predictions.csv"} < set(summary["files"])
    assert len(result.plot().axes) == 2 and main([*command, "--where", "dose > 99"]) == 2
    assert "no row meets" in capsys.readouterr().err


def test_the_help_needs_no_heavy_import():
    code = "import sys, jaxpkpd.cli as c; c._parser(); assert not {'jax', 'pandas', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_written_table_reads_back_exactly(tmp_path):
    numbers = [0.1 + 0.2, np.nan, np.inf, -np.inf, -1e-300, 2.0]
    frame = pd.DataFrame(
        {"a,b": ['say "x"', "1,2", "µ\nm", None, "null", "-3"], "x": numbers, "y": numbers[::-1], "k": range(6)}
    )
    write_csv(frame, tmp_path / "table.csv")
    found = pd.read_csv(tmp_path / "table.csv", keep_default_na=False, na_values=[""])
    pd.testing.assert_frame_equal(found, frame, check_exact=True)


def test_names_that_are_equal_as_numbers_stay_apart(tmp_path):
    (tmp_path / "study.csv").write_text("ID,TIME,DV\n007,1,2\n7,1,3\n1.10,1,3\n1.1,1,3\n")
    assert pk.read_data(tmp_path / "study.csv").ids == ["007", "7", "1.10", "1.1"]


def test_a_column_of_logarithms_is_not_logged_again(fit):
    with pytest.raises(pk.DataError, match="already_log"):
        fit(CLEAN.replace("dose", "log10_dose"), "log10_dose", "dead", "n")


def test_no_dose_is_lost_from_a_header_and_no_total_becomes_a_curve(tmp_path):
    def read(text, *names):
        (tmp_path / "assay.csv").write_text(text, "utf-8")
        return read_experiment(tmp_path / "assay.csv", Columns(*names), Settings())

    assert read("compound;0,5;10;100;1 000\na;9;7;4;2").dose.tolist() == [0.5, 10, 100, 1000]
    assert read("arm,dose,y\nwild type,1,5\nwild\xa0type,2,7", "dose", "y", None, "arm").labels.tolist() == [
        "wild type"
    ]
    for name in ("", "#REF!", "０．１"):
        with pytest.raises(pk.DataError, match=r"column 2, .* stands among the doses"):
            read(f"compound,{name},1,10,100\na,9,7,4,2")
    with pytest.raises(pk.DataError, match=r"row 4, .* looks like a summary"):
        read("arm,dose,y\na,1,5\na,2,7\nTotal,3,12", "dose", "y", None, "arm")
