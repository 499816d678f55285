"""Checking the keys and types of a config against a schema."""

from typing import Any, NamedTuple

from ..errors import InputError, suggest


class Each(NamedTuple):
    """A table with keys of the user's choosing."""

    value: Any


class Either(NamedTuple):
    options: tuple[Any, ...]


def either(*options: Any) -> Either:
    return Either(options)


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


def check(value: Any, schema: Any, place: str = "") -> None:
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
