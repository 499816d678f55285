"""Parameters: values that are a module's array leaves, with bounds, priors and flags kept beside them."""

import collections
import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import keystr

from ..arrays import as_float, is_traced
from ..errors import ModelError, listed
from .priors import Prior, require_positive


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """A value, with what a fit needs to know about it.

    Args:
        value: The value to simulate with, or to start a fit from. A library model's fit can find its own.
        lower, upper: Closed bounds. Without `lower`, a number above 0 is kept positive; 0 or less, or an
            array, is unbounded.
        fixed: Hold it at `value`.
        shared: Estimate one value for all subjects.
        prior: A `NormalPrior`, `LogNormalPrior`, `GammaPrior`, `BetaPrior`, `UniformPrior` or `JointNormalPrior`.
        omega: The between-subject SD on the parameter's own scale: log if it is positive, logit between two
            bounds that include 0, and otherwise as it is. A per-subject fit takes it as a prior around `value`,
            and a population fit as a starting value, even if `value` is fixed.
        per_subject: The first axis of `value` runs over subjects.
    """

    value: Any = None
    _: dataclasses.KW_ONLY
    lower: float | None = None
    upper: float | None = None
    fixed: bool = False
    shared: bool = False
    prior: Prior | None = None
    omega: Any = None
    per_subject: bool = False
    always_positive: bool = dataclasses.field(default=False, repr=False)  # as an SD is, even when traced

    def __post_init__(self) -> None:
        if isinstance(inner := self.value, Parameter):  # Parameter(per_subject(values), ...)
            object.__setattr__(self, "value", inner.value)
            object.__setattr__(self, "per_subject", inner.per_subject)

    @property
    def kept_positive(self) -> bool:
        """Whether it has the open bound at 0 that goes without saying."""
        if self.lower is not None or is_traced(self.value) or self.always_positive or self.value is None:
            return self.lower is None and (self.always_positive or self.value is None)
        if self.per_subject:  # a NaN fails its own subject, and must not change the scale for the others
            return np.ndim(self.value) == 1 and not np.any(np.asarray(self.value) <= 0)
        return isinstance(self.value, numbers.Real) and not self.value <= 0

    def check(self, name: str) -> None:
        """Raise a `ModelError` if the settings contradict each other."""
        try:
            value = as_float(self.value)
        except (TypeError, ValueError):
            raise ModelError(f"parameter {name}: {self.value!r} is not a number") from None
        lower, upper = -np.inf if self.lower is None else self.lower, np.inf if self.upper is None else self.upper
        problems = {
            f"lower ({lower}) must be below upper ({upper})": not lower < upper,
            f"the value is outside its bounds, {lower} to {upper}": (
                not is_traced(value) and np.any((value < lower) | (value > upper))
            ),
            "per_subject needs one value for each subject": self.per_subject and value.ndim == 0,
            "it cannot be both shared and per subject": self.shared and self.per_subject,
            "a shared parameter does not vary between subjects, so use prior instead of omega": (
                self.shared and self.omega is not None
            ),
            "give omega or prior, not both": self.omega is not None and self.prior is not None,
            "prior must be a prior, such as NormalPrior(mean, sd)": not isinstance(self.prior, Prior | None),
            "a fixed parameter needs a value": self.fixed and self.value is None,
        }
        for problem, found in problems.items():
            if found:
                raise ModelError(f"parameter {name}: {problem}")
        if self.omega is not None:
            require_positive(f"parameter {name}: omega", self.omega)


