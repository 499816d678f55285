"""Time jaxpkpd beside the peers that are installed, check that they agree, and print the ratios.

    python bench/run.py [JOB ...]

Each job runs in a process of its own, on one core unless it says otherwise. The exit status is 1 if any disagree.
"The sketch" is a hand-written JAX program for W1 and W2 alone, which is not part of this project.
"""

import argparse
import contextlib
import functools
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOBS = ("W1", "W2", "cores", "week", "steady", "tmdd", "friberg", "ragged", "reading", "memory")


def show(name, rate, ours, timing, difference, limit):
    """One line of a table. Returns whether the result is close enough to the reference."""
    compiled = "" if timing.compile_seconds is None else f"  first call +{timing.compile_seconds:.1f} s"
    verdict = "" if difference <= limit else "  DISAGREES"
    print(
        f"  {name:34}{rate:12,.0f}/s  jaxpkpd is {ours / rate:6.2f}×  error {difference:7.1e}{compiled}{verdict}",
        flush=True,
    )
    return difference <= limit


def simulation(name, options):
    import jax
    import numpy as np
    import peers
    from workloads import simulations

    import jaxpkpd as pk

    workload = simulations()[name]
    model, data = workload.model(), pk.read_data(workload.table())
    ours = peers.timed(pk.simulate, model, data)
    tight = pk.simulate(model, data, solver=pk.Solver(rtol=1e-11, atol=1e-13))
    exact = tight[workload.output][tight.mask]
    timings = {
        f"jaxpkpd ({ours.values.way.split(' for')[0]})": ours._replace(values=ours.values[workload.output][tight.mask])
    }
    if name == "W1":
        timings["jaxpkpd under jit"] = peers.timed(jax.jit(lambda *args: pk.simulate(*args)["R"]), model, data)
        parameters = workload.parameters.to_numpy()
        if sketch := peers.load_sketch(options.sketch):
            found = peers.timed(sketch.in_chunks(sketch.simulate, 16), np.log(parameters.T))
            timings["the sketch"] = found._replace(values=found.values[:, 1].T)
        timings["vmap(diffeqsolve)"] = peers.plain_diffrax(parameters)
    timings |= peers.rxode2(workload)
    print(f"{name}: {workload.title}; {workload.subjects:,} subjects. Largest error relative to rtol 1e-11.")
    agreed = [
        show(label, workload.subjects / it.seconds, workload.subjects / ours.seconds, it, error, 1e-3)
        for label, it in timings.items()
        for error in [np.max(abs(np.ravel(it.values) - exact) / (abs(exact) + 1e-3))]
    ]
    if name == "ragged":
        even = simulations()["even"]
        level = peers.timed(pk.simulate, even.model(), pk.read_data(even.table()))
        ratio = ours.seconds / len(exact) / (level.seconds / level.values.mask.sum())
        print(f"  a record costs {ratio:.2f} times what it does in an even study")
    return all(agreed)


def fits(options):
    import numpy as np
    import peers
    from workloads import TURNOVER, W1_TYPICAL, w2, w2_table

    import jaxpkpd as pk

    model, observe, values = w2()
    table = w2_table(values)
    ours = peers.timed(pk.fit, model, pk.read_data(table), observe=observe, starts=1, checks=False, repeats=3)
    typical = np.log(list(W1_TYPICAL.values()))

    def objective(logs):
        """The same yardstick for everyone's estimates."""
        at = pk.from_equations(TURNOVER, **{name: pk.per_subject(np.exp(it)) for name, it in zip(W1_TYPICAL, logs.T)})
        found = pk.simulate(
            at, pk.read_data(table[(table["ID"] <= len(logs)) & (table["DVID"] == 1)]), solver=pk.Solver(rtol=1e-10)
        )
        z = (
            np.log(found["cp"] / values[: len(logs), :, 0]) / 0.1,
            (found["R"] - values[: len(logs), :, 1]) / 3,
            logs - typical,
        )
        return sum(np.sum(it**2, axis=1) for it in z) / 2

    timings = {"jaxpkpd": ours._replace(values=np.log(ours.values.entries))}
    as_peers = {"observe": observe, "starts": 1, "checks": False, "solver": pk.Solver(rtol=1e-6)}
    found = peers.timed(pk.fit, model, pk.read_data(table), **as_peers, repeats=3)
    timings["jaxpkpd at rtol 1e-6"] = found._replace(values=np.log(found.values.entries))
    timings |= (
        peers.in_r("fit", table, files={"model.txt": TURNOVER})
        | peers.in_r("nlmixr2", table)
        | peers.casadi_fits(values)
    )
    timings = {name: it._replace(values=objective(it.values.reshape(-1, 6))) for name, it in timings.items()}
    if sketch := peers.load_sketch(options.sketch):
        observed = np.stack([np.log(values[..., 0].T), values[..., 1].T], axis=1)
        timings["the sketch"] = peers.timed(sketch.in_chunks(sketch.fit, 16), observed, repeats=3)
    print(f"W2: MAP fits of 6 parameters; {len(values):,} subjects. Mean distance from jaxpkpd's least objective.")
    best = timings["jaxpkpd"].values
    agreed = [
        show(
            name,
            len(it.values) / it.seconds,
            len(values) / ours.seconds,
            it,
            np.mean(abs(it.values - best[: len(it.values)])),
            0.05,
        )
        for name, it in timings.items()
    ]
    return all(agreed)


