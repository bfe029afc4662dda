"""What the plugin asks of jaxcheck for `--jaxcheck-rules`: to listen, and then to judge."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator, Sequence

import jax

from jaxcheck._api.check import check
from jaxcheck._errors import UsageError, one_line
from jaxcheck._harness import RuleRow
from jaxcheck._inputs import trees
from jaxcheck._jaxpr import intercept, listen
from jaxcheck._report import Report, Verdict, rank
from jaxcheck._suite import inventory
from jaxcheck._suite.inventory import Written
from jaxcheck._suite.recorder import Call, Key, Record, Recorder


class Suite:
    """The rules of some packages.

    Args:
        surrogates: Names or globs of rules that are meant to differ. `name:argument` leaves out
            one argument only.
    """

    def __init__(self, packages: Sequence[str], surrogates: Sequence[str], seed: int) -> None:
        self._surrogates, self._seed = [x.partition(":")[::2] for x in surrogates], seed
        files = []
        for package in packages:
            if not (found := inventory.files(package)):
                raise UsageError(f"there is no package or module {package!r} on Python's path.")
            files += [file.resolve() for file in found]
        self._written = [rule for file in dict.fromkeys(files) for rule in inventory.written(file)]
        self.recorder = Recorder(set(map(str, files)), seed)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with intercept.handling(self.recorder):
            yield

    def rows(self) -> list[RuleRow]:
        """A row for each rule that was called, and one for each other in the source."""
        with contextlib.suppress(Exception):  # A test may have left a callback that fails.
            jax.effects_barrier()
        rows, reached = [], set()
        for key, record in self.recorder.records.items():
            reached.add(rule := self._in_source(key))
            rows.append(self._judged(rule, record))
        return rows + [self._judged(x, Record()) for x in self._written if x not in reached]

    def _in_source(self, key: Key) -> Written:
        """Two rules may share a function, so the place of the derivative counts first."""
        function, derivative = ((os.path.realpath(x.file or ""), x.line) for x in key)

        def fit(rule: Written) -> tuple[bool, bool]:
            return (
                rule.file == derivative[0] and derivative[1] in rule.rules,
                rule.file == function[0] and function[1] in rule.function,
            )

        if self._written and any(fit(best := max(self._written, key=fit))):
            return best
        place = key.function if key.function.file else key.derivative
        return Written(place.function, place.file or "", place.line or 0, frozenset(), frozenset())

    def _judged(self, rule: Written, record: Record) -> RuleRow:
        row = RuleRow(rule.name, f"{rule.file}:{rule.line}", record.count, 0, "unreached", "")
        declared = [x for name, x in self._surrogates if fnmatch.fnmatchcase(rule.name, name)]
        if "" in declared:
            return row._replace(verdict="surrogate")
        found: list[tuple[Report, str]] = []
        for call in record.sample:
            if (report := self._checked(call, declared)) is not None:
                found.append((report, call.test))
                if report.verdict == Verdict.WRONG:
                    break
        if not found:
            verdict = "no finite call" if record.sample else "only traced"
            return row._replace(verdict=verdict) if record.count else row
        report, test = min(found, key=lambda pair: _gravity(pair[0]))
        verdict = "wrong" if _gravity(report) < 0 else str(report.verdict)
        details = "" if report.ok else f"On inputs from {test}, {rule.name} is {report}"
        return row._replace(checked=len(found), verdict=verdict, details=details)

    def _checked(self, call: Call, left_out: list[str]) -> Report | None:
        """None if the call has no float to differentiate, or no finite value."""
        function = call.function
        with jax.enable_x64(call.is_x64):
            args = jax.tree.map(listen.restored, call.args)
            names = trees.argument_names(function, len(args))
            fixed = {*function.nondiff_argnums, *(n for n, x in enumerate(names) if x in left_out)}
            floats = {
                n: [x for x in trees.flatten(args[n]).items if x.is_inexact]
                for n in range(len(args))
                if n not in fixed
            }
            # A Python number beside an array is a setting, such as an epsilon.
            wrt = [n for n, items in floats.items() if any(x.is_array for x in items)]
            if not (wrt := wrt or [n for n, items in floats.items() if items]):
                return None
            try:
                values = [x.value for x in trees.flatten(function(*args)).items if x.is_inexact]
                if not all(jax.numpy.isfinite(x).all() for x in values):
                    return None
                return check(function, *args, wrt=wrt, seed=self._seed, progress=False)
            except Exception as error:
                return Report(
                    (), notes=(f"jaxcheck could not check it alone ({one_line(error)}).",)
                )


def _gravity(report: Report) -> int:
    """Only a wrong rule fails the run, so no other verdict may hide that."""
    return -1 if any(x.verdict == Verdict.WRONG for x in report.leaves) else rank(report.verdict)
