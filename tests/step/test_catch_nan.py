"""`catch_nan` is the same step, until one of its results is not finite."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from jaxcheck import GradientError, UsageError, catch_nan
from jaxcheck._jaxpr.training import guard
from tests.helpers import flat, library, line_of, randn
from tests.step.common import ADAM, PARAMS, X, arguments, loss, replicated, step_of, updated

BAD = X.at[jnp.array([2, 5])].set(0)


def unit_rows(z):
    return z / jnp.maximum(jnp.linalg.norm(z, axis=-1, keepdims=True), 1e-6)


fragile = step_of(functools.partial(loss, activation=unit_rows))
donating = jax.jit(fragile, donate_argnums=(0, 1))


def failure(step, *args, **kwargs):
    with pytest.raises(GradientError) as caught:
        step(*args, **kwargs)
    return caught.value


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "step",
    [donating, jax.jit(fragile), fragile, lambda params, state, x: donating(params, state, x)],
    ids=["donating", "jitted", "plain", "wrapped"],
)
def test_the_first_nan_is_reported_with_its_inputs(step):
    guarded, (params, state, _) = catch_nan(step), arguments()
    expected = params, state
    for _ in range(2):
        expected = fragile(*expected, X)[:2]
        params, state, _ = guarded(params, state, X)
    before = jax.tree.map(np.array, (params, state))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), before, expected)

    error = failure(guarded, params, state, x=BAD)
    jax.tree.map(np.testing.assert_array_equal, error.inputs, before)
    assert np.array_equal(error.kwargs["x"], BAD) and error.report.verdict == "nonfinite"
    (culprit,) = error.report.culprits
    assert culprit.line == line_of(unit_rows, "norm") and "no slope at zero" in culprit.explanation
    assert "Rows 2, 5 of x cause it" in flat(error.report) and "where" not in culprit.explanation
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_state_is_still_donated_and_not_held_twice():
    params = PARAMS | {"a": randn(3, 20_000), "b": randn(20_000, 3)}
    args = *arguments(params=params)[:2], X[:1]
    jaxpr = jax.make_jaxpr(jax.jit(step_of(), donate_argnums=(0, 1)))(*args)
    leaves, state = jax.tree.leaves(args), {n: n for n in sorted(guard.donated(jaxpr))}
    watched = {n: False for n in state if leaves[n].dtype.kind == "f"}
    run = jax.jit(lambda *x: guard.guarded(jaxpr, x, watched, state), donate_argnums=tuple(state))
    scratch = run.lower(*leaves).compile().memory_analysis().temp_size_in_bytes
    assert scratch < sum(leaves[n].nbytes for n in state)
    catch_nan(jax.jit(step_of(), donate_argnums=(0, 1)))(*args)
    assert args[0]["a"].is_deleted() and args[1][0].mu["b"].is_deleted()


def test_a_nan_from_the_optimiser():
    optimiser = optax.adam(1e-2, eps=0)
    step = catch_nan(jax.jit(step_of(optimiser=optimiser), donate_argnums=(0, 1)))
    error = failure(step, *arguments(optimiser)[:2], X.at[:, 1].set(0))
    (culprit,) = error.report.culprits
    assert culprit.line == line_of(updated, "optimiser.update")
    assert "in the optimiser, in scale_by_adam" in culprit.explanation
    assert "derivative" not in culprit.explanation and "Row" not in flat(error.report)
    assert np.array_equal(error.inputs[0]["a"], PARAMS["a"])


def test_a_nan_in_the_data_or_only_in_the_loss():
    report = failure(catch_nan(donating), *arguments()[:2], X.at[3, 0].set(np.nan)).report
    assert "x already held nan" in flat(report) and "Row 3 of x causes it" in flat(report)
    step = jax.jit(step_of(lambda params, x: loss(params, x) + jnp.log(x.min())))
    report = failure(catch_nan(step), *arguments()).report
    assert [leaf.name for leaf in report.leaves] == ["output/2"] and report.culprits[
        0
    ].name == "log"


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jitted", "plain"])
def test_a_nan_that_the_step_handles_raises_nothing_until_it_gives_up(wrap):
    optimiser = optax.apply_if_finite(ADAM, 1)

    def step(params, state, x):
        gradient = jax.grad(loss)(params, x, unit_rows)
        return *updated(optimiser, gradient, params, state), optax.tree.norm(gradient)

    guarded = catch_nan(wrap(step))
    params, state, norm = guarded(*arguments(optimiser)[:2], BAD)
    assert np.isnan(norm) and np.array_equal(params["a"], PARAMS["a"])
    error = failure(guarded, params, state, BAD)
    assert error.inputs[1].notfinite_count == 1 and "derivative of sqrt" in flat(error.report)


def test_static_arguments_numbers_and_state_that_starts_at_inf():
    traces = []

    @functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
    def step(state, rate, power):
        traces.append(power)
        return {"best": state["best"], "w": state["w"] * rate ** len(range(power))}

    guarded, state = catch_nan(step), {"best": jnp.array(np.inf), "w": jnp.ones(2)}
    for rate, power in [(2.0, 1), (3.0, 1), (5.0, 1), (2.0, 2)]:
        state = guarded(state, rate, power)
    assert state["w"][0] == 120 and traces == [1, 2]
    assert failure(guarded, state, 1e30, 2).inputs[1:] == (1e30, 2)


@pytest.mark.slow
def test_pmap():
    step = jax.pmap(fragile, devices=jax.devices()[:2], donate_argnums=(0, 1))
    guarded = catch_nan(step)
    params, state, _ = guarded(*replicated(arguments()[:2]), X.reshape(2, 4, 3))
    error = failure(guarded, params, state, BAD.reshape(2, 4, 3))
    assert "Rows [0, 2], [1, 1] of x" in flat(error.report) and params["a"].is_deleted()
    assert error.report.culprits[0].line == line_of(unit_rows, "norm")


def test_a_step_in_plain_python_keeps_its_side_effects():
    history = []

    def step(params, state, x):
        params, state, value = donating(params, state, x)
        history.append(float(value))
        return params, state

    guarded = catch_nan(step)
    params, state = guarded(*guarded(*arguments()), X)
    error = failure(guarded, params, state, BAD)
    assert len(history) == 3 and "cannot trace" in flat(error.report)
    assert error.inputs[1][0].count == 2


def test_an_nnx_model_is_updated_and_left_as_it_was_before_the_nan():
    nnx = library("flax.nnx")
    model = nnx.Linear(3, 4, use_bias=False, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    @catch_nan
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimiser, x):
        value, gradient = nnx.value_and_grad(lambda model: unit_rows(model(x)).mean())(model)
        optimiser.update(model, gradient)
        return value

    assert step(model, optimiser, X) > step(model, optimiser, X)
    before = np.array(model.kernel[...])
    error = failure(step, model, optimiser, BAD)
    assert error.inputs[0] is model and np.array_equal(model.kernel[...], before)
    assert optimiser.step[...] == 2 and "Rows 2, 5 of x" in flat(error.report)


def test_an_equinox_model_keeps_its_static_leaves():
    eqx = library("equinox")
    model = eqx.nn.Sequential([eqx.nn.Lambda(jnp.log), eqx.nn.Dropout(0.5, inference=True)])
    step = catch_nan(eqx.filter_jit(lambda model, x: (model, model(x))))
    assert step(model, jnp.ones(2))[0] == model
    assert failure(step, model, -jnp.ones(2)).report.culprits[0].name.startswith("log")


def test_refusals_and_errors_of_the_step():
    with pytest.raises(UsageError, match="must be a function"):
        catch_nan(3)
    with pytest.raises(UsageError, match="outermost"):
        jax.jit(catch_nan(fragile))(*arguments())
    with pytest.raises(TypeError, match="dot_general"):
        catch_nan(donating)(*arguments()[:2], X.T)


def test_check_points_to_catch_nan():
    report = jaxcheck.check(loss, PARAMS | {"c": jnp.array(np.nan)}, X)
    assert "params/c already holds nan" in flat(report) and "catch_nan" in flat(report)
