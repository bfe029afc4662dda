"""A failure of jaxcheck's own machinery is reported as such, and the check goes on without it."""

import jax.numpy as jnp
import pytest

import jaxcheck
from jaxcheck._evaluate import session
from jaxcheck._jaxpr.widen import Widen
from tests.helpers import array, flat, scaled

X = array(0.3, -1.2)


def broken(*args, **kwargs):
    raise KeyError("ours")


@pytest.mark.parametrize("owner, name", [(Widen, "equation"), (session, "Compiled")])
@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (1.1, "wrong")])
def test_our_error_is_not_the_users(monkeypatch, owner, name, factor, verdict):
    monkeypatch.setattr(owner, name, broken)
    report = jaxcheck.check(scaled(jnp.sin, factor), X)
    assert report.verdict == verdict
    assert report.notes[0].startswith("jaxcheck could not") and "ours" in report.notes[0]
    assert "cannot be traced" not in flat(report) and "raised" not in flat(report)


def test_a_python_branch_is_the_users():
    report = jaxcheck.check(lambda x: x**2 if x[0] > 0 else x, X)
    assert report.ok and report.notes[0].startswith("f cannot be traced")
