"""The commands, configs and result files."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxpkpd.cli import delivery, main
from jaxpkpd.report.files import require_room, write_results

CONFIG = """
data = "study.csv"
[model]
equations = "d/dt(central) = -CL * cp; cp = central / V; CL = CLkg * WT"
[parameters]
CLkg = 0.02
V = { value = 8.0, shared = true }
[observations]
cp = { additive = { value = 0.2, fixed = true } }
"""
DATA = """ID,TIME,AMT,DV,WT
007,0,100,.,50
007,1,0,9.1,50
007,8,0,4.4,50
=1+1,0,100,.,80
=1+1,2,0,7.2,80
=1+1,6,0,3.9,80
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delivery, "use_compile_cache", lambda: None)
    Path("study.toml").write_text(CONFIG)
    Path("study.csv").write_text(DATA)


def read(path):
    return pd.read_csv(path, dtype={"id": str}, keep_default_na=False)


@pytest.mark.optimised
def test_the_warfarin_example_runs_in_a_fresh_process_and_fills_a_private_cache(tmp_path, environment):
    assert main(["example", "warfarin"]) == 0
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-m", "jaxpkpd", "fit", "warfarin.toml"], check=True, env=environment)
    estimates = read("results/warfarin-fit/estimates.csv")
    assert len(estimates) == 32 * 8 and set(estimates["status"]) == {"ok"}
    assert estimates.groupby("parameter")["estimate"].median()["CL"] == pytest.approx(0.135, rel=0.15)
    assert json.loads(Path("results/warfarin-fit/summary.json").read_text())["way"] == "fused"
    assert any((tmp_path / "jaxpkpd").iterdir()) and (tmp_path / "jaxpkpd").stat().st_mode & 0o077 == 0


