"""Damaged and random input gives a result or an `InputError`, and nothing else.

JAXPKPD_FUZZ multiplies the number of cases, and JAXPKPD_FUZZ_SEED draws others. A failure shows its input.
"""

import contextlib
import io
import json
import math
import os
import random
import tomllib
import traceback
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import jaxpkpd as pk
from jaxpkpd.config.checking import Each, Either
from jaxpkpd.config.load import load
from jaxpkpd.config.schema import SCHEMA
from jaxpkpd.doseresponse.layouts import Columns
from jaxpkpd.doseresponse.reading import read_experiment
from jaxpkpd.doseresponse.settings import Settings
from jaxpkpd.expressions import FUNCTIONS, RULES
from jaxpkpd.model.parameter import take_apart
from jaxpkpd.solve.planning import plan

TIMES, SEED = float(os.environ.get("JAXPKPD_FUZZ", "1")), os.environ.get("JAXPKPD_FUZZ_SEED", "0")
CONFIGS = Path(__file__).parents[1] / "configs"

MARKS = [
    *"()[]{}\"'`\\#;,.:=<>!&|^%*/+-~@$? \t\n\r\0µ²٣\u2028\ufeff",
    "<-",
    "**",
    "==",
    "%%",
    "if",
    "not",
    "1e",
    "9" * 400,
]
CODE = ["__import__('os').mkdir('ran')", "open('ran', 'w')", "(lambda: open('ran', 'w'))()", 'f\'{open("ran", "w")}\'']
CELLS = [
    *("", ".", "NA", " ", "0", "1", "2", "3", "4", "-1", "-2", "0.5", "12", "24", "100", "-0", "1e308", "-1e308"),
    *("1e-320", "1e999", "inf", "nan", "9" * 19, "9" * 25, "9" * 400, "1,5", '"1,5"', '"1,250"', "1.250", "1 000"),
    *("<0.1", "<", "BLQ", "8:30", "25:00", "8:30 pm", "9" * 30 + ":00", "2024-01-02", "01/02/2024", "0001-01-01"),
    *("2024-02-30 8:00", "2024-01-02 8:00", "TRUE", "false", "male", "central", "total", "C", "#", "#REF!", '"', "٣"),
    *("control", "dead", "alive", "5 mM", "2 µM", "1 mg", "50%", "%", "{}", "²"),
]
NAMES = [
    *("ID", "TIME", "DATE", "EVID", "CMT", "DV", "MDV", "DVID", "CENS", "LIMIT", "AMT", "RATE", "DUR", "II", "ADDL"),
    *("SS", "WT", "BLQ", "C", "", "subject", "arm", "dose", "dead", "n", "curve", "İ", "self", "10"),
]
RECORDS = [
    "ID,TIME,EVID,AMT,RATE,II,ADDL,SS,CMT,DV,WT\n1,0,1,9,0,12,2,0,1,.,70\n1,1,0,0,0,0,0,0,1,2.5,70\n"
    "2,0,4,9,3,12,0,1,1,.,60\n2,2,0,0,0,0,0,0,1,1.5,61",
    "ID,TIME,DV,dose,arm\na,1,2.5,10,iv\na,2,<0.1,10,iv\nb,1,3,20,po\nb,2,1,20,po",
    "ID,DATE,TIME,AMT,DV,DVID,CENS,LIMIT\n1,2024-01-31,8:00,5,.,0,0,.\n1,2024-02-01,9:30,0,1,1,1,0\n"
    "1,2024-02-01,10:00,0,4,2,0,.",
    "TIME,WT\n0,70\n1,71",
]
ASSAYS = [
    ("arm,dose,n,dead\na,0,10,0\na,1,10,2\na,10,10,8\nb,1,10,1\nb,10,10,9", ("dose", "dead", "n", "arm")),
    ("dose,dead\n1 mM,dead\n2 mM,alive\n5 µM,alive\ncontrol,alive", ("dose", "dead")),
    ("dose,dead\n0.1,95.5\n1,60.2\n10,11.0", ("dose", "dead")),
    ("arm,control,0.1,1,10,n\na,0,1,5,9,10\nb,1,2,4,8,10", ()),
]
CONDITIONS = ["TIME > 0", 'arm == "iv"', "ID == 1", 'ID != "a"', "dose > 0 | ID", "WT", "0", "1", "linear(WT)", "arm"]


@pytest.fixture(autouse=True)
def nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "ran").exists()


def survive(count, draw, use):
    """`draw` makes an input from a generator of random numbers, and `use` takes it."""
    faults, used, count = {}, 0, math.ceil(count * TIMES)
    for case in range(count):
        given = draw(random.Random(f"{SEED} {case}"))
        try:
            with np.errstate(all="ignore"):
                use(given)
            used += 1
        except pk.InputError as error:
            assert len(str(error).split()) > 3, given
        except Exception as error:
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if "jaxpkpd" in frame.filename]
            place = f"{own[-1].filename}:{own[-1].lineno}" if own else "the test"
            faults.setdefault(place, f"{place}, case {case}: {error!r:.200} from {given!r:.900}")
    assert not faults, "\n".join(faults.values())
    assert count / 20 < used < count, "the cases should reach both results and errors"


