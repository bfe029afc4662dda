"""The two sides of a comparison as problems, whatever the reference is written in."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate import foreign
from jaxcheck._evaluate.derivative import Derivative
from jaxcheck._evaluate.eager import EagerProgram
from jaxcheck._evaluate.program import Program, first
from jaxcheck._evaluate.session import Session
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.precision import double_dtype
from jaxcheck._jaxpr.structure import Value
from jaxcheck._verify.measure import cotangents
from jaxcheck._verify.problem import Problem


class Sides:
    """Keeps what was compiled for both, for further points."""

    def __init__(
        self, f: Callable[..., Any], reference: Callable[..., Any], options: Options
    ) -> None:
        self.ours, self._theirs = Session(f, options), Session(reference, options)
        self._reference, self._options = reference, options

    def use(self, arguments: Arguments, job: Callable[[Problem, Problem], Any]) -> Any:
        def with_ours(program: Program) -> Any:
            problem = cotangents.problem_for(program, arguments.point(), self._options)

            def with_theirs(other: Program, points: Points = problem.points) -> Any:
                _require_same_outputs(program.outputs, other.outputs)
                return job(problem, Problem(other, points, problem.cotangent, self._options))

            if self._is_jax(arguments):
                return self._theirs.use(arguments, with_theirs)
            return with_theirs(*self._foreign(arguments, problem))

        return self.ours.use(arguments, with_ours)

    def _is_jax(self, arguments: Arguments) -> bool:
        if isinstance(self._reference, foreign.TorchReference):
            return False
        is_traced = not isinstance(self._theirs.traced(arguments), str)
        return is_traced or not self._theirs.raises(arguments) or not self._is_numpy(arguments)

    def _is_numpy(self, arguments: Arguments) -> bool:
        """For a reference that JAX cannot differentiate. If not, its own error will come again."""
        args, kwargs = foreign.on_host(arguments.build(*arguments.arrays))
        torch, cause = sys.modules.get("torch"), None
        try:
            results = jax.tree.leaves(self._reference(*args, **kwargs))
        except Exception as error:
            results, cause = [], error
        if torch and (any(map(torch.is_tensor, results)) or _wants_tensors(torch, cause)):
            raise UsageError(
                f"The reference is torch code{f' ({one_line(cause)})' if cause else ''}. "
                "Pass jaxcheck.from_torch(reference) in its place."
            ) from cause
        return bool(results) and not any(isinstance(x, jax.Array) for x in results)

    def _foreign(self, arguments: Arguments, ours: Problem) -> tuple[Program, Points]:
        options, reference = self._options, self._reference
        if options.constraints:
            raise UsageError(
                "constraints need a reference in JAX. Apply the map inside both functions."
            )
        args, kwargs = foreign.on_host(arguments.build(*arguments.arrays))
        own = copy.copy(arguments)
        own.tree, own.canonical = trees.call_tree(args, kwargs), False
        own.leaves = [dataclasses.replace(x, dtype=double_dtype(x.dtype)) for x in arguments.leaves]

        def borrowed(checked: list[Value], cotangent: list[Value]) -> list[Value]:
            values = [leaf.flatten(x)[None] for leaf, x in zip(own.leaves, checked, strict=True)]
            run = ours.moved(values).weighted(np.asarray(w)[None] for w in cotangent).wide
            return first(list(map(Leaf.unflatten_gradient, own.leaves, run.gradients)))

        derivative: Derivative = foreign.Borrowed(borrowed)
        if isinstance(reference, foreign.TorchReference):
            derivative = foreign.TorchDerivative(reference)
        points = dataclasses.replace(ours.points, fixed=tuple(own.arrays[1]))
        call = FlatCall(reference, own, has_aux=options.has_aux)
        program = EagerProgram(call, derivative, points, "It is not JAX code")
        pairs = zip(program.evaluate(points), program.evaluate(points), strict=True)
        if not all(np.allclose(y, z, 1e-9, 1e-9 * np.abs(y).max(), True) for y, z in pairs):
            raise UsageError(
                "The reference gives another value each time. Fix its randomness, or for a torch "
                "module, call its eval() before from_torch."
            )
        return program, points


def _wants_tensors(torch: Any, error: Exception | None) -> bool:
    if isinstance(error, AttributeError):
        return hasattr(torch.Tensor, error.name or "")
    return isinstance(error, TypeError) and "Tensor" in str(error)


def _require_same_outputs(ours: Sequence[Leaf], theirs: Sequence[Leaf]) -> None:
    described = [[(y.name, y.shape, y.is_complex) for y in side] for side in (ours, theirs)]
    if described[0] != described[1]:
        first, second = (
            ", ".join(f"{y.name} {y.dtype}{list(y.shape)}" for y in side) for side in (ours, theirs)
        )
        raise UsageError(
            f"f returns {first}, but the reference returns {second}. "
            "Make both return the same structure and shapes."
        )
