"""What `simulate`, `objective` and `fit` all begin with: a model and a data set as the driver's arguments."""

from typing import Any

import jax
import numpy as np

from ..arrays import is_traced, namespace
from ..batch.driver import Driver
from ..batch.task import Common, Padded
from ..data.dataset import DOSE, Data
from ..errors import InputError
from ..model.parameter import Parts
from ..solve.general import Diffrax
from ..solve.program import Program, Subject


def parameter_arguments(parts: Parts) -> list[Any]:
    return [value if setting.per_subject else Common(value) for value, setting in zip(parts.values, parts.settings)]


def count_true(mask: Any) -> Any:
    """Along the second axis. Only the concrete driver needs it."""
    return None if is_traced(mask) else np.count_nonzero(mask, axis=1)


def padded(columns: Any, lengths: Any) -> Any:
    """Mark arrays along the records in which NaN, or 0 for whole numbers, means that there is nothing."""
    return jax.tree.map(lambda column: Padded(column, lengths, np.nan if column.dtype.kind == "f" else 0), columns)


def subject_arguments(program: Program, data: Data) -> Subject:
    records, xp = count_true(data.kind), namespace(data.columns)
    columns = {}
    for use in program.uses:
        values = data.columns[use.column]
        if use.rule != "constant":
            columns[use.column] = Padded(values, records, np.nan)
        else:
            columns[use.column] = values if values.ndim == 1 else xp.nanmax(values, axis=1)
    doses = None if data.doses is None else Padded(data.doses, count_true(data.kind & DOSE))
    return Subject(data.start, Padded(data.time, records), Padded(data.kind, records), doses, columns)  # type: ignore[arg-type]


def driver_for(program: Program, traced: bool, cores: int | None, progress: bool) -> Driver:
    if traced and isinstance(program.way, Diffrax) and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise InputError(
            "this model is solved by diffrax, which needs float64 under jit, vmap or grad; "
            'begin the program with jax.config.update("jax_enable_x64", True)'
        )
    return Driver(cores, progress, native_derivatives=program.way.has_adjoint)