def damaged(rng, text, chance):
    while rng.random() < chance:
        at = rng.randrange(len(text) + 1)
        text = (
            text[:at]
            + rng.choice(["", rng.choice(MARKS), text[rng.randrange(at + 1) : at]])
            + text[at + rng.randrange(3) :]
        )
    return text


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        usual = ["x", "x", "k", "t", "WT", "pi", "0", "2", "0.5", "70", "1e300", 'arm == "iv"', "previous(WT)"]
        return rng.choice(usual if rng.random() < 0.9 else ["arm", '"iv"', "y", "`a b`", "ID", "1e999", *CODE])
    if rng.random() < 0.3:
        name = rng.choice([*FUNCTIONS, *RULES, "-", "!", "eval"])
        count = FUNCTIONS.get(name, (0, 1))[1] or 2
        return f"{name}({', '.join(expression(rng, depth - 1) for _ in range(count))})"
    sign = rng.choice(["+", "-", "*", "/", "^", "%%", "<", ">=", "==", "!=", "&", "|"])
    return rng.choice(["({} {} {})", "{} {}\n{}"]).format(expression(rng, depth - 1), sign, expression(rng, depth - 1))


def test_equations():
    data = pk.study([1, 2], pk.Dose(1), groups={"arm": ["iv", "po"], "WT": [60, 70]})

    def draw(rng):
        targets = rng.sample(
            ["y", "z", "d/dt(y)", "x(0)", "f(x)", "alag(x)", "tk0(x)", "rate(y)", "t"], rng.randrange(3)
        )
        lines = [f"d/dt(x) = -k * {expression(rng, 3)}", *(f"{it} = {expression(rng, 2)}" for it in targets)]
        return damaged(rng, rng.choice(["\n", "; ", " # note\n"]).join(lines), 0.4)

    survive(150, draw, lambda text: plan(take_apart(pk.from_equations(text, k=1.0)), data, None, True))


def table(rng, text):
    rows = [line.split(",") for line in text.split("\n")]
    for _ in range(rng.randrange(4)):
        row, column, cell = rng.randrange(len(rows)), rng.randrange(len(rows[0])), rng.choice(CELLS)
        match rng.randrange(9):
            case 0:
                rows[0][column] = rng.choice(NAMES)
            case 1:
                rows = [[*cells, cell if i else rng.choice(NAMES)] for i, cells in enumerate(rows)]
            case 2:
                rows = [rows[0], *([*cells[:column], cell, *cells[column + 1 :]] for cells in rows[1:])]
            case 3 if len(rows[0]) > 1:
                rows = [cells[:column] + cells[column + 1 :] for cells in rows]
            case 4:
                rows.insert(rng.randrange(len(rows) + 1), list(rows[row]))
            case 5 if len(rows) > 1:
                del rows[row]
            case _:
                rows[row][column] = cell
    return rows


def saved(rng, rows):
    """The bytes of a text file or a workbook, or a dict of columns."""
    if (form := rng.random()) < 0.8:
        separator = rng.choice(",,,;\t| ")
        text = damaged(rng, "\n".join(map(separator.join, rows)) + "\n", 0.25)
        return text.encode(rng.choice(["utf-8"] * 6 + ["utf-16", "cp1252"]), "replace")
    for cells in rows:
        for i, cell in enumerate(cells):
            with contextlib.suppress(ValueError):
                cells[i] = json.loads(cell.lower()) if len(cell) < 30 else cell
    if form < 0.94:
        return {str(column[0]): column[1:] for column in zip(*rows)}
    book, whole, broken = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for cells in rows:
        book.active.append([str(cell) if cell == {} else cell for cell in cells])
    book.save(whole)
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(broken, "w") as new:
        for name in old.namelist():
            new.writestr(name, damaged(rng, old.read(name).decode(), 0.3 if "sheet" in name else 0.02))
    return broken.getvalue()


def source(content):
    if isinstance(content, dict):
        return content
    Path("table").write_bytes(content)
    return "table"


def some(rng, chance, **choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < chance}


def test_records():
    def draw(rng):
        numbers = [0, 1, 12, -1, 0.5, 1e308, math.nan, math.inf, "dose", "WT", "arm", "TIME"]
        regimen = dict.fromkeys(("time", "duration", "rate", "interval", "repeats", "compartment"), numbers)
        dose = pk.Dose(rng.choice(numbers), **some(rng, 0.15, **regimen, where=CONDITIONS, steady_state=[True]))
        options = some(
            rng,
            0.08,
            columns=[{rng.choice(NAMES): rng.choice(NAMES)}, {"ID": ["ID", "arm"]}, {"TIME": " "}],
            ignore=[rng.sample(NAMES, 2), ["TIME", "WT"]],
            where=[*CONDITIONS, *CODE, expression(rng, 1)],
            restart=["arm", "WT", ["ID", "TIME"], [], ""],
            lloq=[0.1, -1, math.nan, math.inf, "WT", "", {"1": 2}, {}],
            start=[0, -1e308, 5, math.nan],
            decimal=[",", ".", ""],
            date_order=["dmy", "ymd"],
        )
        text = rng.choice(RECORDS)
        return saved(rng, table(rng, text)), options | {"doses": [dose] * ("AMT" not in text and rng.random() < 0.5)}

    def use(given):
        data = pk.read_data(source(given[0]), **given[1])
        assert len(data.ids) == len(data) and np.isfinite(data.time).all() and np.isfinite(data.start).all()
        assert all(np.isfinite(column).all() for column in data.doses or () if column is not None)

    survive(250, draw, use)


