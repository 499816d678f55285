"""Write warfarin.csv: 32 virtual subjects from the values in warfarin.toml. Run: python configs/simulate_warfarin.py"""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxpkpd as pk
from jaxpkpd.config.load import load

SUBJECTS, SAMPLED_EARLY, SEED = 32, 13, 1963
EARLY, LATE = [0.5, 1, 2, 3, 6, 9, 12], [24, 36, 48, 72, 96, 120]


def main() -> None:
    config = load(Path(__file__).with_name("warfarin.toml"))
    dose = np.round(1.5 * np.random.default_rng(SEED).normal(70, 12, SUBJECTS))  # 1.5 mg/kg
    ids = np.arange(1, SUBJECTS + 1)
    rows = [(i, 0, amount, "") for i, amount in zip(ids, dose)]
    rows += [(i, t, 0, "cp") for i in ids for t in (EARLY if i <= SAMPLED_EARLY else []) + LATE]
    rows += [(i, t, 0, "pca") for i in ids for t in [0, *LATE, 144]]
    table = pd.DataFrame(rows, columns=["id", "time", "amt", "dvid"]).sort_values(["id", "time"], kind="stable")

    population = pk.virtual_population(config.model(), SUBJECTS, seed=SEED)
    drawn = pk.simulate(population, pk.read_data(table), observe=config.observe(), seed=SEED).to_frame()
    is_cp = table["dvid"][table["amt"] == 0] == "cp"
    table.loc[is_cp.index, "dv"] = np.where(is_cp, drawn["observed(cp)"].round(2), drawn["observed(pca)"].round())
    note = "# Simulated data, not measurements: see simulate_warfarin.py. Hours, mg, mg/L (cp) and % of normal (pca).\n"
    Path(__file__).with_name("warfarin.csv").write_text(note + table.to_csv(index=False, float_format="%g"))


if __name__ == "__main__":
    main()
