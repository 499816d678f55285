"""Why a subject or an estimate is not simply a number. Codes survive `jit` and `vmap`; exceptions do not."""

import enum
from typing import Any

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """The outcome for one subject or one estimate. `Status(code).message` puts it in words."""

    OK = 0
    RUNNING = enum.auto()

    # The estimate stands, with a caveat.
    AT_LOWER_BOUND = enum.auto()
    AT_UPPER_BOUND = enum.auto()
    NO_STANDARD_ERROR = enum.auto()
    NOT_DETERMINED = enum.auto()
    RUNS_TO_ZERO = enum.auto()
    RUNS_AWAY = enum.auto()
    NO_MAXIMUM = enum.auto()
    NOT_CONVERGED = enum.auto()
    UNDEFINED_OUTPUT = enum.auto()
    MOSTLY_DEFAULT_PRIOR = enum.auto()
    CHAINS_NOT_CONVERGED = enum.auto()
    DIVERGENCES = enum.auto()
    MANY_FAILED_SOLVES = enum.auto()
    POOR_APPROXIMATION = enum.auto()

    # From here on there is no result, and the numbers are NaN.
    BAD_PARAMETER = enum.auto()
    BAD_DOSE = enum.auto()
    BLEW_UP = enum.auto()
    TOO_MANY_STEPS = enum.auto()
    NO_STEADY_STATE = enum.auto()
    ZERO_LIKELIHOOD = enum.auto()
    NO_OBSERVATIONS = enum.auto()
    TOO_FEW_OBSERVATIONS = enum.auto()
    SD_COLLAPSED = enum.auto()
    ANOTHER_SUBJECT_FAILED = enum.auto()
    BEYOND_BOUNDS = enum.auto()

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "ok",
    Status.RUNNING: "running",
    Status.AT_LOWER_BOUND: "at its lower bound: widen the bound if that is plausible, or fix it there",
    Status.AT_UPPER_BOUND: "at its upper bound: widen the bound if that is plausible, or fix it there",
    Status.NO_STANDARD_ERROR: "no standard error: the information matrix is not computed for so many parameters",
    Status.NOT_DETERMINED: "not determined by the data: fix it, share it or give it a prior",
    Status.RUNS_TO_ZERO: "no maximum above 0: it runs into that bound; drop it, or set lower = -inf to allow less",
    Status.RUNS_AWAY: "no maximum: the fit improves without end as it moves on; give it a bound or a prior",
    Status.NO_MAXIMUM: "no maximum: a parameter runs to 0 or without end, as its own status says",
    Status.NOT_CONVERGED: "not converged: try other starting values, or more iterations",
    Status.UNDEFINED_OUTPUT: "an output is not a number at some times, or in some draws",
    Status.MOSTLY_DEFAULT_PRIOR: "mostly the default prior: the data say little about it, so give it a prior or fix it",
    Status.CHAINS_NOT_CONVERGED: (
        "not converged: sampling reached its limit before its target of ESS and R-hat; raise max_iterations, or give "
        "the loosest parameters priors"
    ),
    Status.DIVERGENCES: (
        "not converged: many trajectories diverged, so part of the posterior may be missed; give the loosest "
        "parameters priors"
    ),
    Status.MANY_FAILED_SOLVES: "the model could not be solved at many proposals, and the posterior leaves those out",
    Status.POOR_APPROXIMATION: "not converged: the approximation fails its check; use a Markov chain sampler",
    Status.BAD_PARAMETER: "failed: a parameter or initial value is not a finite number",
    Status.BAD_DOSE: "failed: a lag, bioavailability, rate or duration is negative or not finite",
    Status.BLEW_UP: "failed: the solution blows up or stops being a number",
    Status.TOO_MANY_STEPS: "failed: the solver ran out of steps; the model may be stiff",
    Status.NO_STEADY_STATE: "failed: no steady state exists; the input may exceed what can be eliminated",
    Status.ZERO_LIKELIHOOD: (
        "failed: an observation is impossible at the starting values, such as one predicted as 0 "
        "under proportional or log-normal error; add an additive term or leave it out"
    ),
    Status.NO_OBSERVATIONS: "failed: no observations",
    Status.TOO_FEW_OBSERVATIONS: "failed: too few observations to estimate an error SD; fix or share it",
    Status.SD_COLLAPSED: "failed: an error SD collapsed to 0, so the likelihood has no maximum; fix or share it",
    Status.BEYOND_BOUNDS: "failed: no input was found that keeps within the bounds",
    Status.ANOTHER_SUBJECT_FAILED: "failed: it shares parameters with a subject that failed",
}


def failed(status: Any) -> Any:
    """Whether a code means that there is no result."""
    return status >= Status.BAD_PARAMETER.value


def first_of(*cases: tuple[Any, Any], otherwise: Any = Status.OK) -> Array:
    """The code of the first `(condition, code)` pair that holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status


def flag(status: Array, condition: Any, code: Any) -> Array:
    """Set `code` where `condition` holds, unless something went wrong earlier."""
    return first_of(((status == Status.OK) & condition, code), otherwise=status)
