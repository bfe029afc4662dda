"""Labels a program by how far the gradients that JAX gives lie from the truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.optimize import nnls

from benchmarks.generated.exact import Reading
from benchmarks.generated.grammar import Loop, Program, coarsest_dtypes, epsilon, walk
from benchmarks.generated.source import loaded
from benchmarks.generated.truth import Truth

# The limits of docs/verdicts.md: of the largest element in full precision, and else of the norm.
LIMITS = {"float64": 0.01, "float32": 0.01, "float16": 0.1, "bfloat16": 0.25}
HALF = ("float16", "bfloat16")
# A sound gradient errs by at most this share of the limit, and a faulty one by this multiple.
SOUND, FAULTY = 0.1, 2.0
# Operands this many roundings apart are tied. A sound gradient may lose as many of its terms.
FEW = 2
# An error that this many roundings explain is never called a fault, in full and half precision.
MANY, MANY_IN_HALF = 16, 2
# jaxcheck rightly accuses a formula that is off by 2e-7, however far below the limit that is.
FORMULA_RTOL = 1e-7
# The limit for rounding is a share of the whole gradient, but for a row that is this faint.
FAINT = 1e-3
# Smaller slopes underflow in float32, and count as zero.
NEGLIGIBLE = 1e-36
# A row of the Jacobian may be exact by luck, so this many other cotangents are tried as well.
MIXTURES = 4
# For the wide gradient alone, which runs once. The user's own is compiled as theirs would be.
QUICK_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False


@dataclass(frozen=True)
class Label:
    """`kind` is "sound", "faulty" or "borderline". The Jacobians are those that decided it."""

    kind: str
    reason: str
    true: np.ndarray  # On a kink, the nearest mixture of the pieces.
    given: np.ndarray
    pieces: int


def _flat(arrays: Any) -> np.ndarray:
    return np.concatenate([np.asarray(x).astype(np.float64) for x in jax.tree.leaves(arrays)])


def _compiled(f: Callable[..., Any], args: Sequence[jax.Array], **options: Any) -> np.ndarray:
    """The Jacobian by `jax.jit(jax.jacrev(f))`."""
    jacobian = jax.jit(jax.jacrev(f, tuple(range(len(args)))), compiler_options=options or None)
    blocks = [np.asarray(block).astype(np.float64) for block in jax.tree.leaves(jacobian(*args))]
    return np.block([blocks[n : n + len(args)] for n in range(0, len(blocks), len(args))])


def _compiled_vjp(f: Callable[..., Any], args: Sequence[jax.Array]) -> np.ndarray:
    """The same by one compiled program that gives the values and pulls a cotangent back."""

    @jax.jit
    def run(args: Sequence[jax.Array], row: jax.Array) -> Any:
        values, backward = jax.vjp(f, *args)
        return values, backward(ravel_pytree(values)[1](row))

    values = jax.eval_shape(lambda: ravel_pytree(f(*args))[0])
    return np.array([_flat(run(args, row)[1]) for row in np.eye(values.size, dtype=values.dtype)])


def _plain(f: Callable[..., Any], args: Sequence[jax.Array]) -> tuple[np.ndarray, ...]:
    """The values and the Jacobian without `jit`, and how far it is from linear in the cotangent.

    This is `jax.jacrev` a row at a time. Its `vmap` would compile each operation again for every
    number of rows, which would take longer than the check.
    """
    values, backward = jax.vjp(f, *args)
    outputs, tree = jax.tree.flatten(values)
    ends = np.cumsum([y.size for y in outputs])

    def pulled_back(rows: np.ndarray) -> np.ndarray:
        parts = (map(jax.device_put, np.split(row, ends[:-1])) for row in rows)
        return np.array([_flat(backward(tree.unflatten(x))) for x in parts])

    jacobian = pulled_back(np.eye(ends[-1], dtype=outputs[0].dtype))
    mixed = np.random.default_rng(0).uniform(0.5, 1.5, (MIXTURES, ends[-1]))
    mixed = mixed.astype(outputs[0].dtype)
    errors = pulled_back(mixed) - mixed.astype(np.float64) @ jacobian
    return _flat(values), jacobian, np.abs(errors).max(axis=0)


def _nearest(given: np.ndarray, pieces: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """For each row, the nearest point of the pieces' convex hull, with distances in `unit`.

    All pieces agree along a move that keeps their tie, so a point of the hull matches there too.
    """
    if len(pieces) == 1:
        return pieces[0]
    rows = []
    for n, row in enumerate(given):
        gaps = ((pieces[:, n] - row) / unit[n]).T
        # These weights are a multiple of those of the hull's point of least norm.
        system = np.vstack([gaps / (np.abs(gaps).max() or 1), np.ones(len(pieces))])
        weights, _ = nnls(system, np.eye(len(system))[-1], maxiter=10_000)
        rows.append(weights / weights.sum() @ pieces[:, n])
    return np.array(rows)


def _nearest_to_all(given: np.ndarray, pieces: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The same with one mixture for all rows. Each may fit another piece, and their sum none."""
    flat = given.reshape(1, -1), pieces.reshape(len(pieces), 1, -1), unit.reshape(1, -1)
    return _nearest(*flat).reshape(given.shape)


