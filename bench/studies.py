"""Seeded statistical studies of the fits, and the time that profiles take.

python bench/studies.py [coverage] [small] [starts] [profiles]
"""

import sys
import time
from pathlib import Path

import jax
import numpy as np
import peers
from workloads import TURNOVER, W1_TYPICAL, w2, w2_table

import jaxpkpd as pk
from jaxpkpd.config.load import load

ROOT, SETS, WARNED = Path(__file__).parents[1], 1000, 200
TRUTH = {"R0": 100.0, "kout": 0.2, "Imax": 0.9, "IC50": 2.0}
DOSES = [pk.Dose(60, 12), pk.Dose(600, 54, interval=12, repeats=2)]
KINETICS = {name: pk.Parameter(value, fixed=True) for name, value in {"ka": 1.0, "CL": 1.0, "V": 10.0}.items()}

# name -> the output, the observation model, and the true values of its parameters
ERRORS = {
    "additive": ("R", pk.Normal(additive=3.0), [3.0]),
    "proportional": ("R", pk.Normal(proportional=0.04), [0.04]),
    "combined": ("R", pk.Normal(additive=1.0, proportional=0.04), [1.0, 0.04]),
    "power": ("R", pk.Normal(proportional=0.3, power=pk.Parameter(0.5, fixed=True)), [0.3]),
    "log-normal": ("R", pk.LogNormal(0.04), [0.04]),
    "Student-t": ("R", pk.StudentT(additive=2.5), [2.5]),
    "AR(1)": ("R", pk.Normal(additive=2.0, correlation_time=2.0), [2.0, 2.0]),
    "censored": ("R", pk.Normal(additive=3.0), [3.0]),
    "Poisson": ("events", pk.Poisson(), []),
    "binomial": ("chance", pk.Binomial(400), []),
    "own density": ("R", pk.LogDensity(jax.scipy.stats.norm.logpdf, scale=3.0), [3.0]),
}


def simulated_fits(error, samples, sets):
    """Each data set is one subject, who gets a low dose and then three high ones."""
    output, observation, _ = ERRORS[error]
    start = {"R0": 80.0, "kout": 0.3, "Imax": pk.Parameter(0.5, lower=0, upper=1), "IC50": 1.0}
    truth, model = (
        pk.library(
            "first_order_absorption",
            "inhibit_production",
            equations="events = 8 * R; chance = R / 125",
            **KINETICS,
            **values,
        )
        for values in (TRUTH, start)
    )
    design = pk.study(np.linspace(0, 144, samples), DOSES, subjects=sets)
    source = pk.Normal(additive=3.0) if error == "own density" else observation
    drawn = pk.simulate(truth, design, observe={output: source}, seed=list(ERRORS).index(error))
    table = drawn.to_frame().rename(columns={f"observed({output})": "DV"})[["id", "time", "DV"]]

    def fit(rows):
        lloq = 14 if error == "censored" else None
        return pk.fit(model, pk.read_data(rows, doses=DOSES, lloq=lloq), observe={output: observation})

    return table, fit


def covered(frame, truth):
    lower, upper = (frame[side].to_numpy().reshape(-1, len(truth)) for side in ("lower", "upper"))
    return 100 * np.mean((lower <= truth) & (truth <= upper), axis=0)


def coverage(errors=tuple(ERRORS), samples=97, with_warnings=True):
    print(f"Coverage (%) in {SETS:,} data sets of {samples} samples: R0, kout, Imax, IC50, then the error's own")
    every = []
    for error in errors:
        table, fit_to = simulated_fits(error, samples, SETS)
        fit, truth = fit_to(table), np.array([*TRUTH.values(), *ERRORS[error][2]])
        profile, wald = covered(pk.profile(fit).to_frame(), truth), covered(fit.to_frame(), truth)
        line = f"  {error:13} profile {np.round(profile, 1)}  Wald {np.round(wald, 1)}"
        if with_warnings:  # each set alone, since one fit of many subjects shares its false alarms among them
            warned = [bool(fit_to(rows).warnings) for _, rows in list(table.groupby("id"))[:WARNED]]
            line += f"  warned {100 * np.mean(warned):.1f}% of {len(warned)}"
        print(line, flush=True)
        every += list(profile)
    print(f"  profile: mean {np.mean(every):.1f}, least {np.min(every):.1f}")


def small():
    for samples in (7, 10, 13, 25):
        coverage(["additive"], samples, with_warnings=False)


def starts():
    _, observe, values = w2(2048)
    data, rng = pk.read_data(w2_table(values)), np.random.default_rng(0)

    def least(factors, **options):
        given = zip(W1_TYPICAL.items(), factors)
        parameters = {
            name: pk.per_subject(value * f, prior=pk.LogNormalPrior(value, 1.0)) for (name, value), f in given
        }
        return pk.fit(pk.from_equations(TURNOVER, **parameters), data, observe=observe, **options).objective

    best = least(np.ones((6, len(data))), starts=32)
    for label, exponents in (
        ("up to", rng.uniform(-1, 1, (6, len(data)))),
        ("exactly", rng.choice([-1, 1], (6, len(data)))),
    ):
        default, single = least(10.0**exponents), least(10.0**exponents, starts=1)
        shares = (100 * np.mean(it < np.fmin(best, np.fmin(default, single)) + 1e-3) for it in (default, single))
        print(f"W2 from {label} 10 times off: {next(shares):.2f}% reach the best; {next(shares):.2f}% with starts=1")


def profiles():
    real = ROOT.parent / "shared/reference/population/warfarin.csv"
    config = load(ROOT / "configs/warfarin.toml", real if real.exists() else None)
    found = peers.timed(pk.profile, pk.fit(config.model(), config.data(), observe=config.observe()), repeats=3)
    closed = np.count_nonzero(found.values.to_frame()["status"] == "ok")
    print(f"{'Real' if real.exists() else 'Simulated'} warfarin: {closed} closed profiles in {found.seconds:.2f} s")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("coverage", "small", "starts", "profiles"):
        began = time.perf_counter()
        {"coverage": coverage, "small": small, "starts": starts, "profiles": profiles}[name]()
        print(f"({name} took {time.perf_counter() - began:.0f} s)")
