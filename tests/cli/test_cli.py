import importlib.metadata
import io
import json
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest

import jaxcheck
from jaxcheck._cli import loading
from jaxcheck._cli.command import main
from jaxcheck._sweep_report import Sweep

ROOT = pathlib.Path(__file__).parents[2]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")

MODEL = """\
import jax, jax.numpy as jnp

@jax.custom_jvp
def hasty(x):
    return jnp.sin(x)

hasty.defjvps(lambda t, _, x: 2 * t * jnp.cos(x))

def good():
    return jnp.sin, (jnp.array([0.3, 1.2]),)

def bad():
    return lambda a, b: jnp.sin(a) + hasty(b), (0.5, 0.7)

def norm():
    return lambda x: jnp.linalg.norm(x) ** 2, (jnp.array([0.3, 1.2]),)
"""


def write(path, text):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("model.py", MODEL)
    known = set(sys.modules)
    yield
    for name in set(sys.modules) - known:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


@pytest.fixture
def run(capfd):
    return lambda *argv: (main(argv), *capfd.readouterr())


@pytest.fixture
def refused(run):
    def refusal(*argv):
        status, out, err = run(*argv)
        assert (status, out, len(err.splitlines())) == (2, "", 1), err
        assert err.startswith("jaxcheck: error: ")
        return err

    return refusal


@pytest.fixture
def calls(monkeypatch):
    """The arguments and options of each check, for tests of what comes before and after it."""
    seen = []

    def check(f, *args, **options):
        seen.append((args, options))
        return jaxcheck.compare_gradients(1.0, 1.0)

    monkeypatch.setattr(jaxcheck, "check", check)
    return seen


def command(*argv, **keywords):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | keywords
    return subprocess.run([sys.executable, "-m", "jaxcheck", *argv], env=environment, **keywords)


def test_the_status_follows_the_verdict(run):
    status, out, err = run("model.py:good")
    assert (status, err) == (0, "") and out.startswith("pass: 1 leaf")
    status, out, err = run("model.py:bad")
    assert (status, err) == (1, "") and out.startswith("wrong: 1 of 2 leaves")
    assert "hasty" in out and "model.py:" in out
    assert run("model.py:bad", "--wrt", "a")[0] == 0


def test_only_the_given_options_are_passed(run, calls):
    run("model.py:bad")
    flags = "--wrt 0 --wrt enc/* --wrt -1 --has-aux --method directions --modes rev,fwd --order 2"
    more = "--points 3 --stop-gradient freeze --rtol 1e-3 --atol 0 --seed 0 --surrogate h*"
    run("model.py:bad", *f"{flags} {more} --constraint cov=lower --constraint 1=unit".split())
    assert calls[0] == ((0.5, 0.7), {})
    assert calls[1][1] == {
        "wrt": [0, "enc/*", -1],
        "surrogates": ["h*"],
        "constraints": {"cov": "lower", 1: "unit"},
        "has_aux": True,
        "method": "directions",
        "modes": ("rev", "fwd"),
        "order": 2,
        "points": 3,
        "stop_gradient": "freeze",
        "rtol": 1e-3,
        "atol": 0,
        "seed": 0,
    }


def test_a_train_step(run, refused):
    source = """
from tests.step.common import arguments, step_of, times
def sound(): return step_of(), arguments()
def doubled(): return step_of(change=times(2)), arguments()
"""
    write("steps.py", source)
    assert run("steps.py:sound", "--step", "--loss", "2")[0] == 0
    status, out, _ = run("steps.py:doubled", "--step")
    assert status == 1 and "Every leaf is 2.000 times" in out
    assert "needs --step" in refused("steps.py:sound", "--loss", "2")
    assert "cannot be combined" in refused("steps.py:sound", "--step", "--hunt")


def test_hunt(run):
    status, out, _ = run("model.py:norm", "--hunt", "--json", "--html", "hunt.html")
    assert (status, json.loads(out)["worst"]["verdict"]) == (1, "nonfinite")
    assert "nonfinite" in pathlib.Path("hunt.html").read_text()
    status, out, _ = run("model.py:good", "--hunt", "--points", "20")
    assert status == 0 and out.startswith("pass: ")


