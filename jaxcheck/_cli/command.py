"""The `jaxcheck` command. JAX is imported late, so that `--help` is quick."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jaxcheck
from jaxcheck._cli import loading, writing
from jaxcheck._cli.writing import STDOUT, Destination
from jaxcheck._errors import UsageError
from jaxcheck._interrupt import INTERRUPTED, leaving_if_stuck
from jaxcheck._render import html, text

if TYPE_CHECKING:
    from jaxcheck._report import Report
    from jaxcheck._sweep_report import Sweep

OK, FAILED, BAD_CALL = 0, 1, 2

_EPILOG = """\
example, for `jaxcheck model.py:case`:

  def case():
      return loss, (params, batch)

exit status: 0 if the gradient is ok, 1 if the check failed, 2 if it could not be run."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    flags = argparse.Namespace(traceback=False)
    try:
        try:
            _parse(argv, flags)
        except SystemExit:  # After --help or --version.
            return OK
        if argv is not None or threading.current_thread() is not threading.main_thread():
            return _run(flags, owns_process=argv is None)
        with leaving_if_stuck(lambda: _complain("interrupted", False)):
            return _run(flags, owns_process=True)
    except KeyboardInterrupt:
        _complain("interrupted", flags.traceback)
        return INTERRUPTED
    except UsageError as error:
        _complain(f"error: {error}", flags.traceback)
    except Exception as error:  # Python's own status for it, 1, would read as a failed check.
        _complain(f"error: {loading.describe(error)}", flags.traceback)
    finally:
        writing.settle()
    return BAD_CALL


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See jaxcheck --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jaxcheck",
        usage="%(prog)s TARGET [options]",
        description="Check the gradient of a JAX function against finite differences.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # A later flag could make an abbreviation ambiguous.
    )
    add = parser.add_argument
    add(
        "target",
        nargs="?",
        metavar="TARGET",
        help="path/to/file.py:name or package.module:name, where name() returns (f, args)",
    )
    add("--version", action="version", version=f"jaxcheck {_version()}")
    add(
        "--step",
        action="store_true",
        dest="is_step",
        help="f is a train step: check what it hands to optax",
    )
    add("--loss", metavar="OUTPUT", help="with --step, the name or position of its loss")
    add("--hunt", action="store_true", help="look for a point where the gradient fails")
    add(
        "--vary",
        action="extend",
        type=_names,
        metavar="WHAT",
        help="hunt, varying all, or any of values,integers,shapes,transforms (default: values)",
    )
    add("--x64", action="store_true", help="enable float64 in JAX before TARGET is imported")

    add = parser.add_argument_group("options of the check").add_argument
    add(
        "--wrt",
        action="append",
        type=_selector,
        metavar="LEAF",
        help="an argument's position, a leaf's name or a glob; may be repeated (default: all)",
    )
    add("--has-aux", action="store_true", default=None, help="f returns (output, aux)")
    add(
        "--method",
        choices=("auto", "coordinates", "directions"),
        help="every element, or a few random directions in each leaf (default: auto)",
    )
    add("--modes", type=_names, metavar="MODES", help="any of rev,fwd,lin (default: rev)")
    add("--order", type=int, metavar="N", help="the highest derivative to check (default: 1)")
    add("--points", type=int, metavar="N", help="points to check, or with --hunt, the most to try")
    add("--widen", choices=("float32",), help="take the differences in float32, not in float64")
    add(
        "--stop-gradient",
        choices=("report", "freeze"),
        help="freeze accepts stop_gradient as deliberate (default: report)",
    )
    add(
        "--surrogate",
        action="append",
        dest="surrogates",
        metavar="RULE",
        help="the name or glob of a rule that is meant to differ; may be repeated",
    )
    add(
        "--constraint",
        action="append",
        dest="constraints",
        type=_constraint,
        metavar="LEAF=SET",
        help="the set that a leaf lies on, such as cov=positive_definite; may be repeated",
    )
    add("--rtol", type=float, metavar="X", help="relative tolerance (default: automatic)")
    add("--atol", type=float, metavar="X", help="absolute tolerance (default: automatic)")
    add("--native-rtol", type=float, metavar="X", help="native error allowed (default: automatic)")
    add("--seed", type=int, metavar="N", help="seeds every random choice (default: 0)")

    add = parser.add_argument_group("output").add_argument
    add("--json", nargs="?", const=STDOUT, metavar="PATH", help="write JSON; alone or -, to stdout")
    add("--html", metavar="PATH", help="write a self-contained page; with -, to stdout")
    add("--traceback", action="store_true", help="show the traceback of an error")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("jaxcheck")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed, so its version is unknown)"


