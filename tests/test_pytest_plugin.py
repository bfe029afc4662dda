"""The plugin, in real runs of pytest."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import jaxcheck

CHECKS = """
import jax, jax.numpy as jnp, jaxcheck

@jax.custom_vjp
def faulty(x):
    return jnp.sin(x)
faulty.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))
x = jnp.array([0.3, 0.7])

def test_sound():
    assert jaxcheck.assert_grads(jnp.sin, x)
    assert jaxcheck.check(jnp.sin, x, seed=5).seed == 5

def test_raised():
    jaxcheck.assert_grads(faulty, x)

def test_bare_assert():
    assert jaxcheck.sweep(faulty, x, seed=3)

def test_bad_call():
    jaxcheck.check_grads(jnp.sin, (x,), 1, modes=("sideways",))

def test_unrelated():
    assert 1 == 2
"""


def run(folder, source, *flags):
    (folder / "test_it.py").write_text(source)
    environment = os.environ | {
        "PYTHONPATH": str(pathlib.Path(jaxcheck.__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "COLUMNS": "120",
    }
    command = [sys.executable, "-m", "pytest", "-p", "jaxcheck._pytest_plugin", *flags]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def sections(output):
    parts = re.split(r"^_+ (test_\w+) _+$", output.partition("jaxcheck: ")[0], flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_failures_show_the_report_and_the_seed_and_none_of_our_frames(tmp_path):
    output = run(tmp_path, CHECKS, "--jaxcheck-seed=7").stdout
    failures = sections(output)
    assert "times the true gradient" in failures["test_raised"]
    assert "seed 7" in failures["test_raised"]
    assert "Repeat with --jaxcheck-seed=7" in failures["test_raised"]
    assert "Cause: the custom_vjp rule" in failures["test_bare_assert"].rpartition(" jaxcheck -")[2]
    assert "Repeat with seed=3" in failures["test_bare_assert"]
    assert "sideways" in failures["test_bad_call"]
    assert "Repeat" not in failures["test_unrelated"]
    assert not re.search(r"jaxcheck[/\\]_\w+\.py", output)
    assert "jaxcheck: 4 checks: 2 pass, 2 wrong (--jaxcheck-seed=7)" in output


@pytest.mark.slow
def test_workers_share_one_random_seed_and_one_summary(tmp_path):
    flags = "-p", "xdist.plugin", "-n", "2", "-k", "sound or raised", "--jaxcheck-seed=random"
    output = run(tmp_path, CHECKS, *flags).stdout
    summary = re.search(r"jaxcheck: 3 checks: 2 pass, 1 wrong \(--jaxcheck-seed=(\d+)\)", output)
    assert summary, output
    assert f"seed {summary[1]})" in output


def test_a_run_without_checks_loads_no_jax_and_says_nothing(tmp_path):
    source = "import sys\ndef test_light():\n    assert not {'jax', 'numpy'} & set(sys.modules)"
    result = run(tmp_path, source, "-q")
    assert result.returncode == 0, result.stdout
    assert "jaxcheck" not in result.stdout


@pytest.mark.parametrize("seed", ["-1", "soon"])
def test_a_bad_seed_is_refused(tmp_path, seed):
    result = run(tmp_path, "", f"--jaxcheck-seed={seed}")
    assert result.returncode == 4
    assert "an integer, 0 or more, or 'random'" in result.stderr


def test_every_public_name_is_listed_and_loads():
    assert [name for name in dir(jaxcheck) if not name.startswith("_")] == jaxcheck.__all__
    assert all(getattr(jaxcheck, name).__name__ == name for name in jaxcheck.__all__)
    with pytest.raises(AttributeError, match="chekc"):
        _ = jaxcheck.chekc


OLD_SUITE = """
import jax, jax.numpy as jnp, jax.test_util, pytest
from jax.test_util import check_grads as imported_early

def sine(factor):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvps(lambda t, _, x: factor * t * jnp.cos(x))
    return f

x = (jnp.array([0.3, 1.1]),)

def test_sound():
    imported_early(sine(1), x, 1)

def test_hidden():
    imported_early(sine(1.01), x, 1, ["rev"], 0.1, rtol=0.2)

def test_expected():
    with pytest.raises(AssertionError):
        jax.test_util.check_grads(sine(2), x, order=1)

def test_jaxs_own_error():
    loop = lambda x: jax.lax.while_loop(lambda x: x < 9, jnp.exp, x)
    with pytest.raises(ValueError, match="Reverse-mode"):
        imported_early(loop, (1.0,), 1, ["rev"])

def test_nothing_for_jaxcheck():
    imported_early(jnp.sin, x, 1, modes=[])
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-p", "xdist", "-n", "2"]], ids=["alone", "xdist"])
def test_one_flag_rechecks_an_old_suite(tmp_path, flags):
    result = run(tmp_path, OLD_SUITE, "--jaxcheck-replace", *flags)
    summary = result.stdout.partition("jaxcheck in place of check_grads")[2]
    assert result.returncode == 1 and "1 failed, 4 passed" in result.stdout
    assert re.search(r"test_hidden, with atol=0.1, rtol=0.2: x is wrong.*1\.01", summary)
    assert re.search(r"could not check.*\n.*test_nothing_for_jaxcheck.*modes", summary)
    tally = "1 passed, 1 failed only with jaxcheck, 1 failed with both, 1 not rechecked"
    assert tally in summary and "test_expected" not in summary


def test_without_the_flag_an_old_suite_is_left_alone(tmp_path):
    result = run(tmp_path, OLD_SUITE)
    assert result.returncode == 0 and "in place of check_grads" not in result.stdout