def test_vary(run, refused):
    status, out, _ = run("model.py:good", "--vary", "shapes,transforms", "--points", "3")
    assert status == 0 and "Varied the size of" in out and "Varied the call" in out
    assert "Did you mean 'shapes'" in refused("model.py:good", "--vary", "shape")


def test_a_report_made_on_demand_cannot_print_into_the_json(run, monkeypatch):
    def explain(index):
        print("from f")
        return jaxcheck.compare_gradients(1.0, 1.0)

    sweep = Sweep((jaxcheck.Verdict.PASS,), np.zeros(1), (), (), 0, 0, explain)
    monkeypatch.setattr(jaxcheck, "hunt", lambda f, *args, vary: sweep, raising=False)
    status, out, err = run("model.py:good", "--hunt", "--json", "--html", "r.html")
    assert (status, json.loads(out)["verdicts"], err) == (0, ["pass"], "from f\n")
    assert "1 point" in pathlib.Path("r.html").read_text()


def test_points(run, refused):
    assert run("model.py:good", "--points", "3")[0] == 0
    assert "points must be" in refused("model.py:good", "--points", "0")


def test_x64(run):
    status, out, _ = run("model.py:good", "--x64", "--json")
    assert (status, json.loads(out)["leaves"][0]["dtype"]) == (0, "float64")


def test_help_and_version(run, monkeypatch):
    status, out, _ = run("--help")
    flags = set(re.findall(r"--[a-z][\w-]+", out))
    manual = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    assert status == 0 and flags == set(re.findall(r"--[a-z][\w-]+", manual))
    monkeypatch.setattr(importlib.metadata, "version", {"jaxcheck": "1.2.3"}.get)
    assert run("--version") == (0, "jaxcheck 1.2.3\n", "")


