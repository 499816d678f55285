"""Which of the data's values belong to which output of the model."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import is_traced, namespace
from ..data.dataset import DOSE, MEASURED, Data, Layout
from ..errors import DataError, ModelError, listed, suggest
from ..solve.program import Program
from .observation import Measured, Observation


def check_observe(observe: Mapping[str, Observation]) -> None:
    if not isinstance(observe, Mapping) or not observe:
        raise ModelError('observe must give an error model for each output, as {"cp": Normal(proportional=0.1)}')
    for name, observation in observe.items():
        if not isinstance(observation, Observation):
            raise ModelError(f"the error model of {name} must be one such as Normal(additive=1), not {observation!r}")


def match(program: Program, data: Data, observe: Mapping[str, Observation]) -> list[Measured]:
    """For each entry of `observe`, (subjects, records) arrays."""
    for name in (names := list(observe)):
        if name not in program.names:
            raise ModelError(f'"{name}" is observed, but is no state or output{suggest(name, program.names)}')
    series = _by_column(data, names) if data.observed.value is None else _by_row(program, data, names)
    series = [observation.prepare(measured, data) for observation, measured in zip(observe.values(), series)]
    if not is_traced((series, data.row)):
        for (name, observation), measured in zip(observe.items(), series):
            for wrong, cause in observation.problems(jax.tree.map(np.asarray, measured)):
                if (wrong := wrong & ~np.isnan(measured.value)).any():
                    raise DataError(f"{data.layout.source}, row {np.asarray(data.row)[wrong].min()}, {name}: {cause}")
    return series


def _by_column(data: Data, names: list[str]) -> list[Measured]:
    xp, columns = namespace(data), {column.name.lower(): column for column in data.layout.columns}
    series = []
    for name in names:
        if name.lower() not in columns:
            raise DataError(
                f'{data.layout.source}: there is neither a column DV nor one named "{name}"; '
                'if the values are in another, give it as columns = { DV = "..." }, '
                'or for several outputs as { DV = { cp = "...", R = "..." } }'
            )
        if problem := columns[name.lower()].why_not_numbers:
            raise DataError(problem)
        values = data.columns[name.lower()].reshape(len(data), -1)
        filler = (data.kind & DOSE > 0) & (values == 0)
        series.append(Measured(xp.where((data.kind & MEASURED > 0) & ~filler, values, np.nan)))
    return series


def _by_row(program: Program, data: Data, names: list[str]) -> list[Measured]:
    xp, observed, layout = namespace(data), data.observed, data.layout
    if len(names) == 1 and (layout.output_column != "DVID" or len(set(layout.outputs) - {""}) <= 1):
        if layout.output_column == "DVID" and set(layout.outputs) & (set(program.names) - set(names)):
            raise DataError(f"{layout.source}: DVID says that the values are of {layout.outputs[0]}, not {names[0]}")
        return [Measured(observed.value, observed.censoring, observed.limit)]
    if layout.output_column is None:
        raise DataError(f"{layout.source}: with several outputs, a column DVID must say which each row is of")
    outputs = np.array([*(_output_of(label, program, layout, names) for label in layout.outputs), 0])
    output: Any = xp.asarray(outputs)[observed.output]
    return [
        Measured(xp.where(output == k, observed.value, np.nan), observed.censoring, observed.limit)
        for k in range(len(names))
    ]


def _output_of(label: str, program: Program, layout: Layout, names: list[str]) -> int:
    lowered, states = [name.lower() for name in names], [state.lower() for state in program.states]
    if label in names or label.lower() in lowered:
        return names.index(label) if label in names else lowered.index(label.lower())
    number = int(label) - 1 if label.isdecimal() else states.index(label.lower()) if label.lower() in states else -1
    if layout.output_column == "CMT" and 0 <= number < len(states):
        # The observed state of that compartment, or else the one observed output that is computed from it.
        reads = dict(zip(program.outputs, program.reads))
        found = [k for k, name in enumerate(names) if name == program.states[number]]
        if len(found := found or [k for k, name in enumerate(names) if number in reads.get(name, ())]) == 1:
            return found[0]
    elif label.isdecimal():  # nlmixr2 numbers the outputs after the compartments
        position = number - len(states) * (layout.output_column == "CMT")
        if 0 <= position < len(names):
            return position
    which = f'has "{label}"' if label else "is missing or 0 on some observations"
    raise DataError(
        f"{layout.source}, column {layout.output_column}: it {which}, which does not pick one of the observed outputs "
        f"({listed(names)}); name the output in a column DVID, or leave those observations out with where"
    )
