"""A seeded simulation study of population fits: bias, coverage, and convergence from starts that are 3 times off.

    python bench/population_study.py [--design NAME ...] [--method NAME ...] [--replicates N]

Every starting value, omegas and error SDs included, is the true one times 3 or 1/3 at random. A fit has converged if it
says so and is as good as a fit that starts from the truth.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxpkpd as pk

ORAL = """
d/dt(depot)   = -ka * depot
d/dt(central) = ka * depot - CL * (WT / 70)^power * cp
cp = central / V
"""
TURNOVER = f"""{ORAL}
d/dt(R) = kout * (R0 * (1 - cp / (IC50 + cp)) - R)
R(0) = R0
"""
KINETICS = {"ka": 1.2, "CL": 4.0, "V": 40.0, "power": 0.75, "omega(ka)": 0.5, "omega(CL)": 0.3, "omega(V)": 0.25}
KINETICS |= {"proportional(cp)": 0.15}
DYNAMICS = {"R0": 100.0, "kout": 0.15, "IC50": 1.0, "omega(R0)": 0.15, "omega(IC50)": 0.4, "additive(R)": 4.0}
RICH = [0.25, 0.5, 1, 2, 4, 6, 8, 12, 24, 36]
FIRST_SEED = 1000  # lower ones served to tune the search


class Design(NamedTuple):
    equations: str
    truth: dict[str, float]
    subjects: int
    windows: list[tuple[float, float]]  # a sample is taken at a random time in each

    def model(self, values):
        names = [name for name in values if "(" not in name]
        parameters = {name: pk.Parameter(values[name], omega=values.get(f"omega({name})")) for name in names}
        parameters["power"] = pk.Parameter(values["power"], lower=-np.inf)
        observe = {"cp": pk.Normal(proportional=values["proportional(cp)"])}
        if "R0" in values:
            observe["R"] = pk.Normal(additive=values["additive(R)"])
        return pk.from_equations(self.equations, **parameters), observe

    def simulate(self, seed, subjects=None):
        count, rng = subjects or self.subjects, np.random.default_rng([seed, 100])
        times = rng.uniform(*np.array(self.windows).T, (count, len(self.windows)))
        table = pd.DataFrame({"ID": np.arange(count).repeat(len(self.windows)), "TIME": times.ravel()})
        table["WT"] = np.exp(rng.normal(np.log(70), 0.25, count))[table["ID"]]
        model, observe = self.model(self.truth)
        data = pk.read_data(table, doses=[pk.Dose(200)])
        return pk.simulate(pk.virtual_population(model, data, seed=seed), data, observe=observe, seed=seed).to_data()


DESIGNS = {
    "rich": Design(ORAL, KINETICS, 40, [(t, t) for t in RICH]),
    "sparse": Design(ORAL, KINETICS, 100, [(0.2, 1.5), (2, 8), (10, 30)]),
    "turnover": Design(TURNOVER, KINETICS | DYNAMICS, 30, [(t, t) for t in RICH[1:]]),
}


def replicate(design, method, seed):
    data, rng = design.simulate(seed), np.random.default_rng([seed, 101])
    rough = {name: value * 3.0 ** rng.choice([-1, 1]) for name, value in design.truth.items()}
    fits = []
    for values, information in ((rough, "sandwich"), (design.truth, "none")):
        model, observe = design.model(values)
        fits.append(
            pk.fit_population(model, data, observe=observe, method=method, information=information, seed=seed, cores=1)
        )
    if method == "saem":  # within its Monte Carlo error, which the OFV of importance sampling would blur
        close = all(not abs(fits[0][name] - fits[1][name]) > error for name, error in fits[0].se.items())
    else:
        close = fits[0].ofv < fits[1].ofv + 0.01
    frame = fits[0].population_frame()
    return frame.assign(id=seed, converged=fits[0].converged and close, iterations=fits[0].iterations)


def study(name, method, replicates):
    design, began = DESIGNS[name], time.process_time()
    table = pd.concat(replicate(design, method, seed) for seed in range(FIRST_SEED, FIRST_SEED + replicates))
    fits = table.groupby("id")[["converged", "iterations"]].first()
    print(
        f"\n{name}, {method}: {fits['converged'].sum()} of {replicates} converged, in a median of "
        f"{fits['iterations'].median():.0f} iterations; {time.process_time() - began:.0f} s in all"
    )
    if not fits["converged"].all():
        print("  the seeds of the others:", *fits.index[~fits["converged"]])
    table = table[table["converged"]].assign(truth=lambda it: it["parameter"].map(design.truth))
    table["error"] = 100 * (table["estimate"] / table["truth"] - 1)
    table["covered"] = 100 * table["truth"].between(table["lower"], table["upper"]).where(table["status"] == "ok")
    groups = table.groupby("parameter", sort=False)
    columns = {
        "bias %": groups["error"].mean(),
        "its MC error": groups["error"].sem(),
        "mean se / sd": groups["se"].mean() / groups["estimate"].std(),
        "coverage %": groups["covered"].mean().astype(float),
        "flagged": groups["status"].agg(lambda it: (it != "ok").sum()),
    }
    print(pd.DataFrame(columns).round(2).to_string(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--design", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--method", nargs="+", default=["focei", "saem"])
    parser.add_argument("--replicates", type=int, default=200)
    options = parser.parse_args()
    for name in options.design:
        for method in options.method:
            study(name, method, options.replicates)
