"""The peers. Each gives a `Timing`, or nothing if it is not installed."""

import functools
import importlib.util
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize
from workloads import W1_TIMES, W1_TYPICAL


class Timing(NamedTuple):
    seconds: float  # the best warm run
    values: np.ndarray
    compile_seconds: float | None = None


def timed(function, *args, repeats=5, **kwargs):
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        values = jax.block_until_ready(function(*args, **kwargs))
        seconds.append(time.perf_counter() - start)
    return Timing(min(seconds[1:]), values, seconds[0] - min(seconds[1:]))


def load_sketch(path):
    """The one-model sketch that shows what plain JAX can reach. It is kept outside this project."""
    if not path.is_file():
        return None
    spec = importlib.util.spec_from_file_location("sketch", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def in_r(job, table, *arguments, files=()):
    if not shutil.which("Rscript"):
        return {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {"table.csv": table.to_csv(index=False), **dict(files)}.items():
            (folder / file).write_text(text)
        script = Path(__file__).with_suffix(".R")
        finished = subprocess.run(["Rscript", script, job, folder, *arguments], capture_output=True, text=True)
        if finished.returncode:
            print(f"  R stopped: {finished.stderr.strip()[-600:]}")
        results = {path.stem.removeprefix("out-"): np.fromfile(path) for path in sorted(folder.glob("out-*.bin"))}
    return {name: Timing(numbers[0], numbers[1:]) for name, numbers in results.items()}


def rxode2(workload):
    files = {"model.txt": workload.equations, "parameters.csv": workload.parameters.to_csv(index=False)}
    kind = "linear" if workload.is_linear else "stiff" if workload.is_stiff else "other"
    return in_r("simulate", workload.table(), workload.output, kind, files=files)


def turnover(y, p):
    ka, CL, V, R0, kout, IC50 = (p[i] for i in range(6))
    cp = y[1] / V
    return [-ka * y[0], ka * y[0] - CL * cp, kout * (R0 * (1 - cp / (IC50 + cp)) - y[2])]


def diffeqsolve_turnover(p, **options):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, p: jnp.stack(turnover(y, p))),
        diffrax.Tsit5(),
        0.0,
        W1_TIMES[-1],
        0.1,
        jnp.array([100.0, 0.0, p[3]]),
        p,
        saveat=diffrax.SaveAt(ts=W1_TIMES),
        stepsize_controller=diffrax.PIDController(1e-6, 1e-8),
        **options,
    ).ys


def plain_diffrax(parameters):
    def in_chunks(rows):  # faster than one wide vmap
        return jax.lax.map(lambda p: diffeqsolve_turnover(p)[:, 2], rows, batch_size=256)

    return timed(jax.jit(in_chunks), parameters, repeats=2)


def casadi_fits(values):
    """CVODES with forward sensitivities, under SciPy's Levenberg-Marquardt. Gives the log parameters."""
    if not importlib.util.find_spec("casadi"):
        return {}
    import casadi

    y, u, s = casadi.SX.sym("y", 3), casadi.SX.sym("u", 6), casadi.SX.sym("s", 3, 6)
    rates = casadi.vertcat(*turnover(y, casadi.exp(u)))
    sensitivities = casadi.jacobian(rates, y) @ s + casadi.jacobian(rates, u)
    system = {"x": casadi.vertcat(y, casadi.vec(s)), "p": u, "ode": casadi.vertcat(rates, casadi.vec(sensitivities))}
    options = {
        "reltol": 1e-6,
        "abstol": 1e-8,
        "linear_multistep_method": "adams",
        "nonlinear_solver_iteration": "functional",
    }
    solve = casadi.integrator("solve", "cvodes", system, 0, W1_TIMES, options)

    @functools.lru_cache(maxsize=1)  # one solve serves the residuals and their Jacobian
    @np.errstate(invalid="ignore")  # a wild trial can end below 0
    def scaled(*logs):
        start = np.zeros((7, 3))
        start[0], start[4, 2] = (100, 0, np.exp(logs[3])), np.exp(logs[3])
        path = solve(x0=start.ravel(), p=logs)["xf"].full().reshape(7, 3, -1)
        values = np.r_[(np.log(path[0, 1]) - logs[2]) / 0.1, path[0, 2] / 3, logs]
        return values, np.vstack([((path[1:, 1] / path[0, 1]).T - np.eye(6)[2]) / 0.1, path[1:, 2].T / 3, np.eye(6)])

    typical = np.log(list(W1_TYPICAL.values()))

    def fit(subject):
        target = np.r_[np.log(subject[:, 0]) / 0.1, subject[:, 1] / 3, typical]
        return optimize.leastsq(lambda u: scaled(*u)[0] - target, typical, Dfun=lambda u: scaled(*u)[1], ftol=1e-7)[0]

    return {
        "CasADi under SciPy": timed(lambda: np.array([fit(subject) for subject in values[:128]]), repeats=1)._replace(
            compile_seconds=None
        )
    }
