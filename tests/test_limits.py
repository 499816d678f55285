"""Input past a limit is refused before it costs much, and awkward input under the limits is not slow.

Run as a script, this file tries them all under caps on memory and CPU time.
"""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest

import jaxpkpd as pk
from jaxpkpd.config.load import load
from jaxpkpd.doseresponse.layouts import Columns
from jaxpkpd.doseresponse.reading import read_experiment
from jaxpkpd.doseresponse.settings import Settings
from jaxpkpd.model.correlations import correlated_groups
from jaxpkpd.model.parameter import take_apart
from jaxpkpd.solve.planning import plan

MEMORY, SECONDS = 1_500_000_000, 60


def saved(text):
    Path("file").write_text(text, "utf-8")
    return Path("file")


def read(text):
    return pk.read_data(saved(text))


def planned(text):
    return plan(take_apart(pk.from_equations(text)), pk.study([1]), None, True)


def lines(form, count):
    return "".join(form.format(i, i + 1) for i in range(count))


def hollow_file():
    with open("hollow", "wb") as file:
        file.truncate(4_000_000_001)
    try:
        pk.read_data("hollow")
    finally:
        Path("hollow").unlink()


def swollen_workbook():
    with zipfile.ZipFile("book.xlsx", "w") as book:
        book.writestr("xl/sharedStrings.xml", "")
        book.infolist()[0].file_size = 2_000_000_000  # as declared in the archive's directory
    pk.read_data("book.xlsx")


def workbook_with_a_stray_cell():
    book = openpyxl.Workbook()
    for row in ("TIME", *range(10_000)):
        book.active.append([row])
    book.active["XFD1048576"] = "x"
    book.save("book.xlsx")
    pk.read_data("book.xlsx")


def wide(text):
    return read_experiment(saved(text), Columns(), Settings())


REFUSED = {
    "4,000,000,001 bytes; the limit is 4,000,000,000": hollow_file,
    "a folder, not a file": lambda: pk.read_data("."),
    "unpacks to 2,000,000,000 bytes": swollen_workbook,
    "spans 16,384 columns": workbook_with_a_stray_cell,
    "5,001 columns; the limit is 5,000": lambda: read("TIME" + lines(",c{}", 5000) + "\n" + "1," * 5000 + "1"),
    "6,001 columns; the limit is 5,000": lambda: wide("curve" + lines(",{}", 6000) + "\na" + ",1" * 6000),
    "delete empty lines": lambda: read("TIME" + lines(",c{}", 4000) + "\n" * 1_000_000),
    "a line is longer than 131,072": lambda: read("TIME" + "," * 900_000 + "\n1"),
    "longer than 200 characters": lambda: read("ID,TIME\n" + "x" * 100_000 + ",1\n" + lines("{},1\n", 50_000)),
    '50,001 records of "0"': lambda: read("ID,TIME\n" + "0,1\n" * 50_000 + lines("{},1\n", 50_000)),
    "limit of 1,000,000 repeats": lambda: read("TIME,AMT,II,ADDL\n0,1,1,1000001"),
    "9,000,000 repeats before": lambda: read("TIME,AMT,II,ADDL\n" + "0,1,1,1000000\n" * 9 + "1e7,0,0,0"),
    "2,001 doses": lambda: pk.study([1], [pk.Dose(1)] * 2001),
    "limits are 100,000,000 subjects": lambda: pk.study([1], subjects=10**9),
    "10,000,000,000 rows": lambda: pk.study(range(10**5), groups={"mg": range(10**5)}),
    "the limit is 500,000": lambda: planned("a = 1" + " " * 500_000),
    "longer than 20,000": lambda: planned("a = (" + "1 +\n" * 100_000),
    "more than 200 deep": lambda: planned("a = " + "(" * 5000 + "1" + ")" * 5000),
    "chains as many terms": lambda: planned("a = " + "-" * 19_000 + "1"),
    "more than 2,000 equations": lambda: planned(lines("a{1} = a{0}\n", 2001)),
    "2,001 parameters": lambda: pk.from_equations("a = 1", **{f"k{i}": 1.0 for i in range(2001)}),
    "501 states": lambda: planned(lines("d/dt(x{}) = 1\n", 501)),
    "transits must be": lambda: pk.library("transit_absorption", transits=10**9),
    "in a correlated block, but": lambda: correlated_groups([lines("k{} ", 100_000).split()], ["CL"], "is unknown"),
    "the limit is 1,000,000": lambda: load(saved("#" * 1_000_001)),
    "more than 32 parts": lambda: load(saved("a." * 400_000 + "b = 1")),
    "nested too deep": lambda: load(saved("a = " + "[" * 400_000)),
    "10,000,000 times": lambda: load(saved("[study]\ntimes = { to = 1e12, step = 1 }")).data(),
    # Not limits, but each could take time that grows with the square of its length, or faster.
    "is not a number": lambda: read("TIME\n" + "1" * 130_000 + "x"),
    "did you mean": lambda: pk.from_equations("a = " + "ab" * 9000 + "c", **{"ab" * 9000: 1.0}),
}
ACCEPTED = [
    lambda: planned("a = (1" + "\n" * 200_000 + ")"),
    lambda: planned("d/dt(x) = " + "ifelse(x > 1, 1, " * 198 + "x" + ")" * 198),
    lambda: planned("a0 = x; d/dt(x) = -a100\n" + lines("a{1} = a{0} * a{0}\n", 100)),
    lambda: planned("d/dt(x0) = -x0\n" + lines("d/dt(x{1}) = x{0} - x{1}\n", 499)),
    lambda: pk.library("one_compartment", equations="\n" * 200_000),
    lambda: read("TIME,DV,DVID,NOTE\n1,1,a," + "x" * 100_000 + "\n" + lines("1,1,a{0},b{0}\n", 50_000)),
    lambda: read("TIME,AMT,II,ADDL\n" + "0,1,1,1000000\n" * 9 + "100,0,0,0"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce a cap on memory")
def test_every_limit_holds_under_caps_on_memory_and_time(tmp_path, environment):
    run = subprocess.run([sys.executable, __file__], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-200:] + run.stderr[-3000:]
    assert run.stdout.count("\n") == len(REFUSED) + len(ACCEPTED)


def test_a_long_model_is_not_compiled_once_for_each_stage_of_a_step():
    def way(count):
        return planned(f"a0 = x; d/dt(x) = -a{count}\n" + lines("a{1} = a{0} / (1 + a{0})\n", count))[0].way.name

    assert (way(100), way(300)) == ("fused", "diffrax")


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    for message, attempt in REFUSED.items():
        print(message, flush=True)
        with pytest.raises(pk.InputError, match=re.escape(message)):
            attempt()
    for number, attempt in enumerate(ACCEPTED):
        print("accepted", number, flush=True)
        attempt()
