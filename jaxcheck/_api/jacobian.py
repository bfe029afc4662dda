"""The entry points `check_jacobian` and `check_hessian`: every entry, one row at a time."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

import jax
import numpy as np

from jaxcheck._api import numerical_grad
from jaxcheck._errors import UsageError
from jaxcheck._evaluate.derivative import Absent, Derivative, Given, Reverse
from jaxcheck._evaluate.program import Program
from jaxcheck._evaluate.session import Session, environment
from jaxcheck._explain import summary
from jaxcheck._explain.culprits.diagnose import diagnose
from jaxcheck._harness import entry_point
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.options import OptionKeywords, Options, parse_options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._numerics.arrays import Floats
from jaxcheck._render import text
from jaxcheck._report import Culprit, LeafReport, Report, Verdict
from jaxcheck._verify.driver import Examination, examine, examine_call
from jaxcheck._verify.measure.finding import Finding
from jaxcheck._verify.problem import Problem

# Each entry costs two evaluations, and each row a small check of its own.
MOST_ENTRIES, MOST_ROWS = 1_000_000, 10_000
_UNUSED = ("cotangent", "method", "modes", "order", "points")


@entry_point
def check_jacobian(
    f: Callable[..., Any],
    /,
    *args: Any,
    jacobian: Callable[..., Any] | None = None,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Check every entry of the Jacobian of `f`.

    Args:
        f: The function. With `jacobian` it may be plain NumPy.
        *args: Its arguments.
        jacobian: Your own, checked in place of autodiff. It returns what `jax.jacrev(f)` would.
        **options: The fields of `Options`.

    Returns:
        A `Report` with a leaf for each output component and input leaf. The index of a mismatch
        is that of the output followed by that of the input.

    Raises:
        UsageError: If there are more than 1,000,000 entries or 10,000 rows.
    """
    parsed = parse_options(options, "check_jacobian", without=(*_UNUSED, "grad"))
    with environment(parsed, args):
        session = Session(f, parsed, _given(jacobian, "jacobian"))
        return _check_rows(session, session.arguments(args), parsed, "Jacobian")[0]


