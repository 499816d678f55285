"""`fit_population`: typical values and variability from all subjects together."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..data.dataset import Data
from ..model.base import Model
from ..model.priors import Prior
from ..objective.matching import check_observe
from ..objective.observation import Observation
from ..solve.settings import Solver
from .assembly import assemble
from .conditional import Conditional
from .estimation import estimate
from .result import PopulationFit
from .settings import Settings
from .uncertainty import uncertainty


def fit_population(
    model: Model,
    data: Data,
    *,
    observe: Mapping[str, Observation],
    method: str = "focei",
    interaction: bool | None = None,
    correlated: Sequence[Any] = (),
    occasion: str | None = None,
    omega_occasion: Mapping[str, float] | None = None,
    correlated_occasion: Sequence[Any] = (),
    fixed: Sequence[str] = (),
    priors: Mapping[str, Prior] | None = None,
    information: str = "sandwich",
    starts: int | None = None,
    max_iterations: int | None = None,
    tolerance: float | None = None,
    chains: int | None = None,
    seed: int = 0,
    solver: Solver | None = None,
    cores: int | None = None,
    progress: bool = True,
) -> PopulationFit:
    """A nonlinear mixed-effects fit. A parameter with an `omega` varies between subjects; the others do not.

    Args:
        observe: An observation model for each observed output, in DVID order.
        method: `"focei"`, `"foce"`, `"fo"`, `"laplace"` or `"saem"`.
        interaction: False for Laplace without it.
        correlated: Blocks of correlated effects, as `[["CL", "V"]]`. To start from other correlations than 0, give a
            block as `{"parameters": ["CL", "V"], "correlation": 0.5}`, or with the lower triangle as a list.
        occasion, omega_occasion, correlated_occasion: The column that tells a subject's occasions apart, the SDs
            between occasions to start from, as `{"CL": 0.2}`, and their blocks.
        fixed: The omegas to hold, as `["omega(ka)"]`. A `fixed` parameter holds only its typical value.
        priors: By name, for the typical values and omegas that `Parameter` cannot give one.
        information: What the standard errors come from: `"sandwich"`, `"observed"`, `"expected"` or `"none"`.
        starts: How many starting points to try, the first being the model's own values. By default there is one, and
            a quick search then looks for a better optimum, such as the other side of a flip-flop.
        max_iterations: With 0, the objective and the subjects' estimates are those at the given values.
        tolerance: The squared distance to the optimum, or for SAEM the Monte Carlo error, in standard errors.
        chains, seed: SAEM's chains for each subject; the seed of SAEM and of the simulated diagnostics.
        solver, cores, progress: As for `simulate`.

    If a subject cannot be solved at the starting values, the fit fails: its numbers are NaN, and `warnings` names it.

    >>> import jaxpkpd as pk
    >>> data = pk.read_data({"ID": [1, 1, 2, 2, 3, 3], "TIME": [0, 1] * 3, "DV": [1, 3, 5, 7, 9, 11]})
    >>> model = pk.from_equations("y = mean", mean=pk.Parameter(0.0, omega=1.0))
    >>> fit = pk.fit_population(model, data, observe={"y": pk.Normal(additive=1.0)})
    >>> {name: round(value, 2) for name, value in fit.estimates.items()}
    {'mean': 6.0, 'additive(y)': 1.41, 'omega(mean)': 3.11}
    """
    structure = correlated, occasion, omega_occasion, correlated_occasion, fixed, priors
    search = starts, max_iterations, tolerance, chains, seed
    settings = Settings(method, interaction, *structure, information, *search, solver, cores, progress)
    settings.require_occasion()
    check_observe(observe)
    if method in ("focei", "foce") and not all(it.has_fisher for it in observe.values()):
        settings = dataclasses.replace(settings, method="laplace", interaction=settings.interacts)
    conditional = Conditional(assemble(model, data, observe, settings))
    solution = estimate(conditional)
    return PopulationFit(conditional, solution, uncertainty(conditional, solution))
