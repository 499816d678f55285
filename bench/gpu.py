"""Check and time every analysis on this machine's GPUs, by XLA and as one kernel, against the same job on the CPU.

    python bench/gpu.py [JOB ...] [--rehearse]

The exit status is 1 if any disagree. `--rehearse` needs no GPU: it runs tiny jobs on the CPU, with the kernel's body
interpreted, and its times mean nothing.
"""

import argparse
import functools
import sys

import jax
import numpy as np
from dose_response import continuous_screen
from peers import diffeqsolve_turnover, timed
from population_study import DESIGNS
from workloads import TURNOVER, W1_TIMES, W1_TYPICAL, Workload, w2, w2_table

import jaxpkpd as pk


def compare(title, count, limit, routes, devices):
    """`routes` are functions that give (values, how they ran); the first is also run on the CPU, as the reference."""
    with pk.running(devices=jax.devices("cpu")[:1]):
        expected = np.asarray(next(iter(routes.values()))()[0])
    print(f"{title}: {count:,}. The largest relative difference from the CPU may be {limit:g}.")
    agreed = True
    for name, route in routes.items():
        with pk.running(devices=devices, kernel="kernel" in name):
            seconds, (found, way), compiling = timed(route, repeats=2)
        difference = np.nanmax(abs(np.asarray(found) / expected - 1))
        right = difference <= limit and np.array_equal(np.isnan(found), np.isnan(expected))
        verdict = "" if right and ("kernel" in name) == ("kernel" in way) else "  WRONG"
        print(f"  {name:20}{count / seconds:14,.0f}/s  first +{compiling:5.1f} s  {difference:8.1e}  {way}{verdict}")
        agreed &= not verdict
    return agreed


def simulations(count, devices):
    workload = Workload("", TURNOVER, W1_TYPICAL, "R", count, W1_TIMES, {"AMT": 100})
    model, data = workload.model(), pk.study(W1_TIMES, pk.Dose(100), subjects=count)
    resident = jax.device_put((model, data, workload.parameters.to_numpy()), devices[0])

    def concrete():
        return (found := pk.simulate(model, data, outputs=["cp", "R"]))["R"], found.way

    def under_jit():
        compiled = jax.jit(lambda *args: pk.simulate(*args, outputs=["cp", "R"]))
        return lambda: ((found := compiled(*resident[:2]))["R"], found.way)

    plain = jax.jit(jax.vmap(lambda p: diffeqsolve_turnover(p)[:, 2]))
    routes = {"XLA": concrete, "kernel": concrete, "XLA under jit": under_jit(), "kernel under jit": under_jit()}
    return compare(
        "W1, subjects", count, 1e-3, routes | {"vmap(diffeqsolve)": lambda: (plain(resident[2]), "")}, devices
    )


def fits(count, devices):
    model, observe, values = w2(count)
    data = pk.read_data(w2_table(values))

    def run():
        return (found := pk.fit(model, data, observe=observe, starts=1, checks=False)).objective, found.way

    return compare("W2, fits", count, 1e-4, {"XLA": run, "kernel": run}, devices)


def posteriors(count, devices):
    model, observe, values = w2(count)
    run = functools.partial(pk.sample, model, pk.read_data(w2_table(values)), observe=observe)
    return compare("W2, posterior medians of CL", count, 0.03, {"XLA": lambda: (run()["CL"], "")}, devices)


def curves(count, devices):
    run = functools.partial(pk.fit_dose_response, continuous_screen(count), "dose", "y", group="curve")
    return compare("Dose-response curves", count, 1e-3, {"XLA": lambda: (run()["ED50"], "")}, devices)


def population(count, devices):
    model, observe = (design := DESIGNS["rich"]).model(design.truth)
    run = functools.partial(pk.fit_population, model, design.simulate(0, count), observe=observe)
    return compare("FOCEI, subjects", count, 1e-2, {"XLA": lambda: (run().values, "")}, devices)


JOBS = {
    "W1": (simulations, 16_384),
    "million": (simulations, 2**20),
    "W2": (fits, 2**18),
    "posteriors": (posteriors, 1_000),
    "curves": (curves, 10**6),
    "population": (population, 10_000),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if jax.default_backend() == "cpu" and not options.rehearse:
        parser.error("JAX finds no GPU; install its CUDA build, or pass --rehearse")
    print(f"JAX {jax.__version__} on {len(devices := jax.local_devices())} × {devices[0].device_kind}")
    sizes = {name: 8 if options.rehearse else JOBS[name][1] for name in options.jobs or JOBS}
    agreed = [JOBS[name][0](count, devices) for name, count in sizes.items()]
    sys.exit(not all(agreed))
