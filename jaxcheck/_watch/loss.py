"""The loss of one training step: traced where `update` is called, and replayed in the check.

In the check a point or a gradient is a list with one real array for each watched leaf. A complex
leaf has its real and imaginary parts along a new first axis. Arrays are widened only where they
are used, since a float64 copy of each would claim its memory in every step.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._errors import UsageError
from jaxcheck._jaxpr import hardware, meshes, structure
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.disturb import Controls, Disturb
from jaxcheck._jaxpr.hold import Hold, is_branch
from jaxcheck._jaxpr.precision import FLOAT64, algorithm_dtype, epsilon, matmul_dtype
from jaxcheck._jaxpr.stop_gradient import stop_places
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import widened
from jaxcheck._jaxpr.x64_call import Quiet, Wide
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._watch.sums import Arrays, squares, sums

# These stop a value and restore its derivative by a rule, so freezing it would break the loss.
_RESTORING_PACKAGES = ("lineax", "optimistix")
# Every step that float32 can feel crosses kinks. So the branches are held as they are this share
# of the way along the step, which is the piece that the short steps of float64 would stay on.
BESIDE = 1e-5


class _Moving(Wide, Disturb):
    """The half of a held run that moves."""


@dataclasses.dataclass(frozen=True)
class Trace:
    """The jaxprs of the loss, and if reverse mode works, of its value and its scaled gradient."""

    function: Jaxpr
    derivative: Jaxpr | None

    @classmethod
    def of(cls, function: Callable[[Arrays], Value], leaves: Arrays) -> "Trace":
        traced = jax.make_jaxpr(function)(leaves)
        if any(structure.is_ref(jax.typeof(value)) for value in structure.constants(traced)):
            raise UsageError(
                "value_fn uses a mutable Ref, which a check could change. Give it plain arrays."
            )

        def scaled_gradient(leaves: Arrays, scale: Value) -> tuple[Value, Sequence[Arrays]]:
            value, pull_back = jax.vjp(function, leaves)
            return value, pull_back(jnp.ones_like(value) * scale.astype(value.dtype))

        try:
            return cls(traced, jax.make_jaxpr(scaled_gradient)(leaves, np.float32(1)))
        except Exception:  # The user's gradient may be made by hand, or in forward mode.
            return cls(traced, None)

    @property
    def jaxprs(self) -> list[Jaxpr]:
        return [self.function] if self.derivative is None else [self.function, self.derivative]

    def bare(self) -> "Trace":
        """The same without the arrays or tracers that it closes over, so that it can be kept."""
        bare = [x.replace(consts=[None] * len(structure.constants(x))) for x in self.jaxprs]
        return Trace(bare[0], bare[1] if bare[1:] else None)

    @property
    def constants(self) -> Arrays:
        """What the jaxprs close over: the batch, keys and parameters that are not watched."""
        return [jnp.asarray(x) for jaxpr in self.jaxprs for x in structure.constants(jaxpr)]


class Loss:
    """A trace with its constants, to be evaluated in the x64 call.

    Attributes:
        magnitude: The root mean square of each leaf.
        stops: The lines that call `stop_gradient` on something that the leaves reach.
        may_cross_kinks: Whether a step may, since not every branch is held.
        native_unit: The epsilon of the coarsest arithmetic that the leaves reach.
        wide_unit: The same once widened to `widest`, which callbacks and some kernels are not.
    """

    def __init__(self, trace: Trace, constants: Arrays, leaves: Arrays, *, freeze: bool) -> None:
        self._trace = trace
        self._dtypes = [leaf.dtype for leaf in leaves]
        count = len(structure.constants(trace.function))
        self._for_function, self._for_derivative = constants[:count], constants[count:]
        self.is_differentiable = trace.derivative is not None
        self.point = list(map(split, leaves))
        finite = [jnp.where(jnp.isfinite(x), x, 0) for x in self.point]  # A mask may hold -inf.
        self.magnitude = jnp.sqrt(
            sums(lambda: squares(finite))[0] / np.array([x.size for x in finite])
        )

        dependence = Dependence(trace.function, [1] * len(leaves))
        reached = [eqn for eqn in structure.walk(trace.function) if dependence.of(eqn)]
        places = stop_places(trace.function, dependence)
        self.stops = {place for place in places if place.package not in _RESTORING_PACKAGES}
        self._frozen = self.stops if freeze else set()
        trial = Wide()
        jax.eval_shape(functools.partial(self._value, trial), self.point)
        self.native_unit = max([_coarsest(reached, dependence), *_matmul_units(reached)])
        self.widest = hardware.widest()
        self._holds = self.widest != FLOAT64 and any(map(is_branch, reached))
        is_opaque = any(map(structure.is_opaque, reached))
        self.may_cross_kinks = self.widest == FLOAT64 or is_opaque
        narrow = _coarsest(trial.narrow.values(), dependence)
        self.wide_unit = max(narrow, epsilon(self.widest))

    def value(self, point: Arrays, move: Arrays) -> Value:
        """The widened loss at `point + move`, with frozen values as they are at `point`."""
        moved = shifted(point, move)
        if self._holds:
            beside = shifted(point, [BESIDE * x for x in move])
            moving = _Moving(Controls().packed(0, 0), ())
            hold = Hold(moving, natively=False, frozen=self._frozen, near=0.0)
            return jnp.asarray(hold(self._trace.function, *map(self._inputs, (beside, moved)))[0])
        evaluate = functools.partial(self._value, Wide(self._frozen))
        if not self._frozen:
            return evaluate(moved)
        pairs = zip(map(widened, point), moved, strict=True)
        return jax.vmap(evaluate)([jnp.stack(pair) for pair in pairs])[1]

    def wide(self, point: Arrays) -> tuple[Value, Arrays]:
        """The value and autodiff's gradient, without their rounding."""
        inputs = [*map(widened, self._for_derivative), *self._joined(point), jnp.ones(())]
        value, *gradient = Wide().run(self._trace.derivative, inputs)
        return jnp.asarray(value), list(map(widened, as_slopes(gradient)))

    def native(self, point: Arrays, scale: Value) -> Arrays:
        """Autodiff's gradient in the user's dtypes, with this loss scale, which is then undone."""
        leaves = [x.astype(t) for x, t in zip(self._joined(point), self._dtypes, strict=True)]
        inputs = [*self._for_derivative, *leaves, jnp.asarray(scale, np.float32)]
        _, *gradient = Quiet().run(self._trace.derivative, inputs)
        return [(widened(x) / scale).astype(x.dtype) for x in as_slopes(gradient)]

    def _value(self, replay: Wide, point: Arrays) -> Value:
        return jnp.asarray(replay.run(self._trace.function, self._inputs(point))[0])

    def _inputs(self, point: Arrays) -> Arrays:
        return [*map(widened, self._for_function), *self._joined(point)]

    def _joined(self, point: Arrays) -> Arrays:
        return [
            lax.complex(x[0], x[1]) if dtype.kind == "c" else x
            for x, dtype in zip(map(widened, point), self._dtypes, strict=True)
        ]


