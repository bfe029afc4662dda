import json
import pickle

import jax.numpy as jnp
import pytest

import jaxcheck
from tests.helpers import array, flat, randn, scaled, wave


@pytest.fixture(scope="module")
def failure():
    op = scaled(wave, 1.01)
    return jaxcheck.check(lambda k, q, v: jnp.sum(op(q) * k * v), *[randn(4, 2)] * 3)


def test_the_text_leads_with_the_worst_leaf(failure):
    lines = str(failure).splitlines()
    assert lines[0].startswith(
        "wrong: 1 of 3 leaves (float32, 24 coordinates, differences in float64"
    )
    assert lines[3].split()[:5] == ["q", "(4,", "2)", "wrong", "1.0e-02"]
    assert lines[4].strip() == "2 other leaves pass"
    assert "q is 1.0100 times the true gradient in every element." in flat(failure)
    assert "Cause: the custom_vjp rule bwd (helpers.py:" in flat(failure)


def test_a_mismatch_lies_outside_its_bounds(failure):
    worst = failure.leaves[1].worst
    gaps = [abs(mismatch.analytic - mismatch.numeric) for mismatch in worst]
    assert gaps == sorted(gaps, reverse=True)
    assert all(gap > m.error_bar + m.tolerance for gap, m in zip(gaps, worst, strict=True))


def test_reports_and_errors_pickle(failure):
    assert pickle.loads(pickle.dumps(failure)).to_dict() == failure.to_dict()
    assert str(pickle.loads(pickle.dumps(jaxcheck.GradientError(failure))).report) == str(failure)


def test_json_is_strict_even_for_nan_and_complex():
    report = jaxcheck.check(lambda x, z: jnp.sqrt(x).sum() + z.imag, array(0, 1), 1j)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["format_version"], data["verdict"], data["ok"]) == (1, "nonfinite", False)
    assert data["leaves"][0]["worst"][0]["analytic"] == "inf"
    assert data["leaves"][1]["worst"][0]["analytic"] == {"real": 0, "imag": -1}
    assert data["culprits"][0]["name"] == "sqrt"


def test_a_name_cannot_drive_the_terminal():
    report = jaxcheck.check(lambda p: scaled(wave, 2.0)(*p.values()), {"\x1b[2J\nw": 1.0})
    assert "\x1b" not in str(report) and r"\x1b[2J\nw" in str(report)


def test_assert_grads():
    assert jaxcheck.assert_grads(wave, 1.0).verdict == "pass"
    with pytest.raises(AssertionError, match="wrong: 1 of 1 leaf") as caught:
        jaxcheck.assert_grads(scaled(wave, 2.0), 1.0)
    assert not caught.value.report


def test_a_report_on_nothing_is_not_ok():
    assert jaxcheck.Report(()).verdict == "inconclusive"
