"""The optax transformation: its state, and when a check runs."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._errors import UsageError
from jaxcheck._inputs.options import ONE_DERIVATIVE, OptionKeywords, Options, parse_options
from jaxcheck._jaxpr import hardware
from jaxcheck._jaxpr.fingerprint import fingerprint
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.x64_call import X64Call
from jaxcheck._watch import directions, idle, inputs, warning
from jaxcheck._watch.judge import Outcome, judge
from jaxcheck._watch.loss import Loss, Trace, sharded_like
from jaxcheck._watch.sums import Arrays

if TYPE_CHECKING:
    import optax  # type: ignore[import-untyped]

_UNUSED_OPTIONS = (
    *ONE_DERIVATIVE,
    *("surrogates", "constraints"),
    *("cotangent", "method", "step", "device", "max_memory", "progress", "native_rtol"),
)
MOST_STEPS = np.iinfo(np.int32).max
# Compiled checks kept for unjitted use: enough for a few models, each with a ragged last batch.
MOST_COMPILED = 16
_compiled: dict[Hashable, Callable[..., Arrays]] = {}


class WatchState(NamedTuple):
    """The state of `watch`. No field is called `count`, so `tree_get` still finds Adam's.

    Attributes:
        watched_steps: The number of updates so far.
        inconclusive_checks: Checks in which no leaf failed, and some leaf could not be judged.
        errors: For each leaf by name, its relative error at the latest check.
    """

    watched_steps: jax.Array
    passed_checks: jax.Array
    failed_checks: jax.Array
    inconclusive_checks: jax.Array
    errors: dict[str, jax.Array]


def watch(
    every: int = 100, *, warn: bool = True, **options: Unpack[OptionKeywords]
) -> optax.GradientTransformationExtraArgs:
    """Check the gradient that an optimiser receives against differences of the loss.

    Put it first in an `optax.chain`, and give `update` the parameters and `value_fn=`. Other extra
    arguments go to `value_fn` if it takes them. The updates pass through unchanged. A failure
    raises a `RuntimeWarning` that names the step and the leaves.

    Args:
        every: Check on steps 0, `every`, `2 * every` and so on.
        warn: If false, results are only counted. The step then has no host callback, so it can
            enter the persistent compilation cache and be exported.
        **options: `wrt`, `kwargs`, `has_aux`, `stop_gradient`, `rtol`, `atol`, `seed` and
            `widen="float32"`, as in `Options`. The tolerances apply to the norm of each leaf.

    Returns:
        A transformation whose state has the counts `failed_checks`, `passed_checks` and
        `inconclusive_checks`, and the latest `errors` by leaf name.

    Example:
        >>> import jax, jax.numpy as jnp, jaxcheck, optax
        >>> def loss(w, x):
        ...     return jnp.mean(jnp.tanh(x @ w) ** 2)
        >>> w, x = jnp.array([0.5, -1.0]), jnp.eye(2)
        >>> optimiser = optax.chain(jaxcheck.watch(every=100), optax.adam(1e-3))
        >>> gradient, state = jax.grad(loss)(w, x), optimiser.init(w)
        >>> updates, state = optimiser.update(gradient, state, w, value_fn=loss, x=x)
        >>> int(optax.tree_utils.tree_get(state, "passed_checks"))
        1
    """
    import optax

    is_integer = isinstance(every, numbers.Integral) and not isinstance(every, bool)
    if not is_integer or not 1 <= every <= MOST_STEPS:
        advice = " Under inject_hyperparams, list it in static_args."
        raise UsageError(
            f"every must be an integer from 1 to {MOST_STEPS:,}, not {every!r}."
            + (advice if isinstance(every, jax.Array) else "")
        )
    if not isinstance(warn, bool):
        raise UsageError(f"warn must be True or False, not {warn!r}.")
    parsed, period = parse_options(options, "watch", without=_UNUSED_OPTIONS), int(every)
    if not parsed.widen:
        raise UsageError("watch does not take widen=False. Leave it out, or pass 'float32'.")

    def init(params: Any) -> WatchState:
        # Each is an array of its own, so that the state can be donated.
        steps, passed, failed, unsure = (jnp.zeros((), np.int32) for _ in range(4))
        names = inputs.watched_names(params, parsed.wrt)
        errors = {name: jnp.zeros((), np.float32) for name in names}
        # `optax.tree_map_params` matches a real state with that of a placeholder with no leaves.
        # There a single leaf stands for the errors, whatever their names.
        placeholder: Any = np.float32(0)
        return WatchState(steps, passed, failed, unsure, errors if names else placeholder)

    def update(
        updates: Any, state: WatchState, params: Any = None, *, value_fn: Any = None, **extra: Any
    ) -> tuple[Any, WatchState]:
        inputs.require(params, value_fn)
        steps = state.watched_steps
        if isinstance(steps, jax.core.Tracer) or int(steps) % period == 0:
            names = state.errors if isinstance(state.errors, Mapping) else ()
            step = inputs.read_step(names, updates, params, value_fn, extra, parsed)
            due = jnp.asarray(steps % period == 0)
            state = _checked(state, step, due, parsed, warn and warning.is_possible())
            updates = idle.after(state.errors[step.names[0]], updates)
        # It wraps round where it would overflow, so that the checks go on.
        following = jnp.where(steps < MOST_STEPS, steps + 1, 0).astype(np.int32)
        return updates, state._replace(watched_steps=following)

    return optax.GradientTransformationExtraArgs(init, update)


def _checked(
    state: WatchState, step: inputs.Step, due: jax.Array, options: Options, warns: bool
) -> WatchState:
    counts = [state.passed_checks, state.failed_checks, state.inconclusive_checks]
    kept = [jnp.asarray(count, np.int32) for count in counts]
    kept += [jnp.asarray(state.errors[name], np.float32) for name in step.names]
    operands = [jnp.asarray(state.watched_steps, np.int32)]
    operands += [*step.leaves, *step.updates, *step.trace.constants]

    def build() -> X64Call:
        check = functools.partial(_check, step.names, step.axes, step.trace.bare(), options, warns)
        return X64Call.trace(
            check, _unchecked, (due, kept, operands), in_float32=options.widen == "float32"
        )

    run: Callable[..., Arrays]
    if any(isinstance(x, jax.core.Tracer) for x in (due, *kept, *operands)):
        run = build()
    else:
        # Keyed by what the loss computes, since an unjitted loop makes a new closure every step.
        key = (
            *map(fingerprint, step.trace.jaxprs),
            *map(jax.typeof, operands),
            (step.names, options.stop_gradient, options.rtol, options.atol, options.seed),
            (warns, options.widen, hardware.default_matmul_dtype()),
        )
        run = _compiled[key] = _compiled.pop(key) if key in _compiled else jax.jit(build())
        for stale in list(_compiled)[:-MOST_COMPILED]:
            _compiled.pop(stale, None)
    passed, failed, unsure, *errors = run(due, kept, operands)
    latest = state.errors | dict(zip(step.names, errors, strict=True))
    return WatchState(state.watched_steps, passed, failed, unsure, latest)


def _unchecked(due: Value, kept: Arrays) -> Arrays:
    """The counts and errors where no check can run, so that each is inconclusive."""
    warning.lacks_float64()
    passed, failed, unsure, *errors = kept
    return [passed, failed, unsure + due, *(jnp.where(due, 1, error) for error in errors)]


def _check(
    names: tuple[str, ...],
    axes: Mapping[Any, int],
    trace: Trace,
    options: Options,
    warns: bool,
    kept: Arrays,
    operands: Arrays,
) -> Arrays:
    """New counts and errors. This runs in the x64 call."""
    count, freeze = len(names), options.stop_gradient == "freeze"
    number, *arrays = operands
    leaves, updates, constants = arrays[:count], arrays[count : 2 * count], arrays[2 * count :]
    loss = Loss(trace, constants, leaves, freeze=freeze)
    seed = np.random.SeedSequence(options.seed).generate_state(1)[0]
    judgement = judge(loss, sharded_like(updates, leaves), directions.fold(seed, number), options)

    gravest = judgement.outcomes.max()
    passes, fails = gravest == int(Outcome.PASS), gravest >= int(Outcome.WRONG)
    counts = [kept[0] + passes, kept[1] + fails, kept[2] + (~passes & ~fails)]
    if warns:
        # Doubt is normal as training converges, but at the start it means that nothing is watched.
        is_news = fails | ((gravest > int(Outcome.DUST)) & (number == 0))
        shapes, may_be_stopped = tuple(x.shape for x in leaves), bool(loss.stops) and not freeze
        model = warning.Model(names, shapes, axes, may_be_stopped)
        warn = functools.partial(warning.warn, model)
        # A callback with effects would take every step off jit's fast dispatch. This one is pure,
        # and is kept alive by adding its result, zero, to a count.
        zero = jax.ShapeDtypeStruct((), np.int32)
        counts[1] += lax.cond(
            is_news, lambda: jax.pure_callback(warn, zero, number, judgement), lambda: np.int32(0)
        )
    return [*counts, *judgement.errors.astype(np.float32)]
