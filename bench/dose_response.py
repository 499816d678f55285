"""Time dose-response fits beside their peers, check that they agree, and study the intervals.

    python bench/dose_response.py [JOB ...] [--screen FILE]

The exit status is 1 if any peer finds a better or a different fit.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, special

import jaxpkpd as pk

ROOT = Path(__file__).parents[1]
CURVES = 100_000


def continuous_screen(count, doses=8, replicates=3, seed=0):
    """Falling curves over 3.5 decades, with noise of 5% of their height."""
    rng, x = np.random.default_rng(seed), np.linspace(-4, 4, doses).repeat(replicates)
    middle, hill = rng.uniform(-2, 2, (count, 1)), rng.uniform(0.7, 2, (count, 1))
    y = 100 * special.expit(-hill * (x - middle)) + rng.normal(0, 5, (count, len(x)))
    dose = np.tile([float(f"{it:.4g}") for it in np.exp(x)], count)
    return pd.DataFrame({"curve": np.arange(count).repeat(len(x)), "dose": dose, "y": y.ravel().round(2)})


def quantal_screen(count, seed=0):
    """Six doses that double, with 20 animals each."""
    rng, dose = np.random.default_rng(seed), 2.0 ** np.arange(6)
    middle, slope = rng.uniform(0.5, 1.0, (count, 1)), rng.uniform(2.5, 5, (count, 1))
    y = rng.binomial(20, special.expit(slope * (np.log10(dose) - middle)))
    return pd.DataFrame({"curve": np.arange(count).repeat(6), "dose": np.tile(dose, count), "y": y.ravel(), "n": 20})


def timed(function, repeats=3):
    """The best warm time, the first call's excess, and the result."""
    seconds = []
    for _ in range(repeats + 1):
        start, result = time.perf_counter(), function()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:]), seconds[0] - min(seconds[1:]), result


