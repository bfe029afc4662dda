"""The main entry points: `check`, `assert_grads` and `Checker`."""

from collections.abc import Callable
from typing import Any, Unpack

from jaxcheck._engine.nearby import with_nearby
from jaxcheck._engine.orders import prepare
from jaxcheck._engine.sweep import Sweeper
from jaxcheck._errors import GradientError
from jaxcheck._evaluate.devices import Precision
from jaxcheck._evaluate.session import environment
from jaxcheck._harness import entry_point
from jaxcheck._inputs.options import OptionKeywords, parse_options
from jaxcheck._report import Report

# A Checker may spend as long compiling as that saves over this many calls.
EXPECTED_CALLS = 20


class Checker:
    """A check that is traced and compiled once, and then run at many points.

    Like `jax.jit`, it traces again for arguments of other shapes or dtypes, and it does not see
    later changes to values that `f` closes over. It spends longer compiling where that pays over
    20 calls.

    Args:
        f: The function to check.
        *example_args: Arguments like those that it will be called with.
        **options: The fields of `Options`.

    Example:
        >>> import jax.numpy as jnp, jaxcheck
        >>> checker = jaxcheck.Checker(jnp.tanh, jnp.zeros(3))
        >>> all(checker(jnp.full(3, x)) for x in (0.5, -2.0))
        True
    """

    def __init__(
        self, f: Callable[..., Any], /, *example_args: Any, **options: Unpack[OptionKeywords]
    ) -> None:
        self._options = parsed = parse_options(options)
        with environment(parsed, example_args, Precision.OF_DEVICE):
            points = EXPECTED_CALLS * parsed.points
            self._compositions, arguments = prepare(f, example_args, parsed, points)
            self._compositions.session.traced(arguments)
        self._sweeper = Sweeper(f, self._compositions, parsed)

    @entry_point
    def __call__(self, *args: Any) -> Report:
        with environment(self._options, args, Precision.OF_DEVICE):
            arguments = self._compositions.session.arguments(args)
            report = self._compositions.check(arguments)
            return with_nearby(report, self._sweeper, arguments, self._options)


@entry_point
def check(f: Callable[..., Any], /, *args: Any, **options: Unpack[OptionKeywords]) -> Report:
    """Check the gradient of `f` at `args` against finite differences.

    Args:
        f: Any function that JAX can differentiate. It may return an array or a pytree.
        *args: Its arguments. Float and complex leaves are checked; the rest are held fixed.
        **options: The fields of `Options`. None is needed for any dtype or scale.

    Returns:
        A `Report`, which is true if the gradient can be trusted.

    Raises:
        UsageError: If the call itself is at fault.

    Example:
        >>> import jax.numpy as jnp, jaxcheck
        >>> report = jaxcheck.check(lambda w: jnp.sum(jnp.tanh(w) ** 2), jnp.array([0.3, -1.2]))
        >>> print(report.verdict)
        pass
    """
    parsed = parse_options(options)
    with environment(parsed, args, Precision.OF_DEVICE):
        compositions, arguments = prepare(f, args, parsed, parsed.points)
        report = compositions.check(arguments)
        return with_nearby(report, Sweeper(f, compositions, parsed), arguments, parsed)


def assert_grads(f: Callable[..., Any], /, *args: Any, **options: Unpack[OptionKeywords]) -> Report:
    """Like `check`, but raise `GradientError`, with the report as its message, unless it is ok."""
    __tracebackhide__ = True
    report = check(f, *args, **options)
    if not report.ok:
        raise GradientError(report)
    return report
