"""The pytest plugin: a seed for the run, failed reports in full, and a closing summary.

It is loaded in every run, so unless a flag needs them it imports neither JAX nor NumPy.
"""

import argparse
import collections
import os
from collections.abc import Generator
from typing import Any

import pytest

from jaxcheck import _harness
from jaxcheck._pytest_replace import Replacer
from jaxcheck._pytest_rules import RuleChecks

MOST_REPORTS_SHOWN = 3
# Reports keep attributes that they do not know, and xdist carries those back from its workers.
ATTRIBUTE = "jaxcheck_verdicts"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("jaxcheck").addoption(
        "--jaxcheck-seed",
        type=_seed,
        default=0,
        metavar="SEED",
        help="the seed of gradient checks that name none: an integer, or 'random' (default: 0)",
    )
    parser.getgroup("jaxcheck").addoption(
        "--jaxcheck-replace",
        action="store_true",
        help="send calls of jax.test_util.check_grads to jaxcheck, without their tolerances",
    )
    parser.getgroup("jaxcheck").addoption(
        "--jaxcheck-rules",
        action="append",
        metavar="PACKAGE",
        help="check this package's custom rules on the inputs that the tests give them",
    )
    parser.getgroup("jaxcheck").addoption(
        "--jaxcheck-require-reached",
        action="store_true",
        help="with --jaxcheck-rules, fail if a rule got no inputs to be checked on",
    )
    parser.addini(
        "jaxcheck_surrogates",
        "rules that are meant to differ from the derivative, as NAME or NAME:ARGUMENT",
        type="args",
    )


def pytest_configure(config: pytest.Config) -> None:
    worker = getattr(config, "workerinput", {})
    recorder = Recorder(worker.get("jaxcheck_seed", config.getoption("jaxcheck_seed")))
    config.pluginmanager.register(recorder, "jaxcheck-recorder")
    previous, _harness.current = _harness.current, _harness.Harness(recorder.seed, recorder.record)
    config.add_cleanup(lambda: setattr(_harness, "current", previous))
    if config.getoption("jaxcheck_replace"):
        config.pluginmanager.register(Replacer(), "jaxcheck-replacer")
    if config.getoption("jaxcheck_rules"):
        config.pluginmanager.register(RuleChecks(config, recorder.seed), "jaxcheck-rules")
    elif config.getoption("jaxcheck_require_reached"):
        raise pytest.UsageError("--jaxcheck-require-reached needs --jaxcheck-rules=PACKAGE.")


class Recorder:
    """Collects the results of the checks that each test runs."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._verdicts: list[str] = []
        self._failures: list[Any] = []
        self._totals: collections.Counter[str] = collections.Counter()

    def record(self, result: Any) -> None:
        self._verdicts.append(str(result.verdict))
        if not result.ok:
            self._failures = [*self._failures[1 - MOST_REPORTS_SHOWN :], result]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["jaxcheck_seed"] = self.seed

    def pytest_runtest_logstart(self) -> None:
        self._failures = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        report = yield
        if self._verdicts:
            setattr(report, ATTRIBUTE, self._verdicts)
            self._verdicts = []
        if report.failed and self._failures and hasattr(report.longrepr, "addsection"):
            raised = getattr(call.excinfo and call.excinfo.value, "report", None)
            # A bare `assert check(...)` shows only the start of the report.
            texts = [str(result) for result in self._failures if result is not raised]
            seed = self._failures[-1].seed
            how = f"--jaxcheck-seed={seed}" if seed == self.seed else f"seed={seed}"
            report.longrepr.addsection("jaxcheck", "\n\n".join([*texts, f"Repeat with {how}"]))
            self._failures = []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._totals.update(getattr(report, ATTRIBUTE, ()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if total := self._totals.total():
            tally = ", ".join(f"{n:,} {verdict}" for verdict, n in self._totals.most_common())
            checks = f"{total:,} check{'s' * (total != 1)}"
            terminalreporter.write_line(
                f"jaxcheck: {checks}: {tally} (--jaxcheck-seed={self.seed})"
            )


def _seed(text: str) -> int:
    if text == "random":
        return int.from_bytes(os.urandom(3))
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(
            f"must be an integer, 0 or more, or 'random', not {text!r}"
        )
    return int(text)