def test_dose_response_tables():
    def draw(rng):
        text, names = rng.choice(ASSAYS)
        odd = {"total": ["n", "10", 10, 0, "²", ""], "group": ["arm", ["arm", "n"], "", "10"], "dose": [*NAMES, " "]}
        columns = some(rng, 0.08, **odd, where=CONDITIONS, percent=[True], decimal=[",", "."], sheet=["Sheet", ""])
        settings = some(rng, 0.1, already_log=["log10"], dose_scale=["linear"], link=["probit"])
        return saved(rng, table(rng, text)), Columns(*names)._replace(**columns), settings

    def use(given):
        found = read_experiment(source(given[0]), given[1], Settings(**given[2]))
        assert len(found.dose) == len(found.assays.x) and not np.isinf(found.dose).any()

    survive(300, draw, use)


def value_for(rng, schema):
    """Mostly of the type that the schema asks for, so that it reaches the code behind the check of types."""
    if rng.random() < 0.04:
        schema = rng.choice([float, str, bool, [str], Each(float)])
    words = ["cp", "CL", "V", "ka", "mg", "dose", "normal", "uniform", "beta", "exact", "emax", "log", "self", "names"]
    words += ["", "ID", "TIME", "x = 1", "transit_absorption", "a\0", "/", *CODE, *CONDITIONS[:3]]
    if isinstance(schema, Either):
        return value_for(rng, rng.choice(schema.options))
    if isinstance(schema, Each):
        return {rng.choice(words): value_for(rng, schema.value) for _ in range(rng.randrange(3))}
    if isinstance(schema, dict):
        return {key: value_for(rng, schema[key]) for key in rng.sample(list(schema), rng.randrange(3))}
    if isinstance(schema, list):
        return [value_for(rng, schema[0]) for _ in range(rng.randrange(4))]
    whole = [0, 1, 2, 3, -1, 60, 2**40, 2**63 - 1, 2**70]
    numbers = [*whole, 0.5, -0.5, 1e308, 1e-320, math.inf, -math.inf, math.nan]
    return rng.choice({str: words, bool: [True, False], int: whole, float: numbers}[schema])


def change(rng, value, schema):
    if isinstance(schema, Either):
        schema = next((it for it in schema.options if isinstance(it, dict) and isinstance(value, dict)), schema)
    if rng.random() < 0.9 and value:
        if isinstance(value, list) and isinstance(schema, list):
            return [change(rng, value[0], schema[0]), *value[1:]]
        if isinstance(value, dict) and isinstance(schema, dict | Each):
            key = rng.choice(list(schema if isinstance(schema, dict) and rng.random() < 0.5 else value))
            inner = schema.value if isinstance(schema, Each) else schema.get(key, str)
            return value | {key: change(rng, value.get(key), inner)}
    return value_for(rng, schema)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


@pytest.mark.parametrize(
    ("line", "hint"),
    [('data =\xa0"a.csv"', "no-break"), ("data = “a.csv”", "straight quotes"), (r'data = "C:\Data"', "path with /")],
)
def test_a_config_from_a_word_processor_or_windows_is_told_what_is_wrong(line, hint):
    Path("config.toml").write_text(f"# a study\n{line}\n", "utf-8")
    with pytest.raises(pk.InputError, match=f"line 2.*data =.*{hint}"):
        load(Path("config.toml"))


def test_configs():
    examples = [tomllib.loads(path.read_text("utf-8")) for path in sorted(CONFIGS.glob("*.toml"))]
    for name in (example["data"] for example in examples if "data" in example):
        Path(name).write_bytes(b"".join((CONFIGS / name).read_bytes().splitlines(keepends=True)[:30]))

    def draw(rng):
        settings = rng.choice(examples)
        for _ in range(rng.randrange(1, 3)):
            settings = change(rng, settings, SCHEMA)
        lines = [f"{key} = {as_toml(value)}" for key, value in settings.items()] if isinstance(settings, dict) else []
        return damaged(rng, "\n".join(lines), 0.1)

    def use(text):
        Path("config.toml").write_text(text, "utf-8")
        config = load(Path("config.toml"))
        for section in (config.observe, config.fit_options, config.inputs):
            with contextlib.suppress(pk.InputError):
                section()
        plan(take_apart(config.model()), config.data(), config.solver(), True)

    survive(150, draw, use)
