"""Models from equations in text, in rxode2's spelling."""

import dataclasses
import functools
import graphlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from ..errors import ModelError, brief, listed, suggest
from ..expressions import Expression, evaluate, parse
from .base import Covariates, Dosing, Model, State
from .parameter import Parameter

MAX_CHARACTERS, MAX_EQUATIONS, MAX_PARAMETERS = 500_000, 2_000, 2_000
TIME = ("t", "time", "TIME")
_DOSING = {
    "alag": "lag",
    "lag": "lag",
    "f": "bioavailability",
    "F": "bioavailability",
    "dur": "duration",
    "rate": "rate",
    "tk0": "release",
}
_NAME = r"\s*([^\W\d]\w*)\s*"
_PIECE = re.compile(r""""[^"]*"|'[^']*'|`[^`]*`|#.*|[^"'`#;()]+|.""")  # quoted text and comments are one piece each
_TARGETS = {
    "d/dt": re.compile(rf"d\s*/\s*dt\s*\({_NAME}\)"),
    "initial": re.compile(rf"{_NAME}\(\s*0\s*\)"),
    "definition": re.compile(_NAME),
    **{setting: re.compile(rf"(?:{'|'.join(k for k, v in _DOSING.items() if v == setting)})\s*\({_NAME}\)")
       for setting in _DOSING.values()},
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Equations:
    """Parsed and checked text. Two are equal when their text is."""

    text: str
    by_kind: Mapping[str, Mapping[str, Expression]] = dataclasses.field(compare=False, repr=False)
    order: tuple[str, ...] = dataclasses.field(compare=False, repr=False)  # definitions, each after those it reads
    solved: frozenset[str] = dataclasses.field(compare=False, repr=False)  # states, and definitions that read them

    def reads(self) -> set[str]:
        return {name for group in self.by_kind.values() for expression in group.values() for name in expression.names}


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each statement with its line number. One goes on while a bracket is open, or after an operator."""
    pending: list[str] = []
    first, depth, last = 0, 0, ""
    for number, line in enumerate(text.splitlines(), 1):
        for piece in (*_PIECE.findall(line), "\n"):
            if piece == ";" or (piece == "\n" and depth <= 0 and not last.endswith((*"+-*/^=,&|",))):
                if pending:
                    yield first, "".join(pending).strip()
                pending, depth, last = [], 0, ""
            elif piece.isspace():
                pending += [" "] * bool(pending and pending[-1] != " ")
            elif not piece.startswith("#"):
                first, depth, last = (
                    first if pending else number,
                    depth + (piece == "(") - (piece == ")"),
                    piece.rstrip(),
                )
                pending.append(piece)
    if pending:
        yield first, "".join(pending).strip()


def _parse_statement(statement: str) -> tuple[str, str, Expression]:
    sides = re.split(r"<-|=", statement, maxsplit=1)
    for kind, pattern in _TARGETS.items():
        if len(sides) == 2 and (target := pattern.fullmatch(sides[0].strip())):
            return kind, target[1], parse(sides[1])
    hint = "; write a choice as ifelse(condition, yes, no)" if re.match(r"if\b", statement) else ""
    raise ModelError(f"it must set one of name, d/dt(name), name(0), or alag, f, dur, rate or tk0 of a state{hint}")


@functools.lru_cache(maxsize=256)
def parse_equations(text: str) -> Equations:
    if len(text) > MAX_CHARACTERS:
        raise ModelError(f"the equations have {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    by_kind: dict[str, dict[str, Expression]] = {kind: {} for kind in _TARGETS}
    places: dict[tuple[str, str], str] = {}
    for number, statement in _statements(text):
        place = f'equations, line {number}, "{brief(statement)}"'
        try:
            kind, name, expression = _parse_statement(statement)
        except ModelError as error:
            raise ModelError(f"{place}: {error}") from None
        if name in by_kind[kind]:
            raise ModelError(f"{place}: this is set twice; lines come in any order, so each sets a thing once")
        by_kind[kind][name], places[kind, name] = expression, place
        if len(places) > MAX_EQUATIONS:
            raise ModelError(f"there are more than {MAX_EQUATIONS:,} equations")
    if not places:
        raise ModelError("the equations are empty")

    states, definitions = by_kind["d/dt"], by_kind["definition"]
    try:
        sorter = graphlib.TopologicalSorter(
            {name: sorted(e.names & definitions.keys()) for name, e in definitions.items()}
        )
        order = tuple(sorter.static_order())
    except graphlib.CycleError as cycle:
        circle = cycle.args[1]
        way = " -> ".join(circle if len(circle) < 12 else [*circle[:10], "...", circle[-1]])
        raise ModelError(f"{places['definition', circle[0]]}: it depends on itself: {way}") from None
    solved = set(states)
    for name in order:
        if definitions[name].names & solved:
            solved.add(name)

    for (kind, name), place in places.items():
        expression = by_kind[kind][name]
        if name in TIME:
            raise ModelError(f"{place}: {name} is the time, and cannot be set")
        if kind == "definition" and name in states:
            raise ModelError(f"{place}: {name} is a state; its initial value is written {name}(0)")
        if own := [column for column in expression.columns if column in states or column in definitions]:
            raise ModelError(f"{place}: {listed(sorted(own))} is set in the equations, so it is no column of the data")
        if kind not in ("d/dt", "definition"):
            if name not in states:
                raise ModelError(f'{place}: "{name}" has no d/dt line{suggest(name, states)}')
            if moving := expression.names & solved:
                raise ModelError(f"{place}: it cannot depend on the states, as {listed(sorted(moving))} does")
    return Equations(text, by_kind, order, frozenset(solved))


class EquationModel(Model):
    """What `from_equations` returns. Parameters are attributes: `model.CL`."""

    equations: Equations = eqx.field(static=True)
    parameters: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["parameters"][name]
        except KeyError:
            raise AttributeError(name) from None

    def _evaluate(self, kind: str, t: Any, state: State, covariates: Covariates) -> dict[str, Array]:
        """The equations of one kind, and only the definitions that they need."""
        equations, wanted = self.equations, self.equations.by_kind[kind]
        definitions = equations.by_kind["definition"]
        needed = {name for expression in wanted.values() for name in expression.names}
        for name in reversed(equations.order):
            if name in needed:
                needed |= definitions[name].names
        known = {**state, **self.parameters} | {name: t for name in TIME if t is not None}

        def look_up(name: str, rule: str | None) -> Any:
            if rule is None and name in known:
                return known[name]
            if name in TIME:
                raise ModelError("an initial value cannot depend on the time")
            return np.float64(np.pi) if name == "pi" else covariates.look_up(name, rule)

        for name in equations.order:
            if name in needed or kind == "definition":
                known[name] = evaluate(definitions[name].tree, look_up, equations.solved)
        if kind == "definition":
            return {name: known[name] for name in wanted}
        return {name: evaluate(expression.tree, look_up, equations.solved) for name, expression in wanted.items()}

    def initial(self, covariates: Covariates) -> Mapping[str, Any]:
        return dict.fromkeys(self.equations.by_kind["d/dt"], 0.0) | self._evaluate("initial", None, {}, covariates)

    def rates(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        return self._evaluate("d/dt", t, state, covariates)

    def outputs(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        return self._evaluate("definition", t, state, covariates)

    def dosing(self, t: Array, covariates: Covariates) -> Mapping[str, Dosing]:
        settings: dict[str, dict[str, Array]] = {}
        for setting in dataclasses.fields(Dosing):
            for compartment, value in self._evaluate(setting.name, t, {}, covariates).items():
                settings.setdefault(compartment, {})[setting.name] = value
        return {compartment: Dosing(**given) for compartment, given in settings.items()}


def from_equations(text: str, /, **parameters: Any) -> EquationModel:
    """A model from equations in text, with a number or a `Parameter` for each of its parameters.

    A name that is no state, definition or parameter is read from the data.

    >>> model = from_equations("d/dt(central) = -CL * cp; cp = central / V", CL=1.0, V=10.0)
    >>> float(model.V)
    10.0
    """
    if not isinstance(text, str):
        raise ModelError(f"the equations must be text, not a {type(text).__name__}")
    if len(parameters) > MAX_PARAMETERS:
        raise ModelError(f"there are {len(parameters):,} parameters; the limit is {MAX_PARAMETERS:,}")
    equations = parse_equations(text)
    defined = equations.by_kind["d/dt"].keys() | equations.by_kind["definition"].keys() | set(TIME)
    free = equations.reads() - defined
    for name, value in parameters.items():
        if name in defined:
            raise ModelError(f"{name} is given as a parameter, but the equations already give it a meaning")
        if name not in free:
            raise ModelError(f"parameter {name} is not used in the equations{suggest(name, free - parameters.keys())}")
        parameter = parameters[name] = value if isinstance(value, Parameter) else Parameter(value)
        parameter.check(name)
        if np.ndim(parameter.value) > parameter.per_subject:
            raise ModelError(f"parameter {name} must be one number; for a value per subject use per_subject(values)")
    return EquationModel(equations, parameters)
