"""`--jaxcheck-rules`, in real runs of pytest."""

import re

import pytest

from tests.test_pytest_plugin import run

LIBRARY = """
import functools, jax, jax.numpy as jnp

@jax.custom_jvp
def sound(x): return jnp.sin(x)
sound.defjvps(lambda t, y, x: t * jnp.cos(x))

@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def power(n, x): return x**n
power.defvjp(lambda n, x: (x**n, x), lambda n, x, g: (FACTOR * n * g * x ** (n - 1),))

def gate(slope):
    def leaky(x): return jnp.where(x > 0, x, slope * x)
    def backward(x, g): return (jnp.where(x > 0, g, FACTOR * slope * g),)
    made = jax.custom_vjp(leaky)
    made.defvjp(lambda x: (leaky(x), x), backward)
    return made

@jax.custom_vjp
def dropped(x, mask, key): return x * mask * jax.random.uniform(key)
dropped.defvjp(
    lambda x, mask, key: (dropped(x, mask, key), (mask, key)),
    lambda saved, g: (g * saved[0] * jax.random.uniform(saved[1]), None, None),
)

@jax.custom_gradient
def rounded(x): return jnp.round(x), lambda g: g

@jax.custom_jvp
def shaped(x): return x
shaped.defjvps(lambda t, y, x: t)

def never_called():
    @jax.custom_vjp
    def forgotten(x): return x
"""
SUITE = """
import jax, jax.numpy as jnp, numpy as np, ops
x = jnp.linspace(-1, 1, 6)

def test_under_jit_and_vmap():
    y = jax.jit(jax.vmap(jax.vmap(lambda x: ops.power(3, ops.sound(x)))))(x.reshape(2, 3))
    np.testing.assert_allclose(y.ravel(), np.sin(x) ** 3, rtol=1e-5)

def test_under_scan_and_grad():
    f = lambda x: jax.lax.scan(lambda total, x: (total + ops.gate(0.5)(x), None), 0.0, x)[0]
    assert jax.grad(f)(x)[-1] == 1

def test_eagerly():
    assert ops.dropped(x, mask=jnp.ones(6), key=jax.random.key(0)).shape == (6,)
    assert ops.rounded(x)[0] == -1

def test_a_trace_is_as_it_was():
    assert "callback" not in str(jax.make_jaxpr(ops.shaped)(x))
    assert "callback" not in jax.jit(ops.shaped).lower(x).as_text()
    assert jax.export.export(jax.jit(lambda x: ops.shaped(x)))(x).serialize()
"""
DECLARED = "-o", "jaxcheck_surrogates=round* dropped:mask"


def table(folder, factor, *flags):
    (folder / "ops.py").write_text(LIBRARY.replace("FACTOR", str(factor)))
    result = run(folder, SUITE, "--jaxcheck-rules=ops", *flags)
    assert "4 passed" in result.stdout, result.stdout
    return result, dict(
        re.findall(r"^(\w+) +ops.py:\d+ +\d+ +\d+ +(.*)$", result.stdout, re.MULTILINE)
    )


def test_every_rule_gets_a_row_and_sound_ones_fail_nothing(tmp_path):
    result, verdicts = table(tmp_path, 1, *DECLARED)
    others = {"rounded": "surrogate", "shaped": "only traced", "forgotten": "unreached"}
    assert verdicts == dict.fromkeys(["sound", "power", "made", "dropped"], "pass") | others
    assert result.returncode == 0


@pytest.mark.slow
def test_wrong_rules_fail_the_run_under_xdist(tmp_path):
    result, verdicts = table(tmp_path, 1.01, "-p", "xdist", "-n", "2")
    wrong = {name for name, verdict in verdicts.items() if verdict == "wrong"}
    assert wrong == {"power", "made", "dropped", "rounded"} and result.returncode == 1
    assert "On inputs from test_it.py::test_under_scan_and_grad, made is wrong" in result.stdout


@pytest.mark.slow
def test_a_rule_that_got_no_inputs_can_fail_the_run(tmp_path):
    flags = "-o", "jaxcheck_surrogates=[dmprs][!h]*", "--jaxcheck-require-reached"
    result, _ = table(tmp_path, 1, *flags)
    assert result.returncode == 1 and "shaped (only traced), forgotten (unreached)" in result.stdout


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("flag", "words"),
    [("--jaxcheck-rules=nowhere", "no package"), ("--jaxcheck-require-reached", "needs")],
)
def test_bad_flags(tmp_path, flag, words):
    result = run(tmp_path, "def test_it(): pass", flag)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and words in result.stderr