@entry_point
def check_hessian(
    f: Callable[..., Any],
    /,
    *args: Any,
    hessian: Callable[..., Any] | None = None,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Check every entry of the Hessian of a real scalar function, and its symmetry.

    The Hessian is compared with differences of the gradient, which is itself checked first.

    Args:
        f: The function. With `hessian` it may be plain NumPy; `grad` then makes the check faster.
        *args: Its arguments.
        hessian: Your own, checked in place of autodiff. It returns what `jax.hessian(f)` would.
        **options: The fields of `Options`.

    Returns:
        A `Report` with a leaf for each row and input leaf, and a last one for symmetry. If the
        gradient is at fault, the report is that of the gradient.

    Raises:
        UsageError: If there are more than 1,000 coordinates.
    """
    parsed = parse_options(options, "check_hessian", without=(*_UNUSED, "surrogates"))
    with environment(parsed, args):
        is_autodiff = hessian is None and parsed.grad is None
        if parsed.constraints and not is_autodiff:
            raise UsageError(
                "check_hessian takes constraints only for JAX's own derivatives. "
                "For yours, use check_jacobian on your gradient, with jacobian= and constraints=."
            )
        plain = Session(f, parsed, Reverse() if is_autodiff else Absent())
        arguments = plain.arguments(args)
        size = sum(leaf.coordinates for leaf in arguments.leaves)
        _require_small("Hessian", size, size)
        plain.use(arguments, _require_real_scalar)
        gradient, first = _gradient(f, arguments, plain, may_estimate=hessian is not None)
        if first is not None and not first.ok:
            note = "The gradient itself is at fault, so the Hessian was not checked."
            report = summary.report(first, diagnose(first))
            return dataclasses.replace(report, notes=(note, *report.notes))

        derivative = _given(hessian, "hessian")
        if isinstance(theirs := derivative, Given):

            def by_row(*args: Any, **kwargs: Any) -> Any:
                result = theirs.evaluate(arguments, *arguments.take(args, kwargs))
                return theirs.split(result, arguments, 0)

            derivative = Given(by_row, "hessian")
        parsed = dataclasses.replace(parsed, has_aux=False, constraints=None)
        session = Session(gradient, parsed, derivative)
        outer = copy.copy(arguments)
        outer.constraints = {}  # The gradient applies them itself.
        names = [f"d/d {leaf.name}" for leaf in arguments.leaves]
        report, rows = _check_rows(session, outer, parsed, "Hessian", names)
        return dataclasses.replace(report, leaves=(*report.leaves, _symmetry(rows)))


def _given(derivative: Callable[..., Any] | None, option: str) -> Derivative:
    if derivative is not None and not callable(derivative):
        raise UsageError(
            f"{option} must be a function of the same arguments as f, not an array or value."
        )
    return Reverse() if derivative is None else Given(derivative, option)


def _gradient(
    f: Callable[..., Any], arguments: Arguments, plain: Session, *, may_estimate: bool
) -> tuple[Callable[..., list[Any]], Examination | None]:
    """The gradient, as a list over the checked leaves, and its own check if it needs one."""
    options = plain.options
    call = FlatCall(f, arguments, has_aux=options.has_aux)
    if options.grad is not None:
        given = Given(options.grad, "grad")

        def by_hand(*args: Any, **kwargs: Any) -> list[Any]:
            result = given.evaluate(arguments, *arguments.take(args, kwargs))
            return given.split(result, arguments, 0, has_aux=options.has_aux)

        return by_hand, examine_call(Session(f, options, given), arguments)

    def by_autodiff(*args: Any, **kwargs: Any) -> list[Any]:
        checked, fixed = arguments.take(args, kwargs)
        return list(jax.grad(lambda checked: call(checked, fixed)[0].sum())(checked))

    def by_differences(*args: Any, **kwargs: Any) -> list[Any]:
        summed = dataclasses.replace(options, cotangent="ones")
        value = numerical_grad.estimate(plain, arguments.like(f, args, kwargs), summed).value
        return [item.value for item in trees.flatten(value).items]

    if not may_estimate:
        return by_autodiff, examine_call(plain, arguments)
    automatic = Session(f, options)
    if arguments.canonical and not isinstance(automatic.traced(arguments), str):
        return by_autodiff, examine_call(automatic, arguments)
    return by_differences, None


def _require_small(what: str, rows: int, columns: int) -> None:
    if rows * columns > MOST_ENTRIES or rows > MOST_ROWS:
        raise UsageError(
            f"This {what} is {rows:,} by {columns:,}; the limit is {MOST_ENTRIES:,} entries and "
            f"{MOST_ROWS:,} rows. Narrow it with wrt, or test it along random directions: "
            "check(f, *args) for first derivatives, and check(f, *args, order=2) for second."
        )


def _require_real_scalar(program: Program) -> None:
    is_scalar = sum(y.coordinates for y in program.outputs) == 1
    if not is_scalar or any(x.is_complex for x in program.leaves):
        raise UsageError(
            "check_hessian needs one real scalar output and real inputs. "
            "For other functions use check(f, *args, order=2)."
        )


def _check_rows(
    session: Session, arguments: Arguments, options: Options, what: str, names: Sequence[str] = ()
) -> tuple[Report, list[Examination]]:
    options = dataclasses.replace(options, method="coordinates", cotangent="random")

    def check(program: Program) -> tuple[Report, list[Examination]]:
        columns = sum(leaf.coordinates for leaf in program.leaves)
        _require_small(what, sum(y.coordinates for y in program.outputs), columns)
        point, leaves, rows = arguments.point(), [], []
        notes: list[str] = []
        culprits: list[Culprit] = []
        diagnosed: set[Verdict] = set()
        for name, index, cotangent in _components(program.outputs, names):
            examination = examine(Problem(program, point, [w[None] for w in cotangent], options))
            verdicts = {finding.verdict for finding in examination.findings}
            culprits += diagnose(examination) if verdicts - diagnosed else []
            diagnosed |= verdicts
            report = summary.report(examination, [])
            leaves += [_as_row(leaf, name, index) for leaf in report.leaves]
            notes += report.notes
            rows += [examination] if what == "Hessian" else []
        causes, said = tuple(dict.fromkeys(culprits)), tuple(dict.fromkeys(notes))
        return Report(tuple(leaves), causes, said, report.reference, report.seed), rows

    return session.use(arguments, check)


def _components(
    outputs: list[Leaf], names: Sequence[str]
) -> Iterator[tuple[str, tuple[int, ...], list[Any]]]:
    """The name, the index and the cotangent of each real output component."""
    for n, output in enumerate(outputs):
        name = names[n] if names else output.name
        parts = {".real": 1, ".imag": -1j} if output.is_complex else {"": 1}
        for index, suffix in itertools.product(np.ndindex(output.shape), parts):
            cotangent = [y.unflatten(np.zeros(y.coordinates)) for y in outputs]
            cotangent[n][index] = parts[suffix]
            yield f"{name}{text.subscript(index)}{suffix}", index, cotangent


def _as_row(leaf: LeafReport, output: str, index: tuple[int, ...]) -> LeafReport:
    worst = tuple(dataclasses.replace(entry, index=index + entry.index) for entry in leaf.worst)
    return dataclasses.replace(leaf, name=f"{output} by {leaf.name}", worst=worst)


def _symmetry(rows: list[Examination]) -> LeafReport:
    """Two entries that mirror each other may differ by the sum of their error budgets."""
    matrix = np.concatenate([np.hstack(row.problem.wide.gradients) for row in rows])
    budgets = np.concatenate([np.hstack(list(map(_budget, row.findings))) for row in rows])
    leaf = Leaf("symmetry", "symmetry", matrix.shape, rows[0].problem.program.leaves[0].dtype)
    words = "is broken: the Hessian differs from its transpose."
    return summary.of_values(leaf, matrix, matrix.T, budgets + budgets.T, words)


def _budget(finding: Finding) -> Floats:
    if finding.comparison is None:
        return np.full(finding.problem.points.values[finding.leaf].shape, np.inf)
    return finding.comparison.budget.total / abs(finding.problem.weight)
