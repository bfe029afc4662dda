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
