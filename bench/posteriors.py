"""The samplers' speed, calibration and dependability.

python bench/posteriors.py speed [--subjects N] [SAMPLER ...]
python bench/posteriors.py calibration [--subjects N]
python bench/posteriors.py hard [SAMPLER ...]
"""

import argparse
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from peers import diffeqsolve_turnover
from scipy import stats
from workloads import TURNOVER, W1_TIMES, W1_TYPICAL, w2, w2_table

import jaxpkpd as pk
from jaxpkpd.mcmc.kernels import KERNELS
from jaxpkpd.posterior.draws import mixing_of

TYPICAL = np.log(list(W1_TYPICAL.values()))


def least_ess(mixing):
    """Summed over the subjects: each one's least bulk or tail ESS."""
    return np.nanmin(mixing[..., :2], axis=(1, 2)).sum()


def plain_nuts(values, dense, warmup=300, draws=500):
    """blackjax's NUTS with window adaptation over `diffeqsolve`. A chain at a time is faster than a `vmap` of them."""
    import blackjax

    def chain(key, values):
        def log_density(logs):
            path = diffeqsolve_turnover(jnp.exp(logs), throw=False)
            z = (jnp.log(path[:, 1] / values[:, 0]) - logs[2]) / 0.1, (path[:, 2] - values[:, 1]) / 3, logs - TYPICAL
            return -sum(jnp.sum(it**2) for it in z) / 2

        adaptation = blackjax.window_adaptation(blackjax.nuts, log_density, is_mass_matrix_diagonal=not dense)
        (state, tuned), _ = adaptation.run(key, jnp.asarray(TYPICAL), warmup)

        def step(state, key):
            state, _ = blackjax.nuts(log_density, **tuned).step(key, state)
            return state, state.position

        return jax.lax.scan(step, state, jax.random.split(jax.random.fold_in(key, 1), draws))[1]

    start, keys = time.perf_counter(), jax.random.split(jax.random.key(0), 2)
    compiled = jax.jit(chain).lower(keys[0], values).compile()
    ready = time.perf_counter()
    found = np.stack([compiled(key, values) for key in keys])[None]
    return found, time.perf_counter() - ready, ready - start


def speed(options):
    model, observe, values = w2(max(options.subjects, 2))
    data, theirs = pk.read_data(w2_table(values[: options.subjects])), []
    print(f"W2, {options.subjects:,} subjects: the least bulk or tail ESS a second, with the search and the warm-up")
    for dense in (False, True) * options.peer:
        found, seconds, compiling = plain_nuts(values[0], dense)
        theirs.append(least_ess(mixing_of(found, 1)) / seconds)
        kind = "dense" if dense else "diagonal"
        print(f"  NUTS over diffeqsolve, {kind:9}{theirs[-1]:9,.1f}/s  compiling {compiling:.0f} s", flush=True)
    for sampler in options.samplers or [*KERNELS, "smc", "laplace", "variational"]:
        start = time.perf_counter()
        pk.sample(model, pk.read_data(w2_table(values[: min(options.subjects, 4)])), observe=observe, sampler=sampler)
        ready = time.perf_counter()
        posterior = pk.sample(model, data, observe=observe, sampler=sampler)
        seconds, efficiency = time.perf_counter() - ready, posterior.groups.figures["efficiency"]
        rate = (least_ess(posterior.mixing) if np.isnan(efficiency[0]) else 2000 * efficiency.sum()) / seconds
        ratio = f"{rate / max(theirs):6.1f}×" if theirs else ""
        print(
            f"  {sampler:32}{rate:9,.0f}/s {ratio}  {seconds:.2f} s, first call {ready - start:.0f} s, "
            f"{np.count_nonzero(posterior.status)} flagged",
            flush=True,
        )
        if theirs and not posterior.status[0]:
            ours = np.log(posterior.values[0])
            assert np.all(abs(ours.mean(axis=(0, 1)) - found.mean(axis=(0, 1, 2))) < 0.3 * ours.std(axis=(0, 1)))


