"""What is read from or done to a jaxpr. All reliance on JAX's internals lives here."""

from .elementary import vectorisable
from .flow import Field, Stepper, flow, move_end
from .graph import Graph, hoisted, trace
from .jacobian import jacobian
from .kernel import any_lane, computed_once, is_elementwise, one_kernel
from .structure import dependence, has_offset, is_affine
from .switches import switch_times
from .tangents import Tangent, combine, frozen_partials, partials

__all__ = [
    "Field",
    "Graph",
    "Stepper",
    "Tangent",
    "any_lane",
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
    "one_kernel",
    "partials",
    "switch_times",
    "trace",
    "vectorisable",
]
