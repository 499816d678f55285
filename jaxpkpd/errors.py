"""What bad input raises. Numerical failures are not errors: see `status`."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A model, data set or setting cannot be used. The message names the place and the cause."""


class ModelError(InputError):
    """The equations, parameters or observation models are wrong."""


class DataError(InputError):
    """A table is malformed or ambiguous, or does not go with the model."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or a list of them."""
    by_lower = {option.lower(): option for option in known}
    if close := difflib.get_close_matches(str(name).lower(), by_lower, n=1):
        return f'; did you mean "{by_lower[close[0]]}"?'
    return f"; the choices are {listed(by_lower.values(), 20)}" if by_lower else ""


def listed(names: Iterable[object], most: int = 8) -> str:
    """Names joined by commas, cut short when there are many."""
    every = [str(name) for name in names]
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")
