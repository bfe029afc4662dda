"""What a widened jaxpr costs on a device, estimated without running it.

The estimates only choose between methods that are all correct.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxcheck._jaxpr import grids, hardware, structure
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.precision import FLOAT64
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation, Jaxpr

SECONDS_PER_CALLBACK = 2e-4
ASSUMED_ITERATIONS = 50
_SLOW, _SORTS, _CUBIC = map(named, (Trait.SLOW, Trait.SORTS, Trait.CUBIC))


class Backend(NamedTuple):
    """A device's seconds for one element, one multiply-add and the start of one operation.

    Attributes:
        width: How many times more lanes than a CPU it takes to keep it busy.
    """

    element: float
    multiply_add: float
    launch: float = 5e-6
    width: int = 32


HOST = Backend(element=1e-9, multiply_add=1e-10, launch=0.0, width=1)
# These are about half of the makers' peak rates of memory traffic and of arithmetic.
_FAST_FLOAT64 = {
    ("H100", "H200", "B200", "MI2", "MI3"): Backend(1e-11, 7e-14),
    ("A100", "A30", "V100"): Backend(2e-11, 2e-13),
}
_SLOW_FLOAT64, _FLOAT32 = Backend(5e-11, 7e-12), Backend(2e-11, 1e-13)


def backend() -> Backend:
    """That of the device and the dtype in which the differences are taken."""
    device = hardware.current_device()
    if device.platform == "cpu":
        return HOST
    if hardware.widest() != FLOAT64:
        return _FLOAT32
    words = device.device_kind.replace("-", " ").split()
    # An RTX A3000 is no A30, but an MI300X is one of the MI3 series.
    fast = (x for names, x in _FAST_FLOAT64.items() if any(_is_of(w, names) for w in words))
    return next(fast, _SLOW_FLOAT64)


def _is_of(word: str, names: tuple[str, ...]) -> bool:
    return (word[:3] if word.startswith("MI") else word.removeprefix("G")) in names


@dataclasses.dataclass(frozen=True)
class Cost:
    """Estimates for one widened evaluation.

    Attributes:
        seconds: Of its arithmetic, which is all that one more lane of a batch adds.
        bytes: A bound on the memory that it needs.
        launches: How many operations it starts, over all the rounds of its loops.
    """

    seconds: float
    bytes: int
    equations: int
    launches: int


def cost(jaxpr: Jaxpr, dependence: Dependence, on: Backend, leaves: int = -1) -> Cost:
    """The cost of the part that depends on a mask of leaves; a batch shares the rest."""
    seconds, size, equations, launches = 0.0, 0, 0, 0
    for eqn in structure.opened(jaxpr).eqns:
        if not dependence.of(eqn) & leaves:
            continue
        inner = [cost(body, dependence, on, leaves) for body in structure.bodies(eqn)]
        seconds += _repeats(eqn) * sum(part.seconds for part in inner)
        size += hardware.widest().itemsize * _elements(eqn.outvars)
        size += sum(part.bytes for part in inner)
        equations += 1 + sum(part.equations for part in inner)
        launches += _repeats(eqn) * sum(part.launches for part in inner) if inner else 1
        if not structure.as_call(eqn):
            seconds += _seconds(eqn, on)
    return Cost(seconds, size, equations, launches)


def _elements(atoms: Iterable[Any]) -> int:
    return sum(math.prod(getattr(atom.aval, "shape", ())) for atom in atoms)


def _repeats(eqn: Equation) -> int:
    name = eqn.primitive.name
    if name in structure.KERNELS:
        return 10 * math.prod(n for n in grids.of(eqn).sizes if isinstance(n, int))
    if name == "scan":
        return int(eqn.params["length"])
    return ASSUMED_ITERATIONS if name == "while" else 1


def _seconds(eqn: Equation, on: Backend) -> float:
    name, outputs = eqn.primitive.name, _elements(eqn.outvars)
    if name in structure.CALLBACKS and not structure.is_error_callback(eqn):
        return SECONDS_PER_CALLBACK
    terms = 0
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    elif name == "conv_general_dilated":
        kernel, spec = eqn.invars[1].aval.shape, eqn.params["dimension_numbers"].rhs_spec
        terms = 10 * math.prod(kernel) // max(1, kernel[spec[0]])
    elif name in _CUBIC:
        terms = 500 + 30 * eqn.invars[0].aval.shape[-1]
    elif name in _SLOW or name in _SORTS:
        terms = 50 if name in _SLOW else 500
    touched = max(outputs, _elements(eqn.invars) if name.startswith("reduce") else 0)
    return (touched + 1) * on.element + outputs * terms * on.multiply_add
