"""Models and solvers from other libraries, passed whole."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from tests.helpers import array, library, line_of, randn, scaled, wave


@pytest.mark.slow
@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
def test_linen_with_convolution_batch_norm_and_dropout(compute):
    nn = library("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(False, dtype=compute)(nn.Conv(3, (2, 2), dtype=compute)(x))
            x = nn.Dropout(0.25, deterministic=False)(nn.avg_pool(nn.gelu(x), (2, 2), (2, 2)))
            return nn.Dense(3, dtype=compute)(x.reshape(len(x), -1))

    x, key = randn(4, 4, 4, 2), jax.random.key(0)
    variables = jax.jit(Net().init)(key, x)

    def loss(params, labels):
        logits, state = Net().apply(variables | {"params": params}, x, rngs=key, mutable=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    report = jaxcheck.check(loss, variables["params"], jnp.arange(4) % 3, has_aux=True)
    assert report.verdict == "pass", report
    (note,) = report.notes  # Batch norm takes the mean out, and the bias with it.
    assert note.startswith("The gradient of params/Conv_0/bias is zero or only rounding")


def test_nnx_state_is_not_changed():
    nnx = library("flax.nnx")

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = self.tied = nnx.Linear(3, 3, rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)

        def __call__(self, x):
            return self.tied(self.drop(jnp.tanh(self.norm(self.first(x)))))

    def snapshot():
        return [repr(x) for x in jax.tree.leaves(nnx.state(model))]

    model = Net(nnx.Rngs(0))
    before = snapshot()
    report = jaxcheck.check(lambda model: jnp.mean(model(randn(6, 3)) ** 2), model)
    assert report.verdict == "pass", report
    assert [x.name for x in report.leaves if "kernel" in x.name] == ["model/first/kernel"]
    assert "eagerly" not in str(report) and snapshot() == before


def test_a_closed_over_nnx_module_is_not_changed_even_by_a_failure():
    nnx = library("flax.nnx")
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(Exception, match="trace level"):
        jaxcheck.check(lambda x: dropout(x), randn(3))
    assert dropout.rngs.count[...] == 0


def test_equinox_settings_are_held_fixed():
    eqx = library("equinox")
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.MLP(2, 3, 4, 1, jnp.tanh, key=key), eqx.nn.Dropout(0.25)])
    report = jaxcheck.check(eqx.filter_jit(lambda model: model(randn(2), key=key)), model)
    assert (report.verdict, report.notes, len(report.leaves)) == ("pass", (), 4)


def test_a_step_that_trips_error_if_spoils_no_other(capfd):
    eqx = library("equinox")
    report = jaxcheck.check(lambda x: jnp.log(eqx.error_if(x, x < 0.99, "low")), array(1.0, 2.0))
    assert (report.verdict, report.notes) == ("pass", ())
    assert "low" not in capfd.readouterr().err


def test_a_filtered_rule_is_named():
    eqx = library("equinox")

    @eqx.filter_custom_vjp
    def square(x):
        return x * x

    square.def_fwd(lambda perturbed, x: (x * x, None))
    square.def_bwd(lambda residuals, g, perturbed, x: g * x)
    assert "square" in jaxcheck.check(lambda x: square(x).sum(), randn(3)).culprits[0].name


@pytest.mark.sampled(1)
@pytest.mark.parametrize("solver", ["LU", "CG"])
def test_lineax(solver):
    lineax = library("lineax")
    solver = lineax.LU() if solver == "LU" else lineax.CG(1e-6, 1e-6)

    def solve(a, b):
        matrix = a @ a.T + jnp.eye(3)
        operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, solver).value

    report = jaxcheck.check(solve, randn(3, 3), randn(3))
    assert (report.verdict, report.notes) == ("pass", ()), report


def test_freezing_spares_the_stop_inside_a_linear_solve():
    lineax = library("lineax")

    def f(a):
        x = lineax.linear_solve(lineax.MatrixLinearOperator(a), jnp.ones(3)).value
        return x * jax.lax.stop_gradient(a[0])

    report = jaxcheck.check(f, randn(3, 3))
    assert report.verdict == "stopped"
    assert [culprit.line for culprit in report.culprits] == [line_of(f, "stop_gradient")]


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.05, "wrong")])
def test_optimistix(factor, verdict):
    optimistix = library("optimistix")
    op = jax.custom_jvp(wave)
    op.defjvps(lambda t, _, x: factor * t * jnp.cos(x))

    def root(a):
        solver = optimistix.Newton(1e-5, 1e-5)
        return optimistix.root_find(lambda y, a: y**3 + y - op(a), solver, jnp.ones(2), a).value

    report = jaxcheck.check(root, array(0.5, 1.0))
    assert report.verdict == verdict and "eagerly" not in str(report), report
    assert [culprit.name for culprit in report.culprits] == ["wave"] * (verdict == "wrong")


def decay(rate, controller, field=wave):
    diffrax = library("diffrax")
    term = diffrax.ODETerm(lambda t, y, rate: -rate * field(y))
    solution = diffrax.diffeqsolve(
        term, diffrax.Bosh3(), 0, 3, 0.1, 2.0, rate, stepsize_controller=controller, max_steps=64
    )
    return solution.ys[0]


@pytest.mark.slow
def test_diffrax_with_a_faulty_rule_in_the_field():
    diffrax = library("diffrax")
    op = scaled(wave, 1.05)
    report = jaxcheck.check(lambda rate: decay(rate, diffrax.ConstantStepSize(), op), 0.8)
    assert report.verdict == "wrong"
    assert [culprit.name for culprit in report.culprits] == ["wave"]


@pytest.mark.slow
def test_diffrax_does_not_differentiate_its_step_sizes():
    diffrax = library("diffrax")

    def f(rate):
        return decay(rate, diffrax.PIDController(rtol=1e-2, atol=1e-2))

    report = jaxcheck.check(f, np.float32(1.5))
    assert report.verdict == "stopped"
    assert "diffrax" in report.culprits[0].file
    assert jaxcheck.check(f, np.float32(1.5), stop_gradient="freeze").verdict == "pass"