def per_subject(values: Any, **settings: Any) -> Parameter:
    """A parameter with its own value for each subject, in the order of `data.ids`. Takes `Parameter`'s settings."""
    return Parameter(values, per_subject=True, **settings)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Settings:
    """A module's `Parameter`s by the path to their values. As a pytree it has no leaves."""

    entries: Sequence[tuple[str, str, Parameter]] = dataclasses.field(
        default=(), compare=False
    )  # path, name, parameter
    key: tuple[Any, ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", tuple((path, _fingerprint(parameter)) for path, _, parameter in self.entries))


def _fingerprint(parameter: Parameter) -> tuple[Any, ...]:
    """What tells two settings apart. The value matters only as the centre of omega."""
    prior = parameter.prior.numbers() if parameter.prior else ()
    centre = None if parameter.omega is None or is_traced(parameter.value) else parameter.value
    quantities = (parameter.lower, parameter.upper, parameter.omega, centre, *prior)
    flags = (
        parameter.fixed,
        parameter.shared,
        parameter.per_subject,
        parameter.kept_positive,
        type(parameter.prior),
        parameter.value is None,
    )
    return *flags, *(x if x is None else id(x) if is_traced(x) else as_float(x).tobytes() for x in quantities)


class Parameterised(eqx.Module):
    """A module whose numeric fields become float64 arrays, with their `Parameter` settings kept aside."""

    _settings: _Settings = eqx.field(default=_Settings(), init=False, repr=False)

    def __check_init__(self) -> None:
        entries: list[tuple[str, str, Parameter]] = []

        def convert(path: str, name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: convert(f"{path}[{key!r}]", key, item) for key, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(convert(f"{path}[{i}]", f"{name}[{i}]", item) for i, item in enumerate(value))
            if isinstance(value, bool) or not (isinstance(value, Parameter | numbers.Real) or eqx.is_array(value)):
                return value
            parameter = value if isinstance(value, Parameter) else Parameter(value)
            parameter.check(name)
            entries.append((path, name, parameter))
            return as_float(parameter.value)

        for field in dataclasses.fields(self):
            if not field.metadata.get("static") and field.type not in (int, "int"):
                object.__setattr__(self, field.name, convert(f".{field.name}", field.name, getattr(self, field.name)))
        object.__setattr__(self, "_settings", _Settings(entries))


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A module without its numbers. Equal skeletons share compiled code."""

    structure: Any
    fixtures: tuple[Any, ...]  # the leaves that are not arrays, with None for those that are
    places: tuple[int, ...]  # where among the leaves each array goes

    def build(self, values: Sequence[Any]) -> Any:
        given = dict(zip(self.places, values, strict=True))
        return self.structure.unflatten([given.get(i, fixture) for i, fixture in enumerate(self.fixtures)])


class Parts(NamedTuple):
    """A module taken apart, with its parameters in the order in which they were given."""

    skeleton: Skeleton
    names: list[str]
    values: list[Any]
    settings: list[Parameter]

    def shape(self, i: int) -> tuple[int, ...]:
        """Of a parameter, for one subject."""
        return self.values[i].shape[self.settings[i].per_subject :]

    def extended(self, names: list[str], values: list[Any], settings: list[Parameter]) -> "Parts":
        return Parts(self.skeleton, self.names + names, self.values + values, self.settings + settings)

    def check_subjects(self, count: int) -> None:
        for name, value, setting in zip(self.names, self.values, self.settings):
            if setting.per_subject and len(value) != count:
                raise ModelError(f"parameter {name} has {len(value)} values, but there are {count} subjects")


def take_apart(module: Any) -> Parts:
    """Split a module into its skeleton and its parameters. Arrays of other modules, such as weights, count too."""
    leaves, structure = _leaves(module)
    places = {keystr(path): i for i, (path, _) in enumerate(leaves)}
    found: dict[int, tuple[str, str, Parameter]] = {}  # place -> name, full name, settings
    for path, leaf in leaves:
        if isinstance(leaf, _Settings):
            owner = keystr(path[:-1])
            found |= {places[owner + at]: (name, f"{owner}.{name}"[1:], p) for at, name, p in leaf.entries}
    for i, (path, leaf) in enumerate(leaves):
        if i not in found and eqx.is_array(leaf):
            name = keystr(path).lstrip(".")
            found[i] = name, name, Parameter(leaf, fixed=not eqx.is_inexact_array(leaf))
    uses = collections.Counter(name for name, _, _ in found.values())
    fixtures = tuple(
        None if i in found else _Settings() if isinstance(leaf, _Settings) else leaf
        for i, (_, leaf) in enumerate(leaves)
    )
    return Parts(
        Skeleton(structure, fixtures, tuple(found)),
        [name if uses[name] == 1 else full_name for name, full_name, _ in found.values()],
        [leaves[i][1] if _is_integer_array(leaves[i][1]) else as_float(leaves[i][1]) for i in found],
        [parameter for _, _, parameter in found.values()],
    )


def require_values(parts: Parts) -> None:
    if missing := [name for name, setting in zip(parts.names, parts.settings) if setting.value is None]:
        raise ModelError(f"these parameters need values: {listed(missing, 20)}")


def _is_integer_array(leaf: Any) -> bool:
    return eqx.is_array(leaf) and not eqx.is_inexact_array(leaf)


def _leaves(module: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(module, is_leaf=lambda node: isinstance(node, _Settings))


def paths(module: Any) -> list[str]:
    """The path to each value, in the order of `take_apart`."""
    leaves = _leaves(module)[0]
    return [keystr(leaves[place][0]) for place in take_apart(module).skeleton.places]


def _replaced(module: Any, values: dict[str, Any], revise: Callable[[str, Parameter], Parameter]) -> Any:
    """A copy of `module` with new `values` by their paths, and with each of its settings revised."""
    leaves, structure = _leaves(module)

    def update(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, _Settings):
            return values.get(keystr(path), leaf)
        return _Settings([(at, name, revise(keystr(path[:-1]) + at, p)) for at, name, p in leaf.entries])

    return jax.tree.unflatten(structure, [update(path, leaf) for path, leaf in leaves])


def with_parameters(module: Any, parameters: dict[int, Parameter]) -> Any:
    """A copy of `module` with new values and settings at these positions of `take_apart`."""
    at = paths(module)
    new = {at[i]: parameter for i, parameter in parameters.items()}
    return _replaced(module, {path: as_float(parameter.value) for path, parameter in new.items()}, new.get)


def with_values(module: Any, by_subject: dict[int, Any], common: dict[int, Any]) -> Any:
    """A copy of `module` with new values at these positions of `take_apart`: one for each subject, or one for all."""
    at = paths(module)
    changed, spread = {at[i]: value for i, value in (by_subject | common).items()}, {at[i] for i in by_subject}
    declared = {
        keystr(path[:-1]) + entry[0]
        for path, leaf in _leaves(module)[0]
        if isinstance(leaf, _Settings)
        for entry in leaf.entries
    }
    if foreign := spread - declared:
        raise ModelError(f"{min(foreign)[1:]} belongs to a module that cannot hold a value per subject; fit it pooled")
    return _replaced(module, changed, lambda path, parameter: _valued(parameter, changed.get(path), path in spread))


def _valued(parameter: Parameter, new: Any, by_subject: bool) -> Parameter:
    if parameter.value is None and new is not None:
        lower = -np.inf if parameter.lower is None and np.any(new <= 0) else parameter.lower
        parameter = dataclasses.replace(parameter, value=float(np.nanmedian(new)), lower=lower)
    if not by_subject:
        return parameter
    value = parameter.value if parameter.per_subject else as_float(parameter.value)[None]
    lower = -np.inf if parameter.lower is None and not parameter.kept_positive else parameter.lower
    return dataclasses.replace(parameter, value=value, lower=lower, per_subject=True, shared=False)
