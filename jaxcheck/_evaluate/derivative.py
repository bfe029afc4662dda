"""The derivatives that can be put to the test: JAX's modes, the user's own, or none."""

import abc
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import tree_util

from jaxcheck._errors import UsageError
from jaxcheck._inputs.arguments import Arguments, copied
from jaxcheck._inputs.call import FlatCall
from jaxcheck._jaxpr import meshes
from jaxcheck._jaxpr.structure import Value

Function = Callable[..., list[Value]]

# Exact in every dtype, and not 1, so that a rule that is not linear in its tangent shows.
TANGENT = -0.5
TANGENTS_PER_BATCH = 64


class Evaluation(NamedTuple):
    """`function(*checked)` gives the outputs of `call`, with the other arrays at `fixed`."""

    function: Function
    call: FlatCall
    checked: list[Value]
    fixed: list[Value]


class Derivative(abc.ABC):
    """A way to get the gradient of a weighted sum of the outputs.

    Attributes:
        uses_rules: Whether the function's own rules and calls of `stop_gradient` went into it.
    """

    is_autodiff, uses_rules = True, True

    def rehearse(self, function: Callable[..., object], checked: list[Value]) -> None:
        """Call the function for the first time.

        Autodiff does so under a trace, where a module that the function closes over refuses to be
        changed. A plain call would change the user's state first, and only fail later.
        """
        if not self.is_autodiff:
            function(*checked)
            return
        try:
            jax.vjp(lambda *arrays: function(*arrays) and None, *checked)
        except jax.errors.TracerArrayConversionError as error:
            raise UsageError(
                "f hands its input to NumPy, so JAX cannot differentiate it. Write it with "
                "jax.numpy, or pass your own derivative as grad=, jacobian= or hessian=."
            ) from error

    @abc.abstractmethod
    def pull_back(self, at: Evaluation, cotangent: list[Value]) -> list[Value]:
        """The outputs, and then a gradient for each checked array."""


class Reverse(Derivative):
    def pull_back(self, at: Evaluation, cotangent: list[Value]) -> list[Value]:
        outputs, pull_back = jax.vjp(at.function, *at.checked)
        weights = map(meshes.resharded, cotangent, (jax.typeof(y).sharding for y in outputs))
        return [*outputs, *pull_back(list(weights))]


