"""What must hold for every smooth program."""

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcheck
from benchmarks.programs import random_program

pytestmark = pytest.mark.slow
seeded = settings(max_examples=8, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32)
dtypes = st.sampled_from(["bfloat16", "float32", "float64"])
methods = st.sampled_from(["coordinates", "directions"])


@seeded
@given(seeds, dtypes, methods)
def test_smooth_programs_pass(seed, dtype, method):
    with jax.enable_x64(dtype == "float64"):
        program = random_program(seed, dtype)
        report = jaxcheck.check(program.loss, program.params, method=method)
    assert report.verdict == "pass", report


@seeded
@given(seeds, dtypes, methods, st.sampled_from([1.0, -2.0, 1e-2, -1e-4]))
def test_a_planted_fault_never_passes(seed, dtype, method, fault):
    with jax.enable_x64(dtype == "float64"):
        program = random_program(seed, dtype, max(fault, 0.2) if dtype == "bfloat16" else fault)
        report = jaxcheck.check(program.loss, program.params, method=method)
    assert report.verdict == "wrong", report
    assert [culprit.name for culprit in report.culprits] == [program.suspect]


@seeded
@given(seeds, methods, st.booleans(), st.integers(-15, 15), st.integers(-15, 15), st.integers(0, 6))
def test_rescaling_changes_no_verdict(seed, method, faulty, loss_power, leaf_power, offset_power):
    program = random_program(seed, "float32", 1e-2 * faulty)
    gain, unit = 10.0**loss_power, 10.0**leaf_power

    def rescaled(params):
        outputs = program.loss(params | {"w0": params["w0"] / unit})
        return jax.tree.map(lambda y: gain * (y + 10.0**offset_power), outputs)

    params = program.params | {"w0": program.params["w0"] * unit}
    report = jaxcheck.check(rescaled, params, method=method)
    assert report.verdict == ("wrong" if faulty else "pass"), report