def calibration(options):
    """Simulation-based calibration: a truth from the prior has a uniform rank among its posterior's draws."""
    model, observe, _ = w2(2)
    truth = np.exp(TYPICAL[None] + np.random.default_rng(0).standard_normal((options.subjects, 6)))
    true = pk.from_equations(TURNOVER, **{name: pk.per_subject(it) for name, it in zip(W1_TYPICAL, truth.T)})
    # After very fast elimination the last concentrations lie far below any absolute tolerance.
    solver = pk.Solver(atol=1e-300)
    drawn = pk.simulate(
        true, pk.study(W1_TIMES, pk.Dose(100), subjects=len(truth)), observe=observe, seed=0, solver=solver
    )
    values = np.stack([drawn["observed(cp)"], drawn["observed(R)"]], axis=-1)
    # A few such subjects would take longer than all the rest. They count as they stand at this limit.
    posterior = pk.sample(model, pk.read_data(w2_table(values)), observe=observe, max_iterations=1000)
    print(posterior.heading(), *posterior.warnings, sep="\n")
    sound = ~np.isnan(posterior.values[:, 0, 0, 0])
    ranks = np.mean(posterior.values[sound] < truth[sound, None, None], axis=(1, 2))
    uniform = [stats.chisquare(np.histogram(it, 20, (0, 1))[0]).pvalue for it in ranks.T]
    covered = np.mean((ranks > 0.025) & (ranks < 0.975), axis=0)
    print(pd.DataFrame({"p, 20 bins": uniform, "95% coverage": covered}, index=list(W1_TYPICAL)).round(3))
    return min(uniform) < 0.01 / 6


def hard_problems():
    """Eight simulated subjects of each."""
    oral = "cp = 100 / V * ka / (ka - CL / V) * (exp(-CL / V * t) - exp(-ka * t))"
    saturable = "d/dt(y) = 11 * exp(-0.75 * t) - Vm * y / (Km + y)"
    heavy, wide = pk.Parameter(1.0, prior=pk.StudentTPrior(0, 1)), lambda value: pk.Parameter(value, omega=1.0)
    problems = {
        "flip-flop": (oral, "cp", {"ka": 0.4, "CL": 2, "V": 15}, {"ka": wide(0.3), "CL": wide(2), "V": wide(20)}, 8),
        "ridge with heavy tails": (saturable, "y", {"Vm": 0.45, "Km": 1}, {"Vm": heavy, "Km": heavy}, 20),
        "plateau not reached": ("y = E0 + Emax * t / (T50 + t)", "y", {"E0": 5, "Emax": 30, "T50": 20}, None, 8),
        "few observations": ("y = A * exp(-k * t)", "y", {"A": 10, "k": 0.2}, None, 4),
    }
    for name, (text, output, truth, priors, count) in problems.items():
        study, observe = pk.study(np.linspace(0.5, 10, count), subjects=8), {output: pk.LogNormal(0.12)}
        data = pk.simulate(pk.from_equations(text, **truth), study, observe=observe, seed=0).to_data()
        yield name, pk.from_equations(text, **priors or truth), data, observe


def hard(options):
    print("Subjects that converge, of 8; and the least ESS for 1,000 evaluations")
    for name, model, data, observe in hard_problems():
        cells = []
        for sampler in options.samplers or ["hmc", "nuts", "mala", "smmala", "random-walk"]:
            posterior = pk.sample(model, data, observe=observe, sampler=sampler)
            worth = 1000 * least_ess(posterior.mixing) / posterior.runs()["evaluations"].sum()
            cells.append(f"{sampler} {np.count_nonzero(posterior.status == 0)}, {worth:.1f}")
        print(f"  {name:24}{';  '.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("speed", "calibration", "hard"))
    parser.add_argument("samplers", nargs="*", metavar="SAMPLER")
    parser.add_argument("--subjects", type=int, default=1000)
    parser.add_argument("--no-peer", dest="peer", action="store_false")
    options = parser.parse_intermixed_args()
    jax.config.update("jax_enable_x64", True)
    if options.job == "speed":  # an import has already started JAX's threads
        core = {max(os.sched_getaffinity(0))}
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), core)
    sys.exit(bool(globals()[options.job](options)))