class _Comparison:
    """Measures each output's gradient for each leaf on the scale of that block alone."""

    def __init__(self, program: Program, reading: Reading) -> None:
        self.truth, dtypes = Truth(program, reading), coarsest_dtypes(program)
        ends = np.cumsum([0, *map(len, program.leaves)])
        self.leaves = list(zip((slice(*pair) for pair in pairwise(ends)), dtypes, strict=True))
        self.ends = np.cumsum([len(self.truth.first.evaluate(out)) for out in program.outputs])
        self.coarsest = max(dtypes, key=epsilon)
        self.rounding = np.repeat([epsilon(dtype) for dtype in dtypes], np.diff(ends))
        self.pieces = self.truth.pieces(FEW * epsilon(self.coarsest))

    def error(
        self,
        given: np.ndarray,
        share: float,
        slack: np.ndarray,
        *,
        together: bool = False,
        nearest: Callable[..., np.ndarray] = _nearest,
    ) -> tuple[float, np.ndarray]:
        """The worst error over `share` of the limit plus `slack`, and the truth that it is from.

        Args:
            together: Whether the rows that are not faint are measured by the largest of them.
                One that is faint within its own output, as in the tail of a GELU, then counts as
                the largest there in half precision, and else as `FAINT` of it.
        """
        allowed = slack + NEGLIGIBLE
        for leaf, dtype in self.leaves:
            size = self._size(self.pieces[..., leaf], dtype).max(axis=0)
            if together:
                parts = np.split(size, self.ends[:-1])
                loudest = np.concatenate([np.full(len(x), x.max()) for x in parts])
                size = np.maximum(size, loudest * (1 if dtype in HALF else FAINT))
                size = np.where(size > FAINT * size.max(), size.max(), size)
            allowed[:, leaf] += share * LIMITS[dtype] * size[:, None]
        true = nearest(given, self.pieces, allowed)
        errors = (given - true) / allowed
        return max(self._size(errors[:, leaf], dtype).max() for leaf, dtype in self.leaves), true

    @staticmethod
    def _size(rows: np.ndarray, dtype: str) -> np.ndarray:
        return np.linalg.norm(rows, ord=2 if dtype in HALF else np.inf, axis=-1)

    def is_within(self, given: np.ndarray, share: float, dtype: str | None = None) -> bool:
        """Terms may cancel in `dtype`, or else in the coarsest that each leaf reaches."""
        rounding = epsilon(dtype) if dtype else self.rounding
        slack = FEW * rounding * self.truth.terms
        return self.error(given, share, slack, nearest=_nearest_to_all)[0] <= 1

    def is_steady(self, given: np.ndarray, errors: np.ndarray) -> bool:
        """Whether these errors of a sum of the rows are less than half of the limit."""
        sizes = np.abs(given).sum(axis=0)
        # A zero has no scale of its own, so it is held to that of an ordinary slope.
        return all(
            self._size(errors[leaf], dtype)
            <= LIMITS[dtype] / 2 * (size if size > NEGLIGIBLE else 1)
            for leaf, dtype in self.leaves
            for size in [self._size(sizes[leaf], dtype)]
        )

    def is_faulty(self, given: np.ndarray) -> bool:
        """Whether it is far beyond the limit, even with every excuse that rounding has."""
        if self.is_within(given, FAULTY):
            return False
        truth = self.truth
        many = np.where(self.rounding > epsilon("float32"), MANY_IN_HALF, MANY) * self.rounding
        slack = many * truth.cancelled_terms + truth.drift(many.min())
        for leaf, _ in self.leaves:
            # The slope that would change an output by its own size over the size of the leaf.
            size = float(max(map(abs, truth.point[leaf]))) or 1.0
            natural = np.abs(truth.values)[:, None] / size
            # A saturated slope is excused only while it is nearly zero beside that. A later
            # logarithm can make it the whole gradient.
            saturated = np.minimum(truth.saturated_terms[:, leaf], 10 * natural)
            # A true gradient of zero has no scale of its own to tell rounding from a fault.
            is_zero = np.abs(self.pieces[..., leaf]).max(axis=(0, 2))[:, None] < NEGLIGIBLE
            slack[:, leaf] += many[leaf] * (saturated + is_zero * natural)
            # No move of the leaf shows a slope that is within float64's rounding of that.
            slack[:, leaf] += FEW * epsilon("float64") * natural
        return self.error(given, FAULTY, slack)[0] > 1

    def fits_formula(self, wide: np.ndarray) -> bool:
        if not np.isfinite(wide).all():
            return False
        pieces = self.truth.pieces(FEW * epsilon("float64"))
        noise = MANY * epsilon("float64") * self.truth.saturated_terms
        allowed = FORMULA_RTOL * np.abs(pieces).max(axis=0) + noise + NEGLIGIBLE
        return bool((np.abs(wide - _nearest_to_all(wide, pieces, allowed)) <= allowed).all())


