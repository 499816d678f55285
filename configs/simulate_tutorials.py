"""Write volunteers.xlsx and crossover.csv, the tutorials' simulated data. Run: python configs/simulate_tutorials.py"""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
from openpyxl.styles import Font

import jaxpkpd as pk

HERE, SEED = Path(__file__).parent, 1
VOLUNTEERS, HOURS, LLOQ = 24, [0, 1, 3, 8, 24, 48, 72, 96, 144], 0.5
DOGS, DOG_HOURS = 6, [0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 7, 8, 10]


def write_volunteers() -> None:
    """One oral dose of 1.5 mg/kg, laid out as at the bench: a title, units in the header, a column for each assay."""
    typical = pk.library(
        "first_order_absorption",
        "inhibit_production",
        equations="CL = CL70 * (WT / 70)^0.75; V = V70 * WT / 70",
        ka=0.6,
        CL70=pk.Parameter(0.135, omega=0.3),
        V70=pk.Parameter(8.0, omega=0.15),
        IC50=pk.Parameter(1.1, omega=0.4),
        kout=0.053,
        R0=97.0,
        Imax=1.0,
    )
    weights = np.random.default_rng(SEED).normal(70, 12, VOLUNTEERS).round()
    people = pd.DataFrame({"ID": [f"S{i + 1:02}" for i in range(VOLUNTEERS)], "WT": weights, "mg": 1.5 * weights})
    table = people.merge(pd.DataFrame({"TIME": HOURS}), how="cross")
    observe = {"cp": pk.Normal(proportional=0.1), "R": pk.Normal(additive=4.0)}
    design = pk.read_data(table, doses=[pk.Dose("mg")])
    drawn = pk.simulate(pk.virtual_population(typical, design, seed=SEED), design, observe=observe, seed=SEED)

    book = openpyxl.Workbook()
    sheet = book.active
    sheet.append(["One oral dose of warfarin. Simulated data, not measurements: see simulate_tutorials.py."])
    sheet.append([])
    sheet.append(["Subject", "Weight (kg)", "Dose (mg)", "Time (h)", "Warfarin (mg/L)", "PCA (%)"])
    for cell in sheet[3]:
        cell.font, sheet.column_dimensions[cell.column_letter].width = Font(bold=True), 17
    for row, cp, pca in zip(table.itertuples(), drawn["observed(cp)"].ravel(), drawn["observed(R)"].ravel()):
        once = (row.WT, row.mg) if row.TIME == 0 else (None, None)
        assay = None if row.TIME == 0 else f"<{LLOQ}" if cp < LLOQ else round(cp, 2)
        sheet.append([row.ID, *once, row.TIME, assay, None if 0 < row.TIME < 8 else round(pca)])
    book.save(HERE / "volunteers.xlsx")


def write_crossover() -> None:
    """The solution's bioavailability is 0.6. The tablet's is 0.5, and half of that comes in a pulse at 4.5 h."""
    typical = pk.from_equations(
        """
        d/dt(depot)   = -ka * depot
        d/dt(central) = ka * depot + late - CL * cp
        late = (form == "tablet") * 0.25 * mg * exp(-((t - 4.5) / 0.7)^2 / 2) / (0.7 * sqrt(2 * pi))
        f(depot) = ifelse(form == "tablet", 0.25, 0.6)
        cp = central / V
        """,
        ka=pk.Parameter(1.5, omega=0.2),
        CL=pk.Parameter(4.0, omega=0.2),
        V=pk.Parameter(12.0, omega=0.15),
    )
    forms = pd.DataFrame({"form": ["IV", "solution", "tablet"], "mg": [50, 100, 100]})
    table = pd.DataFrame({"dog": range(1, DOGS + 1)}).merge(forms, how="cross")
    table = table.merge(pd.DataFrame({"hours": DOG_HOURS}), how="cross")
    doses = [pk.Dose("mg", compartment="central", where='form == "IV"'), pk.Dose("mg", where='form != "IV"')]
    design = pk.read_data(table, columns={"ID": "dog", "TIME": "hours"}, restart="form", doses=doses)
    dogs = pk.virtual_population(typical, design, seed=SEED)
    table["conc"] = pk.simulate(dogs, design, observe={"cp": pk.LogNormal(0.05)}, seed=SEED)["observed(cp)"].ravel()
    note = "# Simulated data, not measurements: see simulate_tutorials.py. conc is in mg/L.\n"
    (HERE / "crossover.csv").write_text(note + table.to_csv(index=False, float_format="%.3g"))


if __name__ == "__main__":
    write_volunteers()
    write_crossover()
