"""Input estimation: a collection of problems with known inputs, and the mouse case beside CasADi.

python bench/inputs.py collection [--replicates N] [VARIANT ...]
python bench/inputs.py mouse
python bench/inputs.py cimetidine
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import integrate, signal, stats

import jaxpkpd as pk

SPARSE = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12])
DENSE = np.r_[np.arange(1, 9) / 4, np.arange(5, 17) / 2, 9, 10, 11, 12]
GRID, TOTAL, PROPORTIONAL, ADDITIVE = np.linspace(0.02, 11.98, 300), 60.0, 0.08, 0.02
SHAPES = {
    "first order": stats.expon(scale=1.2).pdf,
    "smooth": stats.invgauss(0.6, scale=3).pdf,
    "double peak": lambda t: 0.55 * stats.gamma.pdf(t, 4, scale=0.2) + 0.45 * stats.norm.pdf(t, 3.5, 0.6),
    "lagged": stats.expon(1.2, 1.5).pdf,
    "pulsed": lambda t: 0.02 + sum(0.25 * stats.norm.pdf(t, peak, 0.4) for peak in (1.2, 4, 6.8)),
    "step": stats.uniform(0.8, 4).pdf,
}
PROBLEMS = [
    ("first order", "linear", "sparse"),
    ("smooth", "linear", "sparse"),
    ("smooth", "saturable", "dense"),
    ("double peak", "linear", "dense"),
    ("double peak", "saturable", "sparse"),
    ("lagged", "linear", "sparse"),
    ("lagged", "saturable", "dense"),
    ("pulsed", "linear", "dense"),
    ("step", "linear", "dense"),
    ("step", "saturable", "sparse"),
]
BRIEF = {"ess": 0, "draws": 200, "max_iterations": 200}  # enough for a band, but not run to convergence
QUADRATIC = {"uncertainty": "quadratic"}
VARIANTS = {
    "default": ({}, {}),
    "brief": ({}, BRIEF),
    "second-derivative": ({"prior": "second-derivative"}, BRIEF),
    "matern": ({"prior": "matern", "length": 2.0}, BRIEF),
    "entropy": ({"prior": "entropy"}, BRIEF),
    "linear": ({"scale": "linear"}, BRIEF),
    "linear-second-derivative": ({"scale": "linear", "prior": "second-derivative"}, BRIEF),
    "steps": ({"basis": "steps"}, BRIEF),
    "karhunen-loeve": ({"basis": "karhunen-loeve"}, BRIEF),
    "exponentials": ({"basis": "exponentials"}, QUADRATIC),
    "inverse-gaussians": ({"basis": "inverse-gaussians"}, QUADRATIC),
    **{
        rule: ({"weight": rule}, QUADRATIC)
        for rule in ("marginal", "discrepancy", "cross-validation", "generalised-cross-validation", "l-curve")
    },
    "bootstrap": ({"weight": "marginal"}, {"uncertainty": "bootstrap", "replicates": 100}),
}


def simulated(replicates):
    """Every replicate of every problem as a subject; each one's true input on the grid, and its bioavailability."""
    rng, frames, truths = np.random.default_rng(0), [], []
    for number, (shape, kind, design) in enumerate(PROBLEMS):
        times, CL, Vmax = {"sparse": SPARSE, "dense": DENSE}[design], *{"linear": (5, 0), "saturable": (1, 15)}[kind]

        def rates(t, y, shape=shape, CL=CL, Vmax=Vmax):
            return [TOTAL * SHAPES[shape](t) - y[0] / 10 * (CL + Vmax / (2 + y[0] / 10)), TOTAL * SHAPES[shape](t)]

        amount, total = integrate.solve_ivp(rates, (0, 12), [0, 0], t_eval=times, rtol=1e-8, max_step=0.02).y
        for replicate in range(replicates):
            values = rng.normal(amount / 10, np.hypot(PROPORTIONAL * amount / 10, ADDITIVE))
            frames.append(
                pd.DataFrame({"ID": f"{number}/{replicate}", "TIME": times, "DV": values, "CL": CL, "Vmax": Vmax})
            )
            truths.append(np.append(TOTAL * SHAPES[shape](GRID), total[-1] / 100))
    return pk.read_data(pd.concat(frames)), np.array(truths)[:, :-1], np.array(truths)[:, -1]


def collection(options):
    data, truth, fraction = simulated(options.replicates)
    model = pk.from_equations("d/dt(central) = u - cp * (CL + Vmax / (2 + cp)); cp = central / 10")
    error = pk.Normal(additive=pk.Parameter(ADDITIVE, fixed=True), proportional=pk.Parameter(PROPORTIONAL, fixed=True))
    print("Errors are in % of the truth's root mean square, and of F. Coverage is in %. Time includes compiling.")
    for name in options.variants or VARIANTS:
        (setting, rest), start = VARIANTS[name], time.process_time()
        found = pk.estimate_input(
            model, data, observe={"cp": error}, inputs={"u": pk.Input(dose=100, **setting)}, **rest
        )
        seconds, curves = time.process_time() - start, found.inputs(GRID)
        estimate, lower, upper = (curves[it].to_numpy().reshape(truth.shape) for it in ("estimate", "lower", "upper"))
        margin, F = 0.01 * truth.max(axis=1, keepdims=True), found.to_frame().query("parameter == 'bioavailability(u)'")
        scores = {
            "error": np.sqrt(np.mean((estimate - truth) ** 2, axis=1) / np.mean(truth**2, axis=1)),
            "bands": np.mean((lower - margin <= truth) & (truth <= upper + margin), axis=1),
            "F error": abs(F["estimate"].to_numpy() / fraction - 1),
            "F covered": ((F["lower"] <= fraction) & (fraction <= F["upper"])).to_numpy(),
            "ok": (found.status == 0) | ((found.status == pk.Status.CHAINS_NOT_CONVERGED) & (rest is BRIEF)),
        }
        table = (
            100
            * pd.DataFrame(scores)
            .groupby(np.repeat([", ".join(it) for it in PROBLEMS], options.replicates), sort=False)
            .mean()
        )
        cells = "  ".join(f"{key} {value:5.1f}" for key, value in table.mean().items())
        print(f"{name:29}{cells}  {seconds / len(truth):.3f} s each", flush=True)
        if name == "default":
            print(table.round(1).to_string(), flush=True)


def cimetidine(options):
    """The real study, by the command on its defaults. Its table is kept outside this project."""
    config, table = (
        Path(__file__).with_name("cimetidine.toml"),
        options.shared / "reference/input_estimation/cimetidine.csv",
    )
    line, start = [sys.executable, "-m", "jaxpkpd", "deconvolve", config, "--data", table], time.perf_counter()
    subprocess.run([*line, "--out", out := Path("results/cimetidine")], check=True)
    fraction = pd.read_csv(out / "estimates.csv").query("parameter == 'bioavailability(u)'")["estimate"].mean()
    curves = pd.read_csv(out / "inputs.csv").groupby("id")["estimate"]
    double = sum(len(signal.find_peaks(np.r_[0, u], prominence=0.05 * u.max())[0]) > 1 for _, u in curves)
    print(f"Mean F {fraction:.3f}, where urine gives 0.62; {double} of 12 have two peaks or more")
    print(f"The command took {time.perf_counter() - start:.0f} s")
    return abs(fraction - 0.62) > 0.07


def mouse(options):
    import mouse_peer

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    return mouse_peer.compare()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("collection", "mouse", "cimetidine"))
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    parser.add_argument("--replicates", type=int, default=10)
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    options = parser.parse_intermixed_args()
    sys.exit(bool(globals()[options.job](options)))
