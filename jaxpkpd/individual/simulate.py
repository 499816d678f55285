"""`simulate`: a model's states and outputs at each observation record."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax

from ..arrays import all_of, is_traced, namespace
from ..batch.checkpoint import code_of
from ..batch.driver import with_retries
from ..batch.task import Padded
from ..data.dataset import MEASURED, OVER_TIME, SAMPLE, Column, Data, Observed, decode_ids
from ..errors import InputError, ModelError, suggest
from ..model.base import Model
from ..model.parameter import require_values, take_apart
from ..objective.matching import check_observe
from ..objective.observation import Observation
from ..report.tables import describe_statuses, describe_ways, in_file_order
from ..solve.doses import at
from ..solve.events import Solution, solve
from ..solve.exposure import WithAreas
from ..solve.planning import plan
from ..solve.program import Program, Subject
from ..solve.settings import Solver
from ..status import Status, flag
from .setup import count_true, driver_for, parameter_arguments, subject_arguments
from .virtual import add_noise, by_record, by_sample

_PART = 2**17  # subjects


class Simulation(eqx.Module):
    """`result["cp"]` is a (subjects, observations) array: 0 where `mask` is false, NaN for a subject that failed.

    Attributes:
        status: Each subject's `Status` code; 0 is success.
        exposure: If asked for, `exposure["Cmax(cp)"]`, `"Tmax(cp)"` and `"AUC(cp)"`, with a value for each subject.
        way: How the equations were solved.
    """

    values: tuple[Any, ...]
    status: Any
    exposure: dict[str, Any]
    data: Data
    names: tuple[str, ...] = eqx.field(static=True)
    observed: tuple[str, ...] = eqx.field(static=True)
    way: str = eqx.field(static=True)

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            raise KeyError(f'there is no state or output "{name}"{suggest(name, self.names)}')
        return self.values[self.names.index(name)]

    @property
    def mask(self) -> Any:
        """True for observation records, false for padding."""
        return self.data.samples >= 0

    @property
    def time(self) -> Any:
        return by_sample(self.data.time, self.data)

    @property
    def warnings(self) -> list[str]:
        return [*self.data.layout.notices, *describe_statuses(self.status, decode_ids(self.data.id_bytes))]

    def to_frame(self) -> pd.DataFrame:
        """One row per observation record, in file order: `id`, `time`, and each state and output."""
        columns = {"time": self.time, **dict(zip(self.names, self.values))}
        return in_file_order(decode_ids(self.data.id_bytes), by_sample(self.data.row, self.data), self.mask, columns)

    def exposure_frame(self) -> pd.DataFrame:
        """One row per subject: `id` and each entry of `exposure`."""
        return in_file_order(decode_ids(self.data.id_bytes), 0, np.ones(len(self.data), bool), self.exposure)

    def to_data(self) -> Data:
        """The same study with the simulated observations as its measurements, ready to fit."""
        if not self.observed:
            raise InputError("there are no simulated observations; call simulate with observe and a seed")
        data, xp, lowered = self.data, namespace(self), [name.lower() for name in self.observed]
        is_sample = data.kind & SAMPLE > 0
        drawn = (by_record(self[f"observed({name})"], data) for name in self.observed)
        kept = (column for column in data.layout.columns if column.name.lower() not in lowered)
        columns = (*kept, *(Column(name, OVER_TIME) for name in self.observed))
        return dataclasses.replace(
            data,
            kind=xp.where(is_sample, data.kind | MEASURED, data.kind),
            observed=Observed(),
            columns=data.columns | dict(zip(lowered, drawn)),
            layout=dataclasses.replace(data.layout, columns=columns, outputs=(), output_column=None),
        )

    def __repr__(self) -> str:
        heading = f"Simulation of {', '.join(self.names)} ({self.way})"
        if is_traced(self) or np.ndim(self.status) > 1:
            return heading
        return "\n".join([heading, str(self.to_frame()), *self.warnings])


@dataclasses.dataclass(frozen=True)
class _Simulate:
    program: Program
    names: tuple[str, ...]
    exposures: tuple[str, ...]

    def __call__(self, subject: Subject, values: list[Array], samples: Array) -> Solution:
        columns, status, exposure = solve(self.program, values, subject, self.names, self.exposures)

        def pick(defined: Array, record: Array) -> tuple[Array, list[Array]]:
            row = [jnp.where(record >= 0, value, 0.0) for value in at(columns, record)]
            return defined & all_of(~jnp.isnan(value) for value in row), row

        defined, picked = lax.scan(pick, jnp.array(True), samples)
        return Solution(picked, flag(status, ~defined, Status.UNDEFINED_OUTPUT), exposure)


def _chosen(names: str | Sequence[str], program: Program) -> tuple[str, ...]:
    chosen = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    for name in chosen:
        if name not in program.names:
            raise ModelError(f'there is no state or output "{name}"{suggest(name, program.names)}')
    return chosen


def simulate(
    model: Model,
    data: Data,
    *,
    outputs: Sequence[str] | None = None,
    exposure: Sequence[str] = (),
    observe: Mapping[str, Observation] | None = None,
    seed: int | None = None,
    solver: Solver | None = None,
    cores: int | None = None,
    progress: bool = True,
) -> Simulation:
    """Solve `model` for every subject of `data`. Works under `jit`, `vmap`, `grad`, `jvp` and `hessian`.

    Args:
        outputs: The states and outputs to report; by default all.
        exposure: Those whose Cmax, Tmax and AUC to find, on the continuous curve up to the last record.
        observe, seed: Error models by output. `result["observed(cp)"]` is then `cp` with random error.
        solver: Tolerances, and the way to advance.
        cores: How many to use; by default all.
        progress: Show a bar when the work is long.

    A subject that cannot be solved gets NaN and a status. Bad input raises an `InputError`.

    >>> import jaxpkpd as pk
    >>> model = pk.from_equations("d/dt(central) = -k * central", k=0.1)
    >>> pk.simulate(model, pk.study([10], pk.Dose(100)))["central"].round(3)
    array([[36.788]])
    """
    require_values(parts := take_apart(model))
    traced = is_traced((parts.values, data))
    programs = plan(parts, data, solver, can_retry=not traced)
    if observe is not None:
        check_observe(observe)
    exposures, observed = _chosen(exposure, programs[0]), _chosen(tuple(observe or ()), programs[0])
    names = programs[0].names if outputs is None else _chosen((*_chosen(outputs, programs[0]), *observed), programs[0])
    if exposures:
        parts = take_apart(WithAreas(model, exposures))
        programs = plan(parts, data, solver, can_retry=not traced)
    driver = driver_for(programs[0], traced, cores, progress)
    samples = Padded(data.samples, count_true(data.samples >= 0), -1)
    tasks = [_Simulate(program, names, exposures) for program in programs]
    arguments = subject_arguments(programs[0], data), parameter_arguments(parts), samples

    def run(arguments: Any) -> tuple[Solution, np.ndarray]:
        return with_retries(
            lambda task, args: driver.map(task, *args, heavy=True),
            tasks,
            arguments,
            stalled=lambda solution: solution.status == Status.TOO_MANY_STEPS,
        )

    solution, used = driver.in_parts(run, arguments, _PART, lambda: (code_of(tasks[0], *arguments), repr(solver)))
    values = {name: column[:, : data.samples.shape[1]] for name, column in zip(names, solution.columns)}
    if observe:
        values |= add_noise(values, observe, data, seed, driver)
    measures = {
        f"{measure}({name})": value
        for name in exposures
        for measure, value in zip(("Cmax", "Tmax", "AUC"), solution.exposure[name])
    }
    way = driver.describe(describe_ways([program.way.name for program in programs], used))
    return Simulation(tuple(values.values()), solution.status, measures, data, tuple(values), observed, way)
