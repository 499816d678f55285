"""Write population.csv from the values in population.toml. Run: python configs/simulate_population.py"""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxpkpd as pk
from jaxpkpd.cli.population import virtual_study
from jaxpkpd.config.load import load

SUBJECTS, SEED = 60, 1977
WINDOWS = [(0.25, 1.5), (2, 6), (8, 30)]  # hours after each dose; a sample is taken in each


def main() -> None:
    config, rng, rows = load(Path(__file__).with_name("population.toml")), np.random.default_rng(SEED), []
    for subject in range(1, SUBJECTS + 1):
        weight = round(70 * np.exp(rng.normal(0, 0.25)))
        for visit, start in ((1, 0), (2, 168)):
            rows.append((subject, start, 200, visit, weight))
            rows += [(subject, start + round(rng.uniform(*window), 1), 0, visit, weight) for window in WINDOWS]
    table = pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "VISIT", "WT"])

    model, data = virtual_study(config, config.model(), pk.read_data(table), SEED)
    drawn = pk.simulate(model, data, observe=config.observe(), seed=SEED).to_frame()
    table.loc[table["AMT"] == 0, "DV"] = drawn["observed(cp)"].to_numpy()
    note = "# Simulated data, not measurements: see simulate_population.py. Hours, mg, kg and mg/L.\n"
    Path(__file__).with_name("population.csv").write_text(note + table.to_csv(index=False, float_format="%.4g"))


if __name__ == "__main__":
    main()
