"""The options of a dose-response fit, checked once. The command line reads their choices here, so JAX stays out."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError, listed, suggest

# For each continuous model: its F, the side of F's long tail (see `Curve.hand`), and its parameter beyond the four.
MODELS = {
    "log-logistic": ("logit", 0, None),
    "log-normal": ("probit", 0, None),
    "weibull": ("cloglog", 1, None),
    "weibull-2": ("cloglog", -1, None),
    "brain-cousens": ("logit", 0, "hormesis"),
}
CHOICES = {
    "link": ("logit", "probit", "cloglog"),
    "estimator": ("ml", "pearson", "berkson", "firth", "unweighted"),
    "model": tuple(MODELS),
    "dose_scale": ("log", "linear"),
    "already_log": ("log10", "log2", "ln"),
    "information": ("expected", "observed", "sandwich"),
    "interval": ("fieller", "delta", "symmetric", "profile"),
}
REGRESSIONS = ("berkson", "unweighted")
_QUANTAL_ONLY = ("link", "estimator", "natural_response", "plateau", "heterogeneity")
_CONTINUOUS_ONLY = ("model", "parameters", "robust", "absolute")
_MOST_EFFECTS = 99


def canonical(name: str) -> str:
    """`EC50`, `IC50`, `LC50` and `LD50` are all the `ED50`."""
    for other in ("EC", "IC", "LC", "LD"):
        name = name.replace(other, "ED")
    return "ED50" if name.lower() in ("ed50", "ec50", "ic50", "lc50", "ld50") else name


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """See `fit_dose_response`. None leaves the choice to the data."""

    link: str | None = None
    estimator: str | None = None
    natural_response: bool | float | None = None
    plateau: bool | float | None = None
    heterogeneity: bool | None = None
    model: str | None = None
    parameters: int | None = None
    robust: bool | None = None
    absolute: float | None = None
    dose_scale: str = "log"
    already_log: str | None = None
    fixed: Mapping[str, float] = dataclasses.field(default_factory=dict)
    bounds: Mapping[str, Sequence[float | None]] = dataclasses.field(default_factory=dict)
    shared: Sequence[str] = ()
    ed: Sequence[float] = (50.0,)
    interval: str | None = None
    information: str = "expected"
    level: float = 0.95
    flat: float = 0.05
    cores: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        def tidy(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        tidy("already_log", "log10" if self.already_log is True else self.already_log or None)
        for name, allowed in CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in allowed:
                raise InputError(f'there is no {name} "{value}"{suggest(value, allowed)}')
        for name in ("fixed", "bounds"):
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"{name} must be a dict by parameter name, not {getattr(self, name)!r}")
            tidy(name, {canonical(str(key)): value for key, value in getattr(self, name).items()})
        tidy("shared", tuple(map(canonical, [self.shared] if isinstance(self.shared, str) else self.shared)))
        effects: list[Any] = list(self.ed) if hasattr(self.ed, "__len__") else [self.ed]
        if len(effects) > _MOST_EFFECTS or not all(is_number(it) and 0 < it < 100 for it in effects):
            raise InputError(f"ed must be up to {_MOST_EFFECTS} percentages between 0 and 100, not {self.ed!r}")
        if effects and max(effects) < 1:
            raise InputError(f"ed is in percent: write 90 for the ED90. If you mean {effects[0]}%, add 50 to the list")
        tidy("ed", tuple(sorted({50.0, *map(float, effects)})))
        self._check_numbers()

    def _check_numbers(self) -> None:
        for name in ("natural_response", "plateau"):
            value = getattr(self, name)
            if not (value is None or isinstance(value, bool) or (is_number(value) and 0 <= value <= 1)):
                raise InputError(f"{name} must be on, off, or a proportion from 0 to 1, not {value!r}")
        if not (is_number(self.level) and 0 < self.level < 1):
            raise InputError(f"level must be between 0 and 1, such as 0.95, not {self.level!r}")
        if not (is_number(self.flat) and 0 < self.flat <= 1):
            raise InputError(f"flat must be a significance level above 0 and up to 1, not {self.flat!r}")
        if self.parameters not in (None, 3, 4, 5):
            raise InputError(f"parameters must be 3, 4 or 5, not {self.parameters!r}")
        for name, value in {**self.fixed, "absolute": self.absolute or 0}.items():
            if not (is_number(value) and math.isfinite(value)):
                raise InputError(f"{name} must be a number, not {value!r}")
        for name, pair in self.bounds.items():
            if not (hasattr(pair, "__len__") and len(pair) == 2 and all(it is None or is_number(it) for it in pair)):
                raise InputError(f"the bounds of {name} must be (lower, upper), with None for an open end")
            if not (limits := self.range_of(name, with_fixed=False))[0] < limits[1]:
                raise InputError(f"the lower bound of {name}, {pair[0]}, must be below the upper, {pair[1]}")

    def replace(self, **changes: Any) -> "Settings":
        return dataclasses.replace(self, **changes)

    @property
    def log_dose(self) -> bool:
        return self.dose_scale == "log"

    @property
    def asks_for_quantal(self) -> bool:
        return any(getattr(self, name) is not None for name in _QUANTAL_ONLY)

    @property
    def asks_for_continuous(self) -> bool:
        return any(getattr(self, name) is not None for name in _CONTINUOUS_ONLY)

    def range_of(self, name: str, with_fixed: bool = True) -> tuple[float, float]:
        """The stated bounds, which are equal if it is fixed."""
        if with_fixed and name in self.fixed:
            return float(self.fixed[name]), float(self.fixed[name])
        lower, upper = self.bounds.get(name, (None, None))
        return -math.inf if lower is None else float(lower), math.inf if upper is None else float(upper)

    def constrains(self, name: str) -> bool:
        return name in self.fixed or name in self.bounds or name in self.shared

    def for_quantal(self) -> "Settings":
        """With the defaults filled in."""
        self._refuse(_CONTINUOUS_ONLY, "a continuous response, but this one is quantal")
        self._check_names(("ED50", "slope", "natural_response", "plateau"))
        estimator = self.estimator or "ml"
        if estimator == "firth" and (self.shared or self.constrains("ED50")):
            raise InputError("Firth's penalty is for each curve alone, with a free ED50; use the ml estimator")
        if self.information != "expected" and estimator != "ml":
            raise InputError(f"{self.information} information goes with the ml estimator, not with {estimator}")
        if self.information == "sandwich":
            raise InputError("sandwich errors are for a continuous response; counts have the heterogeneity factor")
        fixed = dict(self.fixed)
        for name in ("natural_response", "plateau"):
            if is_number(value := getattr(self, name)):
                fixed[name] = value
            if not all(0 <= it <= 1 or math.isinf(it) for it in self.range_of(name)):
                raise InputError(f"{name} is a proportion, from 0 to 1")
            if value is False and self.constrains(name):
                raise InputError(f"{name} is off, so it cannot be fixed, bounded or shared")
            if estimator not in ("ml", "pearson") and name not in fixed and (value or self.constrains(name)):
                raise InputError(
                    f"the {estimator} estimator cannot estimate {name}; fix it, or leave it to the controls"
                )
        if fixed.get("natural_response", 0) >= fixed.get("plateau", 1):
            raise InputError("natural_response must be below plateau")
        chosen = {"link": self.link or "logit", "interval": self.interval or "fieller", "estimator": estimator}
        return self.replace(**chosen, heterogeneity=self.heterogeneity is not False, fixed=fixed)

    def for_continuous(self) -> "Settings":
        self._refuse(_QUANTAL_ONLY, "a quantal response, but a continuous model was chosen")
        model = self.model or "log-logistic"
        hormesis, fixed = model == "brain-cousens", dict(self.fixed)
        parameters = self.parameters or 4 + hormesis
        if parameters not in ((4, 5) if hormesis else (3, 4, 5) if model == "log-logistic" else (3, 4)):
            raise InputError(f"there is no {model} model with {parameters} parameters")
        if parameters == 3 + hormesis:
            if "bottom" in self.bounds or "bottom" in self.shared:
                raise InputError(f"with {parameters} parameters bottom is fixed, so it cannot be bounded or shared")
            fixed.setdefault("bottom", 0.0)
        if hormesis and not self.log_dose:
            raise InputError("the brain-cousens model is for a log dose scale")
        if self.interval == "fieller" or (hormesis and self.interval == "profile"):
            raise InputError(f"the {model} model has no {self.interval} intervals; use delta")
        if self.robust and self.information == "sandwich":
            raise InputError("choose robust or sandwich errors, not both")
        extra = ["midpoint", "hormesis"] if hormesis else ["ED50", *["asymmetry"] * (parameters == 5)]
        self._check_names(("bottom", "top", "hill", *extra))
        return self.replace(model=model, parameters=parameters, fixed=fixed, interval=self.interval or "delta")

    def _refuse(self, names: Sequence[str], purpose: str) -> None:
        if given := [name for name in names if getattr(self, name) is not None]:
            raise InputError(f"{listed(given)}: this is for {purpose}")

    def _check_names(self, known: Sequence[str]) -> None:
        if self.already_log and not self.log_dose:
            raise InputError("doses that are already logarithms cannot be on a linear scale too; drop one option")
        for name in (*self.fixed, *self.bounds, *self.shared):
            if name not in known:
                raise InputError(f'this model has no parameter "{name}"{suggest(name, known)}')
            if name in self.fixed and name in self.shared:
                raise InputError(f"{name} cannot be both fixed and shared")
            positive = name == "asymmetry" or (name in ("ED50", "midpoint") and self.log_dose)
            if positive and self.range_of(name)[1] <= 0:
                raise InputError(
                    f"{name} must be above 0" + "; give it as a dose, not as a logarithm" * (name == "ED50")
                )
            if name in ("hill", "slope") and self.fixed.get(name) == 0:
                raise InputError(f"{name} cannot be fixed at 0")
