"""What is read from or done to a jaxpr. All reliance on JAX's internals lives here."""

from .crossings import Across
from .elementary import vectorisable
from .flow import Field, Stepper, flow, move_end
from .graph import Graph, hoisted, trace
from .jacobian import jacobian
from .kernel import any_lane, computed_once, is_elementwise, on_cpu, one_kernel
from .lapack import cholesky, safe_vmap, solve_factored, solve_lower
from .structure import dependence, has_offset, is_affine
from .switches import switch_times
from .tangents import Tangent, combine, frozen_partials, partials

__all__ = [
    "Across",
    "Field",
    "Graph",
    "Stepper",
    "Tangent",
    "any_lane",
    "cholesky",
    "combine",
    "computed_once",
    "dependence",
    "flow",
    "frozen_partials",
    "has_offset",
    "hoisted",
    "is_affine",
    "is_elementwise",
    "jacobian",
    "move_end",
    "on_cpu",
    "one_kernel",
    "partials",
    "safe_vmap",
    "solve_factored",
    "solve_lower",
    "switch_times",
    "trace",
    "vectorisable",
]
