"""Which of the branches in the user's code the points of a hunt have taken."""

from collections.abc import Hashable

import numpy as np

from jaxcheck._evaluate.observer import Observer
from jaxcheck._inputs.arguments import Points
from jaxcheck._jaxpr import observe, source
from jaxcheck._jaxpr.branches import Site, is_nan_test
from jaxcheck._render import text
from jaxcheck._sweep_report import Branch

_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class Coverage:
    """One expression counts once, however often and at whatever shapes it is used."""

    def __init__(self) -> None:
        self._sites: dict[Hashable, Site] = {}
        self._outcomes: dict[Hashable, set[bool]] = {}
        self._unseen: dict[Hashable, Site] = {}

    def wants(self, observer: Observer) -> bool:
        """Whether it has a branch that is not yet known to be taken."""
        keys = map(_key, _own_sites(observer).values())
        return any(len(self._outcomes.get(key, ())) < 2 for key in keys)

    def add(self, observer: Observer, points: Points) -> None:
        if not (len(points) and self.wants(observer)):
            return
        seen = np.fmax.reduce(observer.tables(points)[..., [observe.FALSE, observe.TRUE]]) > 0
        for n, site in _own_sites(observer).items():
            if n not in observer.rows:
                self._unseen[_key(site)] = site
                continue
            self._sites.setdefault(_key(site), site)
            outcomes = self._outcomes.setdefault(_key(site), set())
            outcomes |= {side for side in (False, True) if seen[observer.rows[n], int(side)]}

    @property
    def unreached(self) -> tuple[Branch, ...]:
        """A site that never ran lies within a branch that is listed, and is left out."""
        found = []
        for key, site in self._sites.items():
            taken = self._outcomes[key]
            is_open = taken == {False} or (taken == {True} and site.name != "cond")
            if is_open and key not in self._unseen:
                words = f"At {site.place}, {_untaken(site, False in taken)}."
                found.append(Branch(site.place.file or "", site.place.line or 0, words))
        return tuple(sorted(dict.fromkeys(found), key=lambda x: (x.file, x.line)))

    @property
    def notes(self) -> list[str]:
        sites = (x for key, x in self._unseen.items() if len(self._outcomes.get(key, ())) < 2)
        places = list(dict.fromkeys(str(site.place) for site in sites))
        return [f"The branches at {text.listed(places, 3)} were not followed."] if places else []


def _own_sites(observer: Observer) -> dict[int, Site]:
    sites, decided = observer.branches.sites, observer.branches.decided
    return {n: x for n, x in enumerate(sites) if x.position is not None and n not in decided}


def _key(site: Site) -> Hashable:
    return site.position, site.name, site.branch


def _untaken(site: Site, side: bool) -> str:
    """What never happened: the site's test never came out as `side`."""
    name, through, outcome = site.name, source.callee(site.nesting), str(side).lower()
    if name == "cond":
        is_binary = len(site.nesting[-1].params["branches"]) == 2
        branch = f"the {str(bool(site.branch)).lower()} branch of cond"
        return f"{branch if is_binary else f'branch {site.branch} of switch'} was never taken"
    if name == "select_n":
        return f"the condition of {through} was never {outcome}"
    if through == "clip":
        limit = "lower" if name == "max" else "upper"
        return f"the input of clip stayed on one side of its {limit} limit"
    if name in ("max", "min"):
        return f"the first argument of {name}imum was {'never' if side else 'always'} the larger"
    if is_nan_test(site.nesting):
        return f"{'isnan' if name == 'ne' else 'isfinite'} was never {outcome}"
    return f"the comparison {_SYMBOLS[name]} was never {outcome}"
