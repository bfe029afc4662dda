"""The entry point `compare`: one implementation against another."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

from jaxcheck._engine import nearby, undeclared
from jaxcheck._engine.against_reference import compared, of_values
from jaxcheck._engine.references import Sides
from jaxcheck._errors import UsageError
from jaxcheck._evaluate.foreign import TorchReference
from jaxcheck._evaluate.session import environment
from jaxcheck._harness import entry_point
from jaxcheck._inputs import trees
from jaxcheck._inputs.options import OptionKeywords, Options, parse_options
from jaxcheck._report import Report, Verdict

_ONLY_VALUES = "The arguments hold no floats, so only the values were compared."


@entry_point
def compare(
    f: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *args: Any,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Compare the values and the VJPs of `f` with those of a plain implementation.

    Where they disagree, the report names the line of `f` at which the two part, and finite
    differences decide which gradient is off. Rounding may cost `f` only a few times what it costs a
    reference in JAX.

    Args:
        f: The implementation under test, such as a kernel with a hand-written rule.
        reference: A function of the same arguments that should give the same outputs. It may be
            written in JAX or NumPy, or come from `from_torch`.
        *args: The arguments of both. If they hold no floats, only the values are compared.
        **options: The fields of `Options`. By default, tolerances follow the dtypes.

    Returns:
        A `Report` with a leaf for each input, and after those, one for each output.
    """
    parsed = parse_options(options, "compare", without=("grad", "modes", "order", "surrogates"))
    for name, function in ("f", f), ("reference", reference):
        if not callable(function):
            raise UsageError(f"{name} must be a function, not {type(function).__name__}.")
    with environment(parsed, args):
        if args and not any(item.is_inexact for item in trees.call_tree(args, None).items):
            return _without_floats(f, reference, args, parsed)
        sides = Sides(f, reference, parsed)
        arguments = sides.ours.arguments(args)

        def recheck(options: Options) -> list[Verdict]:
            other = Sides(f, reference, options)
            return [x.verdict for x in other.use(other.ours.arguments(args), compared).leaves]

        report = undeclared.with_hints(
            sides.use(arguments, compared), f, arguments, parsed, recheck
        )
        return nearby.one_by_one(
            report, lambda args: sides.use(sides.ours.arguments(args), compared), arguments, parsed
        )


def _without_floats(
    f: Callable[..., Any], reference: Callable[..., Any], args: tuple[Any, ...], options: Options
) -> Report:
    """As for two models that hold their own weights, and take token ids."""
    if options.points > 1:
        raise UsageError("points moves the float arguments, and there are none. Leave it out.")
    sides = Sides(_given_a_float(f), _given_a_float(reference), dataclasses.replace(options, wrt=0))
    report: Report = sides.use(sides.ours.arguments((0.0, *args)), of_values)
    return dataclasses.replace(report, notes=(*report.notes, _ONLY_VALUES))


def _given_a_float(function: Callable[..., Any]) -> Callable[..., Any]:
    """The engine needs a leaf, which may be one that nothing reads."""
    if isinstance(function, TorchReference):
        return TorchReference(_given_a_float(function.function))
    return lambda _, *args, **kwargs: function(*args, **kwargs)
