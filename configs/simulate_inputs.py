"""Write eflornithine.csv and mice.csv. Both are simulated here from known inputs, with the models of their configs."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

import jaxpkpd as pk

HERE = Path(__file__).parent
# An inverse Gaussian with a mean of 100 minutes, whose total is 30% of the low dose and 38% of the high one.
ABSORPTION = "F * dose_mg * sqrt(100 / (2 * pi * (t + 1e-9)^3)) * exp(-(t - 100)^2 / (200 * (t + 1e-9)))"
INTAKE = "12 * (1 - drop * ifelse(t > 0, (1 - exp(-2 * t)) * exp(-max(t, 0) / 8), 0))"
RAT_TIMES = [10, 20, 30, 45, 60, 90, 120, 180, 240, 360, 480, 720, 1080, 1440]
MOUSE_DAYS = [-9, 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30]


def simulated(name: str, definition: str, groups: dict, times: list, error: object) -> pd.DataFrame:
    config = tomllib.loads((HERE / f"{name}.toml").read_text())
    values = {key: it["value"] for key, it in config["parameters"].items()}
    model = pk.from_equations(f"{config['model']['equations']}\n{definition}", **values)
    table, (output,) = pd.DataFrame(groups).merge(pd.DataFrame({"TIME": times}), how="cross"), config["observations"]
    drawn = pk.simulate(model, pk.read_data(table), observe={output: error}, seed=0)
    return table.assign(DV=[float(f"{it:.5g}") for it in drawn[f"observed({output})"].ravel()])


def rats() -> pd.DataFrame:
    groups = {"ID": ["20 mg/kg", "1500 mg/kg"], "dose_mg": [6, 450], "F": [0.30, 0.38]}
    return simulated("eflornithine", f"u = {ABSORPTION}", groups, RAT_TIMES, pk.LogNormal(0.1))


def mice() -> pd.DataFrame:
    doses = np.array([0, 0.1, 0.3, 1, 3, 10, 30])
    effect = doses / (doses + 1)
    groups = {"ID": [f"{it:g} mg/kg" for it in doses], "drop": 0.7 * effect, "activity": (0.2 * effect).round(3)}
    return simulated("mice", f"EI = {INTAKE}", groups, MOUSE_DAYS, pk.Normal(proportional=0.005))


if __name__ == "__main__":
    rats().drop(columns="F").to_csv(HERE / "eflornithine.csv", index=False)
    mice().drop(columns="drop").to_csv(HERE / "mice.csv", index=False)
