"""Running one closed kernel and its rule alone, in their own dtypes, at and around its calls."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._evaluate.compiling import compile_guarded
from jaxcheck._jaxpr import pallas
from jaxcheck._jaxpr.alone import Alone
from jaxcheck._jaxpr.cut import Calls, Site
from jaxcheck._jaxpr.precision import epsilon, float_info
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Floats, finite
from jaxcheck._numerics.draws import hashed, random_weights
from jaxcheck._numerics.long_steps import Steps

DIRECTIONS_AT_ONCE = 4
# The gradient's rounding is sampled this many times, with the inputs about one rounding away.
DITHERS = 4


class At(NamedTuple):
    """The calls of a kernel along a first axis, with their used outputs and their gradients.

    Attributes:
        roundings: For each gradient, samples of its rounding error along a further first axis.
    """

    inputs: list[Value]
    cotangents: list[Value]
    outputs: list[Value]
    gradients: list[Value]
    roundings: Sequence[Value] = ()

    @property
    def values(self) -> Floats:
        return np.concatenate([np.asarray(y, np.float32).ravel() for y in self.outputs])

    @property
    def weights(self) -> Floats:
        return np.concatenate([np.asarray(y, np.float32).ravel() for y in self.cotangents])


class LoneKernel:
    """Compiled for one site, and for the shapes of its calls."""

    def __init__(self, site: Site, calls: Calls) -> None:
        captured: list[Sequence[Value]] = list(zip(*calls.inputs, strict=True))
        self._site, self._alone = site, Alone.of(site.nesting, site.used, captured)
        self._at = compile_guarded(functools.partial(lax.map, self._pull_back), np.inf)
        self._steps = compile_guarded(self._along, np.inf)

    def inputs(self, calls: Calls) -> list[Value]:
        """In the kernel's own dtypes, with one copy of what the devices share."""
        rows = list(map(self._alone.arguments, zip(*calls.inputs, strict=True)))
        columns = map(jnp.stack, zip(*rows, strict=True))
        return [x.astype(y.aval.dtype) for x, y in zip(columns, self._site.eqn.invars, strict=True)]

    def at(self, inputs: list[Value], cotangents: Sequence[Any]) -> At:
        dtypes = (self._site.eqn.outvars[n].aval.dtype for n in self._site.used)
        weights = list(map(jnp.asarray, cotangents, dtypes))
        return At(inputs, weights, *self._at((inputs, weights)))

    def moved(self, at: At, moves: dict[int, Any], times: float) -> At:
        """The same calls after a multiple of these moves of some inputs."""
        inputs = list(at.inputs)
        for n, move in moves.items():
            inputs[n] = (_single(inputs[n]) + times * move).astype(inputs[n].dtype)
        return self.at(inputs, at.cotangents)

    def with_roundings(self, at: At, rng: np.random.Generator) -> At:
        """The mean of the gradients on both sides of the point has its slope, not its rounding."""
        share, samples = epsilon(self._site.dtype), []
        starts = {n: np.asarray(at.inputs[n], np.float32) for n in self._site.moving}
        for _ in range(DITHERS):
            moves = {n: share * x * random_weights(rng, x.shape) for n, x in starts.items()}
            sides = [self.moved(at, moves, sign).gradients for sign in (1, -1)]
            triples = (
                [np.asarray(x, np.float32) for x in xs]
                for xs in zip(*sides, at.gradients, strict=True)
            )
            samples.append([finite((up + down) / 2 - own) for up, down, own in triples])
        return at._replace(roundings=[jnp.asarray(np.stack(x)) for x in zip(*samples, strict=True)])

    def steps(self, at: At, number: int, reach: Value, *, is_aligned: bool, keys: Any) -> Steps:
        """Move one input up and down along the direction of each key.

        Args:
            number: Which of the moving inputs.
            reach: About how far each of its elements moves.
            is_aligned: Whether they move the way that the gradient points, or each at random.
        """
        still = [jnp.zeros(x.shape, np.float32) for x in at.gradients]
        reaches = [*still[:number], jnp.asarray(reach, np.float32), *still[number + 1 :]]
        batches = np.reshape(keys, (-1, DIRECTIONS_AT_ONCE))
        rows = np.concatenate([self._steps(at, reaches, is_aligned, x) for x in batches])
        return Steps(*np.moveaxis(rows.astype(float).reshape(len(keys), 2, -1), -1, 0))

    def _pull_back(self, call: tuple[list[Value], list[Value]]) -> tuple[list[Value], list[Value]]:
        def pull_back(inputs: list[Value], cotangents: list[Value]) -> list[Value]:
            def run(*moving: Value) -> list[Value]:
                given = dict(enumerate(inputs)) | dict(zip(self._site.moving, moving, strict=True))
                return self._alone(*given.values())

            outputs, backward = jax.vjp(run, *(inputs[n] for n in self._site.moving))
            return [*outputs, *backward(cotangents)]

        jaxpr, _ = pallas.interpreted(jax.make_jaxpr(pull_back)(*call))
        results = Replay().run(jaxpr, [*call[0], *call[1]])
        return results[: len(call[1])], results[len(call[1]) :]

    def _along(self, at: At, reaches: list[Value], is_aligned: Value, keys: Value) -> Value:
        def step(state: tuple[Value, Value]) -> Value:
            key, sign = state
            inputs, moves = list(at.inputs), []
            for n, reach, gradient in zip(self._site.moving, reaches, at.gradients, strict=True):
                start = _single(inputs[n])
                end = start + sign * reach * _speeds(key, _single(gradient) * is_aligned)
                # What counts is the move that the dtype allows, and XLA may skip a cast.
                info = float_info(inputs[n].dtype)
                inputs[n] = lax.reduce_precision(end, 8, min(info.nmant, 23)).astype(info.dtype)
                moves.append(jnp.where(reach > 0, _single(inputs[n]) - start, 0))
            outputs, gradients = lax.map(self._pull_back, (inputs, at.cotangents))
            return _sums(at, moves, outputs, gradients)

        signs = jnp.tile(jnp.array([1, -1], np.float32), len(keys))
        return lax.map(step, (jnp.repeat(keys, 2), signs))


