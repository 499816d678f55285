"""Time each analysis as a user meets it: by the command and from Python, cold and warm, small and large.

    python bench/features.py [JOB ...] [--size small|large]

The models are not those that the engine was tuned on. "Cold" has an empty cache. A command's time includes starting,
reading, the report and writing; Python's is that of the one call, first with nothing compiled and then once more.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SATURABLE = """
[model]
equations = '''
d/dt(depot) = -ka * depot
d/dt(central) = ka * depot - Vm * cp / (Km + cp)
cp = central / V
'''
[parameters]
ka = { value = 1.2, omega = 0.4 }
V = { value = 40.0, omega = 0.25 }
Vm = { value = 25.0, omega = 0.3 }
Km = { value = 3.0, omega = 0.3 }
[observations]
cp = { additive = { value = 0.1, fixed = true }, proportional = 0.1 }
"""
ABSORBED = """
[model]
equations = "d/dt(central) = u - 25 * cp / (3 + cp); cp = central / 40"
[observations]
cp = { additive = { value = 0.1, fixed = true }, proportional = { value = 0.1, fixed = true } }
[inputs.u]
dose = 300
"""
TIMES = [0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24]
# The command, its function, its config, and the small and large numbers of subjects or curves
JOBS = {
    "simulate": ("simulate", "individual.simulate:simulate", SATURABLE, 12, 100_000),
    "fit": ("fit", "individual.fit:fit", SATURABLE, 12, 5_000),
    "pooled": ("fit", "individual.fit:fit", SATURABLE + '[fit]\nmethod = "pooled"', 12, 2_000),
    "sample": ("sample", "posterior.sample:sample", SATURABLE, 12, 100),
    "focei": ("fit", "population.fit:fit_population", SATURABLE + '[fit]\nmethod = "focei"', 12, 1_000),
    "saem": ("fit", "population.fit:fit_population", SATURABLE + '[fit]\nmethod = "saem"', 12, 1_000),
    "deconvolve": ("deconvolve", "inputs.estimate:estimate_input", ABSORBED, 1, 12),
    "dose-response": ("dose-response", "doseresponse.fit:fit_dose_response", None, 3, 100_000),
}


def write_study(job, count, folder):
    """Simulated data. Returns the command's arguments."""
    import numpy as np
    import pandas as pd

    import jaxpkpd as pk
    from jaxpkpd.config.load import load

    command, _, config, *_ = JOBS[job]
    if config is None:
        rng, dose = np.random.default_rng(1), np.repeat(3.0 ** np.arange(9), 2)
        ec50, hill = 10 ** rng.uniform(1, 3, (count, 1)), rng.uniform(0.7, 2, (count, 1))
        signal = 5 + 95 / (1 + (dose / ec50) ** hill) + rng.normal(0, 5, (count, len(dose)))
        table = {"well": np.arange(count).repeat(len(dose)), "nM": np.tile(dose, count), "signal": signal.ravel()}
        pd.DataFrame(table).round(2).to_csv(folder / "study.csv", index=False)
        return [command, "study.csv", "--dose", "nM", "--response", "signal", "--group", "well"]
    (path := folder / "study.toml").write_text(SATURABLE)
    truth, design = load(path), pk.study(TIMES, pk.Dose(300), subjects=count)
    model = pk.virtual_population(truth.model(), design, seed=1)
    if config is ABSORBED:
        model = pk.from_equations(model.equations.text, ka=pk.per_subject(model.ka), V=40.0, Vm=25.0, Km=3.0)
    drawn = pk.simulate(model, design, observe=truth.observe(), seed=1).to_frame()
    drawn.rename(columns={"observed(cp)": "DV"})[["id", "time", "DV"]].round(4).to_csv(
        folder / "study.csv", index=False
    )
    doses = "[records]\nstart = 0" if config is ABSORBED else "[[doses]]\namount = 300"
    path.write_text(f'data = "study.csv"\n{config}\n{doses}\n')
    return [command, "study.toml"]


def first_run(target, arguments):
    """In a fresh process: the command, with its call of `target` timed on the way, and then that call again."""
    from jaxpkpd import cli

    cli._tune_process()
    home, name = target.split(":")
    module, calls = importlib.import_module(f"jaxpkpd.{home}"), []
    function = getattr(module, name)

    def timed(*args, **options):
        began, result = time.time(), function(*args, **options)
        calls.append((time.time() - began, args, options, int((result.status != 0).sum())))
        return result

    setattr(module, name, timed)
    assert cli.main(arguments) == 0
    ended = time.time()
    timed(*calls[0][1], **calls[0][2])
    print(json.dumps([ended, calls[0][0], calls[-1][0], calls[0][3]]))


def measure(job, count):
    with tempfile.TemporaryDirectory() as folder:
        arguments, environment = write_study(job, count, Path(folder)), os.environ | {"XDG_CACHE_HOME": folder}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)

        def run(*line):
            return subprocess.run([sys.executable, *line], cwd=folder, env=environment, check=True, stdout=-1).stdout

        began = time.time()
        ended, first, again, flagged = json.loads(run(__file__, "--first", JOBS[job][1], *arguments).splitlines()[-1])
        restarted = time.time()
        run("-m", "jaxpkpd", *arguments)
        times = ended - began, time.time() - restarted, first, again
    print(f"{job:14}{count:9,}", *(f"{it:12.3g}" for it in times), f"{flagged:8}", flush=True)


def help_time():
    times = []
    for _ in range(5):
        began = time.time()
        subprocess.run([sys.executable, "-m", "jaxpkpd", "--help"], check=True, capture_output=True)
        times.append(time.time() - began)
    print(f"jaxpkpd --help takes {sorted(times)[2]:.3f} s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first"]:
        sys.exit(first_run(sys.argv[2], sys.argv[3:]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--size", choices=("small", "large"))
    options = parser.parse_args()
    help_time()
    print(f"{'Seconds':14}{'Size':>9} Command cold  Command warm Python first Python again  Flagged")
    for job in options.jobs or JOBS:
        for size, count in zip(("small", "large"), JOBS[job][3:]):
            if options.size in (None, size):
                measure(job, count)
