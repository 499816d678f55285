"""A checked config, and the objects that it describes."""

import contextlib
import dataclasses
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..data.dataset import Data
from ..data.limits import read_file
from ..data.read import read_data
from ..data.records import Dose
from ..data.study import study
from ..errors import InputError, brief, suggest
from ..inputs.settings import Input
from ..model.base import Model
from ..model.equations import from_equations
from ..model.library import library
from ..model.parameter import Parameter
from ..model.priors import (
    BetaPrior,
    GammaPrior,
    JointNormalPrior,
    LogNormalPrior,
    NormalPrior,
    PrecisionPrior,
    StudentTPrior,
    UniformPrior,
)
from ..objective.continuous import LogNormal, Normal, StudentT
from ..objective.counts import Binomial, Poisson
from ..objective.observation import Observation
from ..optimise.lbfgs import LBFGS
from ..optimise.levenberg import LevenbergMarquardt
from ..solve.settings import Solver
from .checking import check
from .schema import SCHEMA

MAX_BYTES, MAX_TIMES, MAX_KEY_PARTS = 1_000_000, 10_000_000, 32
# tomllib's time and memory grow with the square of the number of parts in a dotted key.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}""")
_PRIORS: dict[str, Any] = {
    "normal": NormalPrior,
    "lognormal": LogNormalPrior,
    "gamma": GammaPrior,
    "beta": BetaPrior,
    "uniform": UniformPrior,
    "precision": PrecisionPrior,
    "cauchy": StudentTPrior,
    "student_t": StudentTPrior,
}
_EXCLUDED_BY = {"lognormal": {"additive", "proportional", "power", "df"}, "df": {"correlation_time"}}
_HINTS = {
    "\xa0\u202f\u200b": "replace the no-break or invisible space with a plain one",
    "“”„‘’": "use straight quotes",
    "−–": "use a plain hyphen for minus",
    "\\": "write a path with / in place of \\",
}
_OPTIMISERS = {"levenberg-marquardt": LevenbergMarquardt, "lbfgs": LBFGS}


@dataclasses.dataclass(frozen=True)
class Config:
    path: Path
    settings: dict[str, Any]
    data_path: Path | None  # None for a study that the config itself describes

    @contextlib.contextmanager
    def section(self, name: str, required: bool = False) -> Iterator[dict[str, Any]]:
        """A copy of a section. An error raised while it is read gains its place."""
        try:
            if required and not self.settings.get(name):
                raise InputError("this section is missing")
            yield dict(self.settings.get(name, {}))
        except InputError as error:
            raise type(error)(f"{self.path}, [{name}]: {error}") from None

    def model(self) -> Model:
        with self.section("parameters") as section:
            parameters: dict[str, Any] = {name: parameter_of(name, given) for name, given in section.items()}
            for joint in self.settings.get("priors", []):
                prior = JointNormalPrior(joint.get("centre", {}), joint.get("covariance", []), joint.get("log", False))
                for name in prior.centre:
                    if name not in parameters or parameters[name].prior:
                        raise InputError(
                            f"{name} is in a joint prior, so it must be listed here, without another prior"
                        )
                    parameters[name] = dataclasses.replace(parameters[name], prior=prior)
        with self.section("model", required=True) as section:
            if names := section.pop("name", None):
                if taken := parameters.keys() & {"drive", "transits", "equations"}:
                    raise InputError(f"a library model cannot have a parameter named {min(taken)}")
                return library(*([names] if isinstance(names, str) else names), **section, **parameters)
            if section.keys() != {"equations"}:
                raise InputError("give equations, or the name of a library model")
            return from_equations(section["equations"], **parameters)

    def observe(self) -> dict[str, Observation]:
        with self.section("observations", required=True) as section:
            return {output: _observation(output, given) for output, given in section.items()}

    def data(self) -> Data:
        doses = []
        for number, dose in enumerate(self.settings.get("doses", []), 1):
            if "amount" not in dose:
                raise InputError(f"{self.path}: dose {number} has no amount")
            doses.append(Dose(**dose))
        if self.data_path is not None:
            return read_data(self.data_path, doses=doses, **self.settings.get("records", {}))
        with self.section("study") as section:
            if "times" not in section:
                raise InputError('there is nothing to work on: set data = "...", pass --data, or give times here')
            return study(_times(section.pop("times")), doses, **section)

    def inputs(self) -> dict[str, Input]:
        with self.section("inputs", required=True) as section:
            return {name: _input(name, given) for name, given in section.items()}

    def solver(self) -> Solver:
        with self.section("solver") as section:
            return Solver(**section)

    def fit_options(self) -> dict[str, Any]:
        with self.section("fit") as section:
            section = {key: value for key, value in section.items() if key not in ("profile", "bootstrap", "seed")}
            limits = {key: section.pop(key) for key in ("max_iterations", "tolerance") if key in section}
            if (name := section.pop("optimiser", "levenberg-marquardt")) not in _OPTIMISERS:
                raise InputError(f'there is no optimiser "{name}"{suggest(name, _OPTIMISERS)}')
            return section | {"optimiser": _OPTIMISERS[name](**limits)}


