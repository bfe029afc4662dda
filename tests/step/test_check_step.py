"""`check_step` finds the gradient and the loss of a step as people write them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from jaxcheck import UsageError, check_step
from tests.helpers import flat, library, line_of, randn, scaled, verdicts, with_rule
from tests.step.common import ADAM, PARAMS, X, arguments, loss, step_of, times, updated

NAMES = ["params/a", "params/b", "params/c"]
OPTIMISERS = {
    "clipped": optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(1e-2)),
    "sgd": optax.sgd(0.1),
    "accumulating": optax.MultiSteps(ADAM, 4),
    "skipping": optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), ADAM), 3),
    "injected": optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(0.1, 9)),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.1),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_parameter_gets_its_own_gradient(name):
    report = check_step(step_of(optimiser=OPTIMISERS[name]), *arguments(OPTIMISERS[name]))
    assert verdicts(report) == dict.fromkeys(NAMES, "pass")
    expected = jax.tree.leaves(jax.grad(loss)(PARAMS, X))
    for leaf, gradient in zip(report.leaves, expected, strict=True):
        np.testing.assert_allclose(leaf.analytic, gradient, rtol=1e-4, atol=1e-6)


def test_a_step_is_neither_donated_nor_logged():
    logged, plain = [], step_of()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, x):
        params, state, value = plain(params, state, x)
        jax.lax.cond(value > 0, lambda: jax.debug.callback(logged.append, params), lambda: None)
        return params, state, value

    args = arguments()
    assert check_step(step, *args)
    jax.effects_barrier()
    assert not logged and not any(x.is_deleted() for x in jax.tree.leaves(args))
    assert np.array_equal(args[0]["a"], PARAMS["a"])


def accumulating(divisor):
    def step(params, state, x):
        def add(sums, rows):
            new = jax.value_and_grad(lambda p: 1024 * loss(p, rows))(params)
            return jax.tree.map(jnp.add, sums, new), None

        zeros = 0.0, jax.tree.map(jnp.zeros_like, params)
        (value, gradient), _ = jax.lax.scan(add, zeros, x.reshape(2, 4, 3))
        gradient = times(1 / divisor)(gradient)
        is_finite = jnp.isfinite(optax.tree.norm(gradient))
        update = functools.partial(updated, ADAM, gradient)
        return *jax.lax.cond(is_finite, update, lambda *old: old, params, state), value / 2048

    return step


def test_accumulation_and_loss_scaling():
    assert check_step(accumulating(2048), *arguments())
    report = check_step(accumulating(2), *arguments())
    assert report.notes[0] == "Every leaf is 1024 times the true gradient."
    assert report.verdict == "wrong" and not report.culprits
    assert flat(report).count("times the true") == 2


@pytest.mark.parametrize(
    ("loss_scale", "head", "verdict"),
    [(64, 1 / 64, "pass"), (1, 0.1, "pass"), (66, 1 / 64, "wrong")],
)
def test_a_scale_at_the_head_of_the_chain(loss_scale, head, verdict):
    optimiser = optax.apply_if_finite(optax.chain(optax.scale(head), ADAM), 3)
    report = check_step(
        step_of(optimiser=optimiser, change=times(loss_scale)), *arguments(optimiser)
    )
    assert report.verdict == verdict
    assert ("undoes a loss scale" in flat(report)) == (loss_scale > 1)


def test_clipping_by_hand_is_recognised():
    report = check_step(step_of(change=lambda g: times(0.1 / optax.tree.norm(g))(g)), *arguments())
    assert report.verdict == "wrong" and "Its norm is 0.1, as if it had been clipped" in flat(
        report
    )


@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_swapped_gradients(method):
    step = step_of(change=lambda g: g | {"a": g["b"], "b": g["a"]})
    report = check_step(step, *arguments(), method=method)
    assert report.notes[0] == "The gradients of params/a and params/b are swapped."


def test_one_wrong_element_of_a_large_leaf_is_found():
    params = PARAMS | {"a": randn(3, 200, scale=0.5), "b": randn(200, 3, scale=0.1)}
    step = step_of(change=lambda g: g | {"a": g["a"].at[1, 7].multiply(1.01)})
    report = check_step(step, *arguments(params=params), method="directions")
    assert [leaf.worst[0].index for leaf in report.leaves if not leaf.ok] == [(1, 7)]


def with_metrics(names):
    def objective(params, x):
        fit = loss(params, x)
        penalty = 1e-3 * jnp.sum(params["a"] ** 2)
        return fit + penalty, (fit, penalty)

    def step(params, state, x):
        (total, parts), gradient = jax.value_and_grad(objective, has_aux=True)(params, x)
        values = total, *parts, jnp.exp(total), optax.tree.norm(gradient), jnp.mean(x)
        metrics = {name: value for name, value in zip(names, values, strict=True) if name}
        return *updated(ADAM, gradient, params, state), metrics

    return step


@pytest.mark.parametrize("total, fit", [("loss", "fit"), ("objective", "loss")])
def test_the_loss_is_found_among_metrics(total, fit):
    report = check_step(with_metrics([total, fit, "l2", "exp", "norm", "mean"]), *arguments())
    assert report.ok and f"output/2/{total} was taken for the loss" in flat(report)


def test_a_term_that_is_not_logged_is_pointed_out():
    report = check_step(with_metrics(["", "loss", "", "", "norm", ""]), *arguments())
    assert verdicts(report)["params/a"] == "wrong"
    assert f"test_check_step.py:{line_of(with_metrics, '1e-3')}" in report.notes[-1]


def test_the_loss_can_be_named_or_given():
    step = with_metrics(["total", "fit", "l2", "", "", ""])
    assert check_step(step, *arguments(), loss="fit").verdict == "wrong"
    assert check_step(step_of(), *arguments(), loss=2)
    assert check_step(step_of(), *arguments(), loss=lambda params, state, x: loss(params, x))
    assert not check_step(
        step_of(), *arguments(), loss=lambda params, state, x: loss(params, x[1:])
    )


def test_unused_and_frozen_parameters():
    params = PARAMS | {"spare": randn(3, 3, seed=7), "lone": randn(seed=8)}
    labels = dict.fromkeys(params, "trained") | {"b": "frozen"}
    clipped = OPTIMISERS["clipped"]
    optimiser = optax.partition({"trained": clipped, "frozen": optax.set_to_zero()}, labels)
    report = check_step(step_of(optimiser=optimiser), *arguments(optimiser, params))
    expected = {"a": "pass", "c": "pass", "lone": "unused", "spare": "unused"}
    assert verdicts(report) == {f"params/{name}": x for name, x in expected.items()}
    assert report.to_dict()["verdict"] == "unused" and not report.ok
    assert "the optimiser freezes them: params/b" in flat(report)


def test_a_moving_average_is_no_parameter():
    def step(average, params, state, x):
        params, state, value = step_of()(params, state, x)
        return jax.tree.map(lambda a, p: a + 0.1 * (p - a), average, params), params, state, value

    assert list(verdicts(check_step(step, PARAMS, *arguments()))) == NAMES


def test_a_second_update_is_not_passed_unmeasured():
    def step(params, state, other, x):
        params, state, value = step_of()(params, state, x)
        gradient = jax.grad(lambda other: loss(params, x * other))(other)
        return (
            params,
            state,
            updated(optax.sgd(0.1), gradient, other, optax.sgd(0.1).init(other)),
            value,
        )

    report = check_step(step, *arguments()[:2], jnp.ones(3), X)
    assert verdicts(report) == dict.fromkeys(NAMES, "pass") | {"other": "inconclusive"}


def test_a_faulty_rule_is_named_and_can_be_declared():
    def wave(x):
        return jnp.sin(x)

    step = jax.jit(step_of(functools.partial(loss, activation=scaled(wave, 1.01))))
    step(*arguments())  # Its trace is kept by jit, and has no rule left in it.
    report = check_step(step, *arguments())
    assert [(x.kind, x.name) for x in report.culprits] == [("rule", "wave")]
    assert f"called at common.py:{line_of(loss, 'activation(x')}" in flat(report)
    assert check_step(step, *arguments(), surrogates=["wave"])
    assert jax.custom_vjp.__call__.__module__.startswith("jax.")


def test_a_rule_whose_forward_pass_differs_fails():
    op = jax.custom_vjp(jnp.sin)
    op.defvjp(lambda x: (1.1 * jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    assert not check_step(step_of(functools.partial(loss, activation=op)), *arguments())


def test_a_loss_that_holds_a_gradient():
    sine = with_rule(jnp.sin, lambda g, x: g * jnp.cos(x))

    def penalised(params, x):
        return jnp.sum(jax.grad(lambda x: loss(params, x, sine))(x) ** 2)

    assert check_step(step_of(penalised), *arguments())


def test_stop_gradient_is_named_and_can_be_frozen():
    def cut(z):
        return jnp.tanh(z) * jax.lax.stop_gradient(z)

    step = step_of(functools.partial(loss, activation=cut))
    report = check_step(step, *arguments())
    assert report.verdict == "stopped" and report.culprits[0].line == line_of(cut, "stop_gradient")
    assert check_step(step, *arguments(), stop_gradient="freeze")


def test_complex_parameters_need_the_conjugate():
    args = arguments(params={"z": randn(3) + 1j * randn(3, seed=1)})

    def energy(params, x):
        return jnp.sum(jnp.abs(x @ params["z"] - 1) ** 2)

    assert check_step(step_of(energy, change=optax.tree.conj), *args)
    assert not check_step(step_of(energy), *args)


def test_a_model_for_each_lane():
    params = jax.tree.map(lambda x: jnp.stack([x, -x]), PARAMS)
    assert check_step(jax.vmap(step_of(), (0, 0, None)), params, jax.vmap(ADAM.init)(params), X)


@pytest.mark.slow
def test_flax_linen_with_dropout_and_batch_statistics():
    nn, training = library("flax.linen"), library("flax.training.train_state")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Dense(4, use_bias=False)(x))
            return nn.Dense(1)(nn.Dropout(0.3, deterministic=False)(nn.tanh(x)))

    @functools.partial(jax.jit, static_argnames="is_faulty")
    def step(state, statistics, x, key, is_faulty):
        def objective(params, key):
            variables = {"params": params, "batch_stats": statistics}
            y, new = state.apply_fn(variables, x, rngs={"dropout": key}, mutable="batch_stats")
            return jnp.mean((y - 1) ** 2), new["batch_stats"]

        (value, new), gradient = jax.value_and_grad(objective, has_aux=True)(state.params, key)
        value = objective(state.params, jax.random.fold_in(key, 1))[0] if is_faulty else value
        return state.apply_gradients(grads=gradient), new, {"loss": value}

    key = jax.random.key(0)
    variables = Net().init(key, X)
    state = training.TrainState.create(apply_fn=Net().apply, params=variables["params"], tx=ADAM)
    check = functools.partial(check_step, step, state, variables["batch_stats"], X, key)
    report = check(kwargs={"is_faulty": False})
    assert report.ok and len(report.leaves) == 5 and not report.notes
    assert check(kwargs={"is_faulty": True}).verdict == "wrong"


def test_flax_nnx_with_a_loss_that_only_its_metrics_hold():
    nnx = library("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
    model, metrics = nnx.Sequential(*layers), nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    optimiser = nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser, metrics, x):
        value, gradient = nnx.value_and_grad(lambda model: jnp.mean(jnp.sin(model(x))))(model)
        metrics.update(loss=value)
        optimiser.update(model, gradient)

    before = np.array(layers[0].kernel[...])
    report = check_step(step, model, optimiser, metrics, X)
    assert report.ok and len(report.leaves) == 4
    assert np.array_equal(layers[0].kernel[...], before) and optimiser.step[...] == 0


def test_equinox():
    eqx = library("equinox")
    model = eqx.nn.MLP(3, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0))

    @eqx.filter_jit(donate="all")
    def step(model, state, x):
        value, gradient = eqx.filter_value_and_grad(lambda m: jnp.mean(jax.vmap(m)(x) ** 2))(model)
        updates, state = ADAM.update(gradient, state)
        return eqx.apply_updates(model, updates), state, value

    report = check_step(step, model, ADAM.init(eqx.filter(model, eqx.is_array)), X)
    assert report.ok and len(report.leaves) == 4 and not X.is_deleted()


def cube_root(x):
    def halve(_, ends):
        middle = ends.mean()
        return jnp.where(middle**3 < x, ends.at[0].set(middle), ends.at[1].set(middle))

    return jax.lax.fori_loop(0, 40, halve, jnp.array([0.0, 4.0]))[0]


def test_a_loss_that_only_comparisons_lead_to_must_be_named():
    def step(x, state):
        value, gradient = jax.value_and_grad(lambda x: cube_root(x.sum()))(x)
        return *updated(ADAM, gradient, x, state), value

    x = jnp.ones(2)
    with pytest.raises(jaxcheck.UsageError, match=r"only through comparisons.*loss='output/2'"):
        check_step(step, x, ADAM.init(x))
    assert check_step(step, x, ADAM.init(x), loss="output/2").verdict == "wrong"


@pytest.mark.parametrize(("power", "verdict"), [(3, "pass"), (2, "wrong")])
def test_it_is_found_if_a_rule_gives_them_a_slope(power, verdict):
    root = jax.custom_vjp(cube_root)
    root.defvjp(lambda x: (root(x),) * 2, lambda y, g: (g / (power * y**2),))

    def step(x, state):
        value, gradient = jax.value_and_grad(lambda x: root(x.sum()))(x)
        return *updated(ADAM, gradient, x, state), value, jnp.linalg.norm(x)

    x = jnp.ones(2)
    assert check_step(step, x, ADAM.init(x)).verdict == verdict


def by_hand(params, state, x):
    value, gradient = jax.value_and_grad(loss)(params, x)
    return jax.tree.map(lambda p, g: p - g, params, gradient), state, value


def several(params, state, x):
    return jax.lax.scan(lambda old, _: (step_of()(*old, x)[:2], None), (params, state), length=2)


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        (by_hand, {}, r"no optax transformation.*grad="),
        (lambda *args: step_of()(*args)[:2], {}, r"no scalar.*pass loss="),
        (lambda *args: float(step_of()(*args)[2]), {}, "cannot trace the step"),
        (several, {}, "in a loop"),
        (lambda params, state, x: updated(ADAM, params, params, state), {}, "found no gradient"),
        (step_of(), {"loss": "los"}, "names no scalar output"),
        (step_of(), {"loss": 1.5}, "loss must be"),
        (step_of(), {"loss": lambda params, state, x: x}, "one real scalar"),
        (step_of(), {"wrt": "x"}, "none of the step's parameters"),
        (step_of(), {"order": 2}, "does not take"),
    ],
)
def test_refusals(step, options, words):
    with pytest.raises(UsageError, match=words):
        check_step(step, *arguments(), **options)


def test_check_points_to_check_step_before_it_starts():
    with pytest.warns(UserWarning, match="check_step"):
        jaxcheck.Checker(step_of(), *arguments(), wrt="x")


@pytest.mark.filterwarnings("error")
def test_a_loss_after_an_update_is_checked_as_ever():
    sgd = optax.sgd(0.1)

    def adapted(params):
        return loss(step_of(optimiser=sgd)(params, sgd.init(params), X)[0], X)

    assert jaxcheck.check(adapted, PARAMS)
