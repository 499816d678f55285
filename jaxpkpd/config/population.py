"""The keys of `[population]`. Every command imports this, so it imports nothing heavy."""

from .checking import Each, either

_BLOCKS = [either(str, [str], {"parameters": [str], "correlation": either(float, [float])})]
POPULATION = {
    "correlated": _BLOCKS,
    "occasion": str,
    "omega_occasion": Each(float),
    "correlated_occasion": _BLOCKS,
    "fixed": [str],
    "priors": Each(Each([float])),
    "interaction": bool,
    "chains": int,
    "vpc": {"against": str, "by": str, "bins": either(int, [float])},
    "bootstrap_by": str,
    "compare": either(str, [str]),
}
