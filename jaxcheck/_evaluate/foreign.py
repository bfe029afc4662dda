"""References that are not JAX code: NumPy's, and torch's, which is imported only when used."""

import contextlib
import copy
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcheck._evaluate.derivative import Derivative, Evaluation
from jaxcheck._inputs import trees
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.precision import double_dtype
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics import sketches
from jaxcheck._numerics.arrays import Floats


class Seen(NamedTuple):
    """One value of a reference.

    Attributes:
        noise: How far rounded constants may have moved its sketch.
    """

    sketch: Floats
    size: int
    noise: float
    place: Callable[[], Place]


def on_host(args: Any) -> Any:
    """A copy of the arguments with NumPy's arrays, and float64 for every float."""

    def converted(item: trees.Item) -> Any:
        if not item.is_array or structure.is_key(item.value):
            return item.value
        array = trees.to_host(item.value)
        return array.astype(double_dtype(array.dtype))

    tree = trees.flatten(args)
    return tree.rebuild(list(map(converted, tree.items)))


class Borrowed(Derivative):
    """For a reference with no derivative: the gradient of `f`, to be tested on its differences."""

    is_autodiff, uses_rules = False, False

    def __init__(self, gradients: Callable[[list[Value], list[Value]], list[Value]]) -> None:
        self._gradients = gradients

    def pull_back(self, at: Evaluation, cotangent: list[Value]) -> list[Value]:
        return [*at.function(*at.checked), *self._gradients(at.checked, cotangent)]


class TorchReference:
    """A torch function or module as a function of NumPy arrays, run in float64."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.torch = torch = importlib.import_module("torch")
        if isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function).to("cpu", torch.float64).requires_grad_(False)
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.torch.no_grad():
            result = self.on_tensors(*args, **kwargs)
        return jax.tree.map(lambda x: _array(x) if self.torch.is_tensor(x) else x, result)

    def on_tensors(self, *args: Any, **kwargs: Any) -> Any:
        tree = trees.flatten(on_host((args, kwargs)))
        args, kwargs = tree.rebuild(
            [self.tensor(x.value) if x.is_array else x.value for x in tree.items]
        )
        with _in_float64(self.torch):
            return self.function(*args, **kwargs)

    def tensor(self, array: Any) -> Any:
        """torch takes its indices as int64."""
        if structure.is_key(array := array if hasattr(array, "dtype") else np.asarray(array)):
            return array
        return self.torch.from_numpy(
            np.array(array, np.int64 if array.dtype.kind in "iu" else None)
        )


class TorchDerivative(Derivative):
    """torch's own gradient. It is the conjugate of JAX's, for the conjugate cotangent."""

    is_autodiff, uses_rules = False, False

    def __init__(self, reference: TorchReference) -> None:
        self._reference = reference
        self._listening: dict[bool, contextlib.AbstractContextManager[Any]] = {}

    def pull_back(self, at: Evaluation, cotangent: list[Value]) -> list[Value]:
        reference, torch = self._reference, self._reference.torch
        leaves = [reference.tensor(x).requires_grad_() for x in at.checked]
        with torch.enable_grad(), self._listening.get(False, contextlib.nullcontext()):
            # The function may write into its arguments, which autograd forbids for a leaf.
            args, kwargs = at.call.arguments.build([x.clone() for x in leaves], at.fixed)
            result = reference.on_tensors(*args, **kwargs)
        items = trees.flatten(result[0] if at.call.has_aux else result).items
        by_path = {item.path: item.value for item in items}
        outputs = [torch.as_tensor(by_path[path]) for path in at.call.paths]
        moving = [(y, c) for y, c in zip(outputs, cotangent, strict=True) if y.requires_grad]
        gradients: Sequence[Any] = list(map(torch.zeros_like, leaves))
        if moving:
            weights = [reference.tensor(np.conj(c)).to(y.dtype) for y, c in moving]
            with self._listening.get(True, contextlib.nullcontext()):
                gradients = torch.autograd.grad(
                    [y for y, _ in moving], leaves, weights, materialize_grads=True
                )
        return [*map(_array, outputs), *(np.conj(_array(x)) for x in gradients)]

    def seen(self, run: Callable[[], Any], backward: bool) -> list[Seen]:
        """The values of one pass, during a run of the gradient."""
        found: list[Seen] = []
        self._listening = {backward: _listener(self._reference.torch, found)}
        try:
            run()
        finally:
            self._listening = {}
        return found


def _array(tensor: Any) -> Any:
    return tensor.detach().resolve_conj().resolve_neg().numpy()


@contextlib.contextmanager
def _in_float64(torch: Any) -> Iterator[None]:
    """Widen the tensors that a function closes over, makes, or casts to a narrow dtype."""
    narrow, casts = (torch.float32, torch.float16, torch.bfloat16), ("float", "half", "bfloat16")
    copies: dict[int, Any] = {}

    def wide(value: Any) -> Any:
        if torch.is_tensor(value) and value.dtype in narrow:
            if id(value) not in copies:
                copies[id(value)] = value, value.to("cpu", torch.float64)
            return copies[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)(map(wide, value))
        return torch.float64 if isinstance(value, torch.dtype) and value in narrow else value

    class Widening(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            func = torch.Tensor.double if getattr(func, "__name__", "") in casts else func
            return func(*wide(args), **{key: wide(x) for key, x in (kwargs or {}).items()})

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Widening():
            yield
    finally:
        torch.set_default_dtype(before)
        # The copies are a whole model, which a reference cycle would otherwise keep alive.
        copies.clear()


def _listener(torch: Any, found: list[Seen]) -> contextlib.AbstractContextManager[Any]:
    modes = importlib.import_module("torch.utils._python_dispatch")

    class Listener(modes.TorchDispatchMode):  # type: ignore[misc,name-defined]
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result, place = func(*args, **(kwargs or {})), _caller()
            sizes = {x.numel() for x in args if torch.is_tensor(x)}
            for y in result if isinstance(result, tuple | list) else [result]:
                if torch.is_tensor(y) and not (func.is_view and y.numel() in sizes):
                    found.append(Seen(sketches.sketch(_array(y)), y.numel(), 0.0, lambda: place))
            return result

    listener: contextlib.AbstractContextManager[Any] = Listener()
    return listener


def _caller() -> Place:
    """The innermost line of the reference. Its backward pass has none."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not TorchDerivative.pull_back.__code__:
        place = Place(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)
        if place.package not in ("torch", "jaxcheck", "python"):
            return place
        frame = frame.f_back
    return Place("")