CASE = "def case():\n    return abs, (VALUE,)\n"
DATACLASS = """\
from __future__ import annotations
import dataclasses, pickle
@dataclasses.dataclass
class Settings:
    value: float = 7.0
VALUE = pickle.loads(pickle.dumps(Settings())).value
"""
PACKAGE = {
    "src/pkg/__init__.py": "from .sub import case",
    "src/pkg/near.py": "VALUE = 7.0",
    "src/pkg/sub.py": "from .near import VALUE\n" + CASE,
}
LAYOUTS = {
    "sibling": (
        "a b/c d.py:case",
        {"a b/c d.py": "from near import VALUE\n" + CASE, "a b/near.py": "VALUE = 7.0"},
    ),
    "late import": (
        "d/m.py:case",
        {"d/m.py": "def case():\n import near\n return abs, [near.V]", "near.py": "V = 7.0"},
    ),
    "dataclass": ("m.py:case", {"m.py": DATACLASS + CASE}),
    "module": ("pkg.sub:case", {name[4:]: text for name, text in PACKAGE.items()}),
    "file in a package": ("src/pkg/sub.py:case", PACKAGE),
    "taken name": (
        "d/json.py:case",
        {"d/json.py": "import json\nVALUE = json.loads('7')\n" + CASE},
    ),
    "bom and crlf": ("m.py:case", {"m.py": f"\ufeffVALUE = 7.0\n{CASE}".replace("\n", "\r\n")}),
    "latin-1": (
        "m.py:case",
        {"m.py": f"# coding: latin-1\nVALUE = 7 # é\n{CASE}".encode("latin-1")},
    ),
    "method": ("m.py::A.case", {"m.py": f"VALUE = 7.0\n{CASE}class A:\n case = case"}),
    "script": (
        "m.py:case",
        {
            "m.py": "import argparse\nargparse.ArgumentParser().parse_args()\nVALUE = 7.0\n"
            f"{CASE}if __name__ == '__main__':\n raise SystemExit"
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_targets(run, calls, layout):
    target, files = LAYOUTS[layout]
    for path, text in files.items():
        write(path, text)
    before = sys.path[:], sys.argv[:]
    assert run(target)[::2] == (0, "")
    assert calls == [((7.0,), {})]
    assert (sys.path, sys.argv) == before and sys.modules["json"] is json


@posix
def test_a_drive_letter_is_not_a_separator(refused):
    write(r"C:\work\m.py", CASE)  # Here it is just an odd name.
    target = loading.parse(r"C:\work\m.py:case")
    assert (target.source, target.name) == (r"C:\work\m.py", "case")
    assert "names no function" in refused(r"C:\work\m.py")
    assert "names no function" in refused("C:m.py")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "Name what to check"),
        ("model.py", "'model.py' names no function"),
        ("nothing.py:case", "no file nothing.py"),
        ("no.such:case", "no module no.such"),
        ("./:case", "is a directory"),
        ("model.py:goood", "has no 'goood'. Did you mean 'good'?"),
        ("model.py:jnp", "jnp is of type module, not a function"),
        ("model.py:good --hun", "unrecognized arguments: --hun"),
        ("model.py:good --seed x", "--seed: invalid int value"),
        ("model.py:good --modes up", "modes must be 'rev' or 'fwd'"),
        ("model.py:good --wrt w", "'w' matches no leaf"),
    ],
)
def test_bad_calls(refused, argv, message):
    assert message in refused(*argv.split())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport absent", "raised ModuleNotFoundError at m.py:2: No module named 'absent'"),
        ("\ndef case(:", "raised SyntaxError at m.py:2"),
        ("import sys\nsys.exit(0)", "called sys.exit(0) at m.py:2"),
        ("import json\ndef case():\n json.loads('')", "case() raised JSONDecodeError at m.py:3"),
        ("def case():\n raise OSError('\\na\\nb\\x1b')", "OSError at m.py:2: a b\\x1b"),
        ("def f(x):\n return x @ x\ncase = lambda: (f, [1.0])", "at m.py:2"),
        ("def f(x):\n raise SystemExit\ncase = lambda: (f, [1.0])", "sys.exit() at m.py:2"),
        ("def case(x): ...", "case() is missing a required argument: 'x'"),
        ("def case(): ...", "must return (f, args), not None"),
        ("case = lambda: (abs, 1.0, 2.0)", "not a tuple of 3"),
        ("case = lambda: ((1.0,), abs)", "f is a tuple of 1, not a function"),
        ("case = lambda: (abs, {'w': 1.0})", "For one argument, return f, (x,)"),
    ],
)
@pytest.mark.parametrize("target", ["m.py:case", "m:case"])
def test_faults_in_the_users_code(refused, target, source, message):
    write("m.py", source)
    assert message in refused(target)


def test_traceback(run):
    write("m.py", "def case():\n    return 1 / 0")
    status, _, err = run("m.py:case", "--traceback")
    assert status == 2 and "Traceback" in err and "return 1 / 0" in err


def test_files(run):
    write("m.py", MODEL + "import os\nos.chdir('elsewhere')")
    here = pathlib.Path.cwd()
    os.mkdir("elsewhere")
    status, out, _ = run("m.py:bad", "--json", "a b.json", "--html", "r.html")
    assert status == 1 and out.startswith("wrong")
    assert json.loads((here / "a b.json").read_text())["verdict"] == "wrong"
    page = (here / "r.html").read_text(encoding="ascii")
    assert page.startswith("<!DOCTYPE html>") and "<title>wrong: m.py:bad</title>" in page
    assert not list(here.glob(".*"))


@pytest.mark.parametrize("argv", ["m.py:good --json", "m.py:good --json -", "--json m.py:good"])
def test_json_has_stdout_to_itself(run, calls, argv):
    write("m.py", MODEL + "import os\nprint('python')\nos.write(1, b'native')")
    status, out, err = run(*argv.split())
    assert (status, json.loads(out)["ok"]) == (0, True)
    assert "python" in err and "native" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--json absent/r.json", "there is no directory"),
        ("--html .", "not a directory"),
        ("--html new/", "not a directory"),
        ("--json model.py", "Python source file"),
        ("--json r --html ./r", "--json goes there too"),
        ("--json --html -", "--json goes to stdout too"),
        (f"--json {'x' * 300}", "Cannot write --json"),
    ],
)
def test_outputs_are_refused_before_any_code_runs(refused, flags, message):
    write("m.py", "open('ran', 'w').close()")
    assert message in refused("m.py:case", *flags.split())
    assert sorted(os.listdir()) == ["m.py", "model.py"]


