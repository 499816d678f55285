"""CPU time and peak memory at a usual size and at ten times it.

    python bench/scaling.py [JOB [SIZE ...]]

Each size runs in a process of its own, on one core and without a compilation cache.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxpkpd as pk

TIMES = np.linspace(1, 24, 10)
ORAL = "d/dt(depot) = -ka * depot; d/dt(central) = ka * depot - 0.1 * central"


def records(count, folder):
    """Read a file of subjects with ten records each, and simulate them."""
    ids, times = np.divmod(np.arange(count), 10)
    pd.DataFrame({"ID": ids, "TIME": times, "AMT": 100 * (times == 0), "DV": 1.5}).to_csv(folder / "a.csv", index=False)
    return lambda: pk.simulate(pk.from_equations(ORAL, ka=1.0), pk.read_data(folder / "a.csv"), cores=1)


def simulation(equations, times, dose):
    return lambda: pk.simulate(pk.from_equations(equations, ka=1.0), pk.study(times, dose, subjects=1000), cores=1)


def addl(count, folder):
    return simulation(ORAL, TIMES * count, pk.Dose(100, interval=24, repeats=count))


def equations(count, folder):
    """A chain of definitions, each of which reads the one before it twice."""
    chain = [f"a{i} = a{i - 1} / (1 + 0.0001 * a{i - 1})" for i in range(1, count - 1)]
    return simulation("\n".join(["a0 = x", *chain, f"d/dt(x) = -0.1 * ka * a{count - 2}"]), TIMES, pk.Dose(100))


def states(count, folder):
    """A chain of compartments with saturable transfer."""
    flows = ["0", *(f"ka * x{i} / (1 + 0.01 * x{i})" for i in range(count))]
    return simulation("\n".join(f"d/dt(x{i}) = {flows[i]} - {flows[i + 1]}" for i in range(count)), TIMES, pk.Dose(100))


JOBS = {"records": (records, 100_000), "addl": (addl, 365), "equations": (equations, 20), "states": (states, 10)}


def measure(name, size):
    assert pk.simulate and pk.read_data  # they load on first use, which is not to be timed
    with tempfile.TemporaryDirectory() as folder:
        run, seconds = JOBS[name][0](size, Path(folder)), []
        for _ in range(2):
            start, result = time.process_time(), run()
            assert not np.any(result.status)
            seconds.append(time.process_time() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"| {name} | {size:,} | `{result.way}` | {seconds[0]:.2f} | {seconds[1]:.3f} | {peak:.0f} |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        print(
            "| Job | Size | Way | First run, s | Second run, s | Peak memory, MB |\n|---|--:|---|--:|--:|--:|",
            flush=True,
        )
        for name in sys.argv[1:2] or JOBS:
            for size in sys.argv[2:] or (JOBS[name][1], 10 * JOBS[name][1]):
                cold = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
                subprocess.run([sys.executable, __file__, name, str(size)], check=True, env=cold)
