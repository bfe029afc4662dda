"""The main entry points: `check`, `assert_grads` and `Checker`."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from jaxcheck import _summary
from jaxcheck._blame.diagnose import diagnose
from jaxcheck._errors import GradientError
from jaxcheck._options import OptionKeywords, parse_options
from jaxcheck._report import Report
from jaxcheck._session import Session, environment


class Checker:
    """A check that is traced and compiled once, and then run at many points.

    Like `jax.jit`, it traces again for arguments of other shapes or dtypes, and it does not see
    later changes to values that `f` closes over.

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
        self._options = parse_options(options)
        self._session = Session(f, self._options)
        with environment(self._options):
            self._session.traced(self._session.arguments(example_args))

    def __call__(self, *args: Any) -> Report:
        with environment(self._options):
            return _run(self._session, args)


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
    with environment(parsed):
        return _run(Session(f, parsed), args)


def assert_grads(f: Callable[..., Any], /, *args: Any, **options: Unpack[OptionKeywords]) -> Report:
    """Like `check`, but raise `GradientError`, with the report as its message, unless it is ok."""
    __tracebackhide__ = True
    report = check(f, *args, **options)
    if not report.ok:
        raise GradientError(report)
    return report


def _run(session: Session, args: Sequence[Any]) -> Report:
    examination = session.examine(session.arguments(args))
    return _summary.report(examination, diagnose(examination))