def test_a_later_run_traces_nothing_unless_the_equations_change_or_the_cache_is_damaged(tmp_path, environment):
    code = """
import sys, numpy as np
from jaxpkpd import cli, tracing
from jaxpkpd.batch.nested import map_chunks
assert cli.main(["simulate", "study.toml", "--out", "out"]) == 0
assert map_chunks(tracing.cholesky, np.full((1, 1, 1), 4.0), cores=1).item() == 2
"""
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}

    def run(config):
        Path("study.toml").write_text(config)
        log = subprocess.run([sys.executable, "-c", code], env=environment, check=True, capture_output=True).stderr
        return log.count(b"Compiling jit(once"), read("out/predictions.csv")["CL"][0]

    assert run(CONFIG) == (2, 1.0)
    assert run(CONFIG.replace("0.02", "0.04")) == (0, 2.0)
    for entry in (tmp_path / "jaxpkpd").glob("jaxpkpd-*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert run(CONFIG) == (2, 1.0)
    assert run(CONFIG.replace("* WT", "* WT * 3")) == (1, 3.0)


def test_help_does_not_import_jax():
    code = "import sys, jaxpkpd.cli; jaxpkpd.cli.main(['example']); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def test_fit_writes_the_result_files():
    assert main(["fit", "study.toml", "--out", "out"]) == 0
    estimates, predictions = read("out/estimates.csv"), read("out/predictions.csv")
    summary = json.loads(Path("out/summary.json").read_text())
    assert list(estimates) == ["id", "parameter", "estimate", "se", "lower", "upper", "status"]
    assert list(zip(estimates["id"], estimates["parameter"])) == [
        ("", "V"),
        ("007", "CLkg"),
        ("007", "CL"),
        ("'=1+1", "CLkg"),
        ("'=1+1", "CL"),
    ]
    np.testing.assert_allclose(estimates.iloc[2, 2:4].astype(float), 50 * estimates.iloc[1, 2:4].astype(float))
    assert list(predictions)[:6] == ["id", "time", "output", "observed", "predicted", "residual"]
    assert summary["ofv"] == pytest.approx(np.sum((predictions["residual"] / 0.2) ** 2 + np.log(0.04)))
    assert summary["log_likelihood"] == pytest.approx(-summary["ofv"] / 2 - 2 * np.log(2 * np.pi))
    assert summary["format"] == 1 and summary["data"]["sha256"] == hashlib.sha256(DATA.encode()).hexdigest()


def test_simulate_writes_every_state_and_definition():
    assert main(["simulate", "study.toml", "--out", "out"]) == 0
    predictions = read("out/predictions.csv")
    assert list(predictions) == ["id", "time", "central", "cp", "CL"]
    np.testing.assert_allclose(predictions["cp"], 12.5 * np.exp(-predictions["CL"] / 8 * predictions["time"]))


def test_a_study_can_be_described_in_the_config():
    assert main(["example", "regimens"]) == 0 and main(["simulate", "regimens.toml", "--out", "out"]) == 0
    exposure, parameters = read("out/exposure.csv"), read("out/parameters.csv")
    np.testing.assert_allclose(exposure["AUC(cp)"], 200 / parameters["CL"], rtol=1e-6)
    assert "observed(cp)" in read("out/predictions.csv")


def test_a_rerun_replaces_its_own_files_and_no_others(capsys):
    assert main(["fit", "study.toml", "--out", "out"]) == 0
    Path("out/notes.txt").write_text("mine")
    assert main(["simulate", "study.toml", "--out", "out"]) == 0
    assert sorted(os.listdir("out")) == ["notes.txt", "predictions.csv", "summary.json"]
    Path("out/predictions.csv").write_text("edited")
    assert main(["simulate", "study.toml", "--out", "out"]) == 2
    assert Path("out/predictions.csv").read_text() == "edited" and "has been edited" in capsys.readouterr().err


def test_a_failed_write_leaves_the_earlier_result_whole(monkeypatch):
    assert main(["fit", "study.toml", "--out", "out"]) == 0
    before = {path.name: path.read_bytes() for path in Path("out").iterdir()}

    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full_disk)
    assert main(["simulate", "study.toml", "--out", "out"]) == main(["simulate", "study.toml", "--out", "new"]) == 1
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == before
    assert sorted(os.listdir()) == ["out", "study.csv", "study.toml"]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_being_stopped_at_any_move_leaves_one_whole_result(stop, monkeypatch):
    """After the first `SystemExit` nothing more gets done, as after a kill."""
    old, new, plain = {"a.csv": "old", "gone.csv": "old"}, {"a.csv": "new", "b.csv": "new"}, Path.replace
    for moves in range(4):
        folder, calls = Path(f"out{moves}"), itertools.count()
        write_results(folder, old, {"versions": {"jaxpkpd": "0"}})

        def replace(path, target, moves=moves, calls=calls):
            if (call := next(calls)) == moves or (stop is SystemExit and call > moves):
                raise stop
            return plain(path, target)

        with monkeypatch.context() as patch, pytest.raises(stop):
            patch.setattr(Path, "replace", replace)
            write_results(folder, new, {"versions": {"jaxpkpd": "0"}})
        if stop is SystemExit:
            assert not (folder / "summary.json").exists() or {it.read_text() for it in folder.glob("*.csv")} == {"old"}
            require_room(folder)
        assert {it.name: it.read_text() for it in folder.iterdir() if it.name != "summary.json"} == new
        assert json.loads((folder / "summary.json").read_text())["files"].keys() == new.keys()


def test_a_killed_command_goes_on_without_a_cache_to_write_to(environment):
    Path("cache").write_text("a file, so no folder can be made here")
    code = """
import os, signal, sys
from jaxpkpd import cli
from jaxpkpd.batch import checkpoint
from jaxpkpd.individual import simulate
simulate._PART, checkpoint._EVERY, write = 1, -1, checkpoint.Checkpoint.write
checkpoint.Checkpoint.write = lambda self: (write(self), os.kill(os.getpid(), signal.SIGKILL))
sys.exit(cli.main(["simulate", "study.toml", "--out", "out"]))
"""
    environment |= {"XDG_CACHE_HOME": str(Path("cache").resolve())}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == -9 and not Path("out").exists()
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0  # it saved nothing anew
    assert main(["simulate", "study.toml", "--out", "whole"]) == 0 and not Path("out.checkpoint").exists()
    assert Path("out/predictions.csv").read_bytes() == Path("whole/predictions.csv").read_bytes()


