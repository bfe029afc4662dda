"""The jaxpr of one run of a function that cannot be traced, since it looks at its values.

Each operation is both computed and staged, so Python takes the branches of the user's own run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace, set_current_trace, take_current_trace

from jaxcheck._jaxpr.structure import Jaxpr, Value


def recorded(
    function: Callable[..., list[Value]], inputs: Sequence[Value], *, may_leave_jax: bool
) -> Jaxpr:
    """Record the function at these inputs.

    Args:
        may_leave_jax: Whether NumPy may take a value. What it makes of that becomes a constant.
    """

    def staged(*tracers: Value) -> list[Value]:
        with take_current_trace() as staging:
            recorder = _Recorder(staging, may_leave_jax)
        with set_current_trace(recorder):
            results = function(*(_Known(recorder, *x) for x in zip(inputs, tracers, strict=True)))
        return [x.staged if isinstance(x, _Known) else x for x in results]

    return jax.make_jaxpr(staged)(*inputs)


class _Known(jax.core.Tracer):  # type: ignore[type-arg]
    """A staged array whose value is known too."""

    def __init__(self, trace: "_Recorder", value: Value, staged: Value) -> None:
        super().__init__(trace, jax.typeof(staged))
        self.value, self.staged, self._may_leave_jax = value, staged, trace.may_leave_jax

    def to_concrete_value(self) -> Value:
        return self.value

    def full_lower(self) -> Value:
        """One that the function has kept, as in a running mean, later acts as its value."""
        return self if isinstance(find_top_trace([]), _Recorder) else self.value

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.value if self._may_leave_jax else self.staged).__array__(*args, **kwargs)


class _Recorder(jax.core.Trace):
    def __init__(self, staging: Any, may_leave_jax: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._staging, self.may_leave_jax = staging, may_leave_jax

    def stage_value(self, value: Value) -> Value:
        with jax.core.eval_context():
            return value if isinstance(value, jax.Array) else jax.device_put(value)

    def process_primitive(self, primitive: Any, args: Sequence[Value], params: Any) -> Any:
        with set_current_trace(self._staging):
            staged = primitive.bind(*(getattr(x, "staged", x) for x in args), **params)
        with jax.core.eval_context():
            values = primitive.bind(*(getattr(x, "value", x) for x in args), **params)
        return jax.tree.map(lambda *pair: _Known(self, *pair), values, staged)

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        """Any derivative has been taken by now, so the rule is not needed."""
        with set_current_trace(self):
            return function.call_wrapped(*rest[-1])

    process_custom_vjp_call = process_custom_jvp_call
