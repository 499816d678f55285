"""Fast PK/PD simulation and fitting on JAX. Names load on first use, so that the command line starts at once."""

import importlib
from typing import TYPE_CHECKING, Any

# Python binds a subpackage's name here when it is first imported. Doing that now frees the name for the function.
importlib.import_module(f"{__name__}.objective")
del globals()["objective"]

if TYPE_CHECKING:
    pass

_HOMES = {
    "data.dataset": ("Data", "stack_data"),
    "data.read": ("read_data",),
    "data.records": ("Dose",),
    "data.study": ("study",),
    "errors": ("DataError", "InputError", "ModelError"),
    "expressions": ("power",),
    "individual.fit": ("fit",),
    "individual.loss": ("objective",),
    "individual.result": ("Fit",),
    "individual.simulate": ("Simulation", "simulate"),
    "individual.virtual": ("virtual_population",),
    "model.base": ("Covariates", "Dosing", "Model"),
    "model.equations": ("from_equations",),
    "model.library": ("library",),
    "model.parameter": ("Parameter", "per_subject"),
    "model.priors": ("LogNormalPrior", "NormalPrior"),
    "objective.observation": ("LogNormal", "Normal"),
    "optimise.lbfgs": ("LBFGS",),
    "optimise.levenberg": ("LevenbergMarquardt",),
    "solve.settings": ("Solver",),
    "status": ("Status",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