class Forward(Derivative):
    """One JVP for each coordinate, so that nothing is transposed."""

    def push_forward(
        self, function: Function, primals: Sequence[Value], tangents: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        outputs, changes = jax.jvp(function, primals, tangents)
        return outputs, changes

    def pull_back(self, at: Evaluation, cotangent: list[Value]) -> list[Value]:
        function, checked = at.function, list(map(jnp.asarray, at.checked))
        outputs = self.push_forward(function, checked, list(map(jnp.zeros_like, checked)))[0]
        slopes, gradients = functools.partial(self._slopes, function, checked, cotangent), []
        for n, x in enumerate(checked):
            gradient = slopes(n, TANGENT)
            if jnp.iscomplexobj(x):
                gradient -= 1j * slopes(n, 1j * TANGENT)
            gradients.append((gradient / TANGENT).reshape(x.shape).astype(x.dtype))
        return [*outputs, *gradients]

    def _slopes(
        self, function: Function, checked: list[Any], cotangent: list[Any], n: int, unit: complex
    ) -> Value:
        x = checked[n]

        def alone(x: Value) -> list[Value]:
            return function(*checked[:n], x, *checked[n + 1 :])

        def pushed(tangent: Value) -> list[Value]:
            try:
                return self.push_forward(alone, [x], [tangent])[1]
            except TypeError:
                # Some of JAX's rules, like that of `lax.reduce`, need a tangent for every operand.
                # Zeros are the second choice, since zero times another leaf's inf is NaN.
                zeros = list(map(jnp.zeros_like, checked))
                tangents = [*zeros[:n], tangent, *zeros[n + 1 :]]
                return self.push_forward(function, checked, tangents)[1]

        def slope(position: Value) -> Value:
            tangent = jnp.where(jnp.arange(x.size) == position, unit, 0).astype(x.dtype)
            pairs = zip(cotangent, pushed(tangent.reshape(x.shape)), strict=True)
            return sum(jnp.sum(jnp.real(weights * y)) for weights, y in pairs)

        if not isinstance(x, jax.core.Tracer):
            return jnp.stack(list(map(slope, range(x.size))))
        if x.size <= TANGENTS_PER_BATCH:
            return jax.vmap(slope)(jnp.arange(x.size))
        return jax.lax.map(slope, jnp.arange(x.size), batch_size=TANGENTS_PER_BATCH)


class Linearized(Forward):
    """The same through `jax.linearize`, for which an operation may have a rule of its own."""

    def push_forward(
        self, function: Function, primals: Sequence[Value], tangents: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        outputs, linear = jax.linearize(function, *primals)
        return outputs, linear(*tangents)


FORWARD_MODES = {"fwd": Forward(), "lin": Linearized()}


class Absent(Derivative):
    """For differences alone: zeros, which JAX need not be able to derive."""

    is_autodiff, uses_rules = False, False

    def pull_back(self, at: Evaluation, cotangent: list[Value]) -> list[Value]:
        return [*at.function(*at.checked), *(_arrays(x).zeros_like(x) for x in at.checked)]


class Given(Derivative):
    """The user's own gradient of the summed outputs, or their Jacobian.

    Args:
        option: The name under which the user passed it, for messages.
    """

    is_autodiff, uses_rules = False, False

    def __init__(self, derivative: Callable[..., Any], option: str) -> None:
        self._derivative = derivative
        self._option = option

    def pull_back(self, at: Evaluation, cotangent: list[Value]) -> list[Value]:
        function, call, checked, fixed = at
        result = self.evaluate(call.arguments, call.arguments.on_sets(checked), fixed)
        arrays, leaves = _arrays(*checked), call.arguments.leaves
        parts: list[tuple[Any, tuple[int, ...], Value]]
        if self._option == "grad":
            # The cotangent is the same everywhere, since this is the gradient of a sum.
            parts = [(result, (), cotangent[0].ravel()[0])]
        else:
            triples = zip(call.paths, call.outputs, cotangent, strict=True)
            parts = [(self._descend(result, path, 0, y.name), y.shape, c) for path, y, c in triples]
        gradients: list[Any] = [0] * len(leaves)
        for part, shape, weights in parts:
            blocks = self.split(part, call.arguments, len(shape), has_aux=call.has_aux)
            for n, (leaf, block) in enumerate(zip(leaves, blocks, strict=True)):
                if block is None or np.shape(block := arrays.asarray(block)) != shape + leaf.shape:
                    found = "None" if block is None else f"shape {block.shape}"
                    raise UsageError(
                        f"{self._option} returned {found} for {leaf.name}, where shape "
                        f"{shape + leaf.shape} is needed. Correct it, or leave it out with wrt."
                    )
                term = arrays.tensordot(weights, block, len(shape))
                gradients[n] += term if leaf.is_complex else term.real
        for n, constraint in call.arguments.constraints.items():
            gradients[n] = constraint.pull_back(checked[n], gradients[n])
        return [*function(*checked), *gradients]

    def evaluate(
        self, arguments: Arguments, checked: Sequence[Value], fixed: Sequence[Value]
    ) -> Any:
        args, kwargs = arguments.build(copied(checked), copied(fixed))
        try:
            inspect.signature(self._derivative).bind(*args, **kwargs)
        except (TypeError, ValueError):  # The keywords are for f alone.
            kwargs = {}
        return self._derivative(*args, **kwargs)

    def split(
        self, result: Any, arguments: Arguments, axis: int, *, has_aux: bool = False
    ) -> list[Any]:
        """The part of a result that belongs to each checked leaf. `axis` output axes come first."""
        paths = [arguments.tree.items[n].path for n in arguments.checked]
        positions = sorted({path[0].idx for path in paths})
        is_sequence = len(paths[0]) > 1 and isinstance(paths[0][1], tree_util.SequenceKey)
        if len(positions) == 1 and (type(result) is not tuple or is_sequence):
            by_position = {positions[0]: result}
        elif isinstance(result, tuple | list) and len(result) in (len(positions), arguments.count):
            keys = positions if len(result) == len(positions) else range(len(result))
            by_position = dict(zip(keys, result, strict=True))
        elif has_aux and type(result) is tuple and len(result) == 2:
            return self.split(result[0], arguments, axis)
        else:
            raise UsageError(
                f"{self._option} must return one entry for each of the arguments {positions}, as a "
                "tuple. If it covers only some of them, name those with wrt."
            )
        return [
            self._descend(by_position[path[0].idx], path[1:], axis, leaf.name)
            for path, leaf in zip(paths, arguments.leaves, strict=True)
        ]

    def _descend(self, node: Any, path: Sequence[Any], axis: int, name: str) -> Any:
        try:
            for key in path:
                node = _child(node, key, axis)
        except (AttributeError, LookupError, TypeError):
            raise UsageError(
                f"The result of {self._option} has no entry for {name}. Give it the structure that "
                "JAX's own derivative would have, or leave the leaf out with wrt."
            ) from None
        return node


def _child(node: Any, key: Any, axis: int) -> Any:
    if isinstance(key, tree_util.SequenceKey):
        # NumPy code returns an array for a list of floats.
        return node[(slice(None),) * axis + (key.idx,)] if hasattr(node, "shape") else node[key.idx]
    if key == tree_util.GetAttrKey("value") and hasattr(node, "get_value"):  # An NNX variable.
        return node.get_value()
    if isinstance(key, tree_util.GetAttrKey):
        return node[key.name] if isinstance(node, dict) else getattr(node, key.name)
    if isinstance(key, tree_util.FlattenedIndexKey):
        return tree_util.tree_leaves(node, lambda child: child is not node)[key.key]
    return node[key.key]


def _arrays(*values: Value) -> Any:
    """The array library that suits these values."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np
