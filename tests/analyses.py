"""Each analysis on a small simulated study, to compare ways of running it. `analyses.py HOW FILE` saves them."""

import sys

import jax
import numpy as np
import pandas as pd
from reference import random_schedule

import jaxpkpd as pk

SUBJECTS, TIMES = 37, np.array([0.5, 1, 2, 4, 8])
_rng = np.random.default_rng(0)
_curves = 10 * np.exp(0.3 * _rng.standard_normal((SUBJECTS, 1)) - 0.3 * TIMES)
TABLE = pd.DataFrame(
    {
        "ID": np.arange(SUBJECTS).repeat(len(TIMES)),
        "TIME": np.tile(TIMES, SUBJECTS),
        "DV": (_curves + 0.2 * _rng.standard_normal(_curves.shape)).ravel(),
    }
)
MODEL = pk.from_equations("y = A * exp(-k * t)", A=pk.Parameter(9.0, omega=0.4), k=pk.Parameter(0.25, omega=0.2))
OBSERVE = {"y": pk.Normal(additive=pk.Parameter(0.2, fixed=True))}


def simulate():
    model = pk.from_equations("d/dt(a) = -a / (1 + a); d/dt(b) = a - b")
    return pk.simulate(model, pk.read_data(random_schedule(np.random.default_rng(0), SUBJECTS)))["b"]


def fit(model=MODEL, table=TABLE):
    return pk.fit(model, pk.read_data(table), observe=OBSERVE, starts=2).to_frame()[["estimate", "se"]]


def population():
    found = pk.fit_population(MODEL, pk.read_data(TABLE), observe=OBSERVE, starts=1, information="expected")
    return np.r_[found.ofv, found.values]


def sample():
    options = {"sampler": "random-walk", "starts": 1, "draws": 100, "warmup": 0, "max_iterations": 1}
    return pk.sample(MODEL, pk.read_data(TABLE), observe=OBSERVE, **options).values[:, :, :5]


def dose_response():
    table = TABLE.assign(dead=np.clip(np.round(20 - 2 * TABLE["DV"]), 0, 20))
    return pk.fit_dose_response(table, "TIME", "dead", 20, "ID")["ED50"]


def everything():
    return {it.__name__: np.asarray(it()) for it in (simulate, fit, population, sample, dose_response)}


def as_host(rank, address):
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    with pk.running(hosts=True):
        results = everything()
        try:
            fit(table=TABLE.assign(DV=TABLE["DV"] + int(rank)))
        except pk.InputError as error:
            return results | {"refusal": str(error)}


def on_devices():
    """Eight CPU devices, given the wide chunks that GPUs get, and too little memory for a whole batch."""
    from jaxpkpd.batch.place import Place

    jax.config.update("jax_num_cpu_devices", 8)
    with pk.running(devices=jax.devices(), kernel=True):
        in_kernel = simulate()
    with pk.running(devices=jax.devices()):
        narrow, way = simulate(), pk.simulate(MODEL, pk.read_data(TABLE)).way
        Place.is_accelerator, Place.free_memory = True, lambda self: 30_000
        return everything() | {"narrow": narrow, "kernel": in_kernel, "way": way}


if __name__ == "__main__":
    np.savez(sys.argv[2], **{"host": as_host, "devices": on_devices}[sys.argv[1]](*sys.argv[3:]))
