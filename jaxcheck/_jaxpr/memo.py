"""Remembering what was worked out from an equation, for just as long as the equation lives."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Parameters(dict[str, Any]):
    """An equation's own parameters. Unlike the equation, they can be given more to hold."""

    def __init__(self, eqn: Any) -> None:
        super().__init__(eqn.params)
        self.eqn = eqn
        self.results: dict[Callable[..., Any], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def per_equation(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """A cache. An equation has no weak references, and a strong one would keep the user's data."""

    @functools.wraps(function)
    def lookup(eqn: Any) -> Result:
        if getattr(eqn.params, "eqn", None) is not eqn:
            eqn.params = _Parameters(eqn)
        results = eqn.params.results
        if function not in results:
            results.setdefault(function, function(eqn))
        result: Result = results[function]
        return result

    return lookup
