"""Standard models, as pieces of equation text that compose."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from ..errors import ModelError, listed, suggest
from .base import Covariates, Dosing, Model, State
from .equations import from_equations, parse_equations
from .parameter import Parameter

MAX_TRANSITS = 50


class Piece(NamedTuple):
    """`{C}` stands for the driving concentration. Compartments are numbered in the order of the roles."""

    role: str
    equations: str
    into_central: str = ""  # its term in d/dt(central)


ROLES = ("absorption", "disposition", "elimination", "binding", "delay", "response")
_INHIBITION, _STIMULATION = "(1 - Imax * {fraction:IC50})", "(1 + Emax * {fraction:EC50})"
_EXCHANGE = "d/dt(peripheral{0}) = Q{0} * (cp - peripheral{0} / Vp{0})", "- Q{0} * (cp - peripheral{0} / Vp{0})"


def _turnover(rate: str) -> Piece:
    return Piece("response", f"d/dt(R) = kout * ({rate})\nR(0) = {{R_start}}")


def _compartments(*suffixes: str) -> Piece:
    equations, terms = ([form.format(suffix) for suffix in suffixes] for form in _EXCHANGE)
    return Piece("disposition", "\n".join([*equations, "cp = {free}"]), " ".join(terms))


PIECES = {
    "first_order_absorption": Piece("absorption", "d/dt(depot) = -ka * depot", "+ ka * depot"),
    "zero_order_absorption": Piece("absorption", "tk0(central) = D"),
    "transit_absorption": Piece("absorption", "{transits}", "+ ka * gut"),
    "one_compartment": _compartments(),
    "two_compartment": _compartments(""),
    "three_compartment": _compartments("", "2"),
    "linear_elimination": Piece("elimination", "", "- CL * cp"),
    "michaelis_menten": Piece("elimination", "", "- Vmax * cp / (Km + cp)"),
    "saturable_binding": Piece(
        "binding", "d/dt(bound) = binding\nbinding = kon * cp * (Bmax - bound) - koff * bound", "- binding"
    ),
    "tmdd": Piece(
        "binding",
        "d/dt(target) = kdeg * (target0 - target) - binding\n"
        "d/dt(complex) = binding - kint * complex\n"
        "binding = kon * cp * target - koff * complex\n"
        "target(0) = target0",
        "- V * binding",
    ),
    "tmdd_qss": Piece(
        "binding",
        "d/dt(total_target) = kdeg * (target0 - total_target + complex) - kint * complex\n"
        "complex = total_target * cp / (Kss + cp)\n"
        "excess = central / V - total_target - Kss\n"
        "root = sqrt(excess^2 + 4 * Kss * central / V)\n"
        "total_target(0) = target0",
        "- V * kint * complex",
    ),
    "effect_compartment": Piece("delay", "d/dt(ce) = ke0 * ({C} - ce)"),
    "emax": Piece("response", "effect = E0 + Emax * {fraction:EC50}"),
    "inhibit_production": _turnover(f"R0 * {_INHIBITION} - R"),
    "inhibit_loss": _turnover(f"R0 - {_INHIBITION} * R"),
    "stimulate_production": _turnover(f"R0 * {_STIMULATION} - R"),
    "stimulate_loss": _turnover(f"R0 - {_STIMULATION} * R"),
    "precursor_pool": Piece(
        "response",
        "d/dt(pool) = kout * R0 - release\n"
        "d/dt(R) = release - kout * R\n"
        f"release = kp * {_STIMULATION} * pool\n"
        "pool(0) = kout * R0 / kp\n"
        "R(0) = {R_start}",
    ),
    "friberg": Piece(
        "response",
        "d/dt(proliferating) = kmat * proliferating * ((1 - slope * {C}) * (circ0 / circ)^gamma - 1)\n"
        "d/dt(maturing1) = kmat * (proliferating - maturing1)\n"
        "d/dt(maturing2) = kmat * (maturing1 - maturing2)\n"
        "d/dt(maturing3) = kmat * (maturing2 - maturing3)\n"
        "d/dt(circ) = kmat * (maturing3 - circ)\n"
        "kmat = 4 / MTT\n"
        "proliferating(0) = circ0; maturing1(0) = circ0; maturing2(0) = circ0; maturing3(0) = circ0; circ(0) = circ0",
    ),
    "simeoni": Piece(
        "response",
        "d/dt(growing) = (lambda0 / (1 + (lambda0 / lambda1 * tumour)^20)^(1 / 20) - k2 * {C}) * growing\n"
        "d/dt(damaged1) = k2 * {C} * growing - k1 * damaged1\n"
        "d/dt(damaged2) = k1 * (damaged1 - damaged2)\n"
        "d/dt(damaged3) = k1 * (damaged2 - damaged3)\n"
        "tumour = growing + damaged1 + damaged2 + damaged3\n"
        "growing(0) = w0",
    ),
}
# The free concentration when binding is at quasi-steady state, in the form of the root that loses no digits.
_QSS_FREE = "ifelse(excess > 0, (excess + root) / 2, 2 * Kss * central / V / (root + abs(excess)))"


def library_text(names: Sequence[str], given: set[str], drive: str | None = None, transits: int = 1) -> str:
    """The equations of these pieces. `given` names decide the optional terms: `tlag`, `F`, `hill` and `R_init`."""
    for name in names:
        if name not in PIECES:
            raise ModelError(f'the library has no "{name}"{suggest(name, PIECES)}')
    roles = collections.Counter(PIECES[name].role for name in names)
    if twice := [name for name in names if roles[role := PIECES[name].role] > 1 and role != "elimination"]:
        raise ModelError(f"{listed(twice)} have the same role in a model; choose one, and add the rest as equations")
    if not isinstance(transits, int) or not 1 <= transits <= MAX_TRANSITS:
        raise ModelError(f"transits must be a whole number from 1 to {MAX_TRANSITS}, not {transits!r}")
    has_pk = bool({"absorption", "disposition", "elimination", "binding"} & set(roles))
    if not has_pk and drive is None:
        raise ModelError('the model needs a concentration: add a PK piece such as "one_compartment", or give a drive')
    implied = {"disposition": "one_compartment", "elimination": "linear_elimination"} if has_pk else {}
    names = [*dict.fromkeys(names), *(name for role, name in implied.items() if role not in roles)]
    pieces = sorted((PIECES[name] for name in names), key=lambda piece: ROLES.index(piece.role))

    chain = ["depot", *(f"transit{i}" for i in range(1, transits))]
    steps = [f"d/dt({b}) = ktr * ({a} - {b})" for a, b in itertools.pairwise(chain)]
    fills = {
        "transits": "\n".join(["d/dt(depot) = -ktr * depot", *steps, f"d/dt(gut) = ktr * {chain[-1]} - ka * gut"]),
        "free": _QSS_FREE if "tmdd_qss" in names else "central / V",
        "R_start": "R_init" if "R_init" in given else "R0",
        "C": "drive" if drive and not drive.isidentifier() else drive or "cp",
    }
    lines = []
    for piece in pieces:
        if piece.role == "disposition":
            lines.append(
                "d/dt(central) = " + " ".join(filter(None, (p.into_central for p in pieces))).removeprefix("+ ")
            )
        fraction = r"hill({C}, \1, hill)" if "hill" in given else r"{C} / (\1 + {C})"
        lines.append(re.sub(r"\{fraction:(\w+)\}", fraction, piece.equations).format(**fills))
        if piece.role == "delay":
            fills["C"] = "ce"
    if drive and not drive.isidentifier():
        lines.append(f"drive = {drive}")
    entry = "depot" if any("depot" in line for line in lines) else "central"
    lines += [
        f"{setting}({entry}) = {name}" for setting, name in (("alag", "tlag"), ("f", "F")) if has_pk and name in given
    ]
    return "\n".join(filter(None, lines))


def library(
    *names: str, drive: str | Model | None = None, transits: int = 1, equations: str = "", **parameters: Any
) -> Model:
    """A model put together from standard pieces, with a number or a `Parameter` for each of their parameters.

    A fit finds starting values for those that are left out.

    Args:
        names: The pieces. With any PK piece, `one_compartment` and `linear_elimination` are the defaults.
        drive: What drives the response, if not the pieces' own `cp`: an expression such as `"linear(CONC)"`,
            or a `Model` that has an output `cp`.
        transits: The number of steps at rate `ktr` in `transit_absorption`.
        equations: More lines, such as a covariate effect that defines one of the parameters.

    >>> model = library("inhibit_production", drive="previous(CONC)", R0=100, kout=0.2, Imax=0.6, IC50=2)
    >>> print(model.equations.text)
    d/dt(R) = kout * (R0 * (1 - Imax * drive / (IC50 + drive)) - R)
    R(0) = R0
    drive = previous(CONC)
    """
    defined = set(re.findall(r"(?m)(?:^|;)[^\S\n]*(\w+)[^\S\n]*(?:=|<-)", equations))
    text = own_text = library_text(
        names, parameters.keys() | defined, "cp" if isinstance(drive, Model) else drive, transits
    )
    if equations:
        text = f"{equations}\n{text}" if "d/dt" not in equations else f"{text}\n{equations}"
    parsed = parse_equations(text)
    unset = parsed.reads() - {name for kind in ("d/dt", "definition") for name in parsed.by_kind[kind]}
    words = re.findall(r"\w+", own_text)
    driving = re.findall(r"\w+", drive) if isinstance(drive, str) else ["cp"]
    omitted = {name: Parameter() for name in words if name in unset and name not in (*parameters, *driving)}
    if "Imax" in omitted:
        omitted["Imax"] = Parameter(lower=0, upper=1)
    response = from_equations(text, **parameters, **omitted)
    return Driven(drive, response) if isinstance(drive, Model) else response


class Driven(Model):
    """Two models as one. `response` reads the states and outputs of `source` as if they were columns."""

    source: Model
    response: Model

    def _own(self, model: Model, state: State, covariates: Covariates) -> State:
        return {name: state[name] for name in model.initial(covariates)}

    def _both(self, method: str, t: Array, state: State, covariates: Covariates) -> dict[str, Any]:
        upstream = self._own(self.source, state, covariates)
        offered = {**upstream, **self.source.outputs(t, upstream, covariates)}
        extended = Covariates(lambda name, rule: offered[name] if name in offered else covariates.look_up(name, rule))
        downstream = getattr(self.response, method)(t, self._own(self.response, state, covariates), extended)
        return _joined(getattr(self.source, method)(t, upstream, covariates), downstream)

    def initial(self, covariates: Covariates) -> Mapping[str, Any]:
        return _joined(self.source.initial(covariates), self.response.initial(covariates))

    def rates(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        return self._both("rates", t, state, covariates)

    def outputs(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        return self._both("outputs", t, state, covariates)

    def dosing(self, t: Array, covariates: Covariates) -> Mapping[str, Dosing]:
        return _joined(self.source.dosing(t, covariates), self.response.dosing(t, covariates))

    def breakpoints(self, covariates: Covariates) -> Sequence[Any]:
        return [*self.source.breakpoints(covariates), *self.response.breakpoints(covariates)]


def _joined(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    if both := first.keys() & second.keys():
        raise ModelError(f"the drive and the response both have {listed(sorted(both))}")
    return {**first, **second}