def _comparisons(program: Program) -> tuple[list[_Comparison], list[_Comparison]]:
    """The readings that a sound gradient must fit, and those that need only be within the limit."""
    meant = [_Comparison(program, Reading())]
    if meant[0].truth.first.has_doubtful_window:
        meant.append(_Comparison(program, Reading(is_hair=False)))
    has_solver = any(
        isinstance(node, Loop) and (node.stop, node.derivative) == ("tolerance", "implicit")
        for out in program.outputs
        for node in walk(out)
    )
    return meant, [_Comparison(program, Reading(is_converged=False))] if has_solver else []


def _wide(program: Program) -> np.ndarray:
    with loaded(program, is_wide=True) as (f, args):
        return _compiled(f, args, **QUICK_COMPILE)


def _is_lost_in_float64(program: Program, truth: Truth, given: np.ndarray) -> np.ndarray:
    """For each row, whether even float64, the widest that jaxcheck has, gets its value wrong."""
    with loaded(program, is_wide=True) as (f, args):
        values = _flat(jax.jit(f, compiler_options=QUICK_COMPILE)(*args))
    size, errors = np.abs(truth.values), np.abs(values - truth.values)
    # A true zero is lost only to a gradient that is as small as what rounding left of the value.
    effects = np.abs(given * np.array(truth.point, float)).max(axis=1)
    is_residue = (effects > 0) & (effects <= MANY * errors)
    return (errors > LIMITS["float64"] * size) & ((size > NEGLIGIBLE) | is_residue)


def label(program: Program) -> Label:
    """Raises `Undefined` if the program has no finite truth to compare with."""
    meant, written = _comparisons(program)
    main = meant[0]

    def result(kind: str, reason: str, given: np.ndarray) -> Label:
        is_finite = np.isfinite(given).all()
        true = main.error(given, 1, np.zeros_like(given))[1] if is_finite else main.pieces[0]
        return Label(kind, reason, true, given, len(main.pieces))

    def is_faulty(given: np.ndarray) -> bool:
        return not np.isfinite(given).all() or all(c.is_faulty(given) for c in meant + written)

    def fault(how: str, given: np.ndarray) -> Label:
        if not np.isfinite(given).all():
            return result("faulty", f"the gradient {how} is not finite", given)
        is_lost = _is_lost_in_float64(program, main.truth, given)[:, None]
        if is_lost.any() and not is_faulty(np.where(is_lost, main.pieces[0], given)):
            return result("borderline", "a fault where float64 loses the value too", given)
        is_slight = main.error(given, FAULTY, np.zeros_like(given), together=True)[0] <= 1
        if is_slight and main.fits_formula(_wide(program)):
            return result("borderline", "rounding spoils one row, but hardly their sum", given)
        return result("faulty", f"the gradient {how} is far beyond the limit", given)

    with loaded(program) as (f, args):
        compiled = _compiled(f, args)
        if is_faulty(compiled):
            if not is_faulty(_compiled_vjp(f, args)):
                return result("borderline", "the compiler spoils jacrev, but not vjp", compiled)
            return fault("under jit", compiled)
        values, plain, unsteadiness = _plain(f, args)
    if is_faulty(plain):
        return fault("without jit", plain)
    if not np.isfinite(values).all():
        return result("borderline", "only the value is not finite", plain)
    for given in (compiled, plain):
        if not main.is_within(given, 1):
            return result("borderline", "beyond the limit, but near it or with an excuse", given)
        if not main.is_within(given, SOUND):
            return result("borderline", "within the limit, but near it", given)
        if not all(c.is_within(given, SOUND) for c in meant[1:]):
            return result("borderline", "a window of doubtful width", given)
        if not all(c.is_within(given, 1) for c in written):
            return result("borderline", "a solver that is far from its solution", given)
    if not main.is_steady(plain, unsteadiness):
        return result("borderline", "other cotangents round much worse", plain)
    wide = _wide(program)
    if not all(comparison.fits_formula(wide) for comparison in meant):
        return result("borderline", "well within the limit, but the formula is off", wide)
    # On a kink jaxcheck also judges the points beside it, where such a rule may well be wrong.
    nodes = (node for out in program.outputs for node in walk(out))
    is_mutated = any(getattr(x, "mutation", "none") != "none" for x in nodes)
    if is_mutated and len(main.pieces) > 1:
        return result("borderline", "a mutated rule that is right on this kink", compiled)
    if is_mutated and ((wide != 0) & (np.abs(wide) < NEGLIGIBLE)).any():
        return result("borderline", "a mutated rule whose slope counts as zero", wide)
    # The terms may cancel before or after a cast, whose rounding then excuses nothing.
    if not all(main.is_within(x, 1, program.dtype) for x in (compiled, plain)):
        return result("borderline", "beyond the limit, unless terms cancel within a cast", compiled)
    return result("sound", "well within the limit, and the formula is right", compiled)