def split(array: Value) -> Value:
    return jnp.stack([array.real, array.imag]) if jnp.iscomplexobj(array) else jnp.asarray(array)


def shifted(point: Arrays, move: Arrays) -> Arrays:
    return [widened(x) + widened(dx) for x, dx in zip(point, move, strict=True)]


def sharded_like(arrays: Arrays, like: Arrays) -> Arrays:
    return [meshes.resharded(x, jax.typeof(y).sharding) for x, y in zip(arrays, like, strict=True)]


def as_slopes(gradient: Sequence[Value]) -> Arrays:
    """JAX's gradient is d/dx - i d/dy, so the slopes along x and y are its conjugate."""
    return [split(jnp.conj(x) if jnp.iscomplexobj(x) else x) for x in gradient]


def _matmul_units(eqns: Iterable[Equation]) -> list[float]:
    default = hardware.default_matmul_dtype()
    dtypes = (algorithm_dtype(x) or matmul_dtype(x, default) for x in eqns)
    return [epsilon(dtype) for dtype in dtypes if dtype]


def _coarsest(eqns: Iterable[Equation], dependence: Dependence) -> float:
    avals = (aval for eqn in filter(dependence.of, eqns) for aval in dependence.reached(eqn))
    units = (epsilon(aval.dtype) for aval in avals if structure.is_inexact(aval))
    return max(units, default=DOUBLE_EPSILON)
