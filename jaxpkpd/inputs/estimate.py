"""`estimate_input`: the unknown input that drove a model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..batch.nested import serial_blas
from ..data.dataset import Data
from ..errors import InputError, ModelError, suggest
from ..individual.problem import Settings
from ..mcmc.kernels import KERNELS
from ..model.base import Model
from ..objective.observation import Observation
from ..posterior.draws import Sampling
from ..posterior.result import posterior_of
from ..report.tables import name_subjects
from ..solve.settings import Solver
from ..status import Status, failed
from .levels import at_the_best_levels
from .optimum import Maximiser
from .problem import limits_of, pose_inputs
from .quantities import Quantities
from .result import InputEstimate
from .sampling import sample_inputs
from .settings import PARAMETRIC, Input, check_inputs
from .uncertainty import KINDS, Cloud, bootstrap, quadratic
from .weights import choose

METHODS = ("single-shooting", "multiple-shooting", "collocation")
_SAMPLING: dict[str, Any] = {"ess": 400, "draws": 500}  # where the defaults differ from those of `sample`
# A long trajectory nearly always ends beyond a bound that it cannot bounce off, so there the steps are single.
_CURVED_BOUNDS: dict[str, Any] = {"sampler": "mala", "max_iterations": 32_000}


@serial_blas()
def estimate_input(
    model: Model,
    data: Data,
    *,
    observe: Mapping[str, Observation],
    inputs: Mapping[str, Input],
    uncertainty: str = "mcmc",
    method: str = "single-shooting",
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    replicates: int = 400,
    seed: int = 0,
    solver: Solver | None = None,
    cores: int | None = None,
    progress: bool = True,
    **sampling: Any,
) -> InputEstimate:
    """Estimate each subject's unknown inputs, together with the parameters and error SDs that are not fixed.

    Args:
        inputs: An `Input` for each unknown function, by the name under which the model reads it.
        uncertainty: Where the bands come from: `"mcmc"`, `"quadratic"`, `"bootstrap"` or `"none"`.
        method: How the MAP is found: `"single-shooting"`, `"multiple-shooting"` or `"collocation"`.
        bounds: `(lower, upper)` for states or outputs, by name. They hold at every record and breakpoint.
        replicates: Of the bootstrap.
        sampling: `sampler`, `chains`, `draws`, `warmup`, `ess` (400) and `max_iterations`, as for `sample`.
            With `bounds`, or those of a parametric input, the sampler is by default `"mala"`.
        observe, seed, solver, cores, progress: As for `sample`.

    >>> import jaxpkpd as pk
    >>> model = pk.from_equations("d/dt(y) = u - k * y", k=pk.Parameter(1.0, fixed=True))
    >>> data = pk.read_data({"TIME": [1, 2, 3, 4], "DV": [1.26, 1.73, 1.90, 1.96]})
    >>> error = {"y": pk.Normal(additive=pk.Parameter(0.02, fixed=True))}
    >>> found = pk.estimate_input(model, data, observe=error, inputs={"u": pk.Input()}, uncertainty="none")
    >>> found["total(u)"].round(1)
    array([8.])
    """
    kernels = [it for it in KERNELS if it != "rmhmc"]
    options = [it.name for it in dataclasses.fields(Sampling)]
    choices = [
        ("uncertainty", uncertainty, KINDS),
        ("method", method, METHODS),
        *(("option", it, options) for it in sampling),
    ]
    for name, value, allowed in [*choices, ("sampler for inputs", sampling.get("sampler", Sampling.sampler), kernels)]:
        if value not in allowed:
            raise InputError(f'there is no {name} "{value}"{suggest(value, allowed)}')
    if not (isinstance(replicates, int) and 20 <= replicates <= 100_000):
        raise InputError(f"replicates must be a whole number from 20 to 100,000, not {replicates!r}")
    sums = [it for it in check_inputs(inputs).values() if it.basis in PARAMETRIC]
    curved = bool(bounds) or any(it.lower is not None or it.upper is not None for it in sums)
    defaults = ({} if "ess" in sampling else _SAMPLING) | (_CURVED_BOUNDS if curved else {})
    settings = Sampling(**defaults | sampling, seed=seed)
    general, bounds = Settings(solver=solver or Solver(rtol=1e-5), cores=cores, progress=progress), dict(bounds or {})
    problem = at_the_best_levels(pose_inputs(model, data, observe, inputs, list(bounds), general))
    problem = problem.by_collocation() if method == "collocation" else problem
    problem = problem._replace(setup=problem.setup._replace(limits=limits_of(problem, bounds)))
    if method != METHODS[0] and (problem.shared & ~problem.is_sd & ~problem.is_weight).any():
        raise InputError(f"{method} takes each subject alone; with shared parameters use single-shooting")

    while True:  # on to a stiff solver, if any subject needs one
        solved, at_end = choose(maximiser := Maximiser(problem, lifted=method != METHODS[0]))
        if len(problem.objectives) == 1 or not (solved.out_of_steps & (solved.status != Status.OK)).any():
            break
        problem = problem._replace(objectives=problem.objectives[1:])
    if not problem.shared.any():
        solved.status[problem.study.counts == 0] = Status.NO_OBSERVATIONS
    elif failed(solved.status).any():
        solved.status[~failed(solved.status)] = Status.ANOTHER_SUBJECT_FAILED
    seen, quantities, posterior = solved.seen, Quantities(problem), None
    sound = ~failed(solved.status)
    for piece, shows in zip(problem.pieces, seen.shows.T):
        if (hidden := sound & piece.present() & ~shows).any():
            whose = name_subjects(np.array(data.ids)[hidden])
            raise ModelError(
                f"input {piece.label} has no effect on what is measured in {whose}; leave it out there with where"
            )

    cloud, status = Cloud("none", solved.point[:, None]), solved.status
    if uncertainty == "quadratic":
        cloud = quadratic(problem, solved)
    elif uncertainty == "bootstrap":
        cloud = bootstrap(maximiser, solved, replicates, seed)
    elif uncertainty == "mcmc":
        draws, points = sample_inputs(problem, solved, settings, quantities)
        cloud = Cloud("mcmc", np.concatenate([cloud.points, points.reshape(len(data), -1, points.shape[3])], axis=1))
        status, priors = (
            np.where(sound, draws.status.repeat(problem.layout().subjects), status),
            problem.setup.posed.priors,
        )
        posterior = posterior_of(
            draws,
            problem.layout(),
            settings,
            quantities.entries(),
            ids=np.array(data.ids),
            status=status,
            mostly_default=lambda *limits: priors.mostly_default(*limits) & ~problem.study.is_sd,
            defaulted=priors.is_default[0],
            way=problem.objective.solve.program.way.name,
        )
    cloud.points[failed(status)] = np.nan
    return InputEstimate(
        status.astype(np.int32), posterior, method, cloud, maximiser, seen, at_end, data, observe, model
    )
