"""Moving gamma samples along their quantiles.

`random.gamma` draws by rejection, but JAX differentiates a sample as if it stayed at one quantile
of its distribution. Differences must move it in that way too. They find it from values of the CDF,
so they owe nothing to JAX's rule. Beta, Dirichlet, chi-square, F and t samples are made from these.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxcheck._jaxpr import rewrite, source, structure
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

# Newton's method has found a quantile if its last step is this small beside its first.
NEWTON_STEPS, FOUND = 7, 1e-6
# Below this logarithm of a sample, the CDF is the first term of its series.
LOG_OF_TINY = -40.0
# The error of `igamma`, which grows with the shape, leaves steps of about this size.
NOISE = 1e-9


def at_fixed_quantiles(jaxpr: Jaxpr, masks: Sequence[int]) -> tuple[Jaxpr, list[Nesting]]:
    """The changed jaxpr, and the samplers in it whose shapes depend on the masked inputs."""
    if not structure.holds(jaxpr, "random_gamma"):
        return jaxpr, []
    dependence, found = Dependence(jaxpr, masks), []

    def change(nesting: Nesting) -> Equation | None:
        eqn = nesting[-1]
        if eqn.primitive.name != "random_gamma" or not dependence.of(eqn):
            return None
        found.append(nesting)
        if rewrite.is_inserted(nesting):  # A part of a function that was changed already.
            return eqn
        return rewrite.calling(nesting, functools.partial(_stand_in, eqn), rewrite.QUANTILE)

    return rewrite.rewritten(jaxpr, change), found


def _stand_in(eqn: Equation, key: Value, shape: Value) -> list[Value]:
    @jax.custom_jvp
    def sample(key: Value, shape: Value) -> Value:
        start = source.anchored(shape)
        (drawn,) = structure.bind(eqn, [key, start])
        is_log = eqn.params["log_space"]
        move = _move_of_log(drawn if is_log else jnp.log(drawn), start, shape)
        return drawn + move if is_log else drawn * jnp.exp(move)

    # Where a fault is traced through the function, the derivative must still be the user's.
    @sample.defjvp
    def as_jax_does(primals: Sequence[Value], tangents: Sequence[Value]) -> Value:
        key, shape = primals
        return jax.jvp(lambda x: structure.bind(eqn, [key, x])[0], [shape], [tangents[1]])

    return [sample(key, shape)]


def _move_of_log(logs: Value, start: Value, shape: Value) -> Value:
    """How the logarithms of samples move, as their shape goes from `start` to `shape`."""
    is_real = jnp.isfinite(logs)  # A sample that has underflowed stays at zero.
    logs = jnp.where(is_real, logs, 0)

    # The first round takes the target, so that the CDF is compiled only once.
    def newton(state: tuple[Value, Value], is_first: Value) -> tuple[tuple[Value, Value], Value]:
        move, target = state
        odds, slope = _log_odds(jnp.where(is_first, start, shape), logs + move)
        target = jnp.where(is_first, odds, target)
        step = jnp.where(shape == start, 0, (target - odds) / slope)
        return (move + step, target), jnp.abs(step)

    (move, _), steps = lax.scan(
        newton, (0 * (logs + shape),) * 2, jnp.arange(1 + NEWTON_STEPS) == 0
    )
    is_found = steps[-1] <= FOUND * steps[1] + NOISE * (1 + jnp.abs(logs))
    return jnp.where(is_real, jnp.where(is_found & (shape > 0), move, jnp.nan), 0)


def _log_odds(shape: Value, logs: Value) -> tuple[Value, Value]:
    """The log-odds of the CDF, which is nearly straight in both tails, and its slope."""
    x, scaled = jnp.exp(logs), shape * logs - lax.lgamma(shape)
    below = jnp.where(logs < LOG_OF_TINY, scaled - jnp.log(shape), jnp.log(lax.igamma(shape, x)))
    above = jnp.log(-jnp.expm1(below))
    return below - above, jnp.exp(scaled - x - below - above)
