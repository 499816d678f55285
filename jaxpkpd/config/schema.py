"""The keys that a config may have, and their types."""

from typing import Any, NamedTuple

from ..errors import InputError, suggest


class Each(NamedTuple):
    """A table with keys of the user's choosing."""

    value: Any


class Either(NamedTuple):
    options: tuple[Any, ...]


def either(*options: Any) -> Either:
    return Either(options)


NUMBER_OR_COLUMN = either(float, str)
PARAMETER = either(
    float,
    {
        "value": float,
        "lower": float,
        "upper": float,
        "fixed": bool,
        "shared": bool,
        "omega": float,
        "prior": Each([float]),
    },
)
SCHEMA = {
    "data": str,
    "model": {"equations": str, "name": either(str, [str]), "drive": str, "transits": int},
    "parameters": Each(PARAMETER),
    "observations": Each(
        {
            **dict.fromkeys(("additive", "proportional", "lognormal", "power", "correlation_time", "df"), PARAMETER),
            "binomial": either(int, str),
            "poisson": bool,
        }
    ),
    "priors": [{"centre": Each(float), "covariance": [[float]], "log": bool}],
    "records": {
        "columns": Each(either(str, [str])),
        "ignore": [str],
        "where": str,
        "restart": either(str, [str]),
        "lloq": either(float, str, Each(float)),
        "start": float,
        "decimal": str,
        "date_order": str,
        "sheet": str,
    },
    "doses": [
        {
            **dict.fromkeys(("amount", "time", "duration", "rate", "interval"), NUMBER_OR_COLUMN),
            "repeats": either(int, str),
            "compartment": either(int, str),
            "steady_state": bool,
            "where": str,
        }
    ],
    "study": {
        "times": either([float], {"from": float, "to": float, "step": float}),
        "subjects": int,
        "groups": Each([either(float, str)]),
        "covariates": Each(either(float, [float])),
    },
    "solver": {"way": str, "rtol": float, "atol": float, "max_steps": int},
    "simulate": {"outputs": [str], "exposure": [str], "variability": bool, "noise": bool, "seed": int},
    "fit": {
        "method": str,
        "starts": int,
        "optimiser": str,
        "max_iterations": int,
        "tolerance": float,
        "information": str,
        "checks": bool,
        "profile": bool,
        "bootstrap": int,
        "seed": int,
    },
}
_WORDS = {
    float: "a number",
    int: "a whole number",
    str: "text in quotes",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


def _kind(schema: Any) -> type:
    return dict if isinstance(schema, Each | dict) else list if isinstance(schema, list) else schema


def check(value: Any, schema: Any = SCHEMA, place: str = "") -> None:
    """Raise an `InputError` for the first unknown key or wrong type."""
    options = schema.options if isinstance(schema, Either) else (schema,)
    matching = [it for it in options if type(value) is _kind(it) or (type(value) is int and it is float)]
    if not matching:
        raise InputError(f"{place} must be {' or '.join(_WORDS[_kind(it)] for it in options)}, not {str(value)[:60]!r}")
    schema = matching[0]
    if isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"{place} is too large")
    if isinstance(value, list):
        for i, item in enumerate(value, 1):
            check(item, schema[0], f"{place}, item {i}")
    elif isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(schema, Each) and key not in schema:
                raise InputError(f'there is no key "{key}"{f" in {place}" if place else ""}{suggest(key, schema)}')
            check(item, schema.value if isinstance(schema, Each) else schema[key], f"{place}.{key}" if place else key)
