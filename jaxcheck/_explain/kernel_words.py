"""The words for a closed kernel, and for what long steps showed of it."""

import numpy as np

from jaxcheck._explain import patterns
from jaxcheck._jaxpr import rules, source
from jaxcheck._jaxpr.cut import Site
from jaxcheck._numerics.decide import Rank
from jaxcheck._render import text
from jaxcheck._verify.kernels.alone import Fault, KernelFinding
from jaxcheck._verify.kernels.parts import Parts
from jaxcheck._verify.measure.finding import Finding

THROUGH_MAP = (
    "For a leaf that reaches a closed kernel, the differences went through a linear map in its "
    "place. They show that the gradient is off, but not its true value."
)


def rule(found: rules.Rule, label: str = "rule", place: source.Place | None = None) -> str:
    place = place or found.derivative
    named = f"{place.function} " if place.function else ""
    return f"the {found.kind} {label} {named}({place}) of {found.name}"


def explanation(finding: Finding) -> str:
    """For a leaf whose verdict is that of a kernel on its way."""
    worst = min(finding.kernels, key=lambda x: x.rank)
    name, share = rules.rule(worst.site.eqn).name, _percent(worst.share)
    if worst.fault == Fault.UNDERFLOW:
        return f"comes through the kernel {name}, in which underflow puts it off by {share}."
    if worst.rank == Rank.WRONG and finding.ranks[0] == Rank.WRONG:
        return f"comes through the kernel {name}, whose rule is wrong."
    if worst.rank != Rank.INCONCLUSIVE:
        return f"cannot be judged: the slope of the kernel {name} is not what its own rule says."
    start = f"cannot be judged: it comes through the kernel {name}, "
    if worst.may_be_jumps:
        return start + (
            f"whose outputs jump within the long steps that {worst.site.dtype} needs. The jumps "
            f"could make the gap of {share} that its gradient of {_input(worst)} shows."
        )
    if worst.apart:
        return start + (
            f"whose gradient of {_input(worst)} {_in_part(worst)}. That is so little of the "
            f"whole that rounding in {worst.site.dtype} could be the cause."
        )
    if not np.isfinite(worst.bars).all():
        return (
            start + f"whose slope in {_input(worst)} no step in {worst.site.dtype} could measure."
        )
    return start + (
        f"whose gradient of {_input(worst)} steps in {worst.site.dtype} measure only to "
        f"{_percent(worst.bars[0])} in size and {_percent(worst.bars[1])} in direction."
    )


def fault(found: KernelFinding) -> str:
    """A sentence, in lower case."""
    subject, share = f"the gradient of {_input(found)}", _percent(found.share)
    if found.fault == Fault.NOT_LINEAR:
        return "it is not linear in its cotangent."
    if found.fault == Fault.UNDERFLOW:
        return f"{subject} is off by {share}, and is right once the cotangent is scaled up to 1."
    if found.apart:
        return f"{subject} {_in_part(found)}."
    if found.extent:
        how = "zero" if found.is_zero_there else "off"
        return f"{subject} is {how} in {_where(found)}, and fits elsewhere."
    if found.is_zero_there:
        return f"{subject} {patterns.ALL_ZEROS}"
    if np.isfinite(found.ratio):
        return f"{subject} is {found.ratio:.3f} ± {found.bars[0]:.3f} times {patterns.TRUTH}."
    return f"{subject} is off by {share}."


def notes(found: Parts) -> list[str]:
    """How the kernels of a check were judged, and how finely."""
    sites = found.sites
    names = {x: _named(x) for x in sites}
    if found.obstacle:
        listed = text.listed(list(dict.fromkeys(names.values())), 3)
        return [
            f"{listed} cannot be widened, and jaxcheck could not judge it apart from the rest "
            f"({found.obstacle}). So steps and error bars are those of {sites[0].dtype}."
        ]
    words = []
    for name in dict.fromkeys(names.values()):
        own = [x for x in found.kernels if names[x.site] == name]
        # With no cotangent there is no slope for the error bars to be a share of.
        if all(x.rank == Rank.PASS for x in own) and any(any(x.bars) for x in own):
            along, across = np.max([x.bars for x in own], 0)
            words.append(
                f"{name} cannot be widened, so it was judged alone by long steps in "
                f"{own[0].site.dtype}. They would show a factor that is off by {_percent(along)}, "
                f"or another error of {_percent(across)} of the gradient's norm."
            )
        elif own:
            words.append(f"{name} cannot be widened, so it was judged alone by long steps.")
    return words


def _in_part(found: KernelFinding) -> str:
    elements = text.count(found.apart, "element") + f" of {_where(found)}" * bool(found.extent)
    if found.is_zero_there:
        return f"is zero in {elements}, although the outputs change when only that part moves"
    return f"is off by {_percent(found.share)} in {elements}"


def _where(found: KernelFinding) -> str:
    return " and ".join(_positions(found, *pair) for pair in found.extent)


def _named(site: Site) -> str:
    found, caller = rules.rule(site.eqn), source.entry(site.nesting)[0]
    return f"{found.name} at {caller if caller.file else found.function}"


def _input(found: KernelFinding) -> str:
    return rules.input_name(found.site.eqn, found.site.moving[found.number])


def _positions(found: KernelFinding, axis: int, positions: range) -> str:
    hit, rank = np.isin(np.arange(found.shape[axis]), positions), len(found.shape)
    if axis == 0:  # The backward pass meets the last call first.
        return patterns.positions(hit[::-1], "call")
    noun = "element" if rank == 2 else {rank - 1: "column", rank - 2: "row"}.get(axis)
    where = patterns.positions(hit, noun or "slice")
    return where if noun else f"{where} of axis {axis - 1}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share < 1 else f"{share:,.0%}"
