"""The flag `--jaxcheck-rules`: when rules are listened to and checked, and the table of them."""

import importlib
import os
from collections.abc import Generator
from typing import Any

import pytest

from jaxcheck._harness import RuleRow

# Gravest first. A rule that ran in several workers gets the first of its verdicts.
VERDICTS = (
    *("wrong", "nonfinite", "stopped", "imprecise", "inconclusive", "nonsmooth", "pass"),
    *("surrogate", "no finite call", "only traced", "unreached"),
)
UNCHECKED = VERDICTS[-3:]
COLUMNS = "rule", "place", "calls", "checked", "verdict"


class RuleChecks:
    def __init__(self, config: pytest.Config, seed: int) -> None:
        self._config, self._seed = config, seed
        self._requires_reached = config.getoption("jaxcheck_require_reached")
        self._suite: Any = None
        self._rows: dict[tuple[str, str], RuleRow] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        # JAX is imported only now, since a conftest.py may set variables that it reads on import.
        names = self._config.getoption("jaxcheck_rules")
        packages = [name.strip() for text in names for name in text.split(",")]
        suite = importlib.import_module("jaxcheck._api.suite")
        try:
            self._suite = suite.Suite(
                packages, self._config.getini("jaxcheck_surrogates"), self._seed
            )
        except suite.UsageError as error:
            raise pytest.UsageError(f"--jaxcheck-rules: {error}") from None
        with self._suite.listening():
            result = yield
        if not self._config.getoption("collectonly"):
            self._add(rows := self._suite.rows())
            # As lists, which xdist can carry back from its workers.
            getattr(self._config, "workeroutput", {})["jaxcheck_rules"] = list(map(list, rows))
        return result

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._suite:
            self._suite.recorder.after_test()
            self._suite.recorder.test = nodeid

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._add(
            [RuleRow(*x) for x in getattr(node, "workeroutput", {}).get("jaxcheck_rules", ())]
        )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(self._config, "workerinput")
        if self._failures and session.exitstatus == pytest.ExitCode.OK and not is_worker:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._suite is None or self._config.getoption("collectonly"):
            return
        text = importlib.import_module("jaxcheck._render.text")
        rows = sorted(self._rows.values(), key=lambda x: (VERDICTS.index(x.verdict), x.place))
        cells = [
            (x.name, self._short(x.place), f"{x.calls:,}", str(x.checked), x.verdict) for x in rows
        ]
        lines = text.aligned([COLUMNS, *(tuple(map(text.printable, row)) for row in cells)])
        terminalreporter.section("jaxcheck: custom rules")
        for block in ["\n".join(lines) if rows else "None was found.", *(x.details for x in rows)]:
            if block:
                terminalreporter.write_line(
                    "\n".join(map(text.printable, block.split("\n"))) + "\n"
                )
        if failures := self._failures:
            listed = text.listed([f"{x.name} ({x.verdict})" for x in failures], 6)
            terminalreporter.write_line(text.printable(f"The run fails for {listed}."), red=True)
        if any(row.verdict == "wrong" for row in rows):
            terminalreporter.write_line(
                "A rule that is meant to differ is declared in the setting jaxcheck_surrogates."
            )

    @property
    def _failures(self) -> list[RuleRow]:
        failing = "wrong", *(UNCHECKED if self._requires_reached else ())
        return [row for row in self._rows.values() if row.verdict in failing]

    def _add(self, rows: list[RuleRow]) -> None:
        for row in rows:
            known = self._rows.get((row.name, row.place), row._replace(calls=0, checked=0))
            worst = min(known, row, key=lambda x: VERDICTS.index(x.verdict))
            totals = {"calls": known.calls + row.calls, "checked": known.checked + row.checked}
            self._rows[row.name, row.place] = worst._replace(**totals)  # type: ignore[arg-type]

    def _short(self, place: str) -> str:
        """From the root of the run, or of the installed packages."""
        place = place.removeprefix(os.path.realpath(self._config.rootpath) + os.sep)
        return place.rpartition(f"site-packages{os.sep}")[2]
