"""Starting values from the data, for the parameters of a library model that were given none.

They need only be of the right size. Each subject's come from its own data, as a non-compartmental analysis would.
"""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import is_traced
from ..data.dataset import Data
from ..errors import ModelError, listed
from ..model.parameter import Parts
from ..objective.observation import Measured

_RESPONSES = ("R", "effect", "circ", "tumour")


def _at(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, positions[:, None], axis=1)[:, 0]


def _kinetics(data: Data, time: np.ndarray, cp: np.ndarray, span: np.ndarray) -> dict[str, Any]:
    cp = np.where(cp > 0, cp, np.nan)
    dose = np.nan if data.doses is None else np.asarray(data.doses.amount).max(axis=1)
    peak, peak_time = np.nanmax(cp, axis=1), _at(time, np.nan_to_num(cp).argmax(axis=1))
    # The slope of log cp from the peak on.
    t = np.where(~np.isnan(cp) & (time >= peak_time[:, None]), time, np.nan)
    t = t - np.nanmean(t, axis=1, keepdims=True)
    k = -np.nansum(t * np.log(cp), axis=1) / np.nansum(t * t, axis=1)
    k = np.where(k > 0.1 / span, k, 1 / span)
    volume, ka = (
        dose / peak / np.exp(np.minimum(k * peak_time, 1)),
        np.maximum(3 / np.maximum(peak_time, span / 100), 3 * k),
    )
    typical, clearance = np.nanmedian(cp, axis=1), k * volume
    return {
        **{"V": volume, "CL": clearance, "ka": ka, "ktr": 2 * ka, "D": 3 / ka, "tlag": 0.3 / ka, "F": 0.7},
        **{
            "Q": clearance,
            "Vp": volume,
            "Q2": clearance / 5,
            "Vp2": 2 * volume,
            "Km": typical,
            "Vmax": 2 * clearance * typical,
        },
        **{"kon": k / typical, "koff": k, "kint": k, "kdeg": k, "Kss": typical / 10, "target0": typical / 10},
        **{"Bmax": typical * volume / 10, "ke0": 3 * k, "IC50": typical / 2, "EC50": typical / 2},
        **{"slope": 0.5 / peak, "k2": 3 / span / typical},
    }


def _dynamics(response: np.ndarray, span: np.ndarray, is_direct: bool) -> dict[str, Any]:
    first = _at(response, np.isnan(response).argmin(axis=1))
    change = _at(response, np.nan_to_num(abs(response - first[:, None])).argmax(axis=1)) - first
    ratio = np.nanmax(response, axis=1) / np.nanmin(response, axis=1)
    return {
        **dict.fromkeys(("R0", "R_init", "E0", "circ0", "w0"), first),
        **{
            "Emax": 1.5 * change if is_direct else np.clip(ratio - 1, 0.2, 100) * 1.5,
            "Imax": np.clip(1.2 * (1 - 1 / ratio), 0.2, 0.9),
        },
        **{"kout": 10 / span, "kp": 3 / span, "hill": 1.0, "MTT": span / 5, "gamma": 0.17, "k1": 10 / span},
        **{"lambda0": 1.5 * np.maximum(np.log(ratio), 1) / span, "lambda1": 2 * np.nanmax(response, axis=1) / span},
    }


def _rules(data: Data, measured: Mapping[str, Measured]) -> dict[str, Any]:
    time = np.asarray(data.time) - np.asarray(data.start)[:, None]
    time, nothing = np.where(data.kind > 0, time, 0.0), np.full(time.shape, np.nan)
    span = np.where(time.max(axis=1) > 0, time.max(axis=1), 1.0)
    if "cp" in measured:
        cp = measured["cp"].value
    else:  # a column that drives the response, if there is just one that could
        varying = [
            np.asarray(data.columns[it.name.lower()])
            for it in data.layout.columns
            if it.varies and not it.labels and it.name.lower() not in map(str.lower, measured)
        ]
        cp = varying[0] if len(varying) == 1 else nothing
    name = next((name for name in _RESPONSES if name in measured), None)
    return _kinetics(data, time, np.asarray(cp), span) | _dynamics(
        np.asarray(measured[name].value) if name else nothing, span, name == "effect"
    )


def guess_values(parts: Parts, data: Data, measured: Mapping[str, Measured], pooled: bool) -> Parts:
    """`parts`, with values for the parameters that have none."""
    wanted = [i for i, setting in enumerate(parts.settings) if setting.value is None]
    if not wanted:
        return parts
    if is_traced(data):
        raise ModelError(
            f"under jit, vmap or grad, these parameters need values: {listed(parts.names[i] for i in wanted)}"
        )
    values, settings = list(parts.values), list(parts.settings)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # a subject may have no data
        rules = _rules(data, measured)
        for i in wanted:
            guess, setting = np.broadcast_to(rules.get(parts.names[i], np.nan), len(data)), settings[i]
            signed = parts.names[i] == "E0" or (parts.names[i] == "Emax" and "effect" in measured)
            guess = np.where(np.isfinite(guess) & (signed | (guess > 0)), guess, np.nan)
            if np.isnan(typical := np.nanmedian(guess)):
                raise ModelError(f"parameter {parts.names[i]} needs a starting value: these data suggest none")
            own = not (pooled or setting.shared or setting.omega is not None)
            lower = -np.inf if signed and setting.lower is None else setting.lower
            guess = np.where(np.isnan(guess), typical, guess) if own else typical
            values[i] = np.asarray(np.clip(guess, lower, setting.upper))
            settings[i] = dataclasses.replace(
                setting, value=values[i] if own else float(values[i]), per_subject=own, lower=lower
            )
    return parts._replace(values=values, settings=settings)
