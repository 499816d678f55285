"""What bad input raises. Numerical failures are not errors: see `status`."""

import difflib
from collections.abc import Iterable

_LONGEST = 80  # characters


class InputError(ValueError):
    """A model, data set or setting cannot be used. The message names the place and the cause."""

    def __init__(self, message: str) -> None:
        """What it quotes from the input can be of any length."""
        super().__init__(message if len(message) <= 2000 else f"{message[:500]} ... {message[-500:]}")


class ModelError(InputError):
    """The equations, parameters or observation models are wrong."""


class DataError(InputError):
    """A table is malformed or ambiguous, or does not go with the model."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or a list of them."""
    by_lower = {option[:_LONGEST].lower(): option for option in known}  # difflib's time is cubic in the length
    if close := difflib.get_close_matches(str(name)[:_LONGEST].lower(), by_lower, n=1):
        return f'; did you mean "{brief(by_lower[close[0]])}"?'
    return f"; the choices are {listed(by_lower.values(), 20)}" if by_lower else ""


def brief(text: object) -> str:
    """A user's text, cut to fit in a message."""
    return whole if len(whole := str(text)) <= _LONGEST else whole[: _LONGEST - 3] + "..."


def listed(names: Iterable[object], most: int = 8) -> str:
    """Names joined by commas, cut short when there are many."""
    every = list(names)
    return ", ".join(map(brief, every[:most])) + (f" and {len(every) - most} more" if len(every) > most else "")
