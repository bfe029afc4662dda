"""The flag `--jaxcheck-replace`: when the replacement holds, and the summary of what it found."""

import collections
import importlib
from collections.abc import Generator
from typing import Any

import pytest

from jaxcheck._harness import Recheck

# As lists, which xdist can carry back from its workers.
ATTRIBUTE = "jaxcheck_rechecks"
HEADINGS = {
    "hidden": "These pass jax.test_util.check_grads, but not jaxcheck:",
    "skipped": "jaxcheck could not check these, so only jax.test_util.check_grads did:",
}
COUNTED_AS = {
    "confirmed": "passed",
    "hidden": "failed only with jaxcheck",
    "known": "failed with both",
    "skipped": "not rechecked",
}


class Replacer:
    def __init__(self) -> None:
        self._latest: list[Recheck] = []
        self._by_test: list[tuple[str, Recheck]] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        # JAX is imported only now, since a conftest.py may set variables that it reads on import.
        with importlib.import_module("jaxcheck._api.replace").replacing(self._latest.append):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._latest:
            setattr(report, ATTRIBUTE, list(map(list, self._latest)))
            self._latest.clear()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._by_test += [(report.nodeid, Recheck(*x)) for x in getattr(report, ATTRIBUTE, ())]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        text = importlib.import_module("jaxcheck._render.text")
        terminalreporter.section("jaxcheck in place of check_grads")
        for outcome, heading in HEADINGS.items():
            lines = sorted(
                f"  {test}, with {recheck.tolerances}: {recheck.reason}"
                for test, recheck in set(self._by_test)
                if recheck.outcome == outcome
            )
            for line in [heading, *lines] if lines else []:
                terminalreporter.write_line(text.printable(line))
        totals = collections.Counter(recheck.outcome for _, recheck in self._by_test)
        tally = (f"{n:,} {COUNTED_AS[outcome]}" for outcome, n in sorted(totals.items()))
        calls = f"{text.count(totals.total(), 'call')} of check_grads"
        terminalreporter.write_line(f"{calls}: {', '.join(tally)}." if totals else f"{calls}.")
