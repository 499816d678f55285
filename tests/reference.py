"""Independent answers: SciPy's DOP853 over written-out doses, closed forms, and finite differences."""

import numpy as np
import pandas as pd
from scipy import optimize
from scipy.integrate import solve_ivp

TIMES = np.array([0.5, 1, 2, 4, 8, 12, 24, 36, 48, 72, 96, 120, 144])
TURNOVER = """
d/dt(depot)   = -ka * depot
d/dt(central) = ka * depot - CL * cp
d/dt(R)       = kout * (R0 * (1 - cp / (IC50 + cp)) - R)
cp   = central / V
R(0) = R0
"""
TYPICAL = {"ka": 1.0, "CL": 0.135, "V": 8.0, "R0": 100.0, "kout": 0.05, "IC50": 1.0}
ORAL = "d/dt(depot) = -ka * depot; d/dt(central) = ka * depot - CL * cp; cp = central / V"


def turnover_rates(ka, CL, V, R0, kout, IC50):
    def rates(t, y):
        cp = y[1] / V
        return [-ka * y[0], ka * y[0] - CL * cp, kout * (R0 * (1 - cp / (IC50 + cp)) - y[2])]

    return rates


def oral(t, ka=1.0, CL=1.0, V=10.0, dose=100.0):
    t = np.maximum(t, 0)
    return dose / V * ka / (ka - CL / V) * (np.exp(-CL / V * t) - np.exp(-ka * t))


def integrate(rates, y0, times, doses=(), start=0.0, method="DOP853", rtol=1e-11):
    """States at `times`. A dose is (time, compartment from 0, amount, duration); a sample at its time precedes it."""
    stops = sorted({*times, *(dose[0] for dose in doses), *(dose[0] + dose[3] for dose in doses)})
    t, y, found = start, np.array(y0, float), {}
    for stop in (stop for stop in stops if stop <= max(times)):
        if stop > t:
            infusion = np.zeros(len(y))
            for begin, compartment, amount, duration in doses:
                if begin < (t + stop) / 2 < begin + duration:
                    infusion[compartment] += amount / duration
            solved = solve_ivp(
                lambda t, y, u=infusion: rates(t, y) + u, (t, stop), y, method, rtol=rtol, atol=rtol / 100
            )
            t, y = stop, solved.y[:, -1].copy()
        found[stop] = y.copy()
        for begin, compartment, amount, duration in doses:
            y[compartment] += amount * (begin == stop and duration == 0)
    return np.array([found[time] for time in times])


def random_schedule(rng, subjects, compartments=2):
    """A table of boluses, infusions and repeats, of another length for each subject. The first gets no dose."""
    rows = []
    for subject in range(subjects):
        own = [{"TIME": t, "EVID": 0} for t in [0.0, *rng.uniform(0, 60, rng.integers(1, 9))]]
        for _ in range(rng.integers(1, 5) if subject else 0):
            amount, repeats = rng.uniform(20, 150), rng.choice([0, 0, 1, 4])
            own.append(
                {
                    "TIME": rng.uniform(2, 40),
                    "EVID": 1,
                    "AMT": amount,
                    "CMT": rng.integers(1, compartments + 1),
                    "RATE": rng.choice([0, amount / rng.uniform(0.1, 15)]),
                    "ADDL": repeats,
                    "II": rng.uniform(3, 12) * (repeats > 0),
                }
            )
        rows += [{"ID": subject, **row} for row in sorted(own, key=lambda row: row["TIME"])]
    return pd.DataFrame(rows).fillna(0)


def written_out(rows, lag=(0, 0), fraction=(1, 1)):
    """One subject's rows of `random_schedule` as sampling times and single doses."""
    doses = []
    for row in rows[rows["EVID"] == 1].itertuples():
        i = int(row.CMT) - 1
        amount = row.AMT * fraction[i]
        doses += [
            (row.TIME + lag[i] + k * row.II, i, amount, amount / row.RATE if row.RATE else 0)
            for k in range(int(row.ADDL) + 1)
        ]
    return list(rows["TIME"][rows["EVID"] == 0]), doses


def differences(function, x, step=1e-5):
    """Central differences, with the inputs on the last axis."""
    x = np.asarray(x, float)
    steps = np.diag(step * np.where(x == 0, 1, abs(x)))
    return np.stack([(function(x + h) - np.asarray(function(x - h))) / (2 * h.sum()) for h in steps], axis=-1)


def minimum(loss, start):
    rough = optimize.minimize(
        loss, start, method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12, "maxiter": 20000, "maxfev": 20000}
    )
    fine = optimize.minimize(loss, rough.x, method="BFGS")
    return fine if fine.fun < rough.fun else rough