def _speeds(key: Value, gradient: Value) -> Value:
    """Sizes between 1/2 and 3/2, with the signs of the gradient, or random ones where it is 0."""
    bits = hashed(key, jnp.arange(gradient.size, dtype=np.uint32).reshape(gradient.shape))
    signs = jnp.where(gradient == 0, _single(bits & 1) * 2 - 1, jnp.sign(gradient))
    return signs * (0.5 + _single(bits) / 2.0**32)


def _sums(at: At, moves: list[Value], outputs: list[Value], gradients: list[Value]) -> Value:
    """The fields of `Steps` for one step."""

    def claim(gradients: list[Value]) -> Value:
        pairs = zip(gradients, moves, strict=True)
        return sum(jnp.sum(_single(g) * move, where=move != 0) for g, move in pairs)

    def joined(arrays: list[Value]) -> Value:
        return jnp.concatenate([_single(x).ravel() for x in arrays])

    weights, values = joined(at.cotangents), joined(at.outputs)
    spacings = joined(list(map(_spacing, at.outputs)))
    counts = (weights != 0) & jnp.isfinite(values)
    changes = jnp.where(counts, joined(outputs) - values, 0)
    sizes, is_touched = jnp.where(counts, jnp.abs(weights) * spacings, 0), changes != 0
    # An element that moves by less than a spacing mostly stays, and now and then jumps by a whole
    # one. That shows as more jumps of one spacing than of two.
    jumps = jnp.round(jnp.abs(changes) / spacings)
    rare = jnp.sum(sizes**2, where=jumps == 1) - jnp.sum(sizes**2, where=jumps == 2)
    coarsest = jnp.max(sizes, where=~is_touched, initial=0)
    terms = jnp.abs(joined(at.gradients) * joined(moves))
    sums = Steps(
        change=jnp.sum(weights * changes),
        claimed=claim(at.gradients),
        claimed_there=claim(gradients),
        doubt=jnp.sqrt(jnp.mean(jax.vmap(claim)(list(at.roundings)) ** 2)),
        touched=_single(is_touched).sum(),
        moved=jnp.sum(changes**2),
        variance=jnp.sum(sizes**2, where=is_touched) / 12 + jnp.maximum(rare, 0),
        idle=jnp.sum(sizes, where=~is_touched),
        hidden=jnp.minimum(jnp.sqrt(jnp.sum(terms**2, where=terms < coarsest)), coarsest),
        spacing=jnp.sum(spacings**2, where=counts) / jnp.maximum(_single(counts).sum(), 1),
    )
    return jnp.stack(sums)


def _spacing(values: Value) -> Value:
    """From each of them to the next number of its dtype."""
    smallest = np.float32(float_info(values.dtype).tiny)
    _, exponents = jnp.frexp(jnp.maximum(jnp.abs(_single(values)), smallest))
    return jnp.ldexp(np.float32(epsilon(values.dtype)), exponents - 1)


def _single(array: Value) -> Value:
    return array.astype(np.float32)