def _selector(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _constraint(text: str) -> tuple[int | str, str]:
    leaf, _, kind = text.rpartition("=")
    if not leaf:
        raise argparse.ArgumentTypeError(f"write LEAF=SET, such as cov=symmetric, not {text!r}")
    return _selector(leaf), kind


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _parse(argv: Sequence[str] | None, flags: argparse.Namespace) -> None:
    parser = _parser()
    parser.parse_args(argv, flags)
    if flags.target is None and loading.looks_like_one(flags.json or ""):
        flags.target, flags.json = flags.json, STDOUT  # As in `jaxcheck --json model.py:case`.
    if flags.target is None:
        parser.error("Name what to check, as path/to/file.py:name or package.module:name")
    if flags.is_step and (flags.hunt or flags.vary):
        parser.error("--step checks one call, and cannot be combined with --hunt or --vary")
    if flags.loss is not None and not flags.is_step:
        parser.error("--loss names an output of a train step, so it needs --step")


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    """Only those that were given, so that each default has one home."""
    given = {name: value for name, value in vars(flags).items() if value is not None}
    given |= {"constraints": dict(flags.constraints)} if flags.constraints else {}
    return {x.name: given[x.name] for x in dataclasses.fields(jaxcheck.Options) if x.name in given}


def _run(flags: argparse.Namespace, *, owns_process: bool) -> int:
    target = loading.parse(flags.target)
    paths = {"--json": flags.json, "--html": flags.html}
    outputs = {flag: Destination(flag, path) for flag, path in paths.items() if path is not None}
    writing.require_distinct(list(outputs.values()), target.file)
    is_piped = any(output.is_stdout for output in outputs.values())
    if flags.x64:
        _enable_x64()
    with writing.stdout_reserved(owns_process) if is_piped else contextlib.nullcontext():
        result, text = _check(target, flags)
    if not is_piped:
        writing.show(text, result.verdict)
    if output := outputs.get("--json"):
        output.write(json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n")
    if output := outputs.get("--html"):
        output.write(html.page(result._repr_html_(), f"{result.verdict}: {flags.target}"))
    return OK if result.ok else FAILED


def _check(target: loading.Target, flags: argparse.Namespace) -> tuple[Report | Sweep, str]:
    with loading.loaded(target) as (f, args), loading.blaming("The check"):
        result: Report | Sweep
        if flags.is_step:
            result = jaxcheck.check_step(f, *args, loss=flags.loss, **_options(flags))
        elif flags.hunt or flags.vary:
            result = jaxcheck.hunt(f, *args, vary=flags.vary or "values", **_options(flags))
        else:
            result = jaxcheck.check(f, *args, **_options(flags))
        if not isinstance(result, jaxcheck.Report) and (flags.json or flags.html):
            _ = result.worst  # Made on demand, by running the user's code, which may print.
        text = str(result)
        importlib.import_module("jax").effects_barrier()  # jax.debug.print may lag behind.
    return result, text


def _enable_x64() -> None:
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_enable_x64", True)
    else:  # The target may set variables of its own before it imports JAX.
        os.environ["JAX_ENABLE_X64"] = "1"


def _complain(message: str, with_traceback: bool) -> None:
    if sys.stderr is None:
        return
    with contextlib.suppress(OSError, ValueError):  # With stderr gone, the status must do.
        if with_traceback:
            traceback.print_exc()
        print(f"jaxcheck: {text.printable(message)}", file=sys.stderr)
