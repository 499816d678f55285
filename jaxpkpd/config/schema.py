"""The keys that a config may have, and their types."""

from .checking import Each, either
from .population import POPULATION

NUMBER_OR_COLUMN = either(float, str)
PARAMETER = either(
    float,
    {
        "value": float,
        "lower": float,
        "upper": float,
        "fixed": bool,
        "shared": bool,
        "omega": float,
        "prior": Each([float]),
    },
)
SCHEMA = {
    "data": str,
    "model": {"equations": str, "name": either(str, [str]), "drive": str, "transits": int},
    "parameters": Each(PARAMETER),
    "observations": Each(
        {
            **dict.fromkeys(("additive", "proportional", "lognormal", "power", "correlation_time", "df"), PARAMETER),
            "binomial": either(int, str),
            "poisson": bool,
        }
    ),
    "priors": [{"centre": Each(float), "covariance": [[float]], "log": bool}],
    "records": {
        "columns": Each(either(str, [str], Each(str))),
        "ignore": [str],
        "where": str,
        "restart": either(str, [str]),
        "lloq": either(float, str, Each(float)),
        "start": float,
        "decimal": str,
        "date_order": str,
        "sheet": str,
    },
    "doses": [
        {
            **dict.fromkeys(("amount", "time", "duration", "rate", "interval"), NUMBER_OR_COLUMN),
            "repeats": either(int, str),
            "compartment": either(int, str),
            "steady_state": bool,
            "where": str,
        }
    ],
    "study": {
        "times": either([float], {"from": float, "to": float, "step": float}),
        "subjects": int,
        "groups": Each([either(float, str)]),
        "covariates": Each(either(float, [float])),
    },
    "population": POPULATION,
    "solver": {"way": str, "rtol": float, "atol": float, "max_steps": int},
    "simulate": {"outputs": [str], "exposure": [str], "variability": bool, "noise": bool, "seed": int},
    "inputs": Each(
        {
            **dict.fromkeys(("dose", "weight"), NUMBER_OR_COLUMN),
            **dict.fromkeys(("compartment", "where", "basis", "prior", "scale"), str),
            **{key: [float] for key in ("span", "breakpoints", "weight_prior")},
            **dict.fromkeys(("length", "lower", "upper", "start"), float),
            **dict.fromkeys(("size", "degree"), int),
            "shared_weight": bool,
        }
    ),
    "deconvolve": {"uncertainty": str, "method": str, "bounds": Each([float]), "replicates": int},
    "sample": {
        "sampler": str,
        **dict.fromkeys(("chains", "draws", "warmup", "max_iterations", "seed"), int),
        "ess": float,
        "gibbs": bool,
        "save_draws": bool,
    },
    "fit": {
        "method": str,
        "starts": int,
        "optimiser": str,
        "max_iterations": int,
        "tolerance": float,
        "information": str,
        "checks": bool,
        "profile": bool,
        "bootstrap": int,
        "seed": int,
    },
}