def test_nothing_computed_is_status_one_and_no_folder(capsys):
    Path("study.toml").write_text(CONFIG.replace("CLkg * WT", "CLkg * log(-WT)"))
    assert main(["simulate", "study.toml", "--out", "out"]) == 1
    assert not Path("out").exists() and "007" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[parameters]", "[paramters]", 'did you mean "parameters"'),
        ("shared = true", "shraed = true", 'in parameters.V; did you mean "shared"'),
        ("0.02", '"0.02"', "parameters.CLkg must be a number or a table"),
        ("0.02", "nan", "CLkg needs a finite value"),
        ("0.02", "{ value = 1, prior = { normal = [1] } }", "write one prior"),
        ("0.02", "= 2", "line 6"),
        ("central / V", "central / / V", "[model]: equations, line 1"),
        ("value = 0.2,", "value = -0.2,", "[observations]: cp: neither the value of additive"),
        ("cp = { add", "cq = { add", '"cq" is observed'),
        ("study.csv", "absent.csv", "absent.csv: No such file"),
        ("[observations]", '[fit]\nmethod = "fast"\n[observations]', 'no method "fast"'),
    ],
)
def test_bad_input_is_status_two_with_its_place(old, new, message, capsys):
    Path("study.toml").write_text(CONFIG.replace(old, new))
    assert main(["fit", "study.toml", "--out", "out"]) == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_an_example_does_not_replace_a_users_file():
    Path("warfarin.csv").write_text("mine")
    assert main(["example", "warfarin"]) == 2
    assert Path("warfarin.csv").read_text() == "mine" and not Path("warfarin.toml").exists()


def test_priors_error_models_and_further_intervals_from_a_config():
    config = CONFIG.replace("V = { value = 8.0, shared = true }", "V = 8.0").replace("cp = { add", "cp = { df = 5, add")
    joint = "[[priors]]\ncentre = { CLkg = 0.02, V = 10 }\ncovariance = [[0.1, 0.02], [0.02, 0.1]]\nlog = true\n"
    Path("study.toml").write_text(config + joint + "[fit]\nprofile = true\nbootstrap = 200\n")
    assert main(["fit", "study.toml", "--out", "out"]) == 0
    wald, profiled, resampled = (read(f"out/{name}.csv") for name in ("estimates", "profile", "bootstrap"))
    for other in (profiled, resampled):
        assert list(other["parameter"]) == list(wald["parameter"])
        np.testing.assert_allclose(other["lower"], wald["lower"], rtol=0.1)
    assert "Profile likelihood" in Path("out/report.html").read_text("utf-8")


def test_random_effects_need_a_population_method(capsys):
    Path("study.toml").write_text(CONFIG + '\n[population]\ncorrelated = [["CLkg", "V"]]\n')
    assert main(["fit", "study.toml"]) == 2 and "needs a population method" in capsys.readouterr().err


def test_sample_writes_medians_diagnostics_and_draws():
    Path("line.csv").write_text("TIME,DV\n0,1.1\n1,2.9\n2,5.2\n3,6.8\n")
    Path("line.toml").write_text(
        'data = "line.csv"\n[model]\nequations = "y = a + b * t; twice = 2 * b"\n'
        "[parameters]\na = { value = 0, prior = { cauchy = [0, 10] } }\nb = 1\n"
        "[observations]\ny = { additive = { value = 0.2, fixed = true } }\n[sample]\nseed = 3\n[fit]\nstarts = 1\n"
    )
    assert main(["sample", "line.toml", "--out", "out"]) == 0
    estimates, draws = read("out/estimates.csv").set_index("parameter"), read("out/draws.csv")
    assert list(estimates["estimate"]) == pytest.approx(list(draws[["a", "b", "twice"]].median()))
    assert estimates.loc["b", "estimate"] == pytest.approx(1.94, abs=0.02) and set(estimates["status"]) == {"ok"}
    assert read("out/diagnostics.csv")["ess_tail"].min() >= 1000 and len(read("out/predictions.csv")) == 4
    assert json.loads(Path("out/summary.json").read_text())["seed"] == 3
    assert all(title in Path("out/report.html").read_text("utf-8") for title in ("Traces", "Pairs", "Default priors"))
