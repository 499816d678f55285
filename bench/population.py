"""Time population fits beside nlmixr2, on one core, with their standard errors.

    python bench/population.py [theophylline] [warfarin] [scaling] [bootstrap] [--method NAME ...] [--no-peer]

The first two need the reference files in ../shared, and for nlmixr2 `Rscript` on the path; its fits to warfarin take
minutes. Each fit runs in a process of its own with an empty cache. "First" includes compiling, but not importing.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
JOBS = ("theophylline", "warfarin", "scaling", "bootstrap")
WARFARIN = """
d/dt(depot)   = -ktr * depot
d/dt(gut)     = ktr * depot - ka * gut
d/dt(central) = ka * gut - cl * cp
d/dt(pca)     = kout * (e0 * (1 - emax * cp / (ec50 + cp)) - pca)
cp = central / v; pca(0) = e0
"""


def problem(name, folder):
    """The models and starting values of population.R."""
    import jaxpkpd as pk

    def varying(value, variance, **bounds):
        return pk.Parameter(value, omega=variance**0.5, **bounds)

    data = pk.read_data(folder / f"{name}.csv")
    if name == "theophylline":
        starts = {"ka": varying(1.5, 0.6), "CL": varying(2.7, 0.3), "V": varying(31.5, 0.1)}
        return pk.library("first_order_absorption", **starts), data, {"cp": pk.Normal(additive=0.7)}
    starts = {"ktr": varying(1.0, 1), "ka": varying(1.0, 1), "cl": varying(0.1, 2), "v": varying(10.0, 1)}
    starts |= {"emax": varying(0.8, 0.5, lower=0, upper=1), "ec50": varying(0.5, 0.5)}
    starts |= {"kout": varying(0.05, 0.5), "e0": varying(100.0, 0.5)}
    observe = {"cp": pk.Normal(additive=0.1, proportional=0.1), "pca": pk.Normal(additive=10.0)}
    return pk.from_equations(WARFARIN, **starts), data, observe


def timed(function, *args, **options):
    began = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - began, result


def beside_nlmixr2(name, method, options):
    from jaxpkpd import fit_population

    model, data, observe = problem(name, options.reference)
    runs = [
        timed(fit_population, model, data, observe=observe, method=method, seed=seed)
        for seed in range(4 if name == "warfarin" else 10)
    ]
    (first, fit), later = runs[0], sorted(seconds for seconds, _ in runs[1:])[len(runs) // 2 - 1]
    print(f"{name}, {method}: first {first:.2f} s, then {later:.3f} s; {fit.iterations} iterations, OFV {fit.ofv:.3f}")
    if options.peer and shutil.which("Rscript"):
        command = ["Rscript", HERE / "population.R", name, method, options.reference / f"{name}.csv"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        cold, warm, ofv = map(float, output.split("RESULT")[1].split())
        print(
            f"  nlmixr2: first {cold:.2f} s ({cold / first:.1f}×), then {warm:.2f} s ({warm / later:.0f}×); OFV {ofv}"
        )


def simulated(name, method):
    from population_study import DESIGNS

    from jaxpkpd import fit_population

    model, observe = (design := DESIGNS["rich"]).model(design.truth)
    for subjects in (100, 1000, 10_000) if name == "scaling" else (100,):
        data = design.simulate(0, subjects)
        fit_population(model, data, observe=observe, method=method, max_iterations=0 if subjects > 100 else None)
        seconds, fit = timed(fit_population, model, data, observe=observe, method=method)
        each = 1e3 * seconds / subjects
        print(f"{method}, {subjects:,} subjects: {seconds:.2f} s, {each:.2f} ms each; {fit.iterations} iterations")
    if name == "bootstrap":
        print(f"  200 replicates: {timed(fit.bootstrap, 200)[0]:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--method", nargs="+", default=["focei", "saem"])
    parser.add_argument("--reference", type=Path, default=HERE.parents[1] / "shared" / "reference" / "population")
    parser.add_argument("--no-peer", dest="peer", action="store_false")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    if options.here:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        (job,), (method,) = options.jobs, options.method
        beside_nlmixr2(job, method, options) if job in JOBS[:2] else simulated(job, method)
    else:
        environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
        rest = ["--here", "--reference", options.reference, *["--no-peer"] * (not options.peer)]
        for job in options.jobs:
            for method in options.method:
                subprocess.run([sys.executable, __file__, job, "--method", method, *rest], env=environment, check=True)
