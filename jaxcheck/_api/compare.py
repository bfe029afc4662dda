"""The entry point `compare`: one implementation against another."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from jaxcheck._engine import undeclared
from jaxcheck._engine.against_reference import compared
from jaxcheck._errors import UsageError
from jaxcheck._evaluate.program import Program
from jaxcheck._evaluate.session import Session, environment
from jaxcheck._harness import entry_point
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import ONE_DERIVATIVE, OptionKeywords, Options, parse_options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._report import Report, Verdict
from jaxcheck._verify.measure import cotangents
from jaxcheck._verify.problem import Problem


@entry_point
def compare(
    f: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *args: Any,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Compare the values and the VJPs of `f` with those of a plain implementation.

    Where the gradients disagree, finite differences decide which side is off. Rounding may cost `f`
    only a few times what it costs the reference.

    Args:
        f: The implementation under test, such as a kernel with a hand-written rule.
        reference: A function of the same arguments that should give the same outputs.
        *args: The arguments of both.
        **options: The fields of `Options`. By default, tolerances follow the dtypes.

    Returns:
        A `Report` with a leaf for each input, and after those, one for each output.
    """
    parsed = parse_options(options, "compare", without=(*ONE_DERIVATIVE, "surrogates"))
    with environment(parsed, args):
        report, arguments = _compared(f, reference, args, parsed)

        def recheck(options: Options) -> list[Verdict]:
            return [leaf.verdict for leaf in _compared(f, reference, args, options)[0].leaves]

        return undeclared.with_hints(report, f, arguments, parsed, recheck)


def _compared(
    f: Callable[..., Any], reference: Callable[..., Any], args: Sequence[Any], options: Options
) -> tuple[Report, Arguments]:
    ours, theirs = Session(f, options), Session(reference, options)
    Arguments(reference, args, wrt=options.wrt)  # Refuses a reference that is not a function.
    arguments = ours.arguments(args)

    def with_ours(first: Program) -> Report:
        def with_theirs(second: Program) -> Report:
            _require_same_outputs(first.outputs, second.outputs)
            problem = cotangents.problem_for(first, arguments.point(), options)
            return compared(problem, Problem(second, problem.points, problem.cotangent, options))

        return theirs.use(arguments, with_theirs)

    return ours.use(arguments, with_ours), arguments


def _require_same_outputs(ours: list[Leaf], theirs: list[Leaf]) -> None:
    described = [[(y.name, y.shape, y.is_complex) for y in side] for side in (ours, theirs)]
    if described[0] != described[1]:
        first, second = (
            ", ".join(f"{y.name} {y.dtype}{list(y.shape)}" for y in side) for side in (ours, theirs)
        )
        raise UsageError(
            f"f returns {first}, but the reference returns {second}. "
            "Make both return the same structure and shapes."
        )
