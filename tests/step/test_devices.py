"""Steps that divide their batch, or their parameters, among devices."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxcheck import check, check_step
from tests.helpers import flat, randn, scaled
from tests.step.common import ADAM, PARAMS, X, arguments, loss, mesh, replicated, updated

P = jax.P
REDUCTIONS = {
    "mean": lambda g: lax.pmean(g, "data"),
    "sum": lambda g: lax.psum(g, "data"),
    "none": lambda g: g,
    # The first device has the true gradient, and it is the one whose copy JAX shows.
    "first": lambda g: jax.tree.map(
        lambda x: x * (lax.axis_index("data") == 0), lax.pmean(g, "data")
    ),
}
DIAGNOSES = {
    "sum": "Every leaf is 2.000 times the true gradient, and the axis 'data' has 2 devices.",
    "none": "The devices on 'data' hold different gradients, each that of its own rows.",
    "first": "The devices on 'data' hold different gradients",
}


def local(reduction, objective=loss):
    def gradient(params, x):
        value, gradient = jax.value_and_grad(objective)(params, x)
        return lax.pmean(value, "data"), REDUCTIONS[reduction](gradient)

    return gradient


def with_update(gradient_of):
    def step(params, state, x):
        value, gradient = gradient_of(params, x)
        return *updated(ADAM, gradient, params, state), value

    return step


def mapped(function, count, **settings):
    specs = (*[P()] * (count - 1), P("data"))
    return jax.shard_map(function, mesh=mesh(), in_specs=specs, out_specs=P(), **settings)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("layout", ["outside", "inside", "pmap"])
def test_data_parallel_steps(layout, reduction):
    args = arguments()
    if layout == "pmap":
        step = jax.pmap(with_update(local(reduction)), "data", devices=jax.devices()[:2])
        args = *replicated(args[:2]), X.reshape(2, 4, 3)
    elif layout == "inside":
        step = mapped(with_update(local(reduction)), 3, check_vma=False)
    else:
        step = with_update(mapped(local(reduction), 2, check_vma=False))
    report = check_step(step, *args)
    assert [leaf.shape for leaf in report.leaves] == [(3, 3), (3, 3), ()]
    assert report.verdict == ("pass" if reduction == "mean" else "wrong")
    assert DIAGNOSES.get(reduction, "") in flat(report)


def test_a_gradient_of_your_own_is_checked_on_every_device():
    gradient = mapped(local("first"), 2, check_vma=False)
    report = check(lambda params: loss(params, X), PARAMS, grad=lambda p: gradient(p, X)[1])
    assert report.verdict == "wrong" and DIAGNOSES["first"] in flat(report)


def test_under_the_type_check_autodiff_has_summed_already():
    def gradient(params, x):
        return jax.value_and_grad(lambda params: lax.pmean(loss(params, x), "data"))(params)

    assert check_step(mapped(with_update(gradient), 3), *arguments())
    assert DIAGNOSES["sum"] in flat(check_step(mapped(with_update(local("mean")), 3), *arguments()))


def test_sharded_parameters_with_the_optimiser_inside():
    def gradient(w, x):
        def objective(w):
            return lax.pmean(
                jnp.mean(jnp.tanh(x @ lax.all_gather(w, "data", axis=1, tiled=True))), "data"
            )

        return jax.value_and_grad(objective)(w)

    w = randn(3, 4)
    state = ADAM.init(w)
    own = jax.tree.map(lambda x: P(None, "data") if x.ndim else P(), (w, state))
    specs = {"in_specs": (*own, P("data")), "out_specs": (*own, P())}
    assert check_step(jax.shard_map(with_update(gradient), mesh=mesh(), **specs), w, state, X)


@pytest.mark.slow
def test_a_rule_that_takes_a_key_on_a_mesh_is_named():
    def dropped(z, key):
        return jnp.tanh(z) * jax.random.bernoulli(key, 0.8, z.shape)

    def objective(params, x):
        key = jax.random.fold_in(jax.random.key(0), lax.axis_index("data"))
        return loss(params, x, lambda z: scaled(dropped, 1.1)(z, key))

    step = with_update(mapped(local("mean", objective), 2, check_vma=False))
    assert [culprit.name for culprit in check_step(step, *arguments()).culprits] == ["dropped"]