def in_r(job, table):
    """The rate, and a value for each curve; or None without R."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder) / "table.csv", index=False)
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), job, folder], check=True, capture_output=True)
        numbers = np.fromfile(next(Path(folder).glob("out-*.bin")))
    return (len(numbers) - 1) / numbers[0], numbers[1:]


def curve_fit_squares(x, y):
    """As its expert would: MINPACK on log dose, with a Jacobian and starts from the data."""

    def curve(x, bottom, top, middle, hill):
        return bottom + (top - bottom) * special.expit(hill * (x - middle))

    def jacobian(x, bottom, top, middle, hill):
        share = special.expit(hill * (x - middle))
        rate = (top - bottom) * share * (1 - share)
        return np.array([1 - share, share, -hill * rate, (x - middle) * rate])

    low, high = y.min(), y.max()
    start = low, high, x[np.argmin(abs(y - (low + high) / 2))], 1.0 if y[-1] > y[0] else -1.0
    try:
        residuals = optimize.curve_fit(
            curve, x, y, start, jac=jacobian, col_deriv=True, check_finite=False, full_output=True
        )[2]["fvec"]
    except RuntimeError:
        return np.nan
    return residuals @ residuals


def ours(table, *columns):
    count, fit = table["curve"].nunique(), lambda: pk.fit_dose_response(table, *columns, group="curve", cores=1)
    seconds, first, result = timed(fit)
    with_table = timed(lambda: fit().to_frame(), 2)[0]
    print(f"  jaxpkpd, from a DataFrame  {count / seconds:9,.0f}/s  first call +{first:.1f} s")
    print(f"  the same with to_frame()   {count / with_table:9,.0f}/s")
    return count / seconds, result


def versus(name, rate, our_rate, agreeing):
    print(f"  {name:27}{rate:9,.0f}/s  jaxpkpd is {our_rate / rate:.1f}×, and as good for {np.mean(agreeing):.2%}")
    return np.mean(agreeing) >= 0.999


def continuous(_):
    agreed = []
    for doses, replicates in ((8, 3), (24, 1)):
        print(f"Four-parameter curves: {doses} doses × {replicates}")
        table = continuous_screen(CURVES, doses, replicates)
        rate, fit = ours(table, "dose", "y")
        squares, x = fit.statistics()["rss"].to_numpy(), np.log(table["dose"].to_numpy()[:24])
        y = table["y"].to_numpy().reshape(-1, 24)[:3000]
        with warnings.catch_warnings(action="ignore"):
            seconds, _, theirs = timed(lambda x=x, y=y: np.array([curve_fit_squares(x, row) for row in y]))
        peers = {"SciPy curve_fit": (len(y) / seconds, theirs), "drc": in_r("continuous", table[: 24 * 150])}
        for name, (peer_rate, theirs) in ((name, it) for name, it in peers.items() if it):
            agreed.append(versus(name, peer_rate, rate, ~(squares[: len(theirs)] > theirs * (1 + 1e-7))))
    return all(agreed)


def quantal(_):
    print("Six-dose logit assays")
    table = quantal_screen(3 * CURVES)
    rate, fit = ours(table, "dose", "y", "n")
    if not (peer := in_r("quantal", table[: 6 * 5000])):
        return True
    return versus("glm.fit", peer[0], rate, ~(abs(fit["slope"][: len(peer[1])] / peer[1] - 1) > 1e-5))


def screen(options):
    """A real screen, where most curves are flat, steps or without a plateau, and get four starts."""
    if not options.screen.is_file():
        return True
    seconds, _, fit = timed(lambda: pk.fit_dose_response(options.screen, cores=1))
    print(f"{options.screen.name}\n  jaxpkpd, from the file     {len(fit.ids) / seconds:9,.0f}/s")
    table = pd.read_csv(options.screen, index_col=0)
    x = np.log(np.maximum(table.columns.astype(float), 1e-30)).to_numpy()
    rows = [(x[~np.isnan(y)], y[~np.isnan(y)]) for y in table.to_numpy()]
    with warnings.catch_warnings(action="ignore"):
        peer_seconds, _, theirs = timed(lambda: np.array([curve_fit_squares(*row) for row in rows]), 1)
    ratio = fit.statistics()["rss"].to_numpy() / theirs
    versus("SciPy curve_fit, one start", len(rows) / peer_seconds, len(rows) / seconds, ~(ratio > 1.005))
    print(f"  SciPy fails on {np.isnan(ratio).mean():.0%}, and ends at a worse optimum on {np.mean(ratio < 0.995):.0%}")
    return np.mean(ratio > 1.005) < 0.01


def run_command(folder, *arguments):
    """The seconds that it takes."""
    command = [sys.executable, "-m", "jaxpkpd", "dose-response", *arguments, "--out", Path(folder) / "out"]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_CACHE_HOME": folder})
    return time.perf_counter() - start


def million(_):
    from jaxpkpd.report.csv import write_csv

    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "table.csv").open("wb") as file:
            for part in range(20):
                table = continuous_screen(50_000, seed=part)
                names = np.array([f"CMPD-{part * 50_000 + i:07}" for i in range(50_000)], object)
                write_csv(table.assign(curve=names.repeat(24)), piece := Path(folder) / "piece.csv")
                file.write(piece.read_bytes().split(b"\n", bool(part))[-1])
        seconds = run_command(folder, path, "--dose", "dose", "--response", "y", "--group", "curve")
        sizes = (it.stat().st_size / 1e6 for it in (path, Path(folder) / "out" / "estimates.csv"))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
        print(f"A million curves, {next(sizes):.0f} MB of CSV to {next(sizes):.0f} MB: {seconds:.0f} s, {peak:.2f} GB")
    return peak < 4


def coverage(_):
    """How often 95% limits hold the truth, and how often noise is given an ED50."""
    rng, count, dose = np.random.default_rng(1), 10_000, 2.0 ** np.arange(6)
    curve, x = np.arange(count), np.linspace(-4, 4, 8).repeat(3)
    counts = {"curve": curve.repeat(6), "dose": np.tile(dose, count), "n": 20}
    measured = {"curve": curve.repeat(24), "dose": np.tile(np.exp(x), count)}
    studies = {
        "quantal": (
            counts,
            "n",
            5.0,
            lambda on: rng.binomial(20, special.expit(on * 4 * np.log10(counts["dose"] / 5))),
        ),
        "continuous": (measured, None, 1.0, lambda on: rng.normal(1 / (1 + measured["dose"] ** on), 0.05)),
    }
    for name, (design, total, truth, draw) in studies.items():
        fit, flat = (pk.fit_dose_response(design | {"y": draw(on)}, "dose", "y", total, "curve") for on in (1, 0))
        found = fit.intervals()
        shares = ((found["lower"] <= truth) & (truth <= found["upper"])).groupby(found["interval"]).mean()
        print(f"{name}: " + ", ".join(f"{method} {share:.1%}" for method, share in shares.items()), end="; ")
        if not total:
            found = pk.fit_dose_response(design | {"y": draw(1)}, "dose", "y", None, "curve", robust=True).to_frame()
            found = found[found["parameter"] == "ED50"]
            print(f"robust {((found['lower'] <= truth) & (truth <= found['upper'])).mean():.1%}", end="; ")
        print(f"{np.isfinite(flat['ED50']).mean():.1%} of flat responses get an ED50")
    return True


JOBS = {job.__name__: job for job in (continuous, quantal, screen, million, coverage)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument(
        "--screen", type=Path, default=ROOT.parent / "shared/reference/dose_response/ctrp_viability.csv"
    )
    options, every = parser.parse_args(), os.sched_getaffinity(0)
    passed = []
    for name in options.jobs or JOBS:
        os.sched_setaffinity(0, {min(every)} if name in ("continuous", "quantal", "screen") else every)
        passed.append(JOBS[name](options))
    sys.exit(not all(passed))
