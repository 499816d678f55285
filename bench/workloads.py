"""The benchmark's models and studies. Each is defined once, for jaxpkpd and for rxode2 alike."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import jaxpkpd as pk

W1_TIMES = np.array([0.5, 1, 2, 4, 8, 12, 24, 36, 48, 72, 96, 120, 144])
W1_TYPICAL = {"ka": 1.0, "CL": 0.135, "V": 8.0, "R0": 100.0, "kout": 0.05, "IC50": 1.0}

# rxode2 needs a definition above its use; otherwise the same text serves both.
TURNOVER = """
cp = central / V
d/dt(depot) = -ka * depot
d/dt(central) = ka * depot - CL * cp
d/dt(R) = kout * (R0 * (1 - cp / (IC50 + cp)) - R)
R(0) = R0
"""
TWO_COMPARTMENTS = """
cp = central / V
d/dt(depot) = -ka * depot
d/dt(central) = ka * depot - CL * cp - Q * (cp - peripheral / Vp)
d/dt(peripheral) = Q * (cp - peripheral / Vp)
"""
TMDD = """
cp = central / V
binding = kon * cp * target - koff * complex
d/dt(central) = -CL * cp - Q * (cp - peripheral / Vp) - V * binding
d/dt(peripheral) = Q * (cp - peripheral / Vp)
d/dt(target) = kdeg * (target0 - target) - binding
d/dt(complex) = binding - kint * complex
target(0) = target0
"""
FRIBERG = """
cp = central / V
ktr = 4 / MTT
d/dt(central) = -CL * cp
d/dt(prol) = ktr * prol * ((1 - slope * cp) * (circ0 / circ)^gam - 1)
d/dt(tr1) = ktr * (prol - tr1)
d/dt(tr2) = ktr * (tr1 - tr2)
d/dt(tr3) = ktr * (tr2 - tr3)
d/dt(circ) = ktr * (tr3 - circ)
prol(0) = circ0; tr1(0) = circ0; tr2(0) = circ0; tr3(0) = circ0; circ(0) = circ0
"""
TWO_TYPICAL = {"ka": 1.2, "CL": 4.0, "V": 30.0, "Q": 6.0, "Vp": 60.0}


@dataclass
class Workload:
    title: str
    equations: str
    typical: dict
    output: str
    subjects: int
    times: np.ndarray
    dose: dict  # NONMEM columns of the one dose record, at time 0
    is_linear: bool = False  # rxode2 then also tries linCmt()
    is_stiff: bool = False
    lengths: np.ndarray | None = None  # how many of the times each subject has, if not all
    parameters: pd.DataFrame = field(init=False)

    def __post_init__(self):
        spread = np.exp(0.3 * np.random.default_rng(0).standard_normal((len(self.typical), self.subjects)))
        self.parameters = pd.DataFrame({name: value * row for (name, value), row in zip(self.typical.items(), spread)})

    def model(self):
        return pk.from_equations(
            self.equations, **{name: pk.per_subject(v.to_numpy()) for name, v in self.parameters.items()}
        )

    def table(self):
        lengths = np.full(self.subjects, len(self.times)) if self.lengths is None else self.lengths
        position = np.concatenate([np.arange(n + 1) for n in lengths])
        doses = {name: np.where(position == 0, value, 0) for name, value in {"EVID": 1, **self.dose}.items()}
        return pd.DataFrame(
            {
                "ID": np.repeat(np.arange(self.subjects) + 1, lengths + 1),
                "TIME": np.r_[0, self.times][position],
                **doses,
            }
        )


def simulations():
    hourly, week = np.arange(1.0, 169), {"AMT": 100, "II": 12, "ADDL": 13}
    tmdd = {
        "CL": 0.2,
        "V": 3.0,
        "Q": 0.5,
        "Vp": 3.0,
        "kon": 100.0,
        "koff": 10.0,
        "kint": 1.0,
        "kdeg": 2.0,
        "target0": 5.0,
    }
    friberg = {"CL": 20.0, "V": 100.0, "MTT": 120.0, "slope": 1.5, "gam": 0.17, "circ0": 5.0}
    lengths = np.round(np.exp(np.random.default_rng(1).uniform(0, np.log(1999), 2048))).astype(int)
    dense, endless = np.arange(1.0, 2000), {"AMT": 100, "II": 12, "ADDL": 166}
    return {
        "W1": Workload("oral PK and turnover, 13 samples", TURNOVER, W1_TYPICAL, "R", 16384, W1_TIMES, {"AMT": 100}),
        "week": Workload(
            "2 compartments, a week of doses, hourly", TWO_COMPARTMENTS, TWO_TYPICAL, "cp", 4096, hourly, week, True
        ),
        "steady": Workload(
            "2 compartments at steady state, 8 samples",
            TWO_COMPARTMENTS,
            TWO_TYPICAL,
            "cp",
            16384,
            np.array([0.25, 0.5, 1, 2, 4, 6, 8, 11.5]),
            {"AMT": 100, "II": 12, "SS": 1},
            True,
        ),
        "tmdd": Workload(
            "stiff target binding, 4 doses",
            TMDD,
            tmdd,
            "cp",
            2048,
            np.r_[0.1, 0.5, np.arange(1.5, 84, 3)],
            {"AMT": 1000, "II": 14, "ADDL": 3},
            is_stiff=True,
        ),
        "friberg": Workload(
            "Friberg, 3 cycles, daily",
            FRIBERG,
            friberg,
            "circ",
            2048,
            np.arange(12.0, 1512, 24),
            {"AMT": 200, "RATE": 200, "II": 504, "ADDL": 2},
        ),
        "ragged": Workload(
            "2 to 2,000 records a subject",
            TWO_COMPARTMENTS,
            TWO_TYPICAL,
            "cp",
            2048,
            dense,
            endless,
            True,
            lengths=lengths,
        ),
        "even": Workload(
            "as many records, evenly",
            TWO_COMPARTMENTS,
            TWO_TYPICAL,
            "cp",
            2048,
            dense[: int(lengths.mean())],
            endless,
            True,
        ),
    }


def w2(subjects=4096):
    """The model, the observation models, and (subjects, times, 2) values of cp and R."""
    truth = Workload("", TURNOVER, W1_TYPICAL, "R", subjects, W1_TIMES, {"AMT": 100})
    model = pk.from_equations(TURNOVER, **{name: pk.Parameter(value, omega=1.0) for name, value in W1_TYPICAL.items()})
    observe = {
        "cp": pk.LogNormal(pk.Parameter(0.1, fixed=True)),
        "R": pk.Normal(additive=pk.Parameter(3.0, fixed=True)),
    }
    drawn = pk.simulate(truth.model(), pk.read_data(truth.table()), observe=observe, seed=0)
    return model, observe, np.stack([drawn["observed(cp)"], drawn["observed(R)"]], axis=-1)


def w2_table(values):
    """One row for each value, as a NONMEM table has it."""
    subjects, rows = len(values), 2 * len(W1_TIMES)
    return pd.DataFrame(
        {
            "ID": np.repeat(np.arange(subjects) + 1, rows + 1),
            "TIME": np.tile(np.r_[0, np.repeat(W1_TIMES, 2)], subjects),
            "AMT": np.tile([100] + [0] * rows, subjects),
            "EVID": np.tile([1] + [0] * rows, subjects),
            "DVID": np.tile([1] + [1, 2] * len(W1_TIMES), subjects),
            "DV": np.column_stack([np.full(subjects, np.nan), values.reshape(subjects, -1)]).ravel(),
        }
    )