@posix
def test_the_source_is_never_overwritten(refused):
    write("script", MODEL)
    os.symlink("model.py", "link.json")
    assert "the file to be checked" in refused("./script:good", "--html", "script")
    assert "Python source file" in refused("model:good", "--json", "link.json")
    assert pathlib.Path("script").read_text() == pathlib.Path("model.py").read_text() == MODEL


@posix
def test_an_output_keeps_its_link_and_its_mode(run, calls):
    real = write("real.json", "old")
    real.chmod(0o640)
    os.symlink(real, "link.json")
    assert run("model.py:good", "--json", "link.json", "--html", os.devnull)[0] == 0
    assert json.loads(real.read_text())["ok"] and real.stat().st_mode & 0o777 == 0o640
    assert os.path.islink("link.json") and not os.path.isfile(os.devnull)


@pytest.mark.parametrize(("error", "status"), [("ValueError", 2), ("KeyboardInterrupt", 130)])
def test_a_run_cut_short_keeps_the_old_output(run, error, status):
    write("m.py", f"def f(x):\n raise {error}\ncase = lambda: (f, [1.0])")
    old = write("r.json", "old")
    result, _, err = run("m.py:case", "--json", "r.json", "--html", "r.html")
    assert (result, len(err.splitlines()), old.read_text()) == (status, 1, "old")
    assert sorted(os.listdir()) == ["m.py", "model.py", "r.json"]


def test_a_full_disk_keeps_the_old_output(run, calls, monkeypatch):
    def fill(path, *args, **keywords):
        path.write_bytes(b"{")
        raise OSError(28, "No space left on device")

    old = write("r.json", "old")
    monkeypatch.setattr(pathlib.Path, "write_text", fill)
    status, out, err = run("model.py:good", "--json", "r.json")
    assert (status, old.read_text()) == (2, "old") and "No space" in err and out.startswith("pass")
    assert sorted(os.listdir()) == ["model.py", "r.json"]


@posix
@pytest.mark.parametrize(
    ("is_terminal", "variables", "is_coloured"),
    [
        (True, {}, True),
        (True, {"NO_COLOR": ""}, True),
        (True, {"NO_COLOR": "1"}, False),
        (True, {"TERM": "dumb"}, False),
        (False, {}, False),
    ],
)
def test_colour(run, calls, monkeypatch, is_terminal, variables, is_coloured):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert ("\x1b[" in run("model.py:good")[1]) == is_coloured


def test_an_ascii_terminal(monkeypatch):
    write("m.py", MODEL + "case = lambda: (lambda p: hasty(p['重']), [{'重': 1.0}])")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["m.py:case"]) == 1
    out = sys.stdout.buffer.getvalue()
    assert rb"p/\u91cd" in out and b"+/-" in out


def test_as_a_process_with_prints_from_start_to_exit():
    noisy = """
import atexit
atexit.register(print, "at exit")
def f(x):
    jax.debug.print("in f")
    return hasty(x)
case = lambda: (f, [jnp.ones(1)])
"""
    write("m.py", MODEL + noisy)
    done = command("m:case", "--json", "--x64")
    (leaf,) = json.loads(done.stdout)["leaves"]
    assert (done.returncode, leaf["verdict"], leaf["dtype"]) == (1, "wrong", "float64")
    assert b"at exit" in done.stderr


@posix
def test_a_closed_pipe_does_not_change_the_status():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = command("model.py:good", "--html", "r.html", stdout=pipe)
    assert (done.returncode, done.stderr) == (0, b"") and os.path.exists("r.html")


def test_a_file_with_another_ending_is_run_as_python(run):
    write("saved.py.txt", MODEL)
    assert run("saved.py.txt:good")[0] == 0