def cores(options):
    import peers
    from workloads import simulations, w2, w2_table

    import jaxpkpd as pk

    w1, (model, observe, values) = simulations()["W1"], w2()
    calls = {
        "W1": functools.partial(pk.simulate, w1.model(), pk.read_data(w1.table())),
        "W2": functools.partial(pk.fit, model, pk.read_data(w2_table(values)), observe=observe, starts=1, checks=False),
    }
    allowed = sorted(os.sched_getaffinity(0))
    for name, call in calls.items():
        seconds = []
        for count in (2, 1):
            for thread in os.listdir("/proc/self/task"):
                with contextlib.suppress(ProcessLookupError):  # a worker that has just ended
                    os.sched_setaffinity(int(thread), allowed[:count])
            seconds.append(peers.timed(call, repeats=9 if name == "W1" else 3).seconds)
        print(f"cores: {name} on 2 cores is {seconds[1] / seconds[0]:.2f} times as fast as on 1")
    return True


def reading(options):
    import numpy as np
    import pandas as pd
    import peers
    from workloads import w2_table

    import jaxpkpd as pk

    rng = np.random.default_rng(0)
    table = w2_table(rng.lognormal(2, 1, (37_038, 13, 2)).round(3))
    table["WT"] = rng.normal(70, 10, 37_039).round(1)[table["ID"]]
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := f"{folder}/study.csv", index=False, na_rep=".", float_format="%g")
        ours, theirs = (
            peers.timed(call, repeats=3).seconds
            for call in (lambda: pk.read_data(path), lambda: pd.read_csv(path, na_values="."))
        )
    print(f"reading: {len(table):,} records take {ours:.2f} s, {ours / theirs:.2f} times pandas.read_csv")
    return True


def memory(options):
    import numpy as np
    from workloads import TURNOVER, W1_TIMES, W1_TYPICAL

    import jaxpkpd as pk

    typical = pk.from_equations(
        TURNOVER, **{name: pk.Parameter(value, omega=0.3) for name, value in W1_TYPICAL.items()}
    )
    start = time.perf_counter()
    result = pk.simulate(
        pk.virtual_population(typical, 10**6, seed=0), pk.study(W1_TIMES, pk.Dose(100), subjects=10**6)
    )
    peak, output = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        sum(it.nbytes for it in result.values) / 1e9,
    )
    seconds = time.perf_counter() - start
    print(f"memory: a million subjects take {seconds:.1f} s and {peak:.2f} GB at the peak; {output:.2f} GB is output")
    return not np.any(result.status)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--sketch", type=Path, default=ROOT.parent / "shared/speed/sketch.py")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    if not options.here:
        line = [sys.executable, __file__, "--here", "--sketch", options.sketch]
        codes = [
            subprocess.run([*line, job], env=os.environ | {"JAX_ENABLE_X64": "1"}).returncode
            for job in options.jobs or JOBS
        ]
        return any(codes)
    (job,) = options.jobs
    if job != "cores":  # before JAX starts its threads
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    special = {"W2": fits, "cores": cores, "reading": reading, "memory": memory}
    return not (special[job](options) if job in special else simulation(job, options))


if __name__ == "__main__":
    sys.exit(main())
