"""Subjects under a fitted population: those of the study, or new ones."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..data.dataset import Data, decode_ids
from ..errors import InputError, suggest
from ..individual.result import quantile
from ..individual.simulate import Simulation, simulate
from ..model.base import Model
from ..objective.space import LINEAR
from ..report.tables import describe_statuses, in_file_order, messages
from ..status import Status, failed
from .algebra import precision_of, solved, turned
from .assembly import assemble
from .conditional import Conditional, Predicted, Visit
from .marginal import find_modes
from .problem import Population
from .restating import model_at, started_at


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Individuals:
    """Each subject's MAP (empirical Bayes) estimates. `result["CL"]` and `result.se["CL"]` have a value for each.

    The errors are those of a subject's own parameters, with the population's taken as known.
    """

    conditional: Conditional
    theta: np.ndarray
    modes: Visit
    status: np.ndarray

    @property
    def population(self) -> Population:
        return self.conditional.population

    @property
    def ids(self) -> np.ndarray:
        return decode_ids(self.population.data.id_bytes)

    @functools.cached_property
    def point(self) -> np.ndarray:
        return np.where(failed(self.status)[:, None], np.nan, self.modes.point)

    @functools.cached_property
    def point_covariance(self) -> np.ndarray:
        factor = self.population.each_subject(self.theta)[1]
        matrix = factor @ solved(precision_of(factor, self.modes.found.fisher)) @ turned(factor)
        return np.where(failed(self.status)[:, None, None], np.nan, matrix)

    @functools.cached_property
    def predicted(self) -> Predicted:
        return self.conditional.predict(np.arange(len(self.point)), self.point)

    def _columns(self, level: float = 0.95) -> tuple[list[str], dict[str, np.ndarray]]:
        """The parameters that vary between subjects, then the model's constants."""
        population, reach = self.population, special.ndtri(quantile(level))
        names, entries = population.varying(by_occasion=False)
        sd, space = np.sqrt(np.diagonal(self.point_covariance, axis1=1, axis2=2)), population.coordinates
        (value, slope), (constant, rows) = (
            space.natural(self.point),
            self.conditional.constants(np.arange(len(sd)), self.point),
        )
        low, high = (space.natural(self.point + side * reach * sd)[0] for side in (-1, 1))
        error = np.sqrt(((rows @ self.point_covariance) * rows).sum(axis=2))
        error[error == 0] = np.nan  # no effect reaches it, so its error is the population's
        # A constant that is above 0 for everyone is most likely a product of log-normal terms.
        positive = np.all(~(constant <= 0), axis=0) & ~np.any(
            rows[..., entries[space.scale[entries] == LINEAR]] != 0, axis=(0, 2)
        )
        with np.errstate(all="ignore"):
            limits = [
                np.where(positive, constant * np.exp(step / constant), constant + step)
                for step in (-reach * error, reach * error)
            ]
        pairs = {
            "estimate": (value, constant),
            "se": (sd * slope, error),
            "lower": (low, limits[0]),
            "upper": (high, limits[1]),
        }
        constants = [
            f"{name} (output)" if name in names else name for name in population.likelihoods[0].program.constants
        ]
        return [*names, *constants], {key: np.hstack([own[:, entries], rest]) for key, (own, rest) in pairs.items()}

    @property
    def estimates(self) -> dict[str, np.ndarray]:
        names, columns = self._columns()
        return dict(zip(names, columns["estimate"].T))

    @property
    def se(self) -> dict[str, np.ndarray]:
        names, columns = self._columns()
        return dict(zip(names, columns["se"].T))

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in (estimates := self.estimates):
            raise KeyError(f'"{name}" does not vary between subjects{suggest(name, estimates)}')
        return estimates[name]

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each subject's each estimate, with its error and limits."""
        names, columns = self._columns(level)
        columns = {"parameter": np.array(names, object), **columns, "status": messages(self.status)[:, None]}
        return in_file_order(self.ids, 0, np.ones((len(self.status), len(names)), bool), columns)

    def etas(self) -> pd.DataFrame:
        """A row for each subject: `eta(CL)` on the scale of `omega(CL)`, and `kappa(CL, 1)` for its first occasion."""
        population, columns = self.population, {"id": self.ids}
        effects = self.point - population.each_subject(self.theta)[0]
        for block in population.blocks:
            for k, entries in enumerate(block.entries):
                for name, entry, unit in zip(block.names, entries, block.units):
                    label = f"kappa({name}, {k + 1})" if block.by_occasion else f"eta({name})"
                    columns[label] = np.where(k < population.occasions, effects[:, entry] * unit, np.nan)
        return pd.DataFrame(columns)

    @property
    def model(self) -> Model:
        """The model with these subjects' own values, and without the effects of past occasions."""
        return model_at(self.population, self.point, self.population.model)

    def simulate(self, data: Data, **options: Any) -> Simulation:
        """These subjects on another regimen; `options` are those of `pk.simulate`.

        `data` has a subject for each of them. For one patient it can have any number, such as a group for each dose.
        """
        if not isinstance(data, Data) or len(self.point) not in (1, len(data)):
            raise InputError(f"data must be a study of {len(self.point)} subjects, in the order of these")
        points = np.broadcast_to(self.point, (len(data), self.point.shape[1]))
        options = {"solver": self.population.settings.solver, "cores": self.population.settings.cores} | options
        return simulate(model_at(self.population, points, self.population.model), data, **options)

    def predictions(self) -> pd.DataFrame:
        """A row for each observation, in file order, with PRED, IPRED, IWRES and CWRES."""
        from .residuals import table_of

        return table_of(self, {})

    @property
    def warnings(self) -> list[str]:
        return [*self.population.data.layout.notices, *describe_statuses(self.status, self.ids)]

    def __repr__(self) -> str:
        table = self.to_frame().to_string(index=False, float_format="{:.4g}".format, max_rows=60)
        return "\n".join([table, *(f"! {warning}" for warning in self.warnings)])


def status_of(modes: Visit) -> np.ndarray:
    return np.where(failed(modes.found.status), modes.found.status, Status.OK).astype(np.int32)


@np.errstate(all="ignore")
def modes_at(conditional: Conditional, theta: np.ndarray) -> Visit:
    centre, factor = conditional.population.each_subject(theta)
    return find_modes(conditional, np.arange(len(centre)), centre, factor, None, thorough=True)


def placed(population: Population, theta: np.ndarray, data: Data, **changes: Any) -> Individuals:
    """Other subjects under the same θ, with `changes` to the settings."""
    if population.settings.method == "fo":  # whose modes are FOCE's, which also takes censored values
        changes = {"method": "foce"} | changes
    settings = dataclasses.replace(population.settings, occasion=population.occasion_column(data), **changes)
    model = started_at(population, None, population.model)
    modes = modes_at(conditional := Conditional(assemble(model, data, population.observe, settings)), theta)
    return Individuals(conditional, theta, modes, status_of(modes))
