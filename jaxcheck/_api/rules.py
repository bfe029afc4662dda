"""The entry point `check_rules`."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate.lone_rules import RuleCall
from jaxcheck._evaluate.session import Session, environment
from jaxcheck._explain import summary
from jaxcheck._explain.culprits import diagnose, rules
from jaxcheck._explain.culprits.rule_calls import RuleChecker, is_faulty
from jaxcheck._harness import entry_point
from jaxcheck._inputs.options import ONE_DERIVATIVE, OptionKeywords, parse_options
from jaxcheck._jaxpr import hardware
from jaxcheck._report import Report, RuleReports, rank


@entry_point
def check_rules(
    f: Callable[..., Any], /, *args: Any, **options: Unpack[OptionKeywords]
) -> RuleReports:
    """Check every custom derivative rule in `f` alone, on the inputs that it sees there.

    This finds a bad rule that `check` cannot, because a zero weight hides it at this point.
    Rules that are declared in `surrogates` are left out.

    Returns:
        A dict with a report for each rule that ran, under the name of its function: that of its
        worst call. Different rules with one name have their file and line added. The dict is true
        if every rule can be trusted, and so also if none ran. Its `len` tells the two apart.
        It prints as a table, and a report says if only some of its rule's calls were checked.

    Raises:
        UsageError: If `f` cannot be traced, since its rules cannot then be found, or if
            `JAX_PLATFORMS` leaves out the CPU.
    """
    parsed = parse_options(options, "check_rules", without=ONE_DERIVATIVE)
    if hardware.host() is None:
        raise UsageError(
            "check_rules records the inputs of each rule on the CPU, which JAX_PLATFORMS leaves "
            "out. Add cpu to it."
        )
    with environment(parsed, args):
        session = Session(f, parsed)
        arguments = session.arguments(args)
        program = session.traced(arguments)
        if isinstance(program, str):
            session.use(arguments, lambda program: None)  # Let an error of f's own through.
            raise UsageError(
                f"{program}, so its rules cannot be found. Make it acceptable to jax.jit, "
                "or call check on each custom function."
            )
        checker = RuleChecker(program, arguments.point(), parsed)
        reports = collections.defaultdict(list)
        for call in checker.calls:
            # As it is called here, and then with a cotangent for every output.
            for used in dict.fromkeys(map(tuple, [call.used or call.floats, call.floats])):
                report = _check_alone(checker, dataclasses.replace(call, used=list(used)))
                if report is not None:
                    reports[call.name, call.rule.derivative].append(report)
    names = collections.Counter(name for name, _ in reports)
    return RuleReports(
        (
            name if names[name] == 1 else f"{name} ({place.file}:{place.line})",
            _worst(found, program.trace.notes),
        )
        for (name, place), found in reports.items()
    )


def _worst(reports: list[Report], notes: list[str]) -> Report:
    """The gravest report on a rule's places, with what was left out at any of them."""
    notes = notes + [note for report in reports for note in report.notes]
    worst = min(reports, key=lambda report: rank(report.verdict))
    return dataclasses.replace(worst, notes=tuple(dict.fromkeys(notes)))


def _check_alone(checker: RuleChecker, call: RuleCall) -> Report | None:
    # A library's rule that no derivative reaches is of no concern, nor are its own primitives.
    if not call.rule.is_users and (call.rule.is_primitive or not any(call.sources)):
        return None
    # A primitive inside a rule is that rule's kernel, and need have no derivative that works.
    if call.rule.is_primitive and call.is_nested:
        return None
    try:
        result = checker.check(call)
    except Exception as error:
        note = f"jaxcheck could not check the rule of {call.name} alone ({one_line(error)})."
        return Report((), notes=(note,))
    if result is None:
        return None
    if is_faulty(result):
        return summary.report(result, [rules.culprit(checker, call, result)])
    return summary.report(result, diagnose.diagnose(result))
