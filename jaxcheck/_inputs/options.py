"""The options of a check, validated once."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import jax
import numpy as np

from jaxcheck import _harness
from jaxcheck._errors import UsageError, suggest
from jaxcheck._inputs.sets import SETS

Method = Literal["auto", "coordinates", "directions"]
StopGradient = Literal["report", "freeze"]
Widening = bool | Literal["float32"]
# The options that have no meaning where one derivative of f's own is taken at one point.
ONE_DERIVATIVE = "grad", "modes", "order", "points"
MODES = "rev", "fwd", "lin"
# Each order takes two to four times as long as the last, and twice that with two modes.
MOST = {"order": 6, "points": 10**7}


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options`, as keywords that editors can complete."""

    wrt: Any
    kwargs: Mapping[str, Any] | None
    has_aux: bool
    cotangent: Any
    grad: Callable[..., Any] | None
    method: Method
    modes: Sequence[str]
    order: int
    points: int
    stop_gradient: StopGradient
    surrogates: Sequence[str]
    constraints: Mapping[Any, Any] | None
    step: float | None
    rtol: float | None
    atol: float | None
    native_rtol: float | None
    widen: Widening
    device: Any
    max_memory: int | None
    seed: int
    progress: bool | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Every option of a check. Entry points take these fields as keywords.

    Attributes:
        wrt: What to check: argument positions; names or globs that match any run of path components
            (`"w"`, `"encoder/*"`); or a pytree of booleans, shaped like the arguments or like the
            first. By default, every float and complex leaf. The rest is held fixed.
        kwargs: Keyword arguments for `f`, held fixed.
        has_aux: Whether `f` returns `(output, aux)`, as in `jax.grad`.
        cotangent: Weights for the outputs: `"random"` (the default), `"ones"`, or a pytree like the
            output. Under `"random"`, a real scalar is checked with 1 and -0.5, and reported for 1.
        grad: Your own gradient of the summed outputs, `grad(*args)`, checked in place of autodiff.
            It returns a tuple with an entry for each checked argument. If it returns no tuple, only
            the first argument is checked, and a note says so.
        method: `"coordinates"` checks every element, and `"directions"` a few random directions
            through the leaves. `"auto"`, the default, gives coordinates to the smallest leaves.
        modes: Any of `"rev"` (the default), `"fwd"` and `"lin"`, which is forward mode by
            `jax.linearize`. If JAX cannot take a mode, the error names the one that works.
        order: The highest derivative to check, from 1 to 6. Every composition of the modes is
            checked, and each leaf reports its gravest result.
        points: How many points to check in all: the given one, and others drawn near it. For
            `hunt`, the most that it tries. Up to ten million.
        stop_gradient: `"freeze"` holds stopped values constant in the differences too. By default,
            `"report"`, a gradient that they cut is `stopped`.
        surrogates: Names or globs of custom rules that are meant to differ from the derivative,
            such as straight-through estimators. Everything before and after them is checked.
        constraints: From the names or globs of leaves to the sets that they lie on: `"positive"`,
            `"symmetric"`, `"hermitian"`, `"positive_definite"`, `"lower"`, `"upper"`, `"unit"`,
            `"simplex"`, `"orthogonal"`, or a function that maps a nearby array onto the set. Only
            moves within the set are judged or tried.
        step: Use the single step `step * max(1, abs(x))` in place of automatic ones. Its
            truncation error joins the error bar.
        rtol: Accept `abs(a - n) <= atol + rtol * abs(n)`, plus the error bar, in place of the
            automatic tolerance.
        atol: See `rtol`.
        native_rtol: The largest `native_error` that is not `imprecise`, in place of the automatic
            limit.
        widen: By default the differences are taken in float64, where the device has it. With
            `"float32"` they are taken in float32 with the highest matmul precision, unless x64 is
            enabled. If false, they are taken in the function's own dtypes.
        device: A device or a platform name such as `"cpu"`; or a list or a mesh of devices, over
            which to spread the work.
        max_memory: Bytes that one batch of perturbations, or of points, may take on each device. By
            default, a quarter of a device's free memory, or an eighth of the host's.
        seed: Seeds the cotangent, the directions and the nearby points. By default it is 0, or
            under pytest, `--jaxcheck-seed`.
        progress: Whether to show a bar. By default, on a terminal or notebook after 2 seconds.
    """

    wrt: Any = None
    kwargs: Mapping[str, Any] | None = None
    has_aux: bool = False
    cotangent: Any = "random"
    grad: Callable[..., Any] | None = None
    method: Method = "auto"
    modes: Sequence[str] = ("rev",)
    order: int = 1
    points: int = 1
    stop_gradient: StopGradient = "report"
    surrogates: Sequence[str] = ()
    constraints: Mapping[Any, Any] | None = None
    step: float | None = None
    rtol: float | None = None
    atol: float | None = None
    native_rtol: float | None = None
    widen: Widening = True
    device: Any = None
    max_memory: int | None = None
    seed: int = 0
    progress: bool | None = None

    def __post_init__(self) -> None:
        _require_choice("method", self.method, ("auto", "coordinates", "directions"))
        _require_choice("stop_gradient", self.stop_gradient, ("report", "freeze"))
        if isinstance(self.cotangent, str) and self.cotangent not in ("random", "ones"):
            _refuse("cotangent", self.cotangent, "'random', 'ones' or a pytree like the output")
        if not isinstance(self.has_aux, bool | np.bool_):
            _refuse("has_aux", self.has_aux, "True or False")
        is_named = isinstance(self.widen, str) and self.widen == "float32"
        if not (is_named or isinstance(self.widen, bool | np.bool_)):
            _refuse("widen", self.widen, "True, False or 'float32'")
        if not isinstance(self.progress, bool | None):
            _refuse("progress", self.progress, "True, False or None")
        if not isinstance(self.kwargs, Mapping | None):
            _refuse("kwargs", self.kwargs, "a dict of keyword arguments for f")
        if self.grad is not None and not callable(self.grad):
            _refuse("grad", self.grad, "a function of the same arguments as f")
        self._validate_numbers()
        self._validate_modes()
        self._validate_surrogates()
        self._validate_constraints()
        devices = find_devices(self.device)
        if isinstance(self.device, list | np.ndarray):
            object.__setattr__(self, "device", tuple(devices))

    def _validate_numbers(self) -> None:
        for name in ("step", "max_memory", "rtol", "atol", "native_rtol"):
            value, may_be_zero = getattr(self, name), name.endswith("tol")
            if value is None:
                continue
            if not (_is_finite(value) and (value >= 0 if may_be_zero else value > 0)):
                bound = "zero or more" if may_be_zero else "above zero"
                _refuse(name, value, f"a finite number, {bound}, or None to have it chosen")
            object.__setattr__(self, name, int(value) if name == "max_memory" else float(value))
        for name, least in (("seed", 0), ("order", 1), ("points", 1)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
                _refuse(name, value, f"an integer, {least} or more")
            if value > MOST.get(name, value):
                _refuse(name, value, f"at most {MOST[name]:,}")
            object.__setattr__(self, name, int(value))

    def _validate_modes(self) -> None:
        modes = (self.modes,) if isinstance(self.modes, str) else self.modes
        if isinstance(modes, set | frozenset):  # The order of a set changes from run to run.
            modes = sorted(modes, key=str, reverse=True)
        if not isinstance(modes, Sequence) or not modes:
            _refuse("modes", self.modes, "('rev',), ('fwd',) or ('rev', 'fwd')")
        for mode in modes:
            _require_choice("each of modes", mode, MODES)
        object.__setattr__(self, "modes", tuple(dict.fromkeys(modes)))

    def _validate_surrogates(self) -> None:
        names = [self.surrogates] if isinstance(self.surrogates, str) else self.surrogates
        is_collection = isinstance(names, list | tuple | set | frozenset)
        if not (is_collection and all(isinstance(name, str) for name in names)):
            _refuse("surrogates", self.surrogates, "a list of the names of functions with rules")
        object.__setattr__(self, "surrogates", tuple(sorted(names)))

    def _validate_constraints(self) -> None:
        if self.constraints is None:
            return
        is_mapping = isinstance(self.constraints, Mapping)
        if not (is_mapping and all(type(key) in (str, int) for key in self.constraints)):
            example = "a dict from the names of leaves to their sets, such as {'cov': 'symmetric'}"
            _refuse("constraints", self.constraints, example)
        for key, kind in self.constraints.items():
            if not (callable(kind) or (isinstance(kind, str) and kind in SETS)):
                raise UsageError(
                    f"Unknown constraint {kind!r} for {key!r}.{suggest(str(kind), SETS)} Use one "
                    f"of {', '.join(map(repr, SETS))}, or a function that maps onto the set."
                )
        object.__setattr__(self, "constraints", dict(self.constraints) or None)


def parse_options(
    keywords: Mapping[str, Any], entry: str = "", without: Sequence[str] = ()
) -> Options:
    """Validate the keywords of the entry point `entry`, which has no use for those in `without`."""
    known = [field.name for field in dataclasses.fields(Options)]
    for name in keywords:
        if name in without:
            raise UsageError(
                f"{entry} does not take the option {name!r}. Leave it out, or use check."
            )
        if name not in known:
            raise UsageError(
                f"Unknown option {name!r}.{suggest(name, known)} "
                f"To pass it to your function, write kwargs={{{name!r}: ...}}."
            )
    return Options(**{"seed": _harness.current.seed, **keywords})


def with_any_cotangent(options: Options) -> Options:
    """For outputs of other shapes, which a cotangent that was given would not fit."""
    is_named = isinstance(options.cotangent, str)
    return options if is_named else dataclasses.replace(options, cotangent="random")


def find_devices(device: Any) -> list[Any]:
    """The devices that the `device` option names; none for JAX's default."""
    if device is None:
        return []
    if isinstance(device, str):
        with contextlib.suppress(RuntimeError):
            return [jax.local_devices(backend=device or "none")[0]]
    devices = device.devices if isinstance(device, jax.sharding.Mesh) else device
    devices = list(np.ravel(devices)) if isinstance(devices, np.ndarray) else devices
    devices = list(devices) if isinstance(devices, list | tuple) else [devices]
    if not devices or not all(isinstance(one, jax.Device) for one in devices):
        platforms = " or ".join(map(repr, sorted({"cpu", jax.default_backend()})))
        raise UsageError(
            f"Unknown device {device!r}. "
            f"Pass one or a list of jax.devices(), a Mesh, or {platforms}."
        )
    if len(set(devices)) < len(devices) or len({one.platform for one in devices}) > 1:
        _refuse("device", device, "different devices of one platform")
    processes = {one.process_index for one in devices}
    if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
        _refuse("device", device, "devices of this process alone, or of every process")
    return devices


def _is_finite(value: Any) -> bool:
    is_scalar = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    return is_scalar and math.isfinite(value)


def _require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        _refuse(name, value, " or ".join(map(repr, choices)))


def _refuse(name: str, value: Any, expected: str) -> None:
    raise UsageError(f"{name} must be {expected}, not {value!r}.")