def load(path: Path, data_path: Path | None = None) -> Config:
    """Read a config. `data_path` takes the place of its own data or study."""
    content = read_file(path, MAX_BYTES)
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        if _LONG_KEY.search(text):
            raise InputError(f"a dotted key has more than {MAX_KEY_PARTS} parts")
        settings = tomllib.loads(text)
        check(settings, SCHEMA)
        if "data" in settings and "study" in settings:
            raise InputError("give data or [study], not both")
    except UnicodeDecodeError:
        raise InputError(f"{path}: a config must be saved as UTF-8 text") from None
    except RecursionError:
        raise InputError(f"{path}: its lists or tables are nested too deep") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}{_about_the_line(text, str(error))}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return Config(path, settings, data_path or (path.parent / settings["data"] if "data" in settings else None))


def _about_the_line(text: str, message: str) -> str:
    """The line that tomllib names, and what in it a word processor or Windows is likely to have put there."""
    if not (place := re.search(r"\(at line (\d+)", message)):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    hint = next((f"; {hint}" for marks, hint in _HINTS.items() if any(mark in line for mark in marks)), "")
    return f", in {brief(line.strip())!r}{hint}"


def parameter_of(name: str, given: Any) -> Parameter:
    settings = dict(given) if isinstance(given, dict) else {"value": given}
    if not np.isfinite(settings.get("value", 0.0)):
        raise InputError(f"{name} needs a finite value")
    if "prior" in settings:
        (kind, numbers), *others = settings["prior"].items() or [("", [])]
        if kind not in _PRIORS:
            raise InputError(f'{name}: there is no prior "{kind}"{suggest(kind, _PRIORS)}')
        fields = [field.name for field in dataclasses.fields(_PRIORS[kind])][: 3 if kind == "student_t" else 2]
        if others or len(numbers) != len(fields):
            raise InputError(f"{name}: write one prior, as prior = {{ {kind} = [{', '.join(fields)}] }}")
        settings["prior"] = _PRIORS[kind](**dict(zip(fields, numbers)))
    parameter = Parameter(**settings)
    parameter.check(name)
    return parameter


def _observation(output: str, given: dict[str, Any]) -> Observation:
    try:
        if "binomial" in given or given.get("poisson"):
            if len(given) > 1:
                raise InputError("a count takes no other setting")
            return Binomial(given["binomial"]) if "binomial" in given else Poisson()
        terms: dict[str, Any] = {key: parameter_of(key, value) for key, value in given.items() if key != "poisson"}
        if unset := [key for key, term in terms.items() if term.value is None]:
            raise InputError(f"{unset[0]} needs a value")
        kind = "lognormal" if "lognormal" in terms else "df" if "df" in terms else None
        if kind and (clash := terms.keys() & _EXCLUDED_BY[kind]):
            raise InputError(f"{kind} cannot be combined with {min(clash)}")
        if kind == "lognormal":
            return LogNormal(terms.pop("lognormal"), **terms)
        return (
            StudentT(**terms | {"df": terms["df"] if isinstance(given["df"], dict) else given["df"]})
            if kind
            else Normal(**terms)
        )
    except InputError as error:
        raise InputError(f"{output}: {error}") from None


def _input(name: str, given: dict[str, Any]) -> Input:
    try:
        return Input(**given)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _times(given: Any) -> Any:
    if isinstance(given, list):
        return given
    first, last, step = given.get("from", 0.0), given.get("to", np.nan), given.get("step", np.nan)
    if not (step > 0 and 0 <= (last - first) / step < MAX_TIMES):
        raise InputError(f"times needs to and step, with step above 0, for at most {MAX_TIMES:,} times")
    return np.round(first + step * np.arange(int((last - first) / step + 1e-9) + 1), 12)
