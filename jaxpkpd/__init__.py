"""Fast PK/PD simulation and fitting on JAX. Names load on first use, so that the command line starts at once."""

import importlib
from typing import TYPE_CHECKING, Any

# Python binds a subpackage's name here when it is first imported. Doing that now frees the name for the function.
importlib.import_module(f"{__name__}.objective")
del globals()["objective"]

if TYPE_CHECKING:
    from .batch.running import running as running
    from .data.dataset import Data as Data
    from .data.dataset import stack_data as stack_data
    from .data.read import read_data as read_data
    from .data.records import Dose as Dose
    from .data.study import study as study
    from .doseresponse.fit import fit_dose_response as fit_dose_response
    from .doseresponse.montecarlo import compare_estimators as compare_estimators
    from .doseresponse.result import DoseResponse as DoseResponse
    from .errors import DataError as DataError
    from .errors import InputError as InputError
    from .errors import ModelError as ModelError
    from .expressions import power as power
    from .individual.fit import fit as fit
    from .individual.loss import objective as objective
    from .individual.profile import Profile as Profile
    from .individual.profile import profile as profile
    from .individual.resampling import Bootstrap as Bootstrap
    from .individual.resampling import bootstrap as bootstrap
    from .individual.resampling import compare as compare
    from .individual.result import Fit as Fit
    from .individual.simulate import Simulation as Simulation
    from .individual.simulate import simulate as simulate
    from .individual.virtual import virtual_population as virtual_population
    from .inputs.estimate import estimate_input as estimate_input
    from .inputs.result import InputEstimate as InputEstimate
    from .inputs.settings import Input as Input
    from .model.base import Covariates as Covariates
    from .model.base import Dosing as Dosing
    from .model.base import Model as Model
    from .model.equations import from_equations as from_equations
    from .model.library import library as library
    from .model.parameter import Parameter as Parameter
    from .model.parameter import per_subject as per_subject
    from .model.priors import BetaPrior as BetaPrior
    from .model.priors import GammaPrior as GammaPrior
    from .model.priors import JointNormalPrior as JointNormalPrior
    from .model.priors import LogNormalPrior as LogNormalPrior
    from .model.priors import NormalPrior as NormalPrior
    from .model.priors import PrecisionPrior as PrecisionPrior
    from .model.priors import StudentTPrior as StudentTPrior
    from .model.priors import UniformPrior as UniformPrior
    from .objective.continuous import LogNormal as LogNormal
    from .objective.continuous import Normal as Normal
    from .objective.continuous import StudentT as StudentT
    from .objective.counts import Binomial as Binomial
    from .objective.counts import LogDensity as LogDensity
    from .objective.counts import Poisson as Poisson
    from .optimise.lbfgs import LBFGS as LBFGS
    from .optimise.levenberg import LevenbergMarquardt as LevenbergMarquardt
    from .population.fit import fit_population as fit_population
    from .population.result import PopulationFit as PopulationFit
    from .posterior.density import PosteriorDensity as PosteriorDensity
    from .posterior.density import posterior_density as posterior_density
    from .posterior.result import Posterior as Posterior
    from .posterior.sample import sample as sample
    from .solve.settings import Solver as Solver
    from .status import Status as Status

_HOMES = {
    "batch.running": ("running",),
    "data.dataset": ("Data", "stack_data"),
    "data.read": ("read_data",),
    "data.records": ("Dose",),
    "data.study": ("study",),
    "doseresponse.fit": ("fit_dose_response",),
    "doseresponse.montecarlo": ("compare_estimators",),
    "doseresponse.result": ("DoseResponse",),
    "errors": ("DataError", "InputError", "ModelError"),
    "expressions": ("power",),
    "individual.fit": ("fit",),
    "individual.loss": ("objective",),
    "individual.profile": ("Profile", "profile"),
    "individual.resampling": ("Bootstrap", "bootstrap", "compare"),
    "individual.result": ("Fit",),
    "individual.simulate": ("Simulation", "simulate"),
    "individual.virtual": ("virtual_population",),
    "inputs.estimate": ("estimate_input",),
    "inputs.result": ("InputEstimate",),
    "inputs.settings": ("Input",),
    "model.base": ("Covariates", "Dosing", "Model"),
    "model.equations": ("from_equations",),
    "model.library": ("library",),
    "model.parameter": ("Parameter", "per_subject"),
    "model.priors": (
        "BetaPrior",
        "GammaPrior",
        "JointNormalPrior",
        "LogNormalPrior",
        "NormalPrior",
        "PrecisionPrior",
        "StudentTPrior",
        "UniformPrior",
    ),
    "objective.continuous": ("LogNormal", "Normal", "StudentT"),
    "objective.counts": ("Binomial", "LogDensity", "Poisson"),
    "optimise.lbfgs": ("LBFGS",),
    "optimise.levenberg": ("LevenbergMarquardt",),
    "population.fit": ("fit_population",),
    "population.result": ("PopulationFit",),
    "solve.settings": ("Solver",),
    "posterior.density": ("PosteriorDensity", "posterior_density"),
    "posterior.result": ("Posterior",),
    "posterior.sample": ("sample",),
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
