"""How much is compiled, counted in programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._evaluate import kernels, stepwise
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._verify.measure import first_pass
from tests.helpers import randn, scaled, tap


@pytest.fixture
def programs():
    names = []

    def listen(event, duration, fun_name="", **_):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_small_model_takes_four_programs_and_none_when_warm(programs):
    x, layers = randn(8, 12), [randn(12, 12, seed=n) / 3 for n in range(20)]

    def loss(layers):
        return jnp.linalg.multi_dot([x, *layers[:2]]).sum() + sum(jnp.sin(w).sum() for w in layers)

    checker = jaxcheck.Checker(loss, layers, method="directions")
    programs.clear()
    assert checker(layers) and len(programs) == 4
    assert checker(layers[::-1]) and len(programs) == 4


def test_the_modes_share_their_kernels(programs):
    jaxcheck.check_grads(jnp.tanh, (randn(3),), 2)
    assert 0 < sum("on_device" in name for name in programs) <= 3


def test_shared_kernels_hide_no_fault_in_a_higher_order():
    cube = jax.custom_jvp(lambda x: x**3)
    steep = jax.custom_jvp(lambda x: 3 * x**2)
    cube.defjvps(lambda t, y, x: t * steep(x))
    steep.defjvps(lambda t, y, x: 6.01 * t * x)
    report = jaxcheck.check(cube, randn(3), order=2, modes=("fwd", "rev"))
    assert report.verdict == "wrong"
    assert report.notes[0].count("(order 2)") == 4 and "(order 1)" not in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.01, "wrong")])
def test_many_like_layers_run_stepwise_even_with_held_branches(monkeypatch, factor, verdict):
    made = []
    monkeypatch.setattr(kernels, "stepwise", lambda f: made.append(f) or stepwise.stepwise(f))
    # As if every live step had crossed a kink.
    monkeypatch.setattr(first_pass, "_continued", lambda *args: Slopes.of(np.zeros(4)))
    rows, rule = randn(8, 4), scaled(lambda w: w, factor)

    def loss(layers):
        x = rows
        for n, w in enumerate(layers):
            x = x + jax.nn.relu(x @ (rule(w) if n == 69 else w)) / 70
        return jnp.mean(x**2)

    report = jaxcheck.check(loss, [randn(4, 4, seed=n) for n in range(70)], method="directions")
    assert [leaf.verdict for leaf in report.leaves] == ["pass"] * 69 + [verdict]
    assert len(made) == 1 and not report.notes


@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_a_warm_checker_names_a_rule_without_compiling(programs, method):
    def f(x):
        return jnp.tanh(faulty(x)).sum()

    faulty, x, y = scaled(jnp.sin, 1.01), randn(40), randn(40, seed=1)
    checker = jaxcheck.Checker(f, x, method=method)
    assert checker(x).culprits[0].name == "sin" and programs
    programs.clear()
    assert checker(y).culprits[0].name == "sin" and not programs


def rounded_cotangent(g):
    return g.astype("float8_e5m2")


def racing(g):
    rng = np.random.default_rng(0)

    def kernel(g):
        return np.float32(rng.uniform()) * np.asarray(g)

    return jax.pure_callback(kernel, jax.typeof(g), g, vmap_method="sequential")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("f", "verdict"),
    [
        (lambda x: x * jax.lax.stop_gradient(x), "stopped"),
        (lambda x: jnp.where(x == 0, 1, jnp.exp(x)), "wrong"),
        (lambda x: jnp.sqrt(x**2), "nonfinite"),
        (lambda x: jnp.sin(tap(rounded_cotangent)(x)), "imprecise"),
        (lambda x: jnp.sin(tap(racing)(x)), "wrong"),
    ],
    ids=["stop", "patch", "nan", "cast", "race"],
)
def test_nor_does_it_compile_for_any_other_cause(programs, f, verdict):
    x, y = randn(8).at[2].set(0), (1.1 * randn(8)).at[2].set(0)
    checker = jaxcheck.Checker(f, x)
    assert checker(x).verdict == verdict
    programs.clear()
    assert checker(y).culprits and not programs
